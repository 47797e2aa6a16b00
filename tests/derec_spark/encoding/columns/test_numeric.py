import math
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from simpro_spark.errors import InputError


@pytest.mark.parametrize(
    ("values", "data_type"),
    [
        ([-128, 0, 127, None], pa.int8()),
        ([-(2**15), 2**15 - 1], pa.int16()),
        ([-(2**31), 2**31 - 1], pa.int32()),
        ([2**53 + 1, 2**53 + 2, None], pa.int64()),
        ([-(2**63), 1, 2, 2**53 + 1, 2**53 + 2, 2**63 - 1], pa.int64()),
        ([Decimal("0.10"), Decimal("-19.99"), None], pa.decimal128(9, 2)),
        ([Decimal("0.1"), Decimal("12345678901234567890.000000000000000001")], pa.decimal128(38, 18)),
        ([Decimal(10**38 - 1), Decimal(10**38 - 2), Decimal(3)], pa.decimal128(38, 0)),
        ([1e-5, 1 / 3, 0.1 + 0.2, math.inf, -math.inf, None], pa.float64()),
        ([5e-324, 1e-300, 0.0, 1.7976931348623157e308], pa.float64()),
        ([0.1, 2.5, 1e-5], pa.float32()),
        ([True, False, None], pa.bool_()),
        ([b"", b"\x00\xff", b"abc", None], pa.binary()),
        ([42], pa.int32()),
        ([None], pa.float64()),
        ([None], pa.null()),
    ],
)
def test_common_values_round_trip_exactly(round_trip, values, data_type):
    column = pa.array(values * 10, data_type)
    assert round_trip(column).column.equals(column)


def test_nan_and_null_remain_distinct(round_trip, rng):
    values = [*rng.normal(size=100).round(2), *[math.nan] * 20, *[None] * 10]
    sampled = round_trip(values, pa.float64()).values
    assert np.isfinite(sampled[:100]).all()
    assert np.isnan(sampled[100:120]).all()
    assert sampled[120:] == [None] * 10


def test_rare_infinity_and_null_are_replaced_by_finite_values(round_trip, rng):
    sampled = round_trip(
        [*rng.normal(size=100), math.inf, math.inf, -math.inf, math.nan, None, None], pa.float64()
    ).values
    assert np.isfinite(sampled).all()


def test_large_int64_values_preserve_trailing_digits(round_trip, rng):
    values = 2**62 + rng.binomial(20000, 0.5, 600)
    sampled = np.array(round_trip(values).values)
    assert np.sort(values)[4] <= sampled.min() < sampled.max() <= np.sort(values)[-5]
    assert 0.4 < np.mean(sampled % 2) < 0.6


@pytest.mark.parametrize(
    "transform", [lambda x: x, lambda x: x * 1e-9, lambda x: x * 1e25, lambda x: x**40, np.float32]
)
def test_floats_stay_within_the_protected_range(round_trip, rng, transform):
    values = transform(rng.lognormal(size=900))
    sampled = np.array(round_trip(values, rows_per_subject=3).values)
    values_by_subject = values.reshape(-1, 3)
    assert np.sort(values_by_subject.min(1))[4] <= sampled.min()
    assert sampled.max() <= np.sort(values_by_subject.max(1))[-5]
    assert np.mean(sampled < np.quantile(values, 0.25)) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("subject_count", [12, 200, 600])
def test_rare_bounds_of_the_protected_range_are_not_sampled(round_trip, rng, subject_count):
    values = np.sort(rng.lognormal(9, 1, subject_count).round(2))
    sampled = round_trip(values).values
    assert values[4] < min(sampled) <= max(sampled) < values[-5]


@pytest.mark.parametrize("decimals", [0, 2, 5])
def test_floats_preserve_decimal_places(round_trip, rng, decimals):
    sampled = np.array(round_trip(rng.lognormal(5, size=500).round(decimals)).values)
    assert (sampled == sampled.round(decimals)).all()
    assert (sampled != sampled.round(decimals - 1)).mean() > 0.7


def test_decimals_preserve_magnitude_and_decimal_places(round_trip, rng):
    values = [Decimal(int(cents)) / 100 for cents in rng.lognormal(8, size=500)]
    sampled = round_trip(values, pa.decimal128(38, 18)).values
    assert all(value == round(value, 2) for value in sampled)
    assert float(np.median(sampled)) == pytest.approx(float(np.median(values)), rel=0.05)


def test_trailing_digit_frequencies_are_preserved(round_trip, rng):
    cents = rng.lognormal(10, 0.5, 4000).astype(int)
    cents = np.where(rng.random(4000) < 0.7, cents // 100 * 100 + 99, cents)
    sampled = np.rint(np.array(round_trip(cents / 100).values) * 100)
    assert np.mean(sampled % 100 == 99) == pytest.approx(0.7, abs=0.04)


@pytest.mark.parametrize(
    ("format_number", "pattern"),
    [
        ("{:.2f}".format, r"\d+\.\d\d"),
        ("${:,.2f}".format, r"\$\d{1,3}(,\d{3})*\.\d\d"),
        (lambda x: f"{x:.1f} %".replace(".", ","), r"\d+,\d %"),
        (lambda x: str(-int(x)), r"-\d+"),
        ("-${:.2f}".format, r"-\$\d+\.\d\d"),
        ("{:.1f} kg".format, r"\d+\.\d kg"),
        (lambda x: str(1_600_000_000 + int(x * 1000)), r"1\d{9}"),
    ],
)
def test_numeric_text_preserves_format_and_magnitude(round_trip, rng, format_number, pattern):
    values = [format_number(x) for x in np.sort(rng.lognormal(8, size=500))]
    result = round_trip([*values, *["NA"] * 20])
    assert result.kind == "number"
    assert all(re.fullmatch(pattern, text) for text in result.values[:500])
    assert result.values[500:] == ["NA"] * 20
    magnitudes = [float(re.sub(r"\D", "", texts[250])) for texts in (values, result.values)]
    assert magnitudes[1] == pytest.approx(magnitudes[0], rel=0.1)


def test_discrete_numeric_text_maps_rare_values_to_nearest_common_value(round_trip):
    values = [*(str(age) for age in range(30, 90) for _ in range(6)), "18", "19", "19", *["> 89"] * 9]
    result = round_trip(values)
    assert result.values == [{"18": "30", "19": "30"}.get(value, value) for value in values]
    assert len(result.encoder.sub_columns) == 1


def test_high_cardinality_codes_are_sampled_from_common_values(round_trip, rng):
    codes = rng.choice(90000, 3000, replace=False) + 10000
    values = codes[rng.zipf(1.2, 30000) % 3000]
    result = round_trip(values)
    distinct_values, counts = np.unique(values, return_counts=True)
    assert result.kind == "category"
    assert set(result.values) <= set(distinct_values[counts >= 5])


@pytest.mark.parametrize(
    "generate_values",
    [
        lambda rng: rng.gamma(4, 2000, 20_000),
        lambda rng: rng.integers(15_000, size=20_000) * (rng.random(20_000) < 0.6),
        lambda rng: rng.normal(3e6, 5e5, 500),
    ],
    ids=["randomly common values", "mostly zero", "fixed seven digits"],
)
def test_measurements_are_not_detected_as_codes_or_ids(round_trip, rng, generate_values):
    values = generate_values(rng).astype(int)
    result = round_trip(values)
    assert result.kind == "number"
    assert np.corrcoef(values, result.values)[0, 1] > 0.98


def test_numeric_text_supports_scientific_notation(round_trip, rng):
    values = np.sort(rng.lognormal(-9, size=300))
    sampled = round_trip([f"{value:.3g}" for value in values]).values
    assert float(sampled[150]) == pytest.approx(values[150], rel=0.1)


def test_kind_hint_is_applied_or_rejected(round_trip):
    assert round_trip([1, 2, 3] * 10, kind="category").kind == "category"
    assert round_trip(["1", "2", "3"] * 10, kind="number").kind == "number"
    assert round_trip(range(1000, 1100), kind="number").kind == "number"
    with pytest.raises(InputError, match="'x' is set to the kind time"):
        round_trip(["a", "b"] * 10, kind="time")


def test_no_bound_is_stored_exactly(round_trip, rng):
    large_integers = np.sort(2**62 + rng.integers(10**9, size=100))
    assert str(large_integers[4]) not in round_trip(large_integers, kind="number").encoder_json
    floats = np.sort(rng.random(100))
    assert str(floats[4]) not in round_trip(floats).encoder_json
