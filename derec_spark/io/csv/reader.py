"""Reads CSV and TSV files. A sample proposes each column's format, and full scans validate it."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import reduce

from pyspark.errors import ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, DoubleType, StructType

from derec_spark.config.csv_options import CsvOptions
from derec_spark.io.csv.cell_formats import DEFAULT_MAX_YEAR, CellFormat
from derec_spark.io.csv.escaping import escape_column_name
from derec_spark.io.csv.header import CsvHeader, read_header
from derec_spark.io.csv.inference import TypeCandidates, resolve_cell_formats
from derec_spark.io.csv.records import ERROR_COLUMNS, OPEN_QUOTE_COLUMN, CsvRecords
from derec_spark.io.precision import find_lossy_columns
from derec_spark.io.sources import FileSource
from simpro_spark.errors import InputError


def read_csv(
    spark: SparkSession,
    source: FileSource,
    subject_column: str | None,
    options: CsvOptions,
    expected_schema: StructType | None,
) -> DataFrame:
    """Read `source` with inferred types, except for the columns that `expected_schema` or `options.types` lists."""
    with ThreadPoolExecutor(8) as pool:
        headers = list(pool.map(lambda file: read_header(spark, source, file, subject_column, options), source.files))
    groups = [CsvRecords(spark, source, matching_headers, options) for matching_headers in _group_headers(headers)]
    column_candidates = _infer_initial_candidates(spark, headers[0], subject_column, options, expected_schema)
    _validate_candidates(groups, column_candidates, options)
    while any(candidates.unconfirmed_formats for candidates in column_candidates):
        _validate_candidates(groups, column_candidates, options)

    if subject_column is not None:
        _reject_summary_rows(groups, column_candidates, subject_column, options)

    cell_formats = resolve_cell_formats(column_candidates, source.location, headers[0].delimiter, options)
    cell_formats = _review_formats(groups, column_candidates, cell_formats, source.location, options)
    columns = [
        candidates.parse_cell(F.col(f"c{i}"), cell_format).alias(candidates.name)
        for i, (candidates, cell_format) in enumerate(zip(column_candidates, cell_formats, strict=True))
        # Drop the unnamed, empty column that a trailing delimiter on each line produces.
        if candidates.has_values or candidates.name != f"_c{i}"
    ]
    partition_columns = [
        value for name, value in groups[0].located_rows.partition_columns.items() if name not in headers[0].column_names
    ]
    return _union_groups(groups).where("is_data").select(*columns, *partition_columns)


def _group_headers(headers: list[CsvHeader]) -> list[list[CsvHeader]]:
    """Group the `headers` whose files can share one scan: same column order, delimiter and quoting."""
    groups = defaultdict(list)
    expected_names = {name.casefold() for name in headers[0].column_names}
    for header in headers:
        if differing_names := expected_names ^ {name.casefold() for name in header.column_names}:
            raise InputError(
                f"{header.file} and {headers[0].file} differ in the columns {', '.join(sorted(differing_names))}. "
                "Use files with the same columns, or select some with a glob."
            )
        groups[header.column_names, header.delimiter, header.is_fully_quoted].append(header)
    return list(groups.values())


def _get_aligned_column_names(group: CsvRecords, first_group: CsvRecords) -> list[str]:
    """Return the cell columns (c0, c1, ...) of `group` in the column order of `first_group`."""
    columns_by_name = {name.casefold(): f"c{i}" for i, name in enumerate(group.column_names)}
    return [columns_by_name[name.casefold()] for name in first_group.column_names]


def _union_groups(groups: list[CsvRecords]) -> DataFrame:
    metadata_columns = "is_data", "partitions", OPEN_QUOTE_COLUMN, *ERROR_COLUMNS
    frames = [
        group.located_rows.rows.select(*_get_aligned_column_names(group, groups[0]), *metadata_columns)
        for group in groups
    ]
    return reduce(lambda table, other_table: table.union(other_table), frames)


def _infer_initial_candidates(
    spark: SparkSession,
    header: CsvHeader,
    subject_column: str | None,
    options: CsvOptions,
    expected_schema: StructType | None,
) -> list[TypeCandidates]:
    if unknown_names := options.types.keys() - header.column_names:
        raise InputError(
            f"--type names the column {min(unknown_names)!r}, which {header.file} lacks. Check its spelling."
        )
    expected_fields = {
        header_name: field
        for field in expected_schema or ()
        for header_name in (field.name, escape_column_name(field.name))
    }
    column_candidates = []
    for i, name in enumerate(header.column_names):
        expected_type = _parse_type(spark, name, options.types[name]) if name in options.types else None
        if name in expected_fields:
            name, expected_type = expected_fields[name].name, expected_fields[name].dataType
        is_key = subject_column is not None and name.casefold() == subject_column.strip().casefold()
        column_candidates.append(
            TypeCandidates.from_sample(
                name, expected_type, {row[i] for row in header.sample_rows}, options, is_key=is_key
            )
        )
    return column_candidates


def _parse_type(spark: SparkSession, name: str, type_name: str) -> DataType:
    try:
        return spark.range(0).select(F.lit(None).cast(type_name)).schema[0].dataType
    except ParseException:
        raise InputError(
            f"--type specifies the unknown type {type_name!r} for column {name!r}. "
            "Use a Spark SQL type such as string, date or decimal(9,2)."
        ) from None


def _validate_candidates(
    groups: list[CsvRecords], column_candidates: list[TypeCandidates], options: CsvOptions
) -> None:
    """Scan all rows once to confirm or eliminate each unconfirmed format of `column_candidates`.

    Raise InputError for a malformed row, or for a cell that does not have its column's expected type.
    """
    cells = [F.when(F.col("is_data"), F.col(f"c{i}")) for i in range(len(column_candidates))]
    pending_checks = [
        (i, cell_format)
        for i, candidates in enumerate(column_candidates)
        for cell_format in candidates.unconfirmed_formats
    ]
    first_invalid_cells = [
        F.first(F.when(cell_format.is_invalid(cells[i]), cells[i]), True) for i, cell_format in pending_checks
    ]
    review_conditions = [
        F.bool_or(cell_format.needs_review(cells[i])) if cell_format.needs_review else F.lit(False)
        for i, cell_format in pending_checks
    ]
    aggregates = _union_groups(groups).agg(
        F.struct(*(F.bool_or(name).alias(name) for name in (OPEN_QUOTE_COLUMN, *ERROR_COLUMNS))),
        F.array(*(F.bool_or(cell != "") for cell in cells)),
        F.array(*first_invalid_cells),
        F.array(*review_conditions),
    )
    error_flags, has_values, invalid_cells, review_flags = aggregates.collect()[0]
    if error_flags[OPEN_QUOTE_COLUMN] and not error_flags["undecodable"]:
        for group in groups:
            group.enable_multiline()
        return _validate_candidates(groups, column_candidates, options)
    for error_name in ERROR_COLUMNS:
        if error_flags[error_name]:
            invalid_group = next(group for group in groups if group.located_rows.rows.where(error_name).first())
            raise invalid_group.build_error(error_name)
    for candidates, has_value in zip(column_candidates, has_values, strict=True):
        candidates.has_values = bool(has_value)
    for (i, cell_format), invalid_cell, needs_review in zip(pending_checks, invalid_cells, review_flags, strict=True):
        if invalid_cell is None:
            column_candidates[i].confirmed_formats.append(cell_format)
            if needs_review:
                column_candidates[i].formats_to_review.append(cell_format)
        else:
            column_candidates[i].eliminate_formats(invalid_cell, cell_format)
            if column_candidates[i].expected_type and not column_candidates[i].cell_formats:
                raise _build_type_mismatch_error(groups, i, column_candidates[i].name, cell_format, options)


def _review_formats(
    groups: list[CsvRecords],
    column_candidates: list[TypeCandidates],
    cell_formats: list[CellFormat | None],
    location: str,
    options: CsvOptions,
) -> list[CellFormat | None]:
    """Reject ambiguous centuries, and return `cell_formats` with None (text) where a double would lose digits."""
    numbers = {}
    for index, (candidates, cell_format) in enumerate(zip(column_candidates, cell_formats, strict=True)):
        if cell_format is None or cell_format not in candidates.formats_to_review:
            continue
        if not isinstance(cell_format.data_type, DoubleType):
            raise InputError(
                f"Column {candidates.name!r} of {location} has two-digit years that may be in the future or in the "
                "previous century. Specify the latest possible year: "
                f"{options.format_option('max-year', datetime.now().year)} if no date is in the future, or a later "
                f"one such as {options.format_option('max-year', DEFAULT_MAX_YEAR)}."
            )
        numbers[index] = F.array(cell_format.normalize_cell(F.col(f"c{index}")))
    lossy_indices = find_lossy_columns(_union_groups(groups).where("is_data"), numbers)
    return [None if index in lossy_indices else cell_format for index, cell_format in enumerate(cell_formats)]


def _reject_summary_rows(
    groups: list[CsvRecords], column_candidates: list[TypeCandidates], subject_column: str, options: CsvOptions
) -> None:
    """Raise InputError if exactly one row has no digit in an otherwise numeric `subject_column`.

    Such a row probably contains totals or units. It would be counted as a subject and turn numeric columns into text.
    """
    candidates, column_index = next(
        (entry, i)
        for i, entry in enumerate(column_candidates)
        if entry.name.casefold() == subject_column.strip().casefold()
    )
    if (
        candidates.expected_type
        or candidates.cell_formats
        or sum(not cell.isdigit() for cell in candidates.seen_cells) > 1
    ):
        return

    def is_non_numeric(cell: Column) -> Column:
        return ~cell.rlike("[0-9]|^$")

    non_numeric_count, row_count = (
        _union_groups(groups)
        .where("is_data")
        .agg(F.count_if(is_non_numeric(F.col(f"c{column_index}"))), F.count("*"))
        .collect()[0]
    )
    if non_numeric_count == 1 < row_count - 1:
        raise InputError(
            f"{_locate_cell_error(groups, column_index, is_non_numeric)} is the only row without a number in column "
            f"{candidates.name!r}. Remove it if it contains totals or units. Otherwise specify "
            f"{options.format_type_option(candidates.name, 'string')}."
        )


def _locate_cell_error(groups: list[CsvRecords], column_index: int, is_invalid: Callable[[Column], Column]) -> str:
    error_conditions = {
        records: F.col("is_data") & is_invalid(F.col(_get_aligned_column_names(records, groups[0])[column_index]))
        for records in groups
    }
    return next(
        group.located_rows.locate_error(has_error)
        for group, has_error in error_conditions.items()
        if group.located_rows.rows.where(has_error).first()
    )


def _build_type_mismatch_error(
    groups: list[CsvRecords], column_index: int, name: str, cell_format: CellFormat, options: CsvOptions
) -> InputError:
    return InputError(
        f"{_locate_cell_error(groups, column_index, cell_format.is_invalid)} has a cell in column {name!r} "
        f"that is not a valid {cell_format.data_type.simpleString()}. "
        f"Fix it or, if it denotes a missing value, specify {options.format_option('null-text', 'TEXT')}."
    )
