"""Discretizes each column into the levels that the audit counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from simpro_spark.data.identifiers import is_renumbered
from simpro_spark.data.rows import NumericRows, SubjectSample
from simpro_spark.data.schema import REAL, AuditColumn, AuditSchema

BIN_COUNT = 32
MAX_CATEGORY_LEVELS = 64
CONDITION_BIN_COUNT = 8
"""The number of bins of an ordered conditioning column that has more than twice as many distinct values."""
MAX_EXACT_VALUES = 1024
"""With method "paper", a column with at most this many distinct values in each of two datasets is not binned."""


@dataclass(frozen=True)
class Discretizer:
    """Maps values to the levels 0 to len(bin_edges), and null to the last level.

    For an ordered column, the levels are the intervals between `bin_edges`. Otherwise each entry of `bin_edges` is a
    category, and all other categories share one level.
    """

    bin_edges: np.ndarray
    positions: np.ndarray | None = None
    """The coordinate of each level, for the Wasserstein distance. None for an unordered column."""
    condition_starts: np.ndarray | None = None
    """The first level of each range of levels that forms one condition. None makes each level a condition."""

    @property
    def level_count(self) -> int:
        return len(self.bin_edges) + 2

    def encode(self, values: np.ndarray) -> np.ndarray:
        # Search only the distinct values: values repeat, and hashing is ten times faster than binary search.
        value_indices, distinct_values = pd.factorize(values)
        if self.positions is not None:
            codes = np.searchsorted(self.bin_edges, distinct_values, side="right")
        else:
            codes = np.searchsorted(self.bin_edges, distinct_values)
            codes[np.append(self.bin_edges, np.nan)[codes] != distinct_values] = len(self.bin_edges)
        return np.append(codes, self.level_count - 1)[value_indices]

    def sum_by_condition(self, counts: np.ndarray, axis: int = 0) -> np.ndarray:
        return counts if self.condition_starts is None else np.add.reduceat(counts, self.condition_starts, axis)


NULL_INDICATOR = Discretizer(np.empty(0))

Codebook = list[list[Discretizer]]
"""Indexed by log, then by column."""

DistinctValues = dict[tuple[int, int, bool], np.ndarray | None]
"""Maps (log_index, column_index, is_real) to the distinct values, or to None if there are too many."""


def fit_safe_codebook(schema: AuditSchema, sample: SubjectSample) -> Codebook:
    """Fit quantile bins and frequent categories to `sample`, weighting each subject equally."""
    codebook = []
    for log_index, columns in enumerate(schema.columns):
        datasets = [dataset[log_index] for dataset in sample]
        weights = [rows.compute_row_weights() for rows in datasets]
        codebook.append([_fit_safe_discretizer(column, i, datasets, weights) for i, column in enumerate(columns)])
    return codebook


def _fit_safe_discretizer(
    column: AuditColumn, column_index: int, datasets: list[NumericRows], weights: list[np.ndarray]
) -> Discretizer:
    if is_renumbered(column, column_index, datasets):
        return NULL_INDICATOR
    if column.is_ordered:
        return fit_quantile_bins(datasets[REAL].values[:, column_index], weights[REAL])
    return fit_frequent_categories(
        np.concatenate([rows.values[:, column_index] for rows in datasets]), np.concatenate(weights)
    )


def fit_paper_codebook(schema: AuditSchema, distinct: DistinctValues | None, sample: SubjectSample) -> Codebook:
    """Fit one level per distinct value. `distinct` may be None if `sample` contains all rows."""

    def fit_column(log_index: int, i: int) -> Discretizer:
        datasets = [dataset[log_index].values[:, i] for dataset in sample]
        if distinct is None:
            real, others = merge_bounded_distinct(datasets[:1]), merge_bounded_distinct(datasets[1:])
        else:
            real, others = (distinct.get((log_index, i, is_real), np.empty(0)) for is_real in (True, False))
        return fit_exact_levels(
            real, others, np.concatenate(datasets), is_ordered=schema.columns[log_index][i].is_ordered
        )

    return [
        [fit_column(log_index, i) for i in range(column_count)]
        for log_index, column_count in enumerate(schema.column_counts)
    ]


def fit_quantile_bins(values: np.ndarray, weights: np.ndarray) -> Discretizer:
    """Fit equal-probability bins to `values`. A level's position is its mid-rank, so distances have no unit."""
    distinct_values, probabilities = compute_distribution(values, weights)
    if not len(distinct_values):
        return Discretizer(distinct_values, np.zeros(1))
    # Each point mass gets its own level, as do the values below and above the real range.
    point_masses = (
        distinct_values if len(distinct_values) <= BIN_COUNT else distinct_values[probabilities >= 1 / BIN_COUNT]
    )
    upper_edges = np.nextafter(np.append(point_masses, distinct_values[-1]), np.inf)
    bin_edges = np.unique(
        np.concatenate(
            [
                distinct_values[:1],
                compute_quantiles(distinct_values, probabilities, BIN_COUNT),
                point_masses,
                upper_edges,
            ]
        )
    )
    level_probabilities = np.bincount(
        np.searchsorted(bin_edges, distinct_values, side="right"), probabilities, len(bin_edges) + 1
    )
    positions = np.cumsum(level_probabilities) - level_probabilities / 2
    if len(distinct_values) <= 2 * CONDITION_BIN_COUNT:
        conditions = np.maximum(np.cumsum(level_probabilities > 0), 1)
    else:
        conditions = np.minimum(np.round(positions * CONDITION_BIN_COUNT, 9).astype(int), CONDITION_BIN_COUNT - 1)
    return Discretizer(
        bin_edges, positions, np.append(np.flatnonzero(np.diff(conditions, prepend=-1)), len(bin_edges) + 1)
    )


def fit_frequent_categories(values: np.ndarray, weights: np.ndarray) -> Discretizer:
    """Fit a level to each frequent category in `values`, which must pool all datasets to avoid selection bias."""
    distinct_values, probabilities = compute_distribution(values, weights)
    if len(distinct_values) <= MAX_CATEGORY_LEVELS:
        return Discretizer(distinct_values)
    # Drop all categories that tie at the cutoff, so that the result does not depend on their names.
    return Discretizer(distinct_values[probabilities > np.sort(probabilities)[-MAX_CATEGORY_LEVELS - 1]])


def fit_exact_levels(
    real: np.ndarray | None, others: np.ndarray | None, sample: np.ndarray, *, is_ordered: bool
) -> Discretizer:
    """Fit one level per value if possible, and otherwise bins to `sample`.

    `real` and `others` are distinct values, or None if there are too many.
    """
    pooled = None if real is None or others is None else merge_bounded_distinct([real, others])
    if pooled is not None:
        bin_edges, positions = pooled[1:], pooled if len(pooled) else np.zeros(1)
    else:
        distinct_values, probabilities = compute_distribution(sample, np.ones(len(sample)))
        if real is not None and len(real) <= MAX_EXACT_VALUES:
            bin_edges = np.unique(np.concatenate([real, np.nextafter(real, np.inf)]))
        else:
            bin_edges = compute_quantiles(distinct_values, probabilities, MAX_EXACT_VALUES)
        positions = _compute_level_means(bin_edges, distinct_values, probabilities)
    return Discretizer(bin_edges, _clip_to_finite(positions) if is_ordered else np.arange(len(positions), dtype=float))


def merge_bounded_distinct(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Return the distinct values of `parts`, or None if a part is None or they exceed 2 * MAX_EXACT_VALUES."""
    bounded_parts = [part for part in parts if part is not None]
    values = np.sort(pd.unique(np.concatenate([np.empty(0), *bounded_parts])))
    values = values[~np.isnan(values)]
    return values if len(bounded_parts) == len(parts) and len(values) <= 2 * MAX_EXACT_VALUES else None


def compute_distribution(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct non-null `values` and their probabilities, rounded so that row order breaks no tie."""
    codes, distinct_values = pd.factorize(values, sort=True)
    probabilities = np.round(np.bincount(codes + 1, weights, len(distinct_values) + 1)[1:], 8)
    return distinct_values, probabilities / (probabilities.sum() or 1)


def compute_quantiles(distinct_values: np.ndarray, probabilities: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the distinct lower edges of `bin_count` equal-probability bins, excluding the first bin's."""
    if not len(distinct_values):
        return distinct_values
    edge_indices = np.searchsorted(
        np.round(np.cumsum(probabilities), 9), np.arange(1, bin_count) / bin_count, side="right"
    )
    return np.unique(distinct_values[edge_indices])


def _compute_level_means(bin_edges: np.ndarray, distinct_values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the mean of each level, or its edge if the level contains none of `distinct_values`."""
    codes = np.searchsorted(bin_edges, distinct_values, side="right")
    lower_edges = np.append(bin_edges[:1] if len(bin_edges) else 0.0, bin_edges)
    totals = np.bincount(codes, probabilities, len(lower_edges))
    return np.divide(
        np.bincount(codes, probabilities * _clip_to_finite(distinct_values), len(lower_edges)),
        totals,
        out=lower_edges,
        where=totals > 0,
    )


def _clip_to_finite(sorted_values: np.ndarray) -> np.ndarray:
    """Move infinities to the ends of the finite range."""
    finite = sorted_values[np.isfinite(sorted_values)]
    return np.clip(sorted_values, finite[0], finite[-1]) if len(finite) else np.zeros(len(sorted_values))
