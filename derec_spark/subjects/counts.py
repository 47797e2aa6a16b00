"""Counts subjects and their rows by log membership, fold and holdout percentile, in one Spark job."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import ceil

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from derec_spark.config.limits import MAX_ROWS_PER_SUBJECT
from derec_spark.config.sections import MAX_HOLDOUT_PERCENT
from derec_spark.io.validation import Logs
from derec_spark.subjects.keys import count_key_digits
from derec_spark.subjects.splits import HashSplitter
from simpro_spark.data.logs import SUBJECT
from simpro_spark.data.protection import MIN_SUBJECTS
from simpro_spark.errors import InputError

MIN_SAMPLED_SUBJECTS = 200
"""The minimum expected number of subjects in a training sample, even if they exceed the row limit."""
MIN_HOLDOUT_SUBJECTS = 5


@dataclass(frozen=True)
class HoldoutPolicy:
    """Limits on the holdout size. No model trains on held-out subjects, so it is only as large as the gate needs."""

    default_percent: int
    target_subject_count: int
    """The percentage is lowered if it would hold out more than this many shared subjects (those in several logs)."""
    max_percent: int = MAX_HOLDOUT_PERCENT
    """The percentage is raised, up to this value, until MIN_HOLDOUT_SUBJECTS shared subjects are held out."""


@dataclass(frozen=True)
class SubjectSetSize:
    """The subject and row counts of a set of subjects."""

    subject_count: int
    trainable_count: int
    """The number of subjects that are not held out."""
    row_counts: Sequence[int]
    """The row count of each log, counting at most MAX_ROWS_PER_SUBJECT per subject."""

    @staticmethod
    def build_aggregates(log_count: int) -> list[Column]:
        """Return the aggregates `subjects` and `rows` over the result of `count_rows_per_subject`."""
        row_sums_sql = ", ".join(f"sum(least(n{i}, {MAX_ROWS_PER_SUBJECT}))" for i in range(log_count))
        return [F.expr("count(*) AS subjects"), F.expr(f"array({row_sums_sql}) AS rows")]

    @staticmethod
    def sum_sizes(sizes: Sequence["SubjectSetSize"], log_count: int) -> "SubjectSetSize":
        row_counts = [sum(size.row_counts[i] for size in sizes) for i in range(log_count)]
        return SubjectSetSize(
            sum(size.subject_count for size in sizes), sum(size.trainable_count for size in sizes), row_counts
        )

    def compute_sampling_rate(self, max_training_rows: int) -> float:
        """Return the fraction of trainable subjects to sample for at most about `max_training_rows` rows per log."""
        if not self.trainable_count:
            return 1.0
        bounded_rate = max_training_rows * self.subject_count / (max(self.row_counts) * self.trainable_count)
        return min(1.0, max(bounded_rate, MIN_SAMPLED_SUBJECTS / self.trainable_count))


@dataclass(frozen=True)
class SubjectCounts:
    log_names: Sequence[str]
    strata: Sequence[Row]
    """Counts grouped by log membership, fold, hash rank percentile and number of key digits."""
    null_key_counts: dict[str, int]
    """The number of rows with a null key, by log name."""
    splitter: HashSplitter

    @staticmethod
    def from_logs(logs: Logs, splitter: HashSplitter, fold_count: int) -> "SubjectCounts":
        """Count the subjects of `logs`. Raise InputError if a log is empty or shares no subject with another."""
        count_columns = [f"n{i}" for i in range(len(logs))]
        strata = (
            count_rows_per_subject(logs)
            .groupBy(
                F.expr(f"{SUBJECT} IS NULL AS is_null_key"),
                F.expr(f"array({', '.join(f'{n} > 0' for n in count_columns)}) AS is_in_log"),
                F.expr(f"{splitter.build_fold_sql(fold_count)} AS fold"),
                F.expr(f"least({splitter.percentile_sql}, {MAX_HOLDOUT_PERCENT}) AS percentile"),
                count_key_digits(logs).alias("key_digit_count"),
            )
            .agg(
                *SubjectSetSize.build_aggregates(len(logs)),
                F.expr(f"array({', '.join(f'sum({n})' for n in count_columns)}) AS uncapped_row_counts"),
                F.expr(f"count_if(greatest({', '.join(count_columns)}) > {MAX_ROWS_PER_SUBJECT}) AS oversized_count"),
            )
            .collect()
        )
        null_key_counts = {
            name: sum(stratum.uncapped_row_counts[i] for stratum in strata if stratum.is_null_key)
            for i, name in enumerate(logs)
        }
        counts = SubjectCounts(
            list(logs), [stratum for stratum in strata if not stratum.is_null_key], null_key_counts, splitter
        )
        counts._validate_overlap()
        return counts

    def apply_holdout(self, policy: HoldoutPolicy, requested_percent: int | None) -> "SubjectCounts":
        """Return a copy that holds out `requested_percent` of the subjects or, if None, what `policy` gives.

        The gate needs held-out subjects, so the percentage is raised while it selects fewer than MIN_HOLDOUT_SUBJECTS.
        """
        shared_strata = [stratum for stratum in self.strata if sum(stratum.is_in_log) > 1]
        percent = requested_percent or min(
            policy.default_percent,
            ceil(100 * policy.target_subject_count / sum(stratum.subjects for stratum in shared_strata)),
        )
        for strata, max_percent in ((shared_strata, policy.max_percent), (self.strata, MAX_HOLDOUT_PERCENT)):
            while (
                percent < max_percent
                and sum(candidate.subjects for candidate in strata if candidate.percentile < percent)
                < MIN_HOLDOUT_SUBJECTS
            ):
                percent += 1
        return replace(self, splitter=replace(self.splitter, holdout_percent=percent))

    @property
    def oversized_subject_count(self) -> int:
        """The number of subjects with more than MAX_ROWS_PER_SUBJECT rows in some log."""
        return sum(stratum.oversized_count for stratum in self.strata)

    @property
    def top_key_digit_counts(self) -> list[int]:
        """The numbers of digits of the MIN_SUBJECTS largest keys, in descending order. See `count_key_digits`."""
        digit_counts = (
            stratum.key_digit_count for stratum in self.strata for _ in range(min(stratum.subjects, MIN_SUBJECTS))
        )
        return sorted(digit_counts, reverse=True)[:MIN_SUBJECTS]

    def count_rows(self, log_name: str) -> int:
        return sum(stratum.uncapped_row_counts[self.log_names.index(log_name)] for stratum in self.strata)

    def compute_size(
        self, required_logs: Collection[str] = (), *, excluded_fold: tuple[int, int] | None = None
    ) -> SubjectSetSize:
        """Return the size of the set of subjects that are in all `required_logs` and not in `excluded_fold`.

        `excluded_fold` is (fold index, fold count). Its count must divide the `fold_count` passed to `from_logs`.
        """
        sizes = [
            SubjectSetSize(
                stratum.subjects, stratum.subjects * (stratum.percentile >= self.splitter.holdout_percent), stratum.rows
            )
            for stratum in self.strata
            if (not excluded_fold or stratum.fold % excluded_fold[1] != excluded_fold[0])
            and all(stratum.is_in_log[self.log_names.index(log_name)] for log_name in required_logs)
        ]
        return SubjectSetSize.sum_sizes(sizes, len(self.log_names))

    def _validate_overlap(self) -> None:
        for name in self.log_names:
            if not self.count_rows(name):
                problem = (
                    "has a null subject key in every row. Check --subject"
                    if self.null_key_counts[name]
                    else "is empty. Check its location"
                )
                raise InputError(f"Table {name} {problem}.")
        for name in self.log_names:
            if not any(self.compute_size([name, other]).subject_count for other in self.log_names if other != name):
                raise InputError(
                    f"Table {name} shares no subject with another table. "
                    "Check that --subject names the same identifier in each table, in the same format."
                )


def count_rows_per_subject(logs: Logs) -> DataFrame:
    """Return one row per subject, with its row count in the first of `logs` as n0, in the second as n1, and so on."""
    keys = (log.rows.selectExpr(SUBJECT, f"{i} AS log") for i, log in enumerate(logs.values()))
    count_columns = (F.expr(f"count_if(log = {i}) AS n{i}") for i in range(len(logs)))
    return reduce(DataFrame.union, keys).groupBy(SUBJECT).agg(*count_columns)
