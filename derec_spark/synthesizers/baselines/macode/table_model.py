"""Runs MaCoDE on a single in-memory table. Value protection treats each row as one subject."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.config.hints import Kind
from derec_spark.config.registry import validate_row_count
from derec_spark.encoding.table import TableEncoder
from derec_spark.synthesizers import serialization
from derec_spark.synthesizers.baselines.macode import estimator
from derec_spark.synthesizers.baselines.vocabulary import MISSING_CODE, LevelVocabulary
from derec_spark.synthesizers.options import Preset, SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights


@dataclass(frozen=True)
class MacodeMetadata:
    encoder: TableEncoder
    vocabulary: LevelVocabulary
    preset: Preset


@dataclass(frozen=True)
class MacodeTableModel:
    """Treats null and NaN as missing: it trains on the other cells of their rows, and samples neither value."""

    metadata: MacodeMetadata
    weights: Weights

    @staticmethod
    def fit(table: pa.Table, options: TrainingOptions, kinds: Mapping[str, Kind] | None = None) -> "MacodeTableModel":
        validate_row_count(table.num_rows)
        table = _replace_nan_with_null(table)
        encoder, encoded = TableEncoder.fit(table, np.arange(table.num_rows), kinds or {})
        is_missing = _build_missing_mask(encoder, table)
        vocabulary = LevelVocabulary.fit(encoder.sub_columns, encoded.quantized_values, is_missing)
        codes = vocabulary.encode(encoder.sub_columns, encoded.quantized_values, is_missing)
        rng = np.random.default_rng(options.seed)
        weights = estimator.fit_network(vocabulary, codes, options, rng) if codes.size else {}
        return MacodeTableModel(MacodeMetadata(encoder, vocabulary, options.resolved_preset), weights)

    @property
    def suppressed_columns(self) -> list[str]:
        """The columns in which value protection suppresses every value, so that they are sampled as null."""
        encoder, vocabulary, rng = self.metadata.encoder, self.metadata.vocabulary, np.random.default_rng(0)
        first_levels = vocabulary.decode(encoder.sub_columns, np.zeros((1, len(vocabulary.code_counts)), np.int64), rng)
        return [name for name, value in encoder.decode(first_levels, rng).to_pylist()[0].items() if value is None]

    def sample(self, row_count: int, options: SamplingOptions) -> pa.Table:
        """Sample `row_count` new rows with the schema of the training table."""
        masked_codes = np.full((row_count, len(self.metadata.vocabulary.code_counts)), MISSING_CODE)
        return self._impute_and_decode(masked_codes, options)

    def impute(self, table: pa.Table, options: SamplingOptions) -> pa.Table:
        """Return `table` with missing cells sampled conditional on the others. Suppressed columns are unchanged."""
        encoder, normalized_table = self.metadata.encoder, _replace_nan_with_null(table)
        is_incomplete = np.any([_is_null(column) for column in normalized_table.columns], axis=0)
        if not is_incomplete.any():
            return table
        incomplete_rows = normalized_table.filter(is_incomplete)
        encoded = encoder.encode(incomplete_rows, np.arange(incomplete_rows.num_rows))
        # The encoder replaces an unknown category by the most frequent one. Mask it, or it would bias the imputation.
        is_nominal = np.array([not sub_column.is_ordered for sub_column in encoder.sub_columns], bool)
        is_missing = _build_missing_mask(encoder, incomplete_rows) | (encoded.is_replaced & is_nominal)
        codes = self.metadata.vocabulary.encode(encoder.sub_columns, encoded.quantized_values, is_missing)
        sampled_rows = self._impute_and_decode(codes, options)
        columns = []
        for input_column, incomplete_column, sampled_column in zip(
            table.columns, incomplete_rows.columns, sampled_rows.columns, strict=True
        ):
            imputed_indices = np.flatnonzero(_is_null(incomplete_column) & ~_is_null(sampled_column))
            source_indices = np.arange(table.num_rows)
            source_indices[np.flatnonzero(is_incomplete)[imputed_indices]] = table.num_rows + imputed_indices
            columns.append(pa.chunked_array([*input_column.chunks, *sampled_column.chunks]).take(source_indices))
        return pa.Table.from_arrays(columns, schema=table.schema)

    def to_bytes(self) -> bytes:
        return serialization.serialize_model(self.metadata, MacodeMetadata, self.weights)

    @staticmethod
    def from_bytes(data: bytes) -> "MacodeTableModel":
        return MacodeTableModel(*serialization.deserialize_model(data, lambda _: MacodeMetadata))

    def _impute_and_decode(self, codes: np.ndarray, options: SamplingOptions) -> pa.Table:
        encoder, vocabulary = self.metadata.encoder, self.metadata.vocabulary
        rng = np.random.default_rng([options.seed, options.chunk_index])
        if codes.size:
            codes = estimator.impute_codes(vocabulary, self.metadata.preset, self.weights, codes, options, rng)
        quantized_values = vocabulary.decode(encoder.sub_columns, codes, rng)
        return encoder.decode(quantized_values, rng, options.chunk_index, options.chunk_count)


def _replace_nan_with_null(table: pa.Table) -> pa.Table:
    columns = [
        pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _build_missing_mask(encoder: TableEncoder, table: pa.Table) -> np.ndarray:
    """Return a mask of shape (rows, sub-columns). A null in `table` masks every sub-column of its column."""
    is_missing = np.empty((table.num_rows, len(encoder.sub_columns)), bool)
    for i, sub_column in enumerate(encoder.sub_columns):
        is_missing[:, i] = _is_null(table[sub_column.column_name])
    return is_missing


def _is_null(column: pa.ChunkedArray) -> np.ndarray:
    return column.is_null().to_numpy()
