"""Defines the limits on input tables."""

MAX_COLUMNS = 1000
"""The limit per table. Each field of a struct counts as a column."""
MAX_NESTING_DEPTH = 8
MAX_CELL_BYTES = 1 << 20
MAX_TITLE_LINES = 1000
"""The maximum number of lines above a CSV file's header."""

MAX_ROWS_PER_SUBJECT = 50_000
"""A model reads at most this many rows of one subject in one log."""
MAX_IMPUTATIONS = 1000
"""The maximum number of imputed copies of a table."""
