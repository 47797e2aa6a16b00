"""Splits code columns into numeric and categorical ones, for models whose numeric columns cannot be null."""

from dataclasses import dataclass

import numpy as np

from derec_spark.synthesizers.baselines.vocabulary import MISSING_CODE, LevelVocabulary, impute_hot_deck

MAX_ORDERED_CATEGORIES = 10
"""An ordered column with at most this many non-null codes is modeled as categorical."""


@dataclass(frozen=True)
class ColumnTypeSplit:
    """The indices and sizes of the numeric and the categorical code columns.

    Each nullable numeric column adds a binary null indicator after the categorical columns.
    """

    numeric_indices: list[int]
    bin_counts: list[int]
    nullable_indices: list[int]
    categorical_indices: list[int]
    category_counts: list[int]

    @staticmethod
    def from_vocabulary(vocabulary: LevelVocabulary) -> "ColumnTypeSplit":
        code_counts, ordered_counts = vocabulary.code_counts, vocabulary.ordered_counts
        numeric_indices = [
            i for i, ordered_count in enumerate(ordered_counts) if ordered_count > MAX_ORDERED_CATEGORIES
        ]
        nullable_indices = [i for i in numeric_indices if code_counts[i] > ordered_counts[i]]
        categorical_indices = [i for i in range(len(code_counts)) if i not in numeric_indices]
        category_counts = [code_counts[i] for i in categorical_indices] + [2] * len(nullable_indices)
        return ColumnTypeSplit(
            numeric_indices,
            [ordered_counts[i] for i in numeric_indices],
            nullable_indices,
            categorical_indices,
            category_counts,
        )

    def split_codes(self, codes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric and the categorical columns of `codes`, with missing cells and numeric nulls imputed."""
        codes = impute_hot_deck(codes, rng)
        numeric_codes = codes[:, self.numeric_indices]
        numeric_codes = impute_hot_deck(np.where(numeric_codes == self.bin_counts, MISSING_CODE, numeric_codes), rng)
        is_null = codes[:, self.nullable_indices] == self._null_codes
        return numeric_codes, np.hstack([codes[:, self.categorical_indices], is_null])

    def merge_codes(self, numeric_codes: np.ndarray, categorical_codes: np.ndarray) -> np.ndarray:
        """Invert `split_codes`: return one code matrix, with the null code wherever a null indicator is set."""
        codes = np.empty((len(numeric_codes), len(self.numeric_indices) + len(self.categorical_indices)), np.int64)
        codes[:, self.numeric_indices] = numeric_codes
        codes[:, self.categorical_indices], is_null = np.split(
            categorical_codes, [len(self.categorical_indices)], axis=1
        )
        codes[:, self.nullable_indices] = np.where(is_null, self._null_codes, codes[:, self.nullable_indices])
        return codes

    @property
    def _null_codes(self) -> list[int]:
        return [self.bin_counts[self.numeric_indices.index(i)] for i in self.nullable_indices]
