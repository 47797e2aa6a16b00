from dataclasses import replace

import numpy as np
import pytest

from derec_spark.encoding.columns.id_generators.collision_filter import CollisionFilter


def test_collision_filter_does_not_reveal_membership_without_its_salt(rng):
    real_values, absent_values = rng.integers(2**32, size=(2, 3000), dtype=np.uint64)
    collision_filter = CollisionFilter.from_values(real_values)
    assert not collision_filter.is_collision_free(real_values).any()
    wrong_salt_filter = replace(collision_filter, salt=CollisionFilter.from_values(real_values[1:]).salt)
    assert wrong_salt_filter.is_collision_free(real_values).mean() == pytest.approx(
        wrong_salt_filter.is_collision_free(absent_values).mean(), abs=0.03
    )
