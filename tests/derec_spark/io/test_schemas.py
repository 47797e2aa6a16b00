from functools import reduce

import pytest
from pyspark.sql import types as T

from derec_spark.config.csv_options import CsvOptions
from derec_spark.config.limits import MAX_COLUMNS, MAX_NESTING_DEPTH
from derec_spark.io import storage
from derec_spark.io.locations import find_table, is_catalog_name, needs_delta
from derec_spark.io.schemas import check_schema
from simpro_spark.errors import InputError


def build_struct(**data_types):
    return T.StructType([T.StructField(name, data_type) for name, data_type in data_types.items()])


def build_nested_struct(depth):
    return reduce(lambda inner, _: build_struct(x=inner), range(depth), T.LongType())


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (build_struct(m=T.MapType(T.StringType(), T.LongType())), r"'m' of table a contains the type map.*--drop a\.m"),
        (build_struct(m=T.ArrayType(build_struct(x=T.LongType()))), "is not supported"),
        (build_struct(deep=build_nested_struct(MAX_NESTING_DEPTH + 1)), "maximum nesting depth of 8"),
        (build_struct(**{f"c{i}": T.LongType() for i in range(MAX_COLUMNS + 1)}), "1,001 columns"),
        (build_struct(x=T.LongType(), X=T.LongType()), "more than one column"),
    ],
)
def test_schema_exceeding_limits_is_rejected(schema, message):
    check_schema("a", build_struct(deep=build_nested_struct(MAX_NESTING_DEPTH)))
    with pytest.raises(InputError, match=message):
        check_schema("a", schema)


def test_locations_are_classified_and_resolved(tmp_path):
    (tmp_path / "a" / "_delta_log").mkdir(parents=True)
    (tmp_path / "b.csv.gz").touch()
    assert [is_catalog_name(name) for name in ("main.sales.ads", "ads.csv", "./main.ads")] == [True, False, False]
    assert [needs_delta(find_table(str(tmp_path), name)) for name in "ab"] == [True, False]
    with pytest.raises(InputError, match="contains no table c"):
        find_table(str(tmp_path), "c")


@pytest.mark.parametrize("option", [{"delimiter": "ab"}, {"encoding": "klingon"}, {"header_line": 0}])
def test_invalid_csv_option_error_names_the_option(option):
    with pytest.raises(InputError, match=f"--{next(iter(option)).replace('_', '-')}"):
        CsvOptions(**option)


def test_storage_writes_lists_reads_and_removes_files(tmp_path):
    storage.write_bytes(f"{tmp_path}/new/run.json", b"{}")
    assert storage.list_entries(f"{tmp_path}/new") == {"run.json": False}
    assert storage.read_bytes(f"file://{tmp_path}/new/run.json") == b"{}"
    storage.remove_path(f"{tmp_path}/new")
    assert not storage.path_exists(f"{tmp_path}/new")
