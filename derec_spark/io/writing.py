"""Writes a table as Delta, Parquet or CSV."""

import re

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from derec_spark.config.csv_options import OutputFormat
from derec_spark.io.catalog import describe_table, drop_table
from derec_spark.io.column_metadata import remove_storage_metadata
from derec_spark.io.csv.escaping import escape_column_name, serialize_cell
from derec_spark.io.locations import is_catalog_name, resolve_uri
from derec_spark.io.schemas import get_column, walk_types


def write_table(table: DataFrame, location: str, format: OutputFormat, *, with_statistics: bool = True) -> None:
    """Write `table` to the directory or catalog table at `location`, replacing its rows.

    `with_statistics=False` keeps the minimum and maximum of each column out of the Delta log, which outlives the rows.
    """
    table = remove_storage_metadata(table)
    table = _encode_csv_cells(table) if format == "csv" else _cast_void_columns(table)
    writer = table.write.format(format).mode("overwrite")
    if format == "csv":
        writer = writer.options(header=True, escape='"', ignoreLeadingWhiteSpace=False, ignoreTrailingWhiteSpace=False)
        writer = writer.option("multiLine", True)  # A catalog table is read with the options that it was written with.
    elif format == "delta":
        writer = writer.option("overwriteSchema", True)
        if not with_statistics:
            writer = writer.option("delta.dataSkippingNumIndexedCols", 0)
        # Fewer readers can open a table with column mapping, so it is used only for names that need it.
        if _needs_column_mapping(table.schema):
            writer = writer.option("delta.columnMapping.mode", "name")
    if not is_catalog_name(location):
        writer.save(resolve_uri(location))
        return
    spark, properties = table.sparkSession, describe_table(table.sparkSession, location)
    existing_format = properties.get("Provider")
    has_required_options = format != "csv" or "multiline=true" in properties.get("Storage Properties", "")
    if existing_format == format == "delta":
        writer.saveAsTable(location)
    elif existing_format == format and has_required_options and spark.table(location).dtypes == table.dtypes:
        table.write.insertInto(location, overwrite=True)
    else:
        # Spark can change neither a table's format in place, nor the schema or options of a Parquet or CSV table.
        drop_table(spark, location)
        writer.saveAsTable(location, mode="error")


def _encode_csv_cells(table: DataFrame) -> DataFrame:
    cells = [
        serialize_cell(get_column(field.name), field.dataType).alias(escape_column_name(field.name))
        for field in table.schema
    ]
    return table.select(cells)


def _needs_column_mapping(schema: T.StructType) -> bool:
    structs = (data_type for data_type, _ in walk_types(schema) if isinstance(data_type, T.StructType))
    return any(re.search(r"[ ,;{}()\n\t=]", name) for struct in structs for name in struct.names)


def _cast_void_columns(table: DataFrame) -> DataFrame:
    """Cast the void columns and fields of `table` to string, because Delta silently drops them."""
    casts = {
        field.name: get_column(field.name).cast(storable_type)
        for field in table.schema
        if (storable_type := _get_storable_type(field.dataType)) != field.dataType
    }
    return table.withColumns(casts) if casts else table


def _get_storable_type(data_type: T.DataType) -> T.DataType:
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_get_storable_type(data_type.elementType), data_type.containsNull)
    if isinstance(data_type, T.StructType):
        return T.StructType(
            [
                T.StructField(field.name, _get_storable_type(field.dataType), field.nullable, field.metadata)
                for field in data_type
            ]
        )
    return T.StringType() if isinstance(data_type, T.NullType) else data_type
