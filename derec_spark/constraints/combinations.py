"""Finds combinations of two sub-columns' levels that never occur (structural zeros)."""

from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.references import ColumnReference, ConditioningTables
from derec_spark.encoding.log import EncodedTable
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

MIN_EXPECTED_SUBJECTS = 8
"""An unobserved combination is forbidden if at least this many subjects would have it under independence."""
MIN_DETERMINED_FRACTION = 0.9
MIN_DOMINANT_FRACTION = 0.97
"""One sub-column nearly determines another if this fraction of the rows have the most frequent level for their key."""
MAX_EXCLUSIONS = 3
MIN_EXCLUSION_SCORE = 0.005
MAX_MODE_FRACTION = 0.7
MAX_RARE_FRACTION = 0.005
"""The maximum fraction of the rows that have a combination which a near dependency forbids for being rare."""
MIN_EXPECTED_CLUSTER_SUBJECTS = 0.5
"""A level that no subject of a cluster has is excluded from it if at least this many would under independence."""


@dataclass(frozen=True)
class ForbiddenCombinations:
    """The levels of a sub-column that cannot occur with each level of the sub-column `condition`."""

    condition: ColumnReference
    cell_indices: list[int]
    """Flat indices into an array of shape (levels of `condition`, levels of the constrained sub-column)."""

    def build_allowed_mask(self, conditioning: ConditioningTables, sub_column_index: int) -> np.ndarray:
        """Return whether each pair of a level of `condition` and a level of `sub_column_index` is allowed."""
        condition_level_count = conditioning.get_sub_column(self.condition).level_count
        is_allowed = np.ones((condition_level_count, conditioning.sub_columns[sub_column_index].level_count), bool)
        is_allowed.flat[self.cell_indices] = False
        return is_allowed


def find_cluster_exclusions(
    table: EncodedTable, sub_column_index: int, cluster_reference: ColumnReference, conditioning: ConditioningTables
) -> ForbiddenCombinations:
    """Return the levels of `sub_column_index` that are absent from each cluster of `cluster_reference`."""
    sub_column, cluster_sub_column = table.sub_columns[sub_column_index], conditioning.get_sub_column(cluster_reference)
    if sub_column.is_ordered and sub_column.is_binned:
        return ForbiddenCombinations(cluster_reference, [])
    clusters = cluster_sub_column.get_levels(conditioning.get_subject_extrema(cluster_reference))[table.subject_indices]
    cell_indices = clusters * sub_column.level_count + sub_column.get_levels(
        table.quantized_values[:, sub_column_index]
    )
    subject_counts = count_distinct_subjects(
        cell_indices, table.subject_indices, cluster_sub_column.level_count * sub_column.level_count
    ).reshape(cluster_sub_column.level_count, sub_column.level_count)
    expected_counts = np.outer(subject_counts.sum(1), subject_counts.sum(0)) / subject_counts.sum()
    is_excluded = (subject_counts == 0) & (expected_counts >= MIN_EXPECTED_CLUSTER_SUBJECTS)
    return ForbiddenCombinations(cluster_reference, np.flatnonzero(is_excluded).tolist())


class CombinationCounter:
    """Counts pairs of levels in a table, ignoring the cells that value protection replaced."""

    def __init__(self, table: EncodedTable, tolerates_exceptions: bool) -> None:
        """With `tolerates_exceptions`, a near dependency forbids the combinations of too few subjects as well."""
        self._subject_indices, self._tolerates_exceptions = table.subject_indices, tolerates_exceptions
        self._levels, self._subject_counts, subject_indices = [], [], table.subject_indices
        for sub_column, quantized_values, is_replaced in zip(
            table.sub_columns, table.quantized_values.T, table.is_replaced.T, strict=True
        ):
            self._levels.append(np.where(is_replaced, sub_column.level_count, sub_column.get_levels(quantized_values)))
            self._subject_counts.append(
                count_distinct_subjects(self._levels[-1], subject_indices, sub_column.level_count + 1)[:-1]
            )

    def find_exclusions(self, sub_column_index: int, earlier_indices: list[int]) -> list[ForbiddenCombinations]:
        """Return up to MAX_EXCLUSIONS of the best exclusions on `sub_column_index`, given any of `earlier_indices`."""
        candidates = [
            (*self._evaluate_pair(condition_index, sub_column_index), condition_index)
            for condition_index in earlier_indices
        ]
        candidates.sort(key=lambda entry: -entry[0])
        return [
            ForbiddenCombinations(ColumnReference("row", condition_index), cell_indices.tolist())
            for score, cell_indices, condition_index in candidates[:MAX_EXCLUSIONS]
            if score > MIN_EXCLUSION_SCORE
        ]

    def _evaluate_pair(self, condition_index: int, sub_column_index: int) -> tuple[float, np.ndarray]:
        height, width = len(self._subject_counts[condition_index]) + 1, len(self._subject_counts[sub_column_index]) + 1
        cells = self._levels[condition_index] * width + self._levels[sub_column_index]
        pair_counts = np.bincount(cells, minlength=height * width).reshape(height, width)[:-1, :-1]
        score, cell_indices = _find_forbidden_cells(
            pair_counts, self._subject_counts[condition_index], self._subject_counts[sub_column_index]
        )
        if score < 1 and self._tolerates_exceptions and _is_near_dependency(pair_counts):
            subject_counts = count_distinct_subjects(cells, self._subject_indices, height * width)
            is_rare = subject_counts.reshape(height, width)[:-1, :-1] < MIN_SUBJECTS
            if pair_counts[is_rare].sum() <= MAX_RARE_FRACTION * pair_counts.sum():
                # A level without a common combination stays unrestricted.
                return 1 + score, np.flatnonzero(is_rare & ~is_rare.all(1, keepdims=True) & ~is_rare.all(0))
        return score, cell_indices


def _is_near_dependency(pair_counts: np.ndarray) -> bool:
    """Return whether either axis of `pair_counts` nearly determines the other, which is not almost constant."""
    total_count = pair_counts.sum()
    return any(
        counts.max(1).sum() >= MIN_DOMINANT_FRACTION * total_count
        and counts.sum(0).max() < MAX_MODE_FRACTION * total_count
        for counts in (pair_counts, pair_counts.T)
    )


def _find_forbidden_cells(
    pair_counts: np.ndarray, x_subject_counts: np.ndarray, y_subject_counts: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return a score and the flat indices of the forbidden cells of the contingency table `pair_counts`.

    The score is the fraction of rows expected in those cells under independence, plus 1 if one sub-column nearly
    determines the other. `x_subject_counts` and `y_subject_counts` are the distinct subjects per level of each axis.
    """
    total_count = max(pair_counts.sum(), 1)
    x_fractions, y_fractions = pair_counts.sum(1) / total_count, pair_counts.sum(0) / total_count
    expected_counts = np.maximum(np.outer(x_subject_counts, y_fractions), np.outer(x_fractions, y_subject_counts))
    is_forbidden = expected_counts >= MIN_EXPECTED_SUBJECTS
    is_determined = False
    for counts, mask_view in ((pair_counts, is_forbidden), (pair_counts.T, is_forbidden.T)):
        has_single_level = (counts > 0).sum(1) == 1
        # If one sub-column nearly determines the other (ignoring nulls), and the other is not almost constant, forbid
        # every unobserved combination of its observed levels, whatever the expected count.
        determined_count = counts[:-1][has_single_level[:-1]].sum()
        is_varying = counts.sum(0).max() < MIN_DETERMINED_FRACTION * total_count
        if determined_count > MIN_DETERMINED_FRACTION * max(counts[:-1].sum(), 1) and is_varying:
            mask_view[counts.any(1)] = is_determined = True
    is_forbidden &= pair_counts == 0
    return float(x_fractions @ is_forbidden @ y_fractions) + is_determined, np.flatnonzero(is_forbidden)
