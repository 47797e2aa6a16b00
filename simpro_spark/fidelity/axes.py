"""Builds histogram axes that reveal no rare value: levels are frequent values, or intervals with round edges."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from simpro_spark.data.levels import NULL_INDICATOR, Discretizer, compute_distribution
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects
from simpro_spark.data.schema import ValueType

OTHER, NULL = "(other)", "(null)"
MAX_LABEL_LENGTH = 60
_MIN_TAIL_PROBABILITY = 0.02
_SECONDS_PER_UNIT = {"Y": 31_556_952, "M": 2_629_746, "D": 86_400, "h": 3600, "m": 60, "s": 1}
_MAX_EPOCH_SECONDS = 250e9


@dataclass(frozen=True)
class HistogramAxis:
    discretizer: Discretizer
    level_names: list[str]
    display_order: list[int]
    """The level indices in display order."""

    def select_top_categories(self, scores: np.ndarray, max_level_count: int) -> "HistogramAxis":
        """Return an axis with the `max_level_count` categories of highest `scores`. An ordered axis is unchanged."""
        if self.discretizer.positions is not None:
            return self
        selected_levels = np.sort(np.argsort(-scores[:-2], kind="stable")[:max_level_count])
        levels = [*selected_levels.tolist(), self.discretizer.level_count - 2, self.discretizer.level_count - 1]
        order = [levels.index(level) for level in self.display_order if level in levels]
        return HistogramAxis(
            Discretizer(self.discretizer.bin_edges[selected_levels]),
            [self.level_names[level] for level in levels],
            order,
        )


IDENTIFIER_AXIS = HistogramAxis(NULL_INDICATOR, ["(an identifier)", NULL], [0, 1])


def build_axis(
    value_type: ValueType,
    values: np.ndarray,
    subject_indices: np.ndarray,
    category_texts: pa.Array | None,
    max_level_count: int,
) -> HistogramAxis:
    """Build the axis for `values`, one real column. `max_level_count` excludes the levels OTHER and NULL."""
    weights = 1 / np.bincount(subject_indices)[subject_indices]
    distinct_values, probabilities = compute_distribution(values, weights)
    non_null_indices = np.flatnonzero(~np.isnan(values))
    codes = np.searchsorted(distinct_values, values[non_null_indices])
    if value_type is not ValueType.CATEGORY and len(distinct_values) > max_level_count:
        is_fraction = (distinct_values != np.round(distinct_values))[codes]
        has_fractions = np.count_nonzero(np.bincount(subject_indices[non_null_indices][is_fraction])) >= MIN_SUBJECTS
        return _build_interval_axis(
            value_type,
            distinct_values,
            probabilities,
            weights[non_null_indices].sum(),
            max_level_count,
            is_integer=not has_fractions,
        )
    frequent_codes = np.flatnonzero(
        count_distinct_subjects(codes, subject_indices[non_null_indices], len(distinct_values)) >= MIN_SUBJECTS
    )
    displayed_codes = np.sort(
        frequent_codes[np.argsort(-probabilities[frequent_codes], kind="stable")[:max_level_count]]
    )
    if category_texts is None:
        names = [_format_value(value_type, value) for value in distinct_values[displayed_codes]]
        order = np.arange(len(displayed_codes))
    else:
        example_indices = non_null_indices[np.unique(codes, return_index=True)[1][displayed_codes]]
        names = [
            text.decode(errors="replace") for text in category_texts.take(example_indices).cast(pa.binary()).to_pylist()
        ]
        names = [name if len(name) <= MAX_LABEL_LENGTH else name[: MAX_LABEL_LENGTH - 1] + "…" for name in names]
        order = np.argsort(-probabilities[displayed_codes], kind="stable")
    return HistogramAxis(
        Discretizer(distinct_values[displayed_codes]),
        [*names, OTHER, NULL],
        [*order.tolist(), len(displayed_codes), len(displayed_codes) + 1],
    )


def _build_interval_axis(
    value_type: ValueType,
    distinct_values: np.ndarray,
    probabilities: np.ndarray,
    subject_count: float,
    max_level_count: int,
    *,
    is_integer: bool,
) -> HistogramAxis:
    """Build an axis of intervals. Both outer intervals are open, and each weighs at least MIN_SUBJECTS subjects."""
    tail_probability = max(_MIN_TAIL_PROBABILITY, MIN_SUBJECTS / subject_count)
    inner_values = distinct_values[
        (np.cumsum(probabilities) >= tail_probability)
        & (np.cumsum(probabilities[::-1])[::-1] >= tail_probability)
        & np.isfinite(distinct_values)
    ]
    if len(inner_values) < 2:
        ticks, tick_labels = np.empty(0), []
    elif value_type is ValueType.TIMESTAMP:
        low, high = inner_values[[0, -1]].clip(-_MAX_EPOCH_SECONDS, _MAX_EPOCH_SECONDS)
        timestamps = _compute_timestamp_ticks(low, high, max_level_count - 1)
        ticks = timestamps.astype("datetime64[s]").astype(float)
        tick_labels = [_format_timestamp(timestamp) for timestamp in timestamps]
    else:
        ticks = _compute_numeric_ticks(inner_values[0], inner_values[-1], max_level_count - 1, is_integer=is_integer)
        tick_labels = [_format_value(value_type, tick) for tick in ticks]
    inner_labels = [f"{low} to {high}" for low, high in pairwise(tick_labels)]
    lower_prefix = "before" if value_type is ValueType.TIMESTAMP else "under"
    names = (
        [f"{lower_prefix} {tick_labels[0]}", *inner_labels, f"from {tick_labels[-1]}", NULL]
        if tick_labels
        else ["(any value)", NULL]
    )
    return HistogramAxis(Discretizer(ticks, np.arange(len(ticks) + 1.0)), names, list(range(len(names))))


def _compute_numeric_ticks(low: float, high: float, max_tick_count: int, *, is_integer: bool) -> np.ndarray:
    """Return up to `max_tick_count` multiples of 1, 2 or 5 times a power of ten, strictly between `low` and `high`."""
    min_step = max(high / max_tick_count - low / max_tick_count, 1 if is_integer else 1e-300)
    step = next(s for s in 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10, 20]) if s >= min_step)
    ticks = np.unique([float(f"{k * step:.15g}") for k in np.floor(low / step) + np.arange(max_tick_count + 2)])
    return ticks[(low < ticks) & (ticks < high)]


def _compute_timestamp_ticks(low: float, high: float, max_tick_count: int) -> np.ndarray:
    """Return ticks between `low` and `high` (epoch seconds) on year, month, day, hour, minute or second boundaries."""
    unit = next(
        (unit for unit, seconds in _SECONDS_PER_UNIT.items() if high - low >= max_tick_count * seconds / 2), "s"
    )
    bounds = np.array([low, high]).astype("datetime64[s]").astype(f"datetime64[{unit}]").astype(float)
    ticks = _compute_numeric_ticks(bounds[0], bounds[1] + 0.5, max_tick_count, is_integer=True)
    return ticks.astype(f"datetime64[{unit}]")


def _format_timestamp(timestamp: np.datetime64) -> str:
    return str(timestamp).replace("T", " ") + (":00" if timestamp.dtype == "datetime64[h]" else "")


def _format_value(value_type: ValueType, value: float) -> str:
    if value_type is ValueType.TIMESTAMP:
        return _format_timestamp(np.datetime64(np.datetime_as_string(np.datetime64(round(value), "s"), unit="auto")))
    # Format float32 values with 7 digits, since 0.1 widens to 0.10000000149.
    return f"{value:.7g}" if abs(value) < 1e7 and value == np.float32(value) else f"{value:.15g}"
