"""Encodes lists, stored as arrays or as delimited text. Value protection applies to each item separately."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Discriminator

from derec_spark.encoding.columns.base import ColumnEncoder, DecodeContext, group_rows
from derec_spark.encoding.columns.categorical import CategoricalEncoder, is_categorical
from derec_spark.encoding.columns.conversions import is_text_type, nullify_outside_mask, to_mask
from derec_spark.encoding.columns.item_distribution import FIRST_ITEM_GROUP_COUNT, ItemDistribution
from derec_spark.encoding.columns.scalar_selection import fit_scalar_encoder
from derec_spark.encoding.columns.sentinels import ScalarEncoder
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.protection import compute_protected_fraction, has_min_subjects
from derec_spark.encoding.sub_columns import (
    QuantizedColumn,
    SubColumnValues,
    factorize_sorted,
    get_null_mask,
    get_quantized_values,
)

SEPARATORS = ("^", "|", "; ", ";", ", ", ",")
MAX_RESAMPLE_ATTEMPTS = 12


@dataclass(frozen=True, kw_only=True)
class ListEncoder(ColumnEncoder):
    """Outputs two components: the list length and the group of the first item. Decoding samples the items."""

    encoder_type: Literal["list"] = "list"
    separator: str | None
    """The delimiter of a list stored as text, or None for an array."""
    item_encoder: Annotated[ScalarEncoder, Discriminator("encoder_type")]
    item_distributions: list[ItemDistribution]
    """One distribution per component of `item_encoder`."""
    is_set: bool
    """Whether lists have no duplicate items."""
    is_sorted: bool
    repeats_within_subject: bool
    """Whether a subject's lists with the same first item and length are mostly identical."""

    @property
    def kind(self) -> str:
        return "list"

    @property
    def sub_column_count(self) -> int:
        return 2

    def encode(self, column: pa.Array, subject_indices: np.ndarray) -> list[SubColumnValues]:
        items = _FlattenedLists.from_column(column, self.separator)
        is_nonempty = items.lengths > 0
        first_items = self.item_encoder.encode(
            items.values.take(items.start_indices[is_nonempty]), subject_indices[is_nonempty]
        )[0]
        first_item_groups = np.full(len(column), FIRST_ITEM_GROUP_COUNT)
        first_item_groups[is_nonempty] = self.item_distributions[0].get_item_groups(first_items)
        lengths = QuantizedColumn(np.where(get_null_mask(column), np.nan, items.lengths), unit="items")
        return [
            lengths,
            pa.array(first_item_groups, mask=first_item_groups == FIRST_ITEM_GROUP_COUNT).cast(pa.string()),
        ]

    def decode(self, components: list[SubColumnValues], context: DecodeContext) -> pa.Array:
        lengths = np.nan_to_num(get_quantized_values(components[0])).astype(np.int64)
        first_item_groups = pc.cast(components[1], pa.int64()).fill_null(FIRST_ITEM_GROUP_COUNT).to_numpy()
        sampled_indices = source_indices = np.arange(len(lengths))
        if self.repeats_within_subject:
            sampled_indices, source_indices = group_rows(context.subject_indices, first_item_groups, lengths)
        lists = self._sample_lists(
            lengths[sampled_indices],
            first_item_groups[sampled_indices],
            replace(context, subject_indices=context.subject_indices[sampled_indices]),
        )
        lists = lists.take(pa.array(source_indices, mask=get_null_mask(components[0])))
        return (lists if self.separator is None else pc.binary_join(lists, self.separator)).cast(context.data_type)

    def _sample_lists(self, lengths: np.ndarray, first_item_groups: np.ndarray, context: DecodeContext) -> pa.Array:
        row_indices = np.repeat(np.arange(len(lengths)), lengths)
        is_first = np.diff(row_indices, prepend=-1) > 0
        quantized_values = [
            distribution.sample_items(first_item_groups[row_indices], is_first, context.rng)
            for distribution in self.item_distributions
        ]
        is_kept = np.ones(len(row_indices), bool)
        if self.is_set:
            is_kept[self._resample_duplicates(quantized_values[0], row_indices, first_item_groups, context.rng)] = False
        row_indices = row_indices[is_kept]
        item_type = context.data_type.value_type if self.separator is None else pa.string()
        raw_columns = [
            distribution.sub_column.decode(component[is_kept])
            for distribution, component in zip(self.item_distributions, quantized_values, strict=True)
        ]
        items = self.item_encoder.decode(
            raw_columns, replace(context, data_type=item_type, subject_indices=context.subject_indices[row_indices])
        )
        if self.is_sorted:
            items = items.take(np.lexsort([factorize_sorted(items)[1], row_indices]))
        return pa.ListArray.from_arrays(
            np.searchsorted(row_indices, np.arange(len(lengths) + 1)).astype(np.int32), items
        )

    def _resample_duplicates(
        self,
        quantized_values: np.ndarray,
        row_indices: np.ndarray,
        first_item_groups: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Resample the items of `quantized_values` that repeat within a list, in place.

        Return the indices of the duplicates that remain after MAX_RESAMPLE_ATTEMPTS attempts.
        """
        candidate_indices = np.arange(len(row_indices))
        for attempt in range(MAX_RESAMPLE_ATTEMPTS + 1):
            _, item_codes = factorize_sorted(pa.array(quantized_values[candidate_indices]))
            first_indices, _ = group_rows(row_indices[candidate_indices], item_codes)
            duplicate_indices = np.delete(candidate_indices, first_indices)
            if not len(duplicate_indices) or attempt == MAX_RESAMPLE_ATTEMPTS:
                break
            # A first-item group can have too few distinct items, so later attempts sample unconditionally.
            is_unconditional = np.full(len(duplicate_indices), attempt > 3)
            quantized_values[duplicate_indices] = self.item_distributions[0].sample_items(
                np.where(is_unconditional, FIRST_ITEM_GROUP_COUNT, first_item_groups[row_indices[duplicate_indices]]),
                is_unconditional,
                rng,
            )
            candidate_indices = candidate_indices[
                np.isin(row_indices[candidate_indices], row_indices[duplicate_indices])
            ]
        return duplicate_indices


@dataclass(frozen=True)
class _FlattenedLists:
    """The concatenated items of a list column, and the length of each list. A null list has length 0."""

    values: pa.Array
    lengths: np.ndarray

    @staticmethod
    def from_column(column: pa.Array, separator: str | None) -> "_FlattenedLists":
        if separator is not None:
            column = pc.split_pattern(nullify_outside_mask(column, to_mask(pc.not_equal(column, ""))), separator)
        return _FlattenedLists(column.flatten(), pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64))

    @property
    def start_indices(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def row_indices(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)


def compute_separator_fractions(column: pa.Array, subject_indices: np.ndarray) -> dict[str, float]:
    """Return the protected fraction of the non-empty texts in `column` that contain each of SEPARATORS."""
    is_nonempty = to_mask(pc.not_equal(column, ""))
    texts, subject_indices = column.filter(is_nonempty), subject_indices[is_nonempty]
    masks = {separator: to_mask(pc.match_substring(texts, separator)) for separator in SEPARATORS}
    return {separator: compute_protected_fraction(mask, subject_indices) for separator, mask in masks.items()}


def has_common_items(column: pa.Array, subject_indices: np.ndarray, separator: str) -> bool:
    """Return whether splitting `column` at `separator` gives mostly common items."""
    items = _FlattenedLists.from_column(column, separator)
    value_counts = ValueCounts.from_column(items.values, subject_indices[items.row_indices])
    return value_counts.compute_fraction(value_counts.is_common) >= 0.7


def fit_list_encoder(column: pa.Array, subject_indices: np.ndarray, separator: str | None) -> ListEncoder:
    """Fit an encoder to the arrays in `column` or, with a `separator`, to its delimited texts."""
    items = _FlattenedLists.from_column(column, separator)
    row_indices = items.row_indices
    item_encoder = _fit_item_encoder(items.values, subject_indices[row_indices])
    first_indices = items.start_indices[row_indices]
    distributions = [
        ItemDistribution.fit(raw_values, subject_indices[row_indices], first_indices)
        for raw_values in item_encoder.encode(items.values, subject_indices[row_indices])
    ]
    codes = (
        np.zeros(len(row_indices), np.int64)
        if items.values.null_count == len(row_indices)
        else factorize_sorted(items.values)[1]
    )
    is_subsequent = first_indices < np.arange(len(row_indices))
    # The sum of the hashed item codes is an order-independent fingerprint. Rare collisions do not affect the counts
    # much.
    fingerprints = np.bincount(row_indices, (codes * 2654435761 % 1000003) ** 2 % 999983, len(column))
    has_multiple_items = items.lengths > 1
    prefix_groups = group_rows(
        subject_indices[has_multiple_items],
        codes[items.start_indices[has_multiple_items]],
        items.lengths[has_multiple_items],
    )[1]
    # Mark the lists whose subject has an earlier list with the same first item and length, or with the same items too.
    has_repeated_prefix = _find_duplicates(prefix_groups)
    is_copy = _find_duplicates(prefix_groups, fingerprints[has_multiple_items].astype(int))
    repeated_prefix_fraction, change_fraction = (
        compute_protected_fraction(mask, subject_indices[has_multiple_items])
        for mask in (has_repeated_prefix, has_repeated_prefix & ~is_copy)
    )
    subsequent_item_subjects = subject_indices[row_indices[is_subsequent]]
    duplicate_fraction, out_of_order_fraction = (
        compute_protected_fraction(mask[is_subsequent], subsequent_item_subjects)
        for mask in (_find_duplicates(row_indices, codes), np.diff(codes, prepend=0) < 0)
    )
    return ListEncoder(
        separator=separator,
        item_encoder=item_encoder,
        item_distributions=distributions,
        is_set=item_encoder.kind != "identifier" and duplicate_fraction <= 0.001,
        is_sorted=has_min_subjects(has_multiple_items, subject_indices) and out_of_order_fraction <= 0.001,
        repeats_within_subject=change_fraction < 0.5 * repeated_prefix_fraction,
    )


def _find_duplicates(*keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose combination of `keys` also occurs in an earlier row."""
    is_duplicate = np.ones(len(keys[0]), bool)
    is_duplicate[group_rows(*keys)[0]] = False
    return is_duplicate


def _fit_item_encoder(items: pa.Array, subject_indices: np.ndarray) -> ScalarEncoder:
    """Return the encoder of `items`. Text and integers are categorical unless too many of them are rare."""
    if is_text_type(items.type) or pa.types.is_integer(items.type):
        value_counts = ValueCounts.from_column(items, subject_indices)
        if not len(value_counts) or is_categorical(value_counts):
            return CategoricalEncoder()
    return fit_scalar_encoder(items, subject_indices, None) or CategoricalEncoder()
