"""The value protection threshold, shared by the encoders and the report."""

import numpy as np

MIN_SUBJECTS = 5
"""A value may be displayed or reproduced only if at least this many distinct subjects have it."""


def count_distinct_subjects(codes: np.ndarray, subject_indices: np.ndarray, code_count: int) -> np.ndarray:
    """Return the number of distinct `subject_indices` for each of `codes` in [0, code_count)."""
    pairs = np.sort(subject_indices.astype(np.int64) * code_count + codes)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % max(code_count, 1), minlength=code_count)
