"""Builds normalized logs from columns, and inspects their derived columns."""

import numpy as np
import pyarrow as pa

from derec_spark.config.hints import Hints
from derec_spark.constraints.derived.columns import DerivedColumns
from derec_spark.derec.batch import NormalizedLog

SUBJECT_COUNT = 200
ROW_COUNTS = np.random.default_rng(0).integers(0, 9, SUBJECT_COUNT)
SUBJECTS = np.repeat(np.arange(SUBJECT_COUNT), ROW_COUNTS)
ROW_COUNT = len(SUBJECTS)


def build_log(child, parent=None, row_counts=ROW_COUNTS, **indices):
    """NaN becomes null, and so do the `parent` values of a subject without rows."""
    parent_rows = pa.array(np.arange(len(row_counts)), mask=row_counts == 0)
    return NormalizedLog(
        pa.table({name: to_array(values).take(parent_rows) for name, values in (parent or {}).items()}),
        row_counts,
        pa.table({name: to_array(values) for name, values in child.items()}),
        **indices,
    )


def to_array(values):
    return values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)


def sample_amounts(rng, scale=20, size=ROW_COUNT):
    return (rng.gamma(2, scale, size) + 0.5).round(2)


def sample_times(rng, size=ROW_COUNT, day_count=900):
    return np.datetime64("2023-01-01", "us") + rng.integers(0, day_count * 86400, size).astype("timedelta64[s]")


def fit_columns(log, referenced_log=None, key_columns=(), **hints):
    return DerivedColumns.fit(log, referenced_log, "orders", key_columns, Hints(**hints))


def get_formulas(columns, log, referenced_log=None):
    return {name: text for rule in columns.summarize(log, referenced_log) for name, text in rule.value.items()}


def assert_round_trip(columns, log, referenced_log=None):
    restored = columns.restore(columns.remove(log, referenced_log), referenced_log, np.random.default_rng(0))
    for expected, actual in (log.parent, restored.parent), (log.child, restored.child):
        assert sorted(actual.column_names) == sorted(expected.column_names)
        for name in expected.column_names:
            assert actual[name].type == expected[name].type
            if pa.types.is_floating(expected[name].type):
                np.testing.assert_allclose(actual[name].to_numpy(), expected[name].to_numpy(), rtol=1e-6, atol=1e-9)
            else:
                assert actual[name].to_pylist() == expected[name].to_pylist(), name


def discover_formulas(log, referenced_log=None, **options):
    """Also check that the formulas restore `log`, and that they are valid as hints."""
    columns = fit_columns(log, referenced_log, **options)
    formulas = get_formulas(columns, log, referenced_log)
    assert_round_trip(columns, log, referenced_log)
    assert_round_trip(fit_columns(log, referenced_log, derived=formulas), log, referenced_log)
    return formulas
