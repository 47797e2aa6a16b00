"""The first output head of a cell, which selects its level."""

import numpy as np

from derec_spark.constraints.alignments import AlignmentIndex
from derec_spark.constraints.cells.domain import CellDomain
from derec_spark.constraints.plan import ColumnStep, GenerationPlan
from derec_spark.constraints.references import ConditioningTables, RowBuffer
from derec_spark.synthesizers.joint.heads import time_features
from derec_spark.synthesizers.joint.heads.base import (
    CLUSTER_EXCLUDED,
    EXCLUDED,
    OUT_OF_BOUNDS,
    DecodingState,
    HeadSpec,
    compute_distance_edges,
)
from derec_spark.synthesizers.joint.history import COUNT_EDGES, LevelHistory

COUNT_BUCKET_COUNT = len(COUNT_EDGES) + 1
LIFT_PRIOR = np.array([0.7])


class LevelHead:
    """Builds the candidate features for one sub-column's levels. Null is a candidate only if it is nullable."""

    def __init__(
        self, plan: GenerationPlan, step: ColumnStep, conditioning: ConditioningTables, has_regressor: bool
    ) -> None:
        self.step = step
        self.conditioning = conditioning
        self.sub_column = conditioning.sub_columns[step.sub_column_index]
        self.is_time, self.min_time_gap = step.sub_column_index == plan.time_index, plan.min_time_gap
        self.alignment_index = conditioning.alignment_indexes.get(step.sub_column_index)
        self.candidate_count = self.sub_column.level_count - 1 + self.sub_column.nullable
        self.distance_edges = compute_distance_edges(
            self.sub_column.upper_bounds[-1] - self.sub_column.lower_bounds[0], 14
        )
        history_prior = np.tile(np.log1p([0, *COUNT_EDGES]), 3)
        priors = [
            np.append(history_prior, [0, 0, 0]),
            *(np.zeros(3 * len(self.distance_edges) + 1) for _ in step.linear_references),
        ]
        priors += [np.array([0, 1, 2, 3, 2, 3, 4.0])] * bool(self.alignment_index)
        if self.is_time:
            priors += [
                time_features.REMAINING_TIME_PRIOR,
                time_features.TIME_GAP_PRIOR,
                *[time_features.SUBSET_PRIOR] * bool(self.alignment_index),
            ]
        self.spec = HeadSpec(self.candidate_count, priors + [LIFT_PRIOR] * has_regressor)
        self._exclusion_codes = [
            (
                exclusion.condition,
                ~exclusion.build_allowed_mask(conditioning, step.sub_column_index)[:, : self.candidate_count]
                * np.uint8(len(priors[0]) + code),
            )
            for code, exclusions in ((CLUSTER_EXCLUDED, step.cluster_exclusions), (EXCLUDED, step.exclusions))
            for exclusion in exclusions
        ]

    def compute_bounds(self, rows: RowBuffer) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum quantized value that the inequalities allow in each of `rows`."""
        low, high = np.full(len(rows.subject_indices), -np.inf), np.full(len(rows.subject_indices), np.inf)
        for inequality in self.step.inequalities:
            limit = self.sub_column.quantize_values(self.conditioning.get_values(inequality.reference, rows))
            if inequality.sign > 0:
                low = np.fmax(low, np.floor(limit) + 1 if inequality.is_strict else np.ceil(limit))
            else:
                high = np.fmin(high, np.ceil(limit) - 1 if inequality.is_strict else np.floor(limit))
        return low, high

    def reserve_time(self, domain: CellDomain, remaining_counts: np.ndarray) -> None:
        """Narrow the bounds of the time sub-column's `domain`, to leave `min_time_gap` for each later row."""
        first_time, last_time = self.sub_column.lower_bounds[0], self.sub_column.upper_bounds[-1]
        low, high = domain.low, np.minimum(domain.high, last_time).clip(min=first_time)
        if domain.has_rules:
            # A bound in a closed slot or between two bins would leave no candidate.
            first_time = domain.grid.round_up(np.array([first_time]))[0]
            low, high = domain.grid.round_up(low), domain.grid.round_down(high).clip(min=first_time)
        # Once a sequence reaches the maximum time, its remaining rows all get that time.
        domain.low = np.minimum(low, high)
        latest_time = last_time - np.floor(self.min_time_gap * (remaining_counts - 1))
        domain.high = np.minimum(high, np.maximum(latest_time, np.maximum(domain.low, first_time)))
        if domain.has_rules:
            domain.round_bounds()

    def predict_references(self, rows: RowBuffer) -> list[np.ndarray]:
        """Return the quantized predictions of each linear reference for `rows`."""
        return [
            linear_reference.predict_quantized(
                self.conditioning.get_values(linear_reference.reference, rows), self.sub_column
            )
            for linear_reference in self.step.linear_references
        ]

    def count_aligned_levels(self, subject_indices: np.ndarray) -> np.ndarray | None:
        """Return the counts by subject and level in the aligned log, or None if the sub-column is not aligned."""
        if self.alignment_index is None:
            return None
        return self.alignment_index.compute_histograms(subject_indices, self.sub_column)[:, : self.candidate_count]

    def build_features(
        self,
        state: DecodingState,
        history: LevelHistory,
        aligned_counts: np.ndarray | None,
        domain: CellDomain,
        predictions: list[np.ndarray],
        log_lifts: np.ndarray | None,
    ) -> list[np.ndarray]:
        """Return the features, each of shape (row count, candidate count), in the order of `spec.feature_priors`."""
        counts = history.counts[: len(state.remaining_counts), : self.candidate_count]
        features = [
            self._mark_forbidden(self._encode_history(state, history), state.rows, domain),
            *map(self._encode_distances, predictions),
        ]
        if self.alignment_index is not None and aligned_counts is not None:
            features.append(self._encode_alignment(state, self.alignment_index, counts, aligned_counts[: len(counts)]))
        if self.is_time:
            previous_times = state.rows.previous_values[:, self.step.sub_column_index]
            features += [
                time_features.encode_remaining_time(self.sub_column, state.remaining_counts, domain.high),
                time_features.encode_time_gaps(self.sub_column, previous_times, state.remaining_counts),
            ]
            if self.alignment_index is not None and aligned_counts is not None:
                features.append(
                    time_features.encode_subset_probabilities(
                        state, previous_times, self.alignment_index, aligned_counts[: len(counts)]
                    )
                )
        return features if log_lifts is None else [*features, log_lifts[: len(counts), : self.candidate_count]]

    def _encode_history(self, state: DecodingState, history: LevelHistory) -> np.ndarray:
        """Encode each level's count in `history`, and whether it occurred in the previous row or at the same time."""
        count_codes = history.count_codes[: len(state.remaining_counts), : self.candidate_count]
        codes = count_codes.copy()
        if state.position:
            previous_levels = np.minimum(history.previous_levels[: len(codes)], self.candidate_count - 1)
            codes[np.arange(len(codes)), previous_levels] += COUNT_BUCKET_COUNT
        if len(tied_indices := state.tied_indices):
            is_same_time_step = (
                history.time_steps[tied_indices, : self.candidate_count] == state.time_steps[tied_indices, None]
            )
            codes[tied_indices] = np.maximum(
                codes[tied_indices], (count_codes[tied_indices] + 2 * COUNT_BUCKET_COUNT) * is_same_time_step
            )
        return codes

    def _mark_forbidden(self, codes: np.ndarray, rows: RowBuffer, domain: CellDomain) -> np.ndarray:
        """Overwrite `codes` in place for the levels that are excluded or lie outside `domain`, and return it."""
        low, high = domain.low, domain.high
        out_of_bounds_code = np.uint8(len(self.spec.feature_priors[0]) + OUT_OF_BOUNDS)
        for condition, code_table in self._exclusion_codes:
            levels = self.conditioning.get_sub_column(condition).get_levels(
                self.conditioning.get_quantized_values(condition, rows)
            )
            np.maximum(codes, code_table.take(levels, axis=0), out=codes)
        if np.isfinite(low).any() or np.isfinite(high).any():
            levels = np.arange(self.sub_column.level_count - 1, dtype=np.int16)
            first_levels = np.searchsorted(self.sub_column.upper_bounds, low)
            start_levels = np.where(low > high, len(levels), first_levels).astype(np.int16)
            stop_levels = np.searchsorted(self.sub_column.lower_bounds, high, side="right").astype(np.int16)
            is_out_of_bounds = (levels < start_levels[:, None]) | (levels >= stop_levels[:, None])
            non_null_codes = codes[:, : len(levels)]
            np.maximum(non_null_codes, is_out_of_bounds * out_of_bounds_code, out=non_null_codes)
        if domain.level_masks:
            codes[~domain.apply_level_masks(codes < out_of_bounds_code)] = out_of_bounds_code
        return codes

    def _encode_distances(self, predictions: np.ndarray) -> np.ndarray:
        """Encode the direction and bucketed distance from each of `predictions` to each level.

        For the level that contains the prediction, the distance is to its upper bound. Code 0 means null.
        """
        distinct, inverse = np.unique(predictions, return_inverse=True)
        above = self.sub_column.lower_bounds - distinct[:, None]
        below = distinct[:, None] - self.sub_column.upper_bounds
        direction = (above > 0) + 2 * (below > 0)
        distance = np.where(direction == 1, above, np.abs(below))
        codes = np.zeros((len(distinct), self.candidate_count), np.uint8)
        codes[:, : len(self.sub_column.lower_bounds)] = direction * len(self.distance_edges) + np.searchsorted(
            self.distance_edges, distance, side="right"
        )
        codes[np.isnan(distinct)] = 0
        return codes.take(inverse, axis=0)

    def _encode_alignment(
        self,
        state: DecodingState,
        alignment_index: AlignmentIndex,
        history_counts: np.ndarray,
        aligned_counts: np.ndarray,
    ) -> np.ndarray:
        """Encode whether the aligned log has each level, more often than `history_counts`, and as its next time."""
        codes = (
            (aligned_counts > 0).astype(np.uint8)
            + (aligned_counts > history_counts)
            + ((aligned_counts > 0) & (history_counts == 0))
        )
        previous_values = state.rows.previous_values[:, self.step.sub_column_index]
        next_positions = alignment_index.find_first_at_or_after(state.rows.subject_indices, previous_values + 0.5)
        next_values = alignment_index.quantized_values[next_positions]
        if self.is_time:
            matching_indices = np.flatnonzero(~np.isnan(next_values))
            codes[matching_indices, self.sub_column.get_levels(next_values[matching_indices])] += 3
        return codes
