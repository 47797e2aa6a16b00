"""Computes level embeddings: short vectors that are close for similar levels, so that the network generalizes."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from derec_spark.encoding.embeddings import CooccurrenceEmbedding
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn

LEVEL_EMBEDDING_SIZE = 16
KNOT_COUNT = 10
ONE_HOT_CATEGORY_COUNT = 6
"""In a high-cardinality sub-column, this many of the most frequent categories get a one-hot dimension each.

The other dimensions embed all categories by co-occurrence.
"""


def compute_level_embeddings(table: EncodedTable) -> list[np.ndarray]:
    """Return a centered array of shape (level count, at most LEVEL_EMBEDDING_SIZE) for each sub-column of `table`."""
    is_high_cardinality = [
        not sub_column.is_ordered and sub_column.level_count > LEVEL_EMBEDDING_SIZE for sub_column in table.sub_columns
    ]
    ignore_mask = np.zeros_like(table.is_replaced)
    cooccurrence = (
        CooccurrenceEmbedding(table.sub_columns, table.quantized_values, table.subject_indices, ignore_mask)
        if any(is_high_cardinality)
        else None
    )
    level_embeddings = []
    for i, sub_column in enumerate(table.sub_columns):
        levels = sub_column.get_levels(table.quantized_values[:, i])
        fractions = (
            np.bincount(levels, table.row_counts[table.subject_indices] ** -0.5, sub_column.level_count) + 1e-3
        ).astype(np.float32)
        fractions /= fractions.sum()
        if cooccurrence and is_high_cardinality[i]:
            cooccurrence_vectors = cooccurrence.embed_codes(i, levels, sub_column.level_count)
            components = _project_principal_components(cooccurrence_vectors, fractions)
            vectors = np.hstack([np.eye(sub_column.level_count, ONE_HOT_CATEGORY_COUNT), components])
        elif sub_column.is_ordered:
            vectors = _embed_ordered_levels(sub_column, fractions)
        else:
            vectors = np.eye(sub_column.level_count)
        level_embeddings.append((vectors - fractions @ vectors).astype(np.float32))
    return level_embeddings


def iter_subject_histograms(table: EncodedTable) -> Iterator[sparse.csr_array]:
    """Yield the row counts by subject and level for each sub-column of `table`."""
    row_offsets = np.append(table.start_indices, len(table.quantized_values))
    for sub_column, quantized_values in zip(table.sub_columns, table.quantized_values.T, strict=True):
        shape = len(table.row_counts), sub_column.level_count
        counts = sparse.csr_array(
            (np.ones(len(quantized_values), np.float32), sub_column.get_levels(quantized_values), row_offsets.copy()),
            shape,
        )
        counts.sum_duplicates()
        yield counts


def _embed_ordered_levels(sub_column: SubColumn, fractions: np.ndarray) -> np.ndarray:
    """Return each level's quantile under `fractions`, a piecewise linear basis over its rank, and a null indicator."""
    level_count = sub_column.level_count - 1
    quantiles = (np.cumsum(fractions[:-1]) - fractions[:-1] / 2) / fractions[:-1].sum()
    rank = (quantiles + np.linspace(0, 1, level_count)) / 2
    basis = (
        np.eye(level_count)
        if level_count <= KNOT_COUNT
        else (1 - np.abs(rank[:, None] * (KNOT_COUNT - 1) - np.arange(KNOT_COUNT))).clip(min=0)
    )
    vectors = np.zeros((sub_column.level_count, basis.shape[1] + 2))
    vectors[:-1, 0], vectors[:-1, 1:-1], vectors[-1, -1] = 3 * (quantiles - 0.5), basis, 1
    return vectors


def _project_principal_components(vectors: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the leading principal components of `vectors`, weighted by `fractions`, partly whitened and clipped."""
    vectors = vectors - fractions @ vectors
    component_count = LEVEL_EMBEDDING_SIZE - ONE_HOT_CATEGORY_COUNT
    components = np.linalg.svd(vectors * fractions[:, None] ** 0.5, full_matrices=False)[2][:component_count]
    scores = vectors @ components.T
    std = np.sqrt(fractions @ scores**2)
    return (0.6 * scores / (np.sqrt(std * std[0]) + 1e-6)).clip(-2, 2)
