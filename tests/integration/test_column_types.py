"""Run `derec synthesize` on columns of every supported type, in a session time zone with daylight saving time."""

import math
import re
from datetime import datetime

import pyarrow.parquet as pq
import pytest

from derec_spark.cli import main
from tests.support import edge_case_logs

LOGS = edge_case_logs.generate_edge_case_logs()


@pytest.fixture(scope="module")
def output_directory(spark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("column_types")
    for name, log in LOGS.items():
        pq.write_table(log, directory / f"{name}.parquet")
    table_arguments = [f"{name}={directory / name}.parquet" for name in LOGS]
    options = ["--subject=user id", "--steps=2", "--seed=1", "--format=parquet"]
    spark.conf.set("spark.sql.session.timeZone", "Europe/Berlin")
    try:
        main(["synthesize", *table_arguments, *options, f"--out={directory}/out"])
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    return directory / "out"


@pytest.fixture(scope="module")
def synthetic_columns(output_directory):
    return pq.read_table(output_directory / "synthetic/a").to_pydict()


def test_output_schemas_equal_input_schemas(output_directory):
    for name, log in LOGS.items():
        assert pq.read_table(output_directory / "synthetic" / name).schema == log.schema


def test_common_values_round_trip_exactly(synthetic_columns):
    assert set(synthetic_columns["task"]) == {2**53 + 1, 2**53 + 3, -(2**63), None}
    assert set(map(str, synthetic_columns["a.b"])) == set(map(str, [*edge_case_logs.FLOATS, math.nan]))
    assert set(synthetic_columns["=flag"]) == {True, False, None}
    assert set(synthetic_columns["bytes"]) == {b"\x00\xff", b"", None}
    assert set(synthetic_columns["day"]) == set(edge_case_logs.DATES)
    assert set(synthetic_columns["moment"]) == {*edge_case_logs.DST_AMBIGUOUS_TIMESTAMPS, None}
    assert set(synthetic_columns["wall"]) == {edge_case_logs.DST_NONEXISTENT_TIMESTAMP, datetime.min, datetime.max}
    assert set(synthetic_columns["code"]) == set(edge_case_logs.CODES)
    assert (set(synthetic_columns["nothing"]), set(synthetic_columns["constant"])) == ({None}, {"same"})
    assert {"city name": "Oslo", "at.floor": {"n": 3}} in synthetic_columns["{struct}"]


@pytest.mark.parametrize(
    ("column", "format_string"), [("pt_d", "%Y%m%d%H%M"), ("día", "%Y%m%d"), ("when; said", "%d.%m.%Y %H:%M")]
)
def test_times_match_their_format(synthetic_columns, column, format_string):
    months = {f"{datetime.strptime(str(value), format_string):%Y-%m}" for value in synthetic_columns[column]}
    assert months == {"2022-06"}


def test_identifiers_are_disjoint_from_real_values(synthetic_columns):
    for column in ("row_id", "hash", "e-mail", "free text"):
        assert not set(synthetic_columns[column]) & set(LOGS["a"][column].to_pylist())
    assert len(set(synthetic_columns["row_id"])) == len(synthetic_columns["row_id"])
    assert all(re.fullmatch(r"[0-9a-f]{7}@example\.com", address) for address in synthetic_columns["e-mail"])


def test_integer_and_text_keys_join_and_are_disjoint_from_real_keys(output_directory, synthetic_columns):
    keys = set(map(int, pq.read_table(output_directory / "synthetic/b")["User ID"].to_pylist()))
    assert len(keys & set(synthetic_columns["user id"])) > edge_case_logs.SUBJECT_COUNT / 2
    assert min(keys | set(synthetic_columns["user id"])) > edge_case_logs.SUBJECT_COUNT


def test_canary_is_absent_from_all_rows_and_files(output_directory, synthetic_columns):
    assert max(synthetic_columns["count"]) < 500
    output_bytes = (
        b"".join(file.read_bytes() for file in output_directory.rglob("*") if file.is_file())
        + repr(synthetic_columns).encode()
    )
    for secret in (
        edge_case_logs.CANARY,
        edge_case_logs.CANARY.encode().hex(),
        str(edge_case_logs.CANARY_NUMBER),
        edge_case_logs.compute_digest(0)[:7],
    ):
        assert secret.encode() not in output_bytes
