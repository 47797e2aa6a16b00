import re
import uuid
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from tests.support.edge_case_logs import compute_digest
from tests.support.text_values import generate_name


@pytest.mark.parametrize(
    ("generate_value", "pattern"),
    [
        (compute_digest, r"[0-9a-f]{32}"),
        (
            lambda i: str(uuid.UUID(compute_digest(i), version=4)),
            r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}",
        ),
        (
            lambda i: f"{generate_name(i)}.{generate_name(-i)}@{['example.com', 'mail.org'][i % 2]}",
            r"[a-z]+\.[a-z]+@(example|mail)\.(com|org)",
        ),
        (lambda i: f"user{i}@example.com", r"user\d+@example\.com"),
        (lambda i: f"{generate_name(i).title()} {generate_name(-i).title()}", r"[A-Z][a-z]+ [A-Z][a-z]+"),
        (lambda i: f"+1 (555) {i * 7919 % 900 + 100}-{i * 104729 % 10000:04}", r"\+1 \(555\) \d{3}-\d{4}"),
        (lambda i: str(4_100_000_000 + int(compute_digest(i), 16) % 10**8), r"41\d{8}"),
        (lambda i: f"ORD-{i:06}", r"ORD-\d{6}"),
        (lambda i: f"{i:04}", r"\d{4}"),
        (
            lambda i: "".join(chr(0x4E00 + byte * 3) for byte in bytes.fromhex(compute_digest(i))[:3]),
            r"[\u4e00-\u9fff]{3}",
        ),
        (
            lambda i: " ".join(generate_name(i * k) + ",."[: (i * k) % 7 // 5] for k in range(1, 5 + i % 40)),
            r"[a-z,.]+( [a-z,.]+)+",
        ),
    ],
)
def test_generated_identifiers_match_the_real_pattern(round_trip, generate_value, pattern):
    values = [generate_value(i) for i in range(1, 601)]
    result = round_trip(values)
    sampled = [
        value for chunk_index in range(3) for value in result.sample_column(chunk_index, 3).to_pylist()
    ] + result.values
    assert result.kind == "identifier"
    assert [value for value in sampled if not re.fullmatch(pattern, value)] == []
    assert not set(sampled) & set(values)
    assert len(set(sampled[:1800])) == 1800
    flattened = re.sub(r'","', "", result.encoder_json)
    assert not any(len(value) > 4 and value in flattened for value in values)


def test_free_text_preserves_common_sentinels(round_trip):
    values = [
        *[""] * 300,
        *(f"{generate_name(i)} {generate_name(-i)} {generate_name(i + 1)}" for i in range(200)),
        *[None] * 50,
    ]
    sampled = round_trip(values).values
    assert sampled[:300] == [""] * 300
    assert all(len(text.split()) == 3 and text not in values for text in sampled[300:500])
    assert sampled[500:] == [None] * 50


def test_identifier_repetition_within_a_subject_is_preserved(round_trip):
    values = [compute_digest((subject, row // 4)) for subject in range(50) for row in range(6)]
    sampled = round_trip(values, rows_per_subject=6).values
    assert all(sorted(Counter(sampled[index : index + 6]).values()) == [2, 4] for index in range(0, 300, 6))
    assert len(set(sampled) - set(values)) == 100


@pytest.mark.parametrize(
    "values",
    [
        pa.array(range(1, 501), pa.int32()),
        pa.array(range(32000, 32500), pa.int16()),
        pa.array(range(2**60, 2**60 + 500)),
        pa.array(np.arange(500.0)),
        pa.array(range(10**18, 10**18 + 500), pa.decimal128(20, 0)),
        pa.array(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 500)),
        pa.array(np.random.default_rng(0).integers(2_010_000_000, 9_890_000_000, 500)),
        pa.array([bytes.fromhex(compute_digest(i)) for i in range(500)]),
        pa.array(map(str, range(500))),
    ],
)
def test_row_ids_are_new_and_unique_across_chunks(round_trip, values):
    result = round_trip(values, rows_per_subject=5)
    sampled = [value for chunk_index in range(4) for value in result.sample_column(chunk_index, 4).to_pylist()]
    assert len(set(sampled) - set(values.to_pylist())) == 2000
    assert result.encoder.sub_columns[0].level_count == 2
