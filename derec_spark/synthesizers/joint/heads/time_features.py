"""Candidate features of the time sub-column, which relate each candidate to the number of remaining rows."""

import numpy as np

from derec_spark.constraints.alignments import AlignmentIndex
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.joint.heads.base import FRACTION_BUCKET_COUNT, DecodingState, bucketize_fractions

REMAINING_TIME_EDGES = 2.0 ** np.array([-2, -1, -0.5, -0.15, 0.15, 0.5, 1, 2, 3, 4])
MIN_GAP_EXPONENT, MAX_GAP_EXPONENT = -5, 8
REMAINING_TIME_PRIOR = np.zeros(len(REMAINING_TIME_EDGES) + 1)
TIME_GAP_PRIOR = np.zeros(MAX_GAP_EXPONENT - MIN_GAP_EXPONENT + 2)
SUBSET_PRIOR = np.append(-np.log(2) * np.arange(FRACTION_BUCKET_COUNT), [-7, 0])


def encode_remaining_time(sub_column: SubColumn, remaining_counts: np.ndarray, max_times: np.ndarray) -> np.ndarray:
    """Encode the time per remaining row that each level would leave before `max_times`."""
    distinct, inverse = np.unique(remaining_counts + 1j * max_times, return_inverse=True)
    span = sub_column.upper_bounds[-1] - sub_column.lower_bounds[0] + 1
    step = 1 if sub_column.support is not None else span / (4 * sub_column.level_count)
    remaining_time = distinct.imag[:, None] - _get_candidate_starts(sub_column) + 1
    codes = np.searchsorted(REMAINING_TIME_EDGES, remaining_time / (step * distinct.real[:, None]))
    return codes.astype(np.uint8).take(inverse, axis=0)


def encode_time_gaps(
    sub_column: SubColumn, previous_times: np.ndarray, remaining_counts: np.ndarray, starts: np.ndarray | None = None
) -> np.ndarray:
    """Encode log2 of each candidate's gap from `previous_times`, relative to evenly spaced remaining rows.

    `starts` holds the candidates' lower bounds, and defaults to those of the levels. Code 0 means no positive gap.
    """
    if starts is None:
        starts = _get_candidate_starts(sub_column)
    gaps = (starts - previous_times[:, None]).astype(np.float32)
    uniform_gaps = ((sub_column.upper_bounds[-1] + 1 - previous_times) / remaining_counts).astype(np.float32)
    # The exponent bits of a float32, minus the bias 127, are floor(log2(x)).
    exponents = ((gaps / uniform_gaps[:, None]).view(np.int32) >> 23) - 127
    return (exponents.clip(MIN_GAP_EXPONENT, MAX_GAP_EXPONENT) + (1 - MIN_GAP_EXPONENT)).astype(np.uint8) * (gaps > 0)


def encode_subset_probabilities(
    state: DecodingState, previous_times: np.ndarray, alignment_index: AlignmentIndex, aligned_counts: np.ndarray
) -> np.ndarray:
    """Encode each level's probability of being next, if the remaining rows are a random subset of the aligned times."""
    available_counts = alignment_index.count_remaining(
        state.rows.subject_indices,
        alignment_index.find_first_at_or_after(state.rows.subject_indices, previous_times + 0.5),
    )
    cumulative_counts = np.cumsum(aligned_counts, axis=1, dtype=np.float32)
    skip_counts = np.maximum(
        cumulative_counts - (cumulative_counts[:, -1] - available_counts).astype(np.float32)[:, None], 0
    )
    row_indices, levels = np.nonzero(aligned_counts * skip_counts)
    after = skip_counts[row_indices, levels]
    before = np.maximum(after - aligned_counts[row_indices, levels], 0)
    probabilities = np.subtract(
        *(
            compute_skip_probability(count, available_counts[row_indices], state.remaining_counts[row_indices])
            for count in (before, after)
        )
    )
    codes = np.full(aligned_counts.shape, FRACTION_BUCKET_COUNT + 1, np.uint8)
    codes[row_indices, levels] = np.where(probabilities > 0, bucketize_fractions(probabilities), FRACTION_BUCKET_COUNT)
    return codes


def compute_skip_probability(
    skip_counts: np.ndarray, available_counts: np.ndarray, required_counts: np.ndarray
) -> np.ndarray:
    """Approximate the probability that a random subset of items omits the first `skip_counts` items.

    The subset has `required_counts` of the `available_counts` items.
    """
    required_counts = np.minimum(required_counts, available_counts)
    return (skip_counts <= available_counts - required_counts) * (
        1 - skip_counts / (available_counts - (required_counts - 1) / 2)
    ).clip(min=0) ** required_counts


def _get_candidate_starts(sub_column: SubColumn) -> np.ndarray:
    """Return each candidate's lower bound. Null sorts first, so it gets the minimum time."""
    return np.append(sub_column.lower_bounds, sub_column.lower_bounds[: int(sub_column.nullable)])
