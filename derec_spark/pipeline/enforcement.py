"""Samples rows that satisfy the hints `formulas` and `checks`, without breaking a rule of the model.

Only Spark can evaluate these hints, so they are enforced after sampling, in two steps:

1. Repair. A row that violates a check takes the check's columns, and those that rules link to them, from a donor: a
   valid row of the same subject. This keeps the subject's row count, and nearly always finds a donor in a long log.
2. Rejection. A subject that still has a violation is sampled again in the next round, in all logs. Of its valid
   attempts, the one with the closest row count is accepted, which limits the bias toward short logs.

Neither step uses another subject's rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from derec_spark.derec.connect import LOG_COLUMN, POSITION_COLUMN, StackedLogSchema
from derec_spark.io.expressions import evaluate_expressions, translate_evaluation_errors
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline.declarations import VIOLATION_COLUMN, RowDeclarations
from derec_spark.runtime.sampling import ATTEMPT_COLUMN, SamplingRound
from derec_spark.runtime.training_tasks import TASK_COLUMN, StoredModel, load_model
from simpro_spark.data.logs import SUBJECT
from simpro_spark.errors import InputError

if TYPE_CHECKING:
    from derec_spark.constraints.column_links import ColumnLinks
    from derec_spark.constraints.structure import BatchStructure

MAX_ROUNDS = 8
DONOR_COUNT = 3
"""The number of donors that are tried. A donor can fail if a check also reads a column that cannot be copied."""

_IS_IN_LOG, _DONOR = "is_in_log", "donor"
_TARGET_SIZE, _RANK, _BEST_RANK = "target_size", "rank", "best_rank"

RoundSampler = Callable[[SamplingRound | None, DataFrame | None], DataFrame]
"""Returns the stacked rows of one round, for the subjects in a DataFrame or for all."""


@dataclass(frozen=True, order=True)
class _Repair:
    """Checks that share their donors, so that the query plan does not grow with each check."""

    check_indices: tuple[int, ...]
    matched_columns: tuple[str, ...]
    """The columns in which a donor must equal the row."""
    donor_count: int


_CopyingTasks = dict[tuple[int, str], list[int]]
"""By check index and column, the tasks in whose rows a violation of the check replaces the column."""


@dataclass(frozen=True)
class _DeclaredLog:
    schema: StackedLogSchema
    declarations: RowDeclarations
    task_links: list[tuple[list[int], "ColumnLinks"]]
    """For each model, the indices of the tasks that sample it, and the links between its columns of this log."""

    @property
    def names(self) -> dict[str, str]:
        return dict(zip(self.schema.columns, self.schema.stacked_columns, strict=True))

    def enforce(self, rows: DataFrame) -> DataFrame:
        """Compute the formulas, repair the violations of checks, and mark the rest in VIOLATION_COLUMN."""
        rows = rows.withColumn(_IS_IN_LOG, F.col(LOG_COLUMN) == self.schema.index)
        rows = self.declarations.compute_formulas(rows, self.names, _IS_IN_LOG)
        repairs = self._plan_repairs()
        for repair in sorted(repairs):
            for donor_index in range(repair.donor_count):
                rows = self._copy_donor_cells(rows, repair, repairs[repair], donor_index)
        return self.declarations.mark_violations(rows, self.names, _IS_IN_LOG).drop(_IS_IN_LOG)

    def _plan_repairs(self) -> dict[_Repair, _CopyingTasks]:
        """A task's repairs depend on its own model alone, because another fold's model has trained on its subjects."""
        inputs = list(map(self.declarations.list_sampled_inputs, self.declarations.check_expressions))
        repairs: dict[_Repair, _CopyingTasks] = {}
        for task_indices, links in self.task_links:
            groups: dict[tuple[str, ...], dict[int, set[str]]] = {}
            for i, (copied_columns, matched_columns) in enumerate(map(links.find_copied_columns, inputs)):
                if copied_columns:
                    groups.setdefault(tuple(sorted(matched_columns)), {})[i] = copied_columns
            for matched_names, columns_by_check in groups.items():
                can_fail = any(inputs[i] & links.fixed_columns - {*matched_names} for i in columns_by_check)
                repair = _Repair(tuple(columns_by_check), matched_names, DONOR_COUNT if can_fail else 1)
                for i, columns in columns_by_check.items():
                    for column in sorted(columns):
                        repairs.setdefault(repair, {}).setdefault((i, column), []).extend(task_indices)
        return repairs

    def _copy_donor_cells(
        self, rows: DataFrame, repair: _Repair, copying_tasks: _CopyingTasks, donor_index: int
    ) -> DataFrame:
        """Copy the columns of the checks of `repair` that a row violates, from a row that violates none of them."""
        checks, names = [self.declarations.check_expressions[i] for i in repair.check_indices], self.names
        rows, value_columns = evaluate_expressions(rows, checks, names, _IS_IN_LOG)
        violations = [F.col(column).eqNullSafe(False) for column in value_columns]
        copy_conditions: dict[str, list[Column]] = {}
        for (i, column), task_indices in copying_tasks.items():
            is_copied = violations[repair.check_indices.index(i)] & F.col(TASK_COLUMN).isin(task_indices)
            copy_conditions.setdefault(names[column], []).append(is_copied)
        matched_values = [names[column] for column in repair.matched_columns]
        # The donor is the preceding valid row in a pseudorandom order, so that a repair adds no serial correlation.
        window = Window.partitionBy(SUBJECT, ATTEMPT_COLUMN, LOG_COLUMN, *matched_values).orderBy(
            F.xxhash64(POSITION_COLUMN, F.lit(donor_index)), POSITION_COLUMN
        )
        cells = F.when(~_is_any_true(violations), F.struct(*copy_conditions))
        donors = (
            F.last(cells, ignorenulls=True).over(window.rowsBetween(Window.unboundedPreceding, end))
            for end in (Window.currentRow, Window.unboundedFollowing)
        )
        donor = F.col(_DONOR)
        values = {
            column: F.when(donor.isNotNull() & _is_any_true(conditions), donor[column]).otherwise(F.col(column))
            for column, conditions in copy_conditions.items()
        }
        rows = rows.withColumn(_DONOR, F.coalesce(*donors)).withColumns(values).drop(_DONOR, *value_columns)
        return self.declarations.compute_formulas(rows, self.names, _IS_IN_LOG)


def sample_declared_rows(
    sample_round: RoundSampler,
    declared_logs: Sequence[tuple[StackedLogSchema, RowDeclarations]],
    task_models: Sequence[Sequence[StoredModel]],
    subjects_per_chunk: int,
    staging_area: StagingArea,
) -> DataFrame:
    """Return materialized stacked rows that satisfy the declarations, or raise InputError.

    `task_models` has the model parts of each sampling task. Without `declared_logs`, the rows are sampled once.
    """
    if not declared_logs:
        return staging_area.materialize(sample_round(None, None))
    logs, accepted_rows, subjects = _load_column_links(declared_logs, task_models), [], None
    for round_index in range(MAX_ROUNDS):
        sampled_rows = sample_round(SamplingRound(round_index, MAX_ROUNDS, subjects_per_chunk), subjects)
        rows = _select_best_attempts(reduce(lambda rows, log: log.enforce(rows), logs, sampled_rows), subjects)
        with translate_evaluation_errors("a synthetic row"):
            rows = staging_area.materialize(rows)
            violations = _count_violations(rows, staging_area)
            is_complete = violations.isEmpty()
        output_columns = [column for column in sampled_rows.columns if column not in (TASK_COLUMN, ATTEMPT_COLUMN)]
        accepted_rows.append(rows.where(~F.col(_RANK).is_rejected).select(output_columns))
        if is_complete:
            return reduce(lambda left, right: left.union(right), accepted_rows)
        subjects = violations.select(SUBJECT, TASK_COLUMN, _TARGET_SIZE).distinct()
    raise _build_sampling_error(violations, logs)


def _load_column_links(
    declared_logs: Sequence[tuple[StackedLogSchema, RowDeclarations]], task_models: Sequence[Sequence[StoredModel]]
) -> list[_DeclaredLog]:
    from derec_spark.constraints.column_links import find_column_links
    from derec_spark.constraints.table_sequence import get_entities_name

    tasks_by_model: dict[tuple[StoredModel, ...], list[int]] = {}
    for task_index, model_parts in enumerate(task_models):
        tasks_by_model.setdefault(tuple(model_parts), []).append(task_index)
    logs = [_DeclaredLog(schema, declarations, []) for schema, declarations in declared_logs]
    for model_parts, task_indices in tasks_by_model.items():
        metadata = load_model(model_parts).metadata
        synthesizer = metadata.synthesizer
        plans = {name: table_model.plan for name, table_model in synthesizer.table_models.items()}
        plans |= {get_entities_name(name): entities.model.plan for name, entities in synthesizer.entity_models.items()}
        for log in logs:
            _reject_formulas_for_join_keys(log.declarations, metadata.structure)
            links = find_column_links(log.schema.name, metadata.structure, metadata.encoders, plans)
            log.task_links.append((task_indices, links))
    return logs


def _reject_formulas_for_join_keys(declarations: RowDeclarations, structure: "BatchStructure") -> None:
    for name, log in structure.logs.items():
        if key := log.foreign_key:
            for log_name, column in (name, key.column), (key.referenced_log, key.referenced_column):
                if log_name == declarations.log_name and column in declarations.formulas:
                    raise InputError(
                        f"`formulas` cannot compute {log_name}.{column}, because a foreign key joins on it. "
                        "Remove the formula, or set `references: {}` in the configuration."
                    )


def _select_best_attempts(rows: DataFrame, subjects: DataFrame | None) -> DataFrame:
    """Keep each subject's best attempt. `subjects` has the row counts of the first round, and is None in that round."""
    attempt = Window.partitionBy(SUBJECT, ATTEMPT_COLUMN)
    size, is_rejected = F.count("*").over(attempt), F.count(VIOLATION_COLUMN).over(attempt) > 0
    rows = rows.withColumn(_TARGET_SIZE, size) if subjects is None else rows.join(subjects.drop(TASK_COLUMN), SUBJECT)
    rank = F.struct(
        is_rejected.alias("is_rejected"), F.abs(size - F.col(_TARGET_SIZE)).alias("distance"), ATTEMPT_COLUMN
    )
    rows = rows.withColumn(_RANK, rank).withColumn(_BEST_RANK, F.min(_RANK).over(Window.partitionBy(SUBJECT)))
    rows = rows.where(F.col(_RANK) == F.col(_BEST_RANK)).drop(_BEST_RANK)
    return rows.sortWithinPartitions(SUBJECT, LOG_COLUMN, POSITION_COLUMN)


def _count_violations(rows: DataFrame, staging_area: StagingArea) -> DataFrame:
    """Return the number of `rows` for each subject and violated declaration, without a dependency on sampling."""
    violating_rows = rows.where(F.col(VIOLATION_COLUMN).isNotNull())
    counts = violating_rows.groupBy(SUBJECT, TASK_COLUMN, _TARGET_SIZE, LOG_COLUMN, VIOLATION_COLUMN).count()
    # Without a staging directory `rows` is lazy, and each round would repeat all earlier ones.
    return counts if staging_area.directory else rows.sparkSession.createDataFrame(counts.toArrow(), counts.schema)


def _build_sampling_error(violations: DataFrame, logs: Sequence[_DeclaredLog]) -> InputError:
    totals = violations.groupBy(LOG_COLUMN, VIOLATION_COLUMN).sum("count").collect()
    log_index, index, row_count = min(totals)
    declarations = next(log.declarations for log in logs if log.schema.index == log_index)
    return InputError(
        f"{declarations.display_names[index]} is still violated by {row_count:,} synthetic rows after {MAX_ROUNDS} "
        "rounds of sampling. Train for more steps, lower the temperature, or declare the rule with another hint."
    )


def _is_any_true(predicates: Sequence[Column]) -> Column:
    return F.greatest(F.lit(False), *predicates)
