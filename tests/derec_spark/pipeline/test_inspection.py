import pytest

from derec_spark.config.commands import DetectSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.pipeline.inspection import iter_column_reports


def inspect_tables(spark, subject_count):
    log = spark.range(3 * subject_count).selectExpr("id div 3 AS user", "string(id % 2 = 0) AS flag")
    return workflows.run_detection({"a": log, "b": log}, DetectSettings(subject="user"), StagingArea())


def test_columns_have_no_kind_if_there_are_too_few_subjects(spark):
    assert [report["kind"] for report in iter_column_reports(inspect_tables(spark, 5))] == [None, None]


def test_a_renamed_constraint_key_raises(spark):
    inspection = inspect_tables(spark, 60)
    assert [report["kind"] for report in iter_column_reports(inspection)] == ["category", "category"]
    for key in ("kinds", "time", "lookups", "inequalities", "aligned"):
        renamed = {f"_{name}" if name == key else name: value for name, value in inspection["a"].items()}
        with pytest.raises(KeyError, match=key):
            list(iter_column_reports({"a": renamed}))
