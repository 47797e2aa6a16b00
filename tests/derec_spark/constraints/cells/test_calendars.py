import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from derec_spark.constraints.cells.value_grid import PeriodicSlots
from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, generate_rows, sample_log


def is_shop_open(times):
    return (times.hour >= 9) & (times.hour < np.where(times.day_of_week == 5, 12, 19)) & (times.day_of_week != 6)


def is_night_shift(times):
    return (times.hour >= 22) | (times.hour < 6)


def generate_events(is_open, frequency):
    rng = np.random.default_rng(0)
    rows, times = generate_rows(rng, 400), pd.date_range("2020-01-01", periods=3000, freq=frequency)
    return rows.assign(**{name: rng.choice(times[is_open(times)], len(rows)) for name in ("at", "reviewed_at")})


@pytest.mark.parametrize(
    ("is_open", "frequency"),
    [(is_shop_open, "4111s"), (is_night_shift, "5h"), (lambda times: times.day_of_week != 0, "D")],
)
def test_no_time_is_sampled_in_a_closed_slot(is_open, frequency):
    log = generate_events(is_open, frequency)
    assert find_rules(log) == {"calendar_columns": [["at"], ["reviewed_at"]]}
    sampled = sample_log(log)
    assert is_open(pd.DatetimeIndex(sampled["at"])).all()
    assert is_open(pd.DatetimeIndex(sampled.reviewed_at)).all()


def test_event_of_one_subject_does_not_open_a_slot():
    log = generate_events(is_night_shift, "5h")
    log.loc[log.subject_id == 0, "at"] = pd.Timestamp("2020-06-01 12:00")
    assert is_night_shift(pd.DatetimeIndex(sample_log(log)["at"])).all()


def test_declared_calendar_needs_a_time_column():
    with pytest.raises(InputError, match="dates or timestamps"):
        find_rules(generate_events(is_night_shift, "5h").assign(size=1), calendar_columns=["size"])


@given(st.lists(st.booleans(), min_size=1, max_size=8).filter(any), st.integers(1, 4), st.integers(-99, 99))
def test_slots_round_to_the_nearest_open_integer(is_open, width, value):
    slots, values = PeriodicSlots(width, np.array(is_open)), np.array([float(value)])
    allowed = [x for x in range(value - 40, value + 40) if is_open[x // width % len(is_open)]]
    assert slots.round_up(values)[0] == min(x for x in allowed if x >= value)
    assert slots.round_down(values)[0] == max(x for x in allowed if x <= value)
