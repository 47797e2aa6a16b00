"""Chooses a network's training schedule, and the regularization that limits memorization of single subjects."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from derec_spark.synthesizers.joint.context import POSITION_FEATURE_COUNT
from derec_spark.synthesizers.joint.examples import TrainingExamples
from derec_spark.synthesizers.joint.network import JointNetwork
from derec_spark.synthesizers.optimizer import OptimizerConfig, run_optimizer

MAX_CPU_BATCH_SIZE, MAX_GPU_BATCH_SIZE = 256, 8192
EPOCH_COUNT = 12
MIN_STEPS, MAX_STEPS = 160, 700
LEARNING_RATE = 1.2e-2
WARMUP_STEPS, DECAY_FRACTION = 20, 0.5
ROW_PENALTY, CONTEXT_PENALTY = 15.0, 40.0
SHORT_LOG_ROW_COUNT, MAX_SHORT_LOG_FACTOR = 12, 4.0
"""With few rows per subject, memorizing a row memorizes a subject.

The penalties therefore grow by up to MAX_SHORT_LOG_FACTOR when the harmonic mean row count is below
SHORT_LOG_ROW_COUNT.
"""
EMBEDDING_PENALTY_FACTOR, POSITION_PENALTY_FACTOR = 0.6, 0.1


def train_network(
    network: JointNetwork,
    examples: TrainingExamples,
    row_counts: np.ndarray,
    step_count: int | None,
    rng: np.random.Generator,
) -> None:
    """Train `network` on `examples` for `step_count` steps. None means EPOCH_COUNT epochs, within the step limits."""
    row_count = len(examples.subject_indices)
    batch_size = min(MAX_CPU_BATCH_SIZE, max(64, row_count // 8))
    step_count = step_count or int(np.clip(EPOCH_COUNT * row_count / batch_size, MIN_STEPS, MAX_STEPS))
    if examples.context.is_cuda:
        # On a GPU, the time per step is about constant up to MAX_GPU_BATCH_SIZE.
        batch_size = min(MAX_GPU_BATCH_SIZE, max(batch_size, EPOCH_COUNT * row_count // step_count))
    step_indices = np.arange(step_count)
    warmup_factors = (step_indices + 1) / WARMUP_STEPS
    decay_factors = (1 - step_indices / step_count) / DECAY_FRACTION
    rate_factors = np.minimum(warmup_factors, decay_factors).clip(max=1)
    penalties = _compute_penalties(examples, row_counts[row_counts > 0])
    _initialize_from_marginals(network, examples)
    compute_loss = partial(examples.compute_loss, network)
    config = OptimizerConfig(step_count, batch_size, LEARNING_RATE)
    run_optimizer(network, compute_loss, examples.row_weights, config, rate_factors, rng, penalties)


def _compute_penalties(examples: TrainingExamples, row_counts: np.ndarray) -> dict[str, float | Tensor]:
    """Return the L2 coefficients by parameter name: a Gaussian prior that weakens as the sample size grows.

    The context describes a subject, so the sample size for its weights is the number of subjects, not of rows.
    """
    factor = float(np.clip(SHORT_LOG_ROW_COUNT * np.mean(1 / row_counts), 1, MAX_SHORT_LOG_FACTOR))
    effective_row_count = examples.row_weights.sum() ** 2 / (examples.row_weights**2).sum()
    row_penalty = factor * ROW_PENALTY * _compute_penalty_scale(effective_row_count)
    context_penalties = torch.full_like(
        examples.context[0], factor * CONTEXT_PENALTY * _compute_penalty_scale(len(row_counts))
    )
    if examples.positions.any():
        context_penalties[:POSITION_FEATURE_COUNT] *= POSITION_PENALTY_FACTOR
    return {
        "context_projection.weight": context_penalties,
        **dict.fromkeys(
            ["residual_layer.weight", "input_projection", "head_projection", "query_projection"], row_penalty
        ),
        **dict.fromkeys(["embedding", "keys"], EMBEDDING_PENALTY_FACTOR * row_penalty),
    }


def _compute_penalty_scale(sample_size: float) -> float:
    """Return 1 / `sample_size`, but below 700 a value proportional to the sampling noise, 1 / sqrt(`sample_size`).

    The smaller penalty lets the network learn strong dependencies from small samples.
    """
    return min(1 / sample_size, (700 * sample_size) ** -0.5)


@torch.no_grad()
def _initialize_from_marginals(network: JointNetwork, examples: TrainingExamples) -> None:
    """Standardize the context of `network`, and set its candidate logits to the log marginal counts of `examples`."""
    network.context_mean.copy_(examples.context.mean(0))
    network.context_std.copy_(examples.context.std(0, correction=0).clamp(min=0.5))
    row_weights = torch.from_numpy(examples.row_weights / examples.row_weights.mean()).float()
    heads = zip(
        network.logit_offset.split(network.head_sizes), network.candidate_counts, examples.targets.cpu(), strict=True
    )
    for bias, candidate_count, targets in heads:
        bias[:candidate_count] = (torch.bincount(targets + 1, row_weights, candidate_count + 1)[1:] + 0.1).log()
