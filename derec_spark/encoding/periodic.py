"""Fits periodic distributions of quantized values: hours and weekdays, or frequent trailing digits.

They determine how a value is sampled within a bin, so a model does not have to learn them.
"""

from dataclasses import dataclass

import numpy as np

from derec_spark.encoding.arrays import FloatArray
from derec_spark.encoding.protection import has_min_subjects
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

MAX_POINT_MASSES = 300
MIN_LOG_LIKELIHOOD_GAIN = 0.02
"""The minimum gain of a trailing-digit distribution over the uniform distribution, in nats per row."""
_PERIODS = (60, 3600, *(10**power for power in range(1, 10)))
"""The candidate periods of trailing digits: minutes, hours and powers of ten."""


@dataclass(frozen=True)
class PeriodicDistribution:
    """A piecewise uniform density that repeats with the period `edges[-1]`."""

    edges: FloatArray
    """The interval edges, in quantized units, from 0 to the period."""
    cumulative_fractions: FloatArray
    """The fraction of the weight below each edge."""

    def sample_in_range(self, low: np.ndarray, high: np.ndarray, uniform_samples: np.ndarray) -> np.ndarray:
        """Map `uniform_samples` to quantized values in [low, high] by inverse transform sampling."""
        period = self.edges[-1]
        origin = np.floor(low / period) * period
        start_mass = self._compute_cumulative_mass(low - origin)
        target_mass = start_mass + uniform_samples * (self._compute_cumulative_mass(high + 1 - origin) - start_mass)
        period_offset = np.floor(np.interp(target_mass - np.floor(target_mass), self.cumulative_fractions, self.edges))
        return (origin + np.floor(target_mass) * period + period_offset).clip(low, high)

    def _compute_cumulative_mass(self, quantized_values: np.ndarray) -> np.ndarray:
        """Return the mass between 0 and each of `quantized_values`. Every full period has mass 1."""
        period_count = np.floor(quantized_values / self.edges[-1])
        return period_count + np.interp(
            quantized_values - period_count * self.edges[-1], self.edges, self.cumulative_fractions
        )


def fit_weekly_distribution(
    quantized_values: np.ndarray, subject_indices: np.ndarray, weights: np.ndarray, steps_per_second: float
) -> PeriodicDistribution | None:
    """Fit the product of a weekday distribution and a time-of-day distribution to `quantized_values`.

    The time of day has one interval per hour and one per point mass, such as midnight. Return None if there are no
    values, or if a quantization step is too long to resolve days.
    """
    steps_per_day = round(86400 * steps_per_second)
    if steps_per_day < 1 or not len(quantized_values):
        return None
    times_of_day = quantized_values % steps_per_day
    point_masses, _ = _find_point_masses(times_of_day, subject_indices, steps_per_day)
    edges = _add_point_mass_edges(np.rint(np.linspace(0, steps_per_day, 25)), point_masses)
    hour_fractions = _estimate_interval_fractions(times_of_day, edges, subject_indices, weights)
    weekday_fractions = _estimate_interval_fractions(
        quantized_values // steps_per_day % 7, np.arange(8.0), subject_indices, weights
    )
    return _build_distribution(
        np.append(steps_per_day * np.arange(7)[:, None] + edges[:-1], 7 * steps_per_day),
        np.outer(weekday_fractions, hour_fractions).ravel(),
    )


def fit_trailing_digit_distribution(
    quantized_values: np.ndarray, subject_indices: np.ndarray, weights: np.ndarray
) -> PeriodicDistribution | None:
    """Fit the frequent trailing digits of `quantized_values`, as in multiples of 25 or prices that end in .99.

    Select the period with the highest log-likelihood gain. Return None if that is below MIN_LOG_LIKELIHOOD_GAIN.
    """
    interdecile_range = np.ptp(np.quantile(quantized_values, [0.1, 0.9])) if len(quantized_values) else 0
    candidates = [
        (*_find_point_masses(quantized_values % period, subject_indices, period), period)
        for period in _PERIODS
        if 2 * period <= interdecile_range
    ]
    point_masses, gain, period = max(candidates, key=lambda candidate: candidate[1], default=(None, 0, 0))
    if point_masses is None or gain < MIN_LOG_LIKELIHOOD_GAIN:
        return None
    edges = _add_point_mass_edges(np.array([0.0, period]), point_masses)
    is_pooled = ~np.isin(edges[:-1], point_masses)
    fractions = _estimate_interval_fractions(quantized_values % period, edges, subject_indices, weights, is_pooled)
    return _build_distribution(edges, fractions)


def _find_point_masses(residues: np.ndarray, subject_indices: np.ndarray, period: int) -> tuple[np.ndarray, float]:
    """Return the common `residues` that have significantly more subjects than their neighbors, and their gain.

    The gain is the log-likelihood ratio to the uniform distribution, in nats per row, after a penalty of log(`period`)
    per point mass.
    """
    distinct_residues, codes = np.unique(residues, return_inverse=True)
    subject_counts = count_distinct_subjects(codes, subject_indices, len(distinct_residues))
    neighbor_counts = []
    for neighbors in ((distinct_residues - 1) % period, (distinct_residues + 1) % period):
        indices = np.searchsorted(distinct_residues, neighbors).clip(max=len(distinct_residues) - 1)
        neighbor_counts.append(subject_counts[indices] * (distinct_residues[indices] == neighbors))
    expected_counts = np.maximum(np.minimum(*neighbor_counts), 0.5 * subject_counts.sum() / period)
    point_mass_indices = np.flatnonzero(
        (subject_counts >= MIN_SUBJECTS) & (subject_counts > 1.5 * expected_counts + 3 * np.sqrt(expected_counts))
    )
    point_mass_indices = np.sort(
        point_mass_indices[np.argsort(-subject_counts[point_mass_indices], kind="stable")[:MAX_POINT_MASSES]]
    )
    counts = np.append(
        subject_counts[point_mass_indices], subject_counts.sum() - subject_counts[point_mass_indices].sum()
    )
    widths = np.append(np.ones(len(point_mass_indices)), max(period - len(point_mass_indices), 1))
    log_likelihood_gain = counts @ np.log(counts.clip(min=1) / subject_counts.sum() * period / widths)
    penalty = len(point_mass_indices) * np.log(period)
    return distinct_residues[point_mass_indices], float((log_likelihood_gain - penalty) / subject_counts.sum())


def _add_point_mass_edges(edges: np.ndarray, point_masses: np.ndarray) -> np.ndarray:
    """Return `edges` with an interval of width 1 for each of `point_masses`."""
    return np.unique(np.concatenate([edges, point_masses, point_masses + 1]))


def _estimate_interval_fractions(
    residues: np.ndarray,
    edges: np.ndarray,
    subject_indices: np.ndarray,
    weights: np.ndarray,
    is_pooled: np.ndarray | bool = False,
) -> np.ndarray:
    """Return the weighted fraction of `residues` in each interval between consecutive `edges`.

    The intervals in `is_pooled`, and those with fewer than MIN_SUBJECTS subjects, share their mass in proportion to
    their widths. The shared mass is 0 if they have fewer than MIN_SUBJECTS subjects in total.
    """
    interval_indices, widths = np.searchsorted(edges, residues, side="right") - 1, np.diff(edges)
    mass = np.bincount(interval_indices, weights, len(widths))
    is_pooled = is_pooled | (count_distinct_subjects(interval_indices, subject_indices, len(widths)) < MIN_SUBJECTS)
    mass[is_pooled] = (
        mass[is_pooled].sum()
        * has_min_subjects(is_pooled[interval_indices], subject_indices)
        * widths[is_pooled]
        / max(widths[is_pooled].sum(), 1)
    )
    # Give every interval a small mass, so that sampling within an empty interval is uniform.
    return mass / weights.sum() + 1e-4 * widths / widths.sum()


def _build_distribution(edges: np.ndarray, mass: np.ndarray) -> PeriodicDistribution:
    cumulative = np.append(0, np.cumsum(mass))
    return PeriodicDistribution(edges, cumulative / cumulative[-1])
