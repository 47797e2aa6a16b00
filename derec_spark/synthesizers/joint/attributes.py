"""Derives subject attributes: summaries of a subject's child rows that are sampled with its parent row.

The child network is conditioned on them. Conditioned only on the preceding rows, it would drift, because each atypical
row makes the next one more probable.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from derec_spark.constraints.entity_plan import find_constant_indices
from derec_spark.constraints.references import CLUSTER_UNIT
from derec_spark.constraints.table_sequence import TableSequence, get_child_name, get_parent_name
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.joint.clusters import cluster_subjects
from derec_spark.synthesizers.joint.features import LEVEL_EMBEDDING_SIZE

MIN_MEDIAN_ROWS = 3
"""A log with a lower median row count per subject gets no attributes, because its sequences are too short to drift."""
MIN_MAXIMUM_REPEAT_RATE = 0.1


@dataclass(frozen=True)
class SubjectAttribute:
    sub_column: SubColumn
    quantized_values: np.ndarray
    """One value for each subject that has child rows."""
    level_embeddings: np.ndarray


def find_subject_attributes(
    sequence: TableSequence,
    log_name: str,
    condition_names: list[str],
    level_embeddings: list[np.ndarray],
    rng: np.random.Generator,
) -> list[SubjectAttribute]:
    """Return the cluster and maximum attributes of log `log_name`.

    `condition_names` and `level_embeddings` are those of the log's child table.
    """
    child_name = get_child_name(log_name)
    table = sequence.tables[child_name]
    if not table.sub_columns or np.median(table.row_counts[table.row_counts > 0]) < MIN_MEDIAN_ROWS:
        return []
    if child_name in sequence.referenced_names or sequence.resolve_alignments(child_name, condition_names):
        # The aligned rows of the other log already prevent drift, and more precisely than attributes would.
        return []
    return [
        *_iter_cluster_attributes(table, level_embeddings, rng),
        *_iter_maximum_attributes(table, sequence.time_indices[child_name], level_embeddings),
    ]


def append_attributes(sequence: TableSequence, log_name: str, attributes: list[SubjectAttribute]) -> TableSequence:
    """Return `sequence` with `attributes` appended to the parent of `log_name`, null for subjects without rows."""
    parent = sequence.tables[get_parent_name(log_name)]
    has_rows = sequence.tables[get_child_name(log_name)].row_counts > 0
    quantized_values = np.full((len(has_rows), len(attributes)), np.nan)
    for column, attribute in zip(quantized_values.T, attributes, strict=True):
        column[has_rows] = attribute.quantized_values
    sub_columns = [*parent.sub_columns, *(attribute.sub_column for attribute in attributes)]
    is_replaced = np.hstack([parent.is_replaced, np.broadcast_to(~has_rows[:, None], quantized_values.shape)])
    quantized_values = np.hstack([parent.quantized_values, quantized_values])
    extended_parent = EncodedTable(sub_columns, quantized_values, is_replaced, parent.row_counts)
    return replace(sequence, tables=sequence.tables | {get_parent_name(log_name): extended_parent})


def drop_attributes(parent: EncodedTable, sub_column_count: int) -> EncodedTable:
    """Return the first `sub_column_count` sub-columns of `parent`."""
    return EncodedTable(
        parent.sub_columns[:sub_column_count],
        parent.quantized_values[:, :sub_column_count],
        parent.is_replaced[:, :sub_column_count],
        parent.row_counts,
    )


def _iter_cluster_attributes(
    table: EncodedTable, level_embeddings: list[np.ndarray], rng: np.random.Generator
) -> Iterator[SubjectAttribute]:
    """Yield the subject's cluster if there are several, embedded by the principal components of the centroids."""
    cluster_indices, centroids = cluster_subjects(table, level_embeddings, rng)
    if len(centroids) > 1:
        singular_vectors, singular_values, _ = np.linalg.svd(
            centroids - centroids[cluster_indices].mean(0), full_matrices=False
        )
        components = singular_vectors * np.sqrt(len(centroids) * singular_values / singular_values[0])
        embeddings = components[:, :LEVEL_EMBEDDING_SIZE]
        levels = np.arange(len(centroids), dtype=float)
        sub_column = SubColumn(
            column_name="",
            lower_bounds=levels,
            upper_bounds=levels,
            nullable=False,
            categories=[*map(str, levels)],
            unit=CLUSTER_UNIT,
        )
        yield SubjectAttribute(sub_column, cluster_indices, np.pad(embeddings, [(0, 1), (0, 0)]).astype(np.float32))


def _iter_maximum_attributes(
    table: EncodedTable, time_index: int | None, level_embeddings: list[np.ndarray]
) -> Iterator[SubjectAttribute]:
    """Yield the subject's maximum of each binned sub-column in which that maximum repeats more often than expected.

    Examples are a per-subject limit, and a discharge time that ends all of a patient's open orders.
    """
    row_counts = table.row_counts[table.row_counts > 0]
    excluded_indices = {time_index, *find_constant_indices(table)}
    for i, (sub_column, quantized_values) in enumerate(zip(table.sub_columns, table.quantized_values.T, strict=True)):
        if i not in excluded_indices and sub_column.is_ordered and sub_column.is_binned:
            subject_maxima = np.fmax.reduceat(quantized_values, np.cumsum(row_counts) - row_counts)
            repeat_count = (quantized_values == subject_maxima.repeat(row_counts)).sum() - len(row_counts)
            repeat_rate = repeat_count / len(quantized_values)
            expected_rate = np.square(np.unique(quantized_values, return_counts=True)[1] / len(quantized_values)).sum()
            if repeat_rate - expected_rate > MIN_MAXIMUM_REPEAT_RATE:
                yield SubjectAttribute(sub_column, subject_maxima, level_embeddings[i])
