"""Maps quantized values to consecutive integer codes, the only representation of a table that the baselines use."""

from dataclasses import dataclass

import numpy as np

from derec_spark.encoding.sub_columns import SubColumn

MISSING_CODE = -1


@dataclass(frozen=True)
class LevelVocabulary:
    """Assigns a code to each level that occurs in training, so that a model cannot sample any other level.

    A code matrix has one column for each sub-column with more than one such level.
    """

    levels: list[list[int]]
    """The levels that occur in each sub-column, in ascending order. A code is an index into this list."""
    ordered_counts: list[int]
    """The number of ordered codes in each code column, or 0 if it is nominal. Only the null code can follow them."""

    @staticmethod
    def fit(sub_columns: list[SubColumn], quantized_values: np.ndarray, is_missing: np.ndarray) -> "LevelVocabulary":
        levels, ordered_counts = [], []
        for i, sub_column in enumerate(sub_columns):
            null_level = sub_column.level_count - 1
            observed_levels = sub_column.get_levels(quantized_values[~is_missing[:, i], i])
            levels.append(np.unique(observed_levels).tolist() or [null_level])
            if len(levels[i]) > 1:
                ordered_counts.append(len(levels[i]) - (null_level in levels[i]) if sub_column.is_ordered else 0)
        return LevelVocabulary(levels, ordered_counts)

    @property
    def nonconstant_indices(self) -> list[int]:
        """The sub-column index of each code column."""
        return [i for i, levels in enumerate(self.levels) if len(levels) > 1]

    @property
    def code_counts(self) -> list[int]:
        return [len(self.levels[i]) for i in self.nonconstant_indices]

    def encode(self, sub_columns: list[SubColumn], quantized_values: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """Return the code matrix of `quantized_values`, with MISSING_CODE where `is_missing` or a level is unseen."""
        codes = np.empty((len(quantized_values), len(self.ordered_counts)), np.int64)
        for column_index, i in enumerate(self.nonconstant_indices):
            code_by_level = np.full(sub_columns[i].level_count, MISSING_CODE)
            code_by_level[self.levels[i]] = np.arange(len(self.levels[i]))
            levels = sub_columns[i].get_levels(quantized_values[:, i])
            codes[:, column_index] = np.where(is_missing[:, i], MISSING_CODE, code_by_level[levels])
        return codes

    def decode(self, sub_columns: list[SubColumn], codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a quantized value sampled within the level of each of `codes`, or NaN for the null level."""
        all_codes = np.zeros((len(codes), len(sub_columns)), np.int64)
        all_codes[:, self.nonconstant_indices] = codes
        quantized_values = np.full(all_codes.shape, np.nan)
        for i, sub_column in enumerate(sub_columns):
            levels = np.array(self.levels[i])[all_codes[:, i]]
            non_null_indices = np.flatnonzero(levels < sub_column.level_count - 1)
            non_null_levels = levels[non_null_indices]
            low, high = sub_column.lower_bounds[non_null_levels], sub_column.upper_bounds[non_null_levels]
            quantized_values[non_null_indices, i] = sub_column.sample_in_range(low, high, rng.random(len(low)))
        return quantized_values


def impute_hot_deck(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `codes` with each MISSING_CODE replaced by a random observed code of the same column.

    This is for models that cannot skip missing cells. The synthetic output must not depend on the imputed codes.
    """
    imputed_codes = codes.copy()
    for column in imputed_codes.T:
        is_missing = column == MISSING_CODE
        column[is_missing] = rng.choice(column[~is_missing], is_missing.sum())
    return imputed_codes


def compute_cdf(codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the `code_count` + 1 cumulative fractions, from 0 to 1, of one column's `codes`.

    MISSING_CODE and codes of `code_count` or more are ignored.
    """
    counts = np.bincount(codes[(codes != MISSING_CODE) & (codes < code_count)], minlength=code_count)
    return np.append(0, np.cumsum(counts)) / counts.sum()
