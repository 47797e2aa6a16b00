"""Tests that `method="safe"` is calibrated, has power, and is invariant to category names and units."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control

from simpro_spark.fidelity import tiles
from tests.support import clinic_logs, in_memory_audit
from tests.support.log_transforms import permute_subject_keys

REAL, INDEPENDENT = clinic_logs.generate_logs(600, 0), clinic_logs.generate_logs(600, 1)


def get_flagged_pairs(grid):
    return set(grid.index[false_discovery_control(grid["p_pair"]) <= 0.05])


def assign_columns(logs, log_name, **columns):
    return logs | {log_name: logs[log_name].assign(**columns)}


@pytest.mark.parametrize("subject_counts", [(40, 400), (400, 40), (1000, 1000)])
def test_false_positive_rate_is_at_most_five_percent(subject_counts):
    grids = [
        in_memory_audit.run_grid(
            clinic_logs.generate_logs(subject_counts[0], seed), clinic_logs.generate_logs(subject_counts[1], seed + 50)
        )
        for seed in range(8)
    ]
    assert np.mean([grid["p_pair"] < 0.05 for grid in grids]) <= 0.05
    assert sum(bool(get_flagged_pairs(grid)) for grid in grids) <= 1


def test_paper_method_rejects_independent_subjects():
    assert (in_memory_audit.run_grid(REAL, INDEPENDENT, "paper")["p_pair"] < 0.05).mean() > 0.5


def test_copy_has_unit_p_values_and_zero_distance():
    np.testing.assert_allclose(in_memory_audit.run_grid(REAL, REAL), [[1, 1, 0]] * 81, atol=1e-9)


def test_permuted_subjects_are_flagged_on_correlated_pairs():
    flagged_pairs = get_flagged_pairs(in_memory_audit.run_grid(REAL, permute_subject_keys(INDEPENDENT, "b", 0)))
    assert flagged_pairs >= set(clinic_logs.CORRELATED_PAIRS)
    assert (
        len(
            flagged_pairs - {(a, b) for a, b in flagged_pairs if {a, b} <= {"a.pressure", "a.ward", "b.dose", "b.drug"}}
        )
        <= 1
    )


def test_reversed_correlation_has_larger_distance_than_zero_correlation():
    reversed_grid, uncorrelated_grid = (
        in_memory_audit.run_grid(REAL, clinic_logs.generate_logs(600, 1, slope=slope)) for slope in (-1, 0)
    )
    pair = "a.pressure", "b.dose"
    assert pair in get_flagged_pairs(reversed_grid) and ("b.dose", "b.dose") not in get_flagged_pairs(reversed_grid)
    assert reversed_grid.loc[pair, "distance"] > 1.5 * uncorrelated_grid.loc[pair, "distance"]


def test_missing_rare_boolean_value_is_flagged():
    assert ("a.urgent", "a.urgent") in get_flagged_pairs(
        in_memory_audit.run_grid(REAL, assign_columns(INDEPENDENT, "a", urgent=False))
    )


def test_grid_is_invariant_to_category_names_and_units():
    def add_high_cardinality_column(logs):
        return assign_columns(logs, "b", code=lambda b: "code " + (b["dose"] * 3).round().astype(str))

    def relabel_and_rescale(logs):
        logs = assign_columns(logs, "a", ward=lambda a: a["ward"].str[::-1], pressure=lambda a: a["pressure"] / 7.50062)
        return assign_columns(logs, "b", code=lambda b: b["code"].str.upper(), cost=lambda b: 1e9 * b["cost"] - 40)

    datasets = [add_high_cardinality_column(logs) for logs in (REAL, INDEPENDENT)]
    pd.testing.assert_frame_equal(
        in_memory_audit.run_grid(*datasets), in_memory_audit.run_grid(*map(relabel_and_rescale, datasets)), atol=1e-6
    )


def test_shifted_measurements_are_flagged_but_new_serial_numbers_are_not():
    def add_offset_columns(logs, offset):
        timestamps = 1000 * offset + np.random.default_rng(offset).integers(10**9, size=len(logs["a"]))
        return assign_columns(
            logs, "a", row=lambda a: offset + a.index, timestamp=timestamps, age=lambda a: offset + a["age"]
        )

    flagged_pairs = get_flagged_pairs(
        in_memory_audit.run_grid(add_offset_columns(REAL, 0), add_offset_columns(INDEPENDENT, 10**7))
    )
    assert {given for given, target in flagged_pairs if given == target} == {"a.timestamp", "a.age"}


def test_grid_is_invariant_to_row_order_buckets_and_tiles(monkeypatch):
    expected = in_memory_audit.run_grid(REAL, INDEPENDENT)
    monkeypatch.setattr(tiles, "MAX_RANGE_COLUMNS", 2)
    shuffled = [
        {name: log.sample(frac=1, random_state=0) for name, log in dataset.items()} for dataset in (REAL, INDEPENDENT)
    ]
    pd.testing.assert_frame_equal(in_memory_audit.run_grid(*shuffled, bucket_count=3), expected, atol=1e-6)


def test_subject_weight_is_independent_of_row_count():
    a = INDEPENDENT["a"]
    repeated = INDEPENDENT | {"a": pd.concat([a, *[a[a["subject"] == a["subject"][0]]] * 500])}
    pd.testing.assert_frame_equal(
        in_memory_audit.run_grid(REAL, repeated), in_memory_audit.run_grid(REAL, INDEPENDENT), atol=1e-6
    )


@pytest.mark.parametrize("column", ["cost", "payer"])
def test_nulls_are_compared(column):
    with_nulls = assign_columns(INDEPENDENT, "b", **{column: lambda b: b[column].mask(b["subject"] % 3 == 0)})
    assert (f"b.{column}", f"b.{column}") in get_flagged_pairs(in_memory_audit.run_grid(REAL, with_nulls))


@pytest.mark.parametrize("method", ["safe", "paper"])
def test_degenerate_columns_give_finite_scores(method):
    columns = {
        "constant": 1,
        "null_number": np.nan,
        "null_text": None,
        "infinite": lambda b: b["dose"].where(b.index > 3, np.inf),
    }
    real = assign_columns(
        clinic_logs.generate_logs(60, 0), "b", **columns, only_real=1.0, only_synthetic=np.nan, unseen="old"
    )
    other = assign_columns(
        clinic_logs.generate_logs(60, 1), "b", **columns, only_real=np.nan, only_synthetic=1.0, unseen="new"
    )
    grid = in_memory_audit.run_grid(real, other, method)
    assert len(grid) == 16**2 and np.isfinite(grid).all(axis=None)
    for name in ("b.constant", "b.null_number", "b.null_text"):
        assert list(grid.loc[name, name]) == pytest.approx([1, 1, 0])
    for name in ("b.only_real", "b.only_synthetic", "b.unseen"):
        assert grid.loc[(name, name), "p_pair"] < 1e-6 and grid.loc[(name, name), "distance"] > 0.4
        assert grid.loc[(name, "a.age"), "p_pair"] < 1e-6


def test_empty_synthetic_log_has_zero_p_values_and_max_distance():
    grid = in_memory_audit.run_grid(REAL, INDEPENDENT | {"b": INDEPENDENT["b"][:0]})
    is_in_log_b = ["b." in given + target for given, target in grid.index]
    assert (grid[is_in_log_b] == [0, 0, 1]).all(axis=None)
