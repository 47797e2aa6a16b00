"""Test the public functions of `derec_spark` on DataFrames."""

import datetime
from decimal import Decimal

import pandas as pd
import pytest
from pyspark.sql import types as T

import derec_spark
from derec_spark.runtime import sampling
from derec_spark.runtime.errors import translate_spark_errors, wrap_task_errors
from tests.support import shop_logs


@pytest.fixture
def assert_reference_rows(reference_run, tmp_path):
    """Return a function that asserts that a `Result` has the synthetic rows of the reference run."""

    def assert_rows(result):
        for name in "ab":
            result.synthetic[name].toPandas().to_parquet(tmp_path / name)
        reference_run.assert_same_rows(tmp_path)

    return assert_rows


def build_shop_tables(spark, users, seed=0):
    return {
        "a": spark.createDataFrame(shop_logs.generate_visits(users, seed + 1)),
        "b": spark.createDataFrame(shop_logs.generate_orders(users, seed + 2)),
    }


def test_output_is_independent_of_row_order_and_partitioning(spark, reference_run, assert_reference_rows):
    tables = {
        name: pd.read_parquet(reference_run.directory / f"{name}.parquet").sample(frac=1, random_state=0)
        for name in "ab"
    }
    initial_conf = dict(spark.conf.getAll)
    result = derec_spark.synthesize(
        {name: spark.createDataFrame(table).repartition(3) for name, table in tables.items()}, **reference_run.settings
    )
    assert_reference_rows(result)
    assert spark.conf.getAll == initial_conf


def test_sample_from_directory_reproduces_rows_with_same_seed(spark, reference_run, assert_reference_rows):
    models_directory = str(reference_run.directory / "out/models")
    assert_reference_rows(derec_spark.sample(spark, models_directory, seed=reference_run.settings["seed"]))
    with pytest.raises(derec_spark.InputError, match="folds"):
        derec_spark.sample(spark, models_directory, folds=5)


def test_audit_passes_independent_sample_and_rejects_copy(spark):
    users = shop_logs.generate_users(500)
    real, holdout = build_shop_tables(spark, users[:200]), build_shop_tables(spark, users[200:300], seed=10)
    independent = build_shop_tables(spark, users[300:], seed=20)
    copy = {name: table.withColumn("user", table.user + 5000) for name, table in real.items()}

    result = derec_spark.audit(real, subject="user", synthetic={"independent": independent}, holdout=holdout)
    assert (result.audit.verdict.judged, result.audit.verdict.passed) == (True, True)
    assert "independent" in set(result.audit.tables["grid"].synthesizer)
    assert result.record["subjects"] == {"all": 200, "in_every_log": 200}

    with pytest.raises(derec_spark.PrivacyError, match="refused copy") as error_info:
        derec_spark.audit(real, subject="user", synthetic={"copy": copy}, holdout=holdout)
    assert error_info.value.result.audit.verdict.failures


def test_each_subgroup_has_one_task_in_descending_size_order(reference_run):
    tasks = {model["title"]: model["task"] for model in reference_run.read_metadata()["models"]}
    assert sorted(tasks.values()) == list(range(8))
    assert tasks["joint on subgroup region0"] == 7


def test_synthesize_and_sample_preserve_schemas_with_unusual_names_and_types(spark, monkeypatch):
    columns = {
        "the.key": (T.StringType(), lambda user, index: f"u{user}"),
        "subject": (T.LongType(), lambda user, index: 2**53 + 1 + user % 2),
        "a `b` [é]": (T.DecimalType(6, 2), lambda user, index: Decimal(index) / 4),
        "log": (T.ArrayType(T.IntegerType()), lambda user, index: [user % 2] * (index + 1)),
        "c0": (T.DateType(), lambda user, index: datetime.date(2024, 1, 1 + index + user % 3)),
        "task": (T.NullType(), lambda user, index: None),
    }
    schema = T.StructType([T.StructField(name, data_type, name != "c0") for name, (data_type, _) in columns.items()])
    rows = [[generate_value(u, i) for _, generate_value in columns.values()] for u in range(80) for i in range(3)]
    tables = {
        "odd": spark.createDataFrame(rows, schema),
        "only_key": spark.createDataFrame([(f"u{u // 2}",) for u in range(160)], "id string"),
        "only-context": spark.createDataFrame([(f"u{u // 2}", u // 2 % 3) for u in range(160)], "id string, n int"),
    }
    monkeypatch.setattr(sampling, "TARGET_CHUNK_ROWS", 500)
    monkeypatch.setattr(sampling, "TARGET_CHUNK_SUBJECTS", 1)
    subject = {"odd": "the.key", "only_key": "id", "only-context": "id"}
    result = derec_spark.synthesize(tables, subject=subject, steps=5, seed=0, subjects=150)
    for name, table in tables.items():
        assert result.synthetic[name].schema == table.schema
    sampled_rows = result.synthetic["odd"].collect()
    assert len({row["the.key"] for row in sampled_rows}) == 150
    assert {row["subject"] for row in sampled_rows} == {2**53 + 1, 2**53 + 2}

    resampled = derec_spark.sample(spark, result.models, subjects=40, seed=1).synthetic
    assert [resampled[name].schema for name in tables] == [table.schema for table in tables.values()]
    resampled_keys = {row["the.key"] for row in resampled["odd"].collect()}
    assert len(resampled_keys) == 40
    assert resampled_keys.isdisjoint(row[0] for row in rows)


def test_detect_returns_a_row_for_each_column(spark):
    tables = build_shop_tables(spark, shop_logs.generate_users(12))
    rows = derec_spark.detect(tables, subject="user", drop=["b.secret"]).collect()
    assert [(row.log, row.column) for row in rows if row.contextual] == [("a", "region"), ("b", "trait")]
    assert len(rows) == 6


def test_task_error_message_omits_data_values(spark):
    def raise_value_error(batches):
        with wrap_task_errors("Training on subgroup x"):
            yield int("a real value")

    with pytest.raises(derec_spark.DerecError) as error_info, translate_spark_errors():
        spark.range(1).mapInArrow(raise_value_error, "id long").collect()
    assert str(error_info.value).startswith("Training on subgroup x failed. ValueError in test_api.py")
    assert "real value" not in str(error_info.value)
