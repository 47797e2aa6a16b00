"""Trains each model in its own Spark task, scheduling the largest first."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from derec_spark.derec.connect import StackedLogSchema, connect_logs
from derec_spark.io import storage
from derec_spark.runtime.devices import DeviceAllocation, get_assigned_gpu
from derec_spark.runtime.errors import wrap_task_errors
from derec_spark.subjects.subgroups import GROUP_COLUMN
from derec_spark.synthesizers.options import TrainingOptions
from simpro_spark.data.partitioning import repartition_by_index
from simpro_spark.errors import DerecError, InputError

if TYPE_CHECKING:
    from derec_spark.synthesizers.model import TrainedModel

TASK_COLUMN = "task"

StoredModel = bytes | str
"""A serialized model, or the location of its file."""


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """The specification of one model. Its repr is hashed into the name of the staged model file."""

    display_name: str
    group_index: int
    """The model trains on the rows that have this value in GROUP_COLUMN."""
    stacked_schemas: Sequence[StackedLogSchema]
    options: TrainingOptions
    sampled_logs: Sequence[str] | None = None
    """The logs that the model samples. None means all."""
    subject_count: int
    """The number of real subjects that the model represents."""
    row_count: int
    """The approximate number of training rows, which determines the scheduling order."""


@dataclass(frozen=True, kw_only=True)
class TrainingMetadata:
    """A model's entry in run.json. The field names are its keys."""

    title: str
    synthesizer: str
    subjects_like: int
    preset: str | None
    notes: list[str]
    device: str
    gpu: str | None
    task: int
    resumed: bool
    seconds: float


@dataclass(frozen=True)
class TrainingResult:
    model: StoredModel
    metadata: TrainingMetadata


def run_training_tasks(
    rows: DataFrame,
    tasks: Sequence[TrainingTask],
    devices: DeviceAllocation,
    model_directory: str | None,
    input_fingerprint: str,
) -> list[TrainingResult]:
    """Run `tasks` in one Spark job on the stacked `rows`, which have GROUP_COLUMN. Return results in task order.

    With a `model_directory`, each task saves its model there, and a later run with the same task and
    `input_fingerprint` loads it instead of training.
    """
    order = sorted(range(len(tasks)), key=lambda i: -tasks[i].row_count)
    tasks_by_group: list[list[int]] = [[] for _ in range(1 + max(task.group_index for task in tasks))]
    for task_index, i in enumerate(order):
        tasks_by_group[tasks[i].group_index].append(task_index)
    task_lookup = F.from_json(F.lit(json.dumps(tasks_by_group)), "array<array<int>>")
    partitioned_rows = repartition_by_index(
        rows.withColumn(TASK_COLUMN, F.explode(F.get(task_lookup, F.col(GROUP_COLUMN)))), TASK_COLUMN, len(tasks)
    )
    task_function = partial(_run_training_task, [tasks[i] for i in order], devices, model_directory, input_fingerprint)
    result_rows = partitioned_rows.mapInArrow(
        task_function, "metadata string, content binary", profile=devices.build_resource_profile()
    ).collect()
    results = {}
    for row in result_rows:
        metadata = TrainingMetadata(**json.loads(row.metadata))
        i = order[metadata.task]
        results[i] = TrainingResult(
            _get_model_path(model_directory, tasks[i], input_fingerprint) if model_directory else bytes(row.content),
            metadata,
        )
    if missing := [task.display_name for i, task in enumerate(tasks) if i not in results]:
        raise DerecError(f"Training {missing[0]} received no rows. The input must have the same rows on every read.")
    return [results[i] for i in range(len(tasks))]


def read_task_rows(batches: Iterator[pa.RecordBatch]) -> tuple[int, pa.Table] | None:
    """Return the task index and all rows of a task's `batches`, or None if there are none."""
    if not (batch_list := list(batches)):
        return None
    rows = pa.Table.from_batches(batch_list)
    # The unpacking fails if a partition mixes tasks, which would train a model on subjects that it must not see.
    [task_index] = rows[TASK_COLUMN].unique().to_pylist()
    return task_index, rows


def load_model(parts: Sequence[StoredModel]) -> "TrainedModel":
    """Load `parts`, which separate tasks trained, and merge them into one model."""
    from derec_spark.synthesizers.model import TrainedModel, merge_models

    return merge_models([TrainedModel.from_bytes(read_model_bytes(part)) for part in parts])


def read_model_bytes(model: StoredModel) -> bytes:
    return storage.read_bytes(model) if isinstance(model, str) else model


def _run_training_task(
    tasks: Sequence[TrainingTask],
    devices: DeviceAllocation,
    model_directory: str | None,
    input_fingerprint: str,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    if (task_input := read_task_rows(batches)) is None:
        return
    (task_index, rows), start_time = task_input, time.monotonic()
    task = tasks[task_index]
    with wrap_task_errors(f"Training {task.display_name}"):
        from derec_spark.synthesizers.model import train_model

        device = devices.acquire_device()
        location = model_directory and _get_model_path(model_directory, task, input_fingerprint)
        model = _load_staged_model(location) if location else None
        is_resumed = model is not None
        if model is None:
            model = train_model(
                connect_logs(rows, task.stacked_schemas)[1],
                replace(task.options, device=device),
                sampled_logs=task.sampled_logs,
            )
            if location:
                storage.write_bytes(location, model.to_bytes())
        metadata = TrainingMetadata(
            title=task.display_name,
            synthesizer=task.options.synthesizer,
            subjects_like=model.get_equivalent_subject_count(task.subject_count),
            preset=model.preset,
            notes=model.notes,
            device=device,
            gpu=get_assigned_gpu(),
            task=task_index,
            resumed=is_resumed,
            seconds=round(time.monotonic() - start_time, 1),
        )
        yield pa.record_batch(
            {"metadata": [json.dumps(asdict(metadata))], "content": [b"" if model_directory else model.to_bytes()]}
        )


def _load_staged_model(location: str) -> "TrainedModel | None":
    """Return the model that an interrupted run staged at `location`, or None if it is missing or corrupt."""
    with suppress(FileNotFoundError, InputError):
        return load_model([location])
    return None


def _get_model_path(model_directory: str, task: TrainingTask, input_fingerprint: str) -> str:
    return f"{model_directory}/{sha256(f'{task!r} {input_fingerprint}'.encode()).hexdigest()[:32]}.safetensors"
