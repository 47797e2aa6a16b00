"""Validates the input tables against the names in the settings, and converts between tables and logs."""

from collections.abc import Collection, Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NullType, StructField, StructType

from derec_spark.config.sections import InputConfig, LogHints, check_table_names
from derec_spark.config.suggestions import suggest_name
from derec_spark.io.column_metadata import remove_storage_metadata
from derec_spark.io.key_matching import normalize_keys
from derec_spark.io.schemas import check_schema, drop_columns
from simpro_spark.data.logs import SUBJECT, SparkLog, Tables, prepare_logs
from simpro_spark.errors import InputError

Logs = Mapping[str, SparkLog]


def prepare_validated_logs(tables: Tables, config: InputConfig) -> dict[str, SparkLog]:
    """Check the names and schemas of `tables`, and return them as logs with internal column names."""
    check_table_names(tables)
    for name in () if isinstance(config.subject, str) else config.subject:
        _check_table_exists(name, tables)
    selected_tables = remove_dropped_columns(tables, config.drop)
    for name, table in selected_tables.items():
        check_schema(name, table.schema)
    logs = prepare_logs(
        {name: remove_storage_metadata(table) for name, table in selected_tables.items()}, config.subject
    )
    return normalize_keys(logs) if config.key_matching == "normalized" else logs


def validate_hints(hints_by_log: Mapping[str, LogHints], logs: Logs) -> None:
    """Raise InputError if a hint names an unknown table or column, or contradicts another hint."""
    for name, hints in hints_by_log.items():
        _check_table_exists(name, logs)
        for column in hints.referenced_columns:
            find_column(f"{name}.{column}", logs)
        for key, pairs in {"aligned": hints.aligned, "references": hints.references}.items():
            for column, other_column in (pairs or {}).items():
                if find_column(other_column, logs)[0].name == name:
                    raise InputError(f"`{key}` pairs {name}.{column} with {other_column}. Name another log's column.")
        if conflicts := set(hints.contextual) & set(hints.varying):
            raise InputError(f"The hints declare {name}.{min(conflicts)} both contextual and varying. Choose one.")
        if conflicts := hints.formulas.keys() & {*(hints.derived or ()), *(hints.references or ()), hints.entity}:
            raise InputError(
                f"`formulas` computes {name}.{min(conflicts)}, which `derived`, `references` or `entity` also "
                "generates. Remove it from one of the hints."
            )


def apply_key_matching(tables: Tables, config: InputConfig) -> Tables:
    """Return `tables` with their keys normalized, if `config.key_matching` requests it."""
    if config.key_matching != "normalized":
        return tables
    return restore_all_column_names(normalize_keys(prepare_logs(tables, config.subject)))


def remove_dropped_columns(tables: Tables, qualified_names: Collection[str]) -> dict[str, DataFrame]:
    dropped = [_split_qualified_name(column, tables) for column in qualified_names]
    return {
        name: drop_columns(name, table, [column for table_name, column in dropped if table_name == name])
        for name, table in tables.items()
    }


def find_column(qualified_name: str, logs: Logs) -> tuple[SparkLog, str]:
    """Return the log of `qualified_name` (NAME.COLUMN), and the column's internal name in that log's rows."""
    name, column = _split_qualified_name(qualified_name, logs)
    internal_names = {field.name: internal_name for internal_name, field in logs[name].fields.items()}
    if column not in internal_names:
        raise InputError(
            f"Table {name} has no column {column!r} besides its subject. {suggest_name(column, internal_names)}"
        )
    return logs[name], internal_names[column]


def restore_all_column_names(logs: Logs) -> Tables:
    return {name: restore_column_names(log.rows, log.key, log.schema) for name, log in logs.items()}


def restore_column_names(rows: DataFrame, key: str, schema: StructType) -> DataFrame:
    """Invert `prepare_logs`: give the columns SUBJECT, c0, c1, ... of `rows` the names and types in `schema`."""
    value_columns = iter(column for column in rows.columns if column != SUBJECT)
    columns = []
    for field in schema:
        column = F.col(SUBJECT if field.name == key else next(value_columns))
        if field.name == key:
            column = _cast_key(column, rows.schema[SUBJECT], field)
        elif isinstance(field.dataType, NullType):
            column = F.lit(None)
        columns.append(column.alias(field.name, metadata=field.metadata))
    return rows.select(columns)


def _cast_key(subject: Column, source_field: StructField, target_field: StructField) -> Column:
    if source_field.dataType == target_field.dataType:
        return subject
    # Cast through string, because Spark cannot cast a number to binary.
    return subject.cast("string").cast(target_field.dataType)


def _split_qualified_name(qualified_name: str, table_names: Collection[str]) -> tuple[str, str]:
    name, separator, column = qualified_name.partition(".")
    if not separator:
        raise InputError(f"Name a column with its table, such as {next(iter(table_names))}.{qualified_name}.")
    _check_table_exists(name, table_names)
    return name, column


def _check_table_exists(name: str, table_names: Collection[str]) -> None:
    if name not in table_names:
        raise InputError(f"There is no table {name!r}. {suggest_name(name, table_names)}")
