"""Distinguishing the files that Spark writes for a table from those that a user added."""

import re
from collections.abc import Iterator

from derec_spark.io import storage

_TABLE_FILE_NAME = re.compile(
    r"\.?(part-\d+-.*|deletion_vector_.*\.bin|_SUCCESS|_(started|committed)_(vacuum)?\d+)(\.crc)?"
    r"|_delta_log|\.DS_Store|.*_\$folder\$"
)
_DELTA_PREFIX_NAME = re.compile(r"[0-9A-Za-z]{2}")
"""With column mapping, Delta writes each data file to a directory with a random name."""


def find_non_table_files(table_uri: str) -> Iterator[str]:
    """Yield the paths, relative to the directory `table_uri`, that are not part of an unpartitioned table."""
    entries = storage.list_entries(table_uri)
    for name, is_directory in sorted(entries.items()):
        if is_directory and "_delta_log" in entries and _DELTA_PREFIX_NAME.fullmatch(name):
            yield from (f"{name}/{path}" for path in find_non_table_files(f"{table_uri}/{name}"))
        elif not _TABLE_FILE_NAME.fullmatch(name):
            yield name
