"""Unions the audited datasets into one Spark DataFrame, and runs jobs on it or on a sample of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from math import ceil

import numpy as np
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from simpro_spark.data.limits import MAX_SUBGROUPS
from simpro_spark.data.logs import SparkLog, SubjectColumns, Tables, build_key_text_sql, prepare_logs
from simpro_spark.data.protection import MIN_SUBJECTS
from simpro_spark.data.rows import NO_SUBGROUP, SubjectSample, read_sample
from simpro_spark.data.schema import REAL, SUBJECT, DatasetSizes
from simpro_spark.data.spark_schema import (
    build_audit_schema,
    build_category_text_sql,
    build_values_sql,
    check_compatible_schemas,
)
from simpro_spark.errors import InputError
from simpro_spark.execution.blocks import MAX_BUCKET_CELLS, ShuffleRecord, Stage
from simpro_spark.execution.in_memory import InMemoryAuditInput, TaskCapacityError
from simpro_spark.execution.stage_pipeline import StagePipeline

TARGET_SAMPLE_CELLS = 4_000_000
"""Per dataset. A smaller dataset is used in full."""
MIN_SAMPLE_SUBJECTS = 2000
"""The approximate minimum sample size. If that many subjects have too many rows, their rows are sampled too."""
MAX_TASK_CELLS = 4_000_000


@dataclass(frozen=True)
class Grouped:
    """Logs whose subjects belong to subgroups."""

    tables: Tables
    subgroups: DataFrame
    """Has the columns `subject` and `subgroup`. An unlisted subject counts only in the overall results."""
    rows_by: tuple[str, Column] | None = None
    """A log name and a string column. In that log, a subgroup gets only the rows where the column equals its name."""


AuditDataset = Tables | Grouped


class AuditInput:
    """The real dataset and the datasets to compare with it. The keys of `others` are display names for errors."""

    def __init__(self, real: AuditDataset, others: Mapping[str, AuditDataset], subject: SubjectColumns) -> None:
        self._datasets = [real, *others.values()]
        self._logs = [prepare_logs(get_tables(real), subject)]
        self.schema = build_audit_schema(self._logs[REAL])
        for display_name, dataset in others.items():
            tables = get_tables(dataset)
            if missing_logs := [name for name in self.schema.log_names if name not in tables]:
                raise InputError(
                    f"{display_name} has no table {', '.join(missing_logs)}. It needs one for each real table."
                )
            self._logs.append(prepare_logs({name: tables[name] for name in self.schema.log_names}, subject))
            check_compatible_schemas(self._logs[REAL], self._logs[-1], display_name)

    def run_job[Result](self, job: Callable[["AnyAuditInput"], Result], *, with_category_texts: bool = False) -> Result:
        """Run `job` in a single task if the input fits, and otherwise distributed.

        The attempt reads a bounded row count.
        """
        schema, dataset_count = self.schema, len(self._datasets)
        max_row_count = MAX_TASK_CELLS // (int(self.schema.column_counts.max()) + 1)

        def run_in_memory(batches: Iterator[pa.RecordBatch]) -> Result:
            loaded_batches = list(batches)
            if sum(map(len, loaded_batches)) > max_row_count:
                raise TaskCapacityError
            return job(InMemoryAuditInput(schema, dataset_count, loaded_batches))

        if not self.subgroups:
            with suppress(TaskCapacityError):
                rows = self._rows if with_category_texts else self._rows.drop("category_texts")
                return _run_in_single_task(rows.coalesce(1).limit(max_row_count + 1), run_in_memory)
        return job(self)

    @cached_property
    def sizes(self) -> DatasetSizes:
        log_count = len(self.schema.log_names)
        row_counts = F.expr(
            f"array({', '.join(f'count_if(log = {log_index})' for log_index in range(log_count))}) as row_counts"
        )
        per_subject = (
            self._rows.groupBy("dataset", "key").agg(row_counts).selectExpr("dataset", "posexplode(row_counts)")
        )
        return DatasetSizes.from_histogram(
            per_subject.groupBy("dataset", "pos", "col").count().collect(), len(self._datasets), self.schema
        )

    @cached_property
    def subgroups(self) -> list[str]:
        """The sorted names of the real subgroups. Names are data values, so each needs MIN_SUBJECTS subjects."""
        real = self._datasets[REAL]
        if not isinstance(real, Grouped):
            return []
        members = real.subgroups.selectExpr(SUBJECT, "string(subgroup)").dropna().distinct()
        large_subgroups = members.groupBy("subgroup").count().where(f"count >= {MIN_SUBJECTS}")
        names = large_subgroups.limit(MAX_SUBGROUPS + 2).collect()
        if len(names) > MAX_SUBGROUPS + 1:
            raise InputError(f"The audit supports up to {MAX_SUBGROUPS} subgroups. Select fewer subgroup values.")
        return sorted(name for name, _ in names)

    @property
    def cell_counts(self) -> np.ndarray:
        """The number of cells per dataset, including the key column."""
        return self.sizes.row_counts @ (self.schema.column_counts + 1)

    @property
    def bucket_count(self) -> int:
        return ceil(self.cell_counts.max() / MAX_BUCKET_CELLS)

    @property
    def is_fully_sampled(self) -> bool:
        return bool(self.cell_counts.max() <= TARGET_SAMPLE_CELLS)

    def start_pipeline(self, stage: Stage, *, by_subgroup: bool = False) -> StagePipeline:
        """Return a pipeline whose first `stage` reads all rows, with subgroup indices if `by_subgroup` is set."""
        rows = self._union_tables(self._build_grouped_table) if by_subgroup and self.subgroups else self._rows
        task_count = ceil(self.cell_counts.sum() / MAX_TASK_CELLS)
        return StagePipeline(rows.drop("category_texts").coalesce(task_count), stage, is_single_task=task_count == 1)

    def run_on_sample[Result](
        self,
        function: Callable[[SubjectSample], Result],
        *,
        dataset_indices: Sequence[int] | None = None,
        with_category_texts: bool = False,
    ) -> Result:
        """Run `function` in one task on a sample of subjects that depends only on their keys.

        If `dataset_indices` is given, the other datasets are empty.
        """
        rows = (
            self._sample
            if dataset_indices is None
            else self._sample.where(f"dataset in ({', '.join(map(str, dataset_indices))})")
        )
        rows = rows if with_category_texts else rows.drop("category_texts")
        rows = rows.coalesce(1) if self.is_fully_sampled else rows.repartition(1).sortWithinPartitions("dataset", "log")
        schema, dataset_count = self.schema, len(self._datasets)
        return _run_in_single_task(rows, lambda batches: function(read_sample(batches, schema, dataset_count)))

    @contextmanager
    def cache_sample(self) -> Iterator[None]:
        """Cache the sample for the duration of the context, since each computation of it scans every row."""
        with ExitStack() as stack:
            if not self.is_fully_sampled:
                with suppress(PySparkException):  # Serverless compute has no cache.
                    stack.callback(self._sample.persist().unpersist)
            yield

    @cached_property
    def _sample(self) -> DataFrame:
        if self.is_fully_sampled:
            return self._rows
        cell_counts = np.maximum(self.cell_counts, 1)
        subject_fractions = np.minimum(
            1,
            np.maximum(
                TARGET_SAMPLE_CELLS / cell_counts, MIN_SAMPLE_SUBJECTS / np.maximum(self.sizes.subject_counts, 1)
            ),
        )
        row_fractions = 8 * TARGET_SAMPLE_CELLS / (subject_fractions * cell_counts)
        clauses = [
            f"dataset = {dataset_index} and {_build_sample_filter_sql('key', subject_fractions[dataset_index])}"
            + (
                f" and {_build_sample_filter_sql('key, values', row_fractions[dataset_index])}"
                if row_fractions[dataset_index] < 1
                else ""
            )
            for dataset_index in range(len(cell_counts))
        ]
        return self._rows.where(" or ".join(clauses))

    @cached_property
    def _rows(self) -> DataFrame:
        return self._union_tables(self._build_table)

    def _union_tables(self, build_table: Callable[[int, str], DataFrame]) -> DataFrame:
        tables = (
            build_table(dataset_index, name)
            for dataset_index in range(len(self._datasets))
            for name in self.schema.log_names
        )
        return reduce(lambda first, second: first.union(second), tables)

    def _build_table(self, dataset_index: int, name: str) -> DataFrame:
        log = self._logs[dataset_index][name]
        return self._select_audit_columns(dataset_index, log, log.rows, str(NO_SUBGROUP))

    def _build_grouped_table(self, dataset_index: int, name: str) -> DataFrame:
        grouped, log = self._datasets[dataset_index], self._logs[dataset_index][name]
        if not isinstance(grouped, Grouped):
            return self._build_table(dataset_index, name)
        members = grouped.subgroups.select(SUBJECT, F.col("subgroup").cast("string"))
        table, membership_sql = grouped.tables[name], "true"
        if grouped.rows_by and grouped.rows_by[0] == name:
            table = table.select("*", grouped.rows_by[1].alias("row's subgroup"))
            membership_sql = f"member is null or member = c{len(log.fields)}"
        prepared = prepare_logs({"rows": table, "members": members}, {"rows": log.key, "members": SUBJECT})
        rows = (
            prepared["rows"]
            .rows.join(prepared["members"].rows.toDF(SUBJECT, "member"), SUBJECT, "left")
            .where(membership_sql)
        )
        subgroup_index = F.coalesce(F.array_position(F.lit(self.subgroups), F.col("member")) - 1, F.lit(NO_SUBGROUP))
        return self._select_audit_columns(
            dataset_index, log, rows.withColumn("subgroup_index", subgroup_index), "int(subgroup_index)"
        )

    def _select_audit_columns(self, dataset_index: int, log: SparkLog, rows: DataFrame, subgroup_sql: str) -> DataFrame:
        real = self._logs[REAL][log.name]
        # Hash the key as a string, since its type can differ between datasets.
        key_sql = build_key_text_sql(rows.schema[SUBJECT].dataType)
        return rows.where(f"{key_sql} is not null").selectExpr(
            f"{dataset_index} as dataset",
            f"{self.schema.log_names.index(log.name)} as log",
            f"{subgroup_sql} as subgroup",
            f"xxhash64({key_sql}) as key",
            f"{build_values_sql(real, log)} as values",
            f"{build_category_text_sql(real, log)} as category_texts",
        )


AnyAuditInput = AuditInput | InMemoryAuditInput


def _run_in_single_task[Result](rows: DataFrame, function: Callable[[Iterator[pa.RecordBatch]], Result]) -> Result:
    def run_stage(batches: Iterator[pa.RecordBatch]) -> Iterator[ShuffleRecord]:
        try:
            yield ShuffleRecord(0, (), function(batches))
        except (InputError, TaskCapacityError) as error:
            # Return the error as a value: raised in the task, it would be wrapped in a Java stack trace.
            yield ShuffleRecord(0, (), error)

    [result] = StagePipeline(rows, run_stage, is_single_task=True).collect_contents()
    if isinstance(result, Exception):
        raise result
    return result


def get_tables(dataset: AuditDataset) -> Tables:
    return dataset.tables if isinstance(dataset, Grouped) else dataset


def _build_sample_filter_sql(columns: str, fraction: float) -> str:
    return f"pmod(xxhash64({columns}), {1 << 30}) < {ceil(fraction * (1 << 30))}"
