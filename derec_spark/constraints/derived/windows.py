"""The functions in formulas that read other rows of a subject or an entity."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.derived.values import (
    FormulaError,
    Values,
    get_valid_mask,
    take_values,
    to_numbers,
    to_sort_keys,
)


@dataclass(frozen=True)
class Window:
    """Rows with equal `order_keys` are tied. Their order is the one that explains `observed`, or else the row order."""

    groups: np.ndarray
    order_keys: np.ndarray
    observed: np.ndarray | None = None
    """The real values of the column that the formula computes."""
    decimals: int | None = None
    """The decimal places of `observed`."""

    def count_rows(self, values: Values | None = None) -> np.ndarray:
        weights = None if values is None else get_valid_mask(values)
        return np.bincount(self.groups, weights)[self.groups].astype(float)

    def count_distinct(self, values: Values) -> np.ndarray:
        keys = to_sort_keys(values)
        order = np.lexsort([keys, self.groups])
        is_first = mark_run_starts(self.groups[order], keys[order]) & ~np.isnan(keys[order])
        return np.bincount(self.groups[order], is_first)[self.groups].astype(float)

    def compute_sum(self, values: Values) -> np.ndarray:
        return np.bincount(self.groups, _replace_nulls(values))[self.groups].astype(float)

    def compute_mean(self, values: Values) -> np.ndarray:
        return self.compute_sum(values) / self.count_rows(values)

    def find_min(self, values: Values) -> Values:
        return take_values(values, self._find_first_rows(to_sort_keys(values)))

    def find_max(self, values: Values) -> Values:
        return take_values(values, self._find_first_rows(-to_sort_keys(values)))

    def number_rows(self) -> np.ndarray:
        return self._accumulate(np.ones(len(self.groups)), self.sort_rows(self.observed))

    def number_entities(self, entity_indices: np.ndarray) -> np.ndarray:
        """An entity's position is that of its first row."""
        order = self.sort_rows(self.observed)
        _, first_positions, codes = np.unique(entity_indices[order], return_index=True, return_inverse=True)
        is_first, numbers = np.zeros(len(order)), np.empty(len(order))
        is_first[order[first_positions]] = 1
        numbers[order] = self._accumulate(is_first, order)[order[first_positions]][codes]
        return numbers

    def get_previous(self, values: Values) -> Values:
        # Of the rows with the same time, only the first has a positive or null duration since the previous row.
        order = self.sort_rows(None if self.observed is None else np.nan_to_num(-self.observed, nan=-np.inf))
        previous_rows = np.empty(len(order), int)
        previous_rows[order] = np.where(mark_run_starts(self.groups[order]), -1, np.roll(order, 1))
        return take_values(values, previous_rows)

    def compute_running_sum(self, values: Values, through: str = "row") -> np.ndarray:
        """`through` is the last row of the sum: "row", the "previous" row, or the last of the row's "ties"."""
        if through not in ("row", "previous", "ties"):
            raise FormulaError('through must be "row", "previous" or "ties"')
        amounts, order = _replace_nulls(values), self.sort_rows(self.observed)
        is_run_start = mark_run_starts(self.groups[order], self.order_keys[order])
        if through == "ties":
            run_ends, sums = np.append(np.flatnonzero(is_run_start)[1:], len(order)) - 1, np.empty(len(order))
            sums[order] = self._accumulate(amounts, order)[order][run_ends[np.cumsum(is_run_start) - 1]]
            return sums
        if self.observed is not None and (amounts <= 0).any():
            starts = self.observed - (amounts if through == "row" else 0)
            scale = 10.0 ** (6 if self.decimals is None else self.decimals)
            edges = (np.rint(np.nan_to_num(totals[order]) * scale) for totals in (starts, starts + amounts))
            order = order[_order_ties(is_run_start, *edges)]
        return self._accumulate(amounts, order) - (0 if through == "row" else amounts)

    def sort_rows(self, tie_keys: np.ndarray | None) -> np.ndarray:
        return np.lexsort([*([] if tie_keys is None else [tie_keys]), self.order_keys, self.groups])

    def _find_first_rows(self, keys: np.ndarray) -> np.ndarray:
        order = np.lexsort([keys, self.groups])
        return order[np.searchsorted(self.groups[order], self.groups)]

    def _accumulate(self, amounts: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Return the cumulative sums of `amounts` in `order`. Rounding errors do not propagate between groups."""
        sums, groups, shift = amounts[order], self.groups[order], 1
        while (is_same_group := groups[shift:] == groups[:-shift]).any():
            sums[shift:] += np.where(is_same_group, sums[:-shift], 0)
            shift *= 2
        result = np.empty(len(order))
        result[order] = sums
        return result


def mark_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Mark the first element, and each element that differs from its predecessor in one of `keys`."""
    is_start = np.ones(len(keys[0]), bool)
    is_start[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return is_start


def _replace_nulls(values: Values) -> np.ndarray:
    numbers = to_numbers(values)
    return np.where(np.isfinite(numbers), numbers, 0.0)


def _order_ties(is_run_start: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return a permutation within each run of tied rows, after which a row starts at the total where the last ended."""
    permutation, bounds = np.arange(len(starts)), np.append(np.flatnonzero(is_run_start), len(starts))
    for run_index in np.flatnonzero(np.diff(bounds) > 1):
        low, high = bounds[run_index : run_index + 2]
        run_starts, run_ends = starts[low:high].tolist(), ends[low:high].tolist()
        # If the amounts of a run cancel out, only the adjacent runs show where it starts.
        next_starts = starts[high : bounds[min(run_index + 2, len(bounds) - 1)]].tolist()
        next_ends = ends[high : high + len(next_starts)].tolist()
        candidates = [
            *(Counter(run_starts) - Counter(run_ends)),
            ends[permutation[low - 1]],
            *(Counter(next_starts) - Counter(next_ends)),
            *run_starts,
        ]
        trail = _find_euler_trail(run_starts, run_ends, next(total for total in candidates if total in run_starts))
        if len(trail) == high - low:
            permutation[low:high] = low + np.array(trail)
    return permutation


def _find_euler_trail(starts: list[float], ends: list[float], origin: float) -> list[int]:
    """Return the edge indices in the order of Hierholzer's algorithm. Edge i leads from `starts[i]` to `ends[i]`."""
    unused_edges = defaultdict(list)
    for edge, start in enumerate(starts):
        unused_edges[start].append(edge)
    stack, trail = [(origin, -1)], []
    while stack:
        if edges := unused_edges[stack[-1][0]]:
            edge = edges.pop()
            stack.append((ends[edge], edge))
        else:
            trail.append(stack.pop()[1])
    return trail[-2::-1]
