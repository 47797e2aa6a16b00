"""Finds sub-columns whose values also occur in a sub-column of another log, for the same subject."""

from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.significance import zero_insignificant_gain
from derec_spark.encoding.log import EncodedTable, get_subject_indices
from derec_spark.encoding.sub_columns import SubColumn

MIN_AGREEMENT = 0.2
"""Minimum kappa: the fraction of rows that match, among those that would not match under independence."""
MAX_SAMPLE_ROWS = 4000


@dataclass(frozen=True)
class ColumnAlignment:
    """Sub-column `sub_column_index` repeats values of sub-column `other_index` of table `other_table_name`."""

    sub_column_index: int
    other_table_name: str
    other_index: int


def requantize_values(quantized_values: np.ndarray, source: SubColumn, target: SubColumn) -> np.ndarray:
    """Convert `quantized_values` from the quantization of `source` to that of `target`.

    A category that `target` does not have becomes NaN.
    """
    if source.categories is None or target.categories is None:
        return target.quantize_values(source.dequantize_values(quantized_values))
    category_indices = {category: i for i, category in enumerate(target.categories)}
    mapping = np.array([*(category_indices.get(category, np.nan) for category in source.categories), np.nan])
    return mapping[np.where(np.isnan(quantized_values), -1, quantized_values).astype(int)]


class AlignmentIndex:
    """A search index over sub-column `other_index` of `other_table`, sorted by subject and then by value.

    Values are requantized to `sub_column`, and nulls are omitted. A position is an index into `quantized_values` and
    `row_indices`, which are in sorted order. Position -1 means that no value was found.
    """

    def __init__(self, other_table: EncodedTable, other_index: int, sub_column: SubColumn) -> None:
        quantized_values = requantize_values(
            other_table.quantized_values[:, other_index], other_table.sub_columns[other_index], sub_column
        )
        row_indices = np.flatnonzero(~np.isnan(quantized_values))
        # NumPy sorts complex numbers by real part and then by imaginary part, which gives a composite sort key.
        keys = other_table.subject_indices[row_indices] + 1j * quantized_values[row_indices]
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self._offsets = np.searchsorted(self._keys.real, np.arange(len(other_table.row_counts) + 1))
        # Append sentinels, so that position -1 reads the value NaN and the row index -1.
        self.quantized_values, self.row_indices = np.append(self._keys.imag, np.nan), np.append(row_indices[order], -1)

    def find_first_at_or_after(self, subject_indices: np.ndarray, quantized_values: np.ndarray) -> np.ndarray:
        """Return the position of each subject's first value >= its entry in `quantized_values`, or -1."""
        positions = np.searchsorted(self._keys, subject_indices + 1j * np.nan_to_num(quantized_values, nan=-1e300))
        return np.where(positions < self._offsets[subject_indices + 1], positions, -1)

    def find_last_at_or_before(self, subject_indices: np.ndarray, quantized_values: np.ndarray) -> np.ndarray:
        """Return the position of each subject's last value <= its entry in `quantized_values`, or -1."""
        keys = subject_indices + 1j * np.nan_to_num(quantized_values, nan=-1e300)
        positions = np.searchsorted(self._keys, keys, side="right") - 1
        return np.where(positions >= self._offsets[subject_indices], positions, -1)

    def count_remaining(self, subject_indices: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the number of each subject's values at or after its entry in `positions`."""
        return np.where(positions < 0, 0, self._offsets[subject_indices + 1] - positions)

    def compute_histograms(self, subject_indices: np.ndarray, sub_column: SubColumn) -> np.ndarray:
        """Return the value counts by subject and level of `sub_column`, saturating at 255."""
        starts, row_counts = self._offsets[subject_indices], np.diff(self._offsets)[subject_indices]
        local_indices = get_subject_indices(row_counts)
        positions = np.arange(len(local_indices)) + (starts - np.cumsum(row_counts) + row_counts)[local_indices]
        quantized_values = self.quantized_values[positions]
        levels = sub_column.get_levels(quantized_values)
        is_in_bin = (sub_column.lower_bounds[levels] <= quantized_values) & (
            quantized_values <= sub_column.upper_bounds[levels]
        )
        level_counts = np.bincount(
            local_indices * sub_column.level_count + levels, is_in_bin, len(subject_indices) * sub_column.level_count
        )
        return level_counts.clip(max=255).astype(np.uint8).reshape(len(subject_indices), sub_column.level_count)

    def has_values(self, subject_indices: np.ndarray, quantized_values: np.ndarray) -> np.ndarray:
        return self.quantized_values[self.find_last_at_or_before(subject_indices, quantized_values)] == quantized_values


def find_alignments(
    table: EncodedTable, time_index: int | None, other_tables: dict[str, EncodedTable]
) -> list[ColumnAlignment]:
    """Return the best alignment to `other_tables` for each sub-column of `table` that has one.

    Alignments are sorted by agreement times the logarithm of the value range, most informative first. The first one
    selects the aligned row. If sub-column `time_index` holds timestamps, its score gets a bonus of MIN_AGREEMENT, so it
    aligns to any comparable sub-column.
    """
    row_count = len(table.quantized_values)
    row_indices = np.unique(np.linspace(0, row_count - 1, min(MAX_SAMPLE_ROWS, row_count)).astype(int))
    scored_alignments = []
    for i, sub_column in enumerate(table.sub_columns):
        time_bonus = MIN_AGREEMENT * (i == time_index and sub_column.unit == "time")
        scores = [
            (_compute_agreement(table, row_indices, i, other_table, j) + time_bonus, name, j)
            for name, other_table in other_tables.items()
            for j, candidate in enumerate(other_table.sub_columns)
            if _is_comparable(sub_column, candidate)
        ]
        if scores and (best := max(scores))[0] >= MIN_AGREEMENT:
            log_range = np.log(sub_column.upper_bounds[-1] - sub_column.lower_bounds[0] + 2)
            scored_alignments.append((best[0] * log_range, ColumnAlignment(i, *best[1:])))
    return [alignment for _, alignment in sorted(scored_alignments, key=lambda entry: -entry[0])]


def _is_comparable(sub_column: SubColumn, other_sub_column: SubColumn) -> bool:
    if (
        min(sub_column.level_count, other_sub_column.level_count) <= 2
        or sub_column.is_ordered != other_sub_column.is_ordered
    ):
        return False
    return (
        sub_column.unit == other_sub_column.unit
        if sub_column.is_ordered
        else len({*(sub_column.categories or ())} & {*(other_sub_column.categories or ())}) > 1
    )


def _compute_agreement(
    table: EncodedTable, row_indices: np.ndarray, sub_column_index: int, other_table: EncodedTable, other_index: int
) -> float:
    """Return the kappa of sub-column `sub_column_index` with `other_index` on `row_indices`, or 0 if insignificant.

    A value matches if the same subject has it in `other_table`. The baseline is the match rate against a permuted
    subject with a similar row count.
    """
    row_indices = row_indices[
        ~np.isnan(table.quantized_values[row_indices, sub_column_index])
        & (other_table.row_counts[table.subject_indices[row_indices]] > 0)
    ]
    if not len(row_indices):
        return 0.0
    row_count_order = np.argsort(other_table.row_counts, kind="stable")
    permuted_subjects = np.empty_like(row_count_order)
    permuted_subjects[row_count_order] = np.roll(row_count_order, -1)
    alignment_index = AlignmentIndex(other_table, other_index, table.sub_columns[sub_column_index])
    subject_indices = table.subject_indices[row_indices]
    quantized_values = table.quantized_values[row_indices, sub_column_index]
    weights = 1 / table.row_counts[subject_indices]
    matches, permuted_matches = (
        alignment_index.has_values(indices, quantized_values).astype(float)
        for indices in (subject_indices, permuted_subjects[subject_indices])
    )
    differences = matches - permuted_matches
    gain = zero_insignificant_gain(
        float(np.average(differences, weights=weights)), differences, weights, subject_indices
    )
    return gain / float(1.05 - np.average(permuted_matches, weights=weights))
