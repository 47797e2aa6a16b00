"""Trains MaCoDE on a code matrix, and imputes the missing cells of one."""

import math

import numpy as np
import torch

from derec_spark.synthesizers.baselines.macode.network import MacodeHyperparameters, MacodeNetwork
from derec_spark.synthesizers.baselines.vocabulary import MISSING_CODE, LevelVocabulary
from derec_spark.synthesizers.networks import export_weights, restore_network, seed_torch
from derec_spark.synthesizers.optimizer import OptimizerConfig, run_optimizer
from derec_spark.synthesizers.options import Preset, SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights

PUBLISHED_EPOCHS, PUBLISHED_BATCH_SIZE, PUBLISHED_LEARNING_RATE = 500, 1024, 1e-3
SMALL_EPOCHS, SMALL_MAX_STEPS, SMALL_BATCH_CELLS, SMALL_LEARNING_RATE = 150, 1000, 2048, 1e-2
SMALL_MIN_STEPS, SMALL_WARMUP_STEPS = 200, 20
IMPUTATION_BATCH_CELLS = {"cpu": 1 << 13, "gpu": 1 << 18}
PRESETS = {
    "published": MacodeHyperparameters(width=128, head_count=4, feedforward_width=512, uses_smooth_embeddings=False),
    "small": MacodeHyperparameters(width=32, head_count=2, feedforward_width=64, uses_smooth_embeddings=True),
}


def fit_network(
    vocabulary: LevelVocabulary, codes: np.ndarray, options: TrainingOptions, rng: np.random.Generator
) -> Weights:
    optimizer_config, learning_rate_factors = _build_schedule(len(codes), codes.shape[1], options)
    code_tensor = torch.tensor(codes, device=options.device)
    with seed_torch(rng, options.device):
        network = MacodeNetwork(vocabulary, PRESETS[options.resolved_preset])
        network.initialize_from_marginals(vocabulary, codes)
        network.to(options.device)
        run_optimizer(
            network,
            lambda row_indices: network.compute_loss(code_tensor[row_indices]),
            np.ones(len(codes)),
            optimizer_config,
            learning_rate_factors,
            rng,
        )
    return export_weights(network)


def impute_codes(
    vocabulary: LevelVocabulary,
    preset: Preset,
    weights: Weights,
    codes: np.ndarray,
    options: SamplingOptions,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `codes` with every MISSING_CODE replaced by a sampled code.

    The columns are sampled in random order, each conditional on the observed and the previously sampled cells.
    """
    code_tensor = torch.tensor(codes, device=options.device)
    batch_size = max(1, IMPUTATION_BATCH_CELLS["cpu" if options.device == "cpu" else "gpu"] // codes.shape[1])
    with seed_torch(rng, options.device), torch.no_grad():
        network = restore_network(MacodeNetwork(vocabulary, PRESETS[preset]), weights, options.device)
        for batch in code_tensor.split(batch_size):
            for column_index in rng.permutation(codes.shape[1]):
                row_indices = (batch[:, column_index] == MISSING_CODE).nonzero()[:, 0]
                if len(row_indices):
                    logits = network.compute_logits(batch[row_indices], column_index)
                    probabilities = (logits / options.temperature).softmax(1)
                    batch[row_indices, column_index] = torch.multinomial(probabilities, 1)[:, 0]
    return code_tensor.cpu().numpy()


def _build_schedule(row_count: int, column_count: int, options: TrainingOptions) -> tuple[OptimizerConfig, np.ndarray]:
    """Return the optimizer configuration of the preset in `options`, and the learning-rate factor of each step."""
    if options.resolved_preset == "published":
        step_count = options.steps or PUBLISHED_EPOCHS * math.ceil(row_count / PUBLISHED_BATCH_SIZE)
        batch_size = min(row_count, PUBLISHED_BATCH_SIZE)
        return OptimizerConfig(step_count, batch_size, PUBLISHED_LEARNING_RATE, weight_decay=0.01), np.ones(step_count)
    batch_size = min(row_count, int(np.clip(SMALL_BATCH_CELLS // column_count, 16, 256)))
    step_count = options.steps or int(np.clip(SMALL_EPOCHS * row_count // batch_size, SMALL_MIN_STEPS, SMALL_MAX_STEPS))
    warmup_factors = np.arange(1, step_count + 1) / SMALL_WARMUP_STEPS
    learning_rate_factors = np.minimum(warmup_factors, np.linspace(1, 0, step_count, endpoint=False))
    return OptimizerConfig(step_count, batch_size, SMALL_LEARNING_RATE, weight_decay=0.1), learning_rate_factors
