"""Rounds quantized values to those that can be sampled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from derec_spark.encoding.sub_columns import SubColumn


@dataclass(frozen=True)
class PeriodicSlots:
    """Divides the number line into slots of `width`, of which those marked by the repeating `is_open` are allowed."""

    width: float
    is_open: np.ndarray

    def contains(self, values: np.ndarray) -> np.ndarray:
        return self.is_open[self._get_slot_indices(values)]

    def round_up(self, values: np.ndarray) -> np.ndarray:
        """Return the least allowed number at or above each of `values`."""
        distances = self._forward_distances[self._get_slot_indices(values)]
        return np.where(distances > 0, (np.floor(values / self.width) + distances) * self.width, values)

    def round_down(self, values: np.ndarray) -> np.ndarray:
        """Return the greatest allowed integer at or below each of the integers `values`."""
        distances = self._backward_distances[self._get_slot_indices(values)]
        return np.where(distances > 0, (np.floor(values / self.width) - distances + 1) * self.width - 1, values)

    @cached_property
    def _forward_distances(self) -> np.ndarray:
        return _count_slots_until_open(self.is_open)

    @cached_property
    def _backward_distances(self) -> np.ndarray:
        return _count_slots_until_open(self.is_open[::-1])[::-1]

    def _get_slot_indices(self, values: np.ndarray) -> np.ndarray:
        return (np.floor(np.nan_to_num(values, posinf=0, neginf=0) / self.width) % len(self.is_open)).astype(int)


class ValueGrid:
    """The quantized values of `sub_column` that are inside a level and, with `slots`, in an open slot."""

    def __init__(self, sub_column: SubColumn, slots: PeriodicSlots | None = None) -> None:
        self.sub_column, self.slots = sub_column, slots
        starts, ends = sub_column.lower_bounds, sub_column.upper_bounds
        if slots:
            starts, ends = slots.round_up(starts), slots.round_down(ends)
        self.is_level_nonempty = np.append(starts <= ends, True)
        """By level, including null."""
        self._starts, self._ends = starts[starts <= ends], ends[starts <= ends]

    def round_up(self, values: np.ndarray) -> np.ndarray:
        """Return the least grid value at or above each of `values`, or infinity. NaN stays NaN."""
        values = self.slots.round_up(np.ceil(values)) if self.slots else np.ceil(values)
        return np.maximum(values, np.append(self._starts, np.inf)[np.searchsorted(self._ends, values)])

    def round_down(self, values: np.ndarray) -> np.ndarray:
        """Return the greatest grid value at or below each of `values`, or minus infinity. NaN stays NaN."""
        values = self.slots.round_down(np.floor(values)) if self.slots else np.floor(values)
        return np.minimum(values, np.append(-np.inf, self._ends)[np.searchsorted(self._starts, values, side="right")])

    def round_number_down(self, number: float, is_strict: bool = False) -> float:
        """Like `round_down`, for a `number` in the sub-column's unit. With `is_strict`, the result is below it."""
        if number == -np.inf:
            return number
        limit = np.array([np.inf]) if number == np.inf else self.sub_column.quantize_values(np.array([number]))
        rounded = self.round_down(np.ceil(limit) - 1 if is_strict else limit)
        return float(self.sub_column.dequantize_values(rounded)[0]) if np.isfinite(rounded[0]) else -np.inf


def _count_slots_until_open(is_open: np.ndarray) -> np.ndarray:
    open_indices, slot_indices = np.flatnonzero(np.tile(is_open, 2)), np.arange(len(is_open))
    return open_indices[np.searchsorted(open_indices, slot_indices)] - slot_indices
