from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from derec_spark.io.reading import read_table

# Column name: the two directory values, the expected type, and the expected values.
PARTITIONS = {
    "zip": (["0311", "1234"], "string", ["0311", "1234"]),
    "user": (["1.10", "1.1"], "string", ["1.10", "1.1"]),
    "mixed": (["1", "1.5"], "string", ["1", "1.5"]),
    "exponent": (["1e3", "2"], "string", ["1e3", "2"]),
    "signed": (["+5", "__HIVE_DEFAULT_PARTITION__"], "string", ["+5", None]),
    "code": (["007", "a%2Fb"], "string", ["007", "a/b"]),
    "day": (["1", "__HIVE_DEFAULT_PARTITION__"], "int", [1, None]),
    "ratio": (["0.5", "-1.25"], "double", [0.5, -1.25]),
    "date": (["2024-01-01", "2024-01-02"], "date", [date(2024, 1, 1), date(2024, 1, 2)]),
    "time": (["2024-01-01 10%3A30%3A00"] * 2, "timestamp", [datetime(2024, 1, 1, 10, 30)] * 2),
}


def write_parquet(path, index):
    pq.write_table(pa.table({"id": [index], "x": ["a"]}), path / "a.parquet")


def write_parquet_with_differing_schemas(path, index):
    pq.write_table(pa.table({"id": [index], "x": ["a"]}).select(["id", "x"][: index + 1]), path / "a.parquet")


def write_json(path, index):
    (path / "a.jsonl").write_text(f'{{"id": {index}, "x": "a"}}\n')


def write_multiline_csv(path, index):
    (path / "a.csv").write_text(f'id,x\n{index},"a\nb"\n')


def write_csv_with_differing_delimiters(path, index):
    (path / "a.csv").write_text(f"id,x\n{index},a\n".replace(",", ",;"[index]))


@pytest.mark.parametrize(
    "write_file",
    [
        write_parquet,
        write_parquet_with_differing_schemas,
        write_json,
        write_multiline_csv,
        write_csv_with_differing_delimiters,
    ],
)
def test_partition_values_are_text_unless_the_inferred_type_round_trips(spark, tmp_path, write_file):
    root = tmp_path / "day=01"  # The table's own directory name is not a partition.
    for index in range(2):
        directory = root.joinpath(*(f"{name}={texts[index]}" for name, (texts, _, _) in PARTITIONS.items()))
        directory.mkdir(parents=True)
        write_file(directory, index)
    table = read_table(spark, str(root), subject_column="id")
    assert table.dtypes == [("id", "bigint"), ("x", "string"), *((name, spec[1]) for name, spec in PARTITIONS.items())]
    rows = sorted(table.collect())
    assert {name: [row[name] for row in rows] for name in PARTITIONS} == {
        name: spec[2] for name, spec in PARTITIONS.items()
    }


def test_subject_keys_in_directory_names_stay_distinct(spark, tmp_path):
    for index, key in enumerate(["0550", "550"]):
        (tmp_path / f"user={key}").mkdir()
        write_parquet(tmp_path / f"user={key}", index)
    table = read_table(spark, str(tmp_path), subject_column="user")
    assert sorted(row.user for row in table.collect()) == ["0550", "550"]


def test_a_parquet_column_keeps_its_type_if_it_is_also_a_partition_column(spark, tmp_path):
    (tmp_path / "flag=true").mkdir()
    pq.write_table(pa.table({"id": [1], "flag": [True]}), tmp_path / "flag=true" / "a.parquet")
    assert read_table(spark, str(tmp_path)).first().asDict() == {"id": 1, "flag": True}
