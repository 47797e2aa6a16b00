"""Tests of the hand-back regressor, on made-up logs whose weak dependencies are spread over many categories."""

import numpy as np
import pandas as pd
import pytest

from derec_spark.encoding.batch import encode_batch
from derec_spark.synthesizers.joint.features import compute_level_embeddings
from derec_spark.synthesizers.joint.regressor import LevelRegressor
from derec_spark.synthesizers.joint.ridge import MAX_LEVERAGE
from derec_spark.synthesizers.model import train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.joint_batches import build_batch, convert_to_frames

DRUG_COUNT, ROWS_PER_SUBJECT = 120, 12
DRUG_RISKS = np.random.default_rng(0).normal(size=DRUG_COUNT)


def generate_hospital_batch(subject_count, seed):
    """Return a batch and each subject's log odds of `died`. Each drug has a small effect; `noise` is independent."""
    rng = np.random.default_rng(seed)
    drugs = rng.integers(DRUG_COUNT, size=(subject_count, ROWS_PER_SUBJECT))
    risk = 1.5 * (DRUG_RISKS[drugs] - DRUG_RISKS.mean()).sum(axis=1) / np.sqrt(ROWS_PER_SUBJECT)
    orders = pd.DataFrame(
        {"subject_id": np.repeat(np.arange(subject_count), ROWS_PER_SUBJECT), "drug": [f"d{i}" for i in drugs.ravel()]}
    )
    died, noise = rng.logistic(size=subject_count) < risk, rng.random(subject_count) < 0.5
    stays = pd.DataFrame({"subject_id": np.arange(subject_count), "died": died, "noise": noise})
    return build_batch({"orders": orders, "stays": stays}, contextual_columns=("died", "noise")), risk


@pytest.fixture(scope="module")
def model():
    return train_model(
        generate_hospital_batch(700, seed=1)[0], TrainingOptions(is_for_handback=True), sampled_logs=["stays"]
    )


def sample_stays(model, condition_batch, seed=0):
    return convert_to_frames(
        model.sample_conditional({"orders": condition_batch["orders"]}, SamplingOptions(seed=seed))
    )["stays"].astype(float)


def test_weak_dependence_on_many_categories_generalizes_to_new_subjects(model):
    condition_batch, risk = generate_hospital_batch(4000, seed=2)
    sampled, real = sample_stays(model, condition_batch), convert_to_frames(condition_batch)["stays"].astype(float)
    correlation_ratio = np.corrcoef(sampled.died, risk)[0, 1] / np.corrcoef(real.died, risk)[0, 1]
    assert 0.6 < correlation_ratio < 1.1
    assert sampled.died.mean() == pytest.approx(real.died.mean(), abs=0.06)


def test_independent_column_has_no_spurious_dependence(model):
    condition_batch, _ = generate_hospital_batch(4000, seed=3)
    first_sample, second_sample = (sample_stays(model, condition_batch, seed) for seed in (0, 1))
    assert abs(np.corrcoef(first_sample.noise, second_sample.noise)[0, 1]) < 0.1


@pytest.mark.parametrize("is_contextual", [True, False])
def test_samples_do_not_correlate_with_private_training_values(is_contextual):
    """A recipient could estimate such a correlation from the rows that the model samples for other subjects."""
    condition_batch, rng = generate_hospital_batch(250, seed=5)[0], np.random.default_rng(0)
    private_values = pd.DataFrame(rng.random((250, 12)) < 0.5).add_prefix("noise")
    noise_log = private_values.assign(subject_id=np.arange(250)).loc[np.arange(250).repeat(2)]
    batch = {
        "orders": condition_batch["orders"],
        **build_batch({"stays": noise_log}, list(private_values) if is_contextual else []),
    }
    model = train_model(batch, TrainingOptions(is_for_handback=True), sampled_logs=["stays"])
    subject_means = (
        pd.concat(sample_stays(model, condition_batch, seed) for seed in range(20)).groupby("subject_id").mean()
    )
    assert subject_means.corrwith(private_values).abs().median() < 0.1


@pytest.mark.parametrize(("value_count", "is_contextual"), [(1000, True), (3, False)])
def test_independent_numbers_rarely_yield_constraints(value_count, is_contextual):
    rng = np.random.default_rng(0)
    a, b = (pd.DataFrame(rng.integers(value_count, size=(60, 12))).add_prefix(name) for name in "ab")
    batch = build_batch(
        {"a": a.assign(subject_id=a.index), "b": b.assign(subject_id=b.index)}, [*a, *b] * is_contextual
    )
    model = train_model(batch, TrainingOptions(is_for_handback=True, steps=1), sampled_logs=["b"])
    table_models = model.metadata.synthesizer.table_models.values()
    linear_references = [
        linear_reference
        for table_model in table_models
        for step in table_model.plan.steps
        for linear_reference in step.linear_references
    ]
    assert len(linear_references) + sum(len(table_model.plan.alignments) for table_model in table_models) <= 1


def test_dependence_on_one_of_many_columns_is_preserved():
    def generate_batch(subject_count, seed):
        rng = np.random.default_rng(seed)
        facts = pd.DataFrame(rng.integers(20, size=(subject_count, 30))).add_prefix("fact")
        area = np.where(rng.random(subject_count) < 0.8, facts.fact7, rng.integers(20, size=subject_count))
        logs = {"facts": "value " + facts.astype(str), "homes": pd.DataFrame({"area": [f"area {i}" for i in area]})}
        logs = {name: log.assign(subject_id=np.arange(subject_count)) for name, log in logs.items()}
        return build_batch(logs), facts.fact7

    model = train_model(generate_batch(400, seed=6)[0], TrainingOptions(is_for_handback=True), sampled_logs=["homes"])
    condition_batch, expected = generate_batch(2000, seed=7)
    sampled_batch = model.sample_conditional({"facts": condition_batch["facts"]}, SamplingOptions())
    sampled = convert_to_frames(sampled_batch)["homes"]
    assert 0.7 < np.mean(sampled.area == "area " + expected.astype(str)) < 0.9


def fit_regressor_on_noise(subject_count, noise_column_count):
    rng = np.random.default_rng(subject_count)
    noise_log = (
        pd.DataFrame(rng.random((subject_count, noise_column_count)) < 0.5)
        .add_prefix("noise")
        .assign(subject_id=np.arange(subject_count))
    )
    batch = {"orders": generate_hospital_batch(subject_count, seed=4)[0]["orders"], **build_batch({"noise": noise_log})}
    input_table, table = (log.child for log in encode_batch(batch, {})[1].values())
    return LevelRegressor.fit(
        [(input_table, compute_level_embeddings(input_table))], table, compute_level_embeddings(table), rng
    )


@pytest.mark.parametrize("subject_count", [60, 700])
def test_noise_is_rarely_significant_and_leverage_is_bounded(subject_count):
    regressor = fit_regressor_on_noise(subject_count, noise_column_count=200)
    assert np.mean(regressor.weights["variance_corrections"] > 1) <= 0.05
    assert np.mean(regressor.weights["is_dependent"]) <= 0.05
    assert regressor.training_state[1].max() <= MAX_LEVERAGE


def test_published_model_has_no_regressor_weights(model):
    published_model = train_model(generate_hospital_batch(60, seed=1)[0], TrainingOptions(steps=1))
    assert any("/regressor/" in name for name in model.weights)
    assert not any("/regressor/" in name for name in published_model.weights)
