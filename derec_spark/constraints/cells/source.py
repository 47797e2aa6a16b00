"""The real rows in which rules are discovered, as columns and as ordered sequences."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from derec_spark.constraints.cells.evidence import build_hint_error
from derec_spark.constraints.entity_plan import EntityPlan
from derec_spark.constraints.references import ColumnReference
from derec_spark.derec.batch import ENTITY_SIZE_COLUMN
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn

Scope = Literal["subject", "entity"]
"""Whose rows form a sequence. Model files store these strings."""
MAX_COLUMN_DISTANCE = 64
"""A rule over several columns is searched for only among this many neighbors on each side, to bound the cost."""


@dataclass(frozen=True)
class SourceColumn:
    """A sub-column of the table or of its parent, with one value for each row of the table."""

    reference: ColumnReference
    sub_column: SubColumn
    quantized_values: np.ndarray
    is_replaced: np.ndarray

    @property
    def name(self) -> str:
        return self.sub_column.column_name

    @property
    def index(self) -> int:
        return self.reference.sub_column_index

    @property
    def is_in_parent(self) -> bool:
        return bool(self.reference.table_name)

    @cached_property
    def is_null_known(self) -> np.ndarray:
        """Marks the rows that are null exactly if the real value is. Replacing a number or a category keeps that."""
        return ~self.is_replaced | (self.sub_column.nullable & ~np.isnan(self.quantized_values))

    @cached_property
    def values(self) -> np.ndarray:
        """The numbers of an ordered sub-column in its unit, with NaN for null and for replaced values."""
        return np.where(self.is_replaced, np.nan, self.sub_column.dequantize_values(self.quantized_values))


@dataclass(frozen=True)
class Sequences:
    """A partition of a table's rows into contiguous sequences, each in time order."""

    scope: Scope
    subject_indices: np.ndarray
    is_first: np.ndarray
    is_tied: np.ndarray
    """Marks the rows whose time is null or equals a neighbor's. Their order is arbitrary."""
    is_displaced: np.ndarray
    """Marks the tied rows whose tie may come from a replaced time."""

    @staticmethod
    def from_times(scope: Scope, subject_indices: np.ndarray, is_first: np.ndarray, times: SourceColumn) -> "Sequences":
        time_steps = np.cumsum(is_first | (np.diff(times.quantized_values, prepend=np.nan) != 0))
        is_tied = (np.bincount(time_steps)[time_steps] > 1) | np.isnan(times.quantized_values)
        is_displaced = is_tied & (np.bincount(time_steps, times.is_replaced)[time_steps] > 0)
        return Sequences(scope, subject_indices, is_first, is_tied, is_displaced)

    @property
    def is_last(self) -> np.ndarray:
        return np.roll(self.is_first, -1)

    def shift_values(self, values: np.ndarray) -> np.ndarray:
        """Return the preceding element of `values`, or NaN if there is none or value protection displaced it."""
        is_unknown = self.is_first | self.is_displaced | np.roll(self.is_displaced, 1)
        return np.where(is_unknown, np.nan, np.roll(values, 1))


@dataclass(frozen=True, kw_only=True)
class RuleSource:
    table: EncodedTable
    time_index: int | None
    is_time_in_entity: bool
    """Whether the time is constant within entities. The entity table then has it, and `time_index` is None."""
    entity: EntityPlan | None
    is_parent: bool
    parent_tables: dict[str, EncodedTable]
    """The parent tables on which `table` is conditioned. Unless logs are independent, a child's own is last."""
    unsampled_indices: set[int]
    """The sub-columns that are constant, looked up or sampled with the entity. A mask cannot restrict them."""

    @cached_property
    def subject_indices(self) -> np.ndarray:
        return self.table.subject_indices

    @cached_property
    def columns(self) -> list[SourceColumn]:
        """All sub-columns of the table, by index."""
        table = self.table
        return [
            SourceColumn(ColumnReference("row", i), sub_column, table.quantized_values[:, i], table.is_replaced[:, i])
            for i, sub_column in enumerate(table.sub_columns)
        ]

    @cached_property
    def named_columns(self) -> list[SourceColumn]:
        """The first sub-column of each of the user's columns."""
        return _select_named_columns(self.columns)

    @cached_property
    def sampled_columns(self) -> list[SourceColumn]:
        return [column for column in self.named_columns if column.index not in self.unsampled_indices]

    @cached_property
    def parent_columns(self) -> list[SourceColumn]:
        """For a child, the named columns of its own parent."""
        return (
            [] if self.is_parent or not self.parent_tables else self._list_parent_columns(list(self.parent_tables)[-1])
        )

    def _list_parent_columns(self, name: str) -> list[SourceColumn]:
        parent = self.parent_tables[name]
        values, is_replaced = parent.quantized_values[self.subject_indices], parent.is_replaced[self.subject_indices]
        return _select_named_columns(
            [
                SourceColumn(ColumnReference("least", i, name), sub_column, values[:, i], is_replaced[:, i])
                for i, sub_column in enumerate(parent.sub_columns)
            ]
        )

    @property
    def is_entity_table(self) -> bool:
        return self.entity is None and any(column.name == ENTITY_SIZE_COLUMN for column in self.columns)

    def is_inherited(self, column: SourceColumn) -> bool:
        """Return whether `column` is sampled with the row's parent or entity."""
        return column.is_in_parent or (self.entity is not None and column.index in self.entity.constant_indices)

    def resolve_hint(self, hint: str, names: list[str]) -> list[SourceColumn] | None:
        """Return the columns `names` of a declared rule, or None if another table of the log enforces it.

        That is the first of the log's parent, entity and child tables in which all of the columns are known.
        """
        parent_names = [] if self.is_parent else self.parent_tables
        columns = {column.name: column for name in parent_names for column in self._list_parent_columns(name)}
        columns |= {column.name: column for column in self.named_columns}
        if missing_names := [name for name in names if name not in columns]:
            if self.is_parent or self.is_entity_table:
                return None
            raise build_hint_error(hint, names, f"{missing_names[0]} is not a sampled column of the log")
        return None if all(self.is_inherited(columns[name]) for name in names) else [columns[name] for name in names]

    def resolve_sequence_hint(self, hint: str, names: list[str]) -> list[SourceColumn] | None:
        """Like `resolve_hint`, for a rule between rows. Its columns must vary within a subject."""
        if self.is_parent:
            return None
        parent_names = {column.name for name in self.parent_tables for column in self._list_parent_columns(name)}
        parent_names -= {column.name for column in self.named_columns}
        if not self.is_entity_table and (constant_names := [name for name in names if name in parent_names]):
            raise build_hint_error(hint, names, f"{constant_names[0]} is constant within a subject")
        columns = self.resolve_hint(hint, names)
        for column in columns or []:
            if column.index in self.unsampled_indices and not self.is_inherited(column):
                raise build_hint_error(hint, names, f"{column.name} is constant or looked up")
        return columns

    @cached_property
    def sequences(self) -> list[Sequences]:
        """The partitions of the rows into sequences that are in time order, with the subjects' first."""
        if self.time_index is None:
            return []
        start_masks: dict[Scope, np.ndarray] = {}
        if not (self.entity and self.entity.restarts_time):
            start_masks["subject"] = np.diff(self.subject_indices, prepend=-1) > 0
        if self.entity:
            start_masks["entity"] = self.table.entity_start_mask
        times = self.columns[self.time_index]
        return [Sequences.from_times(scope, self.subject_indices, mask, times) for scope, mask in start_masks.items()]


def get_neighbor_slice(position: int) -> slice:
    return slice(max(position - MAX_COLUMN_DISTANCE, 0), position + MAX_COLUMN_DISTANCE + 1)


def _select_named_columns(columns: list[SourceColumn]) -> list[SourceColumn]:
    first_columns = {column.name: column for column in reversed(columns) if column.name not in ("", ENTITY_SIZE_COLUMN)}
    return sorted(first_columns.values(), key=lambda column: column.index)
