"""Runs the torch synthesizers' training loop. Its budget is a step count, not a time, so a seed fixes the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR


@dataclass(frozen=True)
class OptimizerConfig:
    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0


def run_optimizer(
    network: nn.Module,
    compute_loss: Callable[[Tensor], Tensor],
    row_weights: np.ndarray,
    config: OptimizerConfig,
    rate_factors: np.ndarray,
    rng: np.random.Generator,
    penalties: Mapping[str, float | Tensor] | None = None,
) -> None:
    """Take one AdamW step for each of `rate_factors`, which scale the learning rate, on rows sampled by `row_weights`.

    `compute_loss` maps row indices to their mean loss. `penalties` maps parameter names to L2 coefficients. The L2
    term is added to the gradient, before Adam's scaling, so it is a prior on the weights and not weight decay.
    """
    parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    penalized_parameters = [(parameters[name], coefficient) for name, coefficient in (penalties or {}).items()]
    optimizer = AdamW(
        parameters.values(), config.learning_rate, betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
    )
    # LambdaLR also evaluates the step after the last one.
    scheduler = LambdaLR(optimizer, np.append(rate_factors, 0).tolist().__getitem__)
    batches = _sample_row_indices(row_weights, len(rate_factors) * config.batch_size, rng).view(len(rate_factors), -1)
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)  # AdamW would skip a parameter that a batch does not use.
    network.train()
    for rate_factor, row_indices in zip(rate_factors, batches.to(next(network.parameters()).device), strict=True):
        compute_loss(row_indices).backward()
        with torch.no_grad():
            for parameter, coefficient in penalized_parameters:
                parameter.grad += parameter * (coefficient * rate_factor)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
    network.eval()


def _sample_row_indices(row_weights: np.ndarray, sample_count: int, rng: np.random.Generator) -> Tensor:
    """Return `sample_count` shuffled row indices, sampled in proportion to `row_weights`.

    The sampling is systematic, so each row's count differs from its expected count by less than 1.
    """
    cumulative = np.cumsum(row_weights)
    points = (np.arange(sample_count) + rng.random()) * (cumulative[-1] / sample_count)
    return torch.from_numpy(rng.permutation(np.searchsorted(cumulative, points).clip(max=len(row_weights) - 1)))
