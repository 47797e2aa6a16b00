"""Computes the contingency tables of a tile's column pairs, in time linear in the rows rather than in their join."""

from dataclasses import dataclass

import numpy as np

from simpro_spark.data.schema import Method
from simpro_spark.execution.blocks import SubjectBlock
from simpro_spark.fidelity.tiles import ColumnRange, Tile

_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 16_384, 262_144
_SPARSE_CELLS_PER_ROW = 16
"""Above this many table cells per row, `np.add.at` is faster than a dense `np.bincount`."""
_MAX_HISTOGRAM_CELLS = 1_000_000
_COUNTING_COST_RATIO = 80
"""The cost of one count, in multiplications of a matrix product."""


@dataclass
class ContingencyTables:
    """Sums over subjects, so the tables of disjoint subject sets can be added."""

    counts: np.ndarray
    """Levels of `tile.first` by levels of `tile.second`. A diagonal tile fills only its upper triangle of pairs."""
    squared_sums: tuple[np.ndarray, np.ndarray]
    """Per column range, the sum over subjects of the squared fraction of their rows in each condition.

    The index is the column's level offset plus the condition index.
    """

    @staticmethod
    def create_zeros(tile: Tile) -> "ContingencyTables":
        return ContingencyTables(np.zeros(tile.shape), (np.zeros(tile.shape[0]), np.zeros(tile.shape[1])))

    def add_tables(self, other: "ContingencyTables") -> None:
        for total, increment in zip(
            (self.counts, *self.squared_sums), (other.counts, *other.squared_sums), strict=True
        ):
            total += increment


def count_bucket(tables: ContingencyTables, tile: Tile, log_blocks: list[SubjectBlock], method: Method) -> None:
    """Add one bucket of subjects to `tables`. Each of `log_blocks` holds the tile's columns of one log."""
    column_ranges = [tile.first, tile.second]
    blocks = [
        log_blocks[column_range.log_index].select_columns(
            np.searchsorted(tile.get_column_indices(column_range.log_index), column_range.column_indices)
        )
        for column_range in column_ranges
    ]
    weights = _compute_pair_weights(
        np.array([log_block.row_counts for log_block in log_blocks], float),
        {column_range.log_index for column_range in column_ranges},
        method,
    )
    if tile.first.log_index == tile.second.log_index:
        _count_rows(tables.counts, tile, [block.codes for block in blocks], np.repeat(weights, blocks[0].row_counts))
    else:
        _count_across_logs(tables.counts, tile, blocks, weights)
    if method == "safe":
        for i in range(1 if tile.is_diagonal else 2):
            _add_squared_fractions(tables.squared_sums[i], column_ranges[i], blocks[i], weights > 0)


def _compute_pair_weights(row_counts: np.ndarray, log_indices: set[int], method: Method) -> np.ndarray:
    """Return each subject's weight per row (one log in `log_indices`) or per pair of rows (two logs)."""
    if method == "paper":
        return np.delete(row_counts, list(log_indices), axis=0).prod(axis=0)
    pair_counts = row_counts[list(log_indices)].prod(axis=0)
    return np.divide(1, pair_counts, out=np.zeros_like(pair_counts), where=pair_counts > 0)


def _count_rows(counts: np.ndarray, tile: Tile, codes: list[np.ndarray], weights: np.ndarray) -> None:
    """Add the weighted co-occurrences of `codes` to `counts`, one column pair at a time to stay in the CPU cache."""
    max_level_count = max(discretizer.level_count for discretizer in tile.second.discretizers)
    max_first_level_count = max(discretizer.level_count for discretizer in tile.first.discretizers)
    # A chunk must be long enough to amortize adding the pair's table to `counts`.
    chunk_size = int(np.clip(4 * max_level_count * max_first_level_count, _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS))
    tables = [
        np.hsplit(column_counts, tile.second.level_offsets[1:-1])
        for column_counts in np.vsplit(counts, tile.first.level_offsets[1:-1])
    ]
    for start in range(0, len(weights), chunk_size):
        row_slice = slice(start, start + chunk_size)
        second_codes = np.ascontiguousarray(codes[1][row_slice].T)
        for i, first_codes in enumerate(codes[0][row_slice].T):
            offsets = first_codes.astype(np.intp) * max_level_count
            for j in range(i if tile.is_diagonal else 0, len(second_codes)):
                table = tables[i][j]
                if _SPARSE_CELLS_PER_ROW * len(first_codes) < table.size:
                    np.add.at(table, (first_codes, second_codes[j]), weights[row_slice])
                else:
                    cells = np.bincount(offsets + second_codes[j], weights[row_slice], len(table) * max_level_count)
                    table += cells.reshape(-1, max_level_count)[:, : table.shape[1]]


def _count_across_logs(counts: np.ndarray, tile: Tile, blocks: list[SubjectBlock], weights: np.ndarray) -> None:
    """Add the counts of the join of two logs' `blocks` to `counts`.

    They equal the product of the per-subject histograms. For subjects with few rows and columns with many levels, an
    explicit join is faster.
    """
    first, second = blocks
    pair_counts = first.row_counts * second.row_counts
    is_join_faster = (
        pair_counts * float(_COUNTING_COST_RATIO * len(tile.first.column_indices) * len(tile.second.column_indices))
        < counts.size
    )
    is_counted = weights * pair_counts > 0
    for subject_mask, add_counts in (
        (is_counted & is_join_faster, _count_joined_rows),
        (is_counted & ~is_join_faster, _multiply_histograms),
    ):
        if subject_mask.any():
            add_counts(
                counts,
                tile,
                first.select_subjects(subject_mask),
                second.select_subjects(subject_mask),
                weights[subject_mask],
            )


def _count_joined_rows(
    counts: np.ndarray, tile: Tile, first: SubjectBlock, second: SubjectBlock, weights: np.ndarray
) -> None:
    pair_counts = first.row_counts * second.row_counts
    chunk_size = max(1, int(_MAX_CHUNK_ROWS / pair_counts.mean()))
    for (subject_slice, first_chunk), (_, second_chunk) in zip(
        first.iter_chunks(chunk_size), second.iter_chunks(chunk_size), strict=True
    ):
        _count_rows(
            counts,
            tile,
            _join_codes(first_chunk, second_chunk),
            np.repeat(weights[subject_slice], pair_counts[subject_slice]),
        )


def _multiply_histograms(
    counts: np.ndarray, tile: Tile, first: SubjectBlock, second: SubjectBlock, weights: np.ndarray
) -> None:
    chunk_size = max(1, _MAX_HISTOGRAM_CELLS // max(tile.shape))
    for (subject_slice, first_chunk), (_, second_chunk) in zip(
        first.iter_chunks(chunk_size), second.iter_chunks(chunk_size), strict=True
    ):
        left = first_chunk.compute_histograms(tile.first.level_offsets)
        right = second_chunk.compute_histograms(tile.second.level_offsets)
        left.data *= np.repeat(weights[subject_slice], np.diff(left.indptr))
        counts += left.toarray().T @ right.toarray()


def _join_codes(first: SubjectBlock, second: SubjectBlock) -> list[np.ndarray]:
    """Return the row-aligned codes of the inner join of `first` and `second` on the subject."""
    match_counts = np.repeat(second.row_counts, first.row_counts)
    offsets = np.repeat(np.cumsum(second.row_counts), first.row_counts) - np.cumsum(match_counts)
    row_indices = np.arange(match_counts.sum()) + np.repeat(offsets, match_counts)
    return [np.repeat(first.codes, match_counts, axis=0), second.codes.take(row_indices, axis=0)]


def _add_squared_fractions(
    squared_sums: np.ndarray, column_range: ColumnRange, block: SubjectBlock, subject_mask: np.ndarray
) -> None:
    block, level_offsets = block.select_subjects(subject_mask), column_range.level_offsets
    for _, chunk in block.iter_chunks(max(1, _MAX_HISTOGRAM_CELLS // level_offsets[-1])):
        histograms = chunk.compute_histograms(level_offsets).toarray()
        for discretizer, start in zip(column_range.discretizers, level_offsets, strict=False):
            condition_counts = discretizer.sum_by_condition(
                histograms[:, start : start + discretizer.level_count], axis=1
            )
            squared_sums[start : start + condition_counts.shape[1]] += chunk.row_counts**-2.0 @ condition_counts**2
