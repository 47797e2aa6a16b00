"""Checks that a CSV file is in the encoding that the options specify."""

import codecs
from urllib.parse import unquote

from pyspark.sql import DataFrame

from derec_spark.config.csv_options import CsvOptions
from derec_spark.io.lines import NOT_UTF8_MESSAGE
from simpro_spark.errors import InputError


def decode_prefix(content: bytes, file: str, options: CsvOptions) -> str:
    """Decode the first bytes of `file`, which may end inside a character."""
    encoding = codecs.lookup(options.encoding).name
    if not encoding.startswith("utf-") and not (_try_decode(content, "utf-8") or "").isascii():
        raise _build_utf8_error(file, options)
    if (text := _try_decode(content, encoding)) is None:
        error = NOT_UTF8_MESSAGE if encoding == "utf-8" else f"is not in the encoding {options.encoding}"
        raise InputError(f"{file} {error}. {format_encoding_advice(options)}.")
    return text


def reject_utf8_files(lines: DataFrame, options: CsvOptions) -> None:
    """Raise for a file that is valid UTF-8 and not ASCII: a legacy encoding would decode it to the wrong characters."""
    non_ascii = lines.where("NOT is_valid_utf8(value) OR octet_length(value) > length(value)")
    files = non_ascii.selectExpr("file", "is_valid_utf8(value) AS is_utf8").groupBy("file").agg({"is_utf8": "min"})
    if utf8_files := [file for file, is_utf8 in files.collect() if is_utf8]:
        raise _build_utf8_error(unquote(min(utf8_files)).removeprefix("file:"), options)


def format_encoding_advice(options: CsvOptions) -> str:
    examples = " or ".join(options.format_option("encoding", name) for name in ("windows-1252", "utf-16"))
    return f"Specify its encoding, as in {examples}, or save it as UTF-8"


def _try_decode(content: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(content)
    except UnicodeError:
        return None


def _build_utf8_error(file: str, options: CsvOptions) -> InputError:
    return InputError(
        f"{file} is UTF-8 with non-ASCII text, which the encoding {options.encoding} would corrupt. "
        f"Specify {options.format_option('encoding', 'utf-8')}. "
        "If the table's encodings differ, save every file as UTF-8."
    )
