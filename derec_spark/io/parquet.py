"""Reads Parquet files, including types that Spark rejects, such as the nanosecond timestamps that pandas writes."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import DataType, IntegerType, LongType, StructField, StructType

from derec_spark.io.locations import resolve_local_path
from derec_spark.io.schemas import build_unreadable_placeholder, get_column
from derec_spark.io.sources import FileSource
from simpro_spark.errors import InputError

_SIGNED_TYPE_BY_UNSIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
}


def read_parquet(spark: SparkSession, source: FileSource) -> DataFrame:
    """Read `source`. A column whose type Spark cannot read becomes a placeholder that `check_schema` rejects."""
    reader = spark.read.format("parquet")
    paths = [path for file in source.files if (path := resolve_local_path(file))]
    # Reading the footers of local files avoids Spark's schema inference job.
    schemas = {_read_footer_schema(path) for path in paths} if len(paths) == len(source.files) else set()
    arrow_schema = schemas.pop() if len(schemas) == 1 else None
    if arrow_schema is None:
        return source.load_files(reader.option("mergeSchema", True))
    readable_fields = [
        StructField(field.name, data_type)
        for field in arrow_schema
        if (data_type := _to_spark_type(field.type)) is not None
    ]
    table = source.load_files(reader, StructType(readable_fields))
    if len(readable_fields) == len(arrow_schema) and not any(map(_is_nanosecond_timestamp, arrow_schema.types)):
        return table
    return table.select(*map(_convert_column, arrow_schema), *map(get_column, table.columns[len(readable_fields) :]))


def _read_footer_schema(path: Path) -> pa.Schema | None:
    """Return the Arrow schema of `path`, or None if it has INT96 timestamps, which Spark types differently."""
    try:
        footer = pq.read_metadata(path).schema
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is not a valid Parquet file, or cannot be opened. Export it again.") from None
    if any(footer.column(i).physical_type == "INT96" for i in range(len(footer))):
        return None
    return footer.to_arrow_schema().remove_metadata()


def _to_spark_type(data_type: pa.DataType) -> DataType | None:
    """Return the Spark type to read the Arrow type `data_type` as, or None if Spark cannot read it."""
    if _is_nanosecond_timestamp(data_type):
        return LongType()
    if pa.types.is_null(data_type):
        return IntegerType()  # Parquet stores a null column as INT32.
    if re.search(r"timestamp\[ns|time(32|64)\[|halffloat|decimal256\(", str(data_type)):
        return None
    try:
        return from_arrow_type(_to_supported_arrow_type(data_type), prefer_timestamp_ntz=True)
    except TypeError:
        return None


def _to_supported_arrow_type(data_type: pa.DataType) -> pa.DataType:
    """Replace unsigned integers and UUIDs in `data_type` with Spark-compatible types that hold the same values."""
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_to_supported_arrow_type(field.type)) for field in data_type])
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.list_(data_type.value_field.with_type(_to_supported_arrow_type(data_type.value_type)))
    return pa.binary() if data_type == pa.uuid() else _SIGNED_TYPE_BY_UNSIGNED.get(data_type, data_type)


def _convert_column(field: pa.Field) -> Column:
    if _to_spark_type(field.type) is None:
        return build_unreadable_placeholder(field.name, str(field.type))
    if _is_nanosecond_timestamp(field.type):
        return _convert_nanosecond_timestamp(field.name, field.type).alias(field.name)
    return get_column(field.name)


def _is_nanosecond_timestamp(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) and data_type.unit == "ns"


def _convert_nanosecond_timestamp(name: str, data_type: pa.TimestampType) -> Column:
    """Convert the long column `name` from nanoseconds to a timestamp, rounding down to microseconds."""
    micros = F.call_function("div", get_column(name) - F.pmod(get_column(name), F.lit(1000)), F.lit(1000))
    if data_type.tz:
        return F.timestamp_micros(micros)
    return F.expr("TIMESTAMP_NTZ '1970-01-01'") + micros * F.expr("INTERVAL '0.000001' SECOND")
