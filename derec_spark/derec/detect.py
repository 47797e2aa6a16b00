"""Implements DEREC's Detect step as two Spark aggregations over all logs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BinaryType, StringType, StructType

from derec_spark.config.limits import MAX_CELL_BYTES
from derec_spark.derec.rule import ContextualRule, VariationCounts
from derec_spark.io.schemas import find_leaves
from derec_spark.io.validation import Logs
from simpro_spark import Decision
from simpro_spark.data.logs import SUBJECT, SparkLog
from simpro_spark.errors import InputError

FREQUENCY_SAMPLE_ROWS = 100_000
"""The approximate sample size for value frequencies, which affect only the expected variation in kappa."""
_MICROSECOND_FORMAT = "yyyyMMddHHmmssSSSSSS"


@dataclass(frozen=True)
class DetectionResult:
    decisions: list[Decision]
    digest: int
    """A hash of the log's cells that is independent of the row order."""

    @property
    def contextual_columns(self) -> list[str]:
        return [decision.column for decision in self.decisions if decision.contextual]


def detect_contextual_columns(logs: Logs, rules: Mapping[str, ContextualRule]) -> dict[str, DetectionResult]:
    """Classify each column of `logs` with that log's entry in `rules`. Every log needs a row with a non-null key."""
    aggregates = _collect_frames({name: _aggregate_by_row_count(log) for name, log in logs.items()})
    for name, rows in aggregates.items():
        _reject_oversized_cells(logs[name], rows)
    row_count_histograms = {name: {row.n: row.subjects for row in rows} for name, rows in aggregates.items()}
    row_counts = {
        name: sum(n * subject_count for n, subject_count in row_count_histograms[name].items()) for name in logs
    }
    frequencies = _collect_frames({name: _count_value_frequencies(log, row_counts[name]) for name, log in logs.items()})
    detections = {}
    for name, log in logs.items():
        column_histograms: dict[int, dict[int, int]] = defaultdict(dict)
        for row in frequencies[name]:
            column_histograms[row.pos][row.n] = row.distinct_values
        rule, decisions = rules[name], []
        for i, field in enumerate(log.fields.values()):
            counts = VariationCounts(
                row_count_histograms[name], sum(row.varying[i] for row in aggregates[name]), column_histograms[i]
            )
            is_contextual, reason = rule.classify_column(field.name, counts)
            decisions.append(Decision(name, field.name, is_contextual, counts.constant_fraction, counts.kappa, reason))
        detections[name] = DetectionResult(decisions, sum(row.digest for row in aggregates[name]))
    return detections


def build_cell_hash_sql(log: SparkLog) -> list[str]:
    """Return SQL for a 64-bit hash of each column of `log`. Null hashes like any other value.

    Comparing the minimum and maximum hash tests for constancy much more cheaply than counting distinct values.
    """
    # Spark's hash skips nulls inside an array or a struct, so those are hashed as JSON.
    options = f"map('timestampFormat', '{_MICROSECOND_FORMAT}', 'timestampNTZFormat', '{_MICROSECOND_FORMAT}')"
    return [
        f"xxhash64(to_json({column}, {options}))"
        if isinstance(field.dataType, ArrayType | StructType)
        else f"xxhash64({column})"
        for column, field in log.fields.items()
    ]


def build_row_hash_sql(cell_expressions: list[str]) -> str:
    return f"xxhash64({', '.join([f'string({SUBJECT})', *cell_expressions])})"


def _build_oversized_index_sql(log: SparkLog) -> str:
    """Return SQL for the index of a column whose cell exceeds MAX_CELL_BYTES, or null if the row has none."""
    cases = [
        f"WHEN octet_length({column}) > {MAX_CELL_BYTES} THEN {index}"
        if isinstance(field.dataType, StringType | BinaryType)
        else f"WHEN exists({values}, value -> octet_length(value) > {MAX_CELL_BYTES}) THEN {index}"
        for index, (column, field) in enumerate(log.fields.items())
        for _, values in find_leaves(column, field.dataType, (StringType, BinaryType))
    ]
    return f"CASE {' '.join(cases)} END" if cases else "int(NULL)"


def _reject_oversized_cells(log: SparkLog, aggregates: list[Row]) -> None:
    if indices := [row.oversized_index for row in aggregates if row.oversized_index is not None]:
        column = list(log.fields.values())[min(indices)].name
        raise InputError(
            f"Column {column!r} of table {log.name} has a cell of more than {MAX_CELL_BYTES:,} bytes, which is the "
            f"limit. Shorten it, or exclude the column with --drop {log.name}.{column}."
        )


def _hash_cells(log: SparkLog, *extra_columns: str) -> DataFrame:
    cells = [f"{cell} AS {column}" for cell, column in zip(build_cell_hash_sql(log), log.fields, strict=True)]
    return log.rows.where(f"{SUBJECT} IS NOT NULL").selectExpr(SUBJECT, *extra_columns, *cells)


def _aggregate_by_row_count(log: SparkLog) -> DataFrame:
    """Return, per row count n, the number of subjects, and for each column the number of them in which it varies."""
    variation_flags = (F.expr(f"int(min({column}) != max({column})) AS {column}") for column in log.fields)
    digest = F.expr(f"sum({build_row_hash_sql(list(log.fields))} >> 40) AS digest")
    oversized = F.expr("min(oversized_index) AS oversized_index")
    rows = _hash_cells(log, f"{_build_oversized_index_sql(log)} AS oversized_index")
    subjects = rows.groupBy(SUBJECT).agg(F.expr("count(*) AS n"), digest, oversized, *variation_flags)
    varying_counts_sql = (
        f"cast(array({', '.join(f'sum({column})' for column in log.fields)}) AS array<long>) AS varying"
    )
    return subjects.groupBy("n").agg(
        *map(F.expr, ["count(*) AS subjects", "sum(digest) AS digest", varying_counts_sql]), oversized
    )


def _count_value_frequencies(log: SparkLog, row_count: int) -> DataFrame:
    """Return, per column index `pos` and frequency n, the number of distinct values that occur in n rows."""
    sample = _hash_cells(log)
    if row_count > FREQUENCY_SAMPLE_ROWS:
        sample = sample.where(f"pmod({build_row_hash_sql(list(log.fields))}, {row_count}) < {FREQUENCY_SAMPLE_ROWS}")
    cells = sample.selectExpr(f"posexplode(cast(array({', '.join(log.fields)}) AS array<long>))")
    value_counts = cells.groupBy("pos", "col").count().withColumnRenamed("count", "n")
    return value_counts.groupBy("pos", "n").count().withColumnRenamed("count", "distinct_values")


def _collect_frames(frames: dict[str, DataFrame]) -> dict[str, list]:
    """Collect the rows of several small `frames` with the same schema in one Spark job."""
    tagged = (frame.selectExpr("*", f"{i} AS log") for i, frame in enumerate(frames.values()))
    rows = reduce(DataFrame.union, tagged).collect()
    return {name: [row for row in rows if row.log == i] for i, name in enumerate(frames)}
