"""Tests the entry points on Spark: data types, keys, large inputs, hand-backs and invalid input."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

import simpro_spark as simpro
from simpro_spark.data.limits import MAX_COLUMNS
from simpro_spark.errors import InputError
from simpro_spark.execution import inputs
from simpro_spark.execution.in_memory import InMemoryAuditInput
from simpro_spark.fidelity import tiles
from simpro_spark.privacy.checks import OWN_RECORD
from tests.support import clinic_logs, in_memory_audit
from tests.support.log_transforms import concatenate_logs, permute_subject_keys

REAL, HOLDOUT, INDEPENDENT = (
    clinic_logs.generate_logs(400, 0),
    clinic_logs.generate_logs(150, 1),
    clinic_logs.generate_logs(400, 2),
)


@pytest.fixture(scope="module")
def real_tables(spark_converter):
    return spark_converter(REAL)


def test_import_is_lazy_and_excludes_derec():
    script = (
        "import sys, simpro_spark; assert not {'pyspark', 'numpy'} & set(sys.modules);"
        "simpro_spark.audit; assert not {'derec_spark', 'torch', 'sklearn', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_multi_task_grid_equals_single_task_grid(real_tables, spark_converter, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_TASK_CELLS", 10_000)
    monkeypatch.setattr(inputs, "MAX_BUCKET_CELLS", 6000)
    monkeypatch.setattr(tiles, "TARGET_TASK_COST", 1_000_000)
    actual = simpro.grid(real_tables, {"independent": spark_converter(INDEPENDENT)}, subject="subject").set_index(
        ["given", "target"]
    )
    expected = in_memory_audit.run_grid(REAL, INDEPENDENT)
    pd.testing.assert_frame_equal(actual[list(expected)], expected, atol=1e-9)


def test_job_above_task_capacity_runs_distributed(real_tables):
    def get_input_type(task_count, audit_input):
        audit_input.start_pipeline(lambda batches: []).add_stage(lambda records: [], task_count)
        return type(audit_input)

    for task_count, expected in [(2, InMemoryAuditInput), (3, inputs.AuditInput)]:
        assert inputs.AuditInput(real_tables, {}, "subject").run_job(partial(get_input_type, task_count)) is expected


def test_large_inputs_are_sampled_for_levels_and_counted_in_full(real_tables, spark, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_TASK_CELLS", 20_000)
    monkeypatch.setattr(inputs, "TARGET_SAMPLE_CELLS", 5000)
    monkeypatch.setattr(inputs, "MIN_SAMPLE_SUBJECTS", 100)
    result = simpro.audit(real_tables, {"same": real_tables}, subject="subject", method="paper")
    assert np.allclose(result.tables["grid"][["p_value", "distance"]], [1, 0])
    assert list(result.tables["sizes"]["subjects"]) == [400, 400]
    assert result.verdict.passed and "Privacy was not judged" in result.html()
    assert spark._jsparkSession.sharedState().cacheManager().isEmpty()


def test_columns_of_any_data_type_are_compared_by_value(spark):
    columns = {
        "day": ("date_add(date'2020-01-01', int(id % 9))", "to_timestamp_ntz(day)"),
        "event_time": ("timestamp_seconds(id * 977)", "event_time"),
        "price": ("cast(id / 4 as decimal(9, 2))", "double(price)"),
        "ratio": ("float(id / 10)", "id / 10"),
        "tags": ("array(id % 2, id % 3)", "tags"),
        "pairs": ("map('k', id % 2)", "pairs"),
        "blob": ("unhex(if(id % 2 = 0, 'FF', 'FE'))", "blob"),
        "duration": ("make_dt_interval(id % 3)", "duration"),
        "all_null": ("string(null)", "null"),
    }
    table = spark.range(0, 60, 1, 1).selectExpr("id", *(f"{sql} as {name}" for name, (sql, _) in columns.items()))
    other = table.selectExpr(*(f"{sql} as {name}" for name, (_, sql) in reversed(columns.items())), "id", "1 as extra")
    result = simpro.audit({"a": table}, {"other": {"a": other}}, subject="id")
    assert len(result.tables["grid"]) == len(columns) ** 2
    assert np.allclose(result.tables["grid"][["p_value", "p_pair", "distance"]], [1, 1, 0])
    assert "2020-01-05" in result.html()


def test_handback_matches_real_keys_of_another_type(real_tables, spark_converter):
    def cast_keys_to_double(tables):
        return {"b": tables["b"].withColumn("subject", F.col("subject").cast("double"))}

    holdout = spark_converter(HOLDOUT)
    handback = spark_converter(concatenate_logs({"b": REAL["b"]}, permute_subject_keys(HOLDOUT, "b", 0)))
    verdict = simpro.gate_handback(
        cast_keys_to_double(real_tables),
        handback,
        subject="subject",
        holdout=cast_keys_to_double(holdout),
        recipient="a",
    )
    assert OWN_RECORD in verdict.message and "the hand-back to a" in verdict.message


@pytest.mark.parametrize("target", ["b.dose", "b.drug"])
def test_utility_distinguishes_linked_from_unlinked_handback(target):
    real, holdout, independent = (clinic_logs.generate_logs(600, seed) for seed in range(3))
    linked, unlinked = (
        in_memory_audit.run_utility(real, holdout, handback, target)
        for handback in (independent, permute_subject_keys(independent, "b", 0))
    )
    assert linked.kept > 0.9 and abs(unlinked.kept) < 0.6


def test_utility_reports_unpredictable_or_invalid_target(real_tables, spark_converter):
    options = {"subject": "subject", "holdout": spark_converter(HOLDOUT), "recipient": "a"}
    utility = simpro.handback_utility(real_tables, {"b": real_tables["b"]}, target="b.payer", **options)
    assert utility.kept is None and "no better than chance" in utility.sentence
    with pytest.raises(InputError, match=r"no column 'a.age'. Set target to one of b.dose, b.drug"):
        simpro.handback_utility(real_tables, {"b": real_tables["b"]}, target="a.age", **options)


def test_error_names_missing_columns_and_mismatched_types(real_tables):
    other = {"a": real_tables["a"].drop("ward"), "b": real_tables["b"].withColumn("dose", F.lit("high"))}
    with pytest.raises(InputError, match=r"'candidate'.*a.ward is missing; b.dose is string, not double"):
        simpro.grid(real_tables, {"candidate": other}, subject="subject")


def test_invalid_input_is_rejected(real_tables, spark):
    wide = {"a": spark.range(1).selectExpr("id as subject", *(f"1 as x{i}" for i in range(MAX_COLUMNS + 1)))}
    cases = {
        "has no table b": (real_tables, {"candidate": {"a": real_tables["a"]}}, {}),
        "must map each synthesizer's name": (real_tables, real_tables, {}),
        "Unknown method 'fast'": (real_tables, {"candidate": real_tables}, {"method": "fast"}),
        f"supports 1 to {MAX_COLUMNS} columns": (wide, {"candidate": wide}, {}),
        "Table b has no rows": (real_tables | {"b": real_tables["b"].limit(0)}, {"candidate": real_tables}, {}),
    }
    for message, (tables, synthetic, options) in cases.items():
        with pytest.raises(InputError, match=message):
            simpro.grid(tables, synthetic, subject="subject", **options)
