"""Partitions the grid into tiles whose counts fit in memory, and assigns the tiles to tasks."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import ceil, sqrt

import numpy as np

from simpro_spark.data.levels import Codebook, Discretizer
from simpro_spark.data.schema import REAL, DatasetSizes, Method
from simpro_spark.execution.blocks import compute_level_offsets

MAX_TILE_CELLS = 32_000_000
"""The maximum number of counts in one tile, summed over datasets."""
MAX_RANGE_COLUMNS = 64
TARGET_TASK_COST = 300_000_000
"""The number of count operations per task, about one or two seconds of work."""
PAIR_COST, CELL_COST = 50_000, 6
MAX_TASKS = 2000


@dataclass(frozen=True)
class ColumnRange:
    """Consecutive columns of one log."""

    log_index: int
    column_indices: range
    discretizers: list[Discretizer]

    @property
    def level_offsets(self) -> np.ndarray:
        return compute_level_offsets(self.discretizers)


@dataclass(frozen=True)
class Tile:
    """All pairs of a column in `first` and a column in `second`, in both directions."""

    first: ColumnRange
    second: ColumnRange

    @property
    def is_diagonal(self) -> bool:
        return (self.first.log_index, self.first.column_indices) == (self.second.log_index, self.second.column_indices)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.first.level_offsets[-1]), int(self.second.level_offsets[-1])

    def get_column_indices(self, log_index: int) -> list[int]:
        return sorted(
            {
                column
                for column_range in (self.first, self.second)
                if column_range.log_index == log_index
                for column in column_range.column_indices
            }
        )


@dataclass(frozen=True)
class SubsampleFilter:
    """Defines an extra dataset: the subjects of `dataset_index` whose hashed key is at most `max_key`."""

    dataset_index: int
    max_key: int


@dataclass(frozen=True)
class TilePlan:
    codebook: Codebook
    method: Method
    dataset_count: int
    tiles: list[Tile]
    """Sorted by descending cost."""
    bucket_count: int
    shard_count: int
    """The number of tasks that count one tile, each on a subset of the subjects."""
    task_count: int
    subsample_filter: SubsampleFilter | None

    def assign_task(self, tile_index: int, bucket_index: int) -> int:
        # Round-robin with alternating direction balances the load, since the tiles are sorted by cost.
        round_index, offset = divmod(tile_index * self.shard_count + bucket_index % self.shard_count, self.task_count)
        return self.task_count - 1 - offset if round_index % 2 else offset


def plan_tiles(
    codebook: Codebook,
    method: Method,
    sizes: DatasetSizes,
    bucket_count: int,
    subgroup_count: int,
    subsample_filter: SubsampleFilter | None,
) -> TilePlan:
    dataset_count = sizes.dataset_count + (subsample_filter is not None)
    max_level_count = sqrt(MAX_TILE_CELLS / dataset_count)
    column_ranges = [
        column_range
        for log_index, discretizers in enumerate(codebook)
        for column_range in _split_column_ranges(log_index, discretizers, max_level_count)
    ]
    tiles = [Tile(*pair) for pair in combinations_with_replacement(column_ranges, 2)]
    costs = np.array([_estimate_cost(tile, sizes, subgroup_count) for tile in tiles])
    # Shard the subjects only while the partial counts to shuffle are smaller than the encoded rows.
    encoded_bytes = sizes.row_counts[REAL] @ [len(discretizers) for discretizers in codebook]
    count_bytes = 8 * sum(np.prod(tile.shape) for tile in tiles) * max(subgroup_count, 1)
    shard_count = int(np.clip(encoded_bytes // count_bytes, 1, bucket_count))
    task_count = min(len(tiles) * shard_count, MAX_TASKS, 2 * ceil(costs.sum() / TARGET_TASK_COST / 2))
    return TilePlan(
        codebook,
        method,
        dataset_count,
        [tiles[i] for i in np.argsort(-costs)],
        bucket_count,
        shard_count,
        task_count,
        subsample_filter,
    )


def _split_column_ranges(log_index: int, discretizers: list[Discretizer], max_level_count: float) -> list[ColumnRange]:
    column_ranges, start = [], 0
    for stop in range(1, len(discretizers) + 1):
        if (
            stop == len(discretizers)
            or stop - start == MAX_RANGE_COLUMNS
            or compute_level_offsets(discretizers[start : stop + 1])[-1] > max_level_count
        ):
            column_ranges.append(ColumnRange(log_index, range(start, stop), discretizers[start:stop]))
            start = stop
    return column_ranges


def _estimate_cost(tile: Tile, sizes: DatasetSizes, subgroup_count: int) -> float:
    pair_count = len(tile.first.column_indices) * len(tile.second.column_indices) / (2 if tile.is_diagonal else 1)
    row_count = min(sizes.row_counts[:, tile.first.log_index].sum(), sizes.row_counts[:, tile.second.log_index].sum())
    scoring_cost = pair_count * PAIR_COST + CELL_COST * np.prod(tile.shape)
    return pair_count * row_count + (sizes.dataset_count - 1) * (subgroup_count + 1) * scoring_cost
