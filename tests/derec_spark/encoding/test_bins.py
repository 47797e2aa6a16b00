import numpy as np
import pytest


@pytest.mark.parametrize("outlier", [3000, 400_000, 999_000])
def test_outlier_below_a_common_sentinel_does_not_widen_a_bin(round_trip, rng, outlier):
    values = [*rng.normal(500, 50, 200).round(2), *[999_999.0] * 20, outlier]
    assert max(value for value in round_trip(values).values if value != 999_999) < 700


def test_outlier_between_two_clusters_does_not_widen_a_bin(round_trip, rng):
    values = [*rng.normal(500, 50, 200), *rng.normal(100_000, 50, 200), 60_000]
    assert not [value for value in round_trip(np.round(values, 2)).values if 1000 < value < 99_000]
