"""The audit's size limits. Callers can check them before they train a model."""

from simpro_spark.errors import InputError

MAX_COLUMNS = 1000
"""Summed over all logs."""
MAX_SUBGROUPS = 1000
"""Excludes the one subgroup that pools all remaining subjects."""
MAX_GRID_ROWS = 5_000_000


def check_column_count(column_count: int) -> None:
    if not 0 < column_count <= MAX_COLUMNS:
        raise InputError(
            f"The audit supports 1 to {MAX_COLUMNS} columns besides the subject, and these tables have {column_count}. "
            "Select fewer columns, or exclude columns with --drop."
        )


def check_grid_size(column_count: int, subgroup_count: int, dataset_count: int) -> None:
    """Raise InputError if the grid exceeds MAX_GRID_ROWS. `dataset_count` counts the synthesizers and the holdout."""
    if (row_count := column_count**2 * (subgroup_count + 1) * dataset_count) > MAX_GRID_ROWS:
        raise InputError(
            f"The grid would have {row_count:,} rows, and the limit is {MAX_GRID_ROWS:,}. "
            "Audit fewer columns, subgroups or synthesizers at a time."
        )
