import re
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest


@pytest.fixture
def timestamps(rng):
    """Return sorted timestamps between 09:00 and 17:00 on weekdays, over three years."""
    days = np.busday_offset("2021-01-04", rng.integers(750, size=1500))
    return np.sort(days + rng.integers(9 * 3600, 17 * 3600, 1500).astype("m8[s]")).tolist()


def compute_office_hours_fraction(timestamps):
    return np.mean([timestamp.weekday() < 5 and 9 <= timestamp.hour < 17 for timestamp in timestamps])


@pytest.mark.parametrize(
    ("values", "data_type"),
    [
        ([date(1, 1, 1), date(1582, 10, 10), date(2024, 2, 29), date(9999, 12, 31), None], pa.date32()),
        ([datetime.min, datetime(2024, 2, 29, 1, 2, 3, 4), datetime.max], pa.timestamp("us")),
        # Both are 02:30 in Europe/Berlin.
        ([datetime(2023, 10, 29, hour, 30, tzinfo=UTC) for hour in (0, 1)], pa.timestamp("us", "Europe/Berlin")),
        (["0001-01-01", "2024-02-29", "9999-12-31", "never"], pa.string()),
        (["2023-10-29T02:30:00+02:00", "2023-10-29T02:30:00+01:00", None], pa.string()),
        ([20230623, 20230624, 0, 99991231], pa.int32()),
    ],
)
def test_common_times_round_trip_exactly(round_trip, values, data_type):
    column = pa.array(values * 10, data_type)
    assert round_trip(column).column.equals(column)


def test_dates_cover_the_full_year_range(round_trip, rng):
    values = sorted(date.fromordinal(day) for day in rng.integers(1, date.max.toordinal(), 400))
    sampled = round_trip(values).values
    assert values[4] <= min(sampled) < date(500, 1, 1)
    assert date(9500, 1, 1) < max(sampled) <= values[-5]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_timestamps_preserve_hours_weekdays_and_precision(round_trip, timestamps, zone):
    sampled = round_trip(timestamps, pa.timestamp("us", zone)).values
    assert compute_office_hours_fraction(sampled) > 0.99
    assert not any(timestamp.microsecond for timestamp in sampled)
    assert len({timestamp.replace(tzinfo=None) for timestamp in sampled} & set(timestamps)) <= 3


def test_max_timestamp_sentinel_does_not_change_precision(round_trip, timestamps):
    sampled = round_trip([*timestamps, *[datetime.max] * 100], pa.timestamp("us")).values
    assert sampled[1500:] == [datetime.max] * 100
    assert compute_office_hours_fraction(sampled[:1500]) > 0.99
    assert not any(timestamp.microsecond for timestamp in sampled[:1500])


def test_midnight_fraction_is_preserved(round_trip, timestamps):
    values = [
        datetime.combine(timestamp, datetime.min.time()) if i % 2 else timestamp
        for i, timestamp in enumerate(timestamps)
    ]
    is_midnight = [timestamp.time() == datetime.min.time() for timestamp in round_trip(values).values]
    assert np.mean(is_midnight) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("format_string", "convert"),
    [
        ("%Y%m%d%H%M", int),
        ("%Y%m%d", int),
        ("%Y%m%d", float),
        ("%Y%m", int),
        ("%Y%m%d%H%M%S", str),
        ("%Y-%m", str),
        ("%Y-%m-%d %H:%M:%S", str),
        ("%Y-%m-%dT%H:%M:%S.%fZ", str),
        ("%d.%m.%Y %H:%M", str),
        ("%m/%d/%y %I:%M %p", str),
        ("%d-%b-%Y", str),
        ("%B %d, %Y", str),
        ("%H:%M:%S", str),
        ("%d%b%y", str),
        ("%a, %d %b %Y %H:%M:%S GMT", str),
        ("%d/%b/%Y:%H:%M:%S +0000", str),
        ("%a %b %d %H:%M:%S %Y", str),
    ],
)
def test_text_and_integer_times_match_their_format(round_trip, timestamps, format_string, convert):
    texts = [timestamp.strftime(format_string) for timestamp in timestamps]
    result = round_trip([convert(text) for text in texts])
    assert result.kind == "time"
    sampled_texts = [value if convert is str else str(int(value)) for value in result.values]
    real, sampled = ([datetime.strptime(text, format_string) for text in dataset] for dataset in (texts, sampled_texts))
    assert [timestamp.strftime(format_string) for timestamp in sampled] == sampled_texts
    assert sorted(real)[4] <= min(sampled) < max(sampled) <= sorted(real)[-5]
    assert max(abs(a - b) for a, b in zip(real, sampled, strict=True)) < timedelta(days=45)


def test_unpadded_dates_stay_unpadded(round_trip, timestamps):
    sampled = round_trip([f"{timestamp.month}/{timestamp.day}/{timestamp.year}" for timestamp in timestamps]).values
    assert not any(part.startswith("0") for text in sampled for part in text.split("/"))


@pytest.mark.parametrize("convert_case", [str.upper, str.lower])
def test_month_names_and_meridiem_preserve_case(round_trip, timestamps, convert_case):
    sampled = round_trip([convert_case(f"{timestamp:%d-%b-%y %I:%M %p}") for timestamp in timestamps]).values
    assert sampled == [convert_case(text) for text in sampled]
    assert compute_office_hours_fraction(datetime.strptime(text, "%d-%b-%y %I:%M %p") for text in sampled) > 0.99


def test_durations_match_their_format(round_trip, rng):
    sampled = round_trip(
        [f"1:{milliseconds // 1000}.{milliseconds % 1000:03}" for milliseconds in rng.integers(10_000, 50_000, 300)]
    ).values
    assert all(re.fullmatch(r"1:[1-4]\d\.\d{3}", text) for text in sampled)


@pytest.mark.parametrize("units_per_second", [1, 1000])
def test_unix_timestamps_are_detected_as_times(round_trip, timestamps, units_per_second):
    result = round_trip([int(timestamp.replace(tzinfo=UTC).timestamp()) * units_per_second for timestamp in timestamps])
    assert result.kind == "time"
    assert (
        compute_office_hours_fraction(datetime.fromtimestamp(value / units_per_second, UTC) for value in result.values)
        > 0.99
    )


def test_invalid_dates_are_replaced(round_trip, timestamps):
    sampled = round_trip([*(str(timestamp.date()) for timestamp in timestamps), "2022-02-30", "soon"]).values
    assert all(date.fromisoformat(text).year in (2021, 2022, 2023) for text in sampled)


def test_one_subject_does_not_determine_the_day_month_order(round_trip):
    dates = [datetime(2020 + index % 4, 1 + index % 12, 1 + index % 11) for index in range(60)]
    texts = [f"{date:%m/%d/%Y}" for date in dates]
    outlier = f"{dates[0] + timedelta(days=20):%m/%d/%Y}"
    format_strings = [
        round_trip([*texts, *[outlier] * count]).encoder.column_encoders[0].datetime_format.format_string
        for count in (0, 1, 5)
    ]
    assert format_strings == ["%d/%m/%Y", "%d/%m/%Y", "%m/%d/%Y"]
