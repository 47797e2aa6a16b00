"""Groups ordered quantized values into bins of at least MIN_SUBJECTS subjects each."""

import numpy as np

from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

QUANTILE_BIN_COUNT = 48
MIN_POINT_MASS_FRACTION = 0.006
"""A common value with at least this fraction of the weight is a point mass, and gets its own bin."""
MIN_GAP_FRACTION = 0.04
"""A gap between consecutive values that exceeds this fraction of the range starts a new segment."""


def fit_bins(
    quantized_values: np.ndarray, subject_indices: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inclusive lower and upper bounds of the bins of `quantized_values`.

    The values are split into segments at point masses and wide gaps, and then at weighted quantiles, which are denser
    in the tails. Bins with fewer than MIN_SUBJECTS subjects are merged, and the inner edges are rounded.
    """
    distinct_values, codes = np.unique(quantized_values, return_inverse=True)
    mass = np.bincount(codes, weights) / weights.sum()
    is_point_mass = (mass >= MIN_POINT_MASS_FRACTION) & (
        count_distinct_subjects(codes, subject_indices, len(distinct_values)) >= MIN_SUBJECTS
    )
    is_bin_start = np.ones(len(distinct_values), bool)
    is_bin_start[1:] = (
        is_point_mass[1:]
        | is_point_mass[:-1]
        | (np.diff(distinct_values) > max(1, MIN_GAP_FRACTION * np.ptp(distinct_values)))
    )
    run_indices = _group_segments(is_bin_start, codes, subject_indices)
    # Drop the runs with too few subjects. Merging one would extend a neighboring bin to one subject's value.
    run_subject_counts = count_distinct_subjects(run_indices[codes], subject_indices, run_indices[-1] + 1)
    is_supported = (run_subject_counts >= MIN_SUBJECTS)[run_indices]
    if not is_supported.all():
        row_mask = is_supported[codes]
        distinct_values, mass, is_point_mass, is_bin_start, run_indices = (
            array[is_supported] for array in (distinct_values, mass, is_point_mass, is_bin_start, run_indices)
        )
        codes, subject_indices = (np.cumsum(is_supported) - 1)[codes[row_mask]], subject_indices[row_mask]
    is_bin_start[_find_quantile_cuts(np.where(is_point_mass, 0, mass))] = True
    first_indices, last_indices = _merge_sparse_bins(np.flatnonzero(is_bin_start), run_indices, codes, subject_indices)
    return _round_edges(distinct_values[first_indices], distinct_values[last_indices])


def _group_segments(is_segment_start: np.ndarray, codes: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
    """Return the run index of each distinct value.

    A run is one segment with at least MIN_SUBJECTS subjects, or consecutive segments with fewer each.
    `is_segment_start` marks the first value of each segment.
    """
    segment_indices = np.cumsum(is_segment_start) - 1
    is_dense = count_distinct_subjects(segment_indices[codes], subject_indices, segment_indices[-1] + 1) >= MIN_SUBJECTS
    return np.append(0, np.cumsum(is_dense[1:] | is_dense[:-1]))[segment_indices]


def _find_quantile_cuts(mass: np.ndarray) -> np.ndarray:
    """Return the indices into `mass` of evenly spaced quantiles, with each outermost interval halved six times."""
    tail_quantiles = 0.5 ** np.arange(1, 7) / QUANTILE_BIN_COUNT
    quantiles = np.concatenate(
        [tail_quantiles, np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT, 1 - tail_quantiles]
    )
    return np.searchsorted(np.cumsum(mass), quantiles * mass.sum()).clip(max=len(mass) - 1)


def _merge_sparse_bins(
    start_indices: np.ndarray, run_indices: np.ndarray, codes: np.ndarray, subject_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge each bin that has fewer than MIN_SUBJECTS subjects with a neighbor in the same run.

    Return the indices of the first and last distinct value of each merged bin. Every run must have at least
    MIN_SUBJECTS subjects.
    """
    order = np.argsort(codes, kind="stable")
    subjects_by_bin = np.split(subject_indices[order], np.searchsorted(codes[order], start_indices[1:]))
    end_indices = np.append(start_indices[1:], len(run_indices)) - 1
    spans: list[list[int]] = []
    pending_subjects: set[int] = set()
    for i, (start, end, bin_subjects) in enumerate(zip(start_indices, end_indices, subjects_by_bin, strict=True)):
        if not pending_subjects:
            span_start = start
        pending_subjects.update(np.unique(bin_subjects)[:MIN_SUBJECTS].tolist())
        if len(pending_subjects) >= MIN_SUBJECTS:
            spans.append([span_start, end])
            pending_subjects.clear()
        elif i + 1 == len(start_indices) or run_indices[start_indices[i + 1]] != run_indices[start]:
            spans[-1][1] = end
            pending_subjects.clear()
    first_indices, last_indices = np.array(spans).T
    return first_indices, last_indices


def _round_edges(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round the inner edges in `low` and `high` outward, so that an edge is not one subject's value.

    An edge never passes the midpoint between two bins.
    """
    rounding_step = 10 ** np.floor(np.log10(np.maximum((high - low) / 2, 1)))
    rounded_low = np.floor(low / rounding_step) * rounding_step
    rounded_high = np.ceil((high + 1) / rounding_step) * rounding_step - 1
    midpoints = np.floor((high[:-1] + low[1:]) / 2)
    return (
        np.append(low[0], np.maximum(rounded_low[1:], midpoints + 1)),
        np.append(np.minimum(rounded_high[:-1], midpoints), high[-1]),
    )
