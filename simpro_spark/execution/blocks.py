"""Packs encoded rows into blocks by subject, so that Spark shuffles a few large values instead of many rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from simpro_spark.data.rows import NumericRows, hash_rows

MAX_BUCKET_CELLS = 12_000_000
"""The approximate maximum number of cells in a task's memory, unless a single subject has more."""


class ShuffleRecord(NamedTuple):
    """A message between stages. The task `task_index` receives records with a common `address` prefix adjacently."""

    task_index: int
    address: tuple[int, ...]
    content: Any


Stage = Callable[[Iterator[Any]], Iterable[ShuffleRecord]]


@dataclass(frozen=True)
class SubjectBlock:
    """Rows of one log, grouped by subject."""

    subject_keys: np.ndarray
    row_counts: np.ndarray
    codes: np.ndarray
    digests: np.ndarray | None = None
    """A hash of each row's exact values, if requested."""

    @staticmethod
    def create_empty(column_count: int) -> "SubjectBlock":
        return SubjectBlock(
            np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, column_count), np.uint8), np.empty(0, np.uint64)
        )

    def select_columns(self, column_indices: Sequence[int] | np.ndarray) -> "SubjectBlock":
        return replace(self, codes=self.codes.take(np.array(column_indices, int), axis=1))

    def select_subjects(self, subject_mask: np.ndarray) -> "SubjectBlock":
        return SubjectBlock(
            self.subject_keys[subject_mask],
            self.row_counts[subject_mask],
            self.codes[np.repeat(subject_mask, self.row_counts)],
        )

    def iter_chunks(self, chunk_size: int) -> Iterator[tuple[slice, "SubjectBlock"]]:
        """Yield (subject slice, block) for each run of `chunk_size` subjects."""
        row_offsets = np.append(0, np.cumsum(self.row_counts))
        for start in range(0, len(self.subject_keys), chunk_size):
            subject_slice = slice(start, min(start + chunk_size, len(self.subject_keys)))
            yield (
                subject_slice,
                SubjectBlock(
                    self.subject_keys[subject_slice],
                    self.row_counts[subject_slice],
                    self.codes[row_offsets[subject_slice.start] : row_offsets[subject_slice.stop]],
                ),
            )

    def compute_histograms(self, level_offsets: np.ndarray, dtype: type = np.float64) -> scipy.sparse.csr_array:
        """Return row counts by subject and level. Column i has the levels [level_offsets[i], level_offsets[i + 1])."""
        level_indices = (self.codes + level_offsets[:-1].astype(np.int32)).ravel()
        cell_offsets = np.append(0, np.cumsum(self.row_counts) * self.codes.shape[1]).astype(np.int32)
        return scipy.sparse.csr_array(
            (np.ones(len(level_indices), dtype), level_indices, cell_offsets), (len(self.row_counts), level_offsets[-1])
        )


class BlockKey(NamedTuple):
    dataset_index: int
    log_index: int
    subgroup_index: int
    bucket_index: int


def encode_blocks(
    segments: Iterable[tuple[int, int, NumericRows, np.ndarray]],
    encoders: Sequence[Sequence[Any]],
    bucket_count: int,
    *,
    with_digests: bool = False,
) -> Iterator[tuple[BlockKey, SubjectBlock]]:
    """Encode `segments` with `encoders` (per log and column), and partition them by subject into `bucket_count`
    buckets.

    All rows of a subject, in any log, go to the same bucket. Digests exclude columns whose encoder has one level.
    """
    buffers, cell_count = defaultdict(list), 0
    for dataset_index, log_index, rows, subgroup_indices in segments:
        codes = _encode_columns(rows.values, encoders[log_index])
        hashes = (
            [hash_rows(rows.values[:, [encoder.level_count > 1 for encoder in encoders[log_index]]])]
            if with_digests
            else []
        )
        buffers[dataset_index, log_index].append((rows.keys, subgroup_indices, codes, *hashes))
        cell_count += codes.size + 8 * len(codes)
        if cell_count > 2 * MAX_BUCKET_CELLS:
            yield from _flush_buffers(buffers, bucket_count)
            buffers, cell_count = defaultdict(list), 0
    yield from _flush_buffers(buffers, bucket_count)


def merge_bucket_blocks(
    indexed_blocks: Iterable[tuple[int, SubjectBlock]], column_counts: Iterable[int]
) -> list[SubjectBlock]:
    """Merge `indexed_blocks` into one block per log. All results list the same subjects, possibly with zero rows."""
    blocks_by_log: list[list[SubjectBlock]] = [
        [SubjectBlock.create_empty(column_count)] for column_count in column_counts
    ]
    for log_index, block in indexed_blocks:
        blocks_by_log[log_index].append(block)
    subject_keys = np.unique(np.concatenate([block.subject_keys for blocks in blocks_by_log for block in blocks]))
    return [_merge_blocks(blocks, subject_keys) for blocks in blocks_by_log]


def compute_level_offsets(encoders: Sequence[Any]) -> np.ndarray:
    """Return each encoder's offset in the concatenated levels of `encoders`, followed by the total level count."""
    return np.cumsum([0, *(encoder.level_count for encoder in encoders)])


def _encode_columns(values: np.ndarray, encoders: Sequence[Any]) -> np.ndarray:
    codes = np.empty(
        values.shape, np.min_scalar_type(max((encoder.level_count - 1 for encoder in encoders), default=0))
    )
    for i, column in enumerate(np.ascontiguousarray(values.T)):
        codes[:, i] = encoders[i].encode(column)
    return codes


def _flush_buffers(
    buffers: dict[tuple[int, int], list[tuple[np.ndarray, ...]]], bucket_count: int
) -> Iterator[tuple[BlockKey, SubjectBlock]]:
    for (dataset_index, log_index), parts in buffers.items():
        keys, subgroup_indices, *row_arrays = map(np.concatenate, zip(*parts, strict=True))
        block_indices = subgroup_indices.astype(np.int64) * bucket_count + keys % bucket_count
        order = np.lexsort((keys, block_indices))
        for row_indices in np.split(order, np.flatnonzero(np.diff(block_indices[order])) + 1):
            subject_keys, row_counts = np.unique(keys[row_indices], return_counts=True)
            block_key = BlockKey(dataset_index, log_index, *divmod(int(block_indices[row_indices[0]]), bucket_count))
            yield block_key, SubjectBlock(subject_keys, row_counts, *(array[row_indices] for array in row_arrays))


def _merge_blocks(blocks: list[SubjectBlock], subject_keys: np.ndarray) -> SubjectBlock:
    subject_indices = np.concatenate(
        [np.repeat(np.searchsorted(subject_keys, b.subject_keys), b.row_counts) for b in blocks]
    )
    order = np.argsort(subject_indices, kind="stable")
    digests = [block.digests for block in blocks if block.digests is not None]
    return SubjectBlock(
        subject_keys,
        np.bincount(subject_indices, minlength=len(subject_keys)),
        np.concatenate([block.codes for block in blocks])[order],
        np.concatenate(digests)[order] if len(digests) == len(blocks) else None,
    )
