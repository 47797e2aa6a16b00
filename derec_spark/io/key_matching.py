"""Matches text keys that differ only in letter case, surrounding whitespace or number formatting."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from itertools import permutations

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import CharType, StringType, VarcharType

from simpro_spark.data.logs import SUBJECT, SparkLog
from simpro_spark.errors import InputError

TOLERATED_FRACTION = 0.01
"""Of the keys that link two logs, the fraction that may match only after normalization without an error."""
MIN_REPORTED_COUNT, ALWAYS_REPORTED_COUNT = 5, 1000
"""The bounds of the count that TOLERATED_FRACTION gives."""

_ORIGINAL_KEY = "original_key"


def normalize_key(key: Column) -> Column:
    """Fold case, trim whitespace, and format integers canonically: 0550, +550 and 550.00 become 550."""
    folded = F.lower(F.upper(F.regexp_replace(key, r"(?U)^\s+|\s+$", "")))
    is_integer = folded.rlike(r"^\+?(?:\d+|\d{1,3}(?:[, ']\d{3})+)(?:\.0+)?$")
    unformatted = F.when(is_integer, F.regexp_replace(folded, r"[+, ']|\.0+$", "")).otherwise(folded)
    return F.regexp_replace(unformatted, r"^([a-z]*[-_]?)0+(?=\d+$)", "$1")


def normalize_keys(logs: Mapping[str, SparkLog]) -> dict[str, SparkLog]:
    return {
        name: replace(log, rows=log.rows.withColumn(SUBJECT, normalize_key(F.col(SUBJECT))), original_rows=log.rows)
        if _has_text_key(log)
        else log
        for name, log in logs.items()
    }


def restore_keys(rows: DataFrame, log: SparkLog) -> DataFrame:
    """Replace SUBJECT in `rows` with the key as `log` has it. Of several variants, the first in sort order is used."""
    if log.original_rows is None:
        return rows
    original_keys = log.original_rows.select(F.col(SUBJECT).alias(_ORIGINAL_KEY)).distinct()
    by_subject = original_keys.groupBy(normalize_key(F.col(_ORIGINAL_KEY)).alias(SUBJECT))
    mapping = by_subject.agg(F.min(_ORIGINAL_KEY).alias(_ORIGINAL_KEY))
    return rows.join(mapping, SUBJECT).withColumn(SUBJECT, F.col(_ORIGINAL_KEY)).drop(_ORIGINAL_KEY)


def reject_inexact_matches(logs: Mapping[str, SparkLog]) -> None:
    """Raise if many keys of one log match another's only after normalization. Runs no job without text keys."""
    if not any(map(_has_text_key, logs.values())):
        return
    names, pairs = list(logs), list(permutations(range(len(logs)), 2))
    for (source, target), (exact_count, inexact_count) in zip(pairs, _count_matches(logs, pairs), strict=True):
        link_count = exact_count + inexact_count
        threshold = min(max(TOLERATED_FRACTION * link_count, MIN_REPORTED_COUNT), ALWAYS_REPORTED_COUNT)
        if inexact_count >= threshold or inexact_count > exact_count:
            raise InputError(
                f"{inexact_count:,} keys of table {names[source]} match a key of table {names[target]} only if letter "
                f"case, surrounding whitespace, zero padding and number formatting are ignored; {exact_count:,} match "
                "exactly. Give --key-matching normalized to treat such keys as one subject, or --key-matching exact "
                "to keep them distinct (`key_matching` in a configuration file or in Python)."
            )


def _count_matches(logs: Mapping[str, SparkLog], pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return, per (source, target) pair of log indices, the source keys with an exact and with an inexact match."""
    indices = range(len(logs))
    keys = (log.rows.selectExpr(SUBJECT, f"{index} AS log") for index, log in enumerate(logs.values()))
    by_key = (
        reduce(DataFrame.union, keys)
        .dropna()
        .groupBy(SUBJECT)
        .agg(*(F.expr(f"bool_or(log = {i}) AS in{i}") for i in indices))
    )
    by_normalized_key = by_key.groupBy(normalize_key(F.col(SUBJECT).cast("string"))).agg(
        *(F.expr(f"count_if(in{i}) AS count{i}") for i in indices),
        *(F.expr(f"count_if(in{i} AND in{j}) AS exact{i}_{j}") for i, j in pairs),
    )
    totals = (
        f"array(coalesce(sum(exact{i}_{j}), 0), coalesce(sum(if(count{j} > 0, count{i} - exact{i}_{j}, 0)), 0))"
        for i, j in pairs
    )
    return [(exact, inexact) for exact, inexact in by_normalized_key.selectExpr(*totals).collect()[0]]


def _has_text_key(log: SparkLog) -> bool:
    return isinstance(log.schema[log.key].dataType, StringType | CharType | VarcharType)
