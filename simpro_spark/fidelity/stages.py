"""The grid's stages: route encoded rows to tiles, count them, and score the counts."""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from simpro_spark.data.levels import DistinctValues, merge_bounded_distinct
from simpro_spark.data.rows import NO_SUBGROUP, read_batches
from simpro_spark.data.schema import REAL, AuditSchema
from simpro_spark.execution import blocks
from simpro_spark.execution.blocks import BlockKey, ShuffleRecord, SubjectBlock
from simpro_spark.fidelity.counts import ContingencyTables, count_bucket
from simpro_spark.fidelity.statistics import ConditionalCounts, compare_conditionals
from simpro_spark.fidelity.tiles import ColumnRange, Tile, TilePlan


def collect_distinct_values(schema: AuditSchema, batches: Iterable[pa.RecordBatch]) -> Iterator[ShuffleRecord]:
    """Yield each column's distinct values in `batches`, separately for the real dataset and for all others."""
    distinct_by_column: DistinctValues = {}
    for dataset_index, log_index, rows, _ in read_batches(batches, schema):
        for column_index, values in enumerate(rows.values.T):
            key = log_index, column_index, dataset_index == REAL
            if (previous_values := distinct_by_column.get(key, np.empty(0))) is not None:
                distinct_by_column[key] = merge_bounded_distinct([previous_values, values])
    yield ShuffleRecord(0, (), distinct_by_column)


def merge_distinct_values(records: Iterable[ShuffleRecord]) -> Iterator[ShuffleRecord]:
    merged: DistinctValues = {}
    for record in records:
        merged |= {
            key: merge_bounded_distinct([values, merged.get(key, np.empty(0))])
            for key, values in record.content.items()
        }
    yield ShuffleRecord(0, (), merged)


def route_blocks(schema: AuditSchema, plan: TilePlan, batches: Iterable[pa.RecordBatch]) -> Iterator[ShuffleRecord]:
    """Encode `batches`, and send each tile its columns and every log's row counts per subject."""
    keyed_blocks = blocks.encode_blocks(read_batches(batches, schema), plan.codebook, plan.bucket_count)
    for block_key, block in _add_subsample_blocks(plan, keyed_blocks):
        for tile_index, tile in enumerate(plan.tiles):
            address = tile_index, block_key.subgroup_index, block_key.dataset_index, block_key.bucket_index
            content = block_key.log_index, block.select_columns(tile.get_column_indices(block_key.log_index))
            yield ShuffleRecord(plan.assign_task(tile_index, block_key.bucket_index), address, content)


def _add_subsample_blocks(
    plan: TilePlan, keyed_blocks: Iterable[tuple[BlockKey, SubjectBlock]]
) -> Iterator[tuple[BlockKey, SubjectBlock]]:
    for block_key, block in keyed_blocks:
        yield block_key, block
        if plan.subsample_filter and block_key.dataset_index == plan.subsample_filter.dataset_index:
            yield (
                block_key._replace(dataset_index=plan.dataset_count - 1),
                block.select_subjects(block.subject_keys <= plan.subsample_filter.max_key),
            )


def count_tiles(plan: TilePlan, records: Iterable[ShuffleRecord]) -> Iterator[ShuffleRecord]:
    """Yield one ContingencyTables per tile, subgroup and dataset in `records`."""
    for address, group in groupby(records, lambda record: record.address[:3]):
        tile = plan.tiles[address[0]]
        column_counts = [len(tile.get_column_indices(log_index)) for log_index in range(len(plan.codebook))]
        total = ContingencyTables.create_zeros(tile)
        for _, bucket_records in groupby(group, lambda record: record.address):
            count_bucket(
                total,
                tile,
                blocks.merge_bucket_blocks((record.content for record in bucket_records), column_counts),
                plan.method,
            )
        yield ShuffleRecord(address[0] % plan.task_count, address, total)


def score_tiles(plan: TilePlan, records: Iterable[ShuffleRecord]) -> Iterator[ShuffleRecord]:
    """Yield arrays with the columns dataset, subgroup, given, target, p_value, p_pair and distance.

    The overall scores come from the sum of the subgroups' tables.
    """
    for tile_index, tile_records in groupby(records, lambda record: record.address[0]):
        tile = plan.tiles[tile_index]
        overall: dict[int, ContingencyTables] = {}
        for subgroup_index, group in groupby(tile_records, lambda record: record.address[1]):
            tables_by_dataset: dict[int, ContingencyTables] = {}
            for record in group:
                _accumulate_tables(tables_by_dataset, record.address[2], record.content)
            if subgroup_index != NO_SUBGROUP:
                yield ShuffleRecord(
                    0, (tile_index, subgroup_index), _score_tile(plan, tile, subgroup_index, tables_by_dataset)
                )
            for dataset_index, tables in tables_by_dataset.items():
                _accumulate_tables(overall, dataset_index, tables)
        yield ShuffleRecord(0, (tile_index, NO_SUBGROUP), _score_tile(plan, tile, NO_SUBGROUP, overall))


def _accumulate_tables(
    tables_by_dataset: dict[int, ContingencyTables], dataset_index: int, increment: ContingencyTables
) -> None:
    if dataset_index in tables_by_dataset:
        tables_by_dataset[dataset_index].add_tables(increment)
    else:
        tables_by_dataset[dataset_index] = increment


def _score_tile(
    plan: TilePlan, tile: Tile, subgroup_index: int, tables_by_dataset: dict[int, ContingencyTables]
) -> np.ndarray:
    datasets = [
        tables_by_dataset.get(dataset_index) or ContingencyTables.create_zeros(tile)
        for dataset_index in range(plan.dataset_count)
    ]
    rows = []
    for given, targets, conditionals in _iter_comparisons(plan, tile, datasets):
        discretizers = [plan.codebook[log_index][column_index] for log_index, column_index in targets]
        target_indices = [_flatten_column_index(plan, *target) for target in targets]
        for dataset_index in range(1, plan.dataset_count):
            index_columns = np.column_stack(
                np.broadcast_arrays(dataset_index, subgroup_index, _flatten_column_index(plan, *given), target_indices)
            )
            scores = compare_conditionals(conditionals[REAL], conditionals[dataset_index], discretizers, plan.method)
            rows.append(np.hstack([index_columns, scores]))
    return np.vstack(rows)


ColumnIndex = tuple[int, int]
"""(log_index, column_index)."""


def _iter_comparisons(
    plan: TilePlan, tile: Tile, datasets: list[ContingencyTables]
) -> Iterator[tuple[ColumnIndex, list[ColumnIndex], list[ConditionalCounts]]]:
    """Yield each conditioning column of `tile`, its targets, and their counts in each of `datasets`."""
    directions = [(tile.first, tile.second), (tile.second, tile.first)]
    for direction, (condition_range, target_range) in enumerate(directions[: 1 if tile.is_diagonal else 2]):
        for i, column_index in enumerate(condition_range.column_indices):
            dataset_slices = [
                _slice_target_tables(
                    dataset.counts.T if direction else dataset.counts, condition_range, i, target_range
                )
                for dataset in datasets
            ]
            given, start = (condition_range.log_index, column_index), condition_range.level_offsets[i]
            target_indices = [j for j in range(len(target_range.column_indices)) if not (tile.is_diagonal and j == i)]
            if tile.is_diagonal:
                yield given, [given], [_build_marginal(target_slices[i].diagonal()) for target_slices in dataset_slices]
            if target_indices:
                conditionals = []
                for dataset, target_slices in zip(datasets, dataset_slices, strict=True):
                    tables = [
                        condition_range.discretizers[i].sum_by_condition(target_slices[j]) for j in target_indices
                    ]
                    squared_sums = dataset.squared_sums[direction][start:] if plan.method == "safe" else None
                    conditionals.append(_build_conditionals(tables, squared_sums))
                yield (
                    given,
                    [(target_range.log_index, target_range.column_indices[j]) for j in target_indices],
                    conditionals,
                )


def _slice_target_tables(
    counts: np.ndarray, condition_range: ColumnRange, column_index: int, target_range: ColumnRange
) -> list[np.ndarray]:
    """Return, per column of `target_range`, a view of `counts`: the conditioning column's levels by the target's."""
    level_slice = slice(*condition_range.level_offsets[column_index : column_index + 2])
    transposed_count = column_index if Tile(condition_range, target_range).is_diagonal else 0
    return [
        (counts.T if j < transposed_count else counts)[level_slice, start:stop]
        for j, (start, stop) in enumerate(pairwise(target_range.level_offsets))
    ]


def _build_marginal(counts: np.ndarray) -> ConditionalCounts:
    total = counts.sum(keepdims=True)
    return ConditionalCounts([counts[None]], total, total)


def _build_conditionals(tables: list[np.ndarray], squared_sums: np.ndarray | None) -> ConditionalCounts:
    """Return `tables` with sample sizes: effective subject counts from `squared_sums`, or else joined row counts."""
    condition_totals = tables[0].sum(axis=1)
    sample_sizes = (
        condition_totals
        if squared_sums is None
        else np.divide(
            condition_totals**2,
            squared_sums[: len(condition_totals)],
            out=np.zeros_like(condition_totals),
            where=condition_totals > 0,
        )
    )
    return ConditionalCounts(tables, condition_totals, sample_sizes)


def _flatten_column_index(plan: TilePlan, log_index: int, column_index: int) -> int:
    return sum(map(len, plan.codebook[:log_index])) + column_index
