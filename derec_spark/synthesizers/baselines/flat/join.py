"""Samples the logs' full outer join on the subject without materializing it, and splits joined rows back into logs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from derec_spark.encoding.log import EncodedLog, EncodedTable, LogEncoder
from derec_spark.encoding.sub_columns import SubColumn

PRESENCE_FLAG = SubColumn(column_name="", lower_bounds=np.arange(2.0), upper_bounds=np.arange(2.0), nullable=False)
"""Whether the joined row's subject occurs in a log. It replaces the log's row-count sub-column."""


@dataclass(frozen=True)
class JoinedTable:
    """Rows of the join. Each log adds PRESENCE_FLAG, its contextual sub-columns and those of one child row."""

    sub_columns: list[SubColumn]
    quantized_values: np.ndarray
    is_missing: np.ndarray
    """True for the cells of a log in which the subject does not occur."""
    subject_indices: np.ndarray


def get_protected_row_counts(log: EncodedLog) -> np.ndarray:
    """Return each subject's row count after value protection, so that an outlier cannot dominate a sample."""
    return log.parent.sub_columns[0].dequantize_values(log.parent.quantized_values[:, 0]).astype(np.int64)


def sample_join(logs: Mapping[str, EncodedLog], max_rows: int, rng: np.random.Generator) -> JoinedTable:
    """Return a stratified sample of the join of `logs`: one row from each of `max_rows` equal intervals.

    A join of at most `max_rows` rows is returned in full.
    """
    row_counts_by_log = [get_protected_row_counts(log).clip(min=1) for log in logs.values()]
    joined_row_counts = np.prod(row_counts_by_log, axis=0, dtype=float)
    end_offsets = np.cumsum(joined_row_counts)
    sample_size = int(min(end_offsets[-1], max_rows))
    sample_offsets = (np.arange(sample_size) + rng.uniform(0.01, 0.99, sample_size)) * (end_offsets[-1] / sample_size)
    subject_indices = np.searchsorted(end_offsets, sample_offsets)
    relative_offsets = 1 - (end_offsets[subject_indices] - sample_offsets) / joined_row_counts[subject_indices]
    sub_columns, quantized_values, is_missing = [], [], []
    for log in logs.values():
        row_counts = log.child.row_counts[subject_indices]
        # Read the offset in [0, 1) as a mixed-radix fraction: one digit per log, whose row count is the radix.
        relative_offsets, row_offsets = np.modf(relative_offsets * row_counts.clip(min=1))
        child_values = np.full((sample_size, len(log.child.sub_columns)), np.nan)
        row_indices = log.child.start_indices[subject_indices] + row_offsets.astype(int)
        child_values[row_counts > 0] = log.child.quantized_values[row_indices[row_counts > 0]]
        log_values = np.hstack([log.parent.quantized_values[subject_indices, 1:], child_values])
        sub_columns += [PRESENCE_FLAG, *log.parent.sub_columns[1:], *log.child.sub_columns]
        quantized_values += [get_protected_row_counts(log)[subject_indices] > 0, log_values]
        is_missing += [np.zeros(sample_size, bool), np.broadcast_to((row_counts == 0)[:, None], log_values.shape)]
    return JoinedTable(sub_columns, np.column_stack(quantized_values), np.column_stack(is_missing), subject_indices)


def get_joined_sub_columns(encoders: Mapping[str, LogEncoder]) -> list[SubColumn]:
    return [
        sub_column
        for encoder in encoders.values()
        for sub_column in (PRESENCE_FLAG, *encoder.parent.sub_columns, *encoder.child.sub_columns)
    ]


def split_join(encoders: Mapping[str, LogEncoder], quantized_values: np.ndarray) -> dict[str, EncodedLog]:
    """Convert each row of `quantized_values` to a subject with one row in each log whose presence flag is set."""
    column_counts = [
        len(sub_columns)
        for encoder in encoders.values()
        for sub_columns in (encoder.parent_sub_columns, encoder.child.sub_columns)
    ]
    blocks = np.split(quantized_values, np.cumsum(column_counts)[:-1], axis=1)
    parents, children = blocks[::2], blocks[1::2]
    row_counts_by_log = ensure_nonempty_subjects(np.column_stack([parent[:, 0] for parent in parents]).astype(np.int64))
    return {
        name: build_encoded_log(encoder, parent, child[row_counts > 0], row_counts)
        for (name, encoder), parent, child, row_counts in zip(
            encoders.items(), parents, children, row_counts_by_log.T, strict=True
        )
    }


def ensure_nonempty_subjects(row_counts: np.ndarray) -> np.ndarray:
    """Return `row_counts` (subjects by logs), with one row in the log with the most subjects for each empty subject."""
    row_counts = row_counts.copy()
    row_counts[row_counts.sum(1) == 0, (row_counts > 0).sum(0).argmax()] = 1
    return row_counts


def build_encoded_log(
    encoder: LogEncoder, parent_values: np.ndarray, child_values: np.ndarray, row_counts: np.ndarray
) -> EncodedLog:
    """Wrap sampled quantized values in the EncodedLog that `encoder` decodes."""
    parent_row_counts = np.ones(len(row_counts), int)
    return EncodedLog(
        EncodedTable(encoder.parent_sub_columns, parent_values, np.zeros(parent_values.shape, bool), parent_row_counts),
        EncodedTable(encoder.child.sub_columns, child_values, np.zeros(child_values.shape, bool), row_counts),
    )
