"""Detects numbers in text files that lose digits when they are parsed as doubles."""

from collections.abc import Callable, Mapping
from decimal import Decimal

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

DOUBLE_DIGITS = 15
"""Every decimal with at most this many significant digits, in the normal range, round-trips through a double."""
DOUBLE_KEY_PATTERN = rf"-?[1-9]\d{{0,{DOUBLE_DIGITS - 1}}}\.0|0\.0|(?i:nan)"
"""Integer keys as pandas writes them in a column with nulls. Each double has only one such representation."""


def may_lose_digits(cell: Column, *, to_number: Callable[[Column], Column] = lambda cell: cell) -> Column:
    """Return a native filter that is true for every lossy `cell`, and for few others.

    `to_number` converts the cell to plain notation, such as -1.5e3, without lengthening it.
    """
    is_long = (F.octet_length(cell) > DOUBLE_DIGITS) | cell.contains("e") | cell.contains("E")
    number = to_number(cell)
    digits, parsed_digits = map(_extract_significand, (number, number.try_cast("double").cast("string")))
    return F.when(is_long, digits != parsed_digits)


def find_lossy_columns[Key](rows: DataFrame, numbers: Mapping[Key, Column]) -> set[Key]:
    """Return the keys of the array<string> columns in `numbers` that hold a number with no exact double round trip."""
    if not numbers:
        return set()

    def loses_digits(number: str) -> bool:
        """Return whether `number` differs from its double in both shortest and fixed-precision (%.17g) form."""
        written, parsed = Decimal(number), float(number)
        precision = len(written.as_tuple().digits) - 1
        return written not in (Decimal(repr(parsed)), Decimal(f"{parsed:.{precision}e}"))

    candidates = F.array(*(F.filter(array, lambda number: may_lose_digits(number)) for array in numbers.values()))
    exploded = rows.select(F.posexplode(candidates)).select("pos", F.explode("col").alias("number"))
    lossy = exploded.where(F.udf(loses_digits, "boolean", useArrow=False)("number")).select("pos").distinct()
    keys = list(numbers)
    return {keys[row.pos] for row in lossy.collect()}


def _extract_significand(number: Column) -> Column:
    """Return the digits without sign, decimal point, exponent, and leading or trailing zeros."""
    mantissa = F.substring_index(F.substring_index(number, "E", 1), "e", 1)
    return F.btrim(F.replace(mantissa, F.lit(".")), F.lit("+-0"))
