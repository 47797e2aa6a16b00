"""Parses JSON floating-point numbers as their source text, which Spark's parser does not preserve."""

from collections.abc import Callable, Iterable

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.io.precision import DOUBLE_DIGITS
from derec_spark.io.schemas import FieldPath

STRING_PATTERN = r'"(?:[^"\\]++|\\.)*+"'
FLOAT_TYPES = (T.DoubleType, T.FloatType)
_EXPONENT = r"[eE][-+]?\d++"
_FLOAT = rf"-?(?:0|[1-9]\d*+)(?:\.\d++(?:{_EXPONENT})?|{_EXPONENT})|NaN|[-+]?Infinity|[-+]INF"
# \G anchors each match to the end of the previous one, so no match starts inside a string.
_NEXT_FLOAT = rf'\G((?:{STRING_PATTERN}|[^"\d+NI-]++|(?!{_FLOAT})[^"]\d*+)*+)({_FLOAT})'


def parse_floats_as_text(line: Column, schema: T.StructType) -> Column:
    """Parse `line` as `schema`, but with each float as a string of its source text."""
    quoted = F.regexp_replace(line, _NEXT_FLOAT, '$1"$2"')
    return F.from_json(
        quoted, T.StructType([T.StructField(f.name, replace_float_types(f.dataType, lambda _: True)) for f in schema])
    )


def has_long_number(line: Column) -> Column:
    """Return whether `line` may have a number with too many digits or too large an exponent for a double."""
    return line.rlike(rf"[:,\[]\s*+-?(?:[\d.]{{{DOUBLE_DIGITS + 1}}}|[\d.]++[eE][-+]?\d{{3}})")


def has_float_string(string_arrays: Iterable[Column]) -> Column:
    """Return whether a line of some element of `string_arrays` is a JSON float.

    One search of the joined strings is much faster than `exists`, which Spark interprets for each element.
    """
    return F.concat_ws("\n", F.lit(""), *string_arrays, F.lit("")).rlike(rf"\n(?:{_FLOAT})\n")


def replace_float_types(
    data_type: T.DataType, is_selected: Callable[[FieldPath], bool], path: FieldPath = ()
) -> T.DataType:
    """Return `data_type` with string in place of each floating-point type whose path `is_selected`."""
    if isinstance(data_type, T.StructType):
        return T.StructType(
            [T.StructField(f.name, replace_float_types(f.dataType, is_selected, (*path, f.name))) for f in data_type]
        )
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(replace_float_types(data_type.elementType, is_selected, path))
    return T.StringType() if isinstance(data_type, FLOAT_TYPES) and is_selected(path) else data_type
