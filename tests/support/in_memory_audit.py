"""Runs the audit's jobs on pandas frames, so that its statistics can be tested without Spark."""

from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from simpro_spark.data.rows import NO_SUBGROUP
from simpro_spark.data.schema import AuditColumn, AuditSchema, ValueType
from simpro_spark.execution.in_memory import InMemoryAuditInput
from simpro_spark.fidelity.job import compute_grid
from simpro_spark.fidelity.tiles import MAX_TASKS
from simpro_spark.privacy.job import evaluate_privacy_checks
from simpro_spark.utility.handback import measure_utility


def build_audit_input(*datasets, **options):
    """Return an in-memory input for `datasets`, each a dict of log name to DataFrame with a `subject` column."""
    columns = [
        [AuditColumn(f"{log}.{name}", _infer_value_type(values)) for name, values in table.items() if name != "subject"]
        for log, table in datasets[0].items()
    ]
    batches = [
        _build_record_batch(dataset_index, log, tables[name], columns[log])
        for dataset_index, tables in enumerate(datasets)
        for log, name in enumerate(datasets[0])
    ]
    return InMemoryAuditInput(
        AuditSchema(list(datasets[0]), columns), len(datasets), batches, max_task_count=MAX_TASKS, **options
    )


def run_grid(real, synthetic, method="safe", **options):
    grid = compute_grid(build_audit_input(real, synthetic, **options), method, ["synthetic"])
    return grid.set_index(["given", "target"])[["p_value", "p_pair", "distance"]]


def run_gate(train, holdout, synthetic, *, seed=0, has_real_keys=False, **options):
    return evaluate_privacy_checks(
        build_audit_input(train, holdout, synthetic, **options), ["synthetic"], seed, has_real_keys=has_real_keys
    )[0]


def run_utility(train, holdout, handback, target):
    audit_input = build_audit_input(train, holdout, handback)
    return audit_input.run_on_sample(partial(measure_utility, audit_input.schema, "a", target, 0))


def _infer_value_type(values):
    if pd.api.types.is_datetime64_dtype(values):
        return ValueType.TIMESTAMP
    return ValueType.NUMBER if values.dtype.kind in "iuf" else ValueType.CATEGORY


def _hash_values(values):
    return pd.util.hash_array(values.astype(str).to_numpy()).view(np.int64)


def _convert_to_doubles(values, value_type):
    if value_type is ValueType.TIMESTAMP:
        return (values - pd.Timestamp(0)).dt.total_seconds()
    return (
        values.astype(float)
        if value_type is ValueType.NUMBER
        else np.where(values.isna(), np.nan, _hash_values(values) >> 11)
    )


def _build_record_batch(dataset_index, log_index, table, columns):
    typed_columns = [(table[column.name.partition(".")[2]], column.value_type) for column in columns]
    values = (
        np.array([_convert_to_doubles(*typed_column) for typed_column in typed_columns], float)
        .reshape(len(typed_columns), len(table))
        .T
    )
    row_offsets = np.arange(len(table) + 1)
    return pa.record_batch(
        {
            "dataset": np.full(len(table), dataset_index),
            "log": np.full(len(table), log_index),
            "subgroup": np.full(len(table), NO_SUBGROUP),
            "key": _hash_values(table["subject"]),
            "values": pa.ListArray.from_arrays(row_offsets * len(typed_columns), values.ravel()),
        }
    )
