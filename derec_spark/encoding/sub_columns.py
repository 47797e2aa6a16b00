"""Fits and applies sub-columns, which reduce one numeric or categorical component of a column to releasable levels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.encoding.arrays import FloatArray
from derec_spark.encoding.bins import fit_bins
from derec_spark.encoding.periodic import PeriodicDistribution, fit_trailing_digit_distribution, fit_weekly_distribution
from derec_spark.encoding.protection import compute_releasable_range, compute_row_weights, has_min_subjects
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

MAX_NUMERIC_LEVELS = 320
"""A discrete numeric sub-column with more common values than this is binned."""
MIN_CATEGORY_LEVELS, MAX_CATEGORY_LEVELS = 48, 512
"""The range of the level limit that `merge_tail_levels` selects for categorical sub-columns."""
TARGET_TABLE_LEVELS = 1400
"""The total level count that `merge_tail_levels` aims for in one table."""
MIN_DISCRETE_COVERAGE = 0.97
"""A numeric sub-column keeps exact values if common values have at least this fraction of the weight."""
INVALID_VALUE = np.inf
"""Marks a cell of a `QuantizedColumn` that is neither null nor a number. It is replaced like a rare value."""


@dataclass(frozen=True)
class QuantizedColumn:
    """Integers in a float64 array, with NaN for null. `values / scale` is comparable across columns of one `unit`."""

    values: np.ndarray
    scale: float = 1.0
    unit: str = "number"
    is_discrete: bool = False
    """Whether only common values may be sampled, and no values between them."""


type SubColumnValues = QuantizedColumn | pa.Array
"""One component that a column encoder outputs: numbers, or categories as Arrow strings."""


@dataclass(frozen=True, kw_only=True)
class SubColumn:
    """Maps the values of one component to quantized values and levels.

    Level i contains the quantized values from `lower_bounds[i]` to `upper_bounds[i]`, inclusive. One additional level,
    the last, represents null.
    """

    column_name: str
    lower_bounds: FloatArray
    upper_bounds: FloatArray
    nullable: bool
    categories: list[str] | None = None
    """For a categorical sub-column, the category of each quantized value, by descending frequency."""
    support: FloatArray | None = None
    """For a discrete ordered sub-column, the scaled number of each quantized value, in ascending order."""
    cumulative_fractions: FloatArray | None = None
    """With `categories` or `support`, the fraction of the weight below each quantized value, followed by 1."""
    periodic_distribution: PeriodicDistribution | None = None
    """The distribution within the bins of a continuous sub-column. None means uniform."""
    scale: float = 1.0
    unit: str = ""

    @property
    def is_ordered(self) -> bool:
        return self.categories is None

    @property
    def level_count(self) -> int:
        return len(self.lower_bounds) + 1

    @cached_property
    def is_binned(self) -> bool:
        """Whether any level contains more than one quantized value."""
        return bool((self.upper_bounds > self.lower_bounds).any())

    def get_levels(self, quantized_values: np.ndarray) -> np.ndarray:
        if self.categories is not None or self.support is not None:
            return self._level_lookup.take(_to_indices(quantized_values, len(self._level_lookup) - 1))
        return np.where(
            np.isnan(quantized_values), len(self.lower_bounds), self.upper_bounds[:-1].searchsorted(quantized_values)
        )

    def dequantize_values(self, quantized_values: np.ndarray) -> np.ndarray:
        """Convert the `quantized_values` of an ordered sub-column to numbers in its `unit`."""
        return self._get_scaled_values(quantized_values) / self.scale

    def quantize_values(self, values: np.ndarray) -> np.ndarray:
        """Invert `dequantize_values`. The result is fractional for `values` between two quantized values."""
        scaled_values = values * self.scale
        rounded = np.rint(scaled_values)
        scaled_values = np.where(
            np.abs(scaled_values - rounded) < 1e-6 + 3e-16 * np.abs(scaled_values), rounded, scaled_values
        )
        if self.support is None:
            return scaled_values
        quantized_values = np.interp(
            scaled_values, self.support, np.arange(len(self.support)), left=-0.5, right=len(self.support) - 0.5
        )
        return np.where(np.isnan(scaled_values), np.nan, quantized_values)

    def sample_in_range(self, low: np.ndarray, high: np.ndarray, uniform_samples: np.ndarray) -> np.ndarray:
        """Map `uniform_samples` to quantized values in [low, high], by the fitted distribution if there is one."""
        if self.periodic_distribution is not None:
            return self.periodic_distribution.sample_in_range(low, high, uniform_samples)
        if self.cumulative_fractions is None:
            return np.minimum(low + np.floor(uniform_samples * (high - low + 1)), high)
        quantized_values, is_range = low.astype(float), high > low
        low, high, uniform_samples = low[is_range], high[is_range], uniform_samples[is_range]
        start_fraction = self.cumulative_fractions[low.astype(int)]
        end_fraction = self.cumulative_fractions[high.astype(int) + 1]
        target_fractions = start_fraction + uniform_samples * (end_fraction - start_fraction)
        sampled_values = np.searchsorted(self.cumulative_fractions, target_fractions, side="right") - 1.0
        quantized_values[is_range] = sampled_values.clip(low, high)
        return quantized_values

    def encode(self, raw_values: SubColumnValues) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest releasable quantized value for each of `raw_values`, and a mask of the replaced ones.

        A rare category, an invalid number or a rare null becomes the most frequent category or the middle level.
        """
        if not len(self.lower_bounds):
            is_null = get_null_mask(raw_values)
            return np.full(len(is_null), np.nan), ~is_null
        if isinstance(raw_values, QuantizedColumn):
            distinct_values, codes = _dictionary_encode(pa.array(raw_values.values))
            raw_values = replace(raw_values, values=distinct_values.to_numpy())
            exact_values = np.where(raw_values.values == INVALID_VALUE, np.nan, raw_values.values)
            exact_values = exact_values if self.support is None else self.quantize_values(exact_values / self.scale)
            quantized_values = self._snap_to_levels(np.rint(exact_values))
            default_value = self.lower_bounds[len(self.lower_bounds) // 2]
        else:
            raw_values, codes = _dictionary_encode(raw_values)
            category_indices = pc.index_in(raw_values, pa.array(self.categories, raw_values.type))
            exact_values = category_indices.to_numpy(zero_copy_only=False).astype(float)
            quantized_values, default_value = exact_values, 0
        is_null = get_null_mask(raw_values) & self.nullable
        is_replaced = (quantized_values != exact_values) & ~is_null
        quantized_values = np.where(np.isnan(quantized_values) & ~is_null, default_value, quantized_values)
        return quantized_values[codes], is_replaced[codes]

    def decode(self, quantized_values: np.ndarray) -> SubColumnValues:
        if self.categories is None:
            return QuantizedColumn(self._get_scaled_values(quantized_values), self.scale, self.unit)
        return pa.array([*self.categories, None], pa.string()).take(_to_indices(quantized_values, len(self.categories)))

    @cached_property
    def _level_lookup(self) -> np.ndarray:
        """The level of each index into `categories` or `support`, followed by the null level."""
        domain = self.categories if self.support is None else self.support
        assert domain is not None
        return np.append(self.upper_bounds[:-1].searchsorted(np.arange(len(domain))), len(self.lower_bounds))

    def _get_scaled_values(self, quantized_values: np.ndarray) -> np.ndarray:
        if self.support is None:
            return quantized_values
        return np.append(self.support, np.nan)[_to_indices(quantized_values, len(self.support))]

    def _snap_to_levels(self, quantized_values: np.ndarray) -> np.ndarray:
        """Move each of `quantized_values` to the nearest value that is inside a level."""
        upper_level = np.searchsorted(self.upper_bounds, quantized_values).clip(max=len(self.upper_bounds) - 1)
        upper, lower = (
            quantized_values.clip(self.lower_bounds[i], self.upper_bounds[i])
            for i in (upper_level, (upper_level - 1).clip(min=0))
        )
        return np.where(np.abs(upper - quantized_values) <= np.abs(lower - quantized_values), upper, lower)


def fit_sub_column(column_name: str, raw_values: SubColumnValues, subject_indices: np.ndarray) -> SubColumn:
    """Fit the releasable levels of `raw_values`.

    Null is releasable if it is common, like any other value, or if no other value is releasable.
    """
    is_null = get_null_mask(raw_values)
    nullable = has_min_subjects(is_null, subject_indices)
    is_valid = np.isfinite(raw_values.values) if isinstance(raw_values, QuantizedColumn) else ~is_null
    weights, subject_indices = compute_row_weights(subject_indices)[is_valid], subject_indices[is_valid]
    if isinstance(raw_values, QuantizedColumn):
        parameters = _fit_numeric_levels(
            replace(raw_values, values=raw_values.values[is_valid]), subject_indices, weights
        )
        parameters.update(scale=raw_values.scale, unit=raw_values.unit)
    else:
        parameters = _fit_category_levels(raw_values.drop_null(), subject_indices, weights)
    return SubColumn(column_name=column_name, nullable=nullable or not len(parameters["lower_bounds"]), **parameters)


def _fit_numeric_levels(quantized_column: QuantizedColumn, subject_indices: np.ndarray, weights: np.ndarray) -> dict:
    """Return the `SubColumn` arguments for the finite values in `quantized_column`.

    A continuous column gets bins over its clipped range. A discrete column, or one without a releasable range, gets its
    common values as the support.
    """
    scaled_values = quantized_column.values
    if not has_min_subjects(np.ones(len(subject_indices), bool), subject_indices):
        return {"lower_bounds": np.zeros(0), "upper_bounds": np.zeros(0)}
    distinct_array, codes = factorize_sorted(pa.array(scaled_values + 0.0))  # Adding 0.0 normalizes -0.0.
    distinct_values = distinct_array.to_numpy()
    is_common = count_distinct_subjects(codes, subject_indices, len(distinct_values)) >= MIN_SUBJECTS
    is_kept = is_common[codes]
    is_discrete = np.average(is_kept, weights=weights) >= MIN_DISCRETE_COVERAGE or (
        quantized_column.is_discrete and is_kept.any()
    )
    if (
        not is_discrete
        and (clipped := _clip_outliers(scaled_values, subject_indices, distinct_values[is_common])) is not None
    ):
        low, high = fit_bins(clipped, subject_indices, weights)
        is_binned = (high > low)[np.searchsorted(high, scaled_values).clip(max=len(high) - 1)]
        binned_rows = scaled_values[is_binned], subject_indices[is_binned], weights[is_binned]
        distribution = (
            fit_weekly_distribution(*binned_rows, quantized_column.scale)
            if quantized_column.unit == "time"
            else fit_trailing_digit_distribution(*binned_rows)
        )
        return {"lower_bounds": low, "upper_bounds": high, "periodic_distribution": distribution}
    if not is_common.any():
        return {"lower_bounds": np.zeros(0), "upper_bounds": np.zeros(0)}
    ranks = (np.cumsum(is_common) - 1)[codes[is_kept]]
    low = high = np.arange(is_common.sum(), dtype=float)
    if len(low) > MAX_NUMERIC_LEVELS:
        low, high = fit_bins(ranks.astype(float), subject_indices[is_kept], weights[is_kept])
    return {
        "lower_bounds": low,
        "upper_bounds": high,
        "support": distinct_values[is_common],
        "cumulative_fractions": _compute_cumulative_fractions(np.bincount(ranks, weights[is_kept])),
    }


def _clip_outliers(
    scaled_values: np.ndarray, subject_indices: np.ndarray, common_values: np.ndarray
) -> np.ndarray | None:
    """Clip `scaled_values` to their releasable range. Return None if only `common_values` are releasable."""
    bounds = compute_releasable_range(scaled_values, subject_indices)
    if bounds is None:
        return None
    clipped = scaled_values.clip(*bounds)
    if len(common_values):
        # A common sentinel such as 9999 widens the range, so also clip the rare values to their own range.
        is_rare = ~np.isin(clipped, common_values)
        rare_bounds = compute_releasable_range(clipped[is_rare], subject_indices[is_rare])
        if rare_bounds is None:
            return None
        clipped[is_rare] = clipped[is_rare].clip(*rare_bounds)
    return clipped


def _fit_category_levels(categories: pa.Array, subject_indices: np.ndarray, weights: np.ndarray) -> dict:
    """Return the `SubColumn` arguments with one level per common value of `categories`, by descending weight."""
    distinct_values, codes = factorize_sorted(categories)
    mass = np.bincount(codes, weights, len(distinct_values))
    common_indices = np.flatnonzero(
        count_distinct_subjects(codes, subject_indices, len(distinct_values)) >= MIN_SUBJECTS
    )
    common_indices = common_indices[np.argsort(-mass[common_indices], kind="stable")]
    quantized_values = np.arange(len(common_indices), dtype=float)
    return {
        "lower_bounds": quantized_values,
        "upper_bounds": quantized_values,
        "categories": distinct_values.take(common_indices).to_pylist(),
        "cumulative_fractions": _compute_cumulative_fractions(mass[common_indices]),
    }


def merge_tail_levels(sub_columns: list[SubColumn]) -> list[SubColumn]:
    """Merge the infrequent categories of `sub_columns` into shared levels, to bound model size and cost per row.

    All categorical sub-columns get the same level limit: the largest that keeps the table within TARGET_TABLE_LEVELS,
    but at least MIN_CATEGORY_LEVELS.
    """
    level_counts = np.array([sub_column.level_count for sub_column in sub_columns if not sub_column.is_ordered])
    available_levels = TARGET_TABLE_LEVELS - sum(
        sub_column.level_count for sub_column in sub_columns if sub_column.is_ordered
    )
    limits = range(MAX_CATEGORY_LEVELS, MIN_CATEGORY_LEVELS, -8)
    max_levels = next(
        (limit for limit in limits if level_counts.clip(max=limit).sum() <= available_levels), MIN_CATEGORY_LEVELS
    )
    return [
        sub_column
        if sub_column.is_ordered or len(sub_column.lower_bounds) <= max_levels
        else _merge_tail(sub_column, max_levels)
        for sub_column in sub_columns
    ]


def _merge_tail(sub_column: SubColumn, max_levels: int) -> SubColumn:
    """Reduce `sub_column` to `max_levels` levels by grouping its least frequent categories into equal weights."""
    assert sub_column.cumulative_fractions is not None
    unmerged_count = max_levels - max(max_levels // 8, MIN_CATEGORY_LEVELS // 2)
    cuts = np.searchsorted(
        sub_column.cumulative_fractions,
        np.linspace(sub_column.cumulative_fractions[unmerged_count], 1, max_levels - unmerged_count, endpoint=False),
    )
    low = np.union1d(sub_column.lower_bounds[: unmerged_count + 1], cuts.clip(max=len(sub_column.lower_bounds) - 1))
    return replace(sub_column, lower_bounds=low, upper_bounds=np.append(low[1:], len(sub_column.lower_bounds)) - 1)


def factorize_sorted(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the sorted distinct values of `column`, including null, and each row's index into them."""
    distinct_values, codes = _dictionary_encode(column)
    order = pc.sort_indices(distinct_values).to_numpy()
    return distinct_values.take(order), np.argsort(order)[codes]


def _dictionary_encode(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    dictionary_array = column.dictionary_encode(null_encoding="encode")
    return dictionary_array.dictionary, dictionary_array.indices.to_numpy().astype(np.int64)


def _to_indices(quantized_values: np.ndarray, null_index: int) -> np.ndarray:
    """Convert `quantized_values` to integer indices, with `null_index` for NaN."""
    return np.fmin(quantized_values, null_index).astype(np.int64)


def _compute_cumulative_fractions(mass: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(mass)) / max(mass.sum(), 1e-300)


def get_quantized_values(raw_values: SubColumnValues) -> np.ndarray:
    assert isinstance(raw_values, QuantizedColumn)
    return raw_values.values


def get_null_mask(raw_values: SubColumnValues) -> np.ndarray:
    return (
        np.isnan(raw_values.values)
        if isinstance(raw_values, QuantizedColumn)
        else raw_values.is_null().to_numpy(zero_copy_only=False)
    )
