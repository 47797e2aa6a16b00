"""Validates and traverses schemas, and references columns by their exact names."""

from collections import Counter
from collections.abc import Collection, Iterator

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.config.limits import MAX_COLUMNS, MAX_NESTING_DEPTH
from derec_spark.config.suggestions import suggest_name
from simpro_spark.errors import InputError

FieldPath = tuple[str, ...]
"""The names of the nested struct fields that lead to a value."""

_UNREADABLE_METADATA_KEY = "derec.unreadable"
_SCALAR_TYPES = (
    T.NumericType,
    T.StringType,
    T.CharType,
    T.VarcharType,
    T.BinaryType,
    T.BooleanType,
    T.DateType,
    T.TimestampType,
    T.TimestampNTZType,
    T.NullType,
)


def get_column(name: str) -> Column:
    """Return the column with exactly this `name`, which may contain dots and backticks."""
    return F.col(quote_identifier(name))


def quote_identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def find_leaves(
    sql: str, data_type: T.DataType, leaf_types: tuple[type, ...], path: FieldPath = ()
) -> Iterator[tuple[FieldPath, str]]:
    """Yield each scalar or array of `leaf_types` within the value `sql`, as its path and SQL for an array."""
    if isinstance(data_type, T.StructType):
        for field in data_type:
            field_sql = f"{sql}.{quote_identifier(field.name)}"
            yield from find_leaves(field_sql, field.dataType, leaf_types, (*path, field.name))
    elif isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, leaf_types):
        yield path, sql
    elif isinstance(data_type, leaf_types):
        yield path, f"array({sql})"


def build_unreadable_placeholder(name: str, type_name: str) -> Column:
    """Return a null column that marks `name` as unreadable, so that it can be dropped or rejected by name."""
    return F.lit(None).alias(name, metadata={_UNREADABLE_METADATA_KEY: type_name})


def get_unreadable_columns(schema: T.StructType) -> list[str]:
    return [field.name for field in schema if _UNREADABLE_METADATA_KEY in field.metadata]


def walk_types(data_type: T.DataType, depth: int = 0) -> Iterator[tuple[T.DataType, int]]:
    """Yield `data_type` and every type nested in it, each with its nesting depth."""
    yield data_type, depth
    if isinstance(data_type, T.StructType):
        for field in data_type:
            yield from walk_types(field.dataType, depth + 1)
    elif isinstance(data_type, T.ArrayType):
        yield from walk_types(data_type.elementType, depth + 1)


def drop_columns(table_name: str, table: DataFrame, columns: Collection[str]) -> DataFrame:
    for name in columns:
        if name not in table.columns:
            raise InputError(f"Table {table_name} has no column {name!r} to drop. {suggest_name(name, table.columns)}")
    if not columns:
        return table
    return table.select([get_column(name) for name in table.columns if name not in columns])


def check_schema(table_name: str, schema: T.StructType) -> None:
    """Raise InputError if `schema` has too many columns, a duplicate name or an unsupported type."""
    column_count = sum(not isinstance(data_type, T.StructType | T.ArrayType) for data_type, _ in walk_types(schema))
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"Table {table_name} has {column_count:,} columns, counting the fields of structs, "
            f"and the limit is {MAX_COLUMNS:,}. "
            f"Select fewer, or exclude some with --drop {table_name}.COLUMN."
        )
    name_counts = Counter(field.name.lower() for field in schema)
    for field in schema:
        if name_counts[field.name.lower()] > 1:
            raise InputError(
                f"Table {table_name} has more than one column named {field.name!r}, ignoring letter case. Rename one."
            )
        if error := _find_field_error(field):
            raise InputError(
                f"Column {field.name!r} of table {table_name} {error}. "
                f"Exclude it with --drop {table_name}.{field.name}."
            )


def _find_field_error(field: T.StructField) -> str | None:
    if _UNREADABLE_METADATA_KEY in field.metadata:
        return f"has the type {field.metadata[_UNREADABLE_METADATA_KEY]}, which Spark cannot read"
    for data_type, depth in walk_types(field.dataType):
        if depth > MAX_NESTING_DEPTH:
            return f"exceeds the maximum nesting depth of {MAX_NESTING_DEPTH}"
        if isinstance(data_type, T.ArrayType):
            is_supported = isinstance(data_type.elementType, _SCALAR_TYPES)
        else:
            is_supported = isinstance(data_type, _SCALAR_TYPES) or (
                isinstance(data_type, T.StructType) and len(data_type) > 0
            )
        if not is_supported:
            return f"contains the type {data_type.simpleString()}, which is not supported"
    return None
