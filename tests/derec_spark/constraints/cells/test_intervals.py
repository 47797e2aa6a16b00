import numpy as np
import pandas as pd
import pytest

from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, generate_rows, pair_consecutive_rows, sample_log


def generate_intervals(unit, min_gap, max_gap, max_duration=30):
    rng = np.random.default_rng(0)
    rows = generate_rows(rng)
    durations = pd.Series(rng.integers(1, max_duration, len(rows)))
    gaps = np.where(
        rows.position == 0, rng.integers(0, 20 * max_duration, len(rows)), rng.integers(min_gap, max_gap + 1, len(rows))
    )
    ends = (durations + gaps).groupby(rows.subject_id).cumsum()
    log = rows.assign(end=ends, start=ends - durations)
    if unit is None:
        return log
    return log.assign(
        **{name: pd.Timestamp("2022-01-01") + pd.to_timedelta(log[name], unit) for name in ("start", "end")}
    )


@pytest.mark.parametrize(
    ("unit", "min_gap", "max_duration"), [("s", 1, 10**5), ("D", 0, 30), ("D", 1, 4), (None, 0, 500)]
)
def test_sampled_intervals_do_not_overlap(unit, min_gap, max_duration):
    log = generate_intervals(unit, min_gap, max_duration, max_duration)
    assert find_rules(log)["intervals"] == [[["start", "end"]]]
    sampled = sample_log(log)
    previous, current = pair_consecutive_rows(sampled, "start")
    assert (sampled.start < sampled.end).all()
    assert (previous.end <= current.start).all()


def test_versions_stay_contiguous_and_only_the_last_is_open():
    log = generate_intervals("D", 1, 1, max_duration=200)
    log.loc[~log.duplicated("subject_id", keep="last"), "end"] = pd.NaT
    previous, current = pair_consecutive_rows(sample_log(log), "start")
    assert (current.start - previous.end == pd.Timedelta(days=1)).all()


def test_interval_ends_before_the_next_period():
    log = generate_intervals("D", 0, 0, max_duration=40)
    starts = log.groupby("subject_id").start.transform("first") + pd.to_timedelta(40 * log.position, "D")
    previous, current = pair_consecutive_rows(
        sample_log(log.assign(start=starts, end=starts + (log.end - log.start))), "start"
    )
    assert (current.start - previous.start == pd.Timedelta(days=40)).all()
    assert (previous.end < current.start).all()


def test_overlapping_intervals_are_no_rule():
    log = generate_intervals("D", -5, 30)
    assert "intervals" not in find_rules(log)
    with pytest.raises(InputError, match=r"`intervals` on start, end .* \d+ of \d+ tested rows"):
        find_rules(log, intervals=[("start", "end")])
