"""Defines the text formats of numbers, booleans, dates and timestamps in CSV cells."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.io.csv.escaping import deserialize_cell
from derec_spark.io.precision import DOUBLE_DIGITS, DOUBLE_KEY_PATTERN, may_lose_digits

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH_REGEX = rf"(?i:{'|'.join(_MONTHS)})[A-Za-z]{{0,6}}\.?"
_TIME_REGEX = r"(?:T|,? )\d\d?:\d\d(?::\d\d(?:\.\d{1,9})?)?(?: ?[AaPp][Mm])?"
_ZONE_REGEX = r" ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)"
_DIGIT_GROUP_SEPARATORS = " \u00a0\u202f'\u2019"
DEFAULT_MAX_YEAR = 2068
"""The latest year that a two-digit year can denote. As in POSIX, 68 is 2068 and 69 is 1969."""


@dataclass(frozen=True)
class CellFormat:
    """A text format of one data type, and the Spark expressions that parse it."""

    pattern: str
    """A regular expression for the whole cell, valid in both Python and Java."""
    data_type: T.DataType
    normalize_cell: Callable[[Column], Column] = lambda cell: cell
    """Rewrites a matching cell as text that Spark can cast to `data_type`."""
    assumption: tuple[str, str] | None = None
    """The CsvOptions field and value that this format assumes, if another value would parse cells differently."""
    needs_review: Callable[[Column], Column] | None = None
    """True for a cell that parses, but possibly to the wrong value: a long number, or a two-digit year."""

    def is_match(self, cell: str) -> bool:
        return re.fullmatch(self.pattern, cell, re.ASCII) is not None

    def parse_cell(self, cell: Column) -> Column:
        return self.normalize_cell(cell).try_cast(self.data_type)

    def is_invalid(self, cell: Column) -> Column:
        return (cell != "") & ~(cell.rlike(rf"^(?:{self.pattern})\z") & self.parse_cell(cell).isNotNull())


def list_cell_formats(max_year: int | None) -> list[CellFormat]:
    """Return the candidate formats for type inference, narrowest first. `max_year` resolves two-digit years."""
    return [
        *_generate_number_formats(),
        CellFormat("(?i:true|false)", T.BooleanType()),
        *_generate_datetime_formats(max_year),
    ]


def list_key_formats() -> list[CellFormat]:
    """Return the formats of a subject column, each of which maps distinct cells to distinct values."""
    return [
        CellFormat(r"0|-?[1-9]\d{0,18}", T.LongType()),
        CellFormat(DOUBLE_KEY_PATTERN, T.DoubleType()),
        CellFormat(rf"0|-?[1-9]\d{{0,{DOUBLE_DIGITS - 1}}}|(?i:nan)", T.DoubleType()),
    ]


def list_cell_formats_for_type(expected_type: T.DataType, max_year: int | None) -> list[CellFormat]:
    """Return the candidate formats for a column that must have `expected_type`."""
    base_formats: list[CellFormat] = []
    if isinstance(expected_type, T.NumericType):
        base_formats = [replace(cell_format, needs_review=None) for cell_format in _generate_number_formats()]
    elif isinstance(expected_type, T.DateType | T.TimestampType | T.TimestampNTZType):
        base_formats = list(_generate_datetime_formats(max_year))
    return [
        *(replace(cell_format, data_type=expected_type) for cell_format in base_formats),
        CellFormat("(?s:.*)", expected_type, lambda cell: deserialize_cell(cell, expected_type)),
    ]


def _generate_number_formats() -> Iterator[CellFormat]:
    # A leading zero indicates a code, and a plus sign before many digits a telephone number. Both stay text.
    yield CellFormat(r"-?(?:0|[1-9]\d{0,18})|\+(?:0|[1-9]\d{0,5})", T.LongType())
    for decimal_separator, thousands_separator in (".,", ",."):
        grouped_regex = rf"[1-9]\d{{0,2}}(?:[{thousands_separator}{_DIGIT_GROUP_SEPARATORS}]\d{{3}}){{1,5}}"
        integer_regex = rf"(?:0|[1-9]\d{{0,15}}|{grouped_regex})"
        float_regex = (
            rf"(?:(?:{integer_regex}(?:[{decimal_separator}]\d+)?|[{decimal_separator}]\d+)"
            rf"(?:[eE][-+]?\d{{1,3}})?|(?i:inf|infinity|nan))"
        )
        normalize_number = partial(
            _normalize_number, decimal_separator=decimal_separator, thousands_separator=thousands_separator
        )
        assumption = ("decimal", decimal_separator)
        for unsigned_regex, data_type in ((integer_regex, T.LongType()), (float_regex, T.DoubleType())):
            signed_regex = rf"(?!\+[\d ]{{7,}}$)[-+\u2212]?{unsigned_regex}"
            accounting_regex = rf"{signed_regex}|\({unsigned_regex}\)|{unsigned_regex}-"
            for pattern, normalize in (
                (signed_regex, normalize_number),
                (accounting_regex, partial(_normalize_accounting_number, normalize_number=normalize_number)),
            ):
                needs_review = partial(may_lose_digits, to_number=normalize) if unsigned_regex == float_regex else None
                yield CellFormat(pattern, data_type, normalize, assumption, needs_review)


def _normalize_number(cell: Column, decimal_separator: str, thousands_separator: str) -> Column:
    return F.translate(cell, f"{decimal_separator}\u2212{thousands_separator}{_DIGIT_GROUP_SEPARATORS}", ".-")


def _normalize_accounting_number(cell: Column, normalize_number: Callable[[Column], Column]) -> Column:
    """Rewrite the accounting notations (5) and 5- in `cell` as -5, then apply `normalize_number`."""
    return normalize_number(F.regexp_replace(cell, r"^\((.*)\)$|^(.*)-$", "-$1$2"))


def _generate_datetime_formats(max_year: int | None) -> Iterator[CellFormat]:
    numeric_date_regex = r"(?=\d\d?[-/]|\d\d\.\d\d\.|\d\d?\.\d\d?\.\d{4})(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)"
    date_formats = [
        (r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", "ymd", None),
        (numeric_date_regex, "dmy", ("date_order", "dmy")),
        (numeric_date_regex, "mdy", ("date_order", "mdy")),
        (rf"(\d\d?)\.?[- ]({_MONTH_REGEX})[- ](\d{{4}}|\d\d)", "dby", None),
        (rf"({_MONTH_REGEX}) (\d\d?),? (\d{{4}})", "bdy", None),
    ]
    types_by_time_regex = {
        "": T.DateType(),
        f"(?:{_TIME_REGEX})?": T.TimestampNTZType(),
        _TIME_REGEX + _ZONE_REGEX: T.TimestampType(),
    }
    for time_regex, data_type in types_by_time_regex.items():
        yield CellFormat(r"\d{4}-\d\d-\d\d" + time_regex.replace("(?: ?[AaPp][Mm])?", "").replace(",?", ""), data_type)
        for date_regex, order, assumption in date_formats:
            normalize = _build_iso_normalizer(date_regex, order, bool(time_regex), max_year or DEFAULT_MAX_YEAR)
            is_century_unknown = max_year is None and order in ("dmy", "mdy", "dby")
            needs_review = partial(_has_ambiguous_century, date_regex=date_regex) if is_century_unknown else None
            yield CellFormat(date_regex + time_regex, data_type, normalize, assumption, needs_review)


def _has_ambiguous_century(cell: Column, date_regex: str) -> Column:
    """Return whether `cell` has a two-digit year that DEFAULT_MAX_YEAR puts in the future."""
    future_years = [f"{year % 100:02}" for year in range(datetime.now().year + 1, DEFAULT_MAX_YEAR + 1)]
    return F.regexp_extract(cell, f"^{date_regex}", 3).isin(future_years)


def _expand_year(two_digit_year: Column, max_year: int) -> Column:
    return max_year - F.pmod(max_year - two_digit_year.try_cast("int"), F.lit(100))


def _build_iso_normalizer(date_regex: str, order: str, has_time: bool, max_year: int) -> Callable[[Column], Column]:
    """Return a function that rewrites a cell in ISO 8601 order.

    `order` names the capture groups of `date_regex`: y for year, m for month number, b for month name, d for day.
    """

    def normalize_cell(cell: Column) -> Column:
        components = {
            component: F.regexp_extract(cell, f"^{date_regex}", group) for group, component in enumerate(order, 1)
        }
        year = F.when(F.length(components["y"]) == 4, components["y"]).otherwise(
            _expand_year(components["y"], max_year).cast("string")
        )
        if "b" in components:
            components["m"] = F.array_position(
                F.array(*map(F.lit, _MONTHS)), F.lower(components["b"].substr(1, 3))
            ).cast("string")
        iso_date = F.concat_ws("-", year, components["m"], components["d"])
        if not has_time:
            return iso_date
        return F.concat(iso_date, _normalize_time(F.regexp_replace(cell, f"^{date_regex}(?:T|,? )?", "")))

    return normalize_cell


def _normalize_time(time_text: Column) -> Column:
    """Convert `time_text` to the 24-hour clock, with a leading space. An empty string stays empty."""
    hour = F.substring_index(time_text, ":", 1).try_cast("int")
    meridiem = F.lower(F.regexp_extract(time_text, "(?i)[ap]m", 0))
    hour = F.when(meridiem == "", hour).otherwise(hour % 12 + (meridiem == "pm").cast("int") * 12)
    remainder = F.regexp_replace(time_text, r"^\d+|(?i) ?[ap]m", "")
    return F.when(time_text == "", "").otherwise(F.concat(F.lit(" "), hour.cast("string"), remainder))
