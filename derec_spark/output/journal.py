"""Replacing an output with a complete new one, in steps that a later process can finish after a crash."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from pyspark.sql import DataFrame, SparkSession

from derec_spark.config.csv_options import OutputFormat
from derec_spark.io import storage
from derec_spark.io.catalog import drop_table, purge_delta_history
from derec_spark.io.locations import escape_glob, format_location
from derec_spark.io.writing import write_table
from simpro_spark.errors import DerecError

RUN_METADATA_FILE = "run.json"
STAGING_DIRECTORY = "_derec_staging"
JOURNAL_FILE = f"{STAGING_DIRECTORY}/commit.json"
PREVIOUS_METADATA_FILE = f"{STAGING_DIRECTORY}/previous_run.json"


class IncompleteOutputError(DerecError):
    """A file of the pending output was removed before the commit."""


@dataclass(frozen=True, kw_only=True)
class Commit:
    """The steps that replace an output. Paths are relative to the output directory."""

    pending_path: str
    """The directory whose entries are moved into the output directory."""
    obsolete_paths: list[str]
    obsolete_tables: list[str] = field(default_factory=list)
    table_paths: dict[str, str] = field(default_factory=dict)
    """For each catalog table, the directory that contains its new rows."""
    table_format: OutputFormat = "delta"
    pending_files: list[str] = field(default_factory=list)
    """The files of the new output. Nothing is replaced unless all of them exist."""


def list_pending_files(root_uri: str, commit: Commit) -> list[str]:
    directories = [commit.pending_path, *commit.table_paths.values()]
    return [f"{path}/{file}" for path in directories for file in storage.list_files(f"{root_uri}/{path}")]


def get_pending_format(table_format: OutputFormat) -> OutputFormat:
    """Return the format in which a catalog table's rows wait for the commit. CSV would lose their types."""
    return "parquet" if table_format == "csv" else table_format


def write_journal(root_uri: str, commit: Commit) -> None:
    """Record `commit`. From this call on, the pending output is the valid one."""
    storage.write_bytes(f"{root_uri}/{JOURNAL_FILE}", json.dumps(asdict(commit)).encode())


def apply_journal(root_uri: str, get_session: Callable[[], SparkSession]) -> None:
    """Perform the recorded commit, if there is one. run.json is removed first and restored last."""
    if not storage.path_exists(journal_uri := f"{root_uri}/{JOURNAL_FILE}"):
        return
    commit = Commit(**json.loads(storage.read_bytes(journal_uri)))
    if not _is_pending_output_complete(root_uri, commit):
        storage.remove_path(journal_uri)
        raise IncompleteOutputError(
            f"Files of the new output are missing from {format_location(root_uri)}/{STAGING_DIRECTORY}, so it was not "
            "committed. Check that no other run has the same --out, and repeat the command."
        )
    tables = {
        table_name: _read_pending_table(get_session(), f"{root_uri}/{path}", commit.table_format)
        for table_name, path in commit.table_paths.items()
    }
    # A catalog write can fail permanently. Until it has succeeded, run.json is only moved, and the other files stay.
    if RUN_METADATA_FILE in commit.obsolete_paths and storage.path_exists(f"{root_uri}/{RUN_METADATA_FILE}"):
        storage.move_path(f"{root_uri}/{RUN_METADATA_FILE}", f"{root_uri}/{PREVIOUS_METADATA_FILE}")
    for table_name, table in tables.items():
        _replace_catalog_table(table, table_name, commit.table_format)
    for table_name in commit.obsolete_tables:
        drop_table(get_session(), table_name)
    for path in [*commit.obsolete_paths, PREVIOUS_METADATA_FILE]:
        storage.remove_path(f"{root_uri}/{path}")
    # The moves reuse the obsolete paths, so a repeated call must not remove those again.
    write_journal(root_uri, Commit(pending_path=commit.pending_path, obsolete_paths=[]))
    pending_uri = f"{root_uri}/{commit.pending_path}"
    for name in sorted(storage.list_entries(pending_uri), key=lambda name: name == RUN_METADATA_FILE):
        storage.move_path(f"{pending_uri}/{name}", f"{root_uri}/{name}")
    storage.remove_path(journal_uri)


def _is_pending_output_complete(root_uri: str, commit: Commit) -> bool:
    existing_files = set(list_pending_files(root_uri, commit))
    return existing_files.issuperset(commit.pending_files) and bool(existing_files or not commit.obsolete_paths)


def _read_pending_table(spark: SparkSession, uri: str, table_format: OutputFormat) -> DataFrame:
    # Unlike the file formats, Delta takes a path literally.
    return spark.read.format(get_pending_format(table_format)).load(
        uri if table_format == "delta" else escape_glob(uri)
    )


def _replace_catalog_table(table: DataFrame, table_name: str, table_format: OutputFormat) -> None:
    """Overwrite the table in place, which keeps its grants."""
    is_party_table = table_format == "delta" and table_name.rpartition(".")[2].lstrip("`").startswith("parties__")
    write_table(table, table_name, table_format, with_statistics=not is_party_table)
    if is_party_table:
        purge_delta_history(table.sparkSession, table_name)
