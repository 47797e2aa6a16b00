"""Generates two made-up logs with edge-case types and column names, and a canary subject whose values must not leak."""

import hashlib
import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa

SUBJECT_COUNT = 150
CANARY = "canary"
CANARY_NUMBER = 987_654_321
CODES = ["0311", "311", "NA", "null", "", " x ", "東京", "=1+1", 'a,"b"\nc', None]
FLOATS = [math.inf, -math.inf, 1e-5, 0.25, None]
DATES = [date.min, date(1582, 10, 10), date(2024, 2, 29), date.max, None]
# Both are 02:30 in Europe/Berlin.
DST_AMBIGUOUS_TIMESTAMPS = [datetime(2023, 10, 29, hour, 30, tzinfo=UTC) for hour in (0, 1)]
DST_NONEXISTENT_TIMESTAMP = datetime(2023, 3, 26, 2, 30)


def compute_digest(seed):
    return hashlib.md5(str(seed).encode()).hexdigest()


def generate_edge_case_logs(subject_count=SUBJECT_COUNT):
    """Return the logs `a`, with an integer key, and `b`, with a text key. Subject 0 is the canary."""
    rng = np.random.default_rng(0)
    subject_indices = np.repeat(np.arange(subject_count), rng.integers(2, 6, subject_count))
    row_count = len(subject_indices)

    def sample_column(values, data_type=None, canary=None):
        cells = [values[index] for index in rng.integers(len(values), size=row_count)]
        return insert_canary(cells, data_type, canary)

    def insert_canary(cells, data_type, canary):
        return pa.array(
            [
                cell if subject_index or canary is None else canary
                for cell, subject_index in zip(cells, subject_indices, strict=True)
            ],
            data_type,
        )

    timestamps = [
        datetime(2022, 6, 3) + timedelta(minutes=int(minutes)) for minutes in rng.integers(40_000, size=row_count)
    ]
    baskets = [rng.choice(12, rng.integers(4), replace=False).astype(str).tolist() for _ in range(row_count)]
    address_type = pa.struct({"city name": pa.string(), "at.floor": pa.struct({"n": pa.int16()})})
    columns_a = {
        "user id": pa.array(subject_indices + 1, pa.int32()),
        "subject": sample_column([-128, 0, 127, None], pa.int8()),
        "c0": sample_column([-(2**15), 2**15 - 1], pa.int16()),
        "task": sample_column([2**53 + 1, 2**53 + 3, -(2**63), None], pa.int64()),
        "count": insert_canary(rng.integers(1, 500, row_count).tolist(), pa.int32(), CANARY_NUMBER),
        "prix (€), [net]": pa.array(
            [Decimal(int(cents)) / 100 for cents in rng.lognormal(8, size=row_count)], pa.decimal128(12, 2)
        ),
        "a.b": sample_column([*FLOATS, math.nan], pa.float64()),
        "`tick`": pa.array(rng.normal(50, 10, row_count).round(1), pa.float32()),
        "=flag": sample_column([True, False, None]),
        "bytes": sample_column([b"\x00\xff", b"", None], pa.binary(), CANARY.encode()),
        "day": sample_column(DATES),
        "moment": sample_column([*DST_AMBIGUOUS_TIMESTAMPS, None], pa.timestamp("us", "UTC")),
        "wall": sample_column([DST_NONEXISTENT_TIMESTAMP, datetime.min, datetime.max], pa.timestamp("us")),
        "pt_d": insert_canary([int(f"{timestamp:%Y%m%d%H%M}") for timestamp in timestamps], pa.int64(), 209901011200),
        "día": pa.array([int(f"{timestamp:%Y%m%d}") for timestamp in rng.permutation(timestamps)], pa.int32()),
        "when; said": pa.array([f"{timestamp:%d.%m.%Y %H:%M}" for timestamp in rng.permutation(timestamps)]),
        "code": sample_column(CODES, pa.string(), CANARY),
        "array": sample_column([*baskets[:200], None, None], pa.list_(pa.string()), ["1", CANARY]),
        "caret list": insert_canary(["^".join(basket) for basket in baskets], pa.string(), f"1^{CANARY}"),
        "{struct}": sample_column(
            [{"city name": "Oslo", "at.floor": {"n": 3}}, {"city name": None, "at.floor": None}, None],
            address_type,
            {"city name": CANARY, "at.floor": {"n": 3}},
        ),
        "nothing": pa.nulls(row_count, pa.float64()),
        "constant": pa.array(["same"] * row_count),
        "row_id": pa.array(rng.permutation(row_count) + 1000),
        "hash": pa.array(map(compute_digest, range(row_count))),
        "e-mail": pa.array([f"{compute_digest(subject_index)[:7]}@example.com" for subject_index in subject_indices]),
        "free text": pa.array(
            [
                " ".join(compute_digest((row, word_index))[: 3 + word_index] for word_index in range(2 + row % 5))
                for row in range(row_count)
            ]
        ),
    }
    subject_indices_b = np.repeat(np.arange(subject_count), rng.integers(0, 4, subject_count))
    columns_b = {
        "User ID": pa.array((subject_indices_b + 1).astype(str)),
        "subgroup": pa.array(np.array(["x", "y"])[subject_indices_b % 2]),
        "value": pa.array(rng.integers(5, size=len(subject_indices_b))),
    }
    return {"a": pa.table(columns_a), "b": pa.table(columns_b)}
