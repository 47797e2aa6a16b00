"""Reports the inferred properties of the logs, under the names of the hints that override them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from derec_spark.config.hints import Hints
from derec_spark.config.registry import MIN_TRAINING_SUBJECTS
from derec_spark.derec.connect import StackedLogSchema, connect_logs
from derec_spark.pipeline.context import RunContext, filter_logs
from derec_spark.runtime.errors import wrap_task_errors

Inspection = dict[str, dict[str, Any]]

_SCHEMA = (
    "log string, column string, contextual boolean, share double, kappa double, reason string, "
    "kind string, orders_rows boolean, looked_up_from string, at_most array<string>, aligned_with string, "
    "rules array<struct<hint string, value string, description string, subject_count long, fraction double>>"
)
_BASE_KEYS = frozenset({"contextual", "varying", "evidence", "rows", "subjects", "rows_without_subject"})
"""The keys of a log's entry if there are too few subjects to infer constraints."""


def inspect_logs(context: RunContext) -> Inspection:
    inspection: Inspection = {}
    for name, detection in context.detections.items():
        evidence = {
            decision.column: {"share": decision.share, "kappa": decision.kappa, "reason": decision.reason}
            for decision in detection.decisions
        }
        inspection[name] = {
            "contextual": detection.contextual_columns,
            "varying": [decision.column for decision in detection.decisions if not decision.contextual],
            "evidence": evidence,
            "rows": context.subject_counts.count_rows(name),
            "subjects": context.subject_counts.compute_size([name]).subject_count,
            "rows_without_subject": context.subject_counts.null_key_counts[name],
        }
    # With fewer subjects no model would be fitted, so nothing else is inferred.
    if context.subject_counts.compute_size().trainable_count >= MIN_TRAINING_SUBJECTS:
        for name, inferred in _infer_constraints(context).items():
            inspection[name] |= inferred
        for name, declarations in context.declarations.items():
            inspection[name] |= {"formulas": declarations.formulas, "checks": declarations.checks}
            inspection[name]["rules"] += map(asdict, declarations.summarize_rules(inspection[name]["subjects"]))
    return inspection


def iter_column_reports(inspection: Inspection) -> Iterator[dict[str, Any]]:
    """Yield one dict per column in `inspection`, with the fields of _SCHEMA in order."""
    for name, log_summary in inspection.items():
        if log_summary.keys() == _BASE_KEYS:
            kinds = dict.fromkeys(log_summary["evidence"])
            constraints: dict[str, Any] = {
                "kinds": kinds,
                "time": None,
                "lookups": {},
                "inequalities": [],
                "aligned": {},
                "rules": [],
            }
        else:
            constraints = log_summary
        for column, statistics in log_summary["evidence"].items():
            # `lookups` and `aligned` list only the columns that have such a constraint, and `kinds` omits structs.
            yield {
                "log": name,
                "column": column,
                "contextual": column in log_summary["contextual"],
                **statistics,
                "kind": constraints["kinds"].get(column, "struct"),
                "orders_rows": constraints["time"] == column,
                "looked_up_from": constraints["lookups"].get(column),
                "at_most": [high for low, high in constraints["inequalities"] if low == column],
                "aligned_with": constraints["aligned"].get(column),
                "rules": [
                    (
                        rule["hint"],
                        json.dumps(rule["value"]),
                        rule["description"],
                        rule["subject_count"],
                        rule["fraction"],
                    )
                    for rule in constraints["rules"]
                    if column in rule["columns"]
                ],
            }


def build_inspection_frame(spark: SparkSession, inspection: Inspection) -> DataFrame:
    return spark.createDataFrame([tuple(row.values()) for row in iter_column_reports(inspection)], _SCHEMA)


def _infer_constraints(context: RunContext) -> Inspection:
    """Return the constraint summary of each log, inferred from the subjects that a model would train on."""
    splitter = context.splitter
    sampling_rate = context.subject_counts.compute_size().compute_sampling_rate(context.max_training_rows)
    is_sampled_sql = splitter.build_training_filter_sql(splitter.compute_rank_limit(sampling_rate))
    task_function = partial(
        _run_describe_task, list(context.stacked_schemas.values()), context.hints, context.method == "paper"
    )
    with context.staging_area.track_stage("describe"):
        rows = context.stack_logs(filter_logs(context.logs, is_sampled_sql)).repartition(1)
        [row] = rows.mapInArrow(task_function, "summary string").collect()
    return json.loads(row.summary)


def _run_describe_task(
    stacked_schemas: Sequence[StackedLogSchema],
    hints: Mapping[str, Hints],
    independent_logs: bool,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    from derec_spark.constraints.summary import summarize_constraints

    rows = pa.Table.from_batches(list(batches))
    with wrap_task_errors("Describing the logs"):
        _, batch = connect_logs(rows, stacked_schemas)
        yield pa.record_batch({"summary": [json.dumps(summarize_constraints(batch, hints, independent_logs))]})
