"""Computes p_value, p_pair and distance for a column pair from its contingency tables in two datasets."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, kolmogorov, xlogy

from simpro_spark.data.levels import Discretizer
from simpro_spark.data.schema import Method
from simpro_spark.fidelity.kolmogorov import compute_ks_p_values

_MAX_CHUNK_CELLS = 1 << 15


@dataclass(frozen=True)
class ConditionalCounts:
    """One dataset's counts of several targets, under each condition of one conditioning column."""

    tables: list[np.ndarray]
    """Per target: conditions by levels."""
    totals: np.ndarray
    """Per condition: the row sum, which is equal in all `tables`."""
    sample_sizes: np.ndarray
    """Per condition: the sample size that the tests assume."""


def compare_conditionals(
    real: ConditionalCounts, other: ConditionalCounts, targets: list[Discretizer], method: Method
) -> np.ndarray:
    """Compare `other` with `real`, and return one row of (p_value, p_pair, distance) for each of `targets`."""
    if not (real.totals.any() and other.totals.any()):
        # Two empty datasets get the best scores, and exactly one empty dataset gets the worst.
        are_both_empty = real.totals.any() == other.totals.any()
        return np.array(
            [[are_both_empty, are_both_empty, 0 if are_both_empty else _compute_span(target)] for target in targets],
            float,
        )
    condition_indices = np.flatnonzero(real.totals)
    weights, is_shared = real.totals[condition_indices] / real.totals.sum(), other.totals[condition_indices] > 0
    m, n = real.sample_sizes[condition_indices], other.sample_sizes[condition_indices]
    ks_statistics, distances, g_p_values = np.stack(
        [_compute_condition_statistics(real, other, i, t, method) for i, t in enumerate(targets)], 1
    )

    # The probability, under the null hypothesis, that all subjects with a condition are in the real dataset.
    valid_p_values = np.tile((1 + other.sample_sizes.sum() / real.sample_sizes.sum()) ** -m, (len(targets), 1))
    if method == "paper":
        valid_p_values[:, is_shared] = compute_ks_p_values(
            ks_statistics[:, is_shared], m[is_shared], n[is_shared], weights[is_shared]
        )
        p_values = valid_p_values * is_shared
    else:
        is_ordered = np.array([[target.positions is not None] for target in targets])
        p_values = np.where(
            is_shared,
            np.where(is_ordered, kolmogorov(ks_statistics * np.sqrt(m * n / (m + n))), g_p_values),
            valid_p_values,
        )
        # KS is insensitive to rare levels, such as a click flag's, so it is combined with the G-test by a Bonferroni
        # factor of 2. Where only the G-test applies, the factor covers the error of its chi-square approximation in
        # small conditions.
        valid_p_values = np.where(is_shared, 2 * np.minimum(p_values, g_p_values), p_values)
    # Weighted Bonferroni correction, with each condition's probability as its weight.
    p_pair = np.minimum(1, (valid_p_values / weights).min(axis=1))
    return np.column_stack([np.minimum(1, p_values @ weights), p_pair, distances @ weights])


def _compute_condition_statistics(
    real: ConditionalCounts, other: ConditionalCounts, target_index: int, target: Discretizer, method: Method
) -> np.ndarray:
    """Return three rows with a value per real condition: the KS statistic, the distance and the G-test's p-value."""
    condition_indices = np.flatnonzero(real.totals)
    statistics = np.ones((3, len(condition_indices)))
    chunk_size = max(1, _MAX_CHUNK_CELLS // target.level_count)
    # For a condition that `other` lacks, use its marginal distribution.
    marginal = (
        None if other.totals[condition_indices].all() else other.tables[target_index].sum(axis=0) / other.totals.sum()
    )
    for start in range(0, len(condition_indices), chunk_size):
        row_indices, out = condition_indices[start : start + chunk_size], statistics[:, start : start + chunk_size]
        p, q = real.tables[target_index][row_indices], other.tables[target_index][row_indices]
        p /= real.totals[row_indices, None]
        q /= np.where(other.totals[row_indices] > 0, other.totals[row_indices], 1)[:, None]
        if marginal is not None:
            q[other.totals[row_indices] == 0] = marginal
        if method == "safe":
            out[2] = compute_g_test_p_values(
                p * real.sample_sizes[row_indices, None], q * np.maximum(other.sample_sizes[row_indices, None], 1)
            )
        if target.positions is None:
            out[1] = np.abs(p - q).sum(axis=1) / 2
        else:
            out[:2] = _compute_ks_and_distance(p, q, target)
    return statistics


def _compute_ks_and_distance(p: np.ndarray, q: np.ndarray, target: Discretizer) -> tuple[np.ndarray, np.ndarray]:
    """Return the KS statistic and the Wasserstein distance for each row of `p` and `q`.

    KS treats null as the last level. For the distance, null is the span of `target` away from every value.
    """
    assert target.positions is not None
    steps = np.diff(target.positions)
    cdf_differences = p - q
    np.abs(np.cumsum(cdf_differences, axis=1, out=cdf_differences), out=cdf_differences)
    if not (p[:, -1].any() or q[:, -1].any()):
        return cdf_differences.max(axis=1), cdf_differences[:, :-2] @ steps
    non_null_totals = np.array([p[:, :-1].sum(axis=1), q[:, :-1].sum(axis=1)])
    scales = non_null_totals.min(axis=0) / np.where(non_null_totals > 0, non_null_totals, 1)
    non_null_differences = np.abs(np.cumsum(p[:, :-2] * scales[0, :, None] - q[:, :-2] * scales[1, :, None], axis=1))
    null_distances = np.abs(p[:, -1] - q[:, -1]) * _compute_span(target)
    return cdf_differences.max(axis=1), non_null_differences @ steps + null_distances


def _compute_span(target: Discretizer) -> float:
    return 1 if target.positions is None else max(1, float(np.ptp(target.positions)))


def compute_g_test_p_values(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, per row, the G-test's p-value that the counts `first` and `second` have the same distribution."""
    pooled = first + second
    m, n = first.sum(axis=1), second.sum(axis=1)
    level_terms = (xlogy(first, first) + xlogy(second, second) - xlogy(pooled, pooled)).sum(axis=1)
    statistic = 2 * (level_terms - xlogy(m, m) - xlogy(n, n) + xlogy(m + n, m + n))
    # Each level contributes its expected term of the statistic: 1 if it is frequent, 1.4 with one or two subjects.
    degrees_of_freedom = (np.minimum(pooled, 1) * (1 + 0.8 / np.maximum(pooled, 2))).sum(axis=1) - 1
    return chdtrc(np.maximum(degrees_of_freedom, 1), np.round(statistic, 7).clip(0))
