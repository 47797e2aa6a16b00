"""Test the exit codes, messages and output files of the commands."""

import contextlib
import datetime
import json
import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest

import simpro_spark
from derec_spark.cli import console, demo
from derec_spark.pipeline.handback import HandbackPlan, HandbackTables
from derec_spark.runtime.session import start_embedded_session
from derec_spark.synthesizers.model import TrainedModel
from simpro_spark.data.findings import Check, Verdict
from tests.support import shop_logs


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory, users = tmp_path_factory.mktemp("data"), shop_logs.generate_users(300)
    tables = {
        "a": shop_logs.generate_visits(users[:200]),
        "b": shop_logs.generate_orders(users[:200]),
        "holdout/a": shop_logs.generate_visits(users[200:], seed=5),
        "holdout/b": shop_logs.generate_orders(users[200:], seed=6),
        "few": shop_logs.generate_orders(users[:8]),
        "empty": shop_logs.generate_orders(users)[:0],
        "maps": pd.DataFrame({"user": [1000], "nested": [[[1]]]}),
    }
    tables |= {f"copy/{name}": tables[name].assign(user=tables[name].user + 5000) for name in "ab"}
    for name, table in tables.items():
        (directory / name).parent.mkdir(exist_ok=True)
        table.to_parquet(directory / f"{name}.parquet", index=False)
    return directory


def read_run_metadata(output_directory):
    return json.loads((output_directory / "run.json").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a=a.parquet b=missing.parquet", "no table at missing.parquet"),
        ("a=a.parquet b=b.parquet --subject b=usr", "no column 'usr'"),
        ("a=a.parquet b=empty.parquet", "Table b is empty"),
        ("a=a.parquet b=holdout/b.parquet", "shares no subject"),
        ("a=few.parquet b=few.parquet", "too few to protect"),
        ("a=a.parquet b=maps.parquet", "--drop b.nested"),
        ("a=a.parquet b=b.parquet --temprature 2", "--temperature"),
        ("a=a.parquet b=b.parquet --subgroup a.regon", "nearest valid name is 'region'"),
        ("a=a.parquet b=b.parquet --subgroup a.region=nowhere", "No listed value"),
        ("a=a.parquet", "two or more tables"),
        ("a.parquet b.parquet", "NAME=LOCATION"),
        ("../a=a.parquet b=b.parquet", "cannot name a table"),
        ("a=out/synthetic/a b=b.parquet --overwrite", "part of the output"),
        ("a=a.parquet b=b.parquet --out copy --overwrite", "never replaced"),
        ("a=a.parquet b=b.parquet --out my.results", "--files"),
    ],
)
def test_invalid_input_exits_2_with_cause_and_writes_no_output(
    run_cli, input_directory, monkeypatch, arguments, message
):
    monkeypatch.chdir(input_directory)
    exit_code, output = run_cli("run", "--subject=user", "--out=out", *arguments.split())
    assert exit_code == 2
    assert message in output
    assert not (input_directory / "out").exists()


def test_detect_prints_inferences_and_applies_hints(run_cli, input_directory, tmp_path):
    tables = [f"a={input_directory / 'a.parquet'}", f"b={input_directory / 'b.parquet'}", "--subject=user"]
    exit_code, output = run_cli("detect", *tables)
    assert exit_code == 0
    assert [line.split()[:5] for line in output.splitlines() if "region" in line] == [
        ["region", "100.0%", "1.00", "contextual", "category"]
    ]
    hints = {"a": {"varying": ["region"], "kinds": {"seconds": "category"}, "time": ""}, "b": {"time": "amount"}}
    (tmp_path / "job.yaml").write_text(json.dumps({"hints": hints}))
    inspection, _ = json.JSONDecoder().raw_decode(
        run_cli("detect", *tables, "--json", "--config", tmp_path / "job.yaml")[1]
    )
    assert (inspection["a"]["contextual"], inspection["b"]["contextual"]) == ([], ["trait", "secret"])
    assert inspection["a"]["kinds"]["seconds"] == "category"
    assert (inspection["a"]["time"], inspection["b"]["time"]) == (None, "amount")


def test_audit_rejects_copied_data_with_exit_3_and_writes_report(run_cli, input_directory, monkeypatch, tmp_path):
    monkeypatch.chdir(input_directory)
    arguments = ["audit", "a=a.parquet", "b=b.parquet", "--subject=user", "--format=parquet", f"--out={tmp_path}"]
    exit_code, output = run_cli(*arguments, "--synthetic=copy=copy", "--holdout=holdout")
    assert exit_code == 3
    assert "refused copy" in output
    assert {path.name for path in tmp_path.iterdir()} == {"audit", "report.html", "run.json"}

    exit_code, output = run_cli(*arguments, "--synthetic=copy=copy", "--synthetic=fresh=holdout", "--subgroup=b.secret")
    assert exit_code == 0
    assert "not judged" in output
    assert re.search(r"copy against +fresh.*Improved +\d+.*No change +\d+.*Worsened +0", output, re.DOTALL)
    assert set(pd.read_parquet(tmp_path / "audit/grid").subgroup.fillna("all")) == {"all", "yes", "no"}


def test_rejected_run_releases_no_data_and_preserves_previous_output(run_cli, reference_run, monkeypatch, tmp_path):
    failed_verdict = Verdict("joint", (Check("exact copies", "a", 0.5, 0.0, 0.0, passed=False),))
    monkeypatch.setattr(simpro_spark, "gate", lambda *tables, **options: failed_verdict, raising=False)
    arguments = [
        "synthesize",
        *reference_run.build_arguments(tmp_path / "out"),
        "--largest=1",
        "--steps=1",
        "--overwrite",
    ]
    shutil.copytree(reference_run.directory / "out", tmp_path / "out")
    exit_code, output = run_cli(*arguments)
    assert exit_code == 3
    assert "exact copies" in output
    assert reference_run.read_metadata(tmp_path / "out") == reference_run.read_metadata()
    reference_run.assert_same_rows(tmp_path / "out/synthetic")
    assert {path.name for path in (tmp_path / "out/refused").iterdir()} == {"audit", "report.html"}

    shutil.rmtree(tmp_path / "out")
    assert run_cli(*arguments)[0] == 3
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"audit", "report.html", "run.json"}
    assert reference_run.read_metadata(tmp_path / "out")["status"] == "refused"


def test_leaking_handback_exits_3_and_releases_no_data(run_cli, input_directory, monkeypatch, tmp_path):
    sample_tables = HandbackPlan._sample_tables

    def sample_memorized_rows(plan, recipient, other_party, models):
        """Return the real rows of each training subject, as a model that memorized them would."""
        sampled_rows = sample_tables(plan, recipient, other_party, models).audited
        real_rows = plan.get_train_and_holdout_tables()[0][other_party]
        rows = sampled_rows.join(real_rows.select("user"), "user", "left_anti").unionByName(real_rows)
        return HandbackTables(released=rows, audited=rows)

    monkeypatch.setattr(HandbackPlan, "_sample_tables", sample_memorized_rows)
    monkeypatch.chdir(input_directory)
    (config_path := tmp_path / "job.yaml").write_text("folds: 2")
    options = ["--subject=user", "--steps=1", "--seed=0", "--format=parquet", f"--config={config_path}"]
    output_directory = tmp_path / "out"

    exit_code, output = run_cli("run", "a=a.parquet", "b=b.parquet", *options, f"--out={output_directory}")

    assert exit_code == 3, output
    assert "refused the hand-back to" in output
    assert {path.name for path in output_directory.iterdir()} == {"audit", "report.html", "run.json"}
    assert read_run_metadata(output_directory)["status"] == "refused"
    checks = pd.read_parquet(output_directory / "audit/privacy").dropna(subset="passed")
    is_passed = checks.groupby("synthesizer").passed.all()
    assert (is_passed["joint"], is_passed["the hand-back to a"]) == (True, False)


def test_demo_writes_complete_output_to_default_directory(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "DEMO_DATA_CONFIG", replace(demo.DEMO_DATA_CONFIG, user_count=150))
    monkeypatch.setitem(demo.DEMO_SETTINGS, "steps", 1)
    monkeypatch.chdir(tmp_path)

    exit_code, output = run_cli("demo", "--format=parquet")

    assert exit_code == 0, output
    assert "made up" in output
    output_directory = tmp_path / "derec-demo"
    assert read_run_metadata(output_directory)["subjects"]["synthetic"] == 150
    assert "feeds.u_phonePrice" in (output_directory / "report.html").read_text()
    real_ads, real_feeds, handback, synthetic_feeds = (
        pd.read_parquet(output_directory / path)
        for path in ("parties/ads/ads", "parties/feeds/feeds", "parties/ads/feeds", "synthetic/feeds")
    )
    ads_key, feeds_key = demo.SUBJECT_COLUMNS["ads"], demo.SUBJECT_COLUMNS["feeds"]
    assert list(handback) == list(synthetic_feeds) == list(real_feeds)
    assert set(handback[feeds_key]) == set(real_ads[ads_key])
    assert set(synthetic_feeds[feeds_key]).isdisjoint(real_feeds[feeds_key])


def test_joint_with_paper_method_models_only_shared_subjects(run_cli, tmp_path):
    users = shop_logs.generate_users(160)
    shop_logs.generate_visits(users[:130]).to_parquet(tmp_path / "a.parquet")
    shop_logs.generate_orders(users[30:]).to_parquet(tmp_path / "b.parquet")
    (config_path := tmp_path / "job.yaml").write_text("folds: 2")
    tables, output_directory = [f"{name}={tmp_path / name}.parquet" for name in "ab"], tmp_path / "out"
    options = ["--subject=user", "--steps=1", "--seed=0", "--format=parquet", f"--config={config_path}"]

    exit_code, output = run_cli("run", *tables, *options, "--method=paper", f"--out={output_directory}")

    assert exit_code == 0, output
    assert "60 subjects" in output
    assert {model["synthesizer"] for model in read_run_metadata(output_directory)["models"]} == {"joint"}
    a, b = (pd.read_parquet(output_directory / "synthetic" / name) for name in "ab")
    assert set(a.user) == set(b.user)
    assert a.user.nunique() == 100
    assert (b.groupby("user").trait.nunique() == 1).all()
    handback_keys = set(pd.read_parquet(output_directory / "parties/a/b").user)
    assert handback_keys and handback_keys <= set(users.user[:130])


def test_sample_reads_config_file_and_options_override_it(run_cli, reference_run, tmp_path):
    config = {"subjects": 500, "seed": 11, "format": "csv", "out": str(tmp_path / "out"), "folds": 3}
    (config_path := tmp_path / "job.yaml").write_text(json.dumps(config))

    exit_code, output = run_cli("sample", reference_run.directory / "out", f"--config={config_path}", "--subjects=16")

    assert exit_code == 0, output
    assert "job.yaml: folds." in output
    assert read_run_metadata(tmp_path / "out")["seed"] == 11
    logs = pd.concat(map(pd.read_csv, (tmp_path / "out/synthetic").glob("*/*.csv")))
    assert logs.user.nunique() == 16


def test_gate_uses_full_size_sample_when_few_subjects_are_requested(run_cli, input_directory, monkeypatch, tmp_path):
    def reject_full_size_sample(train, synthetic, **options):
        has_leak = synthetic["a"].select("user").distinct().count() == 200
        return Verdict("joint", (Check("exact copies", "a", 0.5, 0.0, 0.0, passed=not has_leak),))

    monkeypatch.setattr(simpro_spark, "gate", reject_full_size_sample, raising=False)
    monkeypatch.chdir(input_directory)
    options = "--subject=user", "--subjects=2", "--steps=1", "--format=parquet", f"--out={tmp_path}"
    assert run_cli("synthesize", "a=a.parquet", "b=b.parquet", *options)[0] == 3
    assert not (tmp_path / "models").exists()


def test_handback_of_key_only_log_omits_unreadable_column(run_cli, input_directory, tmp_path):
    pd.read_parquet(input_directory / "b.parquet")[["user"]].assign(at=datetime.time(9)).to_parquet(
        tmp_path / "b.parquet"
    )
    tables, output_directory = (f"a={input_directory}/a.parquet", f"b={tmp_path}/b.parquet"), tmp_path / "out"
    exit_code, output = run_cli(
        "run", *tables, "--subject=user", "--drop=b.at", "--steps=1", "--format=parquet", f"--out={output_directory}"
    )
    assert exit_code == 0
    assert "parties/b/b lacks 'at'" in output
    assert [list(pd.read_parquet(output_directory / "parties" / party / "b")) for party in "ab"] == [["user"], ["user"]]


def test_training_error_names_subgroup_and_cause(run_cli, reference_run, tmp_path):
    (tmp_path / "job.yaml").write_text("hints: {a: {time: page}}")
    exit_code, output = run_cli(
        "synthesize", *reference_run.build_arguments(tmp_path / "out"), "--config", tmp_path / "job.yaml"
    )
    assert exit_code == 2
    assert "derec: Training joint on subgroup region" in output
    assert "a.page cannot order the rows" in output
    assert "Traceback" not in output
    assert not (tmp_path / "out").exists()


def test_interrupted_run_publishes_nothing_and_resumes_unless_input_changes(
    run_cli, input_directory, monkeypatch, tmp_path
):
    shutil.copy(input_directory / "b.parquet", b_path := tmp_path / "b.parquet")
    output_directory = tmp_path / "out"

    def run_until_stage(interrupted_stage, subject="user"):
        """Raise KeyboardInterrupt at `interrupted_stage`. Return the exit code and the mtime of each staged model."""

        def interrupt_at_stage(stage):
            if stage == interrupted_stage:
                raise KeyboardInterrupt
            return contextlib.nullcontext()

        monkeypatch.setattr(console, "show_progress", interrupt_at_stage)
        tables = f"a={input_directory / 'a.parquet'}", f"b={b_path}"
        options = f"--subject={subject}", "--steps=1", "--format=parquet", f"--out={output_directory}"
        exit_code, _ = run_cli("synthesize", *tables, *options)
        return exit_code, {file: file.stat().st_mtime_ns for file in output_directory.glob("_derec_staging/models/*")}

    def interrupt_run(stage):
        exit_code, model_mtimes = run_until_stage(stage)
        assert exit_code == 130
        assert [path.name for path in output_directory.iterdir()] == ["_derec_staging"]
        return model_mtimes

    assert interrupt_run("count") == {}
    expected_mtimes = interrupt_run("sample")
    damaged_path, intact_path = expected_mtimes

    # A mistyped subject column changes no file, and the corrected command reuses both models.
    expected_files = read_files(output_directory)
    assert run_until_stage(None, subject="usr") == (2, expected_mtimes)
    assert read_files(output_directory) == expected_files
    assert interrupt_run("gate") == expected_mtimes

    # Only the damaged model is trained again. Zeroed weights keep the file's size and header valid.
    damaged_path.write_bytes(expected_files[damaged_path][:-4096] + bytes(4096))
    with pytest.raises(simpro_spark.errors.InputError):
        TrainedModel.from_bytes(damaged_path.read_bytes())
    assert interrupt_run("write")[intact_path] == expected_mtimes[intact_path]
    assert TrainedModel.from_bytes(damaged_path.read_bytes()).metadata.name == "joint"

    rows = pd.read_parquet(b_path)
    rows.loc[0, "amount"] += 1
    rows.to_parquet(b_path)
    assert run_until_stage(None) == (0, {})
    assert not any(model["resumed"] for model in read_run_metadata(output_directory)["models"])


def test_missing_java_raises_single_line_error(monkeypatch):
    monkeypatch.setenv("JAVA_HOME", "/nowhere")
    with pytest.raises(simpro_spark.errors.InputError, match=r"^Java 17 or newer is needed: .*apt install.*$"):
        start_embedded_session(delta=False, small=True)
