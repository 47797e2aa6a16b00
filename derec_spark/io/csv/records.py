"""Splits CSV files into string cells on the executors, and flags malformed rows."""

import codecs
import re
from collections.abc import Sequence

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from derec_spark.config.csv_options import CsvOptions
from derec_spark.config.limits import MAX_CELL_BYTES
from derec_spark.io.csv.encodings import format_encoding_advice, reject_utf8_files
from derec_spark.io.csv.header import CsvHeader, split_rows
from derec_spark.io.lines import NOT_UTF8_MESSAGE, LocatedRows, read_lines
from derec_spark.io.sources import FileSource
from simpro_spark.errors import InputError

OPEN_QUOTE_COLUMN = "open_quote"
ERROR_COLUMNS = ("undecodable", "wrong_cell_count", "oversized")
_CORRUPT_RECORD_COLUMN = "corrupt_record"
_SPARK_PART_FILE_REGEX = re.compile(r"/part-\d{5}-[-0-9a-f]{36}[^/]*$")
_SINGLE_BYTE_CHARSET = "iso-8859-1"
"""Maps each byte to one character.

Spark supports few encodings, so files in a legacy encoding are split in this charset and each cell is then decoded.
"""


class CsvRecords:
    """The rows of CSV files that have the same header.

    `located_rows` has the string columns c0, c1, ... and the boolean columns `is_data` (false for title, header and
    blank lines), OPEN_QUOTE_COLUMN and ERROR_COLUMNS.
    """

    def __init__(
        self, spark: SparkSession, source: FileSource, headers: Sequence[CsvHeader], options: CsvOptions
    ) -> None:
        self._spark, self._headers = spark, headers
        self._source = source.with_files([header.file for header in headers])
        self._delimiter, self.column_names = headers[0].delimiter, headers[0].column_names
        self._cell_columns = [f"c{i}" for i in range(len(self.column_names))]
        self._schema = StructType(
            [StructField(name, StringType()) for name in (*self._cell_columns, _CORRUPT_RECORD_COLUMN)]
        )
        self._encoding = codecs.lookup(options.encoding).name.removesuffix("-sig")
        self._charset = (
            re.sub("-(?=[lb]e)", "", self._encoding) if self._encoding.startswith("utf-") else _SINGLE_BYTE_CHARSET
        )
        self._null_text, self._encoding_advice = options.null_text, format_encoding_advice(options)
        if self._charset == _SINGLE_BYTE_CHARSET:
            reject_utf8_files(read_lines(spark, self._source).rows, options)
        # Spark writes leading and trailing whitespace unquoted, so it is significant in Spark's part files.
        trim_whitespace = str(not all(_SPARK_PART_FILE_REGEX.search(header.file) for header in headers))
        self._options = {
            "sep": self._delimiter,
            "escape": '"',
            "ignoreLeadingWhiteSpace": trim_whitespace,
            "ignoreTrailingWhiteSpace": trim_whitespace,
            # Spark reads a quoted empty string as null unless nullValue is set to something else.
            "nullValue": "" if headers[0].is_fully_quoted else "\0",
            "columnNameOfCorruptRecord": _CORRUPT_RECORD_COLUMN,
        }
        self.located_rows = (
            self._read_by_line() if self._charset in ("utf-8", _SINGLE_BYTE_CHARSET) else self._read_by_file()
        )

    def enable_multiline(self) -> None:
        """Switch to one task per file, which is required to parse line breaks inside quoted cells.

        Raise InputError if a file has an odd number of quotes.
        """
        if self.located_rows.unit != "line":
            return
        quote_count = F.regexp_count("value", F.lit('"'))
        unclosed_file = (
            self.located_rows.rows.groupBy("file")
            .agg(F.sum(quote_count).alias("quote_count"))
            .where("quote_count % 2 = 1")
            .first()
        )
        if unclosed_file:
            error_location = self.located_rows.locate_error(
                F.col(OPEN_QUOTE_COLUMN) & (F.col("file") == unclosed_file.file), use_last=True
            )
            raise InputError(
                f"{error_location}, or one before it, opens a quote that is never closed. Close or double it."
            )
        self.located_rows = self._read_by_file()

    def build_error(self, error_name: str) -> InputError:
        """Return the error for the first row that has the flag `error_name`, one of ERROR_COLUMNS."""
        messages = {
            "undecodable": f"{NOT_UTF8_MESSAGE}. {self._encoding_advice}",
            "wrong_cell_count": f"does not have the header's {len(self.column_names)} cells. Fix or remove it, and "
            f"quote any cell that contains {self._delimiter!r}",
            "oversized": f"has a cell of more than {MAX_CELL_BYTES:,} bytes, the maximum size. Shorten it",
        }
        return InputError(f"{self.located_rows.locate_error(F.col(error_name))} {messages[error_name]}.")

    def _read_by_line(self) -> LocatedRows:
        located_rows, line = read_lines(self._spark, self._source), F.col("value")
        rows = (
            located_rows.rows
            if self._charset == "utf-8"
            else located_rows.rows.withColumn("value", F.decode(line, _SINGLE_BYTE_CHARSET))
        )
        delimiter_regex = f"\\x{ord(self._delimiter):02x}"
        quoted_content_regex = '(?:[^"]++|"")*+'
        open_quote_regex = (
            rf'^(?:(?: *"{quoted_content_regex}"|(?! *"))[^{delimiter_regex}]*+{delimiter_regex})*+'
            rf' *"{quoted_content_regex}$'
        )
        preamble = [text for header in self._headers for text in header.preamble_lines]
        is_data = ~line.isin(self._to_spark_charset(preamble)) & line.rlike(rf'[^\s"{delimiter_regex}]')
        rows = rows.withColumn("record", F.from_csv(line, self._schema.simpleString(), self._options)).select(
            "*", "record.*"
        )
        return self._add_flag_columns(
            LocatedRows(rows), is_data, line.contains('"') & line.rlike(open_quote_regex), ~F.is_valid_utf8(line)
        )

    def _read_by_file(self) -> LocatedRows:
        reader = self._spark.read.format("csv").options(**self._options)
        reader = reader.options(multiLine=True, encoding=self._charset, unescapedQuoteHandling="RAISE_ERROR")
        located_rows = LocatedRows.from_dataframe(
            self._source.load_files(reader, self._schema), self._schema.names, "row"
        )
        preamble = [
            "".join("".join(row[: len(self.column_names)]).split())
            for header in self._headers
            for row in split_rows([f"{text}\n" for text in header.preamble_lines], self._delimiter)
        ]
        text = F.regexp_replace(
            F.concat_ws("", *self._cell_columns), r"(?U)\s" if self._charset != _SINGLE_BYTE_CHARSET else r"\s", ""
        )
        return self._add_flag_columns(
            located_rows, ~text.isin(self._to_spark_charset(["", *preamble])), F.lit(False), F.lit(False)
        )

    def _add_flag_columns(
        self, located_rows: LocatedRows, is_data: Column, has_open_quote: Column, is_undecodable: Column
    ) -> LocatedRows:
        is_oversized = F.greatest(F.lit(0), *map(F.octet_length, self._cell_columns)) > MAX_CELL_BYTES
        error_flags = dict(
            zip(
                ERROR_COLUMNS,
                (is_undecodable, is_data & F.col(_CORRUPT_RECORD_COLUMN).isNotNull(), is_oversized),
                strict=True,
            )
        )
        rows = located_rows.rows.withColumns(error_flags | {"is_data": is_data, OPEN_QUOTE_COLUMN: has_open_quote})
        if self._charset == _SINGLE_BYTE_CHARSET:
            encoding = self._encoding
            decode_cell = F.udf(lambda cell: cell and cell.encode(_SINGLE_BYTE_CHARSET).decode(encoding))
            rows = rows.withColumns({cell: decode_cell(cell) for cell in self._cell_columns})
        if self._null_text is not None:
            rows = rows.withColumns({cell: F.nullif(cell, F.lit(self._null_text)) for cell in self._cell_columns})
        return LocatedRows(rows, located_rows.unit)

    def _to_spark_charset(self, texts: list[str]) -> list[str]:
        """Return the distinct `texts` as Spark reads them, before cells are decoded."""
        return sorted(
            {
                text.encode(self._encoding).decode(_SINGLE_BYTE_CHARSET)
                if self._charset == _SINGLE_BYTE_CHARSET
                else text
                for text in texts
            }
        )
