"""The values that one cell may take in each row of a block, and what a rule may read to restrict them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from derec_spark.constraints.cells.source import Scope
from derec_spark.constraints.cells.value_grid import ValueGrid
from derec_spark.constraints.references import ConditioningTables, RowBuffer

MAX_RESAMPLING_ROUNDS = 4
MAX_SEARCH_STEPS = 512

type ValueFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps row indices and one quantized value for each to whether the value is allowed."""


@dataclass(frozen=True)
class SequencePosition:
    """The position of each active subject's row in its sequence."""

    is_first: np.ndarray
    remaining_counts: np.ndarray
    """The rows that are left, including the current one."""


@dataclass
class CellContext:
    conditioning: ConditioningTables
    rows: RowBuffer
    positions: dict[Scope, SequencePosition]
    grids: list[ValueGrid]
    """By sub-column index."""
    block_state: dict[Any, Any]
    """The tables and histories that rules keep while one block of subjects is decoded, by a key of their choice."""

    def get_state[T](self, key: Any, create: Callable[[], T]) -> T:
        if key not in self.block_state:
            self.block_state[key] = create()
        return self.block_state[key]

    def get_values(self, index: int, is_previous: bool = False) -> np.ndarray:
        """Return the numbers of ordered sub-column `index` in the current or the previous row."""
        row_values = self.rows.previous_values if is_previous else self.rows.quantized_values
        return self.conditioning.sub_columns[index].dequantize_values(row_values[:, index])


@dataclass
class CellDomain:
    """Restrictions on quantized values. Fixed values take priority, then the bounds, then masks in their order."""

    index: int
    grid: ValueGrid
    low: np.ndarray
    high: np.ndarray
    has_rules: bool
    level_masks: list[np.ndarray] = field(default_factory=list)
    """The allowed levels, including null. Each broadcasts to the shape (row count, level count)."""
    value_filters: list[ValueFilter] = field(default_factory=list)
    """Restrictions within the levels of a binned sub-column."""

    def __post_init__(self) -> None:
        self.sub_column = self.grid.sub_column
        self.is_fixed, self.fixed_values = np.zeros(len(self.low), bool), np.full(len(self.low), np.nan)

    def fix_values(self, row_mask: np.ndarray, quantized_values: np.ndarray | float) -> None:
        """Set the rows in `row_mask` to `quantized_values`, unless they are already fixed. NaN means null."""
        self.fixed_values = np.where(row_mask & ~self.is_fixed, quantized_values, self.fixed_values)
        self.is_fixed = self.is_fixed | row_mask

    def forbid_null(self, row_mask: np.ndarray) -> None:
        if self.sub_column.nullable:
            is_allowed = np.ones((len(row_mask), self.sub_column.level_count), bool)
            is_allowed[:, -1] = ~row_mask
            self.level_masks.append(is_allowed)

    def reduce_high(self, limits: np.ndarray) -> None:
        """Lower `high` toward `limits`, but not below the least allowed value. NaN means no limit."""
        self.high = np.fmin(self.high, np.maximum(limits, self.grid.round_up(self.low)))

    def round_bounds(self) -> None:
        """Move the bounds inward to values of the grid, in the rows that have such a value between them."""
        low, high = self.grid.round_up(self.low), self.grid.round_down(self.high)
        self.low, self.high = np.where(low <= high, low, self.low), np.where(low <= high, high, self.high)

    def apply_level_masks(self, is_allowed: np.ndarray) -> np.ndarray:
        """Intersect `is_allowed` with each mask, except in the rows in which no candidate would remain."""
        for level_mask in self.level_masks:
            intersection = is_allowed & level_mask[..., : is_allowed.shape[1]]
            is_allowed = np.where(intersection.any(1, keepdims=True), intersection, is_allowed)
        return is_allowed

    def sample_values(
        self, starts: np.ndarray, ends: np.ndarray, row_mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample quantized values in [`starts`, `ends`]. In the rows of `row_mask`, they must pass the value filters.

        A rejected value is resampled a few times, and then replaced by the nearest allowed value within the bounds.
        """
        values = self.sub_column.sample_in_range(starts, ends, rng.random(len(starts)))
        if not self.value_filters:
            return values
        indices = np.flatnonzero(row_mask)
        indices = indices[~self._test_values(indices, values[indices])]
        for _ in range(MAX_RESAMPLING_ROUNDS):
            values[indices] = self.sub_column.sample_in_range(starts[indices], ends[indices], rng.random(len(indices)))
            indices = indices[~self._test_values(indices, values[indices])]
        neighbors = np.stack([values[indices]] * 2)
        for _ in range(MAX_SEARCH_STEPS):
            neighbors = np.stack([self.grid.round_up(neighbors[0] + 1), self.grid.round_down(neighbors[1] - 1)])
            is_inside = np.isfinite(neighbors) & (self.low[indices] <= neighbors) & (neighbors <= self.high[indices])
            if not is_inside.any():
                break
            is_found = np.zeros(len(indices), bool)
            for side_values, is_side_inside in zip(neighbors, is_inside, strict=True):
                positions = np.flatnonzero(is_side_inside & ~is_found)
                positions = positions[self._test_values(indices[positions], side_values[positions])]
                values[indices[positions]], is_found[positions] = side_values[positions], True
            indices, neighbors = indices[~is_found], neighbors[:, ~is_found]
        return values

    def _test_values(self, row_indices: np.ndarray, quantized_values: np.ndarray) -> np.ndarray:
        return np.all([value_filter(row_indices, quantized_values) for value_filter in self.value_filters], axis=0)
