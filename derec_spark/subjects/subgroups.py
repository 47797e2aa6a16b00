"""Partitions the subjects by the values of one column, so that each subgroup gets its own model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from derec_spark.config.registry import MIN_TRAINING_SUBJECTS
from derec_spark.config.sections import SubgroupConfig
from derec_spark.io import schemas
from derec_spark.io.staging import StagingArea
from derec_spark.io.validation import Logs, find_column
from derec_spark.subjects.counts import SubjectSetSize, count_rows_per_subject
from derec_spark.subjects.splits import HashSplitter
from simpro_spark import Grouped
from simpro_spark.data.limits import MAX_SUBGROUPS
from simpro_spark.data.logs import SUBJECT, Tables, prepare_logs
from simpro_spark.data.schema import Method
from simpro_spark.errors import InputError

GROUP_COLUMN = "group"
REMAINDER_LABEL = "(other)"


@dataclass(frozen=True)
class Subgroups:
    """The subgroups of one column.

    With the method `safe`, a subject belongs to the subgroup of its most frequent value. With `paper`, it belongs to
    the subgroup of each of its values, so subgroups overlap.
    """

    column: str
    """The qualified name, NAME.COLUMN."""
    is_overlapping: bool
    values: Sequence[str]
    """The value of each subgroup as a string, by descending subject count."""
    sizes: Sequence[SubjectSetSize]
    """One entry per value, and a last one if the remaining subjects form their own subgroup."""

    @staticmethod
    def from_logs(
        logs: Logs,
        subjects: DataFrame,
        total_size: SubjectSetSize,
        config: SubgroupConfig,
        method: Method,
        splitter: HashSplitter,
    ) -> "Subgroups":
        """Select the subgroups among `subjects`: rows of `count_rows_per_subject`, whose size is `total_size`."""
        column, listed_values = _parse_subgroup_option(config.subgroup or "", logs)
        is_overlapping = method == "paper"
        subject_values = _select_subject_values(logs, column, is_overlapping)
        if listed_values:
            log, internal_name = find_column(column, logs)
            data_type = log.fields[internal_name].dataType
            subject_values = subject_values.where(
                F.col("value").isin([F.lit(value).try_cast(data_type).cast("string") for value in listed_values])
            )
        eligible_rows = (
            subject_values.join(subjects, SUBJECT)
            .groupBy("value")
            .agg(
                *SubjectSetSize.build_aggregates(len(logs)),
                F.expr(f"count_if(NOT {splitter.is_holdout_sql}) AS trainable"),
            )
            .where(f"trainable >= {MIN_TRAINING_SUBJECTS}")
            .orderBy(F.desc("subjects"), "value")
            .limit(min(config.largest or MAX_SUBGROUPS + 1, MAX_SUBGROUPS + 1))
            .collect()
        )
        _check_subgroup_count(len(eligible_rows), column, len(listed_values))
        sizes = [SubjectSetSize(row.subjects, row.trainable, row.rows) for row in eligible_rows]
        return Subgroups(
            column,
            is_overlapping,
            [row.value for row in eligible_rows],
            sizes if is_overlapping else _add_remainder(sizes, total_size),
        )

    @property
    def labels(self) -> list[str]:
        remainder_label = REMAINDER_LABEL
        while remainder_label in self.values:
            remainder_label = f"({remainder_label})"
        return [*self.values, remainder_label][: len(self.sizes)]

    def build_memberships(self, logs: Logs) -> DataFrame:
        """Return rows of SUBJECT and its subgroup's index as GROUP_COLUMN.

        With disjoint subgroups, the remaining subjects join the largest subgroup if they are too few to train on.
        """
        subject_values = _select_subject_values(logs, self.column, self.is_overlapping)
        if self.is_overlapping:
            return subject_values.select(SUBJECT, self.build_index_column(F.col("value")).alias(GROUP_COLUMN)).dropna()
        all_subjects = count_rows_per_subject(logs).where(f"{SUBJECT} IS NOT NULL")
        remainder_index = len(self.values) if len(self.sizes) > len(self.values) else 0
        index = F.coalesce(self.build_index_column(F.col("value")), F.lit(remainder_index))
        return all_subjects.join(subject_values, SUBJECT, "left").select(SUBJECT, index.alias(GROUP_COLUMN))

    def attach_memberships(self, tables: Tables, key_columns: Mapping[str, str], staging_area: StagingArea) -> Grouped:
        """Return the real or synthetic `tables` with the subgroup label of each subject, for the audit."""
        label = F.get(_build_string_array(self.labels), F.col(GROUP_COLUMN)).alias("subgroup")
        memberships = staging_area.materialize(
            self.build_memberships(prepare_logs(tables, key_columns)).select(SUBJECT, label)
        )
        log_name, _, column_name = self.column.partition(".")
        return Grouped(
            tables,
            memberships,
            (log_name, schemas.get_column(column_name).cast("string")) if self.is_overlapping else None,
        )

    def build_index_column(self, value: Column) -> Column:
        """Return the subgroup index of `value`, or null if that value has no subgroup."""
        position = F.array_position(_build_string_array(self.values), value.cast("string"))
        return (F.nullif(position, F.lit(0)) - 1).cast("int")


def _build_string_array(values: Sequence[str]) -> Column:
    """Return `values` as one JSON literal, which is fast to build and is never parsed as SQL."""
    return F.from_json(F.lit(json.dumps(list(values))), "array<string>")


def _parse_subgroup_option(option: str, logs: Logs) -> tuple[str, list[str]]:
    """Split `option` into NAME.COLUMN and the listed values. The column name may contain an equals sign."""
    columns = [f"{name}.{field.name}" for name, log in logs.items() for field in log.fields.values()]
    column = max((c for c in columns if f"{option}=".startswith(f"{c}=")), key=len, default=option.partition("=")[0])
    find_column(column, logs)
    return column, list(dict.fromkeys(option[len(column) + 1 :].split(","))) if option != column else []


def _select_subject_values(logs: Logs, column: str, is_overlapping: bool) -> DataFrame:
    log, internal_name = find_column(column, logs)
    pairs = log.rows.selectExpr(SUBJECT, f"string({internal_name}) AS value").dropna()
    if is_overlapping:
        return pairs.distinct()
    # A hash breaks ties, so that no value is favored.
    most_frequent = F.expr(f"max_by(value, struct(count, xxhash64(string({SUBJECT}), value))) AS value")
    return pairs.groupBy(SUBJECT, "value").count().groupBy(SUBJECT).agg(most_frequent)


def _add_remainder(sizes: list[SubjectSetSize], total_size: SubjectSetSize) -> list[SubjectSetSize]:
    subgroup_total = SubjectSetSize.sum_sizes(sizes, len(total_size.row_counts))
    row_counts = [
        total_count - subgroup_row_count
        for total_count, subgroup_row_count in zip(total_size.row_counts, subgroup_total.row_counts, strict=True)
    ]
    remainder = SubjectSetSize(
        total_size.subject_count - subgroup_total.subject_count,
        total_size.trainable_count - subgroup_total.trainable_count,
        row_counts,
    )
    if remainder.trainable_count >= MIN_TRAINING_SUBJECTS:
        return [*sizes, remainder]
    return [SubjectSetSize.sum_sizes([sizes[0], remainder], len(row_counts)), *sizes[1:]]


def _check_subgroup_count(subgroup_count: int, column: str, listed_count: int) -> None:
    if not subgroup_count:
        raise InputError(
            f"No {'listed ' if listed_count else ''}value of {column} has the {MIN_TRAINING_SUBJECTS} subjects that a "
            "subgroup needs to train on. Choose other values or another column, or omit --subgroup."
        )
    if subgroup_count > MAX_SUBGROUPS:
        raise InputError(
            f"{column} has more than {MAX_SUBGROUPS:,} subgroups, which is the limit. "
            f"Keep the largest with --largest N, or list some as --subgroup {column}=V1,V2."
        )
