"""Imputes the missing cells of a single table, and samples synthetic rows of it.

Training runs once, in one task. Sampling runs in parallel, and each Spark action produces the same rows.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.config.commands import SingleTableSettings
from derec_spark.config.hints import Kind
from derec_spark.config.limits import MAX_IMPUTATIONS
from derec_spark.runtime.devices import DeviceAllocation
from derec_spark.runtime.errors import translate_spark_errors
from derec_spark.runtime.training_tasks import TASK_COLUMN
from derec_spark.single_table.missing_values import (
    ROW_INDEX_COLUMN,
    SORT_KEY_COLUMN,
    MissingValueCounts,
    build_positional_schema,
)
from derec_spark.single_table.tasks import (
    DRAW_COLUMN,
    FittedTableModel,
    run_imputation_task,
    run_sampling_task,
    run_training_task,
)
from derec_spark.subjects.splits import generate_seed
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from simpro_spark.data.partitioning import repartition_by_index
from simpro_spark.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_TRAINING_ROWS = 300_000
MIN_TASK_ROWS, TARGET_TASK_COUNT, MAX_TASK_CELLS = 2000, 64, 2_000_000


@dataclass(frozen=True)
class ImputationResult:
    table: DataFrame
    summary: str
    warnings: list[str]


@translate_spark_errors()
def impute(table: DataFrame, *, draws: int = 1, kinds: Mapping[str, Kind] | None = None, **settings: Any) -> DataFrame:
    """Return `table` with its null and NaN cells imputed, and all other cells unchanged.

    If `draws` > 1, return that many imputed copies in sequence, numbered from 1 in a last column `draw`. `kinds`
    overrides the inferred kinds of columns.
    """
    result = run_imputation(table, draws, kinds or {}, SingleTableSettings.parse(settings))
    for warning in result.warnings:
        logger.warning(warning)
    return result.table


@translate_spark_errors()
def synthesize_table(
    table: DataFrame, *, rows: int | None = None, kinds: Mapping[str, Kind] | None = None, **settings: Any
) -> DataFrame:
    """Return `rows` synthetic rows with the schema of `table` and no missing cells.

    `rows` defaults to the row count of `table`. The privacy gate does not evaluate the result.
    """
    if rows is not None and rows < 1:
        raise InputError(f"`rows` is {rows}. It must be at least 1.")
    parsed_settings, counts = SingleTableSettings.parse(settings), MissingValueCounts.from_table(table, kinds or {})
    seed = parsed_settings.resolve_seed(generate_seed())
    fitted_model = _fit_table_model(table, counts, kinds or {}, parsed_settings, seed, parsed_settings.steps)
    rows = rows or counts.row_count
    task_count = math.ceil(rows / _get_rows_per_task(rows, len(table.columns), 1))
    sampled_rows = table.sparkSession.range(task_count, numPartitions=task_count).mapInArrow(
        partial(run_sampling_task, fitted_model, rows, task_count),
        build_positional_schema(table.schema),
        profile=fitted_model.devices.build_resource_profile(),
    )
    return sampled_rows.select(_restore_column_names(table.schema))


def run_imputation(
    table: DataFrame,
    imputation_count: int,
    kinds: Mapping[str, Kind],
    settings: SingleTableSettings,
    *,
    is_stored: bool = False,
) -> ImputationResult:
    """Return `imputation_count` imputed copies of `table`, with a summary and warnings.

    If `is_stored`, `table` was read from files, and its rows are ordered by file name.
    """
    if not 1 <= imputation_count <= MAX_IMPUTATIONS:
        raise InputError(f"The number of draws is {imputation_count}. Choose one from 1 to {MAX_IMPUTATIONS}.")
    counts = MissingValueCounts.from_table(table, kinds, is_stored=is_stored)
    # Without a missing cell nothing is sampled, so one training step is enough.
    step_count = settings.steps if any(counts.missing_counts.values()) else 1
    fitted_model = _fit_table_model(table, counts, kinds, settings, settings.resolve_seed(0), step_count)
    rows_per_task = _get_rows_per_task(counts.row_count, len(table.columns), imputation_count)
    task_count = math.ceil(counts.row_count / rows_per_task)
    task_index = F.expr(f"int(pmod({ROW_INDEX_COLUMN} div {rows_per_task}, {task_count}))")
    task_rows = counts.indexed_rows.withColumn(TASK_COLUMN, task_index)
    partitioned_rows = repartition_by_index(task_rows, TASK_COLUMN, task_count)
    schema = build_positional_schema(table.schema).add(SORT_KEY_COLUMN, "long").add(DRAW_COLUMN, "integer")
    imputed_rows = partitioned_rows.mapInArrow(
        partial(run_imputation_task, fitted_model, imputation_count, task_count),
        schema,
        profile=fitted_model.devices.build_resource_profile(),
    )
    # Readers load a table's files in arbitrary order, so only a single partition preserves the row order.
    sorted_rows = imputed_rows.repartition(1).sortWithinPartitions(DRAW_COLUMN, SORT_KEY_COLUMN)
    draw_columns = (
        [F.col(DRAW_COLUMN).alias(_find_unused_name(DRAW_COLUMN, table.columns))] if imputation_count > 1 else []
    )
    imputed_cell_count = sum(
        count for name, count in counts.missing_counts.items() if name not in fitted_model.suppressed_columns
    )
    warnings = [
        f"{name} keeps its missing cells, because each of its values occurs in too few rows."
        for name in fitted_model.suppressed_columns
        if counts.missing_counts[name]
    ]
    warnings += [
        f"{name} has {count:,} cells with a string such as NA, which count as observed. If they are missing values, "
        "convert them to null, as --null-text NA does for CSV."
        for name, count in counts.null_like_counts.items()
        if count
    ]
    return ImputationResult(
        sorted_rows.select(*_restore_column_names(table.schema), *draw_columns),
        f"Filled {imputed_cell_count:,} cells in {counts.row_count:,} rows with MaCoDE, preset {fitted_model.preset}.",
        warnings,
    )


def _fit_table_model(
    table: DataFrame,
    counts: MissingValueCounts,
    kinds: Mapping[str, Kind],
    settings: SingleTableSettings,
    seed: int,
    step_count: int | None,
) -> FittedTableModel:
    devices = DeviceAllocation.from_session(table.sparkSession, settings)
    options = TrainingOptions(seed=seed, steps=step_count, preset=settings.preset)
    max_training_rows = settings.training_rows or DEFAULT_TRAINING_ROWS
    is_selected = F.pmod(F.xxhash64(ROW_INDEX_COLUMN, F.lit(seed)), F.lit(counts.row_count)) < max_training_rows
    training_rows = counts.indexed_rows.where(is_selected).withColumn(TASK_COLUMN, F.lit(0)).repartition(1)
    task_function = partial(run_training_task, table.columns, dict(kinds), devices, options)
    [result_row] = training_rows.mapInArrow(
        task_function, "model binary, preset string, suppressed array<string>", profile=devices.build_resource_profile()
    ).collect()
    sampling_options = SamplingOptions(seed=seed, temperature=settings.temperature)
    return FittedTableModel(
        bytes(result_row.model), result_row.preset, result_row.suppressed, table.columns, devices, sampling_options
    )


def _get_rows_per_task(row_count: int, column_count: int, imputation_count: int) -> int:
    """Return a task size that is independent of the cluster, so that a seed gives the same cells on any cluster."""
    preferred_row_count = max(MIN_TASK_ROWS // imputation_count, row_count // TARGET_TASK_COUNT)
    return max(1, min(preferred_row_count, MAX_TASK_CELLS // column_count))


def _restore_column_names(schema: T.StructType) -> list[Column]:
    return [F.col(f"c{i}").alias(field.name, metadata=field.metadata) for i, field in enumerate(schema)]


def _find_unused_name(name: str, existing_names: list[str]) -> str:
    """Return `name`, prefixed with underscores until it differs from all `existing_names`, ignoring case."""
    return _find_unused_name(f"_{name}", existing_names) if name in map(str.casefold, existing_names) else name
