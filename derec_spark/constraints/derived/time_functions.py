"""The functions of dates and timestamps in formulas. Calendar fields are those of the column's time zone."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.constraints.derived.values import (
    MICROSECONDS_PER_DAY,
    Values,
    from_microseconds,
    get_time_zone,
    to_microseconds,
    to_numbers,
)

UNIT_MICROSECONDS = {
    "weeks": 7 * MICROSECONDS_PER_DAY,
    "days": MICROSECONDS_PER_DAY,
    "hours": 3600 * 10**6,
    "minutes": 60 * 10**6,
    "seconds": 10**6,
    "milliseconds": 10**3,
}
_ARROW_FIELDS = ("year", "quarter", "month", "day", "day_of_year", "iso_week", "iso_year", "hour", "minute", "second")


def _to_local_times(times: Values) -> pa.Array:
    return from_microseconds(to_microseconds(times, is_local=True))


def _extract_field(arrow_function: str, times: Values) -> np.ndarray:
    return to_numbers(getattr(pc, arrow_function)(_to_local_times(times)))


def _truncate_times(times: Values, unit: str) -> pa.Array:
    return pc.floor_temporal(_to_local_times(times), unit=unit)


def _format_times(times: Values, pattern: str) -> pa.Array:
    return pc.strftime(_to_local_times(times).cast(pa.timestamp("s"), safe=False), pattern)


def _parse_times(values: Values, pattern: str) -> pa.Array:
    """A string that does not match `pattern` becomes null."""
    return pc.strptime(values, pattern, "us", error_is_null=True)


def _convert_time_zone(times: Values, time_zone: str) -> pa.Array:
    return from_microseconds(to_microseconds(times, is_local=False), time_zone)


def _compute_duration(unit_microseconds: int, start: Values, end: Values) -> np.ndarray:
    is_local = not (get_time_zone(start) and get_time_zone(end))
    return (to_microseconds(end, is_local=is_local) - to_microseconds(start, is_local=is_local)) / unit_microseconds


def _add_duration(unit_microseconds: int, times: Values, count: Values) -> pa.Array:
    microseconds = to_microseconds(times, is_local=False) + unit_microseconds * to_numbers(count)
    return from_microseconds(microseconds, get_time_zone(times))


def _split_months(times: Values) -> tuple[np.ndarray, np.ndarray]:
    """Return the months since 1970 of `times`, and the microseconds since the start of the month."""
    month_starts = _truncate_times(times, "month")
    months = (_extract_field("year", month_starts) - 1970) * 12 + _extract_field("month", month_starts) - 1
    return months, to_microseconds(times, is_local=True) - to_microseconds(month_starts, is_local=True)


def _count_whole_months(start: Values, end: Values) -> np.ndarray:
    (start_months, start_offsets), (end_months, end_offsets) = _split_months(start), _split_months(end)
    return end_months - start_months - (end_offsets // MICROSECONDS_PER_DAY < start_offsets // MICROSECONDS_PER_DAY)


def _add_months(times: Values, count: Values) -> pa.Array:
    """A day that the resulting month lacks becomes its last day."""
    months, offsets = _split_months(times)
    months = months + np.rint(to_numbers(count))
    month_starts = np.nan_to_num(months).clip(-(10**5), 10**5).astype(np.int64) + np.array([[0], [1]])
    first_days, end_days = month_starts.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    days = np.minimum(first_days + offsets // MICROSECONDS_PER_DAY, end_days - 1)
    microseconds = days * MICROSECONDS_PER_DAY + offsets % MICROSECONDS_PER_DAY
    return from_microseconds(np.where(np.isnan(months), np.nan, microseconds))


TIME_FUNCTIONS: dict[str, Callable[..., Values]] = {
    **{field: partial(_extract_field, field) for field in _ARROW_FIELDS},
    **{f"{unit}_between": partial(_compute_duration, length) for unit, length in UNIT_MICROSECONDS.items()},
    **{f"add_{unit}": partial(_add_duration, length) for unit, length in UNIT_MICROSECONDS.items()},
    "weekday": partial(_extract_field, "day_of_week"),
    "months_between": _count_whole_months,
    "years_between": lambda start, end: _count_whole_months(start, end) // 12,
    "add_months": _add_months,
    "date": lambda times: _truncate_times(times, "day"),
    "truncate": _truncate_times,
    "format": _format_times,
    "parse_time": _parse_times,
    "unix_time": lambda seconds: from_microseconds(to_numbers(seconds) * 10**6),
    "in_zone": _convert_time_zone,
}
