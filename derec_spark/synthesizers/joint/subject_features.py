"""Summarizes each subject's rows as one sparse feature vector, which is close for similar subjects."""

import numpy as np
from scipy import sparse

from derec_spark.encoding.log import EncodedTable
from derec_spark.synthesizers.joint.features import iter_subject_histograms

EMBEDDING_WEIGHT = 0.5


def compute_subject_features(
    table: EncodedTable, level_embeddings: list[np.ndarray], *, embed_all_ordered: bool = False
) -> list[sparse.csr_array]:
    """Return blocks of feature columns for the sub-columns of `table`, with one row per subject.

    A block holds the square roots of the subject's level fractions, which give rare levels more weight. A binned
    ordered sub-column has its mean level embedding instead. With `embed_all_ordered`, the other ordered sub-columns
    have both blocks.
    """
    row_normalizer, blocks = sparse.diags_array(1 / table.row_counts.clip(min=1)), []
    for sub_column, embeddings, counts in zip(
        table.sub_columns, level_embeddings, iter_subject_histograms(table), strict=True
    ):
        fractions = row_normalizer @ counts
        if sub_column.is_ordered and (sub_column.is_binned or embed_all_ordered):
            blocks.append(sparse.csr_array(EMBEDDING_WEIGHT * fractions @ embeddings))
        if not (sub_column.is_ordered and sub_column.is_binned):
            blocks.append(fractions.sqrt())
    return blocks


def compute_principal_axes(
    matrix: sparse.csr_array, axis_count: int, iteration_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Approximate the top `axis_count` right singular vectors of `matrix` by subspace iteration, keeping it sparse."""
    axes = rng.standard_normal((matrix.shape[1], axis_count)).astype(matrix.dtype)
    for _ in range(iteration_count):
        axes = np.linalg.qr(matrix.T @ (matrix @ axes))[0]
    return axes
