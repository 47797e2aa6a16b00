import random
from datetime import datetime
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices
from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from simpro_spark.errors import InputError
from tests.support import baseline_batches, edge_case_logs
from tests.support.baseline_batches import adapt_batch, denormalize_log


@pytest.fixture(params=baseline_batches.BASELINE_NAMES)
def synthesizer_name(request):
    return request.param


def train_minimal_model(synthesizer_name, batch):
    return train_model(
        adapt_batch(synthesizer_name, batch), TrainingOptions(synthesizer=synthesizer_name, steps=2, seed=3)
    )


@cache
def get_edge_case_model_bytes(synthesizer_name):
    return train_minimal_model(synthesizer_name, baseline_batches.generate_edge_case_batch()).to_bytes()


def sample_edge_case_model(synthesizer_name, **options):
    return TrainedModel.from_bytes(get_edge_case_model_bytes(synthesizer_name)).sample(60, SamplingOptions(**options))


@pytest.mark.parametrize(
    ("synthesizer_name", "steps"), [("control", 80), ("ctgan", 400), ("tabddpm", 600), ("macode", 200)]
)
def test_correlations_are_preserved(synthesizer_name, steps):
    """The integration tests cover realtabformer, in a Spark task."""
    model = train_model(
        adapt_batch(synthesizer_name, baseline_batches.generate_correlated_batch()),
        TrainingOptions(synthesizer=synthesizer_name, steps=steps),
    )
    synthetic = model.sample(400, SamplingOptions())
    a, b = denormalize_log(synthetic["a"]).to_pandas(), denormalize_log(synthetic["b"]).to_pandas()
    is_gold = (a.tier == "gold").groupby(get_subject_indices(synthetic["a"].row_counts)).first().to_numpy()

    assert 0.3 < is_gold.mean() < 0.7
    assert ((a.tier == "gold") == (a["item"] == "ring")).mean() > 0.8
    assert ((a.tier == "gold") == (a.amount > 5)).mean() > 0.7
    assert (is_gold[get_subject_indices(synthetic["b"].row_counts)] == (b.topic == "yachts")).mean() > 0.8
    assert 0.1 < (synthetic["b"].row_counts == 0).mean() < 0.5


def test_data_types_and_nullability_are_preserved(synthesizer_name):
    synthetic = sample_edge_case_model(synthesizer_name)
    for log_name, real_log in adapt_batch(synthesizer_name, baseline_batches.generate_edge_case_batch()).items():
        assert denormalize_log(synthetic[log_name]).schema == denormalize_log(real_log).schema
        assert denormalize_log(synthetic[log_name]).num_rows == synthetic[log_name].row_counts.sum()
    a = denormalize_log(synthetic["a"])
    assert set(a["code"].to_pylist()) == {"00123", "0311"}
    assert set(a["flag"].to_pylist()) == {True, False, None}
    assert [column for column in a.column_names if a[column].null_count and column != "visits"] == ["flag"]
    assert denormalize_log(synthetic["b"])["region"].null_count == 0


def test_single_subject_values_are_neither_serialized_nor_sampled(synthesizer_name):
    synthetic = sample_edge_case_model(synthesizer_name, temperature=5)
    assert baseline_batches.RARE_CATEGORY.encode() not in get_edge_case_model_bytes(synthesizer_name)
    assert str(int(baseline_batches.OUTLIER_AMOUNT)).encode() not in get_edge_case_model_bytes(synthesizer_name)
    assert set(denormalize_log(synthetic["a"])["shop.name"].to_pylist()) <= {"north", "south"}
    assert pc.max(denormalize_log(synthetic["a"])["amount"]).as_py() <= 50
    assert synthetic["a"].row_counts.max() <= 3


def test_all_data_types_round_trip_without_leaking_identifiers(synthesizer_name):
    log = edge_case_logs.generate_edge_case_logs(40)["a"]
    row_counts = np.bincount(log["user id"])[1:]
    rows = log.drop_columns("user id")
    batch = {
        "a": NormalizedLog(baseline_batches.EMPTY_TABLE, row_counts, rows),
        "b": NormalizedLog(baseline_batches.EMPTY_TABLE, row_counts, baseline_batches.EMPTY_TABLE),
    }
    model_bytes = train_minimal_model(synthesizer_name, batch).to_bytes()
    synthetic = TrainedModel.from_bytes(model_bytes).sample(100, SamplingOptions(temperature=5))["a"].child
    assert synthetic.schema == rows.schema
    for column in ("task", "=flag", "bytes", "day", "moment", "wall", "code", "nothing", "constant"):
        assert set(synthetic[column].to_pylist()) <= set(rows[column].to_pylist())
    timestamps = [datetime.strptime(str(value), "%Y%m%d%H%M") for value in synthetic["pt_d"].to_pylist()]
    assert {f"{timestamp:%Y-%m}" for timestamp in timestamps} <= {"2022-06", "2022-07"}
    released_bytes = model_bytes + repr(synthetic.to_pylist()).encode()
    secrets = [
        edge_case_logs.CANARY,
        str(edge_case_logs.CANARY_NUMBER),
        *rows["e-mail"].to_pylist(),
        *rows["hash"].to_pylist(),
    ]
    assert [secret for secret in set(secrets) if secret.encode() in released_bytes] == []


def test_seed_is_deterministic_and_global_state_is_unchanged(synthesizer_name, tmp_path, monkeypatch, capfd):
    model_bytes = get_edge_case_model_bytes(synthesizer_name)
    monkeypatch.chdir(tmp_path)

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(99)
    initial_states = get_rng_states()
    assert train_minimal_model(synthesizer_name, baseline_batches.generate_edge_case_batch()).to_bytes() == model_bytes
    first, repeated, other_chunk = (
        denormalize_log(sample_edge_case_model(synthesizer_name, chunk_index=chunk_index, chunk_count=2)["a"])
        for chunk_index in (0, 0, 1)
    )
    assert first == repeated != other_chunk
    assert get_rng_states() == initial_states
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_notes_and_equivalent_subject_count_reflect_one_row_subjects(synthesizer_name):
    model = TrainedModel.from_bytes(get_edge_case_model_bytes(synthesizer_name))
    if synthesizer_name == "realtabformer":
        assert (model.notes, model.get_equivalent_subject_count(40)) == ([], 40)
    else:
        assert "subject" in model.notes[0]
        assert model.get_equivalent_subject_count(40) > 40


def test_constant_logs_are_reproduced(synthesizer_name):
    log = NormalizedLog(baseline_batches.EMPTY_TABLE, np.ones(20, int), pa.table({"same": ["x"] * 20}))
    model = train_minimal_model(synthesizer_name, {"a": log, "b": log, "c": log})
    assert model.sample(3, SamplingOptions())["c"].child["same"].to_pylist() == ["x"] * 3
    assert model.sample(0, SamplingOptions())["c"].child.num_rows == 0


def test_conditional_sampling_is_rejected(synthesizer_name):
    batch = adapt_batch(synthesizer_name, baseline_batches.generate_edge_case_batch())
    with pytest.raises(InputError, match=f"{synthesizer_name} cannot sample one log conditional on another"):
        train_model(batch, TrainingOptions(synthesizer=synthesizer_name), sampled_logs=["b"])
    with pytest.raises(InputError, match="Use joint"):
        TrainedModel.from_bytes(get_edge_case_model_bytes(synthesizer_name)).sample_conditional(
            {"a": batch["a"]}, SamplingOptions()
        )
