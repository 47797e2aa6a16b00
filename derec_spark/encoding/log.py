"""Encodes one party's log in a subject batch: its row counts, its parent table and its child table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from derec_spark.config.hints import Kind
from derec_spark.derec.batch import ForeignKey, NormalizedLog
from derec_spark.encoding.sub_columns import QuantizedColumn, SubColumn, fit_sub_column
from derec_spark.encoding.table import EncodedRows, TableEncoder


@dataclass(frozen=True)
class EncodedTable:
    """A matrix of quantized values, rows by sub-columns, in which each subject's rows are contiguous."""

    sub_columns: list[SubColumn]
    quantized_values: np.ndarray
    is_replaced: np.ndarray
    """Marks the cells that value protection replaced, and the contextual cells of subjects absent from the log."""
    row_counts: np.ndarray
    source_rows: np.ndarray | None = None
    """For a real child, the index of each row in its `NormalizedLog`."""
    entity_indices: np.ndarray | None = None
    referenced_entities: np.ndarray | None = None
    """These two are as in `NormalizedLog`."""

    @property
    def entity_start_mask(self) -> np.ndarray:
        """Marks the first row of each entity, which must be contiguous. Without entities, it marks every row."""
        if self.entity_indices is None:
            return np.ones(len(self.quantized_values), bool)
        return np.diff(self.entity_indices, prepend=-1) != 0

    @property
    def subject_indices(self) -> np.ndarray:
        return get_subject_indices(self.row_counts)

    @property
    def start_indices(self) -> np.ndarray:
        """The index of each subject's first row."""
        return np.cumsum(self.row_counts) - self.row_counts

    def take_rows(self, row_indices: np.ndarray, row_counts: np.ndarray) -> "EncodedTable":
        """Return the rows at `row_indices`, assigned to consecutive subjects by `row_counts`."""
        index_arrays = self.source_rows, self.entity_indices, self.referenced_entities
        return EncodedTable(
            self.sub_columns,
            self.quantized_values[row_indices],
            self.is_replaced[row_indices],
            row_counts,
            *(_take_optional(indices, row_indices) for indices in index_arrays),
        )

    def select_subjects(self, subject_indices: np.ndarray) -> "EncodedTable":
        """Return all rows of the subjects in `subject_indices`, in that order."""
        row_counts = self.row_counts[subject_indices]
        offsets = self.start_indices[subject_indices] - (np.cumsum(row_counts) - row_counts)
        return self.take_rows(np.arange(row_counts.sum()) + np.repeat(offsets, row_counts), row_counts)


@dataclass(frozen=True)
class EncodedLog:
    parent: EncodedTable
    """One row per subject. The first sub-column is the subject's row count in the log.

    A log with entities counts those instead of its rows. A log with a foreign key counts only the ones without a
    reference, plus 1 if the subject is in the log.
    """
    child: EncodedTable
    foreign_key: ForeignKey | None = None


@dataclass(frozen=True)
class LogEncoder:
    row_count_sub_column: SubColumn
    parent: TableEncoder
    child: TableEncoder

    @staticmethod
    def fit(log: NormalizedLog, kinds: Mapping[str, Kind]) -> tuple["LogEncoder", EncodedLog]:
        """Fit an encoder to `log`, and return it with the encoded log. `kinds` has the kind hints by column name."""
        present_indices = np.flatnonzero(log.row_counts)
        row_count_sub_column = fit_sub_column(
            "", QuantizedColumn(_count_free_rows(log), unit="rows"), np.arange(len(log.row_counts))
        )
        if not len(row_count_sub_column.lower_bounds):
            # No row count is releasable, and a row count cannot be null, so every subject gets one row.
            row_count_sub_column = replace(
                row_count_sub_column, lower_bounds=np.ones(1), upper_bounds=np.ones(1), nullable=False
            )
        parent_encoder, parent_rows = TableEncoder.fit(_filter_present_parents(log), present_indices, kinds)
        child_encoder, child_rows = TableEncoder.fit(log.child, get_subject_indices(log.row_counts), kinds)
        encoder = LogEncoder(row_count_sub_column, parent_encoder, child_encoder)
        return encoder, encoder._build_encoded_log(log, parent_rows, child_rows)

    @property
    def parent_sub_columns(self) -> list[SubColumn]:
        return [self.row_count_sub_column, *self.parent.sub_columns]

    def encode(self, log: NormalizedLog) -> EncodedLog:
        parent = self.parent.encode(_filter_present_parents(log), np.flatnonzero(log.row_counts))
        return self._build_encoded_log(log, parent, self.child.encode(log.child, get_subject_indices(log.row_counts)))

    def decode(
        self, encoded_log: EncodedLog, rng: np.random.Generator, chunk_index: int, chunk_count: int
    ) -> NormalizedLog:
        """Decode `encoded_log`. The parent row of a subject without child rows is null.

        See `DecodeContext` for `chunk_index` and `chunk_count`.
        """
        table = encoded_log.child
        is_present = table.row_counts > 0
        parent = self.parent.decode(encoded_log.parent.quantized_values[is_present, 1:], rng, chunk_index, chunk_count)
        if parent.num_columns:
            parent = parent.take(pa.array(np.cumsum(is_present) - 1, mask=~is_present))
        child = self.child.decode(table.quantized_values, rng, chunk_index, chunk_count, table.subject_indices)
        return NormalizedLog(parent, table.row_counts, child, table.entity_indices, table.referenced_entities)

    def _build_encoded_log(self, log: NormalizedLog, parent: EncodedRows, child: EncodedRows) -> EncodedLog:
        row_counts = log.row_counts
        shape = len(row_counts), len(self.parent_sub_columns)
        quantized_values, is_replaced = np.full(shape, np.nan), np.ones(shape, bool)
        quantized_values[:, 0], is_replaced[:, 0] = self.row_count_sub_column.encode(
            QuantizedColumn(_count_free_rows(log))
        )
        is_present = row_counts > 0
        quantized_values[is_present, 1:] = parent.quantized_values
        is_replaced[is_present, 1:] = parent.is_replaced
        return EncodedLog(
            EncodedTable(self.parent_sub_columns, quantized_values, is_replaced, np.ones(len(row_counts), int)),
            EncodedTable(
                self.child.sub_columns,
                child.quantized_values,
                child.is_replaced,
                row_counts,
                child.source_rows,
                _take_optional(log.entity_indices, child.source_rows),
                _take_optional(log.referenced_entities, child.source_rows),
            ),
            log.foreign_key,
        )


def get_subject_indices(row_counts: np.ndarray) -> np.ndarray:
    """Return the subject index of each row, given the `row_counts` of the subjects."""
    return np.repeat(np.arange(len(row_counts)), row_counts)


def _count_free_rows(log: NormalizedLog) -> np.ndarray:
    """Return the first sub-column of `EncodedLog.parent`."""
    rows = slice(None) if log.entity_indices is None else np.unique(log.entity_indices, return_index=True)[1]
    subject_indices = get_subject_indices(log.row_counts)[rows]
    if log.referenced_entities is None:
        return np.bincount(subject_indices, minlength=len(log.row_counts)).astype(float)
    return np.bincount(subject_indices, log.referenced_entities[rows] < 0, len(log.row_counts)) + (log.row_counts > 0)


def _take_optional(values: np.ndarray | None, row_indices: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[row_indices]


def _filter_present_parents(log: NormalizedLog) -> pa.Table:
    """Return the parent rows of the subjects that have at least one row in `log`."""
    return log.parent.filter(log.row_counts > 0) if log.parent.num_columns else log.parent
