"""Reads a location into a DataFrame, dispatching on its format."""

import re

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from derec_spark.config.csv_options import CsvOptions
from derec_spark.io.csv.encodings import format_encoding_advice
from derec_spark.io.locations import is_table_identifier
from derec_spark.io.parquet import read_parquet
from derec_spark.io.sources import find_source
from simpro_spark.errors import InputError

# Spark's error messages can quote data values, so they are matched against these patterns and never shown.
_CAUSES_BY_ERROR_PATTERN = {
    r"DATA_SOURCE_NOT_FOUND|DELTA_CONFIGURE_SPARK_SESSION": (
        "this Spark session has no Delta Lake. Start it with Delta's package, SQL extension and catalog"
    ),
    r"PARQUET_TYPE_|UNSUPPORTED_TIME": "Spark does not support one of its types. Store times as microseconds or text",
    r"CANNOT_MERGE": "its files have different types for one column. Export them with one schema",
    r"COLUMN_ALREADY_EXISTS": "two of its columns have the same name, ignoring letter case. Rename one",
    r"No FileSystem for scheme|FileSystem not found": "Spark has no connector for that storage. Add its jars",
    r"AccessDenied|Permission denied|PERMISSION": "access was denied. Check its permissions",
    r"UnicodeDecodeError": "it is not in the encoding specified. {encoding_advice}",
    r"Unescaped quote character": "a quoted cell has a bare quote or is never closed. Double each inner quote",
    r"EOFException|not a gzip file|incorrect header check|FOOTER": "a file is corrupt or truncated. Export it again",
}


def read_table(
    spark: SparkSession,
    location: str,
    *,
    subject_column: str | None = None,
    csv_options: CsvOptions | None = None,
    expected_schema: StructType | None = None,
) -> DataFrame:
    """Read the file, directory, glob, Delta path or catalog table at `location`.

    `subject_column` identifies the header line of a CSV file, and its distinct keys are never parsed to the same value.
    In CSV and JSON, the columns that `expected_schema` lists get its types instead of inferred ones.
    """
    csv_options = csv_options or CsvOptions()
    try:
        return _read_by_format(spark, location, subject_column, csv_options, expected_schema)
    except (PySparkException, Py4JJavaError, PermissionError) as error:
        cause = next(
            (cause for pattern, cause in _CAUSES_BY_ERROR_PATTERN.items() if re.search(pattern, str(error))), None
        )
        if cause is None:
            condition = re.search(r"\[([A-Z_.]{8,})\]", str(error))
            cause = f"Spark reports {condition[1] if condition else type(error).__name__}. Check that Spark can open it"
        cause = cause.format(encoding_advice=format_encoding_advice(csv_options))
        raise InputError(f"Cannot read {location}: {cause}.") from None


def _read_by_format(
    spark: SparkSession,
    location: str,
    subject_column: str | None,
    csv_options: CsvOptions,
    expected_schema: StructType | None,
) -> DataFrame:
    if is_table_identifier(location):
        if not spark.catalog.tableExists(location):
            raise InputError(f"There is no file, directory or catalog table {location}. Check the name.")
        return spark.table(location)
    source = find_source(spark, location)
    if source.format == "delta":
        return spark.read.format("delta").load(source.files[0])
    if source.format == "parquet":
        return read_parquet(spark, source)
    if source.format == "json":
        from derec_spark.io.json_lines import read_json_lines

        return read_json_lines(spark, source, subject_column, expected_schema)
    from derec_spark.io.csv.reader import read_csv

    return read_csv(spark, source, subject_column, csv_options, expected_schema)
