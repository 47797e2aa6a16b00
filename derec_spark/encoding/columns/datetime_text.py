"""Encodes times stored as text, or as integers in a compact format such as 202206031215."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext
from derec_spark.encoding.columns.conversions import to_integer_text, to_integers
from derec_spark.encoding.columns.datetime_formats import DatetimeFormat
from derec_spark.encoding.columns.numeric import IntegerEncoder, fit_time_encoder
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.sub_columns import (
    INVALID_VALUE,
    QuantizedColumn,
    SubColumnValues,
    get_null_mask,
    get_quantized_values,
)

_SECONDS_PER_MONTH = 2_629_746
"""The mean length of a Gregorian month."""


@dataclass(frozen=True, kw_only=True)
class DatetimeTextEncoder(ColumnEncoder):
    """Outputs the wall-clock time and, if the format has a time zone, the zone as a categorical component."""

    encoder_type: Literal["time text"] = "time text"
    datetime_format: DatetimeFormat
    time_encoder: IntegerEncoder
    default_zone: str | None = None

    @property
    def kind(self) -> str:
        return "time"

    @property
    def sub_column_count(self) -> int:
        return 1 + (self.default_zone is not None)

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        text = to_integer_text(column)
        timestamps = self.datetime_format.parse_timestamps(text)
        if self.datetime_format.is_monthly:
            quantized_values = to_integers(timestamps).astype("M8[us]").astype("M8[M]").astype(float)
        else:
            quantized_values = self.time_encoder.quantize_values(to_integers(timestamps))
        quantized_values = np.where(
            get_null_mask(column), np.nan, np.where(get_null_mask(timestamps), INVALID_VALUE, quantized_values)
        )
        zones = (
            []
            if self.default_zone is None
            else [self.datetime_format.extract_components(text)["z"].fill_null(self.default_zone)]
        )
        return [QuantizedColumn(quantized_values, self.time_encoder.scale, self.time_encoder.unit), *zones]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        if self.datetime_format.is_monthly:
            months = np.nan_to_num(get_quantized_values(components[0])).astype(np.int64).astype("M8[M]")
            timestamps = pa.array(months.astype("M8[us]"), mask=get_null_mask(components[0]))
        else:
            timestamps = self.time_encoder.decode(components, replace(context, data_type=pa.timestamp("us")))
        zones = components[1].fill_null(self.default_zone) if self.sub_column_count > 1 else None  # type: ignore[union-attr]
        return self.datetime_format.format_timestamps(timestamps, zones).cast(context.data_type)


def fit_datetime_text_encoder(value_counts: ValueCounts, datetime_format: DatetimeFormat) -> DatetimeTextEncoder:
    """Fit an encoder to `value_counts`, all of whose values must be valid in `datetime_format`."""
    text = to_integer_text(value_counts.distinct_values)
    if datetime_format.is_monthly:
        return DatetimeTextEncoder(
            datetime_format=datetime_format, time_encoder=IntegerEncoder(scale=1 / _SECONDS_PER_MONTH, unit="time")
        )
    time_encoder = fit_time_encoder(value_counts.map_values(datetime_format.parse_timestamps(text)))
    if "%d" not in datetime_format.format_string:
        time_encoder = replace(time_encoder, unit="time of day")
    if "%z" not in datetime_format.format_string:
        return DatetimeTextEncoder(datetime_format=datetime_format, time_encoder=time_encoder)
    zone_counts = value_counts.map_values(datetime_format.extract_components(text)["z"])
    default_zone = (
        zone_counts.distinct_values[zone_counts.subject_counts.argmax()].as_py() if zone_counts.is_common.any() else "Z"
    )
    return DatetimeTextEncoder(datetime_format=datetime_format, time_encoder=time_encoder, default_zone=default_zone)
