"""Damaged model files are rejected by name before Spark starts."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from derec_spark.cli import main
from derec_spark.pipeline.bundle import ModelBundle
from derec_spark.synthesizers.model import TrainedModel
from simpro_spark.errors import InputError

FORMAT_1_MODELS = Path(__file__).parents[2] / "fixtures/format_1/run/models"


@pytest.fixture
def directory(tmp_path):
    ModelBundle.load(str(FORMAT_1_MODELS)).save(str(tmp_path / "models"))
    return tmp_path / "models"


@pytest.fixture(scope="module")
def model_bytes():
    return TrainedModel.from_bytes((FORMAT_1_MODELS / "0-1.safetensors").read_bytes()).to_bytes()


def assert_rejected(directory, file_name, capsys):
    with pytest.raises(SystemExit) as raised:
        main(["sample", str(directory), f"--out={directory.parent}/out"])
    assert raised.value.code == 2
    assert f"{directory}/{file_name}" in capsys.readouterr().err
    assert not (directory.parent / "out").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:100_000] + bytes(65536) + path.read_bytes()[165_536:]),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: shutil.copy(path.with_name("0-1.safetensors"), path),
        lambda path: path.unlink(),
    ],
    ids=["zeroed", "truncated", "replaced", "missing"],
)
def test_a_damaged_weights_file_is_rejected(directory, capsys, damage):
    damage(directory / "0-0.safetensors")
    assert_rejected(directory, "0-0.safetensors", capsys)


def test_any_edit_of_the_manifest_is_rejected(directory, capsys):
    manifest = directory / "models.json"
    manifest.write_text(manifest.read_text().replace('"subject_count": 400', '"subject_count": 300'))
    assert_rejected(directory, "models.json", capsys)


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest.update(parts=[]),
        lambda manifest: manifest.update(logs={}),
        lambda manifest: manifest["parts"][0].update(files=[]),
        lambda manifest: manifest["parts"][0].update(subjects=0),
        lambda manifest: manifest["parts"][0].update(subjects_per_chunk=0),
        lambda manifest: manifest["logs"]["orders"].update(key="missing"),
    ],
)
def test_an_inconsistent_format_1_manifest_is_rejected(tmp_path, capsys, damage):
    shutil.copytree(FORMAT_1_MODELS, directory := tmp_path / "models")
    damage(manifest := json.loads((directory / "models.json").read_text()))
    (directory / "models.json").write_text(json.dumps(manifest))
    assert_rejected(directory, "models.json", capsys)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(position=st.floats(0, 1, exclude_max=True), bit_index=st.integers(0, 7))
def test_a_model_file_with_any_flipped_bit_is_rejected(model_bytes, position, bit_index):
    damaged = bytearray(model_bytes)
    damaged[int(position * len(damaged))] ^= 1 << bit_index
    with pytest.raises(InputError):
        TrainedModel.from_bytes(bytes(damaged))
