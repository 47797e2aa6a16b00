"""Encodes columns with sentinels: common values that the base encoder cannot represent.

Examples are NaN among floats, "> 89" among ages and "" among comments.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Discriminator

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext
from derec_spark.encoding.columns.categorical import CategoricalEncoder
from derec_spark.encoding.columns.conversions import from_text, nullify_outside_mask, to_mask, to_text
from derec_spark.encoding.columns.datetime_text import DatetimeTextEncoder
from derec_spark.encoding.columns.identifier import IdentifierEncoder
from derec_spark.encoding.columns.numeric import FloatEncoder, IntegerEncoder
from derec_spark.encoding.columns.numeric_text import NumericTextEncoder
from derec_spark.encoding.sub_columns import SubColumnValues

PrimitiveEncoder = (
    CategoricalEncoder | IntegerEncoder | FloatEncoder | NumericTextEncoder | DatetimeTextEncoder | IdentifierEncoder
)


@dataclass(frozen=True, kw_only=True)
class SentinelEncoder(ColumnEncoder):
    """Passes sentinels to `base_encoder` as null.

    If such a null is ambiguous, because there are several sentinels or the column is `nullable`, an additional
    categorical component contains the sentinel.
    """

    encoder_type: Literal["mixed"] = "mixed"
    base_encoder: Annotated[PrimitiveEncoder, Discriminator("encoder_type")]
    sentinels: list[str]
    """The sentinels as text, by descending subject count."""
    nullable: bool

    @property
    def kind(self) -> str:
        return self.base_encoder.kind

    @property
    def sub_column_count(self) -> int:
        return self.base_encoder.sub_column_count + (len(self.sentinels) + self.nullable > 1)

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        text = to_text(column)
        is_sentinel = to_mask(pc.is_in(text, pa.array(self.sentinels)))
        return [
            *self.base_encoder.encode(nullify_outside_mask(column, ~is_sentinel), subject_indices),
            nullify_outside_mask(text, is_sentinel),
        ][: self.sub_column_count]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        text = (
            components[-1]
            if self.sub_column_count > self.base_encoder.sub_column_count
            else pa.nulls(len(context.subject_indices), pa.string())
        )
        if not self.nullable:
            text = pc.fill_null(text, self.sentinels[0])
        return pc.coalesce(
            self.base_encoder.decode(components[: self.base_encoder.sub_column_count], context),
            from_text(text, context.data_type),
        )


ScalarEncoder = PrimitiveEncoder | SentinelEncoder
