"""Lists the data files at a location and detects their format."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql.types import StringType, StructField, StructType

from derec_spark.io.extensions import UNSUPPORTED_EXTENSIONS, get_extension, infer_format_from_extension
from derec_spark.io.locations import escape_glob, resolve_input_location, resolve_local_path, resolve_uri
from derec_spark.io.partitions import find_text_partition_columns
from simpro_spark.errors import InputError

SUPPORTED_FORMATS_TEXT = "CSV, TSV, Parquet or JSON Lines"
MAX_LISTED_FILES = 5
# Documentation, checksums, Office lock files, and the metadata files of Windows and of Hadoop on S3.
_NON_DATA_NAME = re.compile(
    r"(?:readme|licen[cs]e)(?:\.(?:txt|rst|html|pdf))?|.*\.(?:md|crc|md5|sha256)|~\$.*|thumbs\.db|desktop\.ini"
    r"|.*_\$folder\$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FileSource:
    location: str
    format: str
    files: Sequence[str]
    """URIs of the data files or, for Delta, of the table's directory."""
    base_directory: str | None = None
    """The root for partition discovery: subdirectory names such as day=1 define columns."""
    text_partition_columns: Sequence[str] = ()
    """The partition columns to read as strings. Decided over all files, so that every subset gets the same types."""

    def with_files(self, files: Sequence[str]) -> "FileSource":
        return replace(self, files=files)

    def load_files(self, reader: DataFrameReader, data_schema: StructType | None = None) -> DataFrame:
        """Load the files and their partition columns. Without `data_schema`, `reader` infers the files' columns."""
        paths = [escape_glob(file) for file in self.files]
        if self.base_directory:
            reader = reader.option("basePath", self.base_directory)
        if data_schema is None:
            table = reader.load(paths)
            if not self.text_partition_columns:
                return table
            data_schema = StructType([field for field in table.schema if field.name not in self.text_partition_columns])
        # Spark does not infer the type of a partition column that the reader's schema lists.
        data_names = {name.casefold() for name in data_schema.names}
        text_fields = [
            StructField(name, StringType()) for name in self.text_partition_columns if name.casefold() not in data_names
        ]
        return reader.schema(StructType([*data_schema, *text_fields])).load(paths)


def find_source(spark: SparkSession, location: str) -> FileSource:
    """Return the data files at `location` and their format. Raise InputError if any would be silently skipped."""
    if path := resolve_local_path(location):
        root = resolve_uri(location)
        if (path / "_delta_log").is_dir():
            return FileSource(location, "delta", [root])
        files = [root + file.removeprefix(str(path)) for file in _walk_files(path)]
    else:
        root = resolve_input_location(location)
        if delta_paths := {
            file.rpartition("/_delta_log/")[0] for file in _list_files_with_spark(spark, f"{root}/_delta_log/*.json")
        }:
            if len(delta_paths) > 1:
                raise InputError(f"{location} matches {len(delta_paths)} Delta tables. Specify one of them.")
            return FileSource(location, "delta", [delta_paths.pop()])
        files = _list_files_with_spark(spark, root)
    if not files:
        raise InputError(
            f"There is no table at {location}. Specify a {SUPPORTED_FORMATS_TEXT} file, directory or glob, a Delta "
            "path or a catalog table. Spark skips files whose names start with _ or a dot."
        )
    format, files = _detect_format(location, files)
    if not all(f"{root.removeprefix('file:')}/" in file for file in files):
        return FileSource(location, format, files)
    return FileSource(location, format, files, root, find_text_partition_columns(spark, root, files))


def _walk_files(path: Path) -> Iterator[str]:
    if path.is_file():
        if not path.name.startswith(("_", ".")):
            yield str(path)
        return
    entries = sorted(path.iterdir())
    formats = {
        infer_format_from_extension(entry.name) for entry in entries if not entry.name.startswith(("_", "."))
    } - {None}
    for entry in entries:
        if entry.name.startswith("_") and infer_format_from_extension(entry.name) in formats:
            raise InputError(f"{entry} would not be read: Spark skips names that start with _. Rename or move it.")
        if entry.name == "_delta_log":
            raise InputError(f"The subdirectory {path} is a Delta table. Specify the location of a single table.")
        if "=" in entry.name or not entry.name.startswith(("_", ".")):
            yield from _walk_files(entry)


def _list_files_with_spark(spark: SparkSession, pattern: str) -> list[str]:
    """List the files that match `pattern`, which may be a glob or on storage that only Spark can access."""
    try:
        uris = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(pattern).inputFiles()
    except AnalysisException as error:
        if error.getCondition() == "PATH_NOT_FOUND":
            return []
        raise
    return sorted(unquote(uri).replace("file:///", "file:/", 1) for uri in uris)


def _detect_format(location: str, files: list[str]) -> tuple[str, list[str]]:
    """Return the common format of `files`, and the files without documentation and metadata files."""
    files = [file for file in files if not _NON_DATA_NAME.fullmatch(os.path.basename(file))] or files
    first_by_format = {format: file for file in reversed(files) if (format := infer_format_from_extension(file))}
    if len(first_by_format) > 1:
        examples = ", ".join(f"{format} ({file})" for format, file in sorted(first_by_format.items()))
        raise InputError(
            f"{location} contains files of several formats: {examples}. "
            f"Select one with a glob, such as '{os.path.join(location, '*.' + min(first_by_format))}'."
        )
    if first_by_format:
        [format] = first_by_format
        if unread_files := [file for file in files if not infer_format_from_extension(file)]:
            raise InputError(
                f"{location} has {format} files, and {len(unread_files):,} that would not be read: "
                f"{', '.join(unread_files[:MAX_LISTED_FILES])}. Convert or rename them to that format, move them, or "
                "select the table's files with a glob."
            )
        return format, files
    for file in files:
        if (file_extension := get_extension(file)) in UNSUPPORTED_EXTENSIONS:
            raise InputError(
                f"{file} is in the {file_extension} format, which cannot be read. Save it as {SUPPORTED_FORMATS_TEXT}."
            )
    if path := resolve_local_path(files[0]):
        with path.open("rb") as stream:
            if stream.read(4) == b"PAR1":
                return "parquet", files
    return "csv", files
