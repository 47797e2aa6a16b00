from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from benchmarks.macode_missingness import MECHANISMS
from derec_spark.single_table.pooling import pool
from simpro_spark.errors import InputError
from simpro_spark.ml_utility import machine_learning_utility


def test_pool_matches_worked_example_of_rubins_rules():
    pooled = pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5])
    assert (pooled.estimate, pooled.variance) == pytest.approx((2, 1 + 4 / 3))
    assert pooled.degrees_of_freedom == pytest.approx(2 * (1 + 3 / 4) ** 2)
    assert (pooled.high - 2) / np.sqrt(7 / 3) == pytest.approx(2.435, abs=1e-3)


def test_identical_estimates_give_normal_interval():
    pooled = pool([[5.0, 0.0], [5.0, 0.0]], [[4.0, 0.0], [4.0, 0.0]])
    assert pooled.low == pytest.approx([5 - 2 * 1.959964, 0])


@pytest.mark.parametrize(
    ("estimates", "variances", "confidence", "message"),
    [
        ([1], [1], 0.95, "at least 2 imputations"),
        ([1, 2], [1], 0.95, "one variance per estimate"),
        ([1, 2], [1, -1], 0.95, "`variances` contains a negative"),
        ([1, 2], [1, 1], 95, "`confidence` is 95"),
    ],
)
def test_pool_rejects_invalid_input(estimates, variances, confidence, message):
    with pytest.raises(InputError, match=message):
        pool(estimates, variances, confidence=confidence)


def generate_table(seed, row_count=200):
    rng = np.random.default_rng(seed)
    size = rng.uniform(1, 9, row_count)
    colour = pd.Series(rng.choice(["red", "blue"], row_count)).mask(rng.random(row_count) < 0.1)
    return pd.DataFrame({"size": size, "weight": size**2, "colour": colour, "large": (size > 5).astype(int)})


def compute_utility(synthetic, target="large"):
    return machine_learning_utility(generate_table(0), synthetic, generate_table(1), target=target, trees=5)


def test_utility_is_high_for_independent_sample_and_low_for_shuffled_columns():
    independent = compute_utility(generate_table(2).astype({"large": float}))
    shuffled = compute_utility(
        generate_table(2).apply(lambda column: column.sample(frac=1, random_state=len(column.name)).to_numpy())
    )
    assert independent.smape < 0.02 < 0.2 < shuffled.smape
    assert independent.f1 > 0.95 > 0.7 > shuffled.f1
    assert independent.auc > 0.98 > 0.75 > shuffled.auc
    assert compute_utility(generate_table(0)).feature_selection == pytest.approx(1)


def test_smape_has_no_factor_two_and_single_class_auc_is_half():
    real = pd.DataFrame({"x": [1.0] * 10, "kind": ["a"] * 9 + ["b"]})
    utility = machine_learning_utility(real, real.assign(x=3.0, kind="a"), real, target="kind", trees=2)
    assert (utility.smape, utility.f1, utility.auc) == pytest.approx((0.5, 0.9, 0.5))
    assert np.isnan(utility.feature_selection)


def test_utility_treats_decimals_as_numeric_and_infinities_as_missing():
    real = pd.DataFrame(
        {"x": [Decimal(1)] * 10, "y": [np.inf, *[2.0] * 9], "kind": list("ab" * 5), "z": list("uv" * 5)}
    )
    utility = machine_learning_utility(real, real.assign(x=Decimal(3)), real, target="kind", trees=2)
    assert utility.smape == pytest.approx((0.5 + 0) / 2)


def test_utility_error_names_missing_columns():
    with pytest.raises(InputError, match="'huge'"):
        compute_utility(generate_table(2), target="huge")
    with pytest.raises(InputError, match=r"synthetic table lacks the columns \['colour'\]"):
        compute_utility(generate_table(2).drop(columns="colour"))


@pytest.mark.parametrize(
    ("mechanism", "complete_column_count", "expected_fraction"),
    [("MCAR", 0, 0.4), ("MAR", 3, 0.4), ("MNARL", 0, 0.4), ("MNARQ", 3, 0.2)],
)
def test_missingness_mechanism_masks_expected_fraction(mechanism, complete_column_count, expected_fraction):
    rng = np.random.default_rng(0)
    missing_fractions = MECHANISMS[mechanism](rng.normal(size=(5000, 10)), 0.4, rng).mean(0)
    assert (missing_fractions == 0).sum() == complete_column_count
    assert missing_fractions[missing_fractions > 0] == pytest.approx(expected_fraction, abs=0.025)
