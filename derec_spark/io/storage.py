"""File operations outside Spark, on a local disk, a Volume, S3, GCS, Azure or HDFS.

On a local file system, every file and directory created here is accessible to its owner only.
"""

import os
import re
from contextlib import suppress
from functools import partial
from urllib.parse import quote
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs

from derec_spark.io.locations import get_mounted_path, resolve_uri, split_uri
from simpro_spark.errors import InputError


def path_exists(location: str) -> bool:
    filesystem, path = _resolve_filesystem(location)
    return filesystem.get_file_info(path).type != fs.FileType.NotFound


def read_bytes(location: str) -> bytes:
    filesystem, path = _resolve_filesystem(location)
    with filesystem.open_input_stream(path, compression=None) as file:
        return file.read()


def write_bytes(location: str, content: bytes) -> None:
    """Write a file atomically, creating its directory if that is missing."""
    filesystem, path = _resolve_filesystem(location)
    directory, _, name = path.rpartition("/")
    partial_path = f"{directory}/.{name}.{uuid4().hex}.partial"
    if isinstance(filesystem, fs.LocalFileSystem):
        os.makedirs(directory, 0o700, exist_ok=True)
        stream = open(partial_path, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    else:
        filesystem.create_dir(directory)
        stream = filesystem.open_output_stream(partial_path, compression=None)
    try:
        with stream:
            stream.write(content)
        filesystem.move(partial_path, path)
    except OSError:
        with suppress(OSError):
            filesystem.delete_file(partial_path)
        raise


def create_private_directory(location: str) -> None:
    """Create the directory if it is missing, and restrict it to its owner."""
    filesystem, path = _resolve_filesystem(location)
    filesystem.create_dir(path)
    restrict_to_owner(location)


def restrict_to_owner(location: str) -> None:
    """Remove the permissions of group and others from a local file or directory."""
    filesystem, path = _resolve_filesystem(location)
    if isinstance(filesystem, fs.LocalFileSystem):
        with suppress(OSError):  # A mounted object store has no permission bits.
            os.chmod(path, os.stat(path).st_mode & 0o700)


def list_entries(location: str) -> dict[str, bool]:
    """Map each name in the directory to whether it is a directory. A missing directory has no entries."""
    filesystem, path = _resolve_filesystem(location)
    file_infos = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
    return {info.base_name: info.type == fs.FileType.Directory for info in file_infos}


def list_files(location: str) -> list[str]:
    """Return the paths, relative to the directory, of all files below it. A missing directory has no files."""
    filesystem, path = _resolve_filesystem(location)
    file_infos = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return sorted(info.path.removeprefix(f"{path}/") for info in file_infos if info.is_file)


def move_path(location: str, destination: str) -> None:
    """Move a file or a directory. Calling it again completes an interrupted move."""
    (filesystem, path), (_, destination_path) = _resolve_filesystem(location), _resolve_filesystem(destination)
    if filesystem.get_file_info(path).type != fs.FileType.Directory or resolve_uri(location).startswith("file:"):
        filesystem.move(path, destination_path)
        return
    # An object store cannot rename a directory.
    filesystem.create_dir(destination_path)
    for name in list_entries(location):
        move_path(f"{location}/{name}", f"{destination}/{name}")
    remove_path(location)


def remove_path(location: str) -> None:
    """Remove a file, or a directory recursively, if it exists."""
    filesystem, path = _resolve_filesystem(location)
    file_type = filesystem.get_file_info(path).type
    if file_type == fs.FileType.Directory:
        filesystem.delete_dir(path)
    elif file_type == fs.FileType.File:
        filesystem.delete_file(path)


def _resolve_filesystem(location: str) -> tuple[fs.FileSystem, str]:
    uri = resolve_uri(location)
    if path := get_mounted_path(uri):
        return fs.LocalFileSystem(), path
    scheme, authority, path = split_uri(uri)
    try:
        # Hadoop takes the path literally, whereas pyarrow percent-decodes it and ends it at ? or #.
        return fs.FileSystem.from_uri(f"{re.sub(r'^s3[an]$', 's3', scheme)}://{authority}{quote(path)}")
    except (pa.ArrowException, OSError):
        raise InputError(
            f"The driver cannot open {location}. Use a mounted path, or an s3, gs, abfs or hdfs URI that it can access."
        ) from None
