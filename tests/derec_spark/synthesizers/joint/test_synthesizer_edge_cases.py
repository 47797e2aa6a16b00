"""Tests of the joint synthesizer on logs of unusual size or shape."""

import numpy as np
import pandas as pd
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from derec_spark.config.hints import Hints
from derec_spark.constraints.summary import summarize_constraints
from derec_spark.encoding.log import get_subject_indices
from derec_spark.synthesizers.model import merge_models, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.joint_batches import build_batch, convert_to_frames, generate_shop_logs

SHORT_TRAINING = TrainingOptions(steps=20)


def test_large_row_counts_are_preserved():
    rng = np.random.default_rng(0)
    subject_indices = get_subject_indices(np.append(rng.integers(1100, 1300, 8), rng.integers(1, 9, 24)))
    log = pd.DataFrame({"subject_id": subject_indices, "page": rng.choice(list("abc"), len(subject_indices))})
    row_counts = train_model(build_batch({"a": log}), SHORT_TRAINING).sample(64, SamplingOptions())["a"].row_counts
    assert row_counts.min() >= 1
    assert 0.1 < (row_counts >= 1100).mean() < 0.4


def test_model_size_is_bounded_with_100000_categories():
    subject_indices = np.repeat(np.arange(50_000), 10)
    item = np.char.add("item ", (np.arange(len(subject_indices)) % 100_000).astype(str))
    model = train_model(build_batch({"a": pd.DataFrame({"subject_id": subject_indices, "item": item})}), SHORT_TRAINING)
    sampled_items = convert_to_frames(model.sample(2000, SamplingOptions()))["a"].item
    assert sum(weights.nbytes for weights in model.weights.values()) < 2_000_000
    assert sampled_items.isin(item).all()
    assert sampled_items.nunique() > 10_000


def test_merged_per_log_models_equal_the_single_model():
    batch = build_batch(generate_shop_logs(100))
    single_model = train_model(batch, SHORT_TRAINING)
    merged_model = merge_models([train_model(batch, SHORT_TRAINING, sampled_logs=[name]) for name in batch])
    for expected, actual in zip(
        *(convert_to_frames(model.sample(40, SamplingOptions())).values() for model in (single_model, merged_model)),
        strict=True,
    ):
        pd.testing.assert_frame_equal(expected, actual)


def test_constraints_are_inferred_and_hints_override_them():
    batch = build_batch(generate_shop_logs(300))
    inferred = summarize_constraints(batch, {})
    assert inferred["orders"]["time"] == "day"
    assert inferred["orders"]["lookups"]["aisle"] == "product"
    assert ["start", "end"] in inferred["orders"]["inequalities"]
    assert inferred["calls"]["aligned"] == {"called_on": "orders.day"}
    overridden = summarize_constraints(batch, {"orders": Hints(time="start", lookups={}, inequalities=[], aligned={})})
    assert [overridden["orders"][hint_name] for hint_name in ("time", "lookups", "inequalities")] == ["start", {}, []]
    assert overridden["calls"]["aligned"] == {}


COLUMN_GENERATORS = {
    "nominal": lambda rng, subject_indices: rng.choice(list("abcdefgh"), len(subject_indices)),
    "subject_constant": lambda rng, subject_indices: (subject_indices % 3).astype(str),
    "day": lambda rng, subject_indices: (
        pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(400, size=len(subject_indices)), "D")
    ),
    "count": lambda rng, subject_indices: rng.poisson(2, len(subject_indices)),
    "saturated": lambda rng, subject_indices: np.minimum(
        rng.integers(900, size=len(subject_indices)), 100 + 7 * subject_indices
    ),
    "sparse": lambda rng, subject_indices: np.where(
        rng.random(len(subject_indices)) < 0.9, np.nan, rng.normal(size=len(subject_indices))
    ),
    "constant": lambda rng, subject_indices: np.ones(len(subject_indices), int),
}


@settings(max_examples=12, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
@given(
    subject_count=st.integers(25, 120),
    max_row_counts=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    columns=st.tuples(*[st.sets(st.sampled_from(sorted(COLUMN_GENERATORS)), min_size=1, max_size=4)] * 2),
)
def test_sampled_values_stay_within_real_ranges(subject_count, max_row_counts, columns):
    rng, real_logs = np.random.default_rng(subject_count), {}
    for name, min_rows, max_rows, column_names in zip("ab", (1, 0), max_row_counts, columns, strict=True):
        subject_indices = get_subject_indices(rng.integers(min_rows, max_rows + 1, subject_count))
        real_logs[name] = pd.DataFrame(
            {"subject_id": subject_indices}
            | {column: COLUMN_GENERATORS[column](rng, subject_indices) for column in sorted(column_names)}
        )
    sampled_logs = convert_to_frames(
        train_model(build_batch(real_logs), TrainingOptions(steps=5)).sample(60, SamplingOptions())
    )
    assert sampled_logs["a"].subject_id.nunique() == 60
    for name, log in sampled_logs.items():
        assert log.subject_id.value_counts().max() <= real_logs[name].subject_id.value_counts().max()
        for column in log.columns.drop("subject_id"):
            values, real_values = log[column].dropna(), real_logs[name][column]
            assert values.between(real_values.min(), real_values.max()).all()
            assert len(values) == len(log) or real_values.isna().any()
