import subprocess
import sys

import pytest

from derec_spark.config.registry import validate_synthesizers
from derec_spark.synthesizers import serialization
from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from simpro_spark.errors import InputError
from tests.support.baseline_batches import generate_correlated_batch


def test_unknown_synthesizer_error_suggests_nearest_name():
    with pytest.raises(InputError, match="nearest valid name is 'ctgan'"):
        validate_synthesizers(["joint", "ct-gan"])


@pytest.mark.parametrize(("synthesizer_name", "extra"), [("control", "realtabformer"), ("ctgan", "ctgan")])
def test_missing_extra_error_includes_install_command(synthesizer_name, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(InputError, match=rf"pip install 'derec-simpro\[{extra}\]'"):
        validate_synthesizers([synthesizer_name])


def test_default_preset_depends_on_device():
    assert TrainingOptions().resolved_preset == "small"
    assert TrainingOptions(device="cuda").resolved_preset == "published"
    assert TrainingOptions(device="cuda", preset="small").resolved_preset == "small"


@pytest.mark.parametrize("synthesizer_name", ["macode", "ctgan"])
def test_published_preset_is_serialized_and_samples_on_cpu(synthesizer_name):
    batch = generate_correlated_batch(30)
    model = TrainedModel.from_bytes(
        train_model(batch, TrainingOptions(synthesizer=synthesizer_name, preset="published", steps=1)).to_bytes()
    )
    assert model.preset == "published"
    assert model.sample(7, SamplingOptions())["a"].child.num_rows == 7
    joined_row_count = (batch["a"].row_counts * batch["b"].row_counts.clip(min=1)).sum()
    assert model.get_equivalent_subject_count(30) == pytest.approx(joined_row_count, rel=0.2)


def test_corrupt_and_newer_model_files_are_rejected(monkeypatch):
    model = train_model(generate_correlated_batch(30), TrainingOptions(synthesizer="tabddpm", steps=1))
    with pytest.raises(InputError, match="damaged"):
        TrainedModel.from_bytes(model.to_bytes()[:-9])
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "MODEL_FORMAT_VERSION", serialization.MODEL_FORMAT_VERSION + 1)
        newer_model_bytes = model.to_bytes()
    with pytest.raises(InputError, match="Upgrade"):
        TrainedModel.from_bytes(newer_model_bytes)


def test_model_module_imports_no_baseline_or_spark():
    code = "import sys, derec_spark.synthesizers.model; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pyspark", "transformers", "ctgan", "sklearn"} & set(modules)
