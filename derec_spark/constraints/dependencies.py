"""Finds functional dependencies between sub-columns."""

from dataclasses import dataclass

import numpy as np

from derec_spark.encoding.arrays import FloatArray
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn

MIN_AUTOCORRELATION = 0.6


@dataclass(frozen=True)
class FunctionalDependency:
    """Sub-column `dependent_index` is a function of sub-column `key_index`."""

    dependent_index: int
    key_index: int
    mapping: FloatArray
    """The dependent's quantized value (-1 for null) for each quantized key value, and last for a null key."""

    def __call__(self, key_values: np.ndarray) -> np.ndarray:
        dependent_values = self.mapping[_to_mapping_indices(key_values, len(self.mapping))]
        return np.where(dependent_values < 0, np.nan, dependent_values)


def find_dependencies(
    table: EncodedTable, declared: dict[int, int] | None, non_dependent_indices: set[int]
) -> list[FunctionalDependency]:
    """Fit the `declared` dependencies (dependent index -> key index), or infer dependencies if it is None.

    An inferred dependent is never a key and never in `non_dependent_indices`. Of two sub-columns that determine each
    other, the key is the one in `non_dependent_indices`, or else the first.
    """
    if declared is not None:
        return [_fit_dependency(table, dependent_index, key_index) for dependent_index, key_index in declared.items()]
    candidate_indices = [
        i for i, sub_column in enumerate(table.sub_columns) if has_value_list(sub_column) and sub_column.level_count > 2
    ]
    candidate_indices.sort(
        key=lambda i: (
            -table.sub_columns[i].upper_bounds[-1] - table.sub_columns[i].nullable,
            i not in non_dependent_indices,
        )
    )
    dependencies: dict[int, FunctionalDependency] = {}
    for position, key_index in enumerate(candidate_indices):
        for dependent_index in candidate_indices[position + 1 :]:
            if (
                key_index not in dependencies
                and dependent_index not in dependencies
                and dependent_index not in non_dependent_indices
                and _is_determinant(table, key_index, dependent_index)
            ):
                dependencies[dependent_index] = _fit_dependency(table, dependent_index, key_index)
    return list(dependencies.values())


def has_value_list(sub_column: SubColumn) -> bool:
    """Return whether the quantized values of `sub_column` are indices into its categories or support."""
    return sub_column.cumulative_fractions is not None


def is_autocorrelated(table: EncodedTable, sub_column_index: int) -> bool:
    """Return whether a subject's consecutive rows repeat a level of `sub_column_index` far more often than expected.

    The statistic is kappa, with independent rows as the baseline. It must exceed MIN_AUTOCORRELATION.
    """
    levels = table.sub_columns[sub_column_index].get_levels(table.quantized_values[:, sub_column_index])
    subject_indices = table.subject_indices
    is_repeat = (levels[1:] == levels[:-1])[subject_indices[1:] == subject_indices[:-1]]
    expected_rate = np.square(np.bincount(levels) / len(levels)).sum()
    return len(is_repeat) > 0 and bool(is_repeat.mean() - expected_rate > MIN_AUTOCORRELATION * (1 - expected_rate))


def _is_determinant(table: EncodedTable, key_index: int, dependent_index: int) -> bool:
    """Return whether `key_index` determines `dependent_index` in every row, and the dependent is not constant."""
    # Check a prefix first, because most pairs of sub-columns have a counterexample in it.
    for row_slice in (slice(2000), slice(None)):
        keys, values, mapping_size = _get_value_pairs(table, dependent_index, key_index, row_slice)
        mapping = np.zeros(mapping_size)
        mapping[keys] = values
        if (mapping[keys] != values).any():
            return False
    return bool((values != values[:1]).any())


def _fit_dependency(table: EncodedTable, dependent_index: int, key_index: int) -> FunctionalDependency:
    """Map each key to its most frequent dependent value, and unseen keys to that of the most frequent pair."""
    keys, values, mapping_size = _get_value_pairs(table, dependent_index, key_index)
    pairs, counts = np.unique(keys + 1j * values, return_counts=True)
    pairs = pairs[np.argsort(counts, kind="stable")]
    mapping = np.full(mapping_size, pairs[-1].imag)
    mapping[pairs.real.astype(int)] = pairs.imag
    return FunctionalDependency(dependent_index, key_index, mapping)


def _get_value_pairs(
    table: EncodedTable, dependent_index: int, key_index: int, row_slice: slice = slice(None)
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the mapping indices, dependent values and mapping size for the unreplaced rows in `row_slice`."""
    unreplaced_indices = np.flatnonzero(
        ~(table.is_replaced[row_slice, key_index] | table.is_replaced[row_slice, dependent_index])
    )
    mapping_size = int(table.sub_columns[key_index].upper_bounds[-1]) + 2
    return (
        _to_mapping_indices(table.quantized_values[unreplaced_indices, key_index], mapping_size),
        np.nan_to_num(table.quantized_values[unreplaced_indices, dependent_index], nan=-1),
        mapping_size,
    )


def _to_mapping_indices(quantized_values: np.ndarray, mapping_size: int) -> np.ndarray:
    return np.where(np.isnan(quantized_values), mapping_size - 1, quantized_values).astype(int)
