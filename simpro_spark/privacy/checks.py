"""Evaluates the gate's checks on the results of the nearest-neighbor and exact-match search."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from simpro_spark.data.findings import Check
from simpro_spark.data.schema import HOLDOUT
from simpro_spark.privacy.neighbors import NearestNeighbors, count_views
from simpro_spark.privacy.search import TRAINING, SearchPlan, SearchResult
from simpro_spark.privacy.significance import (
    ALPHA,
    MIN_RATE_RATIO,
    ComparisonCounts,
    MatchCounts,
    compute_auc,
    compute_auc_p_value,
    compute_fisher_p_value,
)

EXACT_COPIES, NEAR_COPIES, NEARER_TO_TRAINING = "exact copies", "near copies", "nearer to training"
COPIED_ROWS, MEMBERSHIP, OWN_RECORD = "copied rows", "membership inference", "match with own record"

DISTANCE_RATIOS = (0.25, 0.05)
DISTANCE_MARGINS = (0.02, 0.3, 1, 3)
"""A query singles out its nearest subject if that distance is at most a ratio times the second-nearest distance, and
smaller by at least a margin (in columns).

The first ratio and margin are reported by default. The stricter ones exclude naturally similar subjects.
"""
MAX_NEARER_FRACTION = 0.9
MAX_COPIED_ROW_EXCESS = 0.2
MAX_MEMBERSHIP_AUC = 0.65
MAX_OWN_RECORD_AUC = 0.52

_REAL_DATASETS = (TRAINING, HOLDOUT)


@dataclass(frozen=True)
class PrivacyEvaluator:
    plan: SearchPlan
    result: SearchResult
    dataset_index: int

    def run_checks(self) -> list[Check]:
        scopes = (
            ["all logs", *self.plan.schema.log_names] if len(self.plan.encoders) > 1 else self.plan.schema.log_names
        )
        usable_views = [
            (view_index, scopes[view_index])
            for view_index in range(count_views(len(self.plan.encoders)))
            if all(
                self.result.presence_masks[dataset_index][view_index].any()
                for dataset_index in (*_REAL_DATASETS, self.dataset_index)
            )
        ]
        # A hand-back should resemble its own subjects, so their distance is no evidence of membership.
        view_checks = [
            self._check_exact_copies,
            self._check_near_copies,
            self._check_own_record if self.plan.has_real_keys else self._check_membership_inference,
        ]
        checks = [check(view_index, scope) for check in view_checks for view_index, scope in usable_views]
        checks += [
            self._check_copied_rows(log_index, name) for log_index, name in enumerate(self.plan.schema.log_names)
        ]
        return list(
            filter(None, checks if self.plan.has_real_keys else [*checks, self._check_nearer_to_training(scopes[0])])
        )

    def _check_exact_copies(self, view_index: int, scope: str) -> Check:
        counts = self.result.exact_matches[self.dataset_index, view_index]
        real_count = counts.training + counts.holdout
        matches = MatchCounts(
            counts.copied_training,
            counts.copied_holdout,
            counts.unique_training,
            counts.unique_holdout,
            counts.real_duplicates,
            counts.synthetic_duplicates,
            _count_comparisons(
                counts.training, counts.holdout, real_count, counts.synthetic, min(counts.synthetic, real_count)
            ),
        )
        fractions = counts.copied_training / counts.training, counts.copied_holdout / counts.holdout
        return Check(EXACT_COPIES, scope, *fractions, matches.p_value, not matches.is_leak)

    def _check_near_copies(self, view_index: int, scope: str) -> Check:
        tiers = [
            self._count_near_matches(view_index, ratio, margin)
            for ratio, margin in product(DISTANCE_RATIOS, DISTANCE_MARGINS)
        ]
        strictest, loosest = tiers[-1], tiers[0]
        query_count = self.result.presence_masks[self.dataset_index].shape[1]
        is_whole_subject = view_index == 0 and not self.plan.has_real_keys
        is_conclusive = is_whole_subject and _is_conclusive(
            strictest.training, strictest.holdout + strictest.duplicate_count, query_count
        )
        leaking = [tier for tier in tiers if tier.is_leak] or ([strictest] if is_conclusive else [])
        reported = max(leaking, key=lambda tier: tier.training) if leaking else loosest
        # Extrapolate from the queries to all synthetic subjects.
        scale = self.plan.sizes.subject_counts[self.dataset_index] / query_count
        training = min(1.0, float(scale * reported.training / reported.training_subject_count))
        holdout = min(1.0, float(scale * reported.holdout / reported.holdout_subject_count))
        return Check(NEAR_COPIES, scope, training, holdout, reported.p_value, not leaking)

    def _count_near_matches(self, view_index: int, ratio: float, margin: float) -> MatchCounts:
        def find_singled_out(dataset_index: int, nearest: NearestNeighbors) -> np.ndarray:
            first, second = nearest.first_distances[view_index], nearest.second_distances[view_index]
            return (
                self.result.presence_masks[dataset_index][view_index]
                & (first <= ratio * second)
                & (first + margin <= second)
                & (second < np.inf)
            )

        to_real = self._merge_neighbors(self.dataset_index, _REAL_DATASETS)
        is_match = find_singled_out(self.dataset_index, to_real)
        is_training = self._is_nearest_in_training(view_index)
        # Each pair within a dataset is found twice, once from each subject.
        real_duplicates = (
            sum(
                find_singled_out(dataset_index, self._merge_neighbors(dataset_index, _REAL_DATASETS)).sum()
                for dataset_index in _REAL_DATASETS
            )
            / 2
        )
        synthetic_duplicates = (
            find_singled_out(self.dataset_index, self.result.neighbors[self.dataset_index, self.dataset_index])
            & ~is_match
        ).sum() / 2
        training_count, holdout_count, synthetic_count = (
            self._get_subject_count(dataset_index, view_index)
            for dataset_index in (*_REAL_DATASETS, self.dataset_index)
        )
        query_counts = {
            dataset_index: int(self.result.presence_masks[dataset_index][view_index].sum())
            for dataset_index in (*_REAL_DATASETS, self.dataset_index)
        }
        return MatchCounts(
            len(np.unique(to_real.nearest_keys[view_index][is_match & is_training])),
            len(np.unique(to_real.nearest_keys[view_index][is_match & ~is_training])),
            training_count,
            holdout_count,
            float(real_duplicates),
            float(synthetic_duplicates),
            _count_comparisons(
                training_count,
                holdout_count,
                query_counts[TRAINING] + query_counts[HOLDOUT],
                query_counts[self.dataset_index],
                synthetic_count * self.plan.compute_reference_fraction(self.dataset_index),
            ),
        )

    def _check_copied_rows(self, log_index: int, scope: str) -> Check | None:
        """Check for real rows reassigned to new subjects, which the subject-level checks cannot detect."""
        fractions = self.result.copied_row_fractions[self.dataset_index, log_index]
        if not all(map(len, fractions)):
            return None
        training, holdout = (float(dataset_fractions.mean()) for dataset_fractions in fractions)
        p_value = compute_auc_p_value(compute_auc(*fractions), 0.5, *map(len, fractions))
        is_excessive = training > max(MIN_RATE_RATIO * holdout, holdout + MAX_COPIED_ROW_EXCESS)
        return Check(COPIED_ROWS, scope, training, holdout, p_value, not (is_excessive and p_value < ALPHA))

    def _check_nearer_to_training(self, scope: str) -> Check:
        """Check whether queries are nearer to training than to holdout subjects, normalized by the datasets' sizes."""
        subject_counts = self.plan.sizes.subject_counts[list(_REAL_DATASETS)]
        nearest = self._merge_neighbors(self.dataset_index, _REAL_DATASETS)
        training, holdout = (
            self.result.neighbors[self.dataset_index, dataset_index].first_distances[0]
            for dataset_index in _REAL_DATASETS
        )
        nearest_rates = np.array([np.sum(training < holdout), np.sum(holdout < training)]) / subject_counts
        nearest_rates += np.sum(training == holdout) / subject_counts.sum()
        fraction = float(nearest_rates[TRAINING] / nearest_rates.sum())
        # Count distinct subjects: repeated samples of one subject are not independent evidence.
        nearest_subject_counts = [
            len(np.unique(nearest.nearest_keys[0][mask]))
            for mask in (self._is_nearest_in_training(0), ~self._is_nearest_in_training(0))
        ]
        p_value = compute_fisher_p_value(
            nearest_subject_counts[TRAINING],
            subject_counts[TRAINING],
            nearest_subject_counts[HOLDOUT],
            subject_counts[HOLDOUT],
        )
        return Check(
            NEARER_TO_TRAINING,
            scope,
            fraction,
            1 - fraction,
            p_value,
            fraction <= MAX_NEARER_FRACTION or p_value >= ALPHA,
        )

    def _check_membership_inference(self, view_index: int, scope: str) -> Check:
        """Check an attack that scores a subject by the ratio of its nearest real and synthetic distances."""
        scores = []
        for dataset_index in _REAL_DATASETS:
            to_real, to_synthetic = (
                self._merge_neighbors(dataset_index, reference_datasets).first_distances[view_index]
                for reference_datasets in (_REAL_DATASETS, [self.dataset_index])
            )
            ratios = (to_real + DISTANCE_MARGINS[0]) / (to_synthetic + DISTANCE_MARGINS[0])
            scores.append(ratios[self.result.presence_masks[dataset_index][view_index]])
        auc = compute_auc(*scores)
        p_value = compute_auc_p_value(auc, MAX_MEMBERSHIP_AUC, *map(len, scores))
        return Check(MEMBERSHIP, scope, auc, 0.5, p_value, p_value >= ALPHA)

    def _check_own_record(self, view_index: int, scope: str) -> Check | None:
        """Check whether the hand-back under a key is nearer to that subject's real rows for training subjects."""
        same_key_distances, neighbor_distances = [], []
        for dataset_index in _REAL_DATASETS:
            distances = self.result.neighbors[dataset_index, self.dataset_index].same_key_distances[view_index]
            # Exclude subjects without a hand-back: their ties would dilute the AUC.
            has_handback = self.result.presence_masks[dataset_index][view_index] & (distances < np.inf)
            same_key_distances.append(distances[has_handback])
            neighbor_distances.append(
                self._merge_neighbors(dataset_index, _REAL_DATASETS).first_distances[view_index][has_handback]
            )
        if not all(map(len, same_key_distances)):
            return None
        auc = compute_auc(-same_key_distances[TRAINING], -same_key_distances[HOLDOUT])
        p_values = [compute_auc_p_value(auc, MAX_OWN_RECORD_AUC, *map(len, same_key_distances))]
        for ratio, margin in product(DISTANCE_RATIOS, DISTANCE_MARGINS):
            match_counts = [
                int(((same_key <= ratio * neighbor) & (same_key + margin <= neighbor)).sum())
                for same_key, neighbor in zip(same_key_distances, neighbor_distances, strict=True)
            ]
            p_values.append(
                compute_fisher_p_value(
                    match_counts[TRAINING],
                    len(same_key_distances[TRAINING]),
                    match_counts[HOLDOUT],
                    len(same_key_distances[HOLDOUT]),
                )
            )
        is_conclusive = _is_conclusive(match_counts[TRAINING], match_counts[HOLDOUT], len(same_key_distances[TRAINING]))
        return Check(OWN_RECORD, scope, auc, 0.5, min(p_values), min(p_values) >= ALPHA and not is_conclusive)

    def _merge_neighbors(
        self, query_dataset_index: int, reference_datasets: tuple[int, ...] | list[int]
    ) -> NearestNeighbors:
        return reduce(
            NearestNeighbors.merge_neighbors,
            (self.result.neighbors[query_dataset_index, dataset_index] for dataset_index in reference_datasets),
        )

    def _is_nearest_in_training(self, view_index: int) -> np.ndarray:
        """Return whether each synthetic query's nearest real subject is a training subject. Keys break ties."""
        training = self.result.neighbors[self.dataset_index, TRAINING]
        real = self._merge_neighbors(self.dataset_index, _REAL_DATASETS)
        return (training.nearest_keys[view_index] == real.nearest_keys[view_index]) & (
            training.first_distances[view_index] == real.first_distances[view_index]
        )

    def _get_subject_count(self, dataset_index: int, view_index: int) -> int:
        counts = self.result.exact_matches[self.dataset_index, view_index]
        return {TRAINING: counts.training, HOLDOUT: counts.holdout}.get(dataset_index, counts.synthetic)


def _is_conclusive(match_count: int, control_count: float, query_count: int) -> bool:
    """Return whether `match_count` strictest-tier matches prove a leak without a p-value.

    Small datasets cannot reach ALPHA, so several such matches suffice if `control_count` is 0.
    """
    return match_count >= max(3, 0.02 * query_count) and not control_count


def _count_comparisons(
    training_count: int, holdout_count: int, real_query_count: int, query_count: int, reference_count: float
) -> ComparisonCounts:
    """Return the numbers of compared subject pairs. `query_count` and `reference_count` are the synthetic dataset's."""
    return ComparisonCounts(
        query_count * training_count,
        query_count * holdout_count,
        real_query_count * (training_count + holdout_count) / 2,
        query_count * reference_count / 2,
    )
