"""The Recreate step: builds a log's parent table, with one row per subject, from the rows of one task."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.derec.rule import ContextualRule, VariationCounts
from simpro_spark.data.schema import Method


def recreate_parent(table: pa.Table, subject_indices: np.ndarray, subject_count: int, method: Method) -> pa.Table:
    """Return one row per subject, with its most frequent value in each column of `table`.

    Ties go to the value that occurs first. If `method` is "paper", the subject's first row is used instead.
    `subject_indices` is the subject of each row, in ascending order. A subject without rows gets nulls.
    """
    parent = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        value_subjects, first_rows, counts = _count_subject_values(_factorize_column(column), subject_indices)
        order = np.lexsort((first_rows, value_subjects) if method == "paper" else (first_rows, -counts, value_subjects))
        selected = order[np.unique(value_subjects[order], return_index=True)[1]]
        row_indices = np.full(subject_count, -1)
        row_indices[value_subjects[selected]] = first_rows[selected]
        parent[name] = column.take(pa.array(row_indices, mask=row_indices < 0))
    return pa.table(parent)


def find_contextual_columns(rows: pa.Table, subject_indices: np.ndarray, rule: ContextualRule) -> list[str]:
    """Apply `rule` to `rows` alone, so that subjects outside a model's training set cannot influence it."""
    row_count_histogram, contextual_columns = Counter(np.unique(subject_indices, return_counts=True)[1].tolist()), []
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        codes = _factorize_column(column)
        varying_count = int((np.bincount(_count_subject_values(codes, subject_indices)[0]) > 1).sum())
        counts = VariationCounts(row_count_histogram, varying_count, Counter(np.bincount(codes).tolist()))
        if rule.classify_column(name, counts)[0]:
            contextual_columns.append(name)
    return contextual_columns


def _count_subject_values(codes: np.ndarray, subject_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the subject index, first row index and row count of each distinct (subject, code) pair."""
    _, first_rows, counts = np.unique(subject_indices * len(codes) + codes, return_index=True, return_counts=True)
    return subject_indices[first_rows], first_rows, counts


def _factorize_column(column: pa.ChunkedArray) -> np.ndarray:
    """Return an integer code for each value of `column`. Equal values, including nulls, get equal codes."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = pa.chunked_array([[repr(value) for value in column.to_pylist()]], pa.string())
    return pc.index_in(column, pc.unique(column)).to_numpy().astype(np.int64)
