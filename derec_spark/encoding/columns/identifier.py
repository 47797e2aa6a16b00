"""Encodes row ids, personal identifiers, hashes and free text. Decoding generates new values, never real ones."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from pydantic import Discriminator

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext, group_rows
from derec_spark.encoding.columns.conversions import from_text, is_binary_type, is_text_type, to_text
from derec_spark.encoding.columns.id_generators.numeric import NumericIdGenerator, count_shared_values
from derec_spark.encoding.columns.id_generators.pattern_generator import PatternIdGenerator
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.protection import has_min_subjects
from derec_spark.encoding.sub_columns import (
    QuantizedColumn,
    SubColumnValues,
    factorize_sorted,
    get_null_mask,
    get_quantized_values,
)


@dataclass(frozen=True, kw_only=True)
class IdentifierEncoder(ColumnEncoder):
    """Outputs only whether a cell is null and, if `has_repeats`, the frequency rank of its value in its subject."""

    encoder_type: Literal["identifier"] = "identifier"
    generator: Annotated[PatternIdGenerator | NumericIdGenerator, Discriminator("generator_type")]
    is_unique: bool
    """Whether no two subjects share a value."""
    has_repeats: bool
    """Whether values repeat within a subject, as session or device ids do."""

    @property
    def kind(self) -> str:
        return "identifier"

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        is_present = ~get_null_mask(column)
        ranks = np.full(len(column), np.nan)
        ranks[is_present] = (
            _rank_within_subject(factorize_sorted(column.drop_null())[1], subject_indices[is_present])
            if self.has_repeats
            else 0
        )
        return [QuantizedColumn(ranks, unit="rank")]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        is_present = ~get_null_mask(components[0])
        id_indices = np.cumsum(is_present) - 1
        if self.has_repeats:
            id_indices[is_present] = group_rows(
                context.subject_indices[is_present], get_quantized_values(components[0])[is_present].astype(int)
            )[1]
        generated_ids = self.generator.generate_ids(
            int(id_indices[is_present].max(initial=-1)) + 1, context, self.is_unique
        )
        ids = from_text(pa.array(generated_ids, pa.string()), context.data_type)
        return ids.take(pa.array(id_indices, mask=~is_present))


def fit_identifier_encoder(value_counts: ValueCounts) -> IdentifierEncoder:
    """Fit an encoder to the text, binary or integer values in `value_counts`."""
    generator: PatternIdGenerator | NumericIdGenerator
    if is_text_type(value_counts.distinct_values.type):
        generator = NumericIdGenerator.fit_from_text(value_counts) or PatternIdGenerator.fit(value_counts)
    elif is_binary_type(value_counts.distinct_values.type):
        generator = PatternIdGenerator.fit(value_counts.map_values(to_text(value_counts.distinct_values)))
    else:
        generator = NumericIdGenerator.fit(value_counts)
    limited_counts = value_counts.limit_rows()
    pair_count = int(limited_counts.subject_counts.sum())
    has_repeats = pair_count < 0.9 * len(limited_counts.codes)
    if has_repeats:
        first_rows, pair_indices = group_rows(limited_counts.subject_indices, limited_counts.codes)
        has_repeats = has_min_subjects(np.bincount(pair_indices) > 1, limited_counts.subject_indices[first_rows])
    is_unique = count_shared_values(limited_counts) <= 0.02 * len(limited_counts)
    return IdentifierEncoder(generator=generator, is_unique=is_unique, has_repeats=has_repeats)


def _rank_within_subject(codes: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
    """Return the frequency rank of each of `codes` within its subject, with 0 for the most frequent."""
    first_indices, pair_indices = group_rows(subject_indices, codes)
    pair_subjects = subject_indices[first_indices]
    order = np.lexsort([-np.bincount(pair_indices), pair_subjects])
    ranks = np.empty(len(first_indices))
    ranks[order] = np.arange(len(first_indices)) - np.searchsorted(pair_subjects, pair_subjects)
    return ranks[pair_indices]
