"""Lists the synthesizers without importing them or Spark, so that settings can be validated quickly."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from derec_spark.config.suggestions import suggest_name
from simpro_spark.errors import InputError

MIN_TRAINING_SUBJECTS = 20

Preset = Literal["published", "small"]
"""The model size of the baseline synthesizers."""


@dataclass(frozen=True)
class SynthesizerSpec:
    """The properties of a synthesizer that are needed before it is imported."""

    class_path: str
    """The class, as module:name relative to `derec_spark.synthesizers`."""
    extra: str | None = None
    """The optional dependency that it needs, which is also the name of the pip extra."""
    is_conditional: bool = False
    """Whether it can sample one log conditioned on the others, which hand-back and per-log training tasks require."""
    uses_derec: bool = True
    """If False, it trains without parent tables, and the log with the most contextual columns comes first."""


SYNTHESIZERS = {
    "joint": SynthesizerSpec("joint.synthesizer:JointSynthesizer", is_conditional=True),
    "realtabformer": SynthesizerSpec(
        "baselines.realtabformer.synthesizer:RealtabformerSynthesizer", extra="realtabformer"
    ),
    "control": SynthesizerSpec(
        "baselines.realtabformer.synthesizer:ControlSynthesizer", extra="realtabformer", uses_derec=False
    ),
    "ctgan": SynthesizerSpec("baselines.flat.ctgan:CtganSynthesizer", extra="ctgan"),
    "tabddpm": SynthesizerSpec("baselines.flat.tabddpm:TabddpmSynthesizer"),
    "macode": SynthesizerSpec("baselines.macode.synthesizer:MacodeSynthesizer"),
}


def validate_synthesizers(names: Iterable[str]) -> None:
    """Raise InputError if one of `names` is unknown, or needs a package that is not installed."""
    for name in names:
        if name not in SYNTHESIZERS:
            choices = ", ".join(SYNTHESIZERS)
            raise InputError(
                f"There is no synthesizer {name!r}. {suggest_name(name, SYNTHESIZERS)} Choose from {choices}."
            )
        if (extra := SYNTHESIZERS[name].extra) and find_spec(extra) is None:
            raise InputError(
                f"The synthesizer {name} needs the package {extra}. "
                f"Install it on the driver and the executors with: pip install 'derec-simpro[{extra}]'"
            )


def validate_row_count(row_count: int) -> None:
    if row_count < MIN_TRAINING_SUBJECTS:
        raise InputError(
            f"The table has {row_count} rows, too few to train on. At least {MIN_TRAINING_SUBJECTS} are required."
        )
