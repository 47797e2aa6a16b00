import numpy as np
import pandas as pd
import pytest

from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, generate_rows, generate_times, pair_consecutive_rows, sample_log

TICKET_FLOW = {"new": ["open", "spam"], "open": ["waiting", "solved"], "waiting": ["open"]}
COUNTDOWN = {4: [3, 2], 3: [2], 2: [1, 0], 1: [0]}


def generate_paths(transitions, path_count, rng):
    """Return paths from the first state of `transitions` to a terminal state."""
    rows = []
    for path in range(path_count):
        rows.append((path, next(iter(transitions))))
        while rows[-1][1] in transitions:
            rows.append((path, rng.choice(transitions[rows[-1][1]]).item()))
    return pd.DataFrame(rows, columns=["subject_id", "state"])


def assert_paths_are_valid(log, transitions, key="subject_id"):
    previous, current = pair_consecutive_rows(log, "at", key)
    assert all(y in transitions.get(x, []) for x, y in zip(previous.state, current.state, strict=True))
    states = log.sort_values("at", kind="stable").groupby(key).state
    assert set(states.first()) == {next(iter(transitions))}
    assert not states.last().isin(list(transitions)).any()


@pytest.mark.parametrize("transitions", [TICKET_FLOW, COUNTDOWN])
def test_sampled_paths_reach_a_terminal_state_in_their_last_row(transitions):
    rng = np.random.default_rng(0)
    log = generate_paths(transitions, 300, rng)
    log = log.assign(at=generate_times(rng, log), channel=rng.choice(["mail", "chat"], len(log)))
    assert find_rules(log)["state_columns"] == [["state"]]
    assert_paths_are_valid(sample_log(log), transitions)


def test_each_entity_follows_the_state_machine():
    rng = np.random.default_rng(0)
    log = generate_paths(TICKET_FLOW, 600, rng)
    log = log.assign(at=generate_times(rng, log), ticket=log.subject_id.map("T-{:05}".format))
    sampled = sample_log(log.assign(subject_id=log.subject_id // 3), entity="ticket")
    assert_paths_are_valid(sampled, TICKET_FLOW, "ticket")


def test_transition_of_one_subject_is_not_sampled():
    rng = np.random.default_rng(0)
    log = generate_paths(TICKET_FLOW, 300, rng)
    log = pd.concat([log, pd.DataFrame({"subject_id": 300, "state": ["solved", "spam", "new"]})], ignore_index=True)
    assert_paths_are_valid(sample_log(log.assign(at=generate_times(rng, log))), TICKET_FLOW)


def test_column_that_rarely_changes_is_not_a_state_machine():
    rng = np.random.default_rng(0)
    rows = generate_rows(rng, 1000)
    stores = np.where(rng.random(len(rows)) < 0.97, rows.subject_id % 8, rng.integers(8, size=len(rows)))
    assert find_rules(rows.assign(at=generate_times(rng, rows), store=stores.astype(str))) == {}


def test_declared_state_column_needs_a_time_column():
    log = generate_paths(TICKET_FLOW, 100, np.random.default_rng(0))
    with pytest.raises(InputError, match="no time column"):
        find_rules(log, state_columns=["state"])
