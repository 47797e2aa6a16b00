"""Runs all stages of a job in one task when the datasets fit in its memory, which saves several Spark jobs."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from simpro_spark.data.rows import SubjectSample, read_sample
from simpro_spark.data.schema import AuditSchema, DatasetSizes
from simpro_spark.execution.blocks import ShuffleRecord, Stage


class TaskCapacityError(Exception):
    """The row count or the task count exceeds what a single task can handle."""


@dataclass(frozen=True)
class InMemoryStagePipeline:
    records: Iterable[ShuffleRecord]
    max_task_count: int

    def add_stage(self, stage: Stage, task_count: int) -> "InMemoryStagePipeline":
        if task_count > self.max_task_count:
            raise TaskCapacityError
        records_by_task = groupby(sorted(self.records, key=lambda record: record[:2]), lambda record: record.task_index)
        return InMemoryStagePipeline(
            [record for _, records in records_by_task for record in stage(records)], self.max_task_count
        )

    def collect_contents(self) -> list[Any]:
        return [record.content for record in sorted(self.records, key=lambda record: record.address)]


@dataclass
class InMemoryAuditInput:
    """Implements the part of the `AuditInput` interface that jobs use."""

    schema: AuditSchema
    dataset_count: int
    batches: Sequence[pa.RecordBatch]
    max_task_count: int = 2
    """One task can do the work of this many in the time that Spark needs to start them."""
    bucket_count: int = 1
    is_fully_sampled: bool = True
    subgroups: Sequence[str] = ()

    @cached_property
    def sizes(self) -> DatasetSizes:
        histogram = []
        for dataset_index, logs in enumerate(self._sample):
            subject_keys, subject_indices = np.unique(np.concatenate([rows.keys for rows in logs]), return_inverse=True)
            for log_index, log_subject_indices in enumerate(
                np.split(subject_indices, np.cumsum([len(rows.keys) for rows in logs])[:-1])
            ):
                frequencies = np.unique(
                    np.bincount(log_subject_indices, minlength=len(subject_keys)), return_counts=True
                )
                histogram += [(dataset_index, log_index, *entry) for entry in zip(*frequencies, strict=True)]
        return DatasetSizes.from_histogram(histogram, self.dataset_count, self.schema)

    def start_pipeline(self, stage: Stage, *, by_subgroup: bool = False) -> InMemoryStagePipeline:
        return InMemoryStagePipeline(stage(iter(self.batches)), self.max_task_count)

    def run_on_sample[Result](
        self,
        function: Callable[[SubjectSample], Result],
        *,
        dataset_indices: Sequence[int] | None = None,
        with_category_texts: bool = False,
    ) -> Result:
        return function(self._sample)

    def cache_sample(self) -> AbstractContextManager[None]:
        return nullcontext()

    @cached_property
    def _sample(self) -> SubjectSample:
        return read_sample(self.batches, self.schema, self.dataset_count)
