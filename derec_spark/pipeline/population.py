"""Selects the real subjects that the synthetic logs model, their subgroups, and their training sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from derec_spark.config.registry import MIN_TRAINING_SUBJECTS
from derec_spark.config.sections import SubgroupConfig
from derec_spark.derec.connect import LOG_COLUMN
from derec_spark.io.validation import Logs, find_column, restore_all_column_names
from derec_spark.pipeline.context import RunContext, filter_logs
from derec_spark.subjects.counts import SubjectSetSize, count_rows_per_subject
from derec_spark.subjects.subgroups import GROUP_COLUMN, Subgroups
from simpro_spark.data.limits import check_column_count
from simpro_spark.data.logs import SUBJECT, Tables
from simpro_spark.errors import InputError


@dataclass(frozen=True)
class TrainingPopulation:
    context: RunContext
    logs: Logs
    sizes: Sequence[SubjectSetSize]
    """The size of each subgroup, or only the total size if there are no subgroups."""
    subgroups: Subgroups | None = None

    @staticmethod
    def from_context(context: RunContext, subgroup_config: SubgroupConfig) -> "TrainingPopulation":
        """Select the population of `context`.

        The method `paper` keeps only the subjects that are in every log, and only the rows that match a subgroup.
        """
        check_column_count(context.column_count)
        logs, is_paper_method = context.logs, context.method == "paper"
        total_size = context.subject_counts.compute_size(logs if is_paper_method else ())
        if total_size.trainable_count < MIN_TRAINING_SUBJECTS:
            qualifier = " in every log" if is_paper_method else ""
            raise InputError(
                f"There are {total_size.subject_count} subjects{qualifier}, too few to protect. At least "
                f"{MIN_TRAINING_SUBJECTS} must remain for training after the holdout for the privacy gate is removed."
            )
        has_unshared_subjects = total_size.subject_count < context.subject_counts.compute_size().subject_count
        if not subgroup_config.subgroup and not has_unshared_subjects:
            return TrainingPopulation(context, logs, [total_size])
        with context.staging_area.track_stage("select"):
            subjects, subgroups = count_rows_per_subject(logs), None
            if is_paper_method:
                subjects = subjects.where(" AND ".join(f"n{i} > 0" for i in range(len(logs))))
            if subgroup_config.subgroup:
                subgroups = Subgroups.from_logs(
                    logs, subjects, total_size, subgroup_config, context.method, context.splitter
                )
            if is_paper_method:
                logs = _filter_to_subgroups(logs, subjects, subgroups)
                logs = {
                    name: replace(log, rows=context.staging_area.materialize(log.rows)) for name, log in logs.items()
                }
            return TrainingPopulation(context, logs, subgroups.sizes if subgroups else [total_size], subgroups)

    @property
    def labels(self) -> Sequence[str | None]:
        return self.subgroups.labels if self.subgroups else [None]

    @property
    def sampling_rates(self) -> list[float]:
        """For each subgroup, the fraction of its trainable subjects that its model trains on."""
        return [size.compute_sampling_rate(self.context.max_training_rows) for size in self.sizes]

    def build_training_rows(self) -> DataFrame:
        """Return the stacked training rows, with the subgroup's index as GROUP_COLUMN."""
        rows = self.context.stack_logs(self._sample_trainable_logs(max(self.sampling_rates)))
        if self.subgroups is None:
            return rows.withColumn(GROUP_COLUMN, F.lit(0))
        rows = rows.join(self._get_training_memberships(self.subgroups), SUBJECT)
        if not self.subgroups.is_overlapping:
            return rows
        log, internal_name = find_column(self.subgroups.column, self.logs)
        stacked_schema = self.context.stacked_schemas[log.name]
        value = F.col(stacked_schema.stacked_columns[list(log.fields).index(internal_name)])
        return rows.where(
            (F.col(LOG_COLUMN) != stacked_schema.index)
            | (self.subgroups.build_index_column(value) == F.col(GROUP_COLUMN))
        )

    def get_training_tables(self) -> Tables:
        logs = self._sample_trainable_logs(max(self.sampling_rates))
        if self.subgroups and len(set(self.sampling_rates)) > 1:
            logs = _filter_to_subjects(logs, self._get_training_memberships(self.subgroups))
        return restore_all_column_names(logs)

    def get_trainable_tables(self) -> Tables:
        return restore_all_column_names(self._sample_trainable_logs(1))

    def get_holdout_tables(self) -> Tables:
        return restore_all_column_names(
            filter_logs(self.logs, f"{SUBJECT} IS NOT NULL AND {self.context.splitter.is_holdout_sql}")
        )

    def _sample_trainable_logs(self, sampling_rate: float) -> Logs:
        splitter = self.context.splitter
        is_sampled_sql = splitter.build_training_filter_sql(splitter.compute_rank_limit(sampling_rate))
        return filter_logs(self.logs, f"{SUBJECT} IS NOT NULL AND {is_sampled_sql}")

    def _get_training_memberships(self, subgroups: Subgroups) -> DataFrame:
        splitter = self.context.splitter
        rank_limits = ", ".join(
            f"{splitter.compute_rank_limit(sampling_rate)}L" for sampling_rate in self.sampling_rates
        )
        return subgroups.build_memberships(self.logs).where(
            splitter.build_training_filter_sql(f"get(array({rank_limits}), `{GROUP_COLUMN}`)")
        )


def _filter_to_subgroups(logs: Logs, subjects: DataFrame, subgroups: Subgroups | None) -> Logs:
    if subgroups is not None:
        log, internal_name = find_column(subgroups.column, logs)
        rows = log.rows.where(subgroups.build_index_column(F.col(internal_name)).isNotNull())
        logs, subjects = {**logs, log.name: replace(log, rows=rows)}, subjects.join(rows, SUBJECT, "semi")
    return _filter_to_subjects(logs, subjects)


def _filter_to_subjects(logs: Logs, subjects: DataFrame) -> Logs:
    return {name: replace(log, rows=log.rows.join(subjects, SUBJECT, "semi")) for name, log in logs.items()}
