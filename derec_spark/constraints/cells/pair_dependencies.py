"""Finds the columns that two other columns determine together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import (
    Evidence,
    TestedRule,
    build_hint_error,
    count_subjects,
)
from derec_spark.constraints.cells.source import RuleSource, SourceColumn, get_neighbor_slice
from derec_spark.constraints.references import ColumnReference
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

SCREENING_ROW_COUNT = 4000
MIN_SCREENING_CONFLICTS = 4.0
MAX_TESTS_PER_COLUMN = 3
MAX_CELL_COUNT = 1_000_000
MAX_CONFLICT_FRACTION = 0.005
"""The maximum fraction of the rows whose dependent differs from that of the majority with exactly the same keys."""
MAX_ERROR_FRACTION = 0.04
"""The maximum fraction of the rows that the stored cells may mispredict. They omit rare cells, and bin the keys."""
MAX_ERROR_RATIO = 0.34
"""The maximum ratio of those errors to the errors of either key alone."""
MIN_CORRECTED_SUBJECTS = 20
"""The minimum number of subjects that each key alone mispredicts and the pair predicts."""


@dataclass(frozen=True, kw_only=True)
class PairDependency(TestedRule):
    """Sub-column `index` is a function of the codes of two `keys`. A code is a category, or the level of a number.

    A cell that is not stored takes the value of the nearest stored cell before it, if the second key is ordered.
    Otherwise it takes the most frequent stored value for its first key.
    """

    index: int
    keys: tuple[ColumnReference, ColumnReference]
    cell_indices: list[int]
    """Flat indices into the matrix of the two keys' codes. MIN_SUBJECTS subjects have the value of each."""
    cell_values: list[float | None]
    """The quantized values of those cells."""

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        sub_columns = [context.conditioning.get_sub_column(key) for key in self.keys]
        matrix = context.get_state((self.index, "cells"), lambda: self.build_matrix(*sub_columns))
        codes = [
            _get_codes(sub_column, context.conditioning.get_quantized_values(key, context.rows))
            for key, sub_column in zip(self.keys, sub_columns, strict=True)
        ]
        domain.fix_values(np.ones(len(domain.low), bool), matrix[codes[0], codes[1]])

    def build_matrix(self, first_key: SubColumn, second_key: SubColumn) -> np.ndarray:
        """Return the quantized value for every pair of codes."""
        height, width = _count_codes(first_key), _count_codes(second_key)
        distinct_values, value_codes = np.unique(np.array(self.cell_values, float), return_inverse=True)
        cell_rows, cell_columns = np.divmod(self.cell_indices, width)
        column_modes = _find_modes(cell_columns, value_codes, width, np.bincount(value_codes).argmax())
        row_modes = _find_modes(cell_rows, value_codes, height, -1)[:, None]
        matrix = np.full((height, width), -1)
        matrix.flat[self.cell_indices] = value_codes
        if second_key.is_ordered:
            non_null_cells = matrix[:, :-1]
            is_stored = non_null_cells >= 0
            positions = np.maximum.accumulate(np.where(is_stored, np.arange(width - 1), 0), axis=1)
            non_null_cells[:] = np.take_along_axis(non_null_cells, positions.clip(is_stored.argmax(1)[:, None]), 1)
        return distinct_values[np.where(matrix >= 0, matrix, np.where(row_modes >= 0, row_modes, column_modes))]

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        *keys, dependent = self.columns
        return self.build_summary("dependencies", {dependent: keys}, f"{keys[0]} and {keys[1]} determine {dependent}")


def find_pair_dependencies(
    source: RuleSource, declared: Mapping[str, tuple[str, str]] | None, free_indices: set[int]
) -> list[PairDependency]:
    """Return the `declared` dependencies or inferred ones, whose dependents must be in `free_indices`."""
    if declared is not None:
        resolved = (source.resolve_hint("dependencies", [*keys, name]) for name, keys in declared.items())
        return [_fit_declared_dependency(source, *columns) for columns in resolved if columns]
    rules: list[PairDependency] = []
    key_indices: set[int] = set()
    for first_key, second_key, dependent in _iter_candidates(source, free_indices):
        own_keys = {key.index for key in (first_key, second_key) if not key.is_in_parent}
        dependent_indices = {rule.index for rule in rules}
        if dependent.index in dependent_indices | key_indices or own_keys & dependent_indices:
            continue
        if rule := _infer_dependency(source, first_key, second_key, dependent):
            rules.append(rule)
            key_indices |= own_keys
    return rules


def _iter_candidates(source: RuleSource, free_indices: set[int]) -> Iterator[list[SourceColumn]]:
    """Yield the keys and the dependent of each triple that passes the screening, the most promising first.

    For each key, the screening pairs up rows with equal codes. It counts the pairs that also agree on a second key and
    conflict on a dependent, and compares that with the conflict rate given either key alone.
    """
    columns = [
        column for column in [*source.parent_columns, *source.named_columns] if column.sub_column.level_count > 1
    ]
    is_dependent = np.array(
        [
            not column.is_in_parent
            and column.index in free_indices
            and column.sub_column.cumulative_fractions is not None
            for column in columns
        ]
    )
    if len(columns) < 3 or not is_dependent.any():
        return
    row_indices = np.random.default_rng(0).permutation(len(source.subject_indices))[:SCREENING_ROW_COUNT]
    codes = np.array(
        [_get_codes(column.sub_column, column.quantized_values[row_indices]) for column in columns], np.int32
    )
    codes[np.array([column.is_replaced[row_indices] for column in columns])] = -1
    row_codes, subject_indices = np.ascontiguousarray(codes.T), source.subject_indices[row_indices]
    conflict_rates, entries = np.zeros((len(columns), len(columns)), np.float32), []
    for position, key_codes in enumerate(codes):
        order, neighbors = np.argsort(key_codes, kind="stable"), get_neighbor_slice(position)
        order = order[key_codes[order] >= 0]
        is_pair = (np.diff(key_codes[order]) == 0) & (np.diff(subject_indices[order]) != 0)
        first_codes, second_codes = row_codes[order[:-1][is_pair], neighbors], row_codes[order[1:][is_pair], neighbors]
        is_known = (first_codes >= 0) & (second_codes >= 0)
        agreements = ((first_codes == second_codes) & is_known).astype(np.float32)
        conflicts = is_known - agreements
        conflict_rates[position, neighbors] = conflicts.sum(0) / max(len(conflicts), 1)
        pair_counts, conflict_counts = agreements.sum(0), agreements.T @ conflicts
        expected_counts = np.outer(pair_counts, conflict_rates[position, neighbors] * is_dependent[neighbors])
        is_candidate = (expected_counts >= MIN_SCREENING_CONFLICTS) & (conflict_counts <= 0.5 * expected_counts)
        keys, dependents = np.nonzero(is_candidate)
        indices = np.full(len(keys), position), keys + neighbors.start, dependents + neighbors.start
        entries.append(np.array([*indices, pair_counts[keys], conflict_counts[keys, dependents]]))
    *indices, pair_counts, conflict_counts = np.hstack(entries)
    first_keys, second_keys, dependents = np.array(indices, int)
    expected_counts = pair_counts * np.minimum(
        conflict_rates[first_keys, dependents], conflict_rates[second_keys, dependents]
    )
    is_candidate = (expected_counts >= MIN_SCREENING_CONFLICTS) & (conflict_counts <= 0.5 * expected_counts)
    ratios = (conflict_counts + 2) / np.maximum(expected_counts, 1)
    tested_keys: dict[int, set[frozenset[int]]] = {}
    for i in np.flatnonzero(is_candidate)[np.argsort(ratios[is_candidate], kind="stable")]:
        key_pairs, key_pair = tested_keys.setdefault(dependents[i], set()), frozenset([first_keys[i], second_keys[i]])
        if len(key_pairs) < MAX_TESTS_PER_COLUMN and key_pair not in key_pairs:
            key_pairs.add(key_pair)
            yield [columns[j] for j in (*sorted(key_pair), dependents[i])]


def _infer_dependency(source: RuleSource, *columns: SourceColumn) -> PairDependency | None:
    rows = _KnownRows(source, *columns)
    if not rows.can_be_enforced or rows.test_exact_keys().violating_row_count > MAX_CONFLICT_FRACTION * len(
        rows.values
    ):
        return None
    if not (fitted := rows.fit_dependency()):
        return None
    rule, is_error = fitted
    if is_error.mean() > MAX_ERROR_FRACTION:
        return None
    for key_codes in rows.key_codes:
        is_key_error = _find_modes(key_codes, rows.values, key_codes.max() + 1, -1)[key_codes] != rows.values
        if is_error.sum() > MAX_ERROR_RATIO * is_key_error.sum():
            return None
        if count_subjects(rows.subject_indices[is_key_error & ~is_error]) < MIN_CORRECTED_SUBJECTS:
            return None
    return rule


def _fit_declared_dependency(source: RuleSource, *columns: SourceColumn) -> PairDependency:
    rows, names = _KnownRows(source, *columns), [column.name for column in columns]
    rows.test_exact_keys().validate_hint("dependencies")
    if len(set(names)) < 3 or not rows.can_be_enforced or columns[-1].index in source.unsampled_indices:
        reason = f"{names[-1]} is not sampled after two other columns that have at most {MAX_CELL_COUNT} combinations"
        raise build_hint_error("dependencies", names, reason)
    if not (fitted := rows.fit_dependency()):
        raise build_hint_error("dependencies", names, f"no combination of the keys has {MIN_SUBJECTS} subjects")
    return fitted[0]


class _KnownRows:
    """The rows in which value protection replaced neither a key nor the dependent."""

    def __init__(
        self, source: RuleSource, first_key: SourceColumn, second_key: SourceColumn, dependent: SourceColumn
    ) -> None:
        self.names, self.dependent = [first_key.name, second_key.name, dependent.name], dependent
        # The second key is the one along which cells are merged: an ordered one, with the most codes.
        self.keys = sorted(
            [first_key, second_key], key=lambda key: (key.sub_column.is_ordered, _count_codes(key.sub_column))
        )
        self.is_known = ~(first_key.is_replaced | second_key.is_replaced | dependent.is_replaced)
        self.subject_indices = source.subject_indices[self.is_known]
        self.key_codes = [_get_codes(key.sub_column, key.quantized_values[self.is_known]) for key in self.keys]
        self.distinct_values, self.values = np.unique(dependent.quantized_values[self.is_known], return_inverse=True)
        self.height, self.width = (_count_codes(key.sub_column) for key in self.keys)
        self.can_be_enforced = self.height * self.width <= MAX_CELL_COUNT and not source.is_inherited(dependent)

    def test_exact_keys(self) -> Evidence:
        first, second = (np.unique(key.quantized_values[self.is_known], return_inverse=True)[1] for key in self.keys)
        distinct_keys, groups = np.unique(first * len(second) + second, return_inverse=True)
        is_violated = _find_modes(groups, self.values, len(distinct_keys), -1)[groups] != self.values
        return Evidence.from_violations(self.names, is_violated, self.subject_indices)

    def fit_dependency(self) -> tuple[PairDependency, np.ndarray] | None:
        """Return the rule and the rows that it mispredicts, or None if no cell has MIN_SUBJECTS subjects.

        Along an ordered key, consecutive cells with the same most frequent value count as one cell.
        """
        cell_indices, cells = np.unique(self.key_codes[0] * self.width + self.key_codes[1], return_inverse=True)
        modes, is_run_start = _find_modes(cells, self.values, len(cell_indices), -1), np.ones(len(cell_indices), bool)
        if self.keys[1].sub_column.is_ordered:
            is_null_key = cell_indices[1:] % self.width == self.width - 1
            is_run_start[1:] = (np.diff(modes) != 0) | (np.diff(cell_indices // self.width) != 0) | is_null_key
        runs, is_mode = np.cumsum(is_run_start) - 1, modes[cells] == self.values
        subject_counts = count_distinct_subjects(
            runs[cells[is_mode]], self.subject_indices[is_mode], is_run_start.sum()
        )
        is_stored = is_run_start & (subject_counts >= MIN_SUBJECTS)[runs]
        if not is_stored.any():
            return None
        rule = PairDependency(
            index=self.dependent.index,
            keys=(self.keys[0].reference, self.keys[1].reference),
            cell_indices=cell_indices[is_stored].tolist(),
            cell_values=[None if np.isnan(value) else float(value) for value in self.distinct_values[modes[is_stored]]],
            evidence=self.test_exact_keys(),
        )
        predictions = rule.build_matrix(*(key.sub_column for key in self.keys))[*self.key_codes]
        return rule, ~np.isclose(predictions, self.distinct_values[self.values], rtol=0, atol=0, equal_nan=True)


def _count_codes(sub_column: SubColumn) -> int:
    return sub_column.level_count if sub_column.categories is None else len(sub_column.categories) + 1


def _get_codes(sub_column: SubColumn, quantized_values: np.ndarray) -> np.ndarray:
    """Return the level of a number or the index of a category. Null has the last code."""
    if sub_column.categories is None:
        return sub_column.get_levels(quantized_values)
    return np.nan_to_num(quantized_values, nan=len(sub_column.categories)).astype(np.int64)


def _find_modes(groups: np.ndarray, values: np.ndarray, group_count: int, default: int) -> np.ndarray:
    """Return the most frequent of the non-negative integers `values` in each group, or `default` for an empty one."""
    value_count = values.max(initial=0) + 1
    pairs, counts = np.unique(groups * value_count + values, return_counts=True)
    pair_groups, pair_values = np.divmod(pairs[np.argsort(counts, kind="stable")], value_count)
    modes = np.full(group_count, default)
    modes[pair_groups] = pair_values
    return modes
