"""Classifies and resolves locations (paths, globs, URIs and catalog names) without a Spark session."""

import glob
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from derec_spark.io.extensions import KNOWN_EXTENSIONS, infer_format_from_extension
from simpro_spark.errors import InputError

_IDENTIFIER_REGEX = r"(?:[^\W\d]\w*|`[^`]+`)"


def resolve_local_path(location: str) -> Path | None:
    """Return the existing file or directory that `location` names on this machine, if there is one."""
    path = get_mounted_path(resolve_uri(location))
    return Path(path) if path and os.path.exists(path) else None


def is_uri(location: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+:/", location) is not None


def resolve_uri(location: str) -> str:
    """Return the URI that denotes `location` for both Spark and pyarrow. The function is idempotent.

    A path without a scheme is on the local file system, whatever `fs.defaultFS` is. The result has Hadoop's form,
    `file:/path`, without percent-encoding.
    """
    if location.startswith("file://"):
        location = unquote(urlsplit(location, allow_fragments=False).path)
    location = location.removeprefix("file:")
    if is_uri(location):
        return location.rstrip("/")
    path = "/" + os.path.abspath(os.path.expanduser(location)).lstrip("/")
    # On Databricks, Spark addresses these two mounts through the dbfs scheme.
    if "DATABRICKS_RUNTIME_VERSION" in os.environ and path.startswith(("/Volumes/", "/dbfs/")):
        return f"dbfs:{path.removeprefix('/dbfs')}"
    return f"file:{path}"


def resolve_input_location(location: str) -> str:
    """Resolve `location` as `resolve_uri` does, but leave a path or glob with no local match to `fs.defaultFS`.

    Only Spark reads such an input, so the two libraries cannot disagree about it.
    """
    path = os.path.abspath(os.path.expanduser(location))
    return resolve_uri(location) if is_uri(location) or glob.glob(path) else path


def split_uri(uri: str) -> tuple[str, str, str]:
    """Return the scheme, the authority and the path of a resolved `uri`. As in Hadoop, %, ? and # are literal."""
    scheme, _, remainder = uri.partition(":")
    if not remainder.startswith("//"):
        return scheme, "", remainder
    authority, separator, path = remainder[2:].partition("/")
    return scheme, authority, separator + path


def get_mounted_path(uri: str) -> str | None:
    """Return the operating system's path for a resolved `uri`, or None if it is on remote storage."""
    scheme, _, path = uri.partition(":")
    if scheme == "dbfs":
        return path if path.startswith("/Volumes/") else f"/dbfs{path}"
    return path if scheme == "file" else None


def format_location(uri: str) -> str:
    """Return `uri` as messages show it: a local one as a plain path."""
    return uri.removeprefix("file:")


def escape_glob(path: str) -> str:
    """Escape the glob metacharacters in `path`, because Spark interprets every path as a glob."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)


def is_table_identifier(location: str) -> bool:
    """Return whether `location` is a table or view name, qualified or not, rather than a path."""
    return (
        re.fullmatch(rf"{_IDENTIFIER_REGEX}(?:\.{_IDENTIFIER_REGEX}){{0,2}}", location) is not None
        and ("." not in location or location.rpartition(".")[2].lower() not in KNOWN_EXTENSIONS)
        and resolve_local_path(location) is None
    )


def is_catalog_name(location: str) -> bool:
    """Return whether `location` is schema.table or catalog.schema.table. `name` and `./a.b` are directories."""
    return "." in location and is_table_identifier(location)


def split_table_name(table_name: str) -> tuple[str, str]:
    """Return the schema of a qualified `table_name`, and its last identifier without backticks."""
    *schema_identifiers, identifier = re.findall(_IDENTIFIER_REGEX, table_name)
    return ".".join(schema_identifiers), identifier.strip("`")


def needs_delta(location: str) -> bool:
    """Return whether reading `location` may require the Delta Lake jars."""
    if path := resolve_local_path(location):
        return (path / "_delta_log").is_dir()
    if is_uri(location):
        return infer_format_from_extension(location) is None
    return is_table_identifier(location) or bool(glob.glob(f"{os.path.expanduser(location)}/_delta_log"))


def find_table(directory: str, table_name: str) -> str:
    """Return the location of `table_name` in `directory`, which is a directory or a catalog schema."""
    if is_catalog_name(directory):
        identifier = table_name if re.fullmatch(_IDENTIFIER_REGEX, table_name) else f"`{table_name}`"
        return f"{directory}.{identifier}"
    path = resolve_local_path(directory)
    if path is None and is_uri(directory):
        return f"{directory.rstrip('/')}/{{{table_name},{table_name}.*}}"
    if path is None or not path.is_dir():
        raise InputError(f"There is no directory {directory}. Specify one that contains the table {table_name}.")
    pattern = rf"{re.escape(table_name)}(?i:\.(?:{'|'.join(KNOWN_EXTENSIONS)}))*"
    matching_names = sorted(entry.name for entry in path.iterdir() if re.fullmatch(pattern, entry.name))
    if not matching_names:
        raise InputError(
            f"{directory} contains no table {table_name}. Add it there as {table_name}, "
            f"{table_name}.parquet or {table_name}.csv."
        )
    if len(matching_names) > 1:
        raise InputError(
            f"{directory} contains more than one table {table_name}: {', '.join(matching_names)}. Keep one of them."
        )
    return str(path / matching_names[0])
