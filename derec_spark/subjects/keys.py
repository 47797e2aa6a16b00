"""Allocates synthetic subject keys: consecutive integers that fit every log's key type and equal no real key."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.io.validation import Logs
from simpro_spark.data.logs import SUBJECT, SparkLog
from simpro_spark.data.protection import MIN_SUBJECTS
from simpro_spark.errors import InputError

MAX_SEARCHED_BLOCKS = 100_000
MIN_EXPONENT = 6
"""New keys start at 10**6 or later if the type allows. Smaller real keys then have no effect on them."""
_MAX_LONG = 2**63 - 1
_MAX_EXACT_INTEGER: dict[type, int] = {
    T.ByteType: 2**7 - 1,
    T.ShortType: 2**15 - 1,
    T.IntegerType: 2**31 - 1,
    T.LongType: _MAX_LONG,
    T.FloatType: 2**24,
    T.DoubleType: 2**53,
    T.StringType: _MAX_LONG,
    T.BinaryType: _MAX_LONG,
}


@dataclass(frozen=True)
class UnusedKeyRange:
    start: int
    count: int

    def check_capacity(self, subject_count: int) -> None:
        if subject_count > self.count:
            raise InputError(
                f"The subject column's type has no room for {subject_count:,} new keys that are consecutive and "
                "distinct from the real keys. Cast it to bigint or string, or lower --subjects."
            )


def cast_key_to_long(logs: Logs) -> Column:
    """Return the subject key of `logs` as a long, or null where it cannot be cast."""
    key = F.col(SUBJECT)
    is_number = isinstance(next(iter(logs.values())).rows.schema[SUBJECT].dataType, T.NumericType)
    return (key if is_number else key.cast("string")).try_cast("long")


def count_key_digits(logs: Logs) -> Column:
    """Return the number of digits of a key that casts to a positive integer, and 0 for any other key."""
    number = cast_key_to_long(logs)
    return F.when(number > 0, F.length(number.cast("string"))).otherwise(0)


def find_unused_keys(logs: Logs, key_digit_counts: Sequence[int], subject_count: int) -> UnusedKeyRange:
    """Return a range of at least `subject_count` consecutive keys that do not occur in `logs`.

    The range starts at a power of ten above the MIN_SUBJECTS-th largest real key, so that no single key determines it.
    If no such range is large enough, a gap between the real keys is used. `key_digit_counts` is
    `SubjectCounts.top_key_digit_counts`.
    """
    max_value = min(map(_get_max_key_value, logs.values()))
    candidates = _find_unused_ranges(key_digit_counts, max_value)
    key_range = next((candidate for candidate in candidates if candidate.count >= subject_count), None)
    if key_range is None:
        key_range = _find_unused_block(logs, subject_count, min(MAX_SEARCHED_BLOCKS, (max_value + 1) // subject_count))
    key_range.check_capacity(subject_count)
    return key_range


def _find_unused_ranges(key_digit_counts: Sequence[int], max_key: int) -> Iterator[UnusedKeyRange]:
    """Yield, by preference, the ranges that start at a power of ten and end before a real key's number of digits."""
    fifth_digit_count = key_digit_counts[MIN_SUBJECTS - 1] if len(key_digit_counts) >= MIN_SUBJECTS else 0
    exponents = range(max(fifth_digit_count, 1), len(str(max_key)))
    for exponent in sorted(exponents, key=lambda exponent: exponent < MIN_EXPONENT):
        limits = [10 ** (digit_count - 1) for digit_count in key_digit_counts if digit_count > exponent]
        yield UnusedKeyRange(10**exponent, min([max_key + 1, *limits]) - 10**exponent)


def _find_unused_block(logs: Logs, block_size: int, block_count: int) -> UnusedKeyRange:
    """Return the first aligned block of `block_size` integers without a real key, or an empty range.

    The search covers `block_count` blocks upward from zero, and then as many downward.
    """
    numeric_keys = reduce(
        DataFrame.union, (log.rows.select(cast_key_to_long(logs).alias("key")) for log in logs.values())
    )
    keys_in_range = numeric_keys.where(F.col("key").between(-block_count * block_size, block_count * block_size - 1))
    used_blocks = {
        row[0]
        for row in keys_in_range.selectExpr(f"(key - pmod(key, {block_size})) div {block_size}").distinct().collect()
    }
    unused_blocks = (
        block for block in [*range(block_count), *range(-1, -block_count - 1, -1)] if block not in used_blocks
    )
    return next((UnusedKeyRange(block * block_size, block_size) for block in unused_blocks), UnusedKeyRange(0, 0))


def _get_max_key_value(log: SparkLog) -> int:
    data_type = log.schema[log.key].dataType
    if isinstance(data_type, T.DecimalType):
        return min(10 ** (data_type.precision - data_type.scale) - 1, _MAX_LONG)
    if type(data_type) not in _MAX_EXACT_INTEGER:
        raise InputError(
            f"The subject column of table {log.name} has the type {data_type.simpleString()}, for which keys cannot be "
            "generated. Check --subject, or cast the column to string."
        )
    return _MAX_EXACT_INTEGER[type(data_type)]
