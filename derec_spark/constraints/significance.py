"""Tests whether a pattern is significant. A spurious one would not generalize, and would leak the training data."""

import numpy as np

MIN_Z_SCORE = 3.5
"""The threshold is high because each tested pattern is the best of many candidates."""


def zero_insignificant_gain(
    gain: float, differences: np.ndarray, weights: np.ndarray, subject_indices: np.ndarray
) -> float:
    """Return `gain` if it exceeds MIN_Z_SCORE standard errors of the weighted mean of `differences`, else 0.

    The standard error is clustered by `subject_indices`, because a subject's rows are not independent.
    """
    subject_residuals = np.bincount(subject_indices, weights * (differences - np.average(differences, weights=weights)))
    return gain if gain * weights.sum() > MIN_Z_SCORE * np.linalg.norm(subject_residuals) else 0.0
