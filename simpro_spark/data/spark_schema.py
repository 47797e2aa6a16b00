"""Checks that datasets have compatible schemas, and builds the SQL that converts each column to double."""

from pyspark.sql import types as T

from simpro_spark.data.limits import check_column_count
from simpro_spark.data.logs import SparkLog
from simpro_spark.data.schema import AuditColumn, AuditSchema, ValueType
from simpro_spark.errors import InputError

_TYPE_FAMILIES = (
    T.NumericType,
    (T.DateType, T.TimestampType, T.TimestampNTZType),
    (T.StringType, T.CharType, T.VarcharType),
)


def build_audit_schema(logs: dict[str, SparkLog]) -> AuditSchema:
    columns = [
        [AuditColumn(f"{log.name}.{f.name}", _get_value_type(f.dataType)) for f in log.fields.values()]
        for log in logs.values()
    ]
    schema = AuditSchema(list(logs), columns)
    check_column_count(len(schema.column_names))
    return schema


def check_compatible_schemas(real: dict[str, SparkLog], other: dict[str, SparkLog], display_name: str) -> None:
    """Raise InputError if `other` lacks a column of `real` or has an incompatible type. Extra columns are ignored."""
    errors = []
    for name, log in real.items():
        actual_types = {field.name: field.dataType for field in other[name].fields.values()}
        for field in log.fields.values():
            if field.name not in actual_types:
                errors.append(f"{name}.{field.name} is missing")
            elif not _is_comparable(field.dataType, actual_types[field.name]):
                errors.append(
                    f"{name}.{field.name} is {actual_types[field.name].simpleString()}, "
                    f"not {field.dataType.simpleString()}"
                )
    if errors:
        raise InputError(f"{display_name} must have the real tables' columns and types: {'; '.join(errors)}.")


def build_values_sql(real: SparkLog, log: SparkLog) -> str:
    """Return SQL for an array of `log`'s columns as doubles, in the column order of `real`."""
    doubles = ", ".join(_build_double_sql(*match) for match in _match_columns(real, log))
    return f"cast(array({doubles}) as array<double>)"


def build_category_text_sql(real: SparkLog, log: SparkLog) -> str:
    """Return SQL for an array of `log`'s categorical columns as strings, in the column order of `real`."""
    texts = (
        _build_text_sql(name, actual_type)
        for name, actual_type, expected_type in _match_columns(real, log)
        if _get_value_type(expected_type) is ValueType.CATEGORY
    )
    return f"cast(array({', '.join(texts)}) as array<string>)"


def _match_columns(real: SparkLog, log: SparkLog) -> list[tuple[str, T.DataType, T.DataType]]:
    """Return (name in `log.rows`, type in `log`, type in `real`) for each column of `real`."""
    columns_by_name = {field.name: (name, field.dataType) for name, field in log.fields.items()}
    return [(*columns_by_name[field.name], field.dataType) for field in real.fields.values()]


def _get_value_type(data_type: T.DataType) -> ValueType:
    if isinstance(data_type, _TYPE_FAMILIES[0]):
        return ValueType.NUMBER
    return ValueType.TIMESTAMP if isinstance(data_type, _TYPE_FAMILIES[1]) else ValueType.CATEGORY


def _is_comparable(real: T.DataType, other: T.DataType) -> bool:
    """Return whether the types `real` and `other` are comparable.

    Other tools write integers as doubles, dates as timestamps, and all-null columns as NullType.
    """
    is_same_family = any(isinstance(real, family) and isinstance(other, family) for family in _TYPE_FAMILIES)
    return is_same_family or type(real) is type(other) or isinstance(other, T.NullType)


def _build_double_sql(name: str, actual_type: T.DataType, expected_type: T.DataType) -> str:
    match actual_type:
        case T.DateType():
            return f"unix_date({name}) * 86400D"
        case T.TimestampType():
            return f"unix_micros({name}) / 1e6D"
        case T.TimestampNTZType():
            return f"timestampdiff(microsecond, timestamp_ntz'1970-01-01 00:00:00', {name}) / 1e6D"
        case T.NumericType() | T.NullType():
            return f"double(float({name}))" if isinstance(expected_type, T.FloatType) else f"double({name})"
    # A double holds 53 bits of the hash exactly.
    return f"if({name} is null, null, double(shiftright(xxhash64({_build_text_sql(name, actual_type)}), 11)))"


def _build_text_sql(name: str, data_type: T.DataType) -> str:
    return f"hex({name})" if isinstance(data_type, T.BinaryType) else f"string({name})"
