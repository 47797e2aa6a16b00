"""Test the baseline synthesizers, `impute` and `synthesize_table` on Spark."""

import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import derec_spark
from derec_spark.cli import main
from derec_spark.cli.demo_data import SUBJECT_COLUMNS, DemoDataConfig, generate_demo_block
from derec_spark.encoding.log import get_subject_indices
from derec_spark.single_table import api
from simpro_spark.errors import InputError
from tests.support import shop_logs
from tests.support.baseline_batches import denormalize_log, generate_correlated_batch

ROW_COUNT = 300


@pytest.fixture(scope="module")
def incomplete_table():
    rng = np.random.default_rng(0)
    size = rng.integers(1, 4, ROW_COUNT)

    def mask_values(values, data_type=None):
        return pa.array(values, data_type, mask=rng.random(ROW_COUNT) < 0.2)

    return pa.table(
        {
            "id": rng.permutation(ROW_COUNT) + 2**60,
            "size.`cm`": size,
            "draw": mask_values(np.array(["S", "M", "L"])[size - 1]),
            "weight": mask_values(rng.normal(size, 0.1), pa.float32()),
            "seen": mask_values([datetime(2024, 3, 1 + int(n), tzinfo=UTC) for n in size]),
            "tags": mask_values([["a", "b", "c"][:n] for n in size]),
            "nothing": pa.nulls(ROW_COUNT, pa.string()),
        }
    )


def test_realtabformer_task_preserves_parent_child_correlation(spark):
    logs = {
        name: spark.createDataFrame(
            denormalize_log(log).append_column("user", pa.array(get_subject_indices(log.row_counts)))
        )
        for name, log in generate_correlated_batch(150).items()
    }
    result = derec_spark.synthesize(logs, subject="user", synthesizers=["realtabformer"], steps=120, seed=1)
    joined = result.synthetic["a"].toPandas().merge(result.synthetic["b"].toPandas(), on="user")
    assert ((joined.tier == "gold") == (joined["item"] == "ring")).mean() > 0.8
    assert ((joined.tier == "gold") == (joined.topic == "yachts")).mean() > 0.8
    assert (joined.groupby("user").tier.nunique() == 1).all()
    assert [model["preset"] for model in result.record["models"]] == ["small"]


def test_paper_config_compares_all_synthesizers_and_leaks_no_canary(spark, tmp_path, capfd):
    subjects = shop_logs.generate_users(60)
    ads = shop_logs.generate_visits(subjects).assign(task_id=7)
    feeds = shop_logs.add_canaries(shop_logs.generate_orders(subjects))
    config = yaml.safe_load(Path("conf/paper.yaml").read_text())
    for name, log in {"ads": ads, "feeds": feeds}.items():
        dropped_columns = [column.partition(".")[2] for column in config["drop"] if column.startswith(name)]
        assert set(dropped_columns) <= set(generate_demo_block(name, DemoDataConfig(user_count=10)).column_names)
        log = log.rename(columns={"user": SUBJECT_COLUMNS[name]}).assign(**dict.fromkeys(dropped_columns, 0))
        log.to_csv(tmp_path / f"{name}.csv", index=False)
    table_arguments = [f"{name}={tmp_path / name}.csv" for name in SUBJECT_COLUMNS]
    main(["run", "--config=conf/paper.yaml", *table_arguments, "--steps=2", "--format=csv", f"--out={tmp_path}/out"])

    console_output = "".join(capfd.readouterr())
    assert re.search(r"control +ctgan +tabddpm\s+.*\s+Improved( +\d+){3}", console_output)
    assert "tabddpm: 1 training task on CPU, preset small" in console_output
    assert "Nothing is handed back" in console_output
    assert not (tmp_path / "out/parties").exists()
    output_bytes = (
        b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
        + console_output.encode()
    )
    # The lookbehind excludes decimal expansions such as that of 131/324, which contain the digits of CANARY_AMOUNT.
    secret_pattern = "|".join(map(re.escape, [*shop_logs.CANARIES, *set(feeds.email)]))
    assert not re.search(rf"(?<![\d.])({secret_pattern})".encode(), output_bytes)


def test_impute_preserves_observed_cells_types_and_order_across_tasks(spark, incomplete_table, monkeypatch, caplog):
    monkeypatch.setattr(api, "MIN_TASK_ROWS", 200)
    table = spark.createDataFrame(incomplete_table.slice(0, 130)).union(
        spark.createDataFrame(incomplete_table.slice(130))
    )
    imputed = derec_spark.impute(table, draws=2, steps=80)
    assert imputed.schema[:-1] == table.schema
    assert "nothing keeps its missing cells" in caplog.text

    rows = imputed.toArrow().to_pylist()
    assert [row.pop("_draw") for row in rows] == [1] * ROW_COUNT + [2] * ROW_COUNT
    for row, original in zip(rows, incomplete_table.to_pylist() * 2, strict=True):
        assert row == row | {name: value for name, value in original.items() if value is not None}
        assert [name for name, value in row.items() if value is None] == ["nothing"]
    assert rows[:ROW_COUNT] != rows[ROW_COUNT:]
    imputed_rows = [
        row for row, original in zip(rows, incomplete_table["draw"].to_pylist() * 2, strict=True) if original is None
    ]
    assert np.mean([row["draw"] == "SML"[row["size.`cm`"] - 1] for row in imputed_rows]) > 0.9


def test_synthesize_table_preserves_schema(spark, incomplete_table):
    table = spark.createDataFrame(incomplete_table.drop_columns("nothing"))
    synthetic = derec_spark.synthesize_table(table, rows=2001, steps=2, seed=0)
    assert synthetic.schema == table.schema
    rows = synthetic.toArrow()
    assert len(rows["id"].unique()) == 2001
    assert not any(column.null_count for column in rows.columns)
    assert not set(rows["id"].to_pylist()) & set(incomplete_table["id"].to_pylist())


def test_directory_is_imputed_in_file_name_order(spark, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    for file_index, ids in enumerate([range(10), range(10, 90), range(90, 120)]):
        lines = [f"{i},{'' if i % 7 == 0 else i % 2},{'NA' if i % 3 else 5}" for i in ids]
        (tmp_path / f"in/{file_index}.csv").write_text("\n".join(["id,odd,score", *lines]))
    main(["impute", f"{tmp_path}/in", f"--out={tmp_path}/out.csv", "--steps=2"])
    imputed = pd.read_csv(tmp_path / "out.csv")
    assert imputed.id.tolist() == list(range(120))
    assert set(imputed.odd) == {0, 1}
    assert "score has 80 cells with a string such as NA" in capsys.readouterr().out


def test_impute_reads_config_file(run_cli, tmp_path):
    lines = [f"{i % 5},{'?' if i % 7 == 0 else 'xy'[i % 2]},unused" for i in range(60)]
    (tmp_path / "in.csv").write_text("\n".join(["score,letter,note", *lines]))
    config = {"steps": 1, "drop": ["table.note"], "csv": {"null_text": "?"}, "subject": "user"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))

    exit_code, output = run_cli(
        "impute", tmp_path / "in.csv", f"--config={tmp_path}/job.yaml", f"--out={tmp_path}/out.csv"
    )

    assert exit_code == 0, output
    assert "job.yaml: subject." in output
    imputed = pd.read_csv(tmp_path / "out.csv")
    assert list(imputed) == ["score", "letter"]
    assert imputed.score.tolist() == [i % 5 for i in range(60)]
    assert set(imputed.letter) == {"x", "y"}


def test_impute_rejects_overwriting_source_table_of_view(spark, tmp_path, capsys):
    spark.sql(f"CREATE SCHEMA holes LOCATION '{tmp_path}'")
    spark.range(30).write.saveAsTable("holes.t")
    spark.sql("CREATE VIEW holes.v AS SELECT * FROM holes.t")
    with pytest.raises(SystemExit, match="2"):
        main(["impute", "holes.v", "--out=holes.t", "--overwrite", "--format=parquet"])
    assert "overlaps the input" in capsys.readouterr().err
    assert spark.table("holes.t").count() == 30


def test_impute_rejects_invalid_arguments(spark, incomplete_table):
    table = spark.createDataFrame(incomplete_table.slice(0, 5))
    for keywords, message in [({"draws": 0}, "from 1 to"), ({"step": 3}, "'steps'"), ({}, "5 rows")]:
        with pytest.raises(InputError, match=message):
            derec_spark.impute(table, **keywords)


def test_impute_command_writes_one_file_and_rejects_unsafe_outputs(spark, incomplete_table, tmp_path, capsys):
    input_path, output_path, unrelated_directory = tmp_path / "in.csv", tmp_path / "out.parquet", tmp_path / "notes"
    incomplete_table.select(["id", "draw", "weight"]).to_pandas().to_csv(input_path, index=False)
    original = pd.read_csv(input_path, engine="pyarrow")  # The float32 weights are doubles in a CSV file.
    main(["impute", str(input_path), "--out", str(output_path), "--steps", "2"])
    missing_count = original.isna().sum().sum()
    assert f"Filled {missing_count} cells in 300 rows with MaCoDE, preset small" in capsys.readouterr().out
    imputed = pq.read_table(output_path).to_pandas()
    assert output_path.is_file()
    assert imputed.notna().all(axis=None)
    assert ((imputed == original) | original.isna()).all(axis=None)

    unrelated_directory.mkdir()
    (unrelated_directory / "unrelated.txt").write_text("keep")
    for options, message in [
        ([output_path], "--overwrite"),
        ([input_path, "--overwrite"], "overlaps the input"),
        ([unrelated_directory, "--overwrite"], "never replaced"),
        ([output_path, "--format", "csv"], "named like a parquet file"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["impute", str(input_path), "--out", *map(str, options)])
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "notes", "out.parquet"]
