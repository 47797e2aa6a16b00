"""Compares the grid of `method="paper"` with SciPy on the materialized join."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp, wasserstein_distance

from simpro_spark.data.levels import MAX_EXACT_VALUES
from simpro_spark.fidelity import counts, tiles
from simpro_spark.fidelity.kolmogorov import compute_ks_p_values
from tests.support import in_memory_audit

pytestmark = pytest.mark.filterwarnings("ignore:ks_2samp")
hypothesis_settings = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def generate_numeric_logs(rng, subject_count, max_row_count, value_count, log_names="ab"):
    """Return random numeric logs. Subject 0 is in every log, and any other subject can be missing."""
    distinct_values, logs = np.sort(np.random.default_rng(0).normal(0, 100, value_count)), {}
    for name in log_names:
        subject_indices = np.append(
            0, np.repeat(np.arange(subject_count), rng.integers(0, max_row_count + 1, subject_count))
        )
        x = rng.integers(value_count, size=len(subject_indices))
        y = (x + subject_indices + rng.integers(2, size=len(subject_indices))) % value_count
        logs[name] = pd.DataFrame({"subject": subject_indices, "x": distinct_values[x], "y": y})
    return logs


def join_logs(logs):
    first, *others = (log.set_index("subject").add_prefix(f"{name}.") for name, log in logs.items())
    for other in others:
        first = first.join(other, how="inner")
    return first


def compute_scipy_scores(real, synthetic, given, target):
    if given == target:
        return ks_2samp(real[target], synthetic[target]).pvalue, wasserstein_distance(real[target], synthetic[target])
    total = np.zeros(2)
    for value, probability in real[given].value_counts(normalize=True).items():
        first, second = (dataset[target][dataset[given] == value] for dataset in (real, synthetic))
        p_value = ks_2samp(first, second).pvalue if len(second) else 0
        total += probability * np.array(
            [p_value, wasserstein_distance(first, second if len(second) else synthetic[target])]
        )
    return total


def assert_grid_matches_scipy(real, synthetic, **options):
    actual, datasets = (
        in_memory_audit.run_grid(real, synthetic, "paper", **options),
        (join_logs(real), join_logs(synthetic)),
    )
    assert len(actual) == datasets[0].shape[1] ** 2
    expected = np.array([compute_scipy_scores(*datasets, *pair) for pair in actual.index])
    np.testing.assert_allclose(actual["p_value"], expected[:, 0], atol=0.01, rtol=0)
    np.testing.assert_allclose(actual["distance"], expected[:, 1], atol=1e-6, rtol=0)


@hypothesis_settings
@given(
    seed=st.integers(0, 10**6),
    subject_counts=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    max_row_count=st.integers(1, 6),
    value_count=st.integers(1, 7),
    bucket_count=st.integers(1, 3),
    is_fully_sampled=st.booleans(),
)
def test_grid_matches_scipy_on_join(seed, subject_counts, max_row_count, value_count, bucket_count, is_fully_sampled):
    rng = np.random.default_rng(seed)
    real, synthetic = (
        generate_numeric_logs(rng, subject_count, max_row_count, value_count) for subject_count in subject_counts
    )
    assert_grid_matches_scipy(real, synthetic, bucket_count=bucket_count, is_fully_sampled=is_fully_sampled)


def test_grid_matches_scipy_for_three_logs_in_many_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_RANGE_COLUMNS", 1)
    monkeypatch.setattr(tiles, "TARGET_TASK_COST", 100_000)
    rng = np.random.default_rng(1)
    assert_grid_matches_scipy(*(generate_numeric_logs(rng, 80, 3, 4, "abc") for _ in range(2)), bucket_count=2)


@pytest.mark.parametrize("cost_ratio", [0, 1e12])
def test_join_and_histogram_counting_match_scipy(monkeypatch, cost_ratio):
    monkeypatch.setattr(counts, "_COUNTING_COST_RATIO", cost_ratio)
    monkeypatch.setattr(counts, "_MAX_HISTOGRAM_CELLS", 400)
    rng = np.random.default_rng(5)
    assert_grid_matches_scipy(*(generate_numeric_logs(rng, 100, 4, 5) for _ in range(2)))


def test_grid_matches_scipy_above_exact_sample_size_limit():
    rng = np.random.default_rng(2)
    assert_grid_matches_scipy(*(generate_numeric_logs(rng, 2500, 6, 2) for _ in range(2)))


@settings(hypothesis_settings, max_examples=300)
@given(
    seed=st.integers(0, 10**6), size_exponents=st.tuples(st.floats(0, 4.2), st.floats(0, 4.2)), shift=st.floats(0, 2)
)
def test_ks_p_value_matches_scipy(seed, size_exponents, shift):
    m, n = (int(10**exponent) for exponent in size_exponents)
    rng = np.random.default_rng(seed)
    expected = ks_2samp(rng.normal(size=m), rng.normal(shift / min(m, n) ** 0.5, size=n))
    actual = compute_ks_p_values(np.array([expected.statistic]), np.array([m], float), np.array([n], float), np.ones(1))
    assert actual[0] == pytest.approx(expected.pvalue, abs=0.01)


def build_single_row_subjects(**columns):
    table = pd.DataFrame(columns)
    return {"a": table.assign(subject=table.index)}


def test_column_at_distinct_value_limit_is_exact():
    rng = np.random.default_rng(3)
    real, synthetic = (
        build_single_row_subjects(x=np.resize(rng.normal(size=MAX_EXACT_VALUES), 3000)) for _ in range(2)
    )
    assert_grid_matches_scipy(real, synthetic)


def test_column_above_distinct_value_limit_is_within_error_bound():
    rng = np.random.default_rng(4)
    real, synthetic = rng.lognormal(size=5000), rng.lognormal(0.03, size=5000)
    actual = in_memory_audit.run_grid(
        build_single_row_subjects(x=real), build_single_row_subjects(x=synthetic), "paper"
    ).iloc[0]
    span, exact = np.ptp(np.append(real, synthetic)), ks_2samp(real, synthetic)
    assert abs(actual["distance"] - wasserstein_distance(real, synthetic)) <= 2 * span / MAX_EXACT_VALUES
    statistics = np.array([exact.statistic, exact.statistic - 2 / MAX_EXACT_VALUES])
    min_p_value, max_p_value = compute_ks_p_values(statistics, np.array(5000.0), np.array(5000.0), np.ones(1))
    assert min_p_value - 1e-9 <= actual["p_value"] <= max_p_value
