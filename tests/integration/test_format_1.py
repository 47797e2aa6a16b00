"""Format-1 files must load, and sample the distributions specified in tests/fixtures/format_1/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from derec_spark.encoding.log import get_subject_indices
from derec_spark.synthesizers.model import TrainedModel
from derec_spark.synthesizers.options import SamplingOptions
from tests.support import edge_case_logs
from tests.support.baseline_batches import denormalize_log

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"


def load_model(name):
    return TrainedModel.from_bytes((FIXTURES / f"models/{name}.safetensors").read_bytes())


def test_stored_run_samples_its_distribution(run_cli, tmp_path):
    options = ["--subjects=2000", "--seed=0", "--format=parquet", f"--out={tmp_path}"]
    assert run_cli("sample", FIXTURES / "run", *options)[0] == 0
    orders, reviews = (pd.read_parquet(tmp_path / "synthetic" / name) for name in ("orders", "reviews"))
    tiers = orders.groupby("user").tier.first()

    assert (tiers == "gold").mean() == pytest.approx(0.3, abs=0.06)
    assert orders.groupby("user").size().mean() == pytest.approx(4, abs=0.3)
    assert orders.groupby("tier").amount.median().to_dict() == pytest.approx({"gold": 100, "iron": 20}, abs=2)
    assert ((orders.tier == "gold") == (orders.department == "jewelry")).mean() == pytest.approx(0.95, abs=0.04)
    assert (orders["product"].isin(["ring", "watch"]) == (orders.department == "jewelry")).all()
    assert (orders.ordered_at <= orders.shipped_at).all()
    assert ((reviews.user.map(tiers) == "gold") == (reviews.topic == "yachts")).mean() > 0.95
    assert reviews.stars.value_counts(normalize=True).to_dict() == pytest.approx({1: 0.1, 3: 0.3, 5: 0.6}, abs=0.05)


def test_stored_run_is_read_as_input_and_replaced_only_with_overwrite(run_cli, tmp_path):
    shutil.copytree(FIXTURES / "run", output_directory := tmp_path / "out")
    tables = [f"{name}={output_directory}/synthetic/{name}" for name in ("orders", "reviews")]
    exit_code, output = run_cli("detect", *tables, "--subject=user", "--json")
    assert (exit_code, json.JSONDecoder().raw_decode(output)[0]["orders"]["contextual"]) == (0, ["tier"])

    arguments = ["sample", FIXTURES / "run", "--subjects=10", "--format=parquet", f"--out={output_directory}"]
    assert "finished run" in run_cli(*arguments)[1]
    assert run_cli(*arguments, "--overwrite")[0] == 0
    assert pd.read_parquet(output_directory / "synthetic/orders").user.nunique() == 10


@pytest.mark.parametrize("name", ["realtabformer", "control", "ctgan", "tabddpm", "macode"])
def test_stored_baseline_preserves_correlations(name):
    batch = load_model(name).sample(200, SamplingOptions())
    a, b = denormalize_log(batch["a"]).to_pandas(), denormalize_log(batch["b"]).to_pandas()
    is_gold = (
        (a.tier == "gold").groupby(get_subject_indices(batch["a"].row_counts)).first().reindex(range(200)).to_numpy()
    )

    assert 0.3 < (a.tier == "gold").mean() < 0.7
    assert ((a.tier == "gold") == (a["item"] == "ring")).mean() > 0.8
    assert ((a.tier == "gold") == (a.amount > 5)).mean() > 0.7
    assert (is_gold[get_subject_indices(batch["b"].row_counts)] == (b.topic == "yachts")).mean() > 0.75


def test_stored_column_encoders_decode_their_types_and_values():
    real = edge_case_logs.generate_edge_case_logs(60)["a"].drop_columns("user id")
    sampled = load_model("column_types").sample(300, SamplingOptions())["a"].child

    assert sampled.schema == real.schema
    for name in ("task", "=flag", "bytes", "day", "moment", "wall", "code", "nothing", "constant"):
        assert set(sampled[name].to_pylist()) <= set(real[name].to_pylist())
    assert np.mean(sampled["`tick`"]) == pytest.approx(50, abs=3)
    assert {value // 10**6 for value in sampled["pt_d"].to_pylist()} <= {202206, 202207}
    assert all(address.endswith("@example.com") for address in sampled["e-mail"].to_pylist())
    assert set(sampled["hash"].to_pylist()).isdisjoint(real["hash"].to_pylist())
