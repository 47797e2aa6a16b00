"""Runs a chain of Spark-free stages on executors, with a shuffle between them."""

import json
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import BinaryType, IntegerType, StringType, StructType

from simpro_spark.data.partitioning import repartition_by_index
from simpro_spark.execution.blocks import ShuffleRecord, Stage

_MAX_BATCH_BYTES = 8 << 20
_SCHEMA = StructType().add("task", IntegerType()).add("address", StringType()).add("content", BinaryType())
_ARROW_SCHEMA = pa.schema({"task": pa.int32(), "address": pa.string(), "content": pa.binary()})


@dataclass(frozen=True)
class StagePipeline:
    """A lazily evaluated chain of stages. The first reads Arrow batches of rows, and later ones read ShuffleRecords."""

    source: DataFrame
    stage: Stage
    is_single_task: bool
    is_first_stage: bool = True

    def add_stage(self, stage: Stage, task_count: int) -> "StagePipeline":
        if self.is_single_task and task_count == 1:
            # A shuffle between two single tasks would only sort, so fuse the stages.
            previous_stage = self.stage
            return replace(
                self,
                stage=lambda inputs: stage(iter(sorted(previous_stage(inputs), key=lambda record: record.address))),
            )
        records = repartition_by_index(self._build_record_frame(), "task", task_count).sortWithinPartitions("address")
        return StagePipeline(records, stage, task_count == 1, is_first_stage=False)

    def collect_contents(self) -> list[Any]:
        """Run the pipeline and return the final records' contents by address. They are aggregates, never rows."""
        rows = sorted(self._build_record_frame().collect(), key=lambda row: json.loads(row.address))
        return [pickle.loads(row.content) for row in rows]

    def _build_record_frame(self) -> DataFrame:
        stage = self.stage
        if self.is_first_stage:
            return self.source.mapInArrow(lambda batches: _serialize_records(stage(iter(batches))), _SCHEMA)
        return self.source.mapInPandas(
            lambda frames: (b.to_pandas() for b in _serialize_records(stage(_deserialize_records(frames)))), _SCHEMA
        )


def _serialize_records(records: Iterable[ShuffleRecord]) -> Iterator[pa.RecordBatch]:
    buffered_rows: list[dict[str, Any]] = []
    byte_count = 0
    for task_index, address, content in records:
        buffered_rows.append(
            {"task": task_index, "address": json.dumps(address), "content": pickle.dumps(content, protocol=5)}
        )
        byte_count += len(buffered_rows[-1]["content"])
        if byte_count > _MAX_BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(buffered_rows, _ARROW_SCHEMA)
            buffered_rows, byte_count = [], 0
    if buffered_rows:
        yield pa.RecordBatch.from_pylist(buffered_rows, _ARROW_SCHEMA)


def _deserialize_records(frames: Iterable[pd.DataFrame]) -> Iterator[ShuffleRecord]:
    for frame in frames:
        for task_index, address, content in zip(frame["task"], frame["address"], frame["content"], strict=True):
            yield ShuffleRecord(task_index, tuple(json.loads(address)), pickle.loads(content))
