"""Pools the estimates from several imputations of a table into one estimate and interval, by Rubin's rules."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from simpro_spark.errors import InputError


@dataclass(frozen=True)
class PooledEstimate:
    """A pooled estimate with its confidence interval. Each field has the shape of one imputation's estimates."""

    estimate: np.ndarray
    variance: np.ndarray
    """The mean within-imputation variance plus (1 + 1/M) times the between-imputation variance, for M imputations."""
    degrees_of_freedom: np.ndarray
    low: np.ndarray
    high: np.ndarray


def pool(estimates: ArrayLike, variances: ArrayLike, *, confidence: float = 0.95) -> PooledEstimate:
    """Return the pooled estimate and its interval at the level `confidence`.

    `estimates` and `variances` have one row per imputation. A variance is the squared standard error of its estimate.
    """
    estimates, variances = np.atleast_1d(np.asarray(estimates, float)), np.asarray(variances, float)
    imputation_count = len(estimates)
    if imputation_count < 2:
        raise InputError(
            f"Pooling needs at least 2 imputations, and `estimates` has {imputation_count}. Increase `draws`."
        )
    if estimates.shape != variances.shape:
        raise InputError(
            f"`estimates` has the shape {estimates.shape} and `variances` has {variances.shape}. "
            "Pass one variance per estimate."
        )
    if (variances < 0).any():
        raise InputError("`variances` contains a negative value. Pass the squared standard errors.")
    if not 0 < confidence < 1:
        raise InputError(f"`confidence` is {confidence}. It must be greater than 0 and less than 1.")
    between_variance = (1 + 1 / imputation_count) * estimates.var(0, ddof=1)
    total_variance = variances.mean(0) + between_variance
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        degrees_of_freedom = np.where(
            between_variance > 0, (imputation_count - 1) * (total_variance / between_variance) ** 2, np.inf
        )
    estimate = estimates.mean(0)
    margin = stats.t.ppf((1 + confidence) / 2, degrees_of_freedom) * np.sqrt(total_variance)
    return PooledEstimate(estimate, total_variance, degrees_of_freedom, estimate - margin, estimate + margin)
