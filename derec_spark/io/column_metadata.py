"""Removes the column metadata that ties a schema to its source table."""

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from derec_spark.io.schemas import get_column

_STORAGE_KEY_PREFIXES = ("delta.", "identity.", "__", "CURRENT_DEFAULT", "EXISTS_DEFAULT", "GENERATION_EXPRESSION")


def remove_storage_metadata(table: DataFrame) -> DataFrame:
    """Return `table` without varchar lengths, default values, and generated or identity column definitions.

    Delta enforces these on write, and synthetic values need not satisfy them. Comments and custom keys are kept.
    """
    fields = [_clean_field(field) for field in table.schema]
    if fields == table.schema.fields:
        return table
    return table.select([get_column(f.name).cast(f.dataType).alias(f.name, metadata=f.metadata) for f in fields])


def _clean_field(field: T.StructField) -> T.StructField:
    metadata = {key: value for key, value in field.metadata.items() if not key.startswith(_STORAGE_KEY_PREFIXES)}
    return T.StructField(field.name, _clean_type(field.dataType), field.nullable, metadata)


def _clean_type(data_type: T.DataType) -> T.DataType:
    if isinstance(data_type, T.StructType):
        return T.StructType([_clean_field(field) for field in data_type])
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_clean_type(data_type.elementType), data_type.containsNull)
    return T.StringType() if isinstance(data_type, T.CharType | T.VarcharType) else data_type
