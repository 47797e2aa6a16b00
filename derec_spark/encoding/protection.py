"""Computes the statistics for value protection: subject counts, ranges and weights that no single subject controls."""

import numpy as np

from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects


def has_min_subjects(row_mask: np.ndarray, subject_indices: np.ndarray) -> bool:
    """Return whether the rows in `row_mask` belong to at least MIN_SUBJECTS distinct subjects."""
    return bool(np.count_nonzero(np.bincount(subject_indices[row_mask])) >= MIN_SUBJECTS)


def compute_protected_range(values: np.ndarray, subject_indices: np.ndarray) -> tuple[float, float]:
    """Return the MIN_SUBJECTS-th lowest subject minimum and the MIN_SUBJECTS-th highest subject maximum of `values`.

    `subject_indices` must contain at least MIN_SUBJECTS distinct subjects.
    """
    order = np.argsort(values, kind="stable")

    def get_kth_subject_value(row_indices: np.ndarray) -> float:
        first_indices = np.sort(np.unique(subject_indices[row_indices], return_index=True)[1])
        return float(values[row_indices[first_indices[MIN_SUBJECTS - 1]]])

    low, high = get_kth_subject_value(order), get_kth_subject_value(order[::-1])
    # With fewer than 2 * MIN_SUBJECTS subjects the bounds can cross. Use the median, which an outlier affects least.
    return (low, high) if low <= high else (float(compute_subject_quartiles(values, subject_indices)[1]),) * 2


def compute_subject_quartiles(values: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
    """Return the three quartiles of the subjects' median values. Each is an element of `values`."""
    order = np.lexsort([values, subject_indices])
    _, start_indices, row_counts = np.unique(subject_indices[order], return_index=True, return_counts=True)
    return np.quantile(values[order[start_indices + (row_counts - 1) // 2]], [0.25, 0.5, 0.75], method="lower")


def compute_releasable_range(quantized_values: np.ndarray, subject_indices: np.ndarray) -> tuple[float, float] | None:
    """Return the protected range of `quantized_values`, with rare bounds moved inward to round numbers.

    Clipping repeats a bound in the output, so a bound should not be a rare value. Where consecutive integers are all
    rare it has to be one, and the range must then span at least MIN_SUBJECTS subjects. A range that is too narrow for
    that collapses to the rounded median. Return None if no value is releasable.
    """
    if not has_min_subjects(np.ones(len(subject_indices), bool), subject_indices):
        return None
    distinct_values, codes = np.unique(quantized_values, return_inverse=True)
    rare_values = distinct_values[count_distinct_subjects(codes, subject_indices, len(distinct_values)) < MIN_SUBJECTS]
    low, high = compute_protected_range(quantized_values, subject_indices)
    interior_values = distinct_values[(low < distinct_values) & (distinct_values < high)]
    interior_values = interior_values if len(interior_values) else np.floor([(low + high) / 2])
    margin_count = min(MIN_SUBJECTS - 1, (len(interior_values) - 1) // 2)
    if low in rare_values:
        low = _round_above(low, interior_values[margin_count], rare_values)
    if high in rare_values:
        high = -_round_above(-high, -interior_values[-1 - margin_count], -rare_values)
    has_rare_bound = low in rare_values or high in rare_values
    if not has_rare_bound or has_min_subjects((low <= quantized_values) & (quantized_values <= high), subject_indices):
        return low, high
    rounded_median = _round_median(quantized_values, subject_indices, distinct_values, rare_values)
    return None if rounded_median is None else (rounded_median, rounded_median)


def _round_above(bound: float, limit: float, rare_values: np.ndarray) -> float:
    """Return a round number above `bound` that is at most `limit` and, if possible, not in `rare_values`."""
    step = 10 ** np.floor(np.log10(max((limit - bound) / 10, 1)))
    candidates = np.minimum((bound // step + np.arange(1, 2 * MIN_SUBJECTS)) * step, limit)
    return float(candidates[np.isin(candidates, rare_values).argmin()])


def _round_median(
    quantized_values: np.ndarray, subject_indices: np.ndarray, distinct_values: np.ndarray, rare_values: np.ndarray
) -> float | None:
    """Round the subjects' median at the scale of their interquartile range, or at a finer scale if necessary.

    The result is within the range of `distinct_values` and not in `rare_values`. Return None if no candidate is.
    """
    lower, median, upper = compute_subject_quartiles(quantized_values, subject_indices)
    for exponent in range(int(np.log10(max(upper - lower, 1))), -1, -1):
        candidates = (median // 10**exponent + np.arange(-2 * MIN_SUBJECTS, 2 * MIN_SUBJECTS + 1)) * 10**exponent
        is_valid = (
            (distinct_values[0] <= candidates) & (candidates <= distinct_values[-1]) & ~np.isin(candidates, rare_values)
        )
        if is_valid.any():
            return float(min(candidates[is_valid], key=lambda candidate: abs(candidate - median)))
    return None


def get_row_limit(row_counts: np.ndarray) -> int:
    """Return the MIN_SUBJECTS-th largest of `row_counts`, and at least 1: the cap on rows counted per subject."""
    return int(np.partition(np.append(row_counts, [1] * MIN_SUBJECTS), -MIN_SUBJECTS)[-MIN_SUBJECTS])


def compute_row_weights(subject_indices: np.ndarray) -> np.ndarray:
    """Return row weights that sum to the square root of each subject's row count, capped by `get_row_limit`.

    This is the geometric mean of weighting rows equally and weighting subjects equally, so subjects with many rows do
    not dominate.
    """
    row_counts = np.bincount(subject_indices)
    return (np.sqrt(row_counts.clip(max=get_row_limit(row_counts))) / row_counts.clip(min=1))[subject_indices]


def compute_protected_fraction(mask: np.ndarray, subject_indices: np.ndarray) -> float:
    """Return the weighted fraction of the rows in `mask`, or 0 if fewer than MIN_SUBJECTS subjects have such rows."""
    if not has_min_subjects(mask, subject_indices):
        return 0.0
    # Rounding makes the result independent of the order of the rows.
    return round(float(np.average(mask, weights=compute_row_weights(subject_indices))), 9)
