"""Quantizes numbers, dates and timestamps with the coarsest step that represents them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext
from derec_spark.encoding.columns.conversions import from_integers, to_integers
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.sub_columns import (
    INVALID_VALUE,
    QuantizedColumn,
    SubColumnValues,
    get_null_mask,
    get_quantized_values,
)

MAX_QUANTIZED_VALUE = 2**52
"""Keeps quantized values, and the sum of any two, exact in float64."""
MAX_INEXACT_FRACTION = 0.01
"""The maximum fraction of the weight that may lose digits to a coarser step."""
FLOAT_SIGNIFICANT_DIGITS = 12
"""The precision of floats that have no fixed number of decimal places."""
_LOG_SHIFT, _STEPS_PER_DECADE = 330, 1e9
"""The parameters of logarithmic quantization. The shift makes log10 positive for every nonzero float64."""
_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_TIME_STEP_SECONDS = (86400, 3600, 1800, 900, 300, 60)
_EPOCH_SECONDS_RANGE = 946_684_800, 2_208_988_800  # The years 2000 to 2040.


@dataclass(frozen=True, kw_only=True)
class IntegerEncoder(ColumnEncoder):
    """Encodes integer multiples of a fixed unit: integers, decimals, dates and timestamps."""

    encoder_type: Literal["whole"] = "whole"
    step: int = 1
    offset: int = 0
    """Subtracted before quantization, so that large values with a narrow range keep their trailing digits."""
    scale: float = 1.0
    unit: str = "number"
    exact_values: list[int] = field(default_factory=list)
    """The common values that quantization would change. Decoding restores them exactly."""

    @property
    def kind(self) -> str:
        return "time" if self.unit == "time" else "number"

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        quantized_values = np.where(get_null_mask(column), np.nan, self.quantize_values(to_integers(column)))
        return [QuantizedColumn(quantized_values, self.scale, self.unit)]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        is_null, quantized_values = get_null_mask(components[0]), np.nan_to_num(get_quantized_values(components[0]))
        return from_integers(_restore_values(self, quantized_values), is_null, context.data_type)

    def quantize_values(self, values: np.ndarray) -> np.ndarray:
        needs_big_integers = self.offset or self.step > MAX_QUANTIZED_VALUE
        return ((values.astype(object) - self.offset if needs_big_integers else values) // self.step).astype(float)

    def dequantize_values(self, quantized_values: np.ndarray) -> np.ndarray:
        integers = quantized_values.astype(np.int64)
        needs_big_integers = abs(self.offset) + (int(np.abs(integers).max(initial=0)) + 1) * self.step >= 2**63
        return (integers.astype(object) if needs_big_integers else integers) * self.step + self.offset


@dataclass(frozen=True, kw_only=True)
class FloatEncoder(ColumnEncoder):
    """Encodes finite floats."""

    encoder_type: Literal["real"] = "real"
    decimals: int | None
    """The number of decimal places, or None for logarithmic quantization of values of very different magnitudes."""
    exact_values: list[float] = field(default_factory=list)
    """The common values that quantization would change. Decoding restores them exactly."""

    @property
    def kind(self) -> str:
        return "number"

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        floats = _to_floats(column)
        quantized_values = np.where(
            np.isfinite(floats), self.quantize_values(floats), np.where(get_null_mask(column), np.nan, INVALID_VALUE)
        )
        return [
            QuantizedColumn(quantized_values, unit="magnitude")
            if self.decimals is None
            else QuantizedColumn(quantized_values, 10.0**self.decimals)
        ]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        floats = _restore_values(self, get_quantized_values(components[0]))
        return pa.array(floats, mask=get_null_mask(components[0])).cast(context.data_type, safe=False)

    def quantize_values(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            if self.decimals is None:
                return np.sign(values) * np.rint(
                    (np.log10(np.abs(values)) + _LOG_SHIFT).clip(min=0) * _STEPS_PER_DECADE
                )
            return np.rint(values * 10.0**self.decimals).clip(-2 * MAX_QUANTIZED_VALUE, 2 * MAX_QUANTIZED_VALUE) + 0.0

    def dequantize_values(self, quantized_values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            if self.decimals is None:
                return np.sign(quantized_values) * 10 ** (np.abs(quantized_values) / _STEPS_PER_DECADE - _LOG_SHIFT)
            return quantized_values / 10.0**self.decimals


def fit_integer_encoder(value_counts: ValueCounts) -> IntegerEncoder:
    """Fit an encoder to the integers or decimals in `value_counts`."""
    integers = to_integers(value_counts.distinct_values)
    decimals = getattr(value_counts.distinct_values.type, "scale", 0)
    low, high = (int(bound) for bound in integers[value_counts.bound_indices])
    step = _find_coarsest_step([10**power for power in range(decimals, 0, -1)], value_counts, integers)
    magnitude = max(abs(low), abs(high))
    # The offset is saved with the model, so round off all digits in which the values differ.
    offset_step = max(step * 10**12, 10 ** len(str(high - low)))
    offset = (
        low // offset_step * offset_step
        if magnitude // step >= MAX_QUANTIZED_VALUE and (high - low) * 100 < magnitude
        else 0
    )
    step = _widen_step_to_fit(step, max(abs(low - offset), abs(high - offset)))
    unit = f"number from {offset}" if offset else "number"
    return _add_exact_values(
        IntegerEncoder(step=step, offset=offset, scale=10**decimals / step, unit=unit), value_counts, integers
    )


def fit_time_encoder(value_counts: ValueCounts, units_per_second: int | None = None) -> IntegerEncoder:
    """Fit an encoder to the dates or timestamps in `value_counts`, or to Unix times with `units_per_second`."""
    integers = to_integers(value_counts.distinct_values)
    if pa.types.is_date32(value_counts.distinct_values.type):
        return IntegerEncoder(scale=1 / 86400, unit="time")
    units_per_second = units_per_second or _UNITS_PER_SECOND[value_counts.distinct_values.type.unit]
    steps = [seconds * units_per_second for seconds in _TIME_STEP_SECONDS] + [
        subsecond_step for subsecond_step in (10**9, 10**6, 10**3) if subsecond_step <= units_per_second
    ]
    # Ignore a common maximum when selecting the step: it can be a sentinel, such as the end of the year 9999.
    non_sentinel_values, last_index = integers.copy(), value_counts.bound_indices[1]
    if last_index > 1 and value_counts.is_common[last_index]:
        non_sentinel_values[last_index] = 0
    step = _widen_step_to_fit(
        _find_coarsest_step(steps, value_counts, non_sentinel_values),
        int(np.abs(integers[value_counts.bound_indices]).max()),
    )
    return _add_exact_values(
        IntegerEncoder(step=step, scale=units_per_second / step, unit="time"), value_counts, integers
    )


def infer_epoch_resolution(value_counts: ValueCounts, integers: np.ndarray) -> int | None:
    """Return the units per second if the protected range of `integers` is plausible as Unix time, or else None."""
    low, high = (int(bound) for bound in integers[value_counts.bound_indices])
    for units_per_second in _UNITS_PER_SECOND.values():
        if (
            _EPOCH_SECONDS_RANGE[0] * units_per_second < low
            and low + 3600 * units_per_second <= high < _EPOCH_SECONDS_RANGE[1] * units_per_second
        ):
            # Many ids have the magnitude of a time in nanoseconds, but clocks rarely resolve the last two digits.
            return (
                units_per_second
                if units_per_second < 10**9 or not value_counts.has_min_subjects(integers % 100 != 0)
                else None
            )
    return None


def fit_float_encoder(value_counts: ValueCounts) -> FloatEncoder:
    """Fit an encoder to the finite floats in `value_counts`, with the fewest decimal places that represent them."""
    floats = _to_floats(value_counts.distinct_values)
    tolerance = 1e-13 if pa.types.is_float64(value_counts.distinct_values.type) else 1.2e-7
    exponent = int(np.floor(np.log10(np.abs(floats[value_counts.bound_indices]).max() or 1)))
    max_decimals = FLOAT_SIGNIFICANT_DIGITS - 1 - exponent
    for decimals in range(min(0, max_decimals), min(max_decimals + 2, 300)):
        encoder = FloatEncoder(decimals=decimals)
        quantized_values = encoder.quantize_values(floats)
        is_exact = np.isclose(encoder.dequantize_values(quantized_values), floats, rtol=tolerance, atol=0)
        if _is_precision_sufficient(is_exact | (np.abs(quantized_values) > MAX_QUANTIZED_VALUE), value_counts):
            return _add_exact_values(encoder, value_counts, floats)
    loses_precision = (floats != 0) & (np.abs(floats) < 10.0 ** (3 - max_decimals))
    needs_log_scale = max_decimals >= 300 or not _is_precision_sufficient(~loses_precision, value_counts)
    return _add_exact_values(FloatEncoder(decimals=None if needs_log_scale else max_decimals), value_counts, floats)


def _is_precision_sufficient(is_exact: np.ndarray, value_counts: ValueCounts) -> bool:
    """Return whether `is_exact` includes all common values and all but a negligible fraction of the others."""
    return bool(is_exact[value_counts.is_common].all()) and value_counts.is_negligible(~is_exact, MAX_INEXACT_FRACTION)


def _find_coarsest_step(steps: Sequence[int], value_counts: ValueCounts, integers: np.ndarray) -> int:
    """Return the first of the descending `steps` that represents `integers` with sufficient precision, or 1."""
    integers = integers.astype(object) if max(steps, default=0) >= 2**63 else integers
    return next((step for step in steps if _is_precision_sufficient(integers % step == 0, value_counts)), 1)


def _widen_step_to_fit(step: int, magnitude: int) -> int:
    while magnitude // step >= MAX_QUANTIZED_VALUE:
        step *= 10
    return step


def _add_exact_values[Encoder: (IntegerEncoder, FloatEncoder)](
    encoder: Encoder, value_counts: ValueCounts, numbers: np.ndarray
) -> Encoder:
    """Return `encoder` with `exact_values` set to the common `numbers` that quantization changes."""
    exact_values = numbers[value_counts.is_common]
    # If several values have the same quantized value, keep the last.
    quantized_values, last_indices = np.unique(encoder.quantize_values(exact_values)[::-1], return_index=True)
    exact_values = exact_values[::-1][last_indices]
    return replace(
        encoder, exact_values=exact_values[encoder.dequantize_values(quantized_values) != exact_values].tolist()
    )


def _restore_values(encoder: IntegerEncoder | FloatEncoder, quantized_values: np.ndarray) -> np.ndarray:
    """Dequantize `quantized_values`, and substitute `encoder.exact_values` where they match."""
    restored_values = encoder.dequantize_values(quantized_values)
    if not encoder.exact_values:
        return restored_values
    exact_values = np.array(encoder.exact_values, object if isinstance(encoder, IntegerEncoder) else float)
    exact_quantized_values = encoder.quantize_values(exact_values)
    indices = np.searchsorted(exact_quantized_values, quantized_values).clip(max=len(exact_values) - 1)
    is_match = exact_quantized_values[indices] == quantized_values
    restored_values[is_match] = exact_values[indices[is_match]]
    return restored_values


def _to_floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
