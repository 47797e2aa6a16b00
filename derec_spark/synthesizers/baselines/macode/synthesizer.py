"""Runs MaCoDE as a baseline on the join. As in every log synthesizer, null is a value and not a missing cell."""

import numpy as np

from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.flat.synthesizer import JoinedTableSynthesizer
from derec_spark.synthesizers.baselines.macode import estimator
from derec_spark.synthesizers.baselines.vocabulary import MISSING_CODE, impute_hot_deck
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights


class MacodeSynthesizer(JoinedTableSynthesizer):
    def fit_codes(
        self, sub_columns: list[SubColumn], codes: np.ndarray, options: TrainingOptions, rng: np.random.Generator
    ) -> Weights:
        # Impute the cells of absent logs. If left masked, any sampled cell would imply that its log is present.
        return estimator.fit_network(self.vocabulary, impute_hot_deck(codes, rng), options, rng)

    def sample_codes(
        self,
        sub_columns: list[SubColumn],
        weights: Weights,
        row_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> np.ndarray:
        masked_codes = np.full((row_count, len(self.vocabulary.code_counts)), MISSING_CODE)
        return estimator.impute_codes(self.vocabulary, self.preset, weights, masked_codes, options, rng)
