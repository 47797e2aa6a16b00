"""Implements TabDDPM (Kotelnikov et al., 2023). Numeric codes are mapped to normal scores through their CDF."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.flat.column_types import ColumnTypeSplit
from derec_spark.synthesizers.baselines.flat.diffusion import MAX_NORMAL_SCORE, DiffusionNetwork
from derec_spark.synthesizers.baselines.flat.synthesizer import JoinedTableSynthesizer
from derec_spark.synthesizers.baselines.vocabulary import compute_cdf
from derec_spark.synthesizers.networks import export_weights, restore_network, seed_torch
from derec_spark.synthesizers.optimizer import OptimizerConfig, run_optimizer
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights

# Weight keys in stored models.
NETWORK_PREFIX, CDF_KEY = "network/", "shares/{}"
SAMPLING_BATCH_CELLS = {"cpu": 1 << 18, "gpu": 1 << 25}
"""The target for row count times network input width in one sampling batch, by device type."""


@dataclass(frozen=True)
class TabddpmHyperparameters:
    width: int
    timestep_count: int
    optimizer_config: OptimizerConfig


PRESETS = {
    "published": TabddpmHyperparameters(
        256, 1000, OptimizerConfig(step_count=20_000, batch_size=4096, learning_rate=1e-3, weight_decay=1e-5)
    ),
    "small": TabddpmHyperparameters(
        128, 100, OptimizerConfig(step_count=1500, batch_size=128, learning_rate=4e-3, weight_decay=1e-5)
    ),
}


class TabddpmSynthesizer(JoinedTableSynthesizer):
    def fit_codes(
        self, sub_columns: list[SubColumn], codes: np.ndarray, options: TrainingOptions, rng: np.random.Generator
    ) -> Weights:
        type_split = ColumnTypeSplit.from_vocabulary(self.vocabulary)
        optimizer_config = PRESETS[self.preset].optimizer_config
        optimizer_config = replace(optimizer_config, step_count=options.steps or optimizer_config.step_count)
        numeric_codes, categorical_codes = type_split.split_codes(codes, rng)
        quantiles, weights = np.empty(numeric_codes.shape), {}
        for i, (column, bin_count) in enumerate(zip(numeric_codes.T, type_split.bin_counts, strict=True)):
            cdf = weights[CDF_KEY.format(i)] = compute_cdf(column, bin_count)
            quantiles[:, i] = rng.uniform(cdf[column], cdf[column + 1])
        normal_scores = torch.tensor(ndtri(quantiles), device=options.device)
        normal_scores = normal_scores.clamp(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE).float()
        category_tensor = torch.tensor(categorical_codes, device=options.device)
        with seed_torch(rng, options.device):
            network = self._build_network(type_split).to(options.device)
            learning_rate_factors = np.linspace(1, 0, optimizer_config.step_count, endpoint=False)
            run_optimizer(
                network,
                lambda row_indices: network.compute_loss(normal_scores[row_indices], category_tensor[row_indices]),
                np.ones(len(codes)),
                optimizer_config,
                learning_rate_factors,
                rng,
            )
        return weights | export_weights(network, NETWORK_PREFIX)

    def sample_codes(
        self,
        sub_columns: list[SubColumn],
        weights: Weights,
        row_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> np.ndarray:
        type_split = ColumnTypeSplit.from_vocabulary(self.vocabulary)
        with seed_torch(rng, options.device), torch.inference_mode():
            network = restore_network(self._build_network(type_split), weights, options.device, NETWORK_PREFIX)
            batch_cell_count = SAMPLING_BATCH_CELLS["cpu" if options.device == "cpu" else "gpu"]
            batch_size = max(64, batch_cell_count // network.input_projection.in_features)
            batches = [
                network.sample(min(batch_size, row_count - start), options.temperature)
                for start in range(0, row_count, batch_size)
            ]
        normal_scores, categorical_codes = (torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True))
        numeric_codes = np.empty(normal_scores.shape, np.int64)
        for i, column in enumerate(ndtr(normal_scores).T):
            numeric_codes[:, i] = np.searchsorted(weights[CDF_KEY.format(i)][1:-1], column)
        return type_split.merge_codes(numeric_codes, categorical_codes)

    def _build_network(self, type_split: ColumnTypeSplit) -> DiffusionNetwork:
        hyperparameters = PRESETS[self.preset]
        return DiffusionNetwork(
            len(type_split.numeric_indices),
            type_split.category_counts,
            hyperparameters.width,
            hyperparameters.timestep_count,
        )
