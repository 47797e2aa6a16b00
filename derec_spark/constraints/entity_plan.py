"""Describes the sub-columns of a child table that its entities determine."""

from dataclasses import dataclass

import numpy as np

from derec_spark.encoding.log import EncodedTable

MAX_INTERLEAVED_FRACTION = 0.01


@dataclass(frozen=True)
class EntityPlan:
    constant_indices: list[int]
    """The sub-columns that are sampled once per entity, before the child's rows."""
    restarts_time: bool
    """Whether a subject's entities overlap in time, so that the child's time increases only within each entity."""


def find_constant_indices(table: EncodedTable) -> list[int]:
    """Return the sub-columns of `table` that have one value in every entity. Empty if it has no entities."""
    if table.entity_indices is None:
        return []
    first_rows = np.unique(table.entity_indices, return_index=True)[1][table.entity_indices]
    return [
        i
        for i, values in enumerate(table.quantized_values.T)
        if np.array_equal(values, values[first_rows], equal_nan=True)
    ]


def build_entity_plan(table: EncodedTable, time_index: int | None) -> EntityPlan | None:
    """Return the plan for a `table` whose entities are contiguous, or None if it has none."""
    if table.entity_indices is None:
        return None
    restarts_time = False
    if time_index is not None:
        is_boundary = table.entity_start_mask[1:] & (np.diff(table.subject_indices) == 0)
        is_decrease = np.diff(table.quantized_values[:, time_index]) < 0
        restarts_time = bool((is_decrease & is_boundary).sum() > MAX_INTERLEAVED_FRACTION * is_boundary.sum())
    return EntityPlan(find_constant_indices(table), restarts_time)


def extract_entity_table(table: EncodedTable, constant_indices: list[int]) -> EncodedTable:
    """Return one row per entity of `table`, with the sub-columns `constant_indices`."""
    is_start = table.entity_start_mask
    cells = np.ix_(is_start, constant_indices)
    return EncodedTable(
        [table.sub_columns[i] for i in constant_indices],
        table.quantized_values[cells],
        table.is_replaced[cells],
        np.bincount(table.subject_indices[is_start], minlength=len(table.row_counts)),
    )
