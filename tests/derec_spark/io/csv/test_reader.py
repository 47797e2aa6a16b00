import gzip
from datetime import date, datetime
from decimal import Decimal

import pytest

from derec_spark.config.csv_options import CsvOptions
from derec_spark.config.limits import MAX_CELL_BYTES, MAX_COLUMNS
from derec_spark.io.reading import read_table
from simpro_spark.errors import InputError

CLEAN_CSV = 'id,code,price,day,note\n1,0311,1234.5,2022-04-23,"café, ""au"" lait"\n2,0042,-0.25,2022-04-03,NA\n3,,,,\n'
EXPECTED_ROWS = [
    (1, "0311", 1234.5, date(2022, 4, 23), 'café, "au" lait'),
    (2, "0042", -0.25, date(2022, 4, 3), "NA"),
    (3, None, None, None, None),
]
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "german spreadsheet": (
        "\ufeffSales by id;;;;;\r\n;;;;;\r\n ID ;code;price;day;note;\r\n"
        '1;0311;1.234,5;23.04.2022;"café, ""au"" lait";\r\n\r\n2;0042;-0,25;03.04.2022;NA;\r\n3;;;;;\r\n;;;;;\r\n'
    ),
    "tabs and a title": (
        'Export, "final"\nid\tcode\tprice\tday\tnote\n'
        '1\t0311\t1,234.50\t4/23/22\tcafé, "au" lait\n2\t0042\t(.25)\t4/3/22\tNA\n3\t\t\t\t'
    ),
    "all quoted": (
        '"id","code","price","day","note"\n"1","0311","1234.5","23-Apr-2022","café, ""au"" lait"\n'
        '"2","0042","-2.5e-1","3 April 2022","NA"\n"3","","","",""\n'
    ),
}


@pytest.fixture
def csv_loader(spark, tmp_path):
    def load_csv(content, name="a.csv", subject="id", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(spark, str(tmp_path / name), subject_column=subject, csv_options=CsvOptions(**options))

    return load_csv


def collect_sorted_rows(table):
    return sorted(map(tuple, table.collect()))


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_dialects_parse_to_the_same_rows(csv_loader, variant):
    table = csv_loader(CSV_VARIANTS[variant])
    assert table.schema.simpleString().lower() == "struct<id:bigint,code:string,price:double,day:date,note:string>"
    assert collect_sorted_rows(table) == EXPECTED_ROWS


def test_gzip_file_is_decompressed(csv_loader):
    assert collect_sorted_rows(csv_loader(gzip.compress(CLEAN_CSV.encode()), "a.csv.gz")) == EXPECTED_ROWS


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_non_utf8_file_requires_the_encoding_option(csv_loader, encoding):
    content = ("Café €\n" + CLEAN_CSV.replace("NA", "€")).encode(encoding)
    with pytest.raises(InputError, match=r"is not UTF-8.*--encoding"):
        csv_loader(content)
    assert [row[4] for row in collect_sorted_rows(csv_loader(content, encoding=encoding))] == [
        EXPECTED_ROWS[0][4],
        "€",
        None,
    ]


def test_quoted_line_breaks_are_preserved(csv_loader):
    table = csv_loader('Title\r\nid,note\r\n1,"a\n2,b\n"\r\n\r\n3,#plain\r\n')
    assert collect_sorted_rows(table) == [(1, "a\n2,b\n"), (3, "#plain")]


def test_multiline_file_with_many_text_columns_can_be_joined(spark, csv_loader):
    table = csv_loader("id," + ",".join(f"x{i}" for i in range(32)) + '\n1,"a\nb"' + ",c" * 31)
    assert collect_sorted_rows(table.join(spark.range(3), "id")) == [(1, "a\nb", *"c" * 31)]


def test_text_cells_are_preserved(csv_loader):
    table = csv_loader(
        'id,a,b,c\n1,null,+4915112345678,123456789012345678901\n2,"",+4915112345679,1\n3,,,2\n4," x ",5" disk,3'
    )
    assert [row[1] for row in collect_sorted_rows(table)] == ["null", "", None, " x "]
    assert collect_sorted_rows(table)[0][2:] == ("+4915112345678", "123456789012345678901")


def test_timestamps_booleans_and_large_integers_are_inferred(csv_loader):
    table = csv_loader(
        "id,local,zoned,us,flag\n9007199254740993,2023-03-26 02:30,2023-10-29T02:30:00+02:00,4/23/2022 12:05 AM,TRUE\n"
        "9007199254740995,0001-01-01,2023-10-29 02:30:00.5 +0100,4/3/2022 1:05:09 pm,false\n"
    )
    assert collect_sorted_rows(table.selectExpr("id", "string(local)", "unix_millis(zoned)", "us", "flag")) == [
        (2**53 + 1, "2023-03-26 02:30:00", 1698539400000, datetime(2022, 4, 23, 0, 5), True),
        (2**53 + 3, "0001-01-01 00:00:00", 1698543000500, datetime(2022, 4, 3, 13, 5, 9), False),
    ]


def test_rows_beyond_the_sample_determine_types_and_date_order(csv_loader):
    table = csv_loader("id,a,b,day,late\n" + "1,1,1,03/04/2022,\n" * 500 + "2,0.5,007,04/13/2022,7\n")
    assert collect_sorted_rows(table.distinct()) == [
        (1, 1.0, "1", date(2022, 3, 4), None),
        (2, 0.5, "007", date(2022, 4, 13), 7),
    ]


@pytest.mark.parametrize(
    ("cell", "option", "expected"),
    [("03/04/2022", {"date_order": "dmy"}, date(2022, 4, 3)), ("1.234", {"decimal": ","}, 1234)],
)
def test_ambiguity_error_names_the_resolving_option(csv_loader, cell, option, expected):
    content = f"id;x\n1;{cell}\n"
    with pytest.raises(InputError, match=f"Column 'x' .* --{next(iter(option)).replace('_', '-')}"):
        csv_loader(content)
    assert collect_sorted_rows(csv_loader(content, **option)) == [(1, expected)]


def test_other_columns_resolve_ambiguous_formats(csv_loader):
    table = csv_loader("id;a;b;c;d\n1;1,234;0,5;03/04/2022;23/04/2022\n")
    assert collect_sorted_rows(table) == [(1, 1.234, 0.5, date(2022, 4, 3), date(2022, 4, 23))]


def test_type_null_and_header_options_apply_without_a_subject_column(csv_loader):
    options = {"subject": None, "header_line": 2, "null_text": "NA", "types": {"a": "string", "b": "decimal(9,2)"}}
    assert collect_sorted_rows(csv_loader("title\na|b|c\n1|2.50|NA\n2|NA|3\n", **options)) == [
        ("1", Decimal("2.50"), None),
        ("2", None, 3),
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("title\nid,x\n\n1,a\n2,secret,b\n", {}, r"Line 5 of .*a\.csv does not have the header's 2 cells"),
        ("id,x\n1,a\nsecret\n", {}, "Line 3 of"),
        ('id,x\n1,"a\nb"\n2,secret,b\n', {}, "Row 3 of"),
        ('id,x\n1,a\n2,"secret\n3,b\n', {}, "Line 3 of .* never closed"),
        ("id,x\n1,2\n2,secret\n", {"types": {"x": "int"}}, "Line 3 of .* column 'x' that is not a valid int"),
        (b"id,x\n" + (b"1," + b"a" * 4000 + b"\n") * 300 + b"2,secret\xe9\n", {}, "Line 302 of .* not UTF-8"),
        (f"id,x\n1,{'secret' * (MAX_CELL_BYTES // 5)}\n", {}, "Line 2 of .* more than 1,048,576 bytes"),
        ("id,x\n1,2\n2,3\nTotal,5\n", {}, "Line 4 of .* totals or units"),
        ("id,x,y\n,kg,m\n" + "1,2,3\n" * 4, {}, "appears to contain units"),
        ("id,x\n1,2\n", {"types": {"x": "number!"}}, "unknown type"),
        ("IDs,x\n1,secret\n", {}, "no column 'id'.*nearest name is 'IDs'"),
        ("secret_1,x\nsecret_2,y\n", {"subject": "Secret_id"}, "no column 'Secret_id'"),
        ("id,x\n1,2\n", {"types": {"y": "string"}}, "the column 'y', which .* lacks"),
        ("id,x,X\n", {}, "more than one column named 'x'"),
        ("id" + ",x" * MAX_COLUMNS, {}, "the limit is 1,000"),
        ("\n", {}, "empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_report_location_without_cell_values(csv_loader, content, options, message):
    with pytest.raises(InputError, match=message) as error:
        csv_loader(content, **options)
    assert "secret" not in str(error.value)


def test_line_numbers_are_correct_across_partitions(spark, tmp_path):
    session = spark.newSession()
    session.conf.set("spark.sql.files.maxPartitionBytes", 2000)
    path = tmp_path / "a.csv"
    path.write_text("title\nid,x\n" + "".join(f'{i},"a,b"\n' for i in range(500)))
    table = read_table(session, str(path), subject_column="id")
    assert table.rdd.getNumPartitions() > 1
    assert collect_sorted_rows(table) == [(i, "a,b") for i in range(500)]
    path.write_text(path.read_text() + "1,2,3\n")
    with pytest.raises(InputError, match="Line 503 of"):
        read_table(session, str(path), subject_column="id")


def test_files_in_a_directory_may_differ_in_title_and_column_order(spark, tmp_path):
    for day, content in enumerate(["March,\nid,x\n1,a\n", "April,\nid,x\n2,b\n", "x;ID\nc;3\n"]):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}" / "part [1].csv").write_text(content)
    assert collect_sorted_rows(read_table(spark, str(tmp_path), subject_column="id")) == [
        (1, "a", 0),
        (2, "b", 1),
        (3, "c", 2),
    ]
    assert collect_sorted_rows(read_table(spark, f"{tmp_path}/day=[01]/*.csv", subject_column="id")) == [
        (1, "a"),
        (2, "b"),
    ]
    (tmp_path / "day=0" / "more.csv").write_text("id,y\n4,d\n")
    with pytest.raises(InputError, match="differ in the columns x, y"):
        read_table(spark, str(tmp_path), subject_column="id")
