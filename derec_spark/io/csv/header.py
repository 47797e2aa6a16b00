"""Detects the header line and delimiter of a CSV file, and samples its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from derec_spark.config.csv_options import CsvOptions
from derec_spark.config.limits import MAX_COLUMNS, MAX_TITLE_LINES
from derec_spark.io.csv.encodings import decode_prefix
from derec_spark.io.extensions import get_compression
from derec_spark.io.locations import resolve_local_path
from derec_spark.io.sources import FileSource
from simpro_spark.errors import InputError

PREFIX_BYTE_COUNT = 1 << 20
SAMPLE_ROW_COUNT = 200
DELIMITERS = ",;\t"


@dataclass(frozen=True)
class CsvHeader:
    file: str
    delimiter: str
    column_names: tuple[str, ...]
    """An unnamed column is named after its index: _c0, _c1 and so on."""
    preamble_lines: list[str]
    """The title and header lines that precede the first data row."""
    sample_rows: list[list[str]]
    is_fully_quoted: bool
    """Whether every cell is quoted, so that "" is the only way to write null."""


def read_header(
    spark: SparkSession, source: FileSource, file: str, subject_column: str | None, options: CsvOptions
) -> CsvHeader:
    """Parse the start of `file`. The header is the first line that contains `subject_column`, if one is given."""
    lines = _read_first_lines(spark, source, file, options)
    line_index, delimiter = _find_header(file, lines, subject_column, options)
    reader = csv.reader(lines[line_index:], delimiter=delimiter, skipinitialspace=True)
    column_names = tuple(name.strip() or f"_c{i}" for i, name in enumerate(next(reader)))
    _check_column_names(file, column_names)
    data_lines = lines[line_index + reader.line_num :][:SAMPLE_ROW_COUNT]
    preamble_lines = [line.rstrip("\r\n") for line in lines[: line_index + reader.line_num]]
    # The last row may be truncated.
    rows = list(split_rows(data_lines, delimiter))[:-1]
    sample_rows = [row for row in rows if len(row) == len(column_names) and tuple(row) != column_names]
    if _starts_with_units(sample_rows, options.null_text):
        raise InputError(f"The row below the header of {file} appears to contain units or labels, not data. Remove it.")
    return CsvHeader(
        file, delimiter, column_names, preamble_lines, sample_rows, _is_fully_quoted("".join(data_lines), delimiter)
    )


def split_rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the stripped cells of each row in `lines`, stopping at a parse error, which the full scan reports."""
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            yield [cell.strip() for cell in row]


def _read_first_lines(spark: SparkSession, source: FileSource, file: str, options: CsvOptions) -> list[str]:
    if path := resolve_local_path(file):
        try:
            with pa.input_stream(str(path), compression=get_compression(file)) as stream:
                content = stream.read(PREFIX_BYTE_COUNT)
        except OSError:
            raise InputError(f"{file} is corrupt, or cannot be opened. Check it, or export it again.") from None
    else:
        lines = source.with_files([file]).load_files(spark.read.format("text").option("lineSep", "\n"))
        rows = lines.select(F.col("value").cast("binary")).limit(MAX_TITLE_LINES + SAMPLE_ROW_COUNT).collect()
        content = b"\n".join(row[0] for row in rows)
    text = decode_prefix(content, file, options)
    return list(islice(io.StringIO(text.removeprefix("\ufeff"), newline=""), MAX_TITLE_LINES + SAMPLE_ROW_COUNT))


def _find_header(file: str, lines: list[str], subject_column: str | None, options: CsvOptions) -> tuple[int, str]:
    """Return the index of the header in `lines`, and the delimiter."""
    nonempty_indices = [
        line_index for line_index, line in enumerate(lines[: MAX_TITLE_LINES + 1]) if line.strip(f" \r\n{DELIMITERS}")
    ]
    candidate_indices = [line_index for line_index in nonempty_indices if options.header_line in (None, line_index + 1)]
    if not candidate_indices:
        header_option = options.format_option("header-line", options.header_line)
        raise InputError(
            f"{file} has no header{f' on that line. Check {header_option}' if nonempty_indices else ': it is empty'}."
        )
    if subject_column is None:
        return candidate_indices[0], options.delimiter or _sniff_delimiter(lines[candidate_indices[0]])
    first_row_cells: list[str] = []
    for line_index in candidate_indices:
        cells_by_delimiter = {
            delimiter: next(split_rows(lines[line_index : line_index + 10], delimiter), [])
            for delimiter in options.delimiter or DELIMITERS
        }
        matching_delimiters = [
            delimiter
            for delimiter, cells in cells_by_delimiter.items()
            if subject_column.strip().casefold() in map(str.casefold, cells)
        ]
        if matching_delimiters:
            return line_index, max(matching_delimiters, key=lambda delimiter: len(cells_by_delimiter[delimiter]))
        first_row_cells = first_row_cells or [cell for cells in cells_by_delimiter.values() for cell in cells]
    # In a file without a header, a cell such as customer_481 is a real key, so never suggest one with a digit.
    column_names = {name.casefold(): name for name in first_row_cells if not re.search(r"\d", name)}
    close_matches = get_close_matches(subject_column.casefold(), column_names, n=1, cutoff=0.7)
    suggestion = f" The nearest name is {column_names[close_matches[0]]!r}." if close_matches else ""
    raise InputError(
        f"{file} has no column {subject_column!r}: none of its first lines contains that name.{suggestion} "
        f"Check {options.format_option('subject', 'COLUMN')}. If the delimiter is not a comma, semicolon or tab, "
        f"specify {options.format_option('delimiter', 'CHAR')}, and if the file is not UTF-8, "
        f"{options.format_option('encoding', 'CODEC')}."
    )


def _sniff_delimiter(header: str) -> str:
    try:
        return csv.Sniffer().sniff(header, DELIMITERS + "|").delimiter
    except csv.Error:
        return ","  # There is one column.


def _starts_with_units(sample_rows: list[list[str]], null_text: str | None) -> bool:
    """Return whether the first of `sample_rows` has no digits, but has text in several otherwise numeric columns."""
    if len(sample_rows) < 3 or any(re.search(r"\d", cell) for cell in sample_rows[0]):
        return False
    remaining_cells = [cells[1:] for cells in zip(*sample_rows, strict=True) if cells[0] not in ("", null_text)]
    return sum(any(cells) and all(re.fullmatch(r"-?[\d.,]*", cell) for cell in cells) for cells in remaining_cells) > 1


def _is_fully_quoted(text: str, delimiter: str) -> bool:
    lines = re.sub('"[^"]*"', '"', text).splitlines()[:-1]
    cells = [cell for line in lines if line.strip(delimiter) for cell in line.split(delimiter)]
    return bool(cells) and all(cell.startswith('"') for cell in cells)


def _check_column_names(file: str, column_names: tuple[str, ...]) -> None:
    if len(column_names) > MAX_COLUMNS:
        raise InputError(f"{file} has {len(column_names):,} columns, and the limit is {MAX_COLUMNS:,}. Export fewer.")
    name, count = Counter(name.casefold() for name in column_names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{file} has more than one column named {name!r}, ignoring letter case. Rename one.")
