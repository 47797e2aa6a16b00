"""The row format of executor tasks: a hashed subject key and one float per column, with NaN for null."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from simpro_spark.data.schema import AuditSchema

NO_SUBGROUP = -1


@dataclass(frozen=True)
class NumericRows:
    keys: np.ndarray
    values: np.ndarray
    """One row per key, one column per column of the log."""
    category_texts: pa.Array | None = field(default=None, kw_only=True)
    """The strings of the categorical columns in row-major order, if requested."""

    def compute_subject_indices(self) -> np.ndarray:
        """Return the zero-based subject index of each row."""
        return np.unique(self.keys, return_inverse=True)[1]

    def compute_row_weights(self) -> np.ndarray:
        """Return row weights that sum to 1 for each subject."""
        subject_indices = self.compute_subject_indices()
        return 1 / np.bincount(subject_indices)[subject_indices]


SubjectSample = list[list[NumericRows]]
"""The rows of a bounded sample of subjects, indexed by dataset, then by log."""


def read_batches(
    batches: Iterable[pa.RecordBatch], schema: AuditSchema
) -> Iterator[tuple[int, int, NumericRows, np.ndarray]]:
    """Yield (dataset_index, log_index, rows, subgroup_indices) for each run of rows of one table in `batches`."""
    for batch in batches:
        dataset_indices, log_indices = batch["dataset"].to_numpy(), batch["log"].to_numpy()
        starts = np.flatnonzero(np.diff(dataset_indices, prepend=-1) | np.diff(log_indices, prepend=-1))
        for start, row_count in zip(starts, np.diff(starts, append=len(batch)), strict=True):
            segment, log_index = batch.slice(start, row_count), int(log_indices[start])
            values = (
                segment["values"]
                .flatten()
                .to_numpy(zero_copy_only=False)
                .reshape(row_count, len(schema.columns[log_index]))
            )
            category_texts = segment["category_texts"].flatten() if "category_texts" in segment.schema.names else None
            yield (
                int(dataset_indices[start]),
                log_index,
                NumericRows(segment["key"].to_numpy(), values, category_texts=category_texts),
                segment["subgroup"].to_numpy(),
            )


def read_sample(batches: Iterable[pa.RecordBatch], schema: AuditSchema, dataset_count: int) -> SubjectSample:
    parts = defaultdict(list)
    for dataset_index, log_index, rows, _ in read_batches(batches, schema):
        parts[dataset_index, log_index].append(rows)
    return [
        [
            _concatenate_rows(parts[dataset_index, log_index], column_count)
            for log_index, column_count in enumerate(schema.column_counts)
        ]
        for dataset_index in range(dataset_count)
    ]


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of `values`."""
    digests = np.ones(len(values), np.uint64)
    for column in np.ascontiguousarray(values.T):
        digests = mix_bits(digests ^ np.where(np.isnan(column), np.nan, column + 0.0).view(np.uint64))
    return digests


def mix_bits(words: np.ndarray) -> np.ndarray:
    """Return a hash of each 64-bit integer in `words`. Stored models depend on this exact function."""
    words = (words ^ words >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ words >> np.uint64(29)


def _concatenate_rows(parts: list[NumericRows], column_count: int) -> NumericRows:
    if not parts:
        return NumericRows(np.empty(0, np.int64), np.empty((0, column_count)), category_texts=pa.array([], pa.string()))
    category_texts = (
        None if parts[0].category_texts is None else pa.concat_arrays([part.category_texts for part in parts])
    )
    return NumericRows(
        np.concatenate([p.keys for p in parts]),
        np.concatenate([p.values for p in parts]),
        category_texts=category_texts,
    )
