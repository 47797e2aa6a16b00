"""Computes vectorized p-values of the two-sample Kolmogorov-Smirnov test that approximate `scipy.stats.ks_2samp`."""

import numpy as np
from scipy.special import kolmogorov

SCIPY_EXACT_LIMIT = 10_000
"""SciPy counts lattice paths up to this sample size, and uses the one-sample distribution above it."""
SMALL_SAMPLE_SIZE = 16
LARGE_SAMPLE_SIZE = 200
"""From this size on, the series' error is below 0.01. From SMALL_SAMPLE_SIZE on, it is below 0.04 and unbiased."""
LOW_WEIGHT_THRESHOLD = 0.02
_MAX_PATH_CELLS = 1 << 16


def compute_ks_p_values(
    statistics: np.ndarray, first_sizes: np.ndarray, second_sizes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return p-values for the KS `statistics` of samples of `first_sizes` and `second_sizes`. Arguments broadcast.

    The caller averages the p-values with `weights`, so the slow exact method is used only where it affects that
    average.
    """
    statistics, m, n, weights = np.broadcast_arrays(
        statistics, np.minimum(first_sizes, second_sizes), np.maximum(first_sizes, second_sizes), weights
    )
    p_values = np.empty(statistics.shape)
    is_asymptotic = n > SCIPY_EXACT_LIMIT
    p_values[is_asymptotic] = _compute_one_sample_p_values(
        statistics[is_asymptotic], np.round(m[is_asymptotic] * n[is_asymptotic] / (m[is_asymptotic] + n[is_asymptotic]))
    )
    p_values[~is_asymptotic] = _compute_series_p_values(
        statistics[~is_asymptotic], m[~is_asymptotic], n[~is_asymptotic]
    )
    is_exact = (
        ~is_asymptotic
        & (p_values > 1e-4)
        & (m < np.where(weights < LOW_WEIGHT_THRESHOLD, SMALL_SAMPLE_SIZE, LARGE_SAMPLE_SIZE))
    )
    if is_exact.any():
        tests = np.rint([m[is_exact], n[is_exact], statistics[is_exact] * m[is_exact] * n[is_exact]]).astype(np.int64)
        p_values[is_exact] = _compute_exact_p_values(tests)
    return np.where(statistics < 1e-12, 1, p_values.clip(0, 1))


def _compute_series_p_values(statistics: np.ndarray, m: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Return Kolmogorov's limit, with Hodges' overshoot correction and two small terms fitted to exact values."""
    step = np.gcd(np.rint(m).astype(np.int64), np.rint(n).astype(np.int64))
    overshoot = (n + 2 * m) / 6 - step / 2 - (m - step) * m / n / 22
    scaled = (statistics * m * n + overshoot) / np.sqrt(m * n * (m + n))
    return kolmogorov(scaled + (scaled - 1.1) * (m + n) / (4.5 * m * n))


def _compute_one_sample_p_values(statistics: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    scaled = statistics * np.sqrt(sizes)
    p_values = kolmogorov(scaled + 1 / (6 * np.sqrt(sizes)) + (scaled - 1) / (4 * sizes))
    is_small = sizes < SMALL_SAMPLE_SIZE
    if is_small.any():
        from scipy.stats import kstwo  # Slow to import, and needed only for very unequal sample sizes.

        p_values[is_small] = kstwo.sf(statistics[is_small], sizes[is_small])
    return p_values


def _compute_exact_p_values(tests: np.ndarray) -> np.ndarray:
    """Return exact p-values for `tests`, whose rows are m, n and statistic * m * n.

    Duplicate tests are computed once, and tests of similar size are batched.
    """
    keys = (tests[0] * (SCIPY_EXACT_LIMIT + 1) + tests[1]) << 32 | tests[2]
    _, unique_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    tests = tests[:, unique_indices]
    p_values = np.empty(len(unique_indices))
    magnitudes = np.frexp(tests[1])[1]
    for magnitude in np.unique(magnitudes):
        test_indices = np.flatnonzero(magnitudes == magnitude)
        for batch in np.array_split(
            test_indices, min(len(test_indices), 1 + (len(test_indices) << int(magnitude)) // _MAX_PATH_CELLS)
        ):
            p_values[batch] = 1 - _compute_bounded_path_fraction(*tests[:, batch, None])
    return p_values[inverse_indices]


def _compute_bounded_path_fraction(m: np.ndarray, n: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """Return the fraction of lattice paths from (0, 0) to (`m`, `n`) that keep |i n - j m| below `bound`."""
    column_offsets = np.arange(n.max() + 1) * m
    paths = (column_offsets < bound).astype(float)
    for i in range(1, m.max() + 1):
        is_inside = np.abs(column_offsets - i * n) < bound
        # The factors i / (n + i) multiply to 1 / (number of paths), and prevent overflow.
        paths = np.where(i <= m, np.cumsum(paths * is_inside, axis=1) * is_inside * (i / (n + i)), paths)
    return np.take_along_axis(paths, n, axis=1)[:, 0]
