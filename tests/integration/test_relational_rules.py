"""Checks entities, foreign keys and SQL declarations in the output of `derec run`, with several sampling chunks."""

import contextlib
import io
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import derec_spark
from derec_spark.cli import main
from derec_spark.pipeline import enforcement
from derec_spark.pipeline.bundle import ModelBundle
from derec_spark.runtime import sampling
from tests.support.invoice_logs import generate_invoice_logs

LOGS = generate_invoice_logs(300)
LOGS["lines"]["label"] = LOGS["lines"].shelf.str.upper() + "/" + LOGS["lines"].credit.astype(str)
# No cell of an entity can be repaired, so only rejection enforces the second check.
LOGS["lines"].loc[LOGS["lines"].issued_at.dt.second < 10, "issued_at"] -= pd.Timedelta(seconds=10)
HINTS = {
    "lines": {
        "formulas": {"label": "concat(upper(shelf), '/', credit)"},
        "checks": ["credit + coupon <= 30", "second(issued_at) >= 10"],
    }
}


def read_tables(directory):
    return {name: pd.read_parquet(directory / name) for name in LOGS}


def assert_rules_hold(tables):
    lines, payments = tables["lines"], tables["payments"]
    assert (lines.groupby("invoice")[["subject_id", "issued_at", "branch"]].nunique() == 1).all(axis=None)
    assert lines.groupby("invoice").size().max() > 1
    assert (lines.groupby("article").shelf.nunique() == 1).all()
    np.testing.assert_allclose(lines.amount, lines.units * lines.price, atol=0.005)
    assert (lines.label == lines.shelf.str.upper() + "/" + lines.credit.astype(str)).all()
    assert (lines.credit + lines.coupon <= 30).all()
    assert (lines.issued_at.dt.second >= 10).all()
    payments = payments[payments.subject_id.isin(lines.subject_id)]
    invoices = lines.drop_duplicates("invoice").rename(columns={"invoice": "paid_invoice"})
    assert len(payments.merge(invoices, on=["subject_id", "paid_invoice"])) == len(payments) > 50


@pytest.fixture(scope="module")
def directory(spark, tmp_path_factory):
    """The inputs of a run, and its output in "out"."""
    directory = tmp_path_factory.mktemp("relational")
    for name, table in LOGS.items():
        table.to_parquet(directory / f"{name}.parquet", coerce_timestamps="us")
    tables = {name: str(directory / f"{name}.parquet") for name in LOGS}
    settings = {"tables": tables, "subject": "subject_id", "hints": HINTS, "folds": 2}
    (directory / "job.yaml").write_text(json.dumps(settings))
    options = ["--seed=1", "--steps=1", "--format=parquet", f"--out={directory / 'out'}"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr(sampling, "MAX_CHUNK_CELLS", 12_000)
        main(["run", f"--config={directory / 'job.yaml'}", *options])
    return directory


def test_synthetic_logs_keep_the_rules_across_chunks_and_pass_the_gate(directory):
    [model] = ModelBundle.load(str(directory / "out/models")).subgroup_models
    assert model.subject_count > 2 * model.subjects_per_chunk
    tables = read_tables(directory / "out/synthetic")
    assert_rules_hold(tables)
    assert set(tables["payments"].subject_id) <= set(tables["lines"].subject_id)
    assert tables["lines"].subject_id.nunique() == 300
    assert set(tables["lines"].invoice).isdisjoint(LOGS["lines"].invoice)
    gate = json.loads((directory / "out/run.json").read_text())["gate"]
    assert (gate["judged"], gate["passed"]) == (True, True)


@pytest.mark.parametrize("recipient", LOGS)
def test_handback_keeps_the_rules_and_joins_the_real_log(directory, recipient):
    assert_rules_hold(read_tables(directory / "out/parties" / recipient))


def test_sample_keeps_the_rules_and_is_independent_of_staging_and_partitioning(directory, run_cli, spark, tmp_path):
    options = ["--seed=2", "--subjects=200", "--temperature=2", "--format=parquet", f"--out={tmp_path}"]
    assert run_cli("sample", directory / "out", *options)[0] == 0
    assert_rules_hold(tables := read_tables(tmp_path / "synthetic"))
    partition_count = spark.conf.get(key := "spark.sql.shuffle.partitions")
    spark.conf.set(key, 3)
    try:
        result = derec_spark.sample(spark, str(directory / "out/models"), seed=2, subjects=200, temperature=2)
        lines = result.synthetic["lines"].toPandas()
    finally:
        spark.conf.set(key, partition_count)
    actual, expected = (
        sorted(table.drop(columns="issued_at").itertuples(index=False)) for table in (lines, tables["lines"])
    )
    assert actual == expected


def test_unsatisfiable_check_raises_with_the_row_count(directory, spark, monkeypatch):
    bundle = ModelBundle.load(str(directory / "out/models"))
    logs = bundle.logs | {"lines": replace(bundle.logs["lines"], checks=["units > 100"])}
    monkeypatch.setattr(enforcement, "MAX_ROUNDS", 2)
    with pytest.raises(derec_spark.InputError, match=r"Entry 1 in `checks` .* by \d+ synthetic rows after 2 rounds"):
        derec_spark.sample(spark, replace(bundle, logs=logs), seed=2, subjects=10)


def test_formula_for_a_discovered_foreign_key_raises(directory, spark):
    bundle = ModelBundle.load(str(directory / "out/models"))
    logs = bundle.logs | {"lines": replace(bundle.logs["lines"], formulas={"invoice": "string(issued_at)"})}
    with pytest.raises(derec_spark.InputError, match=r"cannot compute lines\.invoice, because a foreign key joins"):
        derec_spark.sample(spark, replace(bundle, logs=logs), seed=2, subjects=10)


def test_detect_lists_the_rules(directory, run_cli, spark):
    exit_code, output = run_cli("detect", f"--config={directory / 'job.yaml'}")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert exit_code == 0
    assert any(re.fullmatch(r"references paid_invoice references lines.invoice 2\d\d 1.000", line) for line in lines)
    assert "checks credit + coupon <= 30 300 1.000" in lines
    tables = {name: spark.read.parquet(str(directory / f"{name}.parquet")) for name in LOGS}
    [row] = derec_spark.detect(tables, subject="subject_id").where("column = 'paid_invoice'").collect()
    assert row.kind == "identifier"
    assert {rule.hint: json.loads(rule.value) for rule in row.rules}["references"] == {"paid_invoice": "lines.invoice"}
