"""Property tests that adding one outlier subject changes no released range, format or alphabet, for any column kind."""

import math
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from derec_spark.encoding.table import TableEncoder
from tests.support.text_values import generate_word


@dataclass(frozen=True)
class ColumnCase:
    generate_value: Callable
    """Returns a typical value, given a random generator and a row index."""
    outlier_generators: list[Callable]
    pattern: str
    """Matches every typical value, as text."""
    sort_key: Callable | None = None
    """For a column with a range, returns the number or time in a value."""
    data_type: pa.DataType = field(default_factory=pa.string)


def generate_amount(rng):
    return round(float(rng.lognormal(5, 0.4)), 2)


def generate_time(rng):
    return datetime(2021, 1, 1) + timedelta(seconds=int(rng.integers(10**8)))


def generate_items(rng):
    return sorted(rng.choice(list("abcd"), rng.integers(1, 4), replace=False).tolist())


TEXT_OUTLIERS = [
    lambda rng, _: generate_word(rng, 500, "абвгдежз "),
    lambda rng, _: generate_word(rng, 8, "東京大阪名古屋"),
    lambda rng, _: generate_word(rng, 32, "XYZ"),
    lambda rng, _: generate_word(rng, 32, "xyz"),
    lambda rng, _: "^".join(generate_word(rng, 30)),
    lambda rng, _: f"€{rng.integers(10**9):,}.12345",
    lambda rng, _: f"{generate_time(rng):%d %B %Y}",
    lambda rng, index: f"Z-{index}",
]
FLOAT_OUTLIERS = [
    lambda rng, _: rng.random() * 1e15,
    lambda rng, _: -rng.random() * 1e-9,
    lambda rng, _: 150 + rng.random(),
    lambda rng, _: math.inf,
    lambda rng, _: math.nan,
]
INTEGER_OUTLIERS = [
    lambda rng, index: 10**15 + index,
    lambda rng, _: -int(rng.integers(10**12)),
    lambda _, i: 90_000 + i,
]
TIME_PATTERN = r"202\d-\d\d-\d\d \d\d:\d\d:\d\d"
CASES = {
    "category": ColumnCase(lambda _, index: ["red", "blue"][index % 2], TEXT_OUTLIERS, "red|blue"),
    "category with separator": ColumnCase(lambda _, index: ["a^b", "c^d"][index % 2], TEXT_OUTLIERS, r"a\^b|c\^d"),
    "boolean": ColumnCase(lambda *_: True, [lambda *_: False], "True", None, pa.bool_()),
    "discrete number": ColumnCase(lambda _, index: 10 + 90 * (index % 2), INTEGER_OUTLIERS, "100?", None, pa.int64()),
    "integer": ColumnCase(lambda rng, _: int(rng.lognormal(9, 1)), INTEGER_OUTLIERS, r"\d+", int, pa.int64()),
    "float": ColumnCase(lambda rng, _: generate_amount(rng), FLOAT_OUTLIERS, r"\d+\.\d\d?", float, pa.float64()),
    "decimal": ColumnCase(
        lambda rng, _: Decimal(str(generate_amount(rng))),
        [lambda rng, _: Decimal(int(rng.integers(10 ** rng.integers(8, 18)))) / 10**6],
        r"\d+\.\d\d0000",
        float,
        pa.decimal128(20, 6),
    ),
    "date": ColumnCase(
        lambda rng, _: generate_time(rng).date(),
        [lambda *_: date.max, lambda _, index: date.fromordinal(1 + index)],
        r"202\d-\d\d-\d\d",
        date.toordinal,
        pa.date32(),
    ),
    "timestamp": ColumnCase(
        lambda rng, _: generate_time(rng).replace(second=0),
        [lambda *_: datetime.max, lambda rng, _: generate_time(rng).replace(microsecond=123)],
        r"202\d-\d\d-\d\d \d\d:\d\d:00",
        str,
        pa.timestamp("us"),
    ),
    "time as float": ColumnCase(
        lambda rng, _: float(f"{generate_time(rng):%Y%m%d}"),
        FLOAT_OUTLIERS,
        r"202\d(0\d|1[0-2])[0-3]\d\.0",
        float,
        pa.float64(),
    ),
    "number as text": ColumnCase(
        lambda rng, _: f"${generate_amount(rng):.2f}",
        [*TEXT_OUTLIERS, lambda _, index: f"${index}", lambda rng, _: f"${100 + rng.random():.7f}"],
        r"\$\d+\.\d\d",
        lambda text: float(text[1:]),
    ),
    "time as text": ColumnCase(
        lambda rng, _: str(generate_time(rng)),
        [
            *TEXT_OUTLIERS,
            lambda rng, _: f"{generate_time(rng)}.123456",
            lambda rng, _: f"{generate_time(rng)}+05:45",
            lambda _, index: f"2022-1-2 3:04:{index % 60:02}",
        ],
        TIME_PATTERN,
        str,
    ),
    "time as text with fraction": ColumnCase(
        lambda rng, _: f"{generate_time(rng)}.{rng.integers(1000):03}",
        [lambda rng, _: f"{generate_time(rng)}.123456789"],
        TIME_PATTERN + r"\.\d{3}",
        str,
    ),
    "number with sentinel": ColumnCase(
        lambda rng, index: f"{generate_amount(rng):.2f}" if index % 3 else "NA", TEXT_OUTLIERS, r"NA|\d+\.\d\d"
    ),
    "sequential id": ColumnCase(lambda _, index: 1000 + index, INTEGER_OUTLIERS, r"[1-4]\d{3}", None, pa.int64()),
    "prefixed id": ColumnCase(
        lambda _, index: f"ORD-{index:06}", [*TEXT_OUTLIERS, lambda _, index: f"ORD-{10**12 + index}"], r"ORD-00\d{4}"
    ),
    "hash": ColumnCase(lambda rng, _: rng.bytes(16).hex(), TEXT_OUTLIERS, "[0-9a-f]{32}"),
    "uuid": ColumnCase(
        lambda rng, _: str(uuid.UUID(bytes=rng.bytes(16), version=4)),
        [*TEXT_OUTLIERS, lambda rng, _: str(uuid.UUID(bytes=rng.bytes(16), version=1)).upper()],
        "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}",
    ),
    "email": ColumnCase(
        lambda rng, _: f"{generate_word(rng, 8)}@example.com",
        [*TEXT_OUTLIERS, lambda rng, _: f"{generate_word(rng, 8, 'ЖЗИК')}@private.org"],
        r"[a-z]{8}@example\.com",
    ),
    "free text": ColumnCase(
        lambda rng, _: " ".join(generate_word(rng, 5) for _ in range(rng.integers(2, 14))),
        TEXT_OUTLIERS,
        "[a-z ]{11,77}",
    ),
    "binary": ColumnCase(
        lambda rng, _: rng.bytes(8), [lambda rng, _: rng.bytes(200)], "[0-9a-f]{16}", None, pa.binary()
    ),
    "list": ColumnCase(
        lambda rng, _: generate_items(rng),
        [lambda *_: ["a"] * 300, lambda *_: ["d", "c", "a"], lambda _, index: [f"z{index}"] * 40],
        "a?,?b?,?c?,?d?",
        len,
        pa.list_(pa.string()),
    ),
    "list as text": ColumnCase(
        lambda rng, _: "^".join(sorted(rng.choice(list("abcdefghijkl"), 4, replace=False))),
        TEXT_OUTLIERS,
        r"[a-l](\^[a-l]){0,3}",
    ),
    "struct": ColumnCase(
        lambda rng, _: {"amount": generate_amount(rng)},
        [lambda rng, _: {"amount": rng.random() * 1e9}, lambda *_: {"amount": None}],
        r"\{'amount': \d+\.\d\d?\}",
        lambda value: value["amount"],
        pa.struct({"amount": pa.float64()}),
    ),
}


def sample_all_levels(encoder, row_count=300):
    """Return decoded values that include the lower and upper bound of every level of every sub-column of `encoder`."""
    rng, columns = np.random.default_rng(0), []
    for sub_column in encoder.sub_columns:
        bounds = np.concatenate([sub_column.lower_bounds, sub_column.upper_bounds, [np.nan] * sub_column.nullable])
        columns.append(rng.permutation(np.resize(bounds, max(row_count, 2 * encoder.sub_columns[0].level_count))))
    return encoder.decode(np.column_stack(columns), rng)["x"].to_pylist()


def format_value(value):
    if isinstance(value, list):
        return ",".join(value)
    return value.hex() if isinstance(value, bytes) else str(value)


@pytest.mark.parametrize("name", CASES)
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    data=st.data(),
    seed=st.integers(0, 1000),
    subject_count=st.sampled_from([24, 40, 120]),
    rows_per_subject=st.sampled_from([1, 3]),
    outlier_row_count=st.sampled_from([1, 7, 400]),
)
def test_one_added_subject_changes_no_range_format_or_alphabet(
    name, data, seed, subject_count, rows_per_subject, outlier_row_count
):
    case, rng = CASES[name], np.random.default_rng(seed)
    generate_outlier = data.draw(st.sampled_from([*case.outlier_generators, lambda *_: None]))
    values = [case.generate_value(rng, index) for index in range(subject_count * rows_per_subject)]
    outliers = [generate_outlier(rng, index) for index in range(outlier_row_count)]
    subject_indices = np.arange(subject_count + 1).repeat([*[rows_per_subject] * subject_count, outlier_row_count])
    table = pa.table({"x": pa.array(values + outliers, case.data_type)})
    baseline = TableEncoder.fit(table[: len(values)], subject_indices[: len(values)], {})[0]
    encoder = TableEncoder.fit(table, subject_indices, {})[0]

    assert encoder.column_encoders[0].kind == baseline.column_encoders[0].kind
    sampled = sample_all_levels(encoder)
    assert [value for value in sampled if not re.fullmatch(case.pattern, format_value(value))] == []
    if case.sort_key:
        # The added subject can make the fourth most extreme subject the fifth.
        keys = [
            list(map(case.sort_key, values[i : i + rows_per_subject])) for i in range(0, len(values), rows_per_subject)
        ]
        sampled_keys = list(map(case.sort_key, sampled))
        assert sorted(map(min, keys))[3] <= min(sampled_keys)
        assert max(sampled_keys) <= sorted(map(max, keys))[-4]
