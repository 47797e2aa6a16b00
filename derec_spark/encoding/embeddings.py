"""Embeds values so that those that occur in similar rows, and with similar subjects, have similar vectors."""

import numpy as np
from scipy import sparse

from derec_spark.encoding.sub_columns import SubColumn

EMBEDDING_DIMENSION = 64
ORDERED_KNOT_COUNT = 8
"""The number of random vectors between which the vectors of ordered levels are interpolated."""


class CooccurrenceEmbedding:
    """Represents each row as the sum of one random vector per cell, and each subject as the mean of its rows.

    This random projection approximately preserves the distances between one-hot rows, at a fixed dimension. Cells in
    `is_unknown` contribute nothing.
    """

    def __init__(
        self,
        sub_columns: list[SubColumn],
        quantized_values: np.ndarray,
        subject_indices: np.ndarray,
        is_unknown: np.ndarray,
    ) -> None:
        rng = np.random.default_rng(0)
        self._level_vectors = [_generate_level_vectors(sub_column, rng) for sub_column in sub_columns]
        self._levels = [
            np.where(is_unknown[:, i], -1, sub_column.get_levels(quantized_values[:, i]))
            for i, sub_column in enumerate(sub_columns)
        ]
        self._row_vectors = np.zeros((len(quantized_values), EMBEDDING_DIMENSION), np.float32)
        for vectors, levels in zip(self._level_vectors, self._levels, strict=True):
            self._row_vectors += vectors[levels]
        subject_count = subject_indices.max(initial=-1) + 1
        self._subject_vectors = compute_group_means(self._row_vectors, subject_indices, subject_count)[subject_indices]

    def embed_codes(self, sub_column_index: int, codes: np.ndarray, code_count: int) -> np.ndarray:
        """Return a vector for each of `code_count` codes of the sub-column at `sub_column_index`.

        `codes` has one entry per row. A code's vector concatenates two means over its rows: that of the other cells in
        the row, and that of the row's subject, which has twice the weight.
        """
        context_vectors = self._row_vectors - self._level_vectors[sub_column_index][self._levels[sub_column_index]]
        return np.hstack(
            [
                compute_group_means(context_vectors, codes, code_count),
                2 * compute_group_means(self._subject_vectors, codes, code_count),
            ]
        )


def compute_group_means(rows: np.ndarray, group_indices: np.ndarray, group_count: int) -> np.ndarray:
    """Return the mean of `rows` for each of `group_count` groups, and zeros for an empty group."""
    weights = 1 / np.bincount(group_indices, minlength=group_count)[group_indices].astype(rows.dtype)
    row_count = len(group_indices)
    averaging_matrix = sparse.csr_array(
        (weights, (group_indices, np.arange(row_count))), shape=(group_count, row_count)
    )
    return averaging_matrix @ rows


def _generate_level_vectors(sub_column: SubColumn, rng: np.random.Generator) -> np.ndarray:
    """Return a random vector per level of `sub_column`, followed by a zero vector for unknown cells.

    The vectors of adjacent ordered levels are similar.
    """
    vectors = rng.standard_normal((sub_column.level_count + 1, EMBEDDING_DIMENSION), np.float32)
    if sub_column.is_ordered and sub_column.level_count > ORDERED_KNOT_COUNT + 1:
        knot_positions = np.linspace(0, ORDERED_KNOT_COUNT - 1, sub_column.level_count - 1)
        knot_weights = (1 - np.abs(knot_positions[:, None] - np.arange(ORDERED_KNOT_COUNT))).clip(min=0)
        vectors[:-2] = knot_weights @ vectors[:ORDERED_KNOT_COUNT]
    vectors[-1] = 0
    return vectors
