import numpy as np
import pandas as pd
import pytest

from derec_spark.synthesizers.model import train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.cell_rules import (
    find_rules,
    fit_model,
    generate_rows,
    generate_times,
    pair_consecutive_rows,
    sample_log,
)
from tests.support.joint_batches import build_batch, convert_to_frames


def generate_subscriptions():
    rng = np.random.default_rng(0)
    rows = generate_rows(rng)
    days = rows.subject_id * 7 + rows.position * 14
    plans = np.where(rows.position == 0, "trial", rng.choice(["basic", "plus"], len(rows)))
    return rows.assign(at=pd.Timestamp("2020-01-06") + pd.to_timedelta(days, "D"), plan=plans)


@pytest.mark.parametrize("subject_count", [20, 50, 600])
@pytest.mark.parametrize("seed", range(4))
def test_independent_columns_give_no_rule(subject_count, seed):
    rng = np.random.default_rng(seed)
    log = generate_rows(rng, subject_count, max_row_count=4 + 8 * seed)
    log["at"] = generate_times(rng, log)
    log["until"] = log["at"] + pd.to_timedelta(rng.integers(1, 10 ** (3 + seed), len(log)), "s")
    log["at"] = log["at"].min() + (log["at"].max() - log["at"].min()) * rng.random(len(log))
    for i, value_count in enumerate([2, 2, 3, 5, 8, 20, 100, 5000] * 2):
        values = pd.Series(rng.choice(value_count, len(log), p=rng.dirichlet(np.ones(value_count))))
        log[f"c{i}"] = (values.map("v{}".format) if i % 2 else values).mask(rng.random(len(log)) < 0.1 * (i % 7))
    assert find_rules(log.assign(at=log["at"].dt.floor("s"))) == {}


def test_empty_hints_and_the_paper_method_turn_rules_off():
    log = generate_subscriptions()
    assert find_rules(log).keys() == {"period", "state_columns", "calendar_columns"}
    assert find_rules(log, period="", state_columns=[], calendar_columns=[]) == {}
    assert find_rules(log, is_discovery_enabled=False) == {}
    assert find_rules(log, is_discovery_enabled=False, period="2 weeks") == {"period": ["2 weeks"]}


def test_model_file_has_no_subject_counts():
    data = fit_model(generate_subscriptions()).to_bytes()
    assert b"state_machines" in data
    assert b"violating" not in data


def test_rules_hold_in_a_hand_back():
    log = generate_subscriptions().drop(columns="position")
    batch = build_batch({"visits": log[["subject_id"]].assign(page=log.index % 3), "plans": log})
    model = train_model(batch, TrainingOptions(steps=2, is_for_handback=True), sampled_logs=["plans"])
    sampled = convert_to_frames(model.sample_conditional({"visits": batch["visits"]}, SamplingOptions()))["plans"]
    previous, current = pair_consecutive_rows(sampled, "at")
    assert (current["at"] - previous["at"] == pd.Timedelta(days=14)).all()
    assert (sampled["at"].dt.day_of_week == 0).all()
    assert (sampled.plan == "trial").equals(~sampled.duplicated("subject_id"))


def test_birth_dates_do_not_accumulate_at_the_ends_of_their_range():
    rng = np.random.default_rng(0)
    dates = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.choice(20_000, 200, replace=False), "D")
    sampled = sample_log(pd.DataFrame({"subject_id": range(200), "born_on": dates}))
    assert sampled.born_on.value_counts().max() <= 3


def test_near_dependency_forbids_its_rare_combinations():
    rng = np.random.default_rng(0)
    rows = generate_rows(rng, 800)
    cities = rng.choice(40, len(rows), p=np.append([0.15, 0.15], np.full(38, 0.7 / 38)))
    regions = cities % 10
    regions[[np.argmax(cities == 0), np.argmax(cities == 1)]] = 5
    sampled = sample_log(rows.assign(city=[f"c{i}" for i in cities], region=[f"r{i}" for i in regions]))
    assert (sampled.city.str[-1] == sampled.region.str[-1]).all()
