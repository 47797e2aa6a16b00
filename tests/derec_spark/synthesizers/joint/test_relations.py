"""Entities and foreign keys in sampled logs."""

import numpy as np
import pandas as pd
import pytest

from derec_spark.synthesizers.model import TrainedModel, merge_models, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.order_logs import SUBJECT_COUNT, generate_order_lines, generate_shipments, to_batch, to_frame

LINES = generate_order_lines(np.random.default_rng(0))
SHIPMENTS = generate_shipments(LINES, np.random.default_rng(1))


def fit_model(batch, steps=10, sampled_logs=None, **options):
    model = train_model(batch, TrainingOptions(steps=steps, **options), sampled_logs=sampled_logs)
    return TrainedModel.from_bytes(model.to_bytes())


def sample_frames(model, **options):
    return {name: to_frame(log) for name, log in model.sample(SUBJECT_COUNT, SamplingOptions(**options)).items()}


def join_orders(shipments, lines):
    orders = lines.drop_duplicates("order")
    return shipments.merge(orders, "left", left_on=["subject", "shipped_order"], right_on=["subject", "order"])


def assert_orders_are_consistent(lines):
    assert (lines.groupby("order")[["subject", "ordered_at", "channel"]].nunique() == 1).all(axis=None)


@pytest.fixture(scope="module")
def model():
    batch = to_batch(b=SHIPMENTS, a=LINES)
    return merge_models([fit_model(batch, 120, [name]) for name in batch])


@pytest.mark.parametrize("temperature", [1, 5])
def test_joins_hold_at_any_temperature(model, temperature):
    frames = sample_frames(model, temperature=temperature)
    joined = join_orders(frames["b"], frames["a"])
    assert_orders_are_consistent(frames["a"])
    assert (joined.shipped_at > joined.ordered_at).all()


def test_reference_counts_and_columns_depend_on_the_referenced_entity(model):
    frames = sample_frames(model)
    orders, joined = frames["a"].drop_duplicates("order"), join_orders(frames["b"], frames["a"])
    counts = orders.order.map(frames["b"].shipped_order.value_counts()).fillna(0)
    assert counts.groupby(orders.channel).mean().to_dict() == pytest.approx({"web": 2, "phone": 0.5}, abs=0.2)
    assert ((joined.channel == "web") == (joined.carrier == "air")).mean() == pytest.approx(0.9, abs=0.05)
    assert len(frames["a"]) / len(orders) == pytest.approx(len(LINES) / LINES.order.nunique(), rel=0.05)


def test_keys_are_new_and_unique_across_chunks(model):
    first, second = (set(sample_frames(model, chunk_index=i, chunk_count=2)["a"].order) for i in range(2))
    assert first.isdisjoint(second)
    assert (first | second).isdisjoint(LINES.order)


@pytest.mark.parametrize("recipient", ["a", "b"])
def test_a_handback_joins_the_recipients_real_keys(recipient):
    other = "b" if recipient == "a" else "a"
    tables = {"a": LINES, "b": SHIPMENTS}
    model = fit_model(
        to_batch(**{name: tables[name] for name in (recipient, other)}), 10, [other], is_for_handback=True
    )
    new_lines = generate_order_lines(np.random.default_rng(2))
    new_lines["order"] += 500_000
    frames = {"a": new_lines, "b": generate_shipments(new_lines, np.random.default_rng(3))}
    sampled = model.sample_conditional(to_batch(**{recipient: frames[recipient]}), SamplingOptions())
    frames[other] = to_frame(sampled[other])
    joined = join_orders(frames["b"], frames["a"])
    assert joined.order.notna().all()
    assert (joined.shipped_at > joined.ordered_at).mean() > 0.98
    assert_orders_are_consistent(frames["a"])


def test_an_optional_reference_to_rows_keeps_its_null_and_dangling_fractions():
    rng = np.random.default_rng(0)
    lines = LINES.assign(line=[f"L{value:07d}" for value in rng.permutation(10**6)[: len(LINES)]])
    returns = lines.sample(frac=0.6, random_state=0)[["subject", "line"]].assign(
        reason=lambda t: rng.choice(["late", "broken"], len(t))
    )
    case = rng.choice(3, len(returns), p=[0.6, 0.25, 0.15])
    returns["line"] = returns.line.mask(case == 1).mask(case == 2, "L1" + returns.line.str[2:])
    frames = sample_frames(fit_model(to_batch(a=lines, b=returns), 100))
    sampled = frames["b"].merge(frames["a"], "left", on="line", suffixes=("", "_of_line"))
    assert frames["a"].line.is_unique
    assert frames["b"].line.dropna().is_unique
    assert (sampled.subject == sampled.subject_of_line).sum() == sampled.subject_of_line.notna().sum()
    assert sampled.subject_of_line.notna().mean() == pytest.approx(0.6, abs=0.07)
    assert sampled.line.isna().mean() == pytest.approx(0.25, abs=0.07)


def test_overlapping_entities_keep_their_columns_and_durations():
    rng = np.random.default_rng(0)
    lines = LINES.assign(
        ordered_at=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, len(LINES)), "s")
    )
    sampled = sample_frames(fit_model(to_batch(a=lines), 100))["a"]

    def compute_mean_duration(table):
        return (table.groupby("order").ordered_at.max() - table.groupby("order").ordered_at.min()).mean()

    assert (sampled.groupby("order").channel.nunique() == 1).all()
    assert compute_mean_duration(sampled) / compute_mean_duration(lines) == pytest.approx(1, abs=0.25)


def test_logs_with_nothing_but_keys_keep_their_joins():
    orders = LINES.drop_duplicates("order")[["subject", "order"]]
    frames = sample_frames(fit_model(to_batch(a=orders.loc[orders.index.repeat(2)], b=orders)))
    assert set(frames["a"].groupby("order").size()) == {2}
    assert len(frames["a"].merge(frames["b"], on=["subject", "order"])) == len(frames["a"])
