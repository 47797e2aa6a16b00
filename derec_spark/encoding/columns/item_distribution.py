"""Fits and samples the distribution of list items."""

from dataclasses import dataclass

import numpy as np

from derec_spark.encoding.arrays import FloatArray
from derec_spark.encoding.protection import compute_row_weights
from derec_spark.encoding.sub_columns import SubColumn, SubColumnValues, fit_sub_column, merge_tail_levels
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

FIRST_ITEM_GROUP_COUNT = 48
"""The maximum number of item groups. As a group index, this value means that the group is unknown.

A model samples the group of a list's first item, and all items are sampled conditionally on that group.
"""


@dataclass(frozen=True)
class ItemDistribution:
    """The distribution of one component of the items, conditional on the group of the list's first item."""

    sub_column: SubColumn
    level_groups: FloatArray
    """The group index of each level."""
    first_item_probabilities: FloatArray
    other_item_probabilities: FloatArray
    """The probability of each level among the subsequent items that are not in `frequent_pairs`."""
    frequent_pairs: FloatArray
    """Flattened (first-item group, level, weight) triples, for the pairs with at least MIN_SUBJECTS subjects.

    The level `sub_column.level_count` carries the weight of all other subsequent items of the group.
    """

    @staticmethod
    def fit(raw_values: SubColumnValues, subject_indices: np.ndarray, first_indices: np.ndarray) -> "ItemDistribution":
        """Fit the distribution of `raw_values`. `first_indices` has the index of the first item of each item's list."""
        [sub_column] = merge_tail_levels([fit_sub_column("", raw_values, subject_indices)])
        quantized_values, is_replaced = sub_column.encode(raw_values)
        levels, level_count = sub_column.get_levels(quantized_values), sub_column.level_count
        weights = compute_row_weights(subject_indices) * (sub_column.is_ordered | ~is_replaced)
        is_first = first_indices == np.arange(len(first_indices))
        marginal_weights = np.bincount(levels, weights, level_count) + 1e-9 * (
            np.arange(level_count) < level_count - 1 + sub_column.nullable
        )
        level_groups = _group_levels(marginal_weights)
        first_item_groups = np.where(
            weights[first_indices] > 0, level_groups[levels[first_indices]], FIRST_ITEM_GROUP_COUNT
        )
        pair_codes = (first_item_groups * level_count + levels)[~is_first]
        is_frequent_pair = (
            count_distinct_subjects(pair_codes, subject_indices[~is_first], (FIRST_ITEM_GROUP_COUNT + 1) * level_count)
            >= MIN_SUBJECTS
        )[pair_codes]
        pair_weights = np.bincount(
            first_item_groups[~is_first] * (level_count + 1)
            + np.where(is_frequent_pair, levels[~is_first], level_count),
            weights[~is_first],
        ).round(3)
        nonzero_indices = np.flatnonzero(pair_weights)
        other_item_weights = np.bincount(levels[~is_first], weights[~is_first] * ~is_frequent_pair, level_count)
        first_item_weights = np.bincount(levels[is_first], weights[is_first], level_count)
        # Use the marginal probability for a level that fewer than MIN_SUBJECTS subjects have in that position.
        for level_weights, row_mask in ((other_item_weights, ~is_first), (first_item_weights, is_first)):
            is_rare = count_distinct_subjects(levels[row_mask], subject_indices[row_mask], level_count) < MIN_SUBJECTS
            level_weights[is_rare] = marginal_weights[is_rare] * level_weights.sum() / marginal_weights.sum()
        frequent_pairs = np.column_stack(
            [*np.divmod(nonzero_indices, level_count + 1), pair_weights[nonzero_indices]]
        ).ravel()
        return ItemDistribution(
            sub_column,
            level_groups.astype(float),
            _normalize_weights(first_item_weights, marginal_weights),
            _normalize_weights(other_item_weights, marginal_weights),
            frequent_pairs,
        )

    def get_item_groups(self, raw_values: SubColumnValues) -> np.ndarray:
        """Return the group of each of `raw_values`, or FIRST_ITEM_GROUP_COUNT for a rare category."""
        quantized_values, is_replaced = self.sub_column.encode(raw_values)
        return np.where(
            is_replaced & (not self.sub_column.is_ordered),
            FIRST_ITEM_GROUP_COUNT,
            self.level_groups[self.sub_column.get_levels(quantized_values)],
        )

    def sample_items(self, first_item_groups: np.ndarray, is_first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample a quantized value per item, conditional on `first_item_groups` and `is_first`."""
        level_count = self.sub_column.level_count
        first_item_weights = self.first_item_probabilities * np.vstack(
            [self.level_groups == np.arange(FIRST_ITEM_GROUP_COUNT)[:, None], np.ones(level_count)]
        )
        pair_groups, pair_levels, weights = self.frequent_pairs.reshape(-1, 3).T
        pair_weights = np.zeros((FIRST_ITEM_GROUP_COUNT + 1, level_count + 1))
        pair_weights[pair_groups.astype(int), pair_levels.astype(int)] = weights
        other_item_weights = (
            pair_weights[:, :level_count] + pair_weights[:, level_count:] * self.other_item_probabilities
        )
        weight_matrix = np.vstack([other_item_weights, first_item_weights])
        weight_matrix[weight_matrix.sum(1) == 0] = self.other_item_probabilities
        levels = _sample_from_weight_rows(
            weight_matrix, first_item_groups + (FIRST_ITEM_GROUP_COUNT + 1) * is_first, rng
        )
        quantized_values = np.full(len(levels), np.nan)
        is_non_null = levels < level_count - 1
        low, high = self.sub_column.lower_bounds[levels[is_non_null]], self.sub_column.upper_bounds[levels[is_non_null]]
        quantized_values[is_non_null] = self.sub_column.sample_in_range(low, high, rng.random(len(low)))
        return quantized_values


def _sample_from_weight_rows(
    weight_matrix: np.ndarray, row_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample a column index from the row of `weight_matrix` at each of `row_indices`, which must be below 256.

    Shuffling multinomial counts is several times faster than a binary search per sample.
    """
    samples = []
    for row_index, count in enumerate(np.bincount(row_indices, minlength=1)):
        nonzero_indices = np.flatnonzero(weight_matrix[row_index])
        counts = rng.multinomial(count, weight_matrix[row_index, nonzero_indices] / weight_matrix[row_index].sum())
        samples.append(rng.permutation(np.repeat(nonzero_indices, counts)))
    column_indices = np.empty(len(row_indices), np.int64)
    column_indices[np.argsort(row_indices.astype(np.uint8), kind="stable")] = np.concatenate(samples)
    return column_indices


def _group_levels(weights: np.ndarray) -> np.ndarray:
    """Return the group of each level: consecutive levels of about equal total weight, or single levels if they fit."""
    if len(weights) <= FIRST_ITEM_GROUP_COUNT:
        return np.arange(len(weights))
    preceding_fractions = (np.cumsum(weights) - weights) / weights.sum()
    return np.unique(
        (preceding_fractions * FIRST_ITEM_GROUP_COUNT).astype(int).clip(max=FIRST_ITEM_GROUP_COUNT - 1),
        return_inverse=True,
    )[1]


def _normalize_weights(weights: np.ndarray, marginal_weights: np.ndarray) -> np.ndarray:
    """Smooth `weights` with `marginal_weights` and normalize them. Rounding removes the dependence on row order."""
    weights = weights + 1e-3 * marginal_weights
    return (weights / weights.sum()).round(9)
