"""The second output head of a binned cell, which selects an interval of quantized values within the level."""

import numpy as np

from derec_spark.constraints.alignments import AlignmentIndex
from derec_spark.constraints.cells.domain import CellDomain
from derec_spark.synthesizers.joint.heads import time_features
from derec_spark.synthesizers.joint.heads.base import (
    FRACTION_BUCKET_COUNT,
    OUT_OF_BOUNDS,
    DecodingState,
    HeadSpec,
    bucketize_fractions,
    compute_distance_edges,
)
from derec_spark.synthesizers.joint.heads.level_head import LevelHead
from derec_spark.synthesizers.joint.history import LevelHistory


class ValueHead:
    """Builds the candidate intervals within a level, and their features.

    The candidates are the aligned log's next value, one of its later values, the subject's latest value in the level,
    the whole level (if there is no linear prediction), and intervals at increasing offsets from each linear prediction.
    """

    NEXT_ALIGNED, LATER_ALIGNED, REPEAT, FULL_RANGE, NEAR_REFERENCE = range(5)

    def __init__(self, level_head: LevelHead) -> None:
        self.level_head, self.sub_column = level_head, level_head.sub_column
        edges = compute_distance_edges(self.sub_column.upper_bounds[-1] - self.sub_column.lower_bounds[0], 22)
        starts = np.concatenate([[-np.inf], 1 - edges[:1:-1], edges])
        self.offset_intervals = np.stack([starts, np.append(starts[1:] - 1, np.inf)])
        candidate_count = self.NEAR_REFERENCE + len(starts) * len(level_head.step.linear_references)
        self.spec = HeadSpec(
            candidate_count,
            [
                np.append(-np.log(2) * np.arange(FRACTION_BUCKET_COUNT), [0, 0, 0]),
                *[time_features.TIME_GAP_PRIOR] * level_head.is_time,
            ],
        )

    def build_intervals(
        self,
        state: DecodingState,
        history: LevelHistory,
        levels: np.ndarray,
        domain: CellDomain,
        predictions: list[np.ndarray],
        uniforms: np.ndarray,
        real_values: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return each candidate's minimum and maximum quantized value within `levels` and `domain`, and the features.

        The first feature encodes the fraction of the interval that lies within those limits or, for an aligned value,
        its probability.
        """
        bin_low = self.sub_column.lower_bounds.take(levels, mode="clip")
        bin_high = self.sub_column.upper_bounds.take(levels, mode="clip")
        low, high = domain.low.clip(bin_low, bin_high), domain.high.clip(bin_low, bin_high)
        high = np.maximum(low, high)
        intervals = np.full((2, len(levels), self.spec.candidate_count), np.nan)
        assert history.latest_values is not None
        latest_values = intervals[:, :, self.REPEAT] = history.latest_values[np.arange(len(levels)), levels]
        if (alignment_index := self.level_head.alignment_index) is not None:
            search_start = np.fmax(low, latest_values + 1) if self.level_head.is_time else low
            intervals[:, :, self.NEXT_ALIGNED], intervals[:, :, self.LATER_ALIGNED], next_probability = (
                self._propose_aligned_values(alignment_index, state, search_start, high, uniforms, real_values)
            )
        has_no_prediction = np.isnan(predictions).all(0) if predictions else np.ones(len(levels), bool)
        intervals[:, has_no_prediction, self.FULL_RANGE] = low[has_no_prediction], high[has_no_prediction]
        if predictions:
            reference_intervals = np.stack(predictions, 1)[None, :, :, None] + self.offset_intervals[:, None, None, :]
            intervals[:, :, self.NEAR_REFERENCE :] = reference_intervals.reshape(2, len(levels), -1)
        starts, ends = np.maximum(intervals[0], low[:, None]), np.minimum(intervals[1], high[:, None])
        if slots := domain.grid.slots:
            starts, ends = slots.round_up(starts), slots.round_down(ends)
        is_valid = starts <= ends
        overlap_fractions = (ends - starts + 1)[is_valid] / (intervals[1] - intervals[0] + 1)[is_valid]
        overlap_codes = np.full(starts.shape, FRACTION_BUCKET_COUNT + 3 + OUT_OF_BOUNDS, np.uint8)
        overlap_codes[is_valid] = bucketize_fractions(overlap_fractions)
        if alignment_index is not None:
            for candidate, probability in (
                (self.NEXT_ALIGNED, next_probability),
                (self.LATER_ALIGNED, 1 - next_probability),
            ):
                overlap_codes[:, candidate] = np.where(
                    is_valid[:, candidate], bucketize_fractions(probability), overlap_codes[:, candidate]
                )
        if not self.level_head.is_time:
            return starts, ends, [overlap_codes]
        previous_times = state.rows.previous_values[:, self.level_head.step.sub_column_index]
        gap_codes = time_features.encode_time_gaps(self.sub_column, previous_times, state.remaining_counts, starts)
        return starts, ends, [overlap_codes, gap_codes]

    def _propose_aligned_values(
        self,
        alignment_index: AlignmentIndex,
        state: DecodingState,
        low: np.ndarray,
        high: np.ndarray,
        uniforms: np.ndarray,
        real_values: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the first aligned value in [`low`, `high`], a later one, and the probability of the first.

        The later value is sampled by inverse transform of `uniforms`. In training it is the real value, if that is one
        of the later aligned values.
        """
        subject_indices = state.rows.subject_indices
        first_positions = alignment_index.find_first_at_or_after(subject_indices, low)
        last_positions = alignment_index.find_last_at_or_before(subject_indices, high)
        in_range_counts = np.where(first_positions < 0, 0, last_positions - first_positions + 1).clip(min=0)
        available_counts = alignment_index.count_remaining(subject_indices, first_positions).clip(min=1)
        required_counts = (
            np.minimum(state.remaining_counts, available_counts)
            if self.level_head.is_time
            else np.ones(len(subject_indices))
        )
        skip_first_probability, skip_all_probability = (
            time_features.compute_skip_probability(count, available_counts, required_counts)
            for count in (np.ones(len(first_positions)), in_range_counts.clip(min=1))
        )
        quantile = skip_all_probability + uniforms * (skip_first_probability - skip_all_probability)
        skip_counts = ((1 - quantile ** (1 / required_counts)) * (available_counts - (required_counts - 1) / 2)).clip(
            1, np.minimum(in_range_counts - 1, available_counts - required_counts)
        )
        first_values = alignment_index.quantized_values[first_positions]
        later_values = alignment_index.quantized_values[
            np.where(skip_counts >= 1, first_positions + skip_counts.astype(int), -1)
        ]
        if real_values is not None:
            is_later_value = alignment_index.has_values(subject_indices, real_values) & (real_values > first_values)
            later_values = np.where(is_later_value, real_values, later_values)
        return first_values, later_values, (1 - skip_first_probability) / (1 - skip_all_probability)

    def find_target_candidates(self, quantized_values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the narrowest interval [`starts`, `ends`] that contains each of `quantized_values`, or -1."""
        width = np.where(
            (starts <= quantized_values[:, None]) & (quantized_values[:, None] <= ends), ends - starts, np.inf
        )
        return np.where(np.isinf(width.min(1)), -1, width.argmin(1))
