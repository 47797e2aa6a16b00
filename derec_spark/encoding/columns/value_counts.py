"""Counts the subjects of each distinct value in a column. Encoders are selected and fitted from these counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from derec_spark.encoding.protection import (
    compute_protected_range,
    compute_row_weights,
    get_row_limit,
    has_min_subjects,
)
from derec_spark.encoding.sub_columns import factorize_sorted, get_null_mask
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

SAMPLE_SIZE = 200
"""The number of values from which number and datetime formats are inferred."""


@dataclass(frozen=True)
class ValueCounts:
    """The non-null cells of a column, dictionary-encoded. Masks and counts have one entry per distinct value."""

    distinct_values: pa.Array
    """In ascending order."""
    codes: np.ndarray
    subject_indices: np.ndarray

    @staticmethod
    def from_column(column: pa.Array, subject_indices: np.ndarray) -> "ValueCounts":
        return ValueCounts(*factorize_sorted(column.drop_null()), subject_indices[~get_null_mask(column)])

    def __len__(self) -> int:
        return len(self.distinct_values)

    @cached_property
    def subject_counts(self) -> np.ndarray:
        return count_distinct_subjects(self.codes, self.subject_indices, len(self))

    @cached_property
    def is_common(self) -> np.ndarray:
        """Marks the values that have at least MIN_SUBJECTS subjects."""
        return self.subject_counts >= MIN_SUBJECTS

    @cached_property
    def bound_indices(self) -> list[int]:
        """The indices in `distinct_values` of the two bounds of the protected range."""
        return [int(code) for code in compute_protected_range(self.codes, self.subject_indices)]

    @cached_property
    def _value_weights(self) -> np.ndarray:
        return np.bincount(self.codes, compute_row_weights(self.subject_indices), len(self))

    def compute_fraction(self, mask: np.ndarray) -> float:
        """Return the fraction of the row weight that the values in `mask` have."""
        return float(self._value_weights[mask].sum() / self._value_weights.sum())

    def has_min_subjects(self, mask: np.ndarray) -> bool:
        """Return whether the values in `mask` have at least MIN_SUBJECTS subjects in total."""
        return has_min_subjects(mask[self.codes], self.subject_indices)

    def is_negligible(self, mask: np.ndarray, max_fraction: float) -> bool:
        """Return whether the values in `mask` have at most `max_fraction` of the weight, or too few subjects."""
        return self.compute_fraction(mask) <= max_fraction or not self.has_min_subjects(mask)

    def limit_rows(self) -> "ValueCounts":
        """Return the cells with at most `get_row_limit` rows per subject, for statistics that count cells or values."""
        row_counts = np.bincount(self.subject_indices)
        row_limit = get_row_limit(row_counts)
        excess_subjects = np.flatnonzero(row_counts > row_limit)
        if not len(excess_subjects):
            return self
        is_kept = np.ones(len(self.codes), bool)
        for subject_index in excess_subjects:
            row_indices = np.flatnonzero(self.subject_indices == subject_index)
            is_kept[row_indices[np.argsort(self.codes[row_indices])[row_limit:]]] = False
        codes = self.codes[is_kept]
        is_present = np.bincount(codes, minlength=len(self)) > 0
        return ValueCounts(
            self.distinct_values.filter(is_present), (np.cumsum(is_present) - 1)[codes], self.subject_indices[is_kept]
        )

    def filter_values(self, mask: np.ndarray) -> "ValueCounts":
        row_mask = mask[self.codes]
        return ValueCounts(
            self.distinct_values.filter(mask),
            (np.cumsum(mask) - 1)[self.codes[row_mask]],
            self.subject_indices[row_mask],
        )

    def map_values(self, mapped_values: pa.Array) -> "ValueCounts":
        """Return the counts after replacing each distinct value with its entry in `mapped_values`."""
        return ValueCounts.from_column(mapped_values.take(self.codes), self.subject_indices)

    def sample_values(self, sample_size: int) -> pa.Array:
        """Return `sample_size` values at evenly spaced weighted quantiles.

        A value's weight is capped at 1, the weight of a subject with a single row.
        """
        cumulative = np.cumsum(self._value_weights.round(9).clip(max=1))
        return self.distinct_values.take(
            np.searchsorted(cumulative, (np.arange(sample_size) + 0.5) / sample_size * cumulative[-1])
        )

    def select_format[Format](self, formats: Sequence[Format], parse: Callable[[Format, pa.Array], pa.Array]) -> Format:
        """Return the one of `formats` that parses the most values of a sample.

        An earlier format takes precedence if it parses half of the sample and fewer than MIN_SUBJECTS subjects have
        values that only the best format parses. `parse` returns null for a value that does not match the format.
        """
        sample = self.sample_values(SAMPLE_SIZE)
        error_counts = [parse(candidate, sample).null_count for candidate in formats]
        best_index = int(np.argmin(error_counts))
        for candidate, error_count in zip(formats[:best_index], error_counts, strict=False):
            if 2 * error_count <= len(sample):
                is_parsed_by_best = ~get_null_mask(parse(formats[best_index], self.distinct_values))
                is_unparsed = get_null_mask(parse(candidate, self.distinct_values))
                if not self.has_min_subjects(is_unparsed & is_parsed_by_best):
                    return candidate
        return formats[best_index]
