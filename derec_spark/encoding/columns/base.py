"""Defines the interface of column encoders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from derec_spark.encoding.sub_columns import SubColumnValues


@dataclass(frozen=True)
class DecodeContext:
    """The arguments that an encoder needs to decode a column."""

    column_name: str
    data_type: pa.DataType
    subject_indices: np.ndarray
    """The subject index of each row."""
    rng: np.random.Generator
    chunk_index: int
    """The index among the `chunk_count` separately sampled chunks of one output. No two share a unique id."""
    chunk_count: int


class ColumnEncoder(ABC):
    """Converts one typed column to numeric or categorical components, and back.

    An encoder is saved with the model, so it must not contain a rare value.
    """

    @property
    @abstractmethod
    def kind(self) -> str:
        """The column kind that `derec detect` reports."""

    @property
    def sub_column_count(self) -> int:
        """The number of components that `encode` returns."""
        return 1

    @abstractmethod
    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        """Return the components of `column`. The sub-columns apply value protection to them afterward."""

    @abstractmethod
    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        """Build a column of `context.data_type` from `components`."""


def group_rows(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group rows by `keys`, which are non-negative integers. Return each group's first row and each row's group."""
    packed_keys = np.ravel_multi_index(keys, [int(key.max(initial=0)) + 1 for key in keys])
    _, first_indices, group_indices = np.unique(packed_keys, return_index=True, return_inverse=True)
    return first_indices, group_indices
