"""Finds the partition columns whose values Spark's type inference would change, such as zip=0311 to 311."""

import json
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, NullType, StringType

from derec_spark.io.locations import escape_glob

_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def find_text_partition_columns(spark: SparkSession, base_directory: str, files: Sequence[str]) -> list[str]:
    """Return the partition columns of `files` that must be read as strings to keep their values as written.

    These are the columns that Spark infers to be strings, and those with a value that the inferred type would format
    differently. No file is opened.
    """
    values_by_name = _parse_partition_values(base_directory, files)
    if not values_by_name:
        return []
    # With a placeholder for the data schema, Spark infers only the partition columns, and appends them to it.
    reader = spark.read.format("parquet").schema("_derec_placeholder string").option("basePath", base_directory)
    fields = reader.load([escape_glob(file) for file in files]).schema.fields[1:]
    fields = [field for field in fields if not isinstance(field.dataType, NullType)]
    checks = [_build_round_trip_check(values_by_name[field.name.casefold()], field.dataType) for field in fields]
    [round_trip_flags] = spark.range(0, 1, 1, 1).select(checks).collect()
    return [
        field.name
        for field, is_round_trip in zip(fields, round_trip_flags, strict=True)
        if isinstance(field.dataType, StringType) or not is_round_trip
    ]


def _parse_partition_values(base_directory: str, files: Sequence[str]) -> dict[str, set[str]]:
    """Return the non-null values in the name=value directories below `base_directory`, by case-folded name."""
    values_by_name = defaultdict(set)
    for file in files:
        for directory in file.partition(f"{base_directory.removeprefix('file:')}/")[2].split("/")[:-1]:
            name, _, value = directory.partition("=")
            if value and value != _NULL_PARTITION_VALUE:
                values_by_name[unquote(name).casefold()].add(unquote(value))
    return values_by_name


def _build_round_trip_check(values: set[str], data_type: DataType) -> Column:
    """Return whether all `values` are unchanged by a cast to `data_type` and back to string."""
    texts = F.from_json(F.lit(json.dumps(sorted(values))), "array<string>")
    return F.forall(texts, lambda text: text.try_cast(data_type).cast("string").eqNullSafe(text))
