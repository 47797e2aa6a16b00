import csv
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from derec_spark.io.reading import read_table
from derec_spark.io.schemas import check_schema, drop_columns
from derec_spark.io.writing import write_table
from simpro_spark.errors import InputError

EDGE_CASE_TABLE = pa.table(
    {
        "id": pa.array([1, 2, 3], pa.int8()),
        "a.b `c`": [2**53 + 1, None, -(2**63)],
        "prix (€), [net]": pa.array([Decimal("12345678901234567890.10"), None, Decimal("-0.01")], pa.decimal128(30, 2)),
        "=double": [1e-5, float("-inf"), 1.234],
        "float": pa.array([0.1, 1e30, None], pa.float32()),
        "flag": [True, None, False],
        "bytes": [b"\x00\xff", b"", None],
        "day": [date.min, date.max, None],
        "timestamp": [datetime(2023, 10, 29, 0, 30, 0, 1, UTC), datetime(2023, 10, 29, 1, 30, 0, 1, UTC), None],
        "timestamp_ntz": [datetime(2023, 3, 26, 2, 30), datetime.max, datetime.min],
        "text": ["", ' "x"\nÿ ', None],
        "code": ["0311", "'=1", " 12"],
        "list": [["a,b", None], [], None],
        "struct": [{"x y": 1.5, "on": date(2020, 1, 1)}, {"x y": None, "on": None}, None],
        "all_null": pa.array([None] * 3, pa.int32()),
    }
)


@pytest.fixture(scope="module")
def edge_case_dataframe(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("edge_cases") / "a.parquet"
    pq.write_table(EDGE_CASE_TABLE, path)
    return read_table(spark, str(path))


@pytest.mark.parametrize("format", ["delta", "parquet", "csv"])
def test_types_and_column_names_round_trip_in_every_format(spark, edge_case_dataframe, tmp_path, format):
    write_table(edge_case_dataframe, str(tmp_path / "out"), format)
    reloaded = read_table(spark, str(tmp_path / "out"), subject_column="id", expected_schema=edge_case_dataframe.schema)
    assert reloaded.schema == edge_case_dataframe.schema
    if format == "parquet":
        assert pq.read_table(tmp_path / "out")["timestamp"].type == EDGE_CASE_TABLE["timestamp"].type
    assert reloaded.toArrow().sort_by("id").cast(EDGE_CASE_TABLE.schema).to_pylist() == EDGE_CASE_TABLE.to_pylist()


def test_csv_escapes_formulas_but_not_numbers(spark, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+cmd", "-2+3", " =1", "-5", "a=b"]
    write_table(
        spark.createDataFrame([(text, -1.5) for text in texts], ["=name", "n"]).coalesce(1), str(tmp_path), "csv"
    )
    header, *rows = csv.reader(next(tmp_path.glob("*.csv")).read_text().splitlines())
    assert header == ["'=name", "n"]
    assert rows == [[text, "-1.5"] for text in ("'=1+1", "'@SUM(A1)", "'+cmd", "'-2+3", "' =1", "-5", "a=b")]


def test_catalog_table_round_trips(spark, tmp_path):
    spark.sql(f"CREATE SCHEMA tables_test LOCATION '{tmp_path}'")
    write_table(spark.range(3), "tables_test.a", "delta")
    assert sorted(row.id for row in read_table(spark, "tables_test.a").collect()) == [0, 1, 2]
    assert DeltaTable(tmp_path / "a").protocol().min_reader_version == 1
    for row_count in (3, 2):
        write_table(spark.range(row_count), "tables_test.plain", "parquet")
        assert read_table(spark, "tables_test.plain").count() == row_count


def test_pandas_parquet_types_are_read(spark, tmp_path):
    timestamps = pd.to_datetime(["1969-12-31 23:59:59.999999", "2262-01-01 01:02:03.000004"])
    df = pd.DataFrame({"a.b": timestamps, "utc": timestamps.tz_localize("UTC"), "category": pd.Categorical(["x", "y"])})
    df.assign(count=pd.array([255, None], "UInt8"), all_null=None).to_parquet(tmp_path / "export")
    table = read_table(spark, str(tmp_path / "export")).toArrow()
    assert table["a.b"].to_pylist() == list(timestamps)
    assert table["utc"].to_pylist() == list(timestamps.tz_localize("UTC"))
    assert table.select(["category", "count", "all_null"]).to_pydict() == {
        "category": ["x", "y"],
        "count": [255, None],
        "all_null": [None] * 2,
    }


def test_unsupported_parquet_column_is_rejected_and_can_be_dropped(spark, tmp_path):
    unsupported_columns = {"at": pa.array([time(1)]), "uuid": pa.array([bytes(16)], pa.uuid())}
    (tmp_path / "day=3").mkdir()
    pq.write_table(
        pa.table({**unsupported_columns, "n": pa.array([[200]], pa.list_(pa.uint8()))}), tmp_path / "day=3/a.parquet"
    )
    table = read_table(spark, str(tmp_path))
    with pytest.raises(InputError, match=r"'at' of table a has the type time64.*--drop a\.at"):
        check_schema("a", table.schema)
    assert drop_columns("a", table, ["at"]).first().asDict() == {"uuid": bytes(16), "n": [200], "day": 3}


def test_json_lines_preserve_column_order_and_values(spark, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(
        '\ufeff{"id": 9007199254740993, "b.c": "0311", "a": [{"n": 1}, {"n": 2}]}\r\n\n{"id": 2, "z": NaN}\n'
    )
    table = read_table(spark, str(path))
    assert table.schema.simpleString() == "struct<id:bigint,b.c:string,a:array<struct<n:bigint>>,z:double>"
    assert [tuple(row)[:3] for row in table.collect()] == [(2**53 + 1, "0311", [(1,), (2,)]), (2, None, None)]


@pytest.mark.parametrize("line", ['{"id": 2, "x": "secret', '{"id": 2}{"id": 3}'])
def test_malformed_json_error_reports_the_line_number(spark, tmp_path, line):
    (tmp_path / "a.jsonl").write_text(f'{{"id": 1}}\n{line}\n')
    with pytest.raises(InputError, match=r"^Line 2 of \S+ is not exactly one JSON object"):
        read_table(spark, str(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("files", "location", "message"),
    [
        ([], "a.csv", "There is no table at"),
        (["a.xlsx"], "a.xlsx", "xlsx format"),
        (["a.parquet"], "a.parquet", "not a valid Parquet file"),
        (["a.csv.gz"], "a.csv.gz", "corrupt"),
        (["a.csv", "b.parquet"], "", "several formats"),
    ],
)
def test_unreadable_location_raises_input_error(spark, tmp_path, files, location, message):
    for name in files:
        (tmp_path / name).write_text("id\n1\n")
    with pytest.raises(InputError, match=message):
        read_table(spark, str(tmp_path / location))
