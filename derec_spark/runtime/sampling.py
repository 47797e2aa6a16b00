"""Samples rows in chunks on the executors. Chunks depend only on the data, so every cluster gives the same rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import LongType, StructField, StructType

from derec_spark.derec.batch import NormalizedLog
from derec_spark.derec.connect import POSITION_COLUMN, StackedLogSchema, connect_logs, denormalize_log
from derec_spark.runtime.devices import DeviceAllocation
from derec_spark.runtime.errors import wrap_task_errors
from derec_spark.runtime.training_tasks import TASK_COLUMN, StoredModel, load_model, read_task_rows
from derec_spark.subjects.counts import SubjectSetSize
from derec_spark.synthesizers.options import SamplingOptions
from simpro_spark.data.logs import SUBJECT
from simpro_spark.data.partitioning import repartition_by_index

TARGET_CHUNK_ROWS = 250_000
MAX_CHUNK_CELLS = 32_000_000
TARGET_CHUNK_COUNT = 8
TARGET_CHUNK_SUBJECTS = 2048
MAX_ATTEMPTS_PER_ROUND = 32
ATTEMPT_COLUMN = "attempt"


@dataclass(frozen=True)
class SamplingChunk:
    """One sampling task: the new subjects `keys`, sampled from the model that `model_parts` merge into."""

    display_name: str
    model_parts: Sequence[StoredModel]
    keys: range


@dataclass(frozen=True)
class SamplingRound:
    """Round `index` of at most `count` rounds of rejection sampling. Its rows have TASK_COLUMN and ATTEMPT_COLUMN.

    Each round has its own random streams and row ids. After the first, a task samples each of its subjects several
    times, up to a total of `max_subject_count`.
    """

    index: int
    count: int
    max_subject_count: int

    def count_attempts(self, subject_count: int) -> int:
        return min(max(self.max_subject_count // subject_count, 1), MAX_ATTEMPTS_PER_ROUND) if self.index else 1


def compute_rows_per_chunk(row_count: int, subject_count: int, column_count: int) -> int:
    """Return the target number of rows per chunk, for an output of `row_count` rows and `subject_count` subjects.

    A chunk takes one sequential step per row of its longest subject. Larger chunks amortize that cost, so the size
    grows with the total row count and with the rows per subject, up to a memory limit that depends on `column_count`.
    """
    target_row_count = max(
        TARGET_CHUNK_ROWS, row_count // TARGET_CHUNK_COUNT, row_count * TARGET_CHUNK_SUBJECTS // subject_count
    )
    return min(target_row_count, 4 * TARGET_CHUNK_ROWS, MAX_CHUNK_CELLS // column_count)


def compute_subjects_per_chunk(size: SubjectSetSize, column_count: int) -> int:
    """Return the subjects per chunk, rounded down to three significant bits so as to reveal no single subject."""
    row_count = sum(size.row_counts)
    rows_per_chunk = compute_rows_per_chunk(row_count, size.subject_count, column_count)
    subject_count = max(1, rows_per_chunk * size.subject_count // row_count)
    dropped_bits = max(0, subject_count.bit_length() - 3)
    return subject_count >> dropped_bits << dropped_bits


def sample_new_subjects(
    spark: SparkSession,
    chunks: Sequence[SamplingChunk],
    stacked_schemas: Sequence[StackedLogSchema],
    schema: StructType,
    options: SamplingOptions,
    devices: DeviceAllocation,
    sampling_round: SamplingRound | None = None,
    subjects: DataFrame | None = None,
) -> DataFrame:
    """Return stacked rows of new subjects, sampled in one task for each of `chunks`.

    `subjects`, with the columns SUBJECT and TASK_COLUMN, restricts the keys of the chunks.
    """
    output = _TaskOutput(schema, replace(options, chunk_count=len(chunks)), sampling_round)
    task_rows = (
        spark.range(0, len(chunks), 1, len(chunks)).toDF(TASK_COLUMN)
        if subjects is None
        else repartition_by_index(subjects, TASK_COLUMN, len(chunks))
    )
    task_function = partial(_run_sampling_task, chunks, stacked_schemas, output, devices)
    return task_rows.mapInArrow(task_function, output.schema, profile=devices.build_resource_profile())


def sample_conditional_rows(
    condition_rows: DataFrame,
    models: Sequence[StoredModel],
    stacked_schemas: tuple[StackedLogSchema, StackedLogSchema],
    schema: StructType,
    options: SamplingOptions,
    devices: DeviceAllocation,
    sampling_round: SamplingRound | None = None,
    subjects: DataFrame | None = None,
) -> DataFrame:
    """Sample stacked rows of `stacked_schemas[1]`, conditioned on `condition_rows` of `stacked_schemas[0]`.

    `condition_rows` must have a TASK_COLUMN in [0, options.chunk_count). Task t uses `models[t % len(models)]`.
    `subjects`, with the column SUBJECT, restricts the sampled subjects.
    """
    if subjects is not None:
        condition_rows = condition_rows.join(subjects.select(SUBJECT), SUBJECT, "semi")
    output = _TaskOutput(schema, options, sampling_round)
    task_function = partial(_run_conditional_task, models, stacked_schemas, output, devices)
    return repartition_by_index(condition_rows, TASK_COLUMN, options.chunk_count).mapInArrow(
        task_function, output.schema, profile=devices.build_resource_profile()
    )


@dataclass(frozen=True)
class _TaskOutput:
    """What the tasks of one sampling job output, with or without a round of rejection sampling."""

    row_schema: StructType
    options: SamplingOptions
    sampling_round: SamplingRound | None

    @property
    def schema(self) -> StructType:
        round_columns = [TASK_COLUMN, ATTEMPT_COLUMN] if self.sampling_round else []
        return StructType([*self.row_schema, *(StructField(name, LongType()) for name in round_columns)])

    def count_attempts(self, subject_count: int) -> int:
        return self.sampling_round.count_attempts(subject_count) if self.sampling_round else 1

    def build_task_options(self, task_index: int, device: str) -> SamplingOptions:
        index, count = (self.sampling_round.index, self.sampling_round.count) if self.sampling_round else (0, 1)
        task_count = self.options.chunk_count
        return replace(
            self.options, chunk_index=index * task_count + task_index, chunk_count=count * task_count, device=device
        )

    def iter_batches(
        self, keys: pa.Array, log: NormalizedLog, log_schema: StackedLogSchema, task_index: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield `log` as stacked rows. Its subjects are all `keys` for the first attempt, then for the second, etc."""
        attempt_count = self.count_attempts(len(keys))
        attempts = np.arange(attempt_count).repeat(len(keys)).repeat(log.row_counts)
        schema = _convert_to_arrow_schema(self.row_schema)
        for batch in denormalize_log(pa.concat_arrays([keys] * attempt_count), log, log_schema, schema):
            if self.sampling_round is None:
                yield batch
            else:
                yield batch.append_column(TASK_COLUMN, pa.repeat(task_index, len(batch))).append_column(
                    ATTEMPT_COLUMN, pa.array(attempts[batch[POSITION_COLUMN].to_numpy()], pa.int64())
                )


def _convert_to_arrow_schema(schema: StructType) -> pa.Schema:
    # Spark 4.0 assumes UTC for timestamps. Later releases require the `timezone` argument.
    timezone_options = {"timezone": "UTC"} if "timezone" in signature(to_arrow_schema).parameters else {}
    return to_arrow_schema(schema, **timezone_options)  # type: ignore[arg-type]


def _run_sampling_task(
    chunks: Sequence[SamplingChunk],
    stacked_schemas: Sequence[StackedLogSchema],
    output: _TaskOutput,
    devices: DeviceAllocation,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    if (task_input := read_task_rows(batches)) is None:
        return
    task_index, rows = task_input
    chunk = chunks[task_index]
    with wrap_task_errors(f"Sampling {chunk.display_name}"):
        options = output.build_task_options(task_index, devices.acquire_device())
        has_keys = SUBJECT in rows.column_names
        keys = pa.array(
            np.sort(rows[SUBJECT].to_numpy()) if has_keys else chunk.keys.start + np.arange(len(chunk.keys))
        )
        subject_batch = load_model(chunk.model_parts).sample(len(keys) * output.count_attempts(len(keys)), options)
        for stacked_schema in stacked_schemas:
            yield from output.iter_batches(keys, subject_batch[stacked_schema.name], stacked_schema, task_index)


def _run_conditional_task(
    models: Sequence[StoredModel],
    stacked_schemas: tuple[StackedLogSchema, StackedLogSchema],
    output: _TaskOutput,
    devices: DeviceAllocation,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    if (task_input := read_task_rows(batches)) is None:
        return
    (task_index, rows), (recipient, target) = task_input, stacked_schemas
    with wrap_task_errors(f"Sampling {target.name} for {recipient.name}"):
        options = output.build_task_options(task_index, devices.acquire_device())
        keys, condition_batch = connect_logs(rows, [recipient])
        condition_log = _tile_log(condition_batch[recipient.name], output.count_attempts(len(keys)))
        model = load_model([models[task_index % len(models)]])
        sampled = model.sample_conditional({recipient.name: condition_log}, options)
        yield from output.iter_batches(keys, sampled[target.name], target, task_index)


def _tile_log(log: NormalizedLog, count: int) -> NormalizedLog:
    """Return `count` consecutive copies of all subjects of `log`."""
    parent, child = (pa.concat_tables([table] * count) for table in (log.parent, log.child))
    return NormalizedLog(parent, np.tile(log.row_counts, count), child)
