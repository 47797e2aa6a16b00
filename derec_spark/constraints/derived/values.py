"""Converts between Arrow columns and the values of formulas: float arrays with NaN for null, or Arrow arrays."""

from decimal import Decimal
from typing import TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from derec_spark.encoding.columns.conversions import from_integers, is_temporal_type, is_text_type, to_integers
from derec_spark.encoding.protection import has_min_subjects

type Values = np.ndarray | pa.Array

MAX_DECIMALS = 8
MAX_EXACT_INTEGER = 2**53
MICROSECONDS_PER_DAY = 86_400 * 10**6
_MICROSECOND_RANGE = -62_135_510_400 * 10**6, 253_402_214_400 * 10**6  # The years 1 to 9999, in every time zone.
_NANOSECOND_TYPE_RANGE = -9_223_000_000 * 10**6, 9_223_000_000 * 10**6  # In microseconds.


class FormulaError(Exception):
    """A formula is invalid or does not apply to its operands. The message holds no value of the data."""


def is_number_type(data_type: pa.DataType) -> bool:
    return types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)


def is_time(values: Values) -> TypeGuard[pa.Array]:
    return isinstance(values, pa.Array) and is_temporal_type(values.type)


def is_text(values: Values) -> TypeGuard[pa.Array]:
    return isinstance(values, pa.Array) and is_text_type(values.type)


def get_valid_mask(values: Values) -> np.ndarray:
    if isinstance(values, np.ndarray) or types.is_floating(values.type):
        return ~np.isnan(to_numbers(values))
    return values.is_valid().to_numpy(zero_copy_only=False)


def take_values(values: Values, indices: np.ndarray) -> Values:
    """Return the `values` at `indices`, with null for the index -1."""
    if isinstance(values, np.ndarray):
        return np.append(values, np.nan)[indices]
    return values.take(pa.array(indices, mask=indices < 0))


def to_numbers(values: Values) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    if types.is_decimal(values.type):
        return np.where(get_valid_mask(values), to_integers(values).astype(float) / 10.0**values.type.scale, np.nan)
    if not (is_number_type(values.type) or types.is_boolean(values.type) or types.is_null(values.type)):
        raise FormulaError(f"it uses a value of type {values.type} as a number")
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def to_sort_keys(values: Values) -> np.ndarray:
    """Return floats that have the order of the numbers, times or strings in `values`, with NaN for null."""
    if is_time(values):
        return np.where(get_valid_mask(values), to_integers(values), np.nan)
    if is_text(values):
        return np.where(get_valid_mask(values), pc.rank(values, tiebreaker="dense").to_numpy(), np.nan)
    return to_numbers(values)


def to_microseconds(times: Values, *, is_local: bool) -> np.ndarray:
    """Return the microseconds since 1970 of `times`: in their time zone if `is_local`, and otherwise in UTC."""
    if not is_time(times):
        raise FormulaError("it uses a value that is not a date or a timestamp as a time")
    unit = getattr(times.type, "unit", "day")
    factor = {"day": MICROSECONDS_PER_DAY, "s": 10**6, "ms": 10**3}.get(unit, 1)
    integers = to_integers(times) // (1000 if unit == "ns" else 1)
    microseconds = np.where(get_valid_mask(times), integers * float(factor), np.nan)
    if is_local and get_time_zone(times) not in (None, "UTC"):
        local_times = pc.local_timestamp(from_microseconds(microseconds, get_time_zone(times)))
        return to_microseconds(local_times, is_local=False)
    return microseconds


def from_microseconds(microseconds: np.ndarray, time_zone: str | None = None) -> pa.Array:
    integers = np.rint(np.nan_to_num(microseconds)).clip(*_MICROSECOND_RANGE).astype(np.int64)
    return from_integers(integers, np.isnan(microseconds), pa.timestamp("us", time_zone))


def get_time_zone(times: Values) -> str | None:
    return getattr(getattr(times, "type", None), "tz", None)


def convert_values(values: Values, data_type: pa.DataType, decimals: int | None) -> pa.Array:
    """Convert `values` to `data_type`. Numbers are rounded to `decimals`, and clipped to the range of the type."""
    if isinstance(values, pa.Array) and values.type == data_type:
        return values
    if is_temporal_type(data_type):
        return _convert_times(values, data_type)
    if is_text_type(data_type) and is_text(values):
        return values.cast(data_type)
    if not (is_number_type(data_type) or types.is_boolean(data_type)):
        raise FormulaError(f"its result cannot be converted to the column's type {data_type}")
    numbers = to_numbers(values).clip(-1e290, 1e290)
    is_null, numbers = np.isnan(numbers), np.nan_to_num(numbers if decimals is None else np.round(numbers, decimals))
    if types.is_boolean(data_type):
        return pa.array(numbers != 0, mask=is_null)
    if types.is_floating(data_type):
        limit = float(np.finfo(f"float{data_type.bit_width}").max)
        return pa.array(numbers.clip(-limit, limit) + 0.0, mask=is_null).cast(data_type, safe=False)
    if types.is_integer(data_type):
        limit = min(2 ** (data_type.bit_width - 1) - 1, 2**63 - 1024)
        return from_integers(np.rint(numbers).clip(-limit - 1, limit).astype(np.int64), is_null, data_type)
    limit = 10**data_type.precision - 1
    if limit < MAX_EXACT_INTEGER or (np.abs(numbers) < min(MAX_EXACT_INTEGER, limit) / 10**data_type.scale).all():
        integers = np.rint(numbers * 10.0**data_type.scale).clip(-float(limit), float(limit)).astype(np.int64)
    else:  # Scaling the shortest decimal representation does not add the digits of a binary rounding error.
        scaled = (round(Decimal(repr(number)).scaleb(data_type.scale)) for number in numbers.tolist())
        integers = np.array([max(-limit, min(integer, limit)) for integer in scaled], object)
    return from_integers(integers, is_null, data_type)


def infer_decimals(column: pa.Array, subject_indices: np.ndarray) -> int | None:
    """Return the number of decimal places that fewer than MIN_SUBJECTS subjects exceed, or None if it is not fixed."""
    if not (types.is_floating(column.type) or types.is_decimal(column.type)):
        return 0
    numbers = to_numbers(column)
    tolerances = compute_float_tolerances(numbers, column.type)
    with np.errstate(all="ignore"):
        for decimals in range(MAX_DECIMALS + 1):
            if not has_min_subjects(np.abs(np.round(numbers, decimals) - numbers) > tolerances, subject_indices):
                return decimals
    return getattr(column.type, "scale", None)


def compute_float_tolerances(numbers: np.ndarray, data_type: pa.DataType) -> np.ndarray:
    """Return the error that floating-point arithmetic can have left in each of `numbers`."""
    magnitudes = np.where(np.isfinite(numbers), np.abs(numbers), 0)
    if types.is_float32(data_type):
        return 3e-7 * magnitudes
    return 1e-13 * (magnitudes + 100 * np.median(magnitudes[magnitudes > 0] if magnitudes.any() else 0))


def _convert_times(times: Values, data_type: pa.DataType) -> pa.Array:
    """A time without a zone and a time with a zone correspond if their local times are equal."""
    time_zone = getattr(data_type, "tz", None)
    microseconds = to_microseconds(times, is_local=time_zone is None)
    if time_zone and not get_time_zone(times):
        zoned = pc.assume_timezone(
            from_microseconds(microseconds), time_zone, ambiguous="earliest", nonexistent="latest"
        )
        microseconds = to_microseconds(zoned, is_local=False)
    unit = getattr(data_type, "unit", "day")
    limits = _NANOSECOND_TYPE_RANGE if unit == "ns" else _MICROSECOND_RANGE
    integers = np.nan_to_num(microseconds).clip(*limits).astype(np.int64)
    divisor = {"day": MICROSECONDS_PER_DAY, "s": 10**6, "ms": 10**3}.get(unit, 1)
    return from_integers(integers * 1000 if unit == "ns" else integers // divisor, np.isnan(microseconds), data_type)
