import numpy as np
import pandas as pd
import pytest

from simpro_spark.errors import InputError
from tests.support.cell_rules import find_rules, generate_rows, pair_consecutive_rows, sample_log

DAY = pd.Timedelta(days=1)


def generate_series(offset, first_times, subject_count=200, **row_options):
    rng = np.random.default_rng(0)
    rows = generate_rows(rng, subject_count, **row_options)
    starts = pd.DatetimeIndex(rng.choice(first_times, subject_count))[rows.subject_id]
    return rows.assign(at=[start + offset * position for start, position in zip(starts, rows.position, strict=True)])


@pytest.mark.parametrize(
    ("text", "offset", "first_times", "subject_count"),
    [
        ("6 hours", pd.Timedelta(hours=6), pd.date_range("2024-01-01", periods=9999, freq="37min"), 200),
        ("1 week", 7 * DAY, pd.date_range("2024-01-01", periods=700), 200),
        ("2 days", 2 * DAY, pd.date_range("2024-01-01", periods=40), 300),
        ("1 day", pd.offsets.BDay(), pd.bdate_range("2024-01-01", periods=600), 200),
        ("1 month", pd.offsets.MonthEnd(), pd.date_range("2023-01-31", periods=20, freq="ME"), 200),
        ("1 month", pd.offsets.MonthEnd(), pd.date_range("1990-01-31", periods=400, freq="ME"), 200),
        ("3 months", pd.DateOffset(months=3), [t for t in pd.date_range("2020-01-01", periods=900) if t.day < 29], 200),
    ],
)
def test_sampled_rows_are_one_period_apart(text, offset, first_times, subject_count):
    log = generate_series(offset, first_times, subject_count)
    assert find_rules(log)["period"] == [text]
    previous, current = pair_consecutive_rows(sample_log(log), "at")
    assert current["at"].tolist() == [time + offset for time in previous["at"]]
    assert current["at"].max() <= log["at"].max()


def test_day_of_month_returns_after_a_short_month():
    first_times = [time for time in pd.date_range("2001-01-01", periods=5000) if time.day > 25]
    sampled = sample_log(generate_series(pd.DateOffset(months=1), first_times))
    first = sampled.groupby("subject_id")["at"].transform("first")
    positions = sampled.groupby("subject_id").cumcount()
    assert (first.dt.day > 29).any()
    assert sampled["at"].tolist() == [t + pd.DateOffset(months=n) for t, n in zip(first, positions, strict=True)]


def test_months_as_text_and_counters_have_periods():
    log = generate_series(pd.DateOffset(months=1), pd.date_range("2015-01-01", periods=100, freq="MS"))
    months = log.assign(at=log["at"].dt.strftime("%Y-%m"))
    assert find_rules(months) == find_rules(months, period="1 month") == {"period": ["1 month"]}
    counters = log.assign(at=log.subject_id * 3 + log.position * 14)
    assert find_rules(counters) == find_rules(counters, period="14") == {"period": ["14"]}


@pytest.mark.parametrize(("exception_count", "has_period"), [(4, True), (5, False)])
def test_period_survives_only_a_few_exceptions(exception_count, has_period):
    log = generate_series(7 * DAY, pd.date_range("2024-01-01", periods=700), min_row_count=2)
    log.loc[(log.subject_id < exception_count) & (log.position > 0), "at"] += DAY
    assert ("period" in find_rules(log)) == has_period
    with pytest.raises(InputError, match=rf"`period` on at .* {exception_count} of \d+ tested rows"):
        find_rules(log, period="1 week")


@pytest.mark.parametrize("text", ["monthly", "0 days", "1.5 months", "7"])
def test_malformed_period_is_an_error(text):
    with pytest.raises(InputError, match="a positive count"):
        find_rules(generate_series(DAY, pd.date_range("2024-01-01", periods=700)), period=text)


def test_period_of_a_column_that_is_not_the_time_column():
    log = generate_series(14 * DAY, pd.date_range("2024-01-01", periods=700))
    delays = pd.to_timedelta(np.random.default_rng(0).integers(1, 10**6, len(log)), "s")
    previous, current = pair_consecutive_rows(sample_log(log.assign(paid_at=log["at"] + delays)), "at")
    assert (current["at"] - previous["at"] == 14 * DAY).all()
    assert (current["at"] < current.paid_at).all()
