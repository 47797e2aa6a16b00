"""Check the schemas, utility and privacy of the output of one `derec run` with the default method and synthesizer."""

import contextlib
import io
import json
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from derec_spark.cli import main
from derec_spark.pipeline.bundle import ModelBundle
from tests.support import shop_logs


def read_delta_table(location):
    return DeltaTable(location).to_pyarrow_dataset().to_table()


@pytest.fixture(scope="module")
def completed_run(spark, tmp_path_factory):
    """Run on 1,500 subjects. Log a contains the first 1,300, and log b the last 1,200."""
    directory, users = tmp_path_factory.mktemp("run"), shop_logs.generate_users(1500)
    a, b = shop_logs.generate_visits(users[:1300]), shop_logs.add_canaries(shop_logs.generate_orders(users[300:]))
    a = pd.concat([a, a.head(3).assign(user=None)], ignore_index=True).astype({"user": "Int64"})
    b = b.rename(columns={"user": "customer"}).astype({"customer": str})
    a.to_parquet(directory / "a.parquet")
    b.to_parquet(directory / "b.parquet")
    tables = [f"{name}={directory / name}.parquet" for name in "ab"]
    options = ["--subject=a=user", "--subject=b=customer", "--seed=1", "--steps=200", "--target=b.trait"]
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        main(["run", *tables, *options, f"--out={directory / 'out'}"])
    output_directory = directory / "out"
    handback = read_delta_table(output_directory / "parties/a/b").to_pandas()
    predictions = users.merge(
        handback.groupby("customer").first(), left_on="user", right_index=True, suffixes=("", "_sampled")
    )
    return SimpleNamespace(
        input_directory=directory,
        output_directory=output_directory,
        a=a,
        b=b,
        handback=handback,
        predictions=predictions,
        console_output=output.getvalue(),
    )


def test_output_directory_is_complete_without_staging(completed_run):
    assert {path.name for path in completed_run.output_directory.iterdir()} == {
        "synthetic",
        "parties",
        "audit",
        "models",
        "report.html",
        "run.json",
    }
    run_metadata = json.loads((completed_run.output_directory / "run.json").read_text())
    assert (run_metadata["status"], run_metadata["seed"], run_metadata["gate"]["judged"]) == ("done", 1, True)
    assert run_metadata["logs"]["a"]["rows_without_subject"] == 3
    assert "3 more rows have a null subject" in completed_run.console_output
    grid = read_delta_table(completed_run.output_directory / "audit/grid").to_pandas()
    assert {"synthesizer", "subgroup", "given", "target", "p_value", "p_pair", "distance"} <= set(grid)
    assert "Predicting b.trait" in (completed_run.output_directory / "report.html").read_text()


def test_synthetic_logs_have_input_schemas_and_unused_keys(completed_run):
    a, b = (read_delta_table(completed_run.output_directory / "synthetic" / name) for name in "ab")
    for name, table in (("a", a), ("b", b)):
        real_schema = pq.read_schema(completed_run.input_directory / f"{name}.parquet")
        # pandas 3 writes large strings, and Spark has one string type.
        expected_types = [
            pa.string() if data_type == pa.large_string() else data_type for data_type in real_schema.types
        ]
        assert (table.schema.names, table.schema.types) == (real_schema.names, expected_types)
    a_keys, b_keys = set(a["user"].to_pylist()), set(map(int, b["customer"].to_pylist()))
    assert len(a_keys | b_keys) == 1500
    assert min(a_keys | b_keys) > 2500
    assert len(a_keys & b_keys) == pytest.approx(1000, rel=0.1)


def test_synthetic_logs_preserve_cross_log_association(completed_run):
    a, b = (read_delta_table(completed_run.output_directory / "synthetic" / name).to_pandas() for name in "ab")
    joined = a.merge(b.assign(user=b.customer.astype(int)).groupby("user").trait.first(), on="user")
    assert (joined.page == joined.trait).mean() > 0.75


def test_party_output_has_its_real_log_and_only_its_subject_keys(completed_run):
    recipient_log = read_delta_table(completed_run.output_directory / "parties/a/a").to_pandas()
    pd.testing.assert_frame_equal(recipient_log.astype({"user": "Int64"}), completed_run.a)
    assert list(completed_run.handback) == list(completed_run.b)
    assert completed_run.handback.customer.is_monotonic_increasing
    assert set(completed_run.handback.customer) < set(completed_run.a.user)
    reverse_handback = read_delta_table(completed_run.output_directory / "parties/b/a")
    assert set(reverse_handback["user"].to_pylist()) < set(completed_run.b.customer)
    assert completed_run.handback.customer.nunique() == pytest.approx(1000, rel=0.05)


def test_handback_predicts_shared_attribute_with_near_optimal_accuracy(completed_run):
    predictions = completed_run.predictions
    most_visited_pages = completed_run.a.groupby("user").page.agg(lambda pages: pages.mode()[0])
    optimal_accuracy = (most_visited_pages.reindex(predictions.user).to_numpy() == predictions.trait).mean()
    assert (predictions.trait_sampled == predictions.trait).mean() >= 0.9 * optimal_accuracy


def test_attribute_and_membership_inference_do_not_exceed_random_baseline(completed_run):
    shared = completed_run.predictions[completed_run.predictions.user >= 1300]
    assert (shared.secret_sampled == shared.secret).mean() == pytest.approx(0.5, abs=0.05)
    by_subject = (
        completed_run.handback.groupby("customer").amount.agg(["size", "mean"]).reindex(range(1000, 2300), fill_value=0)
    )
    assert by_subject.corrwith(pd.Series(by_subject.index >= 1300, by_subject.index)).abs().max() < 0.09


def test_output_contains_no_canary_values(completed_run):
    tables = [
        read_delta_table(path.parent).to_pandas()
        for path in completed_run.output_directory.rglob("_delta_log")
        if path.parent != completed_run.output_directory / "parties/b/b"
    ]
    files = [
        path
        for path in completed_run.output_directory.rglob("*")
        if path.is_file() and not path.is_relative_to(completed_run.output_directory / "parties/b/b")
    ]
    contents = [table.to_csv() for table in tables] + [path.read_text("latin-1") for path in files]
    text = "\n".join([completed_run.console_output, *contents])
    assert not [canary for canary in [*completed_run.b.email.unique(), *shop_logs.CANARIES] if canary in text]
    for table in (completed_run.handback, read_delta_table(completed_run.output_directory / "synthetic/b").to_pandas()):
        assert table.groupby("customer").size().max() <= 4
        assert table.amount.max() <= completed_run.b.groupby("customer").amount.max().nlargest(5).min()


def test_saved_models_sample_without_real_data(completed_run, run_cli, tmp_path):
    bundle = ModelBundle.load(str(completed_run.output_directory / "models"))
    options = ["--subjects=77", "--temperature=1.5", "--format=csv", f"--out={tmp_path}"]
    assert run_cli("sample", completed_run.output_directory, *options)[0] == 0
    a, b = (pd.concat(map(pd.read_csv, (tmp_path / "synthetic" / name).glob("*.csv"))) for name in "ab")
    assert {*a.user, *b.customer} == set(range(bundle.key_range.start, bundle.key_range.start + 77))
    exit_code, output = run_cli(
        "sample",
        completed_run.output_directory,
        "--temperature=0.2",
        f"--out={tmp_path / 'low_temperature'}",
        "--format=csv",
    )
    assert exit_code == 2
    assert "privacy gate" in output
