"""Replaces each rare category with an infrequent releasable category that occurs in similar rows."""

import numpy as np

from derec_spark.encoding.embeddings import CooccurrenceEmbedding
from derec_spark.encoding.sub_columns import SubColumn, SubColumnValues, factorize_sorted

MAX_CANDIDATES = 2000
BLOCK_SIZE = 4096
"""The number of rare categories per similarity matrix, which bounds memory use."""
REUSE_PENALTY = 0.15
"""The cosine similarity that a candidate loses each time it has replaced an equal share of the rare categories."""


def replace_rare_categories(
    sub_columns: list[SubColumn],
    raw_columns: list[SubColumnValues],
    quantized_values: np.ndarray,
    is_replaced: np.ndarray,
    subject_indices: np.ndarray,
) -> None:
    """Overwrite the categorical cells in `is_replaced` in `quantized_values`, in place.

    All rows with the same rare category get the same replacement, so a subject's rows stay consistent.
    """
    affected_indices = [
        i for i, sub_column in enumerate(sub_columns) if sub_column.categories and is_replaced[:, i].any()
    ]
    if not affected_indices:
        return
    cooccurrence = CooccurrenceEmbedding(sub_columns, quantized_values, subject_indices, is_replaced)
    for i in affected_indices:
        category_count = len(sub_columns[i].categories or ())
        is_rare = is_replaced[:, i]
        rare_categories, rare_codes = factorize_sorted(raw_columns[i].filter(is_rare))  # type: ignore[union-attr]
        codes = np.nan_to_num(quantized_values[:, i], nan=category_count).astype(int)
        codes[is_rare] = category_count + 1 + rare_codes
        embeddings = cooccurrence.embed_codes(i, codes, category_count + 1 + len(rare_categories))
        # Only the least frequent third are candidates, so that frequent categories keep their real frequencies.
        candidate_indices = np.unique(
            np.linspace(category_count * 2 // 3, category_count - 1, MAX_CANDIDATES).astype(int)
        )
        assignments = _assign_replacements(embeddings[category_count + 1 :], embeddings[candidate_indices])
        quantized_values[is_rare, i] = candidate_indices[assignments][rare_codes]


def _assign_replacements(rare_embeddings: np.ndarray, candidate_embeddings: np.ndarray) -> np.ndarray:
    """Return the index of a similar candidate for each of `rare_embeddings`.

    The assignment is greedy, and penalizes reuse so that no candidate becomes frequent.
    """
    centroid = candidate_embeddings.mean(0)
    directions = _normalize_vectors(candidate_embeddings - centroid)
    chosen_indices, penalties = np.empty(len(rare_embeddings), int), np.zeros(len(candidate_embeddings), np.float32)
    penalty_step = REUSE_PENALTY / max(1, len(rare_embeddings) / len(candidate_embeddings))
    for start in range(0, len(rare_embeddings), BLOCK_SIZE):
        similarity_matrix = _normalize_vectors(rare_embeddings[start : start + BLOCK_SIZE] - centroid) @ directions.T
        for index, similarities in enumerate(similarity_matrix, start):
            chosen_indices[index] = (similarities - penalties).argmax()
            penalties[chosen_indices[index]] += penalty_step
    return chosen_indices


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)
