"""Implements the four missingness mechanisms of MaCoDE's experiments. Each maps a numeric matrix to a mask."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

PREDICTOR_FRACTION = 0.3


def sample_mcar_mask(values: np.ndarray, missing_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Mask each cell independently with probability `missing_rate` (missing completely at random)."""
    return rng.random(values.shape) < missing_rate


def sample_mar_mask(values: np.ndarray, missing_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Mask cells by a logistic model of some predictor columns, which stay complete (missing at random)."""
    return _sample_logistic_mask(values, missing_rate, rng)[0]


def sample_mnar_logistic_mask(values: np.ndarray, missing_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Mask cells as `sample_mar_mask` does, then mask the predictor columns at random (missing not at random)."""
    is_missing, predictor_indices = _sample_logistic_mask(values, missing_rate, rng)
    is_missing[:, predictor_indices] = sample_mcar_mask(values[:, predictor_indices], missing_rate, rng)
    return is_missing


def sample_mnar_quantile_mask(values: np.ndarray, missing_rate: float, rng: np.random.Generator) -> np.ndarray:
    """Mask only values outside the interquartile range. PREDICTOR_FRACTION of the columns stay complete."""
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    is_missing = ((values < low) | (values > high)) & sample_mcar_mask(values, missing_rate, rng)
    is_missing[:, _split_columns(values, rng)[0]] = False
    return is_missing


MECHANISMS: dict[str, Callable[[np.ndarray, float, np.random.Generator], np.ndarray]] = {
    "MCAR": sample_mcar_mask,
    "MAR": sample_mar_mask,
    "MNARL": sample_mnar_logistic_mask,
    "MNARQ": sample_mnar_quantile_mask,
}


def _sample_logistic_mask(
    values: np.ndarray, missing_rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    predictor_indices, target_indices = _split_columns(values, rng)
    coefficients = rng.normal(size=(len(predictor_indices), len(target_indices)))
    scores = _standardize_columns(_standardize_columns(values[:, predictor_indices]) @ coefficients)
    intercepts = [
        brentq(lambda intercept, score=score: expit(score + intercept).mean() - missing_rate, -50, 50)
        for score in scores.T
    ]
    is_missing = np.zeros(values.shape, bool)
    is_missing[:, target_indices] = rng.random(scores.shape) < expit(scores + intercepts)
    return is_missing, predictor_indices


def _split_columns(values: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return a random partition of the column indices of `values` into predictors and targets."""
    return np.split(rng.permutation(values.shape[1]), [max(1, round(PREDICTOR_FRACTION * values.shape[1]))])


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / values.std(0)
