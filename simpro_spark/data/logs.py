"""Normalizes logs for the Spark stages: comparable subject keys and positional column names."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, FractionalType, StructField, StructType

from simpro_spark.data.schema import SUBJECT
from simpro_spark.errors import InputError

Tables = Mapping[str, DataFrame]
SubjectColumns = str | Mapping[str, str]
"""The subject column of all tables, or of each."""


@dataclass(frozen=True)
class SparkLog:
    """One party's table.

    `rows` has the columns SUBJECT, c0, c1, ..., since dots and backticks in names break Arrow UDFs.
    Rows with a null subject are still in it.
    """

    name: str
    key: str
    schema: StructType
    rows: DataFrame
    original_rows: DataFrame | None = None
    """If the keys in `rows` are normalized: all rows of the table, with the keys as written."""

    @property
    def fields(self) -> dict[str, StructField]:
        """The original fields except the key, by their positional names in `rows`."""
        return {f"c{i}": field for i, field in enumerate(f for f in self.schema if f.name != self.key)}


def prepare_logs(tables: Tables, subject: SubjectColumns) -> dict[str, SparkLog]:
    """Resolve the `subject` column of each of `tables` and rename the columns. Mixed key types are cast to string."""
    key_columns = {name: _resolve_key_column(name, table, subject) for name, table in tables.items()}
    has_same_key_type = len({table.schema[key_columns[name]].dataType for name, table in tables.items()}) == 1
    logs = {}
    for name, table in tables.items():
        value_columns = [f"c{i}" for i in range(len(table.columns) - 1)]
        key_index = table.columns.index(key_columns[name])
        key_sql = (
            SUBJECT
            if has_same_key_type
            else f"{build_key_text_sql(table.schema[key_columns[name]].dataType)} as {SUBJECT}"
        )
        rows = table.toDF(*value_columns[:key_index], SUBJECT, *value_columns[key_index:]).selectExpr(
            key_sql, *value_columns
        )
        logs[name] = SparkLog(name, key_columns[name], table.schema, rows)
    return logs


def build_key_text_sql(key_type: DataType) -> str:
    """Return SQL that casts the SUBJECT column, of type `key_type`, to string."""
    if not isinstance(key_type, FractionalType):
        return f"string({SUBJECT})"
    # pandas stores nullable integer keys as floats, and 7.0 must match 7 in another log.
    integer_sql = f"try_cast({SUBJECT} as decimal(38, 0))"
    return (
        f"case when {integer_sql} = {SUBJECT} then string({integer_sql}) when not isnan({SUBJECT}) then "
        f"string({SUBJECT}) end"
    )


def _resolve_key_column(name: str, table: DataFrame, subject: SubjectColumns) -> str:
    requested = subject if isinstance(subject, str) else subject.get(name)
    if requested is None:
        raise InputError(f"Table {name} has no subject column. Name it with --subject {name}=COLUMN.")
    matching_columns = [c for c in table.columns if c.strip().casefold() == requested.strip().casefold()]
    if requested in matching_columns:
        return requested
    if len(matching_columns) != 1:
        raise InputError(
            f"Table {name} has no column {requested!r}. Its columns are {', '.join(table.columns)}. "
            f"Name one with --subject {name}=COLUMN."
        )
    return matching_columns[0]
