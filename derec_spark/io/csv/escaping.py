"""Serializes values to CSV cells and back, with escaping against formula injection."""

import re

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

# Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. So is such text that already
# starts with apostrophes, which makes the escaping reversible. Plain numbers are not escaped.
_FORMULA_REGEX = r"'*(?![-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?$)(?:[\t\r]|\s*[-=+@])"
_TIMESTAMP_OPTIONS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    "timeZone": "UTC",
}


def escape_column_name(name: str) -> str:
    return re.sub(f"^(?={_FORMULA_REGEX})", "'", name)


def serialize_cell(value: Column, data_type: T.DataType) -> Column:
    """Return the CSV text of `value`, which has `data_type`. Binary is hexadecimal, and nested types are JSON."""
    if isinstance(data_type, T.StringType):
        return F.regexp_replace(value, f"^(?={_FORMULA_REGEX})", "'")
    if isinstance(data_type, T.BinaryType):
        return F.hex(value)
    if isinstance(data_type, T.ArrayType | T.StructType | T.MapType):
        return F.to_json(value, {**_TIMESTAMP_OPTIONS, "ignoreNullFields": "false"})
    if isinstance(data_type, T.TimestampType):
        # A cast would depend on the session time zone. to_csv does not, but it fails on null.
        return F.when(value.isNotNull(), F.to_csv(F.struct(value), _TIMESTAMP_OPTIONS))
    if isinstance(data_type, T.DoubleType):
        # A cast would write the key 12345678.0 as 1.2345678E7.
        is_integer = F.abs(value).between(1, 2**53) & (F.rint(value) == value)
        return F.when(is_integer, F.concat(value.try_cast("long"), F.lit(".0"))).otherwise(value.cast("string"))
    return value.cast("string")


def deserialize_cell(cell: Column, data_type: T.DataType) -> Column:
    """Invert `serialize_cell`. The caller must still cast the result to `data_type`."""
    if isinstance(data_type, T.StringType):
        return F.regexp_replace(cell, f"^'(?={_FORMULA_REGEX})", "")
    if isinstance(data_type, T.BinaryType):
        return F.unhex(cell)
    if isinstance(data_type, T.ArrayType | T.StructType):
        return F.when(F.try_parse_json(cell).isNotNull(), F.from_json(cell, data_type))
    # pandas writes the integers of a column with nulls as 3.0.
    return F.regexp_replace(cell, r"\.0+$", "") if isinstance(data_type, T.IntegralType) else cell
