"""Encodes and decodes a whole table."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.config.hints import Kind
from derec_spark.encoding.columns.base import DecodeContext
from derec_spark.encoding.columns.selection import AnyColumnEncoder, fit_column_encoder
from derec_spark.encoding.rare_categories import replace_rare_categories
from derec_spark.encoding.sub_columns import (
    QuantizedColumn,
    SubColumn,
    SubColumnValues,
    fit_sub_column,
    merge_tail_levels,
)


@dataclass(frozen=True)
class EncodedRows:
    """Matrices of rows by sub-columns. The order of a subject's rows is independent of the input order."""

    quantized_values: np.ndarray
    is_replaced: np.ndarray
    """Marks the cells that value protection replaced."""
    source_rows: np.ndarray
    """The index of each row in the input table."""


@dataclass(frozen=True)
class TableEncoder:
    arrow_schema: str
    """The table's Arrow schema, serialized and base64-encoded."""
    column_encoders: list[AnyColumnEncoder]
    sub_columns: list[SubColumn]
    """The sub-columns of all columns, in column order."""

    @staticmethod
    def fit(
        table: pa.Table, subject_indices: np.ndarray, kinds: Mapping[str, Kind]
    ) -> tuple["TableEncoder", EncodedRows]:
        """Fit an encoder to `table`, and return it with the encoded rows.

        `subject_indices` must be in ascending order. `kinds` has the kind hints by column name.
        """
        columns = zip(table.column_names, table.columns, strict=True)
        column_encoders = [
            fit_column_encoder(name, column.combine_chunks(), subject_indices, kinds.get(name))
            for name, column in columns
        ]
        column_names, raw_columns, order = _extract_sub_columns(column_encoders, table, subject_indices)
        sub_columns = merge_tail_levels(
            [
                fit_sub_column(name, raw_values, subject_indices)
                for name, raw_values in zip(column_names, raw_columns, strict=True)
            ]
        )
        encoded = _encode_sub_columns(sub_columns, raw_columns, order)
        replace_rare_categories(
            sub_columns, raw_columns, encoded.quantized_values, encoded.is_replaced, subject_indices
        )
        arrow_schema = b64encode(table.schema.remove_metadata().serialize()).decode()
        return TableEncoder(arrow_schema, column_encoders, sub_columns), encoded

    def encode(self, table: pa.Table, subject_indices: np.ndarray) -> EncodedRows:
        """Encode `table`. An unreleasable category becomes the most frequent one, so it carries no information."""
        _, raw_columns, order = _extract_sub_columns(self.column_encoders, table, subject_indices)
        return _encode_sub_columns(self.sub_columns, raw_columns, order)

    def decode(
        self,
        quantized_values: np.ndarray,
        rng: np.random.Generator,
        chunk_index: int = 0,
        chunk_count: int = 1,
        subject_indices: np.ndarray | None = None,
    ) -> pa.Table:
        """Decode `quantized_values` to the original schema. Without `subject_indices`, each row is its own subject.

        See `DecodeContext` for `chunk_index` and `chunk_count`.
        """
        subject_indices = np.arange(len(quantized_values)) if subject_indices is None else subject_indices
        schema = pa.ipc.read_schema(pa.py_buffer(b64decode(self.arrow_schema)))
        raw_columns = (sub_column.decode(quantized_values[:, i]) for i, sub_column in enumerate(self.sub_columns))
        columns = []
        for field, encoder in zip(schema, self.column_encoders, strict=True):
            context = DecodeContext(field.name, field.type, subject_indices, rng, chunk_index, chunk_count)
            columns.append(encoder.decode(list(islice(raw_columns, encoder.sub_column_count)), context))
        return pa.Table.from_arrays(columns, schema=schema)


def _extract_sub_columns(
    column_encoders: list[AnyColumnEncoder], table: pa.Table, subject_indices: np.ndarray
) -> tuple[list[str], list[SubColumnValues], np.ndarray]:
    """Return each sub-column's column name and raw values, and the order that sorts each subject's rows by value."""
    column_names, raw_columns = [], []
    for name, column, encoder in zip(table.column_names, table.columns, column_encoders, strict=True):
        components = encoder.encode(column.combine_chunks(), subject_indices)
        column_names += [name] * len(components)
        raw_columns += components
    value_keys = [values.values if isinstance(values, QuantizedColumn) else values for values in reversed(raw_columns)]
    key_batch = pa.record_batch({str(i): key for i, key in enumerate([subject_indices, *value_keys])})
    sort_keys = [(key, "ascending") for key in key_batch.column_names]
    order = pc.sort_indices(key_batch, sort_keys).to_numpy().astype(np.int64)
    sorted_columns = [
        replace(unsorted_values, values=unsorted_values.values[order])
        if isinstance(unsorted_values, QuantizedColumn)
        else unsorted_values.take(order)
        for unsorted_values in raw_columns
    ]
    return column_names, sorted_columns, order


def _encode_sub_columns(
    sub_columns: list[SubColumn], raw_columns: list[SubColumnValues], source_rows: np.ndarray
) -> EncodedRows:
    shape = len(sub_columns), len(source_rows)
    quantized_values, is_replaced = np.empty(shape), np.empty(shape, bool)
    for i, (sub_column, raw_values) in enumerate(zip(sub_columns, raw_columns, strict=True)):
        quantized_values[i], is_replaced[i] = sub_column.encode(raw_values)
    return EncodedRows(quantized_values.T, is_replaced.T, source_rows)
