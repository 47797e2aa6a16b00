"""Defines the output formats, and the options that override the CSV reader's inference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from simpro_spark.errors import InputError

OutputFormat = Literal["delta", "parquet", "csv"]


@dataclass(frozen=True, kw_only=True)
class CsvOptions:
    """The options for one table. None means: infer the value from the file, and fail if it is ambiguous."""

    table_name: str | None = None
    """The table that these options are for, which error messages name."""
    delimiter: str | None = None
    """One character, or "tab"."""
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    max_year: int | None = None
    """Two-digit years are read as the 100 years that end with this one."""
    header_line: int | None = None
    """The 1-based line number of the header."""
    null_text: str | None = None
    """A cell value that is read as null, in addition to the empty string."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Column -> Spark type, such as "string" or "decimal(9,2)"."""

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (
            len(self.delimiter) != 1 or not self.delimiter.isascii() or self.delimiter in '"\\\r\n'
        ):
            raise InputError("--delimiter must be tab or one ASCII character other than a quote or a backslash.")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is unknown. Use a name such as utf-8, windows-1252 or utf-16."
            ) from None
        if self.decimal not in (None, ".", ","):
            raise InputError("--decimal must be '.' or ','.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError("--date-order must be dmy or mdy.")
        if self.header_line is not None and self.header_line < 1:
            raise InputError("--header-line must be 1 or more.")
        if self.max_year is not None and not 1100 <= self.max_year <= 9999:
            raise InputError("--max-year must be a year from 1100 to 9999, such as 2030.")

    def format_option(self, option: str, value: object) -> str:
        """Return the command-line option that sets `value` for this table only, such as --encoding a=utf-16."""
        return f"--{option} {self.table_name}={value}" if self.table_name else f"--{option} {value}"

    def format_type_option(self, column: str, data_type: str) -> str:
        return f"--type {self.table_name or 'TABLE'}.{column}={data_type}"
