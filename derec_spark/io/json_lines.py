"""Reads and validates JSON Lines files."""

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from derec_spark.config.limits import MAX_CELL_BYTES
from derec_spark.io.json_numbers import (
    FLOAT_TYPES,
    STRING_PATTERN,
    has_float_string,
    has_long_number,
    parse_floats_as_text,
    replace_float_types,
)
from derec_spark.io.lines import NOT_UTF8_MESSAGE, LocatedRows, read_lines
from derec_spark.io.precision import DOUBLE_KEY_PATTERN, find_lossy_columns
from derec_spark.io.schemas import FieldPath, find_leaves
from derec_spark.io.sources import FileSource
from simpro_spark.errors import InputError

_CORRUPT_RECORD_COLUMN = "_derec_corrupt_record"
_READER_OPTIONS = {"columnNameOfCorruptRecord": _CORRUPT_RECORD_COLUMN}


def read_json_lines(
    spark: SparkSession, source: FileSource, subject_column: str | None, expected_schema: StructType | None
) -> DataFrame:
    """Read `source`, and raise InputError with the line number if a line is invalid.

    Columns in `expected_schema` get its types. Any other floating-point column is read as text if a double would lose
    digits of a value, or if it is `subject_column` and a double could merge distinct keys.
    """
    lines, line = read_lines(spark, source), F.col("value")
    partition_columns, is_nonempty = lines.partition_columns, line.rlike(r"\S")
    inferred_schema = source.load_files(spark.read.format("json").options(**_READER_OPTIONS)).schema
    expected_types = {field.name: field.dataType for field in expected_schema or ()}
    fields = [
        StructField(field.name, expected_types.get(field.name, field.dataType))
        for field in inferred_schema
        if field.name not in (_CORRUPT_RECORD_COLUMN, *partition_columns)
    ]
    schema = StructType(fields)
    record = F.from_json(
        line, StructType([*fields, StructField(_CORRUPT_RECORD_COLUMN, StringType())]), _READER_OPTIONS
    )
    lines = LocatedRows(lines.rows.withColumn("record", record))
    floats = {
        path: F.expr(sql) for path, sql in find_leaves("record", schema, FLOAT_TYPES) if path[0] not in expected_types
    }
    flags = (
        has_long_number(line) if floats else F.lit(False),
        # Spark reformats a float in a string column, such as 1.10 to 1.1, unless it is parsed as text.
        has_float_string(F.expr(sql) for _, sql in find_leaves("record", schema, (StringType,))),
        ~F.is_valid_utf8(line) | _is_malformed(line),
    )
    [(has_long_numbers, has_float_strings, has_errors)] = lines.rows.agg(*map(F.bool_or, flags)).collect()
    if has_errors:
        raise _build_line_error(lines, line)

    records = lines.rows.where(is_nonempty)
    text_records = records.withColumn("record", parse_floats_as_text(line, schema))
    text_paths = _find_text_keys(text_records, floats, subject_column)
    if has_long_numbers:
        text_paths |= find_lossy_columns(text_records.where(has_long_number(line)), floats)

    # Schema inference sorts the field names. Restore the order of the first line's keys.
    first_row = records.select(F.json_object_keys(line).alias("keys")).dropna().first()
    key_indices = {key: index for index, key in enumerate(first_row["keys"] if first_row else ())}
    columns = [
        F.col("record")[field.name]
        .cast(replace_float_types(field.dataType, text_paths.__contains__, (field.name,)))
        .alias(field.name)
        for field in sorted(fields, key=lambda field: key_indices.get(field.name, len(key_indices)))
    ]
    return (text_records if text_paths or has_float_strings else records).select(*columns, *partition_columns.values())


def _find_text_keys(
    text_records: DataFrame, floats: dict[FieldPath, Column], subject_column: str | None
) -> set[FieldPath]:
    """Return the path of `subject_column` if it is among `floats` and has a key that is not written like 7.0."""
    return {
        path
        for path, keys in floats.items()
        if subject_column is not None
        and [name.strip().casefold() for name in path] == [subject_column.strip().casefold()]
        and not text_records.where(~F.get(keys, 0).rlike(rf"^(?:{DOUBLE_KEY_PATTERN})\z")).select(keys).isEmpty()
    }


def _build_line_error(lines: LocatedRows, line: Column) -> InputError:
    """Return the error for `lines`, which has an invalid line. This scans the input again to find the cause."""
    error_conditions = {
        f"{NOT_UTF8_MESSAGE}, which JSON must be. Save the file as UTF-8": ~F.is_valid_utf8(line),
        # Spark's parser reports a string above its own size limit as a corrupt record.
        f"has a cell of more than {MAX_CELL_BYTES:,} bytes, the maximum size. Shorten it": (
            _is_corrupt_record() & _has_oversized_string(line)
        ),
        "is not exactly one JSON object with values of the expected types. Fix it, and write one object per line": (
            _is_malformed(line)
        ),
    }
    [error_flags] = lines.rows.agg(*map(F.bool_or, error_conditions.values())).collect()
    message = next(message for message, is_found in zip(error_conditions, error_flags, strict=True) if is_found)
    return InputError(f"{lines.locate_error(error_conditions[message])} {message}.")


def _is_corrupt_record() -> Column:
    return F.col("record")[_CORRUPT_RECORD_COLUMN].isNotNull()


def _is_malformed(line: Column) -> Column:
    return line.rlike(r"\S") & (_is_corrupt_record() | ~line.rlike(r"\}\s*$") | _has_second_object(line))


def _has_oversized_string(line: Column) -> Column:
    strings = F.regexp_extract_all(line, F.lit(STRING_PATTERN), 0)
    is_oversized = F.exists(strings, lambda string: F.octet_length(string) > MAX_CELL_BYTES)
    return F.when(F.octet_length(line) > MAX_CELL_BYTES, is_oversized)


def _has_second_object(line: Column) -> Column:
    """Return whether `line` has more than one JSON object. Spark would silently read only the first."""
    return F.when(
        line.rlike(r"\}\s*,?\s*\{"),
        F.coalesce(F.json_array_length(F.concat(F.lit("["), line, F.lit("]"))), F.lit(2)) > 1,
    )
