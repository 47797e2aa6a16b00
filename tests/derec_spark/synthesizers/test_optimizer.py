import numpy as np
import pytest
import torch

from derec_spark.synthesizers.optimizer import OptimizerConfig, run_optimizer


def fit_weight(penalties):
    """Minimize (weight - 1) ** 2 / 2 under `penalties`, and return the weight."""
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    config, rng = OptimizerConfig(300, 1, 0.02), np.random.default_rng(0)
    run_optimizer(
        network, lambda _: (network.weight - 1).square().sum() / 2, np.ones(1), config, np.ones(300), rng, penalties
    )
    return network.weight.item()


@pytest.mark.parametrize(("penalties", "expected_weight"), [(None, 1), ({"weight": 3.0}, 0.25)])
def test_penalty_shifts_optimum_like_gaussian_prior(penalties, expected_weight):
    assert fit_weight(penalties) == pytest.approx(expected_weight, abs=0.01)


def test_penalty_for_unknown_parameter_raises():
    with pytest.raises(KeyError, match="renamed"):
        fit_weight({"renamed": 1.0})
