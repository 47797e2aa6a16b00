"""A row-level view of a normalized log and of the log that it references, in which formulas are evaluated."""

from collections.abc import Collection
from copy import copy
from functools import cached_property

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.values import FormulaError, Values, take_values
from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices


class Frame:
    """Every column has one value per child row. A contextual column is repeated in each row of its subject."""

    def __init__(self, log: NormalizedLog, referenced_log: NormalizedLog | None = None, referenced_name: str = ""):
        self.log, self.referenced_log, self.referenced_name = log, referenced_log, referenced_name
        self.subject_indices = get_subject_indices(log.row_counts)
        self.contextual_names = set(log.parent.column_names)
        self.column_names = [*log.parent.column_names, *log.child.column_names]
        self._columns: dict[str, pa.Array] = {}

    def __len__(self) -> int:
        return len(self.subject_indices)

    def get_column(self, name: str) -> pa.Array:
        if name not in self._columns:
            if name in self.contextual_names:
                self._columns[name] = self.log.parent[name].combine_chunks().take(self.subject_indices)
            elif name in self.column_names:
                self._columns[name] = self.log.child[name].combine_chunks()
            else:
                raise FormulaError(f"the log has no column {name!r}")
        return self._columns[name]

    def replace_column(self, name: str, column: pa.Array) -> "Frame":
        """Return a copy of the frame in which the column `name` is `column`."""
        frame = copy(self)
        frame._columns = self._columns | {name: column}
        return frame

    def get_groups(self, per: str) -> np.ndarray:
        """Return each row's group index. `per` is "subject" or "entity"."""
        if per == "subject":
            return self.subject_indices
        if per != "entity":
            raise FormulaError('per must be "subject" or "entity"')
        if self.log.entity_indices is None:
            raise FormulaError("the log has no entities")
        return self.log.entity_indices

    @cached_property
    def referenced_frame(self) -> "Frame":
        if self.referenced_log is None:
            raise FormulaError("the log references no other log")
        return Frame(self.referenced_log)

    def take_referenced(self, values: Values, per: str) -> Values:
        """Map `values`, which are rows of `referenced_frame`, to the rows of the same subject or referenced entity."""
        groups = self.referenced_frame.get_groups(per)
        own_groups = self.subject_indices if per == "subject" else self.log.referenced_entities
        if own_groups is None:
            own_groups = np.full(len(self), -1)
        # The extra last element keeps -1 for the rows without a reference.
        first_rows = np.full(max(groups.max(initial=0), own_groups.max(initial=0)) + 2, -1)
        distinct_groups, first_indices = np.unique(groups, return_index=True)
        first_rows[distinct_groups] = first_indices
        return take_values(values, first_rows[own_groups])

    def take_rows(self, row_indices: np.ndarray, column_names: Collection[str]) -> NormalizedLog:
        """Return the log with only `column_names` and the rows at `row_indices`, which are in subject order."""
        log = self.log
        parent, child = (
            table.select([name for name in table.column_names if name in column_names])
            for table in (log.parent, log.child)
        )
        return NormalizedLog(
            parent,
            np.bincount(self.subject_indices[row_indices], minlength=len(log.row_counts)),
            child.take(row_indices) if child.num_columns else child,
            None if log.entity_indices is None else log.entity_indices[row_indices],
            None if log.referenced_entities is None else log.referenced_entities[row_indices],
        )
