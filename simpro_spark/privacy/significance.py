"""Significance tests of whether training subjects are matched more often than expected under the null hypothesis."""

from dataclasses import astuple, dataclass

import numpy as np
from scipy.special import betainc, ndtr

ALPHA = 1e-4
"""The significance level per test. It is small because a run makes dozens of tests, and one failure stops it."""
MIN_RATE_RATIO = 2
"""The minimum effect size, as a multiple of the expected rate. With many subjects, any good fit is significant."""


@dataclass(frozen=True)
class ComparisonCounts:
    """The numbers of subject pairs that were compared."""

    training: float
    """Pairs of a synthetic and a training subject."""
    holdout: float
    real: float
    """Pairs of two real subjects."""
    synthetic: float


@dataclass(frozen=True)
class MatchCounts:
    """Counts of real subjects that a synthetic subject singles out, with duplicate counts as a control."""

    training: int
    holdout: int
    training_subject_count: int
    holdout_subject_count: int
    real_duplicates: float
    """Pairs of real subjects that meet the same match criterion."""
    synthetic_duplicates: float
    comparisons: ComparisonCounts

    @property
    def duplicate_count(self) -> float:
        """Duplicates in both datasets.

        The synthetic rate is floored at the real one, since a model may avoid repeats.
        """
        return self.real_duplicates + max(
            self.synthetic_duplicates, self.real_duplicates * self.comparisons.synthetic / self.comparisons.real
        )

    @property
    def p_value(self) -> float:
        """The smaller p-value of two tests: against the holdout, if it is large, and against duplicates, if they are
        rare.
        """
        holdout_p_value = compute_fisher_p_value(
            self.training, self.training_subject_count, self.holdout, self.holdout_subject_count
        )
        control_count = self.holdout + self.duplicate_count
        expected_rate = self.comparisons.training / sum(astuple(self.comparisons))
        if self.training * (1 - expected_rate) <= MIN_RATE_RATIO * control_count * expected_rate:
            return holdout_p_value
        return min(holdout_p_value, float(betainc(self.training, control_count + 1, expected_rate)))

    @property
    def is_leak(self) -> bool:
        is_excessive = (
            self.training * self.holdout_subject_count >= MIN_RATE_RATIO * self.holdout * self.training_subject_count
        )
        return is_excessive and self.p_value < ALPHA


def compute_fisher_p_value(hit_count: int, subject_count: int, control_hit_count: int, control_count: int) -> float:
    """Return the one-sided Fisher p-value that hit_count / subject_count exceeds control_hit_count / control_count."""
    from scipy.stats import fisher_exact  # Imported here, since it takes half a second.

    table = [[hit_count, subject_count - hit_count], [control_hit_count, control_count - control_hit_count]]
    return float(fisher_exact(table, alternative="greater").pvalue)


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the probability that one of `positives` exceeds one of `negatives`, counting a tie as 0.5."""
    from scipy.stats import mannwhitneyu

    return float(mannwhitneyu(positives, negatives, method="asymptotic").statistic / len(positives) / len(negatives))


def compute_auc_p_value(auc: float, max_auc: float, positive_count: int, negative_count: int) -> float:
    """Return the p-value of `auc` under the null hypothesis AUC <= `max_auc`, with the Mann-Whitney standard error."""
    return float(
        ndtr((max_auc - auc) / np.sqrt((positive_count + negative_count + 1) / (12 * positive_count * negative_count)))
    )
