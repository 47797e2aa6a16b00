"""Defines the options for training a synthesizer and for sampling from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from derec_spark.config.hints import Hints
from derec_spark.config.registry import Preset


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    synthesizer: str = "joint"
    seed: int = 0
    steps: int | None = None
    """The maximum number of optimizer steps per network. None derives it from the size of the data."""
    independent_logs: bool = False
    """Whether each child table is conditioned only on the parent, as in the paper's Connect."""
    is_for_handback: bool = False
    """True if the model is never published and never conditioned on one of its training subjects."""
    hints: Mapping[str, Hints] = field(default_factory=dict)
    preset: Preset | None = None
    """The model size of every synthesizer except `joint`. None selects it by `device`."""
    device: str = "cpu"

    @property
    def resolved_preset(self) -> Preset:
        return self.preset or ("small" if self.device == "cpu" else "published")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    seed: int = 0
    temperature: float = 1.0
    chunk_index: int = 0
    """The index among the `chunk_count` chunks of one output. Each chunk has its own random stream and row ids."""
    chunk_count: int = 1
    device: str = "cpu"
