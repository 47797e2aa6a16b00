"""Finds the columns that can identify a group of a subject's rows, and generates new values for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.config.hints import Kind
from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.columns.conversions import from_text, to_integer_text
from derec_spark.encoding.columns.scalar_selection import fit_scalar_encoder, is_scalar_type
from derec_spark.encoding.log import get_subject_indices
from derec_spark.encoding.protection import has_min_subjects
from derec_spark.encoding.table import TableEncoder

MAX_SHARED_FRACTION = 0.02
"""A column is private if at most this fraction of its (subject, value) pairs repeat another subject's value."""


@dataclass(frozen=True)
class KeyCandidate:
    """A scalar child column. Rows with the same subject and non-null value form a group, and a null row is alone."""

    name: str
    values: pa.Array
    subject_indices: np.ndarray
    kind_hint: Kind | None

    @cached_property
    def codes(self) -> np.ndarray:
        """The index of each row's value among the distinct values, or -1 for null."""
        return pc.dictionary_encode(self.values).indices.fill_null(-1).to_numpy().astype(np.int64)

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        row_count = len(self.codes)
        codes = np.where(self.codes < 0, row_count + np.arange(row_count), self.codes)
        _, first_rows, indices = np.unique(self.subject_indices * 2 * row_count + codes, True, True)
        return first_rows, indices

    @property
    def first_rows(self) -> np.ndarray:
        return self._groups[0]

    @property
    def group_indices(self) -> np.ndarray:
        return self._groups[1]

    @cached_property
    def is_repeat(self) -> np.ndarray:
        """Marks the rows that are not the first of their group."""
        return self.first_rows[self.group_indices] != np.arange(len(self.codes))

    @cached_property
    def is_private(self) -> bool:
        """Whether almost no value occurs in more than one subject."""
        is_present = self.codes >= 0
        value_count = int(self.codes.max(initial=-1)) + 1
        subject_count = np.count_nonzero(np.bincount(self.subject_indices[is_present]))
        if value_count < (1 - MAX_SHARED_FRACTION) * subject_count:
            return False  # This avoids the sort for most columns.
        pair_count = np.count_nonzero(is_present[self.first_rows])
        is_private = value_count >= (1 - MAX_SHARED_FRACTION) * pair_count
        return bool(is_private) and has_min_subjects(is_present, self.subject_indices)

    @cached_property
    def kind(self) -> str:
        """The kind of the column, inferred from one row per group so that repeats do not hide an identifier."""
        encoder = fit_scalar_encoder(
            self.values.take(self.first_rows), self.subject_indices[self.first_rows], self.kind_hint
        )
        return encoder.kind if encoder else "list"

    @property
    def is_identifier(self) -> bool:
        return self.is_private and self.kind == "identifier"


def list_key_candidates(log: NormalizedLog, kinds: Mapping[str, Kind]) -> dict[str, KeyCandidate]:
    subject_indices = get_subject_indices(log.row_counts)
    return {
        name: build_key_candidate(log, name, subject_indices, kinds.get(name))
        for name, data_type in zip(log.child.column_names, log.child.schema.types, strict=True)
        if is_scalar_type(data_type) and not pa.types.is_null(data_type) and kinds.get(name) != "list"
    }


def build_key_candidate(
    log: NormalizedLog, name: str, subject_indices: np.ndarray | None = None, kind_hint: Kind | None = None
) -> KeyCandidate:
    subject_indices = get_subject_indices(log.row_counts) if subject_indices is None else subject_indices
    return KeyCandidate(name, log.child[name].combine_chunks(), subject_indices, kind_hint)


def format_keys(values: pa.Array) -> pa.Array:
    """Return `values` as text in which equal keys of different types agree, such as 7, 7.0 and "7"."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_finite(values), values, None)
    return to_integer_text(values)


@dataclass(frozen=True)
class KeyGenerator:
    """Generates a new unique value of `column` for each entity, or with `is_per_row` for each row.

    The synthesizer models only whether the column is null.
    """

    column: str
    is_per_row: bool
    encoder: TableEncoder

    @staticmethod
    def fit(key: KeyCandidate, linked_key: KeyCandidate | None, is_per_row: bool) -> "KeyGenerator":
        """Fit to the values of `key`, and to those of `linked_key` in the other log, so that none is generated."""
        keys = [key, linked_key] if linked_key and linked_key.values.type == key.values.type else [key]
        pairs = pa.concat_tables(pa.table({"subject": part.subject_indices, "key": part.values}) for part in keys)
        pairs = pairs.drop_null().group_by(["subject", "key"]).aggregate([])
        pairs = pairs.sort_by([("subject", "ascending"), ("key", "ascending")])
        table = pa.table({key.name: pairs["key"]})
        encoder, _ = TableEncoder.fit(table, pairs["subject"].to_numpy(), {key.name: "identifier"})
        return KeyGenerator(key.name, is_per_row, encoder)

    def generate_keys(self, count: int, rng: np.random.Generator, chunk_index: int, chunk_count: int) -> pa.Array:
        quantized_values = np.zeros((count, len(self.encoder.sub_columns)))
        return self.encoder.decode(quantized_values, rng, chunk_index, chunk_count)[self.column].combine_chunks()


def cast_keys(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    return values if values.type == data_type else from_text(format_keys(values), data_type)
