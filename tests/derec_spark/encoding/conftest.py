from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from pydantic import TypeAdapter

from derec_spark.encoding.table import TableEncoder

ENCODER_ADAPTER = TypeAdapter(TableEncoder)


@dataclass
class RoundTripResult:
    """One column, encoded and then resampled within each row's levels, as a perfect model would sample it."""

    encoder_json: str
    encoder: TableEncoder
    quantized_values: np.ndarray
    subject_indices: np.ndarray

    def __post_init__(self):
        self.column = self.sample_column()
        self.kind = self.encoder.column_encoders[0].kind

    @property
    def values(self):
        return self.column.to_pylist()

    def sample_column(self, chunk_index=0, chunk_count=1):
        rng = np.random.default_rng(chunk_index)
        quantized_values = self.quantized_values.copy()
        for sub_column, cells in zip(self.encoder.sub_columns, quantized_values.T, strict=True):
            levels = sub_column.get_levels(cells[~np.isnan(cells)])
            cells[~np.isnan(cells)] = sub_column.sample_in_range(
                sub_column.lower_bounds[levels], sub_column.upper_bounds[levels], rng.random(len(levels))
            )
        table = self.encoder.decode(quantized_values, rng, chunk_index, chunk_count, self.subject_indices)
        table.validate(full=True)
        return table["x"].combine_chunks()


@pytest.fixture(scope="session")
def round_trip():
    def run_round_trip(values, data_type=None, *, rows_per_subject=1, kind=None):
        """Fit, serialize and reload an encoder. Each `rows_per_subject` consecutive `values` belong to one subject."""
        column = values if isinstance(values, pa.Array) else pa.array(values, data_type)
        subject_indices = np.arange(len(column)) // rows_per_subject
        encoder, encoded = TableEncoder.fit(pa.table({"x": column}), subject_indices, {"x": kind} if kind else {})
        encoder_json = ENCODER_ADAPTER.dump_json(encoder).decode()
        result = RoundTripResult(
            encoder_json, ENCODER_ADAPTER.validate_json(encoder_json), encoded.quantized_values, subject_indices
        )
        assert result.column.type == column.type
        assert column.null_count or not result.column.null_count
        return result

    return run_round_trip


@pytest.fixture
def rng():
    return np.random.default_rng(7)
