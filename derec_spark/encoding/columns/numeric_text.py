"""Encodes numbers stored as text, such as "12.50", "1,200" or "$9.99"."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext
from derec_spark.encoding.columns.conversions import nullify_outside_mask, to_mask
from derec_spark.encoding.columns.numeric import FloatEncoder, fit_float_encoder
from derec_spark.encoding.columns.value_counts import SAMPLE_SIZE, ValueCounts
from derec_spark.encoding.protection import compute_protected_range
from derec_spark.encoding.sub_columns import (
    INVALID_VALUE,
    QuantizedColumn,
    SubColumnValues,
    get_null_mask,
    get_quantized_values,
)

_AFFIX_REGEX = re.compile(r"-?([$€£¥] ?)?-?[0-9][0-9.,]*( ?[%€]| [^\d\s]{1,8})?")
"""Captures the currency prefix and the unit suffix of a number."""


@dataclass(frozen=True)
class NumberFormat:
    decimal_separator: str
    thousands_separator: str
    prefix: str
    suffix: str
    min_decimals: int = 0

    def parse_numbers(self, text: pa.Array) -> pa.Array:
        """Parse `text` as floats, with null where it does not match this format.

        A leading zero or more than 15 integer digits indicates a code, and does not match.
        """
        decimal_separator, thousands_separator, prefix, suffix = map(
            re.escape, (self.decimal_separator, self.thousands_separator, self.prefix, self.suffix)
        )
        integer_regex = (
            rf"[1-9]\d{{0,2}}(?:{thousands_separator}\d{{3}}){{0,4}}" if thousands_separator else r"[1-9]\d{0,14}"
        )
        number_regex = (
            rf"(?:0|{integer_regex})(?:{decimal_separator}\d+)?|[1-9](?:{decimal_separator}\d+)?[eE][-+]\d\d?"
        )
        is_match = pc.match_substring_regex(text, rf"^(?:-{prefix}|{prefix}-?)(?:{number_regex}){suffix}$")
        text = nullify_outside_mask(text, to_mask(is_match))
        for symbol in filter(None, (self.prefix, self.suffix, self.thousands_separator)):
            text = pc.replace_substring(text, symbol, "")
        return pc.replace_substring(text, self.decimal_separator, ".").cast(pa.float64())

    def format_number(self, number: float) -> str:
        integer_part, _, decimals = np.format_float_positional(abs(number)).partition(".")
        decimals = decimals.ljust(self.min_decimals, "0")
        integer_part = f"{int(integer_part):,}".replace(",", self.thousands_separator)
        return (
            f"{'-' * (number < 0)}{self.prefix}{integer_part}"
            f"{self.decimal_separator if decimals else ''}{decimals}{self.suffix}"
        )


@dataclass(frozen=True, kw_only=True)
class NumericTextEncoder(ColumnEncoder):
    encoder_type: Literal["number text"] = "number text"
    number_format: NumberFormat
    float_encoder: FloatEncoder
    is_discrete: bool
    """Whether only common values are sampled. True if most rows have one, as in a categorical column."""

    @property
    def kind(self) -> str:
        return "number"

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        parsed = self.number_format.parse_numbers(column)
        quantized_column = self.float_encoder.encode(parsed, subject_indices)[0]
        quantized_values = np.where(
            get_null_mask(parsed) & ~get_null_mask(column), INVALID_VALUE, get_quantized_values(quantized_column)
        )
        return [QuantizedColumn(quantized_values, quantized_column.scale, quantized_column.unit, self.is_discrete)]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        numbers = self.float_encoder.decode(components, replace(context, data_type=pa.float64())).dictionary_encode()
        texts = pa.array(map(self.number_format.format_number, numbers.dictionary.to_pylist()), context.data_type)
        return texts.take(numbers.indices)


def infer_number_format(value_counts: ValueCounts) -> NumberFormat | None:
    """Return the format that parses the most values in `value_counts`, or None if no sampled value is numeric."""
    sample = value_counts.sample_values(SAMPLE_SIZE)
    affix_counts = Counter(match.groups("") for text in sample.to_pylist() if (match := _AFFIX_REGEX.fullmatch(text)))
    if not affix_counts:
        return None
    separator_pairs = (".", ""), (".", ","), (",", ""), (",", ".")
    prefix, suffix = affix_counts.most_common(1)[0][0]
    candidates = [
        NumberFormat(decimal_separator, thousands_separator, prefix, suffix)
        for decimal_separator, thousands_separator in separator_pairs
    ]
    return value_counts.select_format(candidates, NumberFormat.parse_numbers)


def fit_numeric_text_encoder(value_counts: ValueCounts, number_format: NumberFormat) -> NumericTextEncoder:
    """Fit an encoder to `value_counts`, all of whose values must match `number_format`."""
    limited_counts = value_counts.limit_rows()
    decimals = pc.extract_regex(
        limited_counts.distinct_values, rf"(?P<digits>{re.escape(number_format.decimal_separator)}\d+)"
    ).flatten()[0]
    decimal_counts = (pc.utf8_length(decimals).fill_null(1).to_numpy() - 1)[limited_counts.codes]
    decimal_counts = decimal_counts.clip(*compute_protected_range(decimal_counts, limited_counts.subject_indices))
    number_format = replace(number_format, min_decimals=int(np.quantile(decimal_counts, 0.01, method="lower")))
    float_encoder = fit_float_encoder(
        value_counts.map_values(number_format.parse_numbers(value_counts.distinct_values))
    )
    return NumericTextEncoder(
        number_format=number_format,
        float_encoder=float_encoder,
        is_discrete=value_counts.compute_fraction(value_counts.is_common) >= 0.8,
    )
