from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from realtabformer.rtf_analyze import SyntheticDataBench

from derec_spark.derec.batch import NormalizedLog
from derec_spark.synthesizers.baselines.realtabformer import adapter
from derec_spark.synthesizers.baselines.realtabformer.relational_models import RowWindows
from derec_spark.synthesizers.model import train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.baseline_batches import EMPTY_TABLE, generate_correlated_batch


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 30), max_size=10), st.integers(1, 12))
def test_windows_partition_rows(row_counts, max_rows):
    row_counts = np.array(row_counts, int)
    windows = RowWindows.from_row_counts(row_counts, max_rows)
    assert windows.get_row_indices(np.cumsum(row_counts) - row_counts).tolist() == list(range(row_counts.sum()))
    assert ((windows.row_counts > 0) & (windows.row_counts <= max_rows)).all()
    assert (np.bincount(windows.parent_indices, windows.row_counts, len(row_counts)) == row_counts).all()


def test_windowed_logs_preserve_row_counts_and_categories():
    rows = pa.table({"item": [f"item {i % 80}" for i in range(20 * 200)]})
    batch = {
        "a": NormalizedLog(EMPTY_TABLE, np.full(20, 200), rows),
        "b": NormalizedLog(EMPTY_TABLE, np.ones(20, int), EMPTY_TABLE),
    }
    model = train_model(batch, TrainingOptions(synthesizer="realtabformer", steps=5))
    sampled_log = model.sample(10, SamplingOptions())["a"]
    assert sampled_log.row_counts.tolist() == [200] * 10
    assert len(sampled_log.child["item"].unique()) > 60
    assert model.notes == [
        "Each subject's rows in a were split into windows of at most 31 rows, "
        "each sampled conditional on the parent only."
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_critic_stops_training_of_overfitted_parent(tmp_path, monkeypatch):
    monkeypatch.setattr(SyntheticDataBench, "compute_sensitivity_threshold", lambda **_: [-9.0])
    monkeypatch.setitem(adapter.PRESETS, "small", replace(adapter.PRESETS["small"], max_critic_rounds=99))
    codes = np.random.default_rng(0).integers(0, 4, (30, 3))
    model = adapter.fit_parent(codes, tmp_path, TrainingOptions(steps=100), np.random.default_rng(0))
    assert model.epochs == 100
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-15"]


def test_unscored_critic_falls_back_to_last_epoch(monkeypatch):
    """If the critic scores no epoch, the package saves neither of the checkpoints that it then tries to load."""
    monkeypatch.setattr(SyntheticDataBench, "compute_sensitivity_metric", lambda **_: np.nan)
    log = generate_correlated_batch(30)["a"]
    batch = dict.fromkeys("ab", NormalizedLog(log.parent, log.row_counts, EMPTY_TABLE))
    model = train_model(batch, TrainingOptions(synthesizer="realtabformer", steps=2))
    assert set(model.sample(40, SamplingOptions())["a"].parent["tier"].to_pylist()) == {"gold", "iron"}
