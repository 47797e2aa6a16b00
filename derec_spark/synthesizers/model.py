"""Trains, serializes and samples a synthesizer together with its encoders. Spark tasks use only this interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib import import_module
from typing import Any, Protocol, Self

import numpy as np

from derec_spark.config.registry import SYNTHESIZERS, validate_synthesizers
from derec_spark.constraints.preparation import prepare_batch
from derec_spark.constraints.structure import BatchStructure
from derec_spark.derec.batch import SubjectBatch
from derec_spark.encoding.log import EncodedLog, LogEncoder
from derec_spark.synthesizers import serialization
from derec_spark.synthesizers.options import Preset, SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights
from simpro_spark.errors import InputError


class Synthesizer(Protocol):
    """A generative model of encoded logs.

    An implementation is a dataclass that pydantic can serialize as JSON, so it stores its arrays in the weights. A
    conditional synthesizer also has `merge`.
    """

    @property
    def notes(self) -> list[str]:
        """The messages about this model for the run's summary."""

    @property
    def training_row_count(self) -> int | None:
        """The training table's row count if each sampled row becomes a separate subject, and otherwise None."""

    @classmethod
    def fit(
        cls, logs: Mapping[str, EncodedLog], sampled_logs: Sequence[str], options: TrainingOptions
    ) -> tuple[Self, Weights]: ...

    def sample(
        self,
        encoders: Mapping[str, LogEncoder],
        weights: Weights,
        condition_logs: Mapping[str, EncodedLog],
        subject_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> dict[str, EncodedLog]: ...


@dataclass(frozen=True)
class ModelMetadata[S]:
    """The part of a model that is serialized as JSON: everything except the weights."""

    name: str
    preset: Preset | None
    encoders: dict[str, LogEncoder]
    synthesizer: S
    structure: BatchStructure = field(default_factory=BatchStructure)


@dataclass(frozen=True)
class TrainedModel:
    metadata: ModelMetadata[Any]
    weights: Weights

    @property
    def preset(self) -> Preset | None:
        """The hyperparameter preset, or None for `joint`, which has no presets."""
        return self.metadata.preset

    @property
    def notes(self) -> list[str]:
        return self.metadata.synthesizer.notes

    def get_equivalent_subject_count(self, real_subject_count: int) -> int:
        """Return the number of subjects to sample to match the size of the real data, for tests that count rows.

        This is `real_subject_count`, unless the synthesizer returns each sampled row as a separate subject.
        """
        training_row_count = self.metadata.synthesizer.training_row_count
        return real_subject_count if training_row_count is None else training_row_count

    def sample(self, subject_count: int, options: SamplingOptions) -> SubjectBatch:
        """Sample `subject_count` new subjects, each with a row in at least one log."""
        return self._sample_and_decode({}, subject_count, options)

    def sample_conditional(self, condition_batch: SubjectBatch, options: SamplingOptions) -> SubjectBatch:
        """Sample the remaining logs for the subjects of `condition_batch`, conditional on the logs that it contains."""
        _validate_conditional(self.metadata.name)
        return self._sample_and_decode(condition_batch, len(next(iter(condition_batch.values())).row_counts), options)

    def to_bytes(self) -> bytes:
        return serialization.serialize_model(self.metadata, _get_metadata_type(self.metadata.name), self.weights)

    @staticmethod
    def from_bytes(data: bytes) -> "TrainedModel":
        return TrainedModel(
            *serialization.deserialize_model(data, lambda metadata: _get_metadata_type(metadata["name"]))
        )

    def _sample_and_decode(
        self, condition_batch: SubjectBatch, subject_count: int, options: SamplingOptions
    ) -> SubjectBatch:
        encoders, rng = self.metadata.encoders, np.random.default_rng([options.seed, options.chunk_index])
        structure = self.metadata.structure
        condition_batch = structure.index_batch(condition_batch)
        condition_logs = {
            name: encoders[name].encode(log) for name, log in structure.reduce_batch(condition_batch).items()
        }
        encoded_logs = self.metadata.synthesizer.sample(
            encoders, self.weights, condition_logs, subject_count, options, rng
        )
        chunk = options.chunk_index, options.chunk_count
        batch = {name: encoders[name].decode(log, rng, *chunk) for name, log in encoded_logs.items()}
        return structure.restore_batch(batch, condition_batch, rng, *chunk)


def train_model(
    batch: SubjectBatch, options: TrainingOptions, *, sampled_logs: Sequence[str] | None = None
) -> TrainedModel:
    """Fit the encoders and a synthesizer to `batch`.

    The synthesizer models `sampled_logs` (default: all logs), each conditional on the logs that precede it in `batch`.
    """
    name, synthesizer_class = options.synthesizer, _import_synthesizer_class(options.synthesizer)
    if sampled_logs is not None and list(sampled_logs) != list(batch):
        _validate_conditional(name)
    sampled_logs = list(batch) if sampled_logs is None else sampled_logs
    prepared = prepare_batch(
        batch,
        options.hints,
        discovers_structure=SYNTHESIZERS[name].is_conditional and not options.independent_logs,
        condition_names=batch.keys() - set(sampled_logs) if options.is_for_handback else (),
    )
    synthesizer, weights = synthesizer_class.fit(prepared.logs, sampled_logs, replace(options, hints=prepared.hints))
    preset = None if name == "joint" else options.resolved_preset
    return TrainedModel(ModelMetadata(name, preset, prepared.encoders, synthesizer, prepared.structure), weights)


def merge_models(models: Sequence[TrainedModel]) -> TrainedModel:
    """Merge `models`, which were trained on the same batch with different `sampled_logs`."""
    synthesizer = reduce(lambda a, b: a.merge(b), (model.metadata.synthesizer for model in models))
    weights = {key: value for model in models for key, value in model.weights.items()}
    return TrainedModel(replace(models[0].metadata, synthesizer=synthesizer), weights)


def _import_synthesizer_class(name: str) -> type[Synthesizer]:
    validate_synthesizers([name])
    module_name, _, class_name = SYNTHESIZERS[name].class_path.partition(":")
    return getattr(import_module(f"{__package__}.{module_name}"), class_name)


def _get_metadata_type(name: str) -> Any:
    return ModelMetadata[_import_synthesizer_class(name)]  # type: ignore[misc]


def _validate_conditional(name: str) -> None:
    if not SYNTHESIZERS[name].is_conditional:
        raise InputError(f"The synthesizer {name} cannot sample one log conditional on another. Use joint instead.")
