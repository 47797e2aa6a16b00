"""Trains, imputes and samples a single table in Spark tasks. Its columns are passed as c0, c1, ..."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from derec_spark.config.hints import Kind
from derec_spark.runtime.devices import DeviceAllocation
from derec_spark.runtime.errors import wrap_task_errors
from derec_spark.runtime.training_tasks import read_task_rows
from derec_spark.single_table.missing_values import SORT_KEY_COLUMN
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions

DRAW_COLUMN = "draw"


@dataclass(frozen=True)
class FittedTableModel:
    """The serialized model and the settings that the imputation and sampling tasks need."""

    model_bytes: bytes
    preset: str
    suppressed_columns: list[str]
    """The columns in which value protection suppresses every value."""
    column_names: list[str]
    devices: DeviceAllocation
    sampling_options: SamplingOptions


def run_training_task(
    column_names: list[str],
    kinds: Mapping[str, Kind],
    devices: DeviceAllocation,
    options: TrainingOptions,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Fit MaCoDE to `batches`, and yield one row with the serialized model, its preset and its suppressed columns."""
    _, rows, _ = _collect_sorted_rows(batches, column_names)
    with wrap_task_errors("Training MaCoDE"):
        from derec_spark.synthesizers.baselines.macode.table_model import MacodeTableModel

        model = MacodeTableModel.fit(rows, replace(options, device=devices.acquire_device()), kinds)
        suppressed_columns = pa.array([model.suppressed_columns], pa.list_(pa.string()))
        yield pa.record_batch(
            {"model": [model.to_bytes()], "preset": [model.metadata.preset], "suppressed": suppressed_columns}
        )


def run_imputation_task(
    fitted_model: FittedTableModel, imputation_count: int, task_count: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield `imputation_count` imputed copies of `batches`, with SORT_KEY_COLUMN and DRAW_COLUMN appended."""
    task_index, rows, sort_keys = _collect_sorted_rows(batches, fitted_model.column_names)
    with wrap_task_errors("Imputing"):
        from derec_spark.synthesizers.baselines.macode.table_model import MacodeTableModel

        model, device = MacodeTableModel.from_bytes(fitted_model.model_bytes), fitted_model.devices.acquire_device()
        for imputation_index in range(imputation_count if len(rows) else 0):
            options = replace(
                fitted_model.sampling_options,
                chunk_index=imputation_index * task_count + task_index,
                chunk_count=imputation_count * task_count,
                device=device,
            )
            draw_numbers = pa.array(np.full(len(rows), imputation_index + 1, np.int32))
            imputed_rows = _rename_by_position(model.impute(rows, options))
            imputed_rows = imputed_rows.append_column(SORT_KEY_COLUMN, sort_keys)
            yield from imputed_rows.append_column(DRAW_COLUMN, draw_numbers).to_batches()


def run_sampling_task(
    fitted_model: FittedTableModel, row_count: int, task_count: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield the synthetic rows of each chunk index in `batches`. The `task_count` chunks total `row_count` rows."""
    chunk_indices = [chunk_index for batch in batches for chunk_index in batch["id"].to_pylist()]
    with wrap_task_errors("Sampling rows"):
        from derec_spark.synthesizers.baselines.macode.table_model import MacodeTableModel

        model, device = MacodeTableModel.from_bytes(fitted_model.model_bytes), fitted_model.devices.acquire_device()
        for chunk_index in chunk_indices:
            options = replace(
                fitted_model.sampling_options, chunk_index=chunk_index, chunk_count=task_count, device=device
            )
            chunk_row_count = len(range(chunk_index, row_count, task_count))
            yield from _rename_by_position(model.sample(chunk_row_count, options)).to_batches()


def _collect_sorted_rows(
    batches: Iterator[pa.RecordBatch], column_names: list[str]
) -> tuple[int, pa.Table, pa.ChunkedArray | None]:
    """Return the task index, the rows of `batches` sorted and renamed to `column_names`, and their sort keys."""
    if (task_input := read_task_rows(batches)) is None:
        return 0, pa.table({}), None
    task_index, rows = task_input
    rows = rows.sort_by(SORT_KEY_COLUMN)
    return task_index, rows.select(range(len(column_names))).rename_columns(column_names), rows[SORT_KEY_COLUMN]


def _rename_by_position(rows: pa.Table) -> pa.Table:
    return rows.rename_columns([f"c{i}" for i in range(rows.num_columns)])
