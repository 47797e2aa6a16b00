"""Selects and fits the encoder of a scalar column."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from derec_spark.config.hints import Kind
from derec_spark.encoding.columns.categorical import CategoricalEncoder, is_categorical, is_categorical_code
from derec_spark.encoding.columns.conversions import (
    is_binary_type,
    is_temporal_type,
    is_text_type,
    to_integer_text,
    to_integers,
    to_mask,
    to_text,
)
from derec_spark.encoding.columns.datetime_formats import infer_datetime_format
from derec_spark.encoding.columns.datetime_text import fit_datetime_text_encoder
from derec_spark.encoding.columns.id_generators.numeric import is_random_id, is_sequential_id
from derec_spark.encoding.columns.identifier import fit_identifier_encoder
from derec_spark.encoding.columns.numeric import (
    fit_float_encoder,
    fit_integer_encoder,
    fit_time_encoder,
    infer_epoch_resolution,
)
from derec_spark.encoding.columns.numeric_text import fit_numeric_text_encoder, infer_number_format
from derec_spark.encoding.columns.sentinels import PrimitiveEncoder, ScalarEncoder, SentinelEncoder
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.protection import has_min_subjects
from derec_spark.encoding.sub_columns import get_null_mask

MAX_SENTINELS = 8
MAX_UNPARSABLE_FRACTION = 0.05
"""The maximum weight of rare unparsable text in a number or time column, relative to that of the parsable text."""
MAX_NUMERIC_CATEGORIES = 24
"""Numeric text with at most this many common values stays categorical."""
_MIN_COMPACT_DATETIME = 180001
"""The smallest integer that parses as a time: January 1800 in the format %Y%m."""


def is_scalar_type(data_type: pa.DataType) -> bool:
    is_number = types.is_signed_integer(data_type) or types.is_floating(data_type) or types.is_decimal128(data_type)
    return (
        is_number
        or is_text_type(data_type)
        or is_binary_type(data_type)
        or is_temporal_type(data_type)
        or data_type in (pa.bool_(), pa.null())
    )


def fit_scalar_encoder(column: pa.Array, subject_indices: np.ndarray, kind: Kind | None) -> ScalarEncoder | None:
    """Return the encoder of `column`, or None if its values are incompatible with the hint `kind`."""
    if not has_min_subjects(~get_null_mask(column), subject_indices):
        return CategoricalEncoder()
    nullable = has_min_subjects(get_null_mask(column), subject_indices)
    return _ScalarEncoderSelector(ValueCounts.from_column(column, subject_indices), nullable, kind).select_encoder()


class _ScalarEncoderSelector:
    """Tries the encoders for a data type in order. A `_fit_*` method returns None if its encoder does not apply."""

    def __init__(self, value_counts: ValueCounts, nullable: bool, kind: Kind | None) -> None:
        self.value_counts, self.nullable, self.kind = value_counts, nullable, kind

    def select_encoder(self) -> ScalarEncoder | None:
        data_type = self.value_counts.distinct_values.type
        if self.kind == "category" and self.value_counts.is_common.any():
            return CategoricalEncoder()
        if self.kind == "category":
            self.kind = None
        if types.is_boolean(data_type):
            return None if self.kind else CategoricalEncoder()
        if is_temporal_type(data_type):
            return fit_time_encoder(self.value_counts) if self._is_kind_allowed("time") else None
        if is_text_type(data_type):
            return self._fit_datetime_text() or self._fit_numeric_text() or self._fit_nominal()
        if is_binary_type(data_type):
            return self._fit_nominal()
        if types.is_floating(data_type):
            return self._fit_float()
        if types.is_decimal(data_type) and data_type.scale:
            return self._fit_integer()
        return self._fit_time_id_or_code() or self._fit_integer()

    def _is_kind_allowed(self, kind: Kind) -> bool:
        return self.kind in (None, kind)

    def _fit_nominal(self) -> ScalarEncoder | None:
        if self.kind == "identifier":
            return fit_identifier_encoder(self.value_counts)
        if self.kind:
            return None
        return (
            CategoricalEncoder()
            if is_categorical(self.value_counts)
            else self._fit_with_sentinels(~self.value_counts.is_common, fit_identifier_encoder)
        )

    def _fit_integer(self) -> ScalarEncoder | None:
        if not self._is_kind_allowed("number"):
            return None
        encoder = fit_integer_encoder(self.value_counts)
        common_values = to_integers(self.value_counts.distinct_values)[self.value_counts.is_common]
        # Large values with a wide range get a coarse step, which can map two common values to one quantized value.
        has_collision = (np.diff(encoder.quantize_values(common_values)) == 0).any()
        return CategoricalEncoder() if has_collision and is_categorical(self.value_counts) else encoder

    def _fit_float(self) -> ScalarEncoder | None:
        floats = self.value_counts.distinct_values.cast(pa.float64()).to_numpy()
        # pandas converts an integer column with a missing value to float64.
        is_integer = (np.abs(floats) < 2**53) & (floats == np.rint(floats))
        if types.is_float64(self.value_counts.distinct_values.type) and not self.value_counts.has_min_subjects(
            ~is_integer
        ):
            selector = _ScalarEncoderSelector(self.value_counts.filter_values(is_integer), self.nullable, self.kind)
            if self.value_counts.has_min_subjects(is_integer) and (encoder := selector._fit_time_id_or_code()):
                return encoder
        return (
            self._fit_with_sentinels(np.isfinite(floats), fit_float_encoder)
            if self._is_kind_allowed("number")
            else None
        )

    def _fit_time_id_or_code(self) -> ScalarEncoder | None:
        """Return the encoder for integers that are times, ids or categorical codes, and None for other integers."""
        value_counts, integers = self.value_counts, to_integers(self.value_counts.distinct_values)
        if self.kind == "identifier":
            return fit_identifier_encoder(value_counts)
        if not self._is_kind_allowed("time"):
            return None
        if integers[-1] >= _MIN_COMPACT_DATETIME and (encoder := self._fit_datetime_text()):
            return encoder
        if self.kind == "time":
            return fit_time_encoder(value_counts, infer_epoch_resolution(value_counts, integers) or 1)
        if is_sequential_id(value_counts):
            return fit_identifier_encoder(value_counts)
        if units_per_second := infer_epoch_resolution(value_counts, integers):
            return fit_time_encoder(value_counts, units_per_second)
        if is_categorical_code(value_counts, integers):
            return CategoricalEncoder()
        is_rare = ~value_counts.is_common
        if value_counts.is_common.sum() <= 1 and is_random_id(value_counts.filter_values(is_rare)):
            return self._fit_with_sentinels(is_rare, fit_identifier_encoder)
        return None

    def _fit_datetime_text(self) -> ScalarEncoder | None:
        datetime_format = infer_datetime_format(self.value_counts) if self._is_kind_allowed("time") else None
        if datetime_format is None:
            return None
        is_valid = ~get_null_mask(datetime_format.parse_timestamps(to_integer_text(self.value_counts.distinct_values)))
        if not self._is_mostly_parsable(is_valid):
            return None
        return self._fit_with_sentinels(
            is_valid, lambda value_counts: fit_datetime_text_encoder(value_counts, datetime_format)
        )

    def _fit_numeric_text(self) -> ScalarEncoder | None:
        value_counts = self.value_counts
        number_format = infer_number_format(value_counts) if self._is_kind_allowed("number") else None
        if number_format is None:
            return None
        is_valid = ~get_null_mask(number_format.parse_numbers(value_counts.distinct_values))
        if not self._is_mostly_parsable(is_valid):
            return None
        if self.kind is None and self._is_nominal_text(value_counts.filter_values(is_valid)):
            return None
        return self._fit_with_sentinels(
            is_valid, lambda value_counts: fit_numeric_text_encoder(value_counts, number_format)
        )

    def _is_nominal_text(self, numeric_counts: ValueCounts) -> bool:
        """Return whether `numeric_counts`, the texts that parse as numbers, are codes or ids."""
        if (
            is_categorical(self.value_counts)
            and self.value_counts.is_common.sum() <= MAX_NUMERIC_CATEGORIES
            and numeric_counts.compute_fraction(numeric_counts.is_common) >= 0.8
        ):
            return True
        has_leading_zero = to_mask(pc.match_substring_regex(self.value_counts.distinct_values, r"^0\d"))
        if self.value_counts.has_min_subjects(has_leading_zero):
            return True
        is_integer = to_mask(pc.ascii_is_decimal(numeric_counts.distinct_values))
        if numeric_counts.has_min_subjects(~is_integer) or not numeric_counts.has_min_subjects(is_integer):
            return False
        numeric_counts = numeric_counts.filter_values(is_integer)
        integer_counts = numeric_counts.map_values(numeric_counts.distinct_values.cast(pa.int64()))
        integers = to_integers(integer_counts.distinct_values)
        if is_sequential_id(integer_counts):
            return True
        return not infer_epoch_resolution(integer_counts, integers) and (
            is_categorical_code(integer_counts, integers) or is_random_id(integer_counts)
        )

    def _is_mostly_parsable(self, is_valid: np.ndarray) -> bool:
        """Return whether the values outside `is_valid` are only a few common sentinels and negligible rare values.

        With a kind hint, valid values of MIN_SUBJECTS subjects are sufficient.
        """
        value_counts = self.value_counts
        if not value_counts.has_min_subjects(is_valid):
            return False
        sentinel_count = (value_counts.is_common & ~is_valid).sum()
        has_few_unparsable = value_counts.is_negligible(
            ~is_valid & ~value_counts.is_common, MAX_UNPARSABLE_FRACTION * value_counts.compute_fraction(is_valid)
        )
        return self.kind is not None or bool(
            has_few_unparsable and sentinel_count <= MAX_SENTINELS and sentinel_count < is_valid.sum()
        )

    def _fit_with_sentinels(
        self, is_valid: np.ndarray, fit_encoder: Callable[[ValueCounts], PrimitiveEncoder]
    ) -> ScalarEncoder:
        """Call `fit_encoder` on the values in `is_valid`, and add the other common values as sentinels."""
        value_counts = self.value_counts
        if not value_counts.has_min_subjects(is_valid):
            return CategoricalEncoder()
        base_encoder = fit_encoder(value_counts.filter_values(is_valid))
        sentinel_indices = np.flatnonzero(value_counts.is_common & ~is_valid)
        if not len(sentinel_indices):
            return base_encoder
        order = np.argsort(-value_counts.subject_counts[sentinel_indices], kind="stable")
        sentinels = to_text(value_counts.distinct_values.take(sentinel_indices[order]))
        return SentinelEncoder(base_encoder=base_encoder, sentinels=sentinels.to_pylist(), nullable=self.nullable)
