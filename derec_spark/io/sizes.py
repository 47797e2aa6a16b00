"""Estimates whether the inputs are small, before Spark starts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from derec_spark.io.locations import resolve_local_path

MAX_SMALL_INPUT_BYTES, MAX_SMALL_INPUT_CELLS = 16 << 20, 4_000_000


def is_small_input(locations: Sequence[str]) -> bool:
    """Return whether all `locations` are local and, in total, within the byte and cell limits.

    Parquet can compress a cell to a few bits, so its size in bytes alone is not sufficient.
    """
    paths = [path for location in locations if (path := resolve_local_path(location))]
    if len(paths) < len(locations):
        return False
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return (
        sum(file.stat().st_size for file in files) <= MAX_SMALL_INPUT_BYTES
        and sum(map(_count_parquet_cells, files)) <= MAX_SMALL_INPUT_CELLS
    )


def _count_parquet_cells(file: Path) -> int:
    with suppress(pa.ArrowException, OSError):  # Not Parquet, or corrupt, which the reader reports later.
        footer = pq.read_metadata(file)
        return footer.num_rows * footer.num_columns
    return 0
