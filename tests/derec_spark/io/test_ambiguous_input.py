"""Input that parses without an error under a naive reader, but to the wrong values."""

import bz2
import gzip
from datetime import date, datetime

import pytest
from pyspark.sql.types import StructType

from derec_spark.config.limits import MAX_CELL_BYTES
from derec_spark.config.sections import ReadConfig
from derec_spark.io.csv.header import PREFIX_BYTE_COUNT, SAMPLE_ROW_COUNT
from derec_spark.io.reading import read_table
from derec_spark.io.writing import write_table
from simpro_spark.errors import InputError


@pytest.fixture
def read_files(spark, tmp_path):
    """Write the files, and return the rows of their directory when it is read as table a."""

    def write_and_read(files, pattern="", expected_schema=None, **csv_options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options = ReadConfig.parse({"tables": {"a": "unused"}, "csv": csv_options}).csv.get_table_options("a")
        table = read_table(
            spark, f"{tmp_path}/{pattern}", subject_column="id", csv_options=options, expected_schema=expected_schema
        )
        return [tuple(row) for row in table.collect()]

    return write_and_read


def format_file(extension, columns):
    """Return a file with unquoted cells from a mapping of column name to cells."""
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    if extension == "csv":
        lines = [",".join(columns), *(",".join(row.values()) for row in rows)]
    else:
        lines = ["{" + ", ".join(f'"{name}": {cell}' for name, cell in row.items()) + "}" for row in rows]
    return {f"a.{extension}": "\n".join(lines) + "\n"}


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
@pytest.mark.parametrize("keys", [["1005571514.1606161365", "1005571514.1606161366"], ["1.1", "1.10", "1e3", "1000"]])
def test_keys_stay_as_written(read_files, extension, keys):
    assert read_files(format_file(extension, {"id": keys})) == [(key,) for key in keys]


@pytest.mark.parametrize("keys", [["+5", "5"], ["1-2-2020", "01-02-2020"], ["true", "TRUE"]])
def test_csv_keys_are_not_parsed_as_other_types(read_files, keys):
    assert read_files(format_file("csv", {"id": keys})) == [(key,) for key in keys]


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_integer_keys_written_as_floats_stay_numeric(read_files, extension):
    assert read_files(format_file(extension, {"id": ["7.0", "12345678.0"]})) == [(7.0,), (12345678.0,)]


def test_float_keys_are_written_to_csv_without_an_exponent(spark, tmp_path):
    write_table(spark.sql("SELECT explode(array(12345678D, 0.5D, -7D)) AS id"), str(tmp_path), "csv")
    assert next(tmp_path.glob("*.csv")).read_text().split() == ["id", "12345678.0", "0.5", "-7.0"]


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_a_column_is_text_only_if_a_double_cannot_hold_a_cell(read_files, extension):
    lossy = ["1005571514.1606161365", "9007199254740993", "999999999999999.99", "1e999", "1e-999"]
    exact = ["0.30000000000000004", "0.10000000000000001", f"{0.1:.18e}", "2.50000000000000000000", "1e300"]
    columns = {f"x{index}": ["0.50"] * SAMPLE_ROW_COUNT + [cell] for index, cell in enumerate(lossy + exact)}
    rows = read_files(format_file(extension, {"id": ["1"] * (SAMPLE_ROW_COUNT + 1), **columns}))
    assert rows[0] == (1, *["0.50"] * len(lossy), *[0.5] * len(exact))
    assert rows[-1] == (1, *lossy, *map(float, exact))


def test_json_numbers_in_nested_and_mixed_columns_stay_as_written(read_files):
    columns = {
        "id": ["1", "2"],
        "mixed": ["1.10", r'"a \"1.5\" 2.5\\"'],
        "nested": ['{"a": [0.12345678901234567891], "b": 1.50}', '{"a": [], "b": -Infinity}'],
    }
    assert read_files(format_file("jsonl", columns)) == [
        (1, "1.10", (["0.12345678901234567891"], 1.5)),
        (2, 'a "1.5" 2.5\\', ([], float("-inf"))),
    ]


def test_json_floats_among_strings_stay_as_written(read_files):
    assert read_files(format_file("jsonl", {"id": ["1.10", '"a"']})) == [("1.10",), ("a",)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(['["a", 1.10]', "null"], [["a", "1.10"], None]), (['{"a": 1.10}', '{"a": "b"}'], [("1.10",), ("b",)])],
)
def test_nested_json_floats_among_strings_stay_as_written(read_files, cells, expected):
    assert read_files(format_file("jsonl", {"id": ["1", "2"], "x": cells})) == list(enumerate(expected, 1))


def test_json_column_order_skips_lines_whose_keys_spark_cannot_list(read_files):
    assert read_files({"a.jsonl": '\n{"id": 1, "a": NaN}\n{"id": 2, "a": 0.5}\n'})[1] == (2, 0.5)


def test_json_that_is_not_utf8_is_rejected(read_files):
    with pytest.raises(InputError, match=r"Line 2 of .* is not UTF-8"):
        read_files({"a.jsonl": b'{"id": "a"}\n{"id": "\xe9"}\n'})


def test_json_text_in_a_column_that_must_be_numeric_is_rejected(read_files):
    with pytest.raises(InputError, match=r"Line 2 of .* expected types"):
        read_files(format_file("jsonl", {"x": ["1.5", '"abc"']}), expected_schema=StructType().add("x", "double"))


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("name", ["mar.xlsx", "mar.csv.zip", "mar.txt", "mar", "mar.parquet"])
def test_a_data_file_that_would_not_be_read_is_named(read_files, name, pattern):
    with pytest.raises(InputError, match=rf"/{name}\b"):
        read_files({"jan.csv": "id\n1\n", name: "id\n2\n"}, pattern)


@pytest.mark.parametrize("names", [("jan.csv", "_mar.csv"), ("jan.txt", "mar.xlsx")])
def test_skipped_and_unsupported_files_are_named(read_files, names):
    with pytest.raises(InputError, match=names[1]):
        read_files(dict.fromkeys(names, "id\n1\n"))


@pytest.mark.parametrize("name", ["jan.csv", "jan.txt"])
def test_markers_and_documentation_are_not_data(read_files, name):
    others = dict.fromkeys(["_SUCCESS", "_committed_1", ".jan.csv.crc", "README", "readme.txt", "README.md"], "text")
    assert read_files({name: "id\n1\n", **others}) == [(1,)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("X.CSV.GZ", gzip.compress(b"id\n1\n")),
        ("X.Tsv.BZ2", bz2.compress(b"id\n1\n")),
        ("X.JSONL.GZ", gzip.compress(b'{"id": 1}\n')),
    ],
    ids=["csv", "tsv", "jsonl"],
)
def test_compression_extensions_are_case_insensitive(read_files, name, content):
    assert read_files({name: content}) == [(1,)]


@pytest.mark.parametrize("ascii_rows", [0, PREFIX_BYTE_COUNT // 4000 + 1])
def test_encoding_errors_name_the_table(read_files, ascii_rows):
    text = "id,city\n" + f"1,{'a' * 4000}\n" * ascii_rows + "2,Zürich\n"
    with pytest.raises(InputError, match="--encoding a=windows-1252"):
        read_files({"a.csv": text.encode("windows-1252")})
    assert read_files({}, encoding="windows-1252")[-1] == (2, "Zürich")
    with pytest.raises(InputError, match=r"b\.csv is UTF-8 .* --encoding a=utf-8"):
        read_files({"b.csv": text}, encoding="windows-1252")


@pytest.mark.parametrize(
    ("content", "options", "advice"),
    [
        ("id;x\n1;03/04/2022\n", {}, "--date-order a=dmy or --date-order a=mdy"),
        ("id;x\n1;1.234\n", {}, "--decimal a='.' or --decimal a=','"),
        ("id|x\n1|2\n", {}, "--delimiter a=CHAR"),
        ("id,x\n1,NA\n", {"types": {"a.x": "int"}}, "--null-text a=TEXT"),
        ("id,x\n1,2\n2,3\nTotal,5\n", {}, "--type a.id=string"),
    ],
)
def test_csv_advice_names_the_table(read_files, content, options, advice):
    with pytest.raises(InputError, match=advice):
        read_files({"a.csv": content}, **options)


@pytest.mark.parametrize(
    ("cell", "expected"), [("23/04/65", date(1965, 4, 23)), ("23-Apr-65 10:30", datetime(1965, 4, 23, 10, 30))]
)
def test_an_ambiguous_century_requires_max_year(read_files, cell, expected):
    content = "id,born\n" + f"1,{cell.replace('65', '05')}\n" * SAMPLE_ROW_COUNT + f"2,{cell}\n"
    with pytest.raises(InputError, match=r"Column 'born' .* --max-year a=\d{4}"):
        read_files({"a.csv": content})
    rows = read_files({}, max_year={"a": 2064})
    assert (rows[0][1], rows[-1][1]) == (expected.replace(year=2005), expected)
    assert read_files({}, max_year=2065)[-1][1] == expected.replace(year=2065)


def test_past_two_digit_years_need_no_option(read_files):
    assert read_files({"a.csv": "id,day\n1,23/04/99\n2,23/04/00\n"}) == [(1, date(1999, 4, 23)), (2, date(2000, 4, 23))]


def test_a_json_cell_above_the_parser_limit_names_the_size_limit(read_files):
    with pytest.raises(InputError, match=r"Line 2 of .* more than 1,048,576 bytes"):
        read_files(format_file("jsonl", {"id": ["1", "2"], "x": ['"a"', f'"{"a" * 20 * MAX_CELL_BYTES}"']}))
