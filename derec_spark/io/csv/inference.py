"""Infers the format of each CSV column by eliminating the candidates that fail on some cell."""

from dataclasses import dataclass, field

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.config.csv_options import CsvOptions
from derec_spark.io.csv.cell_formats import CellFormat, list_cell_formats, list_cell_formats_for_type, list_key_formats
from derec_spark.io.csv.escaping import deserialize_cell
from simpro_spark.errors import InputError

_AMBIGUITY_MESSAGES = {
    "decimal": ("numbers such as 1.234 or 1,234, which may have a decimal or a thousands separator", ("'.'", "','")),
    "date-order": ("dates such as 03/04/2022, which may have the day or the month first", ("dmy", "mdy")),
}


@dataclass
class TypeCandidates:
    """The formats of one column that no cell has eliminated yet. If none remains, the column is text."""

    name: str
    expected_type: T.DataType | None
    cell_formats: list[CellFormat]
    confirmed_formats: list[CellFormat] = field(default_factory=list)
    """The formats that a full scan found valid for every cell."""
    formats_to_review: list[CellFormat] = field(default_factory=list)
    """The confirmed formats whose `needs_review` is true for some cell."""
    has_values: bool = False
    seen_cells: set[str] = field(default_factory=set)

    @staticmethod
    def from_sample(
        name: str, expected_type: T.DataType | None, sample: set[str], options: CsvOptions, *, is_key: bool
    ) -> "TypeCandidates":
        """Return the candidates that agree with `expected_type` and `options`, and match every cell of `sample`."""
        if expected_type is None:
            cell_formats = list_key_formats() if is_key else list_cell_formats(options.max_year)
        else:
            cell_formats = (
                [] if _is_text_type(expected_type) else list_cell_formats_for_type(expected_type, options.max_year)
            )
        cell_formats = [
            cell_format
            for cell_format in cell_formats
            if not cell_format.assumption
            or getattr(options, cell_format.assumption[0]) in (None, cell_format.assumption[1])
        ]
        candidates = TypeCandidates(name, expected_type, cell_formats)
        for cell in sample - {"", options.null_text}:
            candidates.eliminate_formats(cell)
        return candidates

    @property
    def preferred_formats(self) -> list[CellFormat]:
        """The first remaining format, and the first one that assumes another value of the same option."""
        if not self.cell_formats or not (assumption := self.cell_formats[0].assumption):
            return self.cell_formats[:1]
        alternatives = [
            cell_format
            for cell_format in self.cell_formats
            if cell_format.assumption
            and cell_format.assumption[0] == assumption[0]
            and cell_format.assumption != assumption
        ]
        return [self.cell_formats[0], *alternatives[:1]]

    @property
    def unconfirmed_formats(self) -> list[CellFormat]:
        return [cell_format for cell_format in self.preferred_formats if cell_format not in self.confirmed_formats]

    def eliminate_formats(self, cell: str, failed_format: CellFormat | None = None) -> None:
        """Remove `failed_format` and every format whose pattern does not match `cell`."""
        self.seen_cells.add(cell)
        self.cell_formats = [
            cell_format
            for cell_format in self.cell_formats
            if cell_format != failed_format and cell_format.is_match(cell)
        ]

    def parse_cell(self, cell: Column, cell_format: CellFormat | None) -> Column:
        if cell_format is not None and (self.has_values or self.expected_type):
            return cell_format.parse_cell(
                F.when(cell != "", cell) if not isinstance(cell_format.data_type, T.BinaryType) else cell
            )
        if self.expected_type is not None:
            return deserialize_cell(cell, T.StringType()).cast(self.expected_type)
        # With a plain alias, Spark's optimizer would copy the empty-row filter for each subset of the columns.
        return F.concat(cell)


def resolve_cell_formats(
    column_candidates: list[TypeCandidates], location: str, delimiter: str, options: CsvOptions
) -> list[CellFormat | None]:
    """Return each column's format, or None for text.

    If two formats remain for a column, the table's unambiguous columns decide, and then common conventions. Raise
    InputError if neither does.
    """
    confirmed_assumptions = {
        candidates.preferred_formats[0].assumption
        for candidates in column_candidates
        if candidates.has_values and len(candidates.preferred_formats) == 1
    }
    return [
        _choose_cell_format(candidates, confirmed_assumptions, location, delimiter, options)
        for candidates in column_candidates
    ]


def _choose_cell_format(
    candidates: TypeCandidates,
    confirmed_assumptions: set[tuple[str, str] | None],
    location: str,
    delimiter: str,
    options: CsvOptions,
) -> CellFormat | None:
    cell_formats = candidates.preferred_formats
    if len(cell_formats) < 2 or not candidates.has_values:
        return next(iter(cell_formats), None)
    consistent_formats = [
        cell_format for cell_format in cell_formats if cell_format.assumption in confirmed_assumptions
    ]
    if len(consistent_formats) == 1:
        return consistent_formats[0]
    seen_characters = set("".join(candidates.seen_cells))
    formats_by_assumption = {cell_format.assumption: cell_format for cell_format in cell_formats}
    # By convention, dates with dots are day-first, and a dot is a decimal point unless the delimiter is a semicolon.
    if ("date_order", "dmy") in formats_by_assumption and not seen_characters & {"/", "-"}:
        return formats_by_assumption["date_order", "dmy"]
    if (
        ("decimal", ".") in formats_by_assumption
        and "," not in seen_characters
        and (delimiter != ";" or "." not in seen_characters)
    ):
        return formats_by_assumption["decimal", "."]
    option = "decimal" if ("decimal", ".") in formats_by_assumption else "date-order"
    description, values = _AMBIGUITY_MESSAGES[option]
    advice = " or ".join(options.format_option(option, value) for value in values)
    raise InputError(f"Column {candidates.name!r} of {location} has {description}. Specify {advice}.")


def _is_text_type(data_type: T.DataType) -> bool:
    return isinstance(data_type, T.StringType | T.CharType | T.VarcharType | T.NullType)
