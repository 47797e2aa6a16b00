import numpy as np
import pandas as pd
import pytest

from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, fit_model, generate_rows, generate_times, sample_log

RNG = np.random.default_rng(0)
ROWS = generate_rows(RNG, 400)
TARIFFS = ROWS.assign(
    tier=ROWS.subject_id % 3,
    zone=RNG.choice(list("nesw"), len(ROWS)),
    size=RNG.integers(5, size=len(ROWS)),
    noise=RNG.integers(4, size=len(ROWS)),
)


def compute_fee(zones, numbers):
    """Neither argument alone says anything about the result."""
    return (zones.map("nesw".index) + numbers) % 4 * 2.5


@pytest.mark.parametrize("key", ["size", "tier"])
def test_dependent_follows_both_keys(key):
    log = TARIFFS.assign(fee=compute_fee(TARIFFS.zone, TARIFFS[key]))
    [[(dependent, keys)]] = [rule.items() for rule in find_rules(log)["dependencies"]]
    assert {dependent, *keys} == {"fee", "zone", key}
    sampled = sample_log(log)
    assert sampled.fee.equals(compute_fee(sampled.zone, sampled[key]))


def test_dependent_is_a_function_of_a_binned_time():
    log = TARIFFS.assign(at=generate_times(np.random.default_rng(0), ROWS).dt.floor("h"))
    log = log.assign(rate=compute_fee(log.zone, log["at"] > log["at"].median()))
    sampled = sample_log(log, dependencies={"rate": ("at", "zone")})
    assert (sampled.groupby(["at", "zone"]).rate.nunique() == 1).all()
    assert (sampled.rate == compute_fee(sampled.zone, sampled["at"] > log["at"].median())).mean() > 0.97


def test_cell_of_four_subjects_is_not_stored():
    log = TARIFFS.assign(size=TARIFFS["size"].astype(str), fee=compute_fee(TARIFFS.zone, TARIFFS["size"]))
    log = log[(log.zone != "n") | (log["size"] != "0")]
    rare_rows = pd.DataFrame({"subject_id": range(400, 404), "tier": 0, "zone": "n", "size": "0", "noise": 0})
    plans = [
        fit_model(pd.concat([log, rare_rows.assign(fee=fee)]), dependencies={"fee": ("zone", "size")})
        .metadata.synthesizer.table_models["log/child"]
        .plan
        for fee in (0.0, 5.0)
    ]
    assert plans[0].cell_rules == plans[1].cell_rules
    assert len(plans[0].cell_rules.pair_dependencies[0].cell_indices) == 19


def test_contradicted_dependency_is_an_error():
    log = TARIFFS.assign(fee=compute_fee(TARIFFS.zone, TARIFFS["size"]))
    log.loc[:2, "fee"] = (log.fee[:3] + 2.5) % 10
    with pytest.raises(InputError, match=rf"`dependencies` on zone, size, fee .* 3 of {len(log)} tested rows"):
        find_rules(log, dependencies={"fee": ("zone", "size")})


def test_cyclic_dependencies_are_an_error():
    log = TARIFFS.assign(fee=compute_fee(TARIFFS.zone, TARIFFS.noise))
    with pytest.raises(InputError, match="depend on each other"):
        find_rules(log, dependencies={"fee": ("zone", "noise"), "noise": ("zone", "fee")})
