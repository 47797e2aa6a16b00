"""Writing an output that is a single table, without a run directory."""

import re
from typing import cast
from uuid import uuid4

from pyspark.sql import DataFrame, SparkSession

from derec_spark.config.csv_options import OutputFormat
from derec_spark.io import storage
from derec_spark.io.catalog import drop_table, list_table_names
from derec_spark.io.locations import is_catalog_name, resolve_uri, split_table_name
from derec_spark.io.writing import write_table
from derec_spark.output.journal import get_pending_format
from derec_spark.output.table_files import find_non_table_files
from derec_spark.runtime.errors import format_error, translate_spark_errors
from simpro_spark.errors import DerecError, InputError

_STAGING_SUFFIX = "_derec_partial_"
"""The name of a staging directory or table is the output's name, this suffix and 8 random hexadecimal digits."""
_PREVIOUS_NAME = "previous"


def choose_table_format(location: str, requested_format: OutputFormat | None) -> OutputFormat:
    file_format = _get_file_format(location)
    if file_format and requested_format and file_format != requested_format:
        raise InputError(
            f"{location} is named like a {file_format} file, and --format is {requested_format}. Change one of them."
        )
    return file_format or requested_format or "delta"


def check_table_destination(spark: SparkSession, location: str, *, overwrite: bool) -> None:
    """Raise InputError unless `location` is unused, or is a table and `overwrite` is set.

    A table that a killed run had moved to its staging directory is restored first.
    """
    if is_catalog_name(location):
        is_in_use = spark.catalog.tableExists(location)
    else:
        uri = resolve_uri(location)
        for staging_uri in _list_staging_directories(uri):
            if not storage.path_exists(uri):
                _restore_previous_table(staging_uri, uri)
        parent_uri, _, name = uri.rpartition("/")
        is_directory = storage.list_entries(f"{parent_uri}/").get(name)
        is_other_file = is_directory is False and not _get_file_format(location)
        if is_other_file or (is_directory and any(find_non_table_files(uri))):
            raise InputError(f"{location} contains something other than a table, so it is never replaced.")
        is_in_use = bool(storage.list_entries(uri)) if is_directory else is_directory is False
    if is_in_use and not overwrite:
        raise InputError(f"{location} exists. Choose another --out, or replace it with --overwrite.")


def publish_table(table: DataFrame, location: str, table_format: OutputFormat) -> None:
    """Write a table of one partition. An existing table is replaced only after the new rows are stored.

    On success, the staging directories or tables that killed runs left for `location` are removed too.
    """
    if is_catalog_name(location):
        _publish_catalog_table(table, location, table_format)
    else:
        _publish_files(table, resolve_uri(location), table_format)


def _publish_files(table: DataFrame, uri: str, table_format: OutputFormat) -> None:
    staging_uri = _generate_staging_name(uri)
    pending_uri = f"{staging_uri}/table"
    try:
        storage.create_private_directory(staging_uri)
        write_table(table, pending_uri, table_format)
        if _get_file_format(uri):
            [pending_uri] = (
                f"{pending_uri}/{name}" for name in storage.list_entries(pending_uri) if name.startswith("part-")
            )
        storage.restrict_to_owner(pending_uri)
        if storage.path_exists(uri):
            storage.move_path(uri, f"{staging_uri}/{_PREVIOUS_NAME}")
        try:
            storage.move_path(pending_uri, uri)
        except BaseException:
            storage.remove_path(uri)  # An object store moves a directory file by file.
            raise
    except BaseException:
        _restore_previous_table(staging_uri, uri)
        storage.remove_path(staging_uri)
        raise
    for staging_uri in _list_staging_directories(uri):
        storage.remove_path(staging_uri)


def _restore_previous_table(staging_uri: str, uri: str) -> None:
    if storage.path_exists(previous_uri := f"{staging_uri}/{_PREVIOUS_NAME}"):
        storage.move_path(previous_uri, uri)


def _list_staging_directories(uri: str) -> list[str]:
    parent_uri, _, name = uri.rpartition("/")
    entry_names = storage.list_entries(f"{parent_uri}/")
    return [f"{parent_uri}/{entry_name}" for entry_name in entry_names if _is_staging_name(entry_name, name)]


def _publish_catalog_table(table: DataFrame, table_name: str, table_format: OutputFormat) -> None:
    spark = table.sparkSession
    schema_name, name = split_table_name(table_name)
    if spark.catalog.tableExists(table_name):
        _replace_catalog_table(table, table_name, f"{schema_name}.`{_generate_staging_name(name)}`", table_format)
    else:
        write_table(table, table_name, table_format)
    for existing_name in list_table_names(spark, schema_name):
        if _is_staging_name(existing_name.lower(), name.lower()):
            drop_table(spark, f"{schema_name}.`{existing_name}`")


def _replace_catalog_table(table: DataFrame, table_name: str, pending_name: str, table_format: OutputFormat) -> None:
    spark = table.sparkSession
    try:
        write_table(table, pending_name, get_pending_format(table_format))
    except BaseException:
        drop_table(spark, pending_name)
        raise
    try:
        with translate_spark_errors():
            write_table(spark.table(pending_name), table_name, table_format)
    except (DerecError, OSError) as error:
        # The pending table stays, because a failed write can have removed the previous rows.
        raise DerecError(
            f"The new rows are in the table {pending_name}, but replacing {table_name} failed. {format_error(error)} "
            "That table contains real data: drop it, or fix the cause and repeat the command, which drops it."
        ) from error


def _generate_staging_name(output_name: str) -> str:
    return f"{output_name}{_STAGING_SUFFIX}{uuid4().hex[:8]}"


def _is_staging_name(name: str, output_name: str) -> bool:
    return re.fullmatch(rf"{re.escape(output_name)}{_STAGING_SUFFIX}[0-9a-f]{{8}}", name) is not None


def _get_file_format(location: str) -> OutputFormat | None:
    """Return the format that the extension of `location` denotes, if it is named like a single file."""
    suffix = location.rpartition(".")[2].lower()
    return cast(OutputFormat, suffix) if "." in location and suffix in ("csv", "parquet") else None
