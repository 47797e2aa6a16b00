"""The validated logs of a run, with the counts and inferences that all later stages share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession

from derec_spark.config.hints import Hints
from derec_spark.config.sections import DetectConfig, InputConfig, SplitConfig
from derec_spark.derec.connect import StackedLogSchema
from derec_spark.derec.detect import DetectionResult, detect_contextual_columns
from derec_spark.derec.rule import ContextualRule
from derec_spark.derec.stack import stack_logs
from derec_spark.io.key_matching import reject_inexact_matches
from derec_spark.io.staging import StagingArea
from derec_spark.io.validation import Logs, prepare_validated_logs, validate_hints
from derec_spark.pipeline.declarations import RowDeclarations
from derec_spark.subjects.counts import HoldoutPolicy, SubjectCounts
from derec_spark.subjects.splits import HashSplitter
from simpro_spark import Decision
from simpro_spark.data.logs import Tables
from simpro_spark.data.schema import Method

DEFAULT_MAX_TRAINING_ROWS, MIN_TRAINING_ROWS = 300_000, 20_000
MAX_TRAINING_CELLS = 5_000_000
DEFAULT_FOLD_COUNT, MIN_FOLD_COUNT = 3, 2
"""Subjects are counted in as many buckets as the product of these, so that either fold count can be chosen later."""
_HOLDOUT_POLICY = HoldoutPolicy(default_percent=5, target_subject_count=150, max_percent=15)


@dataclass(frozen=True, kw_only=True)
class RunContext:
    logs: Logs
    method: Method
    rules: Mapping[str, ContextualRule]
    hints: Mapping[str, Hints]
    declarations: Mapping[str, RowDeclarations]
    """Only for the logs that have formulas or checks."""
    subject_counts: SubjectCounts
    max_training_rows: int
    """The maximum number of rows of one log that a model trains on."""
    staging_area: StagingArea

    @staticmethod
    def from_tables(
        tables: Tables,
        staging_area: StagingArea,
        seed: int,
        input_config: InputConfig,
        detect_config: DetectConfig | None = None,
        split_config: SplitConfig | None = None,
        fold_count: int | None = None,
    ) -> "RunContext":
        """Validate `tables` against the settings, and count their subjects."""
        detect_config, split_config = detect_config or DetectConfig.parse({}), split_config or SplitConfig.parse({})
        logs = prepare_validated_logs(tables, input_config)
        validate_hints(detect_config.hints, logs)
        declarations = {
            name: RowDeclarations.parse(
                logs[name].rows.sparkSession, name, list(logs[name].fields.values()), hints.formulas, hints.checks
            )
            for name, hints in detect_config.hints.items()
            if hints.formulas or hints.checks
        }
        with staging_area.track_stage("count"):
            for name, log_declarations in declarations.items():
                log_declarations.validate_real_rows(logs[name])
            if input_config.key_matching is None:
                reject_inexact_matches(logs)
            counts = SubjectCounts.from_logs(
                logs, HashSplitter(seed), fold_count or DEFAULT_FOLD_COUNT * MIN_FOLD_COUNT
            )
        return RunContext(
            logs=logs,
            method=input_config.method,
            rules={name: ContextualRule.from_config(name, input_config.method, detect_config) for name in logs},
            hints={name: hints.to_model_hints() for name, hints in detect_config.hints.items()},
            declarations=declarations,
            subject_counts=counts.apply_holdout(_HOLDOUT_POLICY, split_config.holdout_percent),
            max_training_rows=split_config.training_rows or _compute_default_training_rows(logs),
            staging_area=staging_area,
        )

    @property
    def splitter(self) -> HashSplitter:
        return self.subject_counts.splitter

    @property
    def spark(self) -> SparkSession:
        return next(iter(self.logs.values())).rows.sparkSession

    @property
    def key_columns(self) -> dict[str, str]:
        return {name: log.key for name, log in self.logs.items()}

    @property
    def column_count(self) -> int:
        """The number of columns in all logs, without the subject columns."""
        return sum(len(log.fields) for log in self.logs.values())

    @property
    def max_column_count(self) -> int:
        return _count_widest_log_columns(self.logs)

    @cached_property
    def detections(self) -> dict[str, DetectionResult]:
        with self.staging_area.track_stage("detect"):
            return detect_contextual_columns(self.logs, self.rules)

    @property
    def decisions(self) -> list[Decision]:
        return [decision for detection in self.detections.values() for decision in detection.decisions]

    @cached_property
    def stacked_schemas(self) -> dict[str, StackedLogSchema]:
        return {
            name: StackedLogSchema(
                name,
                index,
                [field.name for field in log.fields.values()],
                self.detections[name].contextual_columns,
                self.rules[name],
            )
            for index, (name, log) in enumerate(self.logs.items())
        }

    def stack_logs(self, logs: Logs) -> DataFrame:
        """Return `logs`, a subset of this run's logs or of their rows, as one DataFrame in the stacked schema."""
        return stack_logs(
            [(log, self.stacked_schemas[name]) for name, log in logs.items()],
            cap_rows=bool(self.subject_counts.oversized_subject_count),
        )


def filter_logs(logs: Logs, condition: str) -> Logs:
    """Return `logs` with only the rows that satisfy the SQL `condition`."""
    return {name: replace(log, rows=log.rows.where(condition)) for name, log in logs.items()}


def _compute_default_training_rows(logs: Logs) -> int:
    """Return a row limit that falls with the number of columns, which bounds training time and memory."""
    return min(DEFAULT_MAX_TRAINING_ROWS, max(MAX_TRAINING_CELLS // _count_widest_log_columns(logs), MIN_TRAINING_ROWS))


def _count_widest_log_columns(logs: Logs) -> int:
    return max(len(log.schema) for log in logs.values())
