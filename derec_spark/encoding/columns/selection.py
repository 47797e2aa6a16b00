"""Selects and fits the encoder of a column of any supported type. Structs are encoded field by field."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types
from pydantic import Discriminator

from derec_spark.config.hints import Kind
from derec_spark.config.limits import MAX_CELL_BYTES
from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext
from derec_spark.encoding.columns.conversions import is_binary_type, is_text_type
from derec_spark.encoding.columns.lists import (
    ListEncoder,
    compute_separator_fractions,
    fit_list_encoder,
    has_common_items,
)
from derec_spark.encoding.columns.scalar_selection import fit_scalar_encoder, is_scalar_type
from derec_spark.encoding.columns.sentinels import ScalarEncoder
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.protection import has_min_subjects
from derec_spark.encoding.sub_columns import QuantizedColumn, SubColumnValues, get_null_mask
from simpro_spark.errors import InputError


@dataclass(frozen=True, kw_only=True)
class StructEncoder(ColumnEncoder):
    """Outputs one component that is null where the struct is null, followed by the components of each field."""

    encoder_type: Literal["struct"] = "struct"
    field_encoders: list["AnyColumnEncoder"]
    is_required: list[bool]
    """For each field, whether it is non-null wherever the struct is non-null."""

    @property
    def kind(self) -> str:
        return "struct"

    @property
    def sub_column_count(self) -> int:
        return 1 + sum(field_encoder.sub_column_count for field_encoder in self.field_encoders)

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        components = (
            field_encoder.encode(field_values, subject_indices)
            for field_encoder, field_values in zip(self.field_encoders, column.flatten(), strict=True)
        )
        return [
            QuantizedColumn(np.where(get_null_mask(column), np.nan, 0), unit="presence"),
            *(raw_values for field_components in components for raw_values in field_components),
        ]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        remaining_components, is_null, columns = iter(components[1:]), get_null_mask(components[0]), []
        for field_encoder, field, is_required in zip(
            self.field_encoders, context.data_type, self.is_required, strict=True
        ):
            field_components = list(islice(remaining_components, field_encoder.sub_column_count))
            columns.append(field_encoder.decode(field_components, replace(context, data_type=field.type)))
            is_null = is_null | (is_required & get_null_mask(columns[-1]))
        return pa.StructArray.from_arrays(columns, fields=list(context.data_type), mask=pa.array(is_null))


AnyColumnEncoder = Annotated[ScalarEncoder | ListEncoder | StructEncoder, Discriminator("encoder_type")]


def fit_column_encoder(name: str, column: pa.Array, subject_indices: np.ndarray, kind: Kind | None) -> AnyColumnEncoder:
    """Select and fit the encoder of `column`. `kind` is the user's hint, or None to infer the kind.

    Raise InputError if the type is unsupported, a cell is too large, or the values are incompatible with `kind`.
    """
    data_type = column.type
    encoder: AnyColumnEncoder | None
    if types.is_struct(data_type):
        encoder = None if kind else _fit_struct_encoder(name, column, subject_indices)
    elif (types.is_list(data_type) or types.is_large_list(data_type)) and is_scalar_type(data_type.value_type):
        _check_cell_sizes(name, column.flatten())
        encoder = fit_list_encoder(column, subject_indices, None) if kind in (None, "list") else None
    elif is_scalar_type(data_type):
        _check_cell_sizes(name, column)
        encoder = (
            _fit_text_encoder(column, subject_indices, kind)
            if is_text_type(data_type)
            else fit_scalar_encoder(column, subject_indices, kind)
        )
    else:
        raise InputError(f"Column {name!r} has the unsupported type {data_type}. Exclude it with --drop.")
    if encoder is None:
        raise InputError(
            f"Column {name!r} is set to the kind {kind}, which is incompatible with its values of type {data_type}. "
            "Set another kind, or remove the hint."
        )
    return encoder


def _fit_struct_encoder(name: str, column: pa.Array, subject_indices: np.ndarray) -> StructEncoder:
    columns_by_field = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    return StructEncoder(
        field_encoders=[
            fit_column_encoder(f"{name}.{field}", field_values, subject_indices, None)
            for field, field_values in columns_by_field.items()
        ],
        is_required=[
            has_min_subjects(~get_null_mask(field_values), subject_indices)
            and not has_min_subjects(get_null_mask(field_values) & ~get_null_mask(column), subject_indices)
            for field_values in columns_by_field.values()
        ],
    )


def _fit_text_encoder(
    column: pa.Array, subject_indices: np.ndarray, kind: Kind | None
) -> ScalarEncoder | ListEncoder | None:
    """Return a list encoder if `column` has delimited lists, and otherwise the result of `fit_scalar_encoder`."""
    if kind not in (None, "list"):
        return fit_scalar_encoder(column, subject_indices, kind)
    separator_fractions = compute_separator_fractions(column, subject_indices)
    separator = max(separator_fractions, key=separator_fractions.__getitem__)
    if kind == "list":
        return fit_list_encoder(column, subject_indices, separator)
    if separator_fractions["^"] >= 0.05 and separator_fractions["^"] >= 0.5 * separator_fractions[separator]:
        value_counts = ValueCounts.from_column(column, subject_indices)
        if value_counts.has_min_subjects(~value_counts.is_common):
            return fit_list_encoder(column, subject_indices, "^")
    encoder = fit_scalar_encoder(column, subject_indices, None)
    # Commas and pipes also occur in names and prose, so they indicate a list only in what would be an identifier.
    if (
        encoder
        and encoder.kind == "identifier"
        and separator_fractions[separator] >= 0.3
        and has_common_items(column, subject_indices, separator)
    ):
        return fit_list_encoder(column, subject_indices, separator)
    return encoder


def _check_cell_sizes(name: str, column: pa.Array) -> None:
    if not (is_text_type(column.type) or is_binary_type(column.type)):
        return
    if (pc.max(pc.binary_length(column)).as_py() or 0) > MAX_CELL_BYTES:
        raise InputError(
            f"Column {name!r} has a cell of more than {MAX_CELL_BYTES:,} bytes, which is the limit. "
            "Shorten the cell, or exclude the column with --drop."
        )
