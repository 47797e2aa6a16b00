"""Tests repair and rejection on the rows of a stub sampler, in which `twin` equals `x`."""

import pytest
from pyspark.sql import functions as F

from derec_spark.constraints.column_links import ColumnLinks
from derec_spark.derec.connect import StackedLogSchema
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import enforcement
from derec_spark.pipeline.declarations import RowDeclarations
from simpro_spark.errors import InputError

SCHEMA = StackedLogSchema("a", 0, ["x", "twin", "time", "square"])


def sample_rows(spark, monkeypatch, row_count_sql, checks, formulas=None, fixed_columns=("time",)):
    """Return the accepted rows of 40 subjects, and the number of rounds. Half of all values of `x` are below 50."""
    round_indices = []

    def sample_round(sampling_round, subjects):
        round_indices.append(index := sampling_round.index)
        subjects = spark.range(40).toDF("subject") if subjects is None else subjects.select("subject")
        attempts = subjects.withColumn(
            "attempt", F.expr(f"explode(sequence(0, {sampling_round.count_attempts(40) - 1}))")
        )
        attempts = attempts.withColumn("seed", F.xxhash64("subject", "attempt", F.lit(index)))
        rows = attempts.withColumn("position", F.expr(f"explode(sequence(1, {row_count_sql}))"))
        x = "pmod(xxhash64(seed, position), 100)"
        values = [
            f"{sql} AS {name}" for sql, name in zip([x, x, "position", "-1L"], SCHEMA.stacked_columns, strict=True)
        ]
        return rows.selectExpr("subject", "0 AS log", "position", *values, "0 AS task", "attempt")

    def load_links(declared_logs, _):
        links = ColumnLinks({*SCHEMA.columns}, {*fixed_columns}, [{"x", "twin"}])
        return [enforcement._DeclaredLog(*declared_logs[0], [([0], links)])]

    monkeypatch.setattr(enforcement, "_load_column_links", load_links)
    fields = spark.range(0).select(*(F.col("id").alias(name) for name in SCHEMA.columns)).schema.toNullable()
    declarations = RowDeclarations.parse(spark, "a", fields, formulas or {}, checks)
    rows = enforcement.sample_declared_rows(sample_round, [(SCHEMA, declarations)], [], 10_000, StagingArea())
    return rows.toDF("subject", "log", "position", *SCHEMA.columns).toArrow().to_pandas(), len(round_indices)


def test_repair_satisfies_checks_in_long_logs_without_resampling(spark, monkeypatch):
    checks = ["square >= 2500", "x % 10 != 3", "x != time OR time < 90"]
    rows, round_count = sample_rows(spark, monkeypatch, "200", checks, {"square": "x * x"})
    assert (round_count, len(rows)) == (1, 8000)
    assert ((rows.x >= 50) & (rows.x % 10 != 3) & ((rows.x != rows.time) | (rows.time < 90))).all()
    assert ((rows.twin == rows.x) & (rows.square == rows.x**2) & (rows.time == rows.position)).all()
    assert rows.x.mean() == pytest.approx(74.7, abs=1)


def test_rejection_keeps_the_row_counts_if_no_cell_can_be_copied(spark, monkeypatch):
    arguments = spark, monkeypatch, "1 + pmod(seed, 6)"
    expected, _ = sample_rows(*arguments, ["true"])
    rows, round_count = sample_rows(*arguments, ["x >= 25"], fixed_columns=["x"])
    assert round_count > 1
    assert (rows.subject.nunique(), rows.x.min() >= 25) == (40, True)
    # Accepting the first valid attempt would lose about a quarter of the rows.
    assert len(rows) > 0.9 * len(expected)


def test_expression_that_fails_on_a_synthetic_row_raises(spark, monkeypatch):
    with pytest.raises(InputError, match="fails with DIVIDE_BY_ZERO on a synthetic row"):
        sample_rows(spark, monkeypatch, "20", [], {"square": "time / x"})
