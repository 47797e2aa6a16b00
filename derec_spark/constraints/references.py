"""Resolves references to the values that are available when a cell is sampled."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from derec_spark.constraints.alignments import AlignmentIndex, ColumnAlignment
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn

CLUSTER_UNIT = "group"
"""The unit of a parent sub-column that holds the subject's cluster. Model files store this string."""


@dataclass(frozen=True)
class ColumnReference:
    """Identifies a value of sub-column `sub_column_index` relative to the row being sampled.

    `scope` selects the current row, the subject's previous row, the aligned row of `table_name`, or the subject's
    minimum ("least") or maximum ("greatest") in `table_name`. Model files store these strings. An empty `table_name`
    means the table being sampled.
    """

    scope: Literal["row", "previous", "aligned", "least", "greatest"]
    sub_column_index: int
    table_name: str = ""


@dataclass
class RowBuffer:
    """The current row of each subject in `subject_indices`, filled in as its cells are sampled."""

    subject_indices: np.ndarray
    quantized_values: np.ndarray
    previous_values: np.ndarray
    aligned_row_indices: np.ndarray
    """The index of each row's aligned row in the other log, or -1."""


class ConditioningTables:
    """The `tables` on which a table with `sub_columns` is conditioned, with a search index for each alignment."""

    def __init__(
        self, sub_columns: list[SubColumn], tables: dict[str, EncodedTable], alignments: list[ColumnAlignment]
    ) -> None:
        self.sub_columns, self.tables = sub_columns, tables
        self.alignment_indexes = {
            alignment.sub_column_index: AlignmentIndex(
                tables[alignment.other_table_name], alignment.other_index, sub_columns[alignment.sub_column_index]
            )
            for alignment in alignments
        }
        self._extrema_cache: dict[ColumnReference, np.ndarray] = {}

    def get_sub_column(self, reference: ColumnReference) -> SubColumn:
        sub_columns = self.tables[reference.table_name].sub_columns if reference.table_name else self.sub_columns
        return sub_columns[reference.sub_column_index]

    def get_quantized_values(self, reference: ColumnReference, rows: RowBuffer) -> np.ndarray:
        if not reference.table_name:
            row_values = rows.quantized_values if reference.scope == "row" else rows.previous_values
            return row_values[:, reference.sub_column_index]
        if reference.scope == "aligned":
            aligned_values = np.full(len(rows.aligned_row_indices), np.nan)
            is_aligned = rows.aligned_row_indices >= 0
            other_values = self.tables[reference.table_name].quantized_values
            aligned_values[is_aligned] = other_values[rows.aligned_row_indices[is_aligned], reference.sub_column_index]
            return aligned_values
        return self.get_subject_extrema(reference)[rows.subject_indices]

    def get_values(self, reference: ColumnReference, rows: RowBuffer) -> np.ndarray:
        return self.get_sub_column(reference).dequantize_values(self.get_quantized_values(reference, rows))

    def get_subject_extrema(self, reference: ColumnReference) -> np.ndarray:
        """Return each subject's minimum or maximum quantized value of `reference`, or NaN if it has none."""
        if reference not in self._extrema_cache:
            table, reducer = self.tables[reference.table_name], np.fmin if reference.scope == "least" else np.fmax
            extrema, has_rows = np.full(len(table.row_counts), np.nan), table.row_counts > 0
            extrema[has_rows] = reducer.reduceat(
                table.quantized_values[:, reference.sub_column_index], table.start_indices[has_rows]
            )
            self._extrema_cache[reference] = extrema
        return self._extrema_cache[reference]

    def find_aligned_rows(self, key_index: int, rows: RowBuffer) -> np.ndarray:
        """Return the index of the other log's row that matches each of `rows` on sub-column `key_index`, or -1.

        A nominal key must be equal. An ordered key matches the last row whose value is not greater (an as-of join).
        """
        alignment_index, key_values = self.alignment_indexes[key_index], rows.quantized_values[:, key_index]
        positions = alignment_index.find_last_at_or_before(rows.subject_indices, key_values)
        return np.where(
            self.sub_columns[key_index].is_ordered | (alignment_index.quantized_values[positions] == key_values),
            alignment_index.row_indices[positions],
            -1,
        )
