"""Defines the base class of the single-table synthesizers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from derec_spark.encoding.log import EncodedLog, LogEncoder
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.flat.join import get_joined_sub_columns, sample_join, split_join
from derec_spark.synthesizers.baselines.vocabulary import LevelVocabulary
from derec_spark.synthesizers.options import Preset, SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights

MAX_JOINED_ROWS = {"published": 100_000, "small": 5_000}


@dataclass(frozen=True)
class JoinedTableSynthesizer(ABC):
    """Trains on a sample of the join of the logs, and returns each sampled row as one subject."""

    vocabulary: LevelVocabulary
    preset: Preset
    training_row_count: int

    @abstractmethod
    def fit_codes(
        self, sub_columns: list[SubColumn], codes: np.ndarray, options: TrainingOptions, rng: np.random.Generator
    ) -> Weights:
        """Fit the model to the matrix `codes`, which can contain MISSING_CODE, and return its weights."""

    @abstractmethod
    def sample_codes(
        self,
        sub_columns: list[SubColumn],
        weights: Weights,
        row_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Sample a code matrix with `row_count` rows and no MISSING_CODE."""

    @property
    def notes(self) -> list[str]:
        return ["It models the join as one table, so each synthetic subject has at most one row in each log."]

    @classmethod
    def fit(
        cls, logs: Mapping[str, EncodedLog], sampled_logs: Sequence[str], options: TrainingOptions
    ) -> tuple[Self, Weights]:
        rng = np.random.default_rng(options.seed)
        joined_table = sample_join(logs, MAX_JOINED_ROWS[options.resolved_preset], rng)
        vocabulary = LevelVocabulary.fit(
            joined_table.sub_columns, joined_table.quantized_values, joined_table.is_missing
        )
        synthesizer = cls(vocabulary, options.resolved_preset, len(joined_table.quantized_values))
        codes = vocabulary.encode(joined_table.sub_columns, joined_table.quantized_values, joined_table.is_missing)
        return synthesizer, synthesizer.fit_codes(joined_table.sub_columns, codes, options, rng) if codes.size else {}

    def sample(
        self,
        encoders: Mapping[str, LogEncoder],
        weights: Weights,
        condition_logs: Mapping[str, EncodedLog],
        subject_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> dict[str, EncodedLog]:
        sub_columns = get_joined_sub_columns(encoders)
        codes = np.zeros((subject_count, len(self.vocabulary.code_counts)), np.int64)
        if codes.size:
            codes = self.sample_codes(sub_columns, weights, subject_count, options, rng)
        return split_join(encoders, self.vocabulary.decode(sub_columns, codes, rng))
