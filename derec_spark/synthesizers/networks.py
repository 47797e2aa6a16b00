"""Seeds torch, and converts between torch networks and NumPy weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from derec_spark.synthesizers.serialization import Weights, select_by_prefix


@contextmanager
def seed_torch(rng: np.random.Generator, device: str) -> Iterator[None]:
    """Seed torch from `rng`, and on exit restore its generator states for the CPU and `device`."""
    with torch.random.fork_rng([] if device == "cpu" else [device]):
        torch.manual_seed(int(rng.integers(2**62)))
        yield


def export_weights(network: nn.Module, prefix: str = "") -> Weights:
    return {prefix + key: value.cpu().numpy() for key, value in network.state_dict().items()}


def build_state_dict(weights: Weights, prefix: str = "") -> dict[str, Tensor]:
    return {key: torch.tensor(value) for key, value in select_by_prefix(weights, prefix).items()}


def restore_network[Network: nn.Module](network: Network, weights: Weights, device: str, prefix: str = "") -> Network:
    """Load the `weights` under `prefix` into `network`, and return it on `device` in evaluation mode."""
    network.load_state_dict(build_state_dict(weights, prefix))
    return network.to(device).eval()
