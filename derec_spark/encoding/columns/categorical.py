"""Detects and encodes categorical columns: unordered values of any data type."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext
from derec_spark.encoding.columns.conversions import from_text, to_text
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.sub_columns import MAX_NUMERIC_LEVELS, MIN_DISCRETE_COVERAGE, SubColumnValues

MIN_CODE_COUNT = 20
"""The minimum number of common values for which an integer column can be a categorical code."""


@dataclass(frozen=True, kw_only=True)
class CategoricalEncoder(ColumnEncoder):
    encoder_type: Literal["category"] = "category"

    @property
    def kind(self) -> str:
        return "category"

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        return [to_text(column)]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        return from_text(components[0], context.data_type)


def is_categorical(value_counts: ValueCounts) -> bool:
    """Return whether to replace the rare values in `value_counts` with common ones rather than generate new ones."""
    common_fraction = value_counts.compute_fraction(value_counts.is_common)
    if common_fraction >= 0.8 or (common_fraction >= 0.3 and value_counts.is_common.sum() >= 5):
        return True
    # The tail of a vocabulary has values that a few subjects share. Free text and identifiers have almost none.
    rare_subject_counts = value_counts.subject_counts[~value_counts.is_common]
    return (
        common_fraction >= 0.1 and rare_subject_counts[rare_subject_counts > 1].sum() >= 0.1 * rare_subject_counts.sum()
    )


def is_categorical_code(value_counts: ValueCounts, integers: np.ndarray) -> bool:
    """Return whether `integers` are nominal codes that would otherwise be binned, which outputs nonexistent codes.

    `integers` are the distinct values of `value_counts`. A measurement is about as frequent as the adjacent integers,
    or is concentrated on round numbers. A code is neither.
    """
    codes = integers[value_counts.is_common]
    if len(codes) < MIN_CODE_COUNT or value_counts.has_min_subjects(integers < -1) or not is_categorical(value_counts):
        return False
    if (
        len(codes) <= MAX_NUMERIC_LEVELS
        and value_counts.compute_fraction(value_counts.is_common) >= MIN_DISCRETE_COVERAGE
    ):
        return False
    if any(np.mean(codes % prime == 0) > 1 / prime + 0.3 for prime in (2, 3, 5, 7)):
        return False
    is_adjacent = np.diff(integers) == 1
    # A measurement can have common values at random. Pairs of subjects then differ by 1 as often as they are equal.
    clipped_counts = value_counts.subject_counts.clip(max=np.sort(value_counts.subject_counts)[-MIN_CODE_COUNT // 2])
    if (clipped_counts[:-1] * clipped_counts[1:]) @ is_adjacent > 0.75 * (clipped_counts @ (clipped_counts - 1)):
        return False
    lower_neighbor_counts = np.append(0, is_adjacent * value_counts.subject_counts[:-1])
    upper_neighbor_counts = np.append(is_adjacent * value_counts.subject_counts[1:], 0)
    neighbor_ratios = np.minimum(lower_neighbor_counts, upper_neighbor_counts) / value_counts.subject_counts
    return bool(np.median(neighbor_ratios[value_counts.is_common]) < 0.25)
