"""Tests that a joint model of made-up shop logs preserves their constraints and distributions."""

import numpy as np
import pandas as pd
import pytest

from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.joint_batches import build_batch, convert_to_frames, generate_shop_logs

SUBJECT_COUNT = 5000


@pytest.fixture(scope="module")
def real_logs():
    return generate_shop_logs()


@pytest.fixture(scope="module")
def model(real_logs):
    return train_model(build_batch(real_logs), TrainingOptions())


@pytest.fixture(scope="module")
def sampled_logs(model):
    return convert_to_frames(model.sample(SUBJECT_COUNT, SamplingOptions()))


@pytest.fixture
def evaluate_metric(real_logs, sampled_logs):
    """Return a function that evaluates a metric on the sampled logs and on the real logs."""
    return lambda metric: (metric(**sampled_logs), metric(**real_logs))


def test_sample_has_requested_subject_count(sampled_logs):
    assert sampled_logs["orders"].subject_id.nunique() == SUBJECT_COUNT


def test_cross_log_alignment_is_preserved(evaluate_metric):
    def compute_aligned_fraction(orders, calls):
        return (
            pd.MultiIndex.from_frame(calls[["subject_id", "called_on"]])
            .isin(list(zip(orders.subject_id, orders.day, strict=True)))
            .mean()
        )

    actual, expected = evaluate_metric(compute_aligned_fraction)
    assert actual >= 0.9 * expected


def test_row_count_correlation_is_preserved(evaluate_metric):
    def compute_correlation(orders, calls):
        return orders.subject_id.value_counts().corr(calls.subject_id.value_counts(), method="spearman")

    actual, expected = evaluate_metric(compute_correlation)
    assert actual >= 0.85 * expected


def test_fraction_of_subjects_without_rows_is_preserved(evaluate_metric):
    actual, expected = evaluate_metric(lambda orders, calls: calls.subject_id.nunique() / orders.subject_id.nunique())
    assert actual == pytest.approx(expected, abs=0.03)


def test_functional_dependency_is_preserved(evaluate_metric):
    actual, expected = evaluate_metric(lambda orders, calls: set(zip(orders["product"], orders.aisle, strict=True)))
    assert actual <= expected


def test_timestamps_are_monotonic_and_gap_quantiles_match(evaluate_metric):
    actual, expected = evaluate_metric(lambda orders, calls: orders.groupby("subject_id").day.diff().dropna().dt.days)
    assert actual.min() >= 0
    assert actual.quantile([0.25, 0.5, 0.9]).to_numpy() == pytest.approx(expected.quantile([0.25, 0.5, 0.9]), rel=0.25)


def test_timestamps_do_not_concentrate_at_the_maximum(sampled_logs):
    assert (sampled_logs["orders"].day == sampled_logs["orders"].day.max()).mean() < 0.01


def test_inequality_holds_in_every_row(evaluate_metric):
    actual, expected = evaluate_metric(lambda orders, calls: orders.end - orders.start)
    assert actual.min() >= 0
    assert actual.median() == pytest.approx(expected.median(), rel=0.25)


def test_within_subject_mode_frequency_is_preserved(evaluate_metric):
    def compute_modal_store_fraction(orders, calls):
        return orders.groupby(["subject_id", "store"]).size().groupby("subject_id").max().sum() / len(orders)

    actual, expected = evaluate_metric(compute_modal_store_fraction)
    assert actual == pytest.approx(expected, abs=0.03)


def test_rare_event_rate_is_preserved(evaluate_metric):
    actual, expected = evaluate_metric(lambda orders, calls: orders.clicked.mean())
    assert actual == pytest.approx(expected, rel=0.1)


def test_point_mass_and_heavy_tail_are_preserved(evaluate_metric):
    actual, expected = evaluate_metric(lambda orders, calls: orders.amount)
    assert (actual == 0).mean() == pytest.approx((expected == 0).mean(), abs=0.015)
    assert actual.quantile([0.9, 0.99]).to_numpy() == pytest.approx(expected.quantile([0.9, 0.99]), rel=0.15)


def test_null_pattern_is_preserved(sampled_logs):
    orders = sampled_logs["orders"]
    assert (orders.reason.notna() == orders.returned).all()
    assert orders.drop(columns="reason").notna().all(axis=None)
    assert sampled_logs["calls"].notna().all(axis=None)


def test_conditional_sample_depends_on_contextual_column(model):
    unseen_logs = generate_shop_logs(seed=1)
    calls = convert_to_frames(
        model.sample_conditional({"orders": build_batch(unseen_logs)["orders"]}, SamplingOptions())
    )["calls"]
    tier = unseen_logs["orders"].groupby("subject_id").tier.first()

    def compute_agreement(calls):
        topics = calls.groupby("subject_id").topic.first().map({"toys": "w", "tools": "x", "food": "y", "books": "z"})
        return (topics == tier[topics.index]).mean()

    assert compute_agreement(calls) >= 0.9 * compute_agreement(unseen_logs["calls"])


def test_deserialized_model_samples_identical_rows(model):
    def sample_orders(model, seed):
        return model.sample(50, SamplingOptions(seed=seed))["orders"].child

    loaded = TrainedModel.from_bytes(model.to_bytes())
    assert sample_orders(loaded, 3).equals(sample_orders(model, 3))
    assert not sample_orders(loaded, 4).equals(sample_orders(model, 3))


def test_entropy_increases_with_temperature(model):
    def compute_entropy(temperature):
        calls = convert_to_frames(model.sample(300, SamplingOptions(temperature=temperature)))["calls"]
        fractions = calls.minutes.value_counts(normalize=True)
        return -(fractions * np.log(fractions)).sum()

    assert compute_entropy(0.4) < compute_entropy(1) < compute_entropy(3)
