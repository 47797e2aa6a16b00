"""Tests the significance tests that the privacy gate uses."""

import numpy as np
import pytest

from simpro_spark.privacy.significance import ComparisonCounts, MatchCounts, compute_auc, compute_fisher_p_value


def test_matches_at_real_duplicate_rate_are_not_a_leak():
    comparisons = ComparisonCounts(training=1425 * 1500, holdout=75 * 1500, real=1500**2 / 2, synthetic=1500**2 / 2)
    assert not MatchCounts(17, 0, 1425, 75, real_duplicates=2, synthetic_duplicates=0, comparisons=comparisons).is_leak
    assert MatchCounts(17, 0, 1425, 75, real_duplicates=0, synthetic_duplicates=0, comparisons=comparisons).is_leak


def test_fisher_test_is_one_sided():
    assert compute_fisher_p_value(3, 3, 0, 3) == pytest.approx(1 / 20)
    assert compute_fisher_p_value(0, 3, 3, 3) == pytest.approx(1)


def test_auc_counts_tie_as_half():
    assert compute_auc(np.array([1, 2]), np.array([0, 2])) == pytest.approx(2.5 / 4)
