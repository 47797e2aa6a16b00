"""Finds combinations of columns whose values do not repeat within a subject. As in SQL, a null never repeats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import Evidence, TestedRule, count_expected_violations
from derec_spark.constraints.cells.source import RuleSource, SourceColumn, get_neighbor_slice
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn

SCREENING_ROW_COUNT = 4000
MIN_SCREENING_COLLISIONS = 3.0
MAX_SCREENING_RATIO = 0.1
"""The maximum ratio of repeats to their expected number, in the screening rows."""
MAX_TESTED_PAIRS, MAX_INFERRED_RULES = 24, 8


@dataclass(frozen=True, kw_only=True)
class UniqueCombination(TestedRule):
    indices: list[int]
    """In decoding order."""

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        """Forbid each value that, after the earlier sub-columns, leaves no unused values for the later ones."""
        depth, history = self.indices.index(domain.index), self._get_history(context)
        capacity = prod(_count_values(context.conditioning.sub_columns[i]) for i in self.indices[depth + 1 :])
        if capacity > history.length:
            return
        row_count = len(domain.low)
        past_values = history.values[:, :row_count, : history.length]
        is_match = ~np.isnan(past_values[depth])
        for values, index in zip(past_values, self.indices[:depth], strict=False):
            is_match &= values == context.rows.quantized_values[:, index, None]
        used_keys, counts = np.unique(np.nonzero(is_match)[0] + 1j * past_values[depth][is_match], return_counts=True)
        used_keys = used_keys[counts >= capacity]
        if not len(used_keys):
            return
        sub_column = domain.sub_column
        cells = used_keys.real.astype(int) * sub_column.level_count + sub_column.get_levels(used_keys.imag)
        used_counts = np.bincount(cells, minlength=row_count * sub_column.level_count).reshape(row_count, -1)
        domain.level_masks.append(used_counts < np.append(sub_column.upper_bounds - sub_column.lower_bounds + 1, 1))

        def is_unused(row_indices: np.ndarray, quantized_values: np.ndarray) -> np.ndarray:
            keys = row_indices + 1j * quantized_values
            return used_keys.take(np.searchsorted(used_keys, keys), mode="clip") != keys

        domain.value_filters.append(is_unused)

    def record_row(self, context: CellContext) -> None:
        values = context.rows.quantized_values[:, self.indices]
        self._get_history(context).append_row(np.where(np.isnan(values).any(1), np.nan, values.T))

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        return self.build_summary("unique", [self.columns], f"({', '.join(self.columns)}) is unique within a subject")

    def sort_indices(self, order: list[int]) -> "UniqueCombination":
        return replace(
            self, indices=sorted(self.indices, key=lambda index: order.index(index) if index in order else -1)
        )

    def _get_history(self, context: CellContext) -> "_ValueHistory":
        return context.get_state((*self.indices, "history"), lambda: _ValueHistory(len(self.indices)))


class _ValueHistory:
    """The values of a block's earlier rows, by sub-column, subject and position. The active subjects are a prefix."""

    def __init__(self, column_count: int) -> None:
        self.values, self.length = np.empty((column_count, 0, 0)), 0

    def append_row(self, values: np.ndarray) -> None:
        subject_count = values.shape[1]
        if self.length == self.values.shape[2]:
            previous_values, self.values = self.values, np.empty((*values.shape, 2 * self.length + 4))
            if self.length:
                self.values[:, :, : self.length] = previous_values[:, :subject_count]
        self.values[:, :subject_count, self.length] = values
        self.length += 1


def find_unique_combinations(
    source: RuleSource, declared_combinations: Sequence[Sequence[str]] | None
) -> list[UniqueCombination]:
    """Return the `declared_combinations`, or infer those of one or two columns. `sort_indices` completes each."""
    if source.is_parent:
        return []
    rules = []
    if declared_combinations is not None:
        for names in declared_combinations:
            if columns := source.resolve_sequence_hint("unique", list(dict.fromkeys(names))):
                rules.append(_fit_rule(source, columns))
                assert rules[-1].evidence is not None
                rules[-1].evidence.validate_hint("unique")
        return rules
    if source.table.row_counts.max(initial=0) < 2:
        return []
    unique_indices: set[int] = set()
    for columns in _iter_candidates(source):
        if len(rules) == MAX_INFERRED_RULES or unique_indices & {column.index for column in columns}:
            continue
        rule = _fit_rule(source, columns)
        if rule.evidence is None or not rule.evidence.has_few_exceptions:
            continue
        if len(columns) == 1:
            unique_indices.add(columns[0].index)
        expected_count = _estimate_repeats(source, columns)
        # The strict inequality of a time column already keeps it unique.
        if rule.indices != [source.time_index] and rule.evidence.is_significant(
            expected_count, len(source.sampled_columns) ** len(columns)
        ):
            rules.append(rule)
    return rules


def _iter_candidates(source: RuleSource) -> Iterator[list[SourceColumn]]:
    """Yield the columns, and then the best pairs, that rarely repeat in the screening rows."""
    columns = [
        column
        for column in source.named_columns
        if column.index not in source.unsampled_indices or source.is_inherited(column)
    ]
    subject_indices = source.subject_indices[:SCREENING_ROW_COUNT]
    values = np.array(
        [
            np.where(
                column.is_replaced[: len(subject_indices)], np.nan, column.quantized_values[: len(subject_indices)]
            )
            for column in columns
        ]
    )
    collision_rates = np.array([_compute_collision_rate(column_values, subject_indices) for column_values in values])
    scores = {}
    for position, column in enumerate(columns):
        order = np.lexsort([values[position], subject_indices])
        is_repeat = (np.diff(values[position, order]) == 0) & (np.diff(subject_indices[order]) == 0)
        first_rows, second_rows = order[:-1][is_repeat], order[1:][is_repeat]
        if len(first_rows) <= MAX_SCREENING_RATIO * len(subject_indices) and not source.is_inherited(column):
            yield [column]
        neighbors = get_neighbor_slice(position)
        is_collision = values[neighbors][:, first_rows] == values[neighbors][:, second_rows]
        expected_counts = len(first_rows) * collision_rates[neighbors]
        is_rare = is_collision.sum(1) <= MAX_SCREENING_RATIO * expected_counts
        for offset in np.flatnonzero(is_rare & (expected_counts >= MIN_SCREENING_COLLISIONS)):
            scores[position, neighbors.start + offset] = expected_counts[offset] / (1 + is_collision[offset].sum())
    pairs = dict.fromkeys((min(pair), max(pair)) for pair in sorted(scores, key=lambda pair: -scores[pair]))
    for x, y in list(pairs)[:MAX_TESTED_PAIRS]:
        if not (source.is_inherited(columns[x]) and source.is_inherited(columns[y])):
            yield [columns[x], columns[y]]


def _fit_rule(source: RuleSource, columns: list[SourceColumn]) -> UniqueCombination:
    keys = _get_keys(source, columns)
    is_repeat, subject_indices = _mark_repeats(keys)
    is_tested = np.bincount(subject_indices)[subject_indices] > 1
    names = [column.name for column in columns]
    evidence = Evidence.from_violations(names, is_repeat[is_tested], subject_indices[is_tested])
    return UniqueCombination(indices=[column.index for column in columns], evidence=evidence)


def _estimate_repeats(source: RuleSource, columns: list[SourceColumn]) -> float:
    """Return the expected violations if the last of `columns` were independent of the rest of the row.

    A single column is compared with draws from all subjects' values, and a pair with draws from the same subject's.
    """
    keys = _get_keys(source, columns)
    groups = keys[-1] if len(columns) > 1 else np.zeros(keys.shape[1])
    collision_rate = _compute_collision_rate(keys[-2], groups)
    is_repeat, subject_indices = _mark_repeats(np.delete(keys, -2, axis=0))
    return count_expected_violations(1 - (1 - collision_rate) ** _count_earlier_equals(is_repeat), subject_indices)


def _get_keys(source: RuleSource, columns: list[SourceColumn]) -> np.ndarray:
    """Return the values of `columns` and, last, the subject index, for the rows without a null or replaced value."""
    is_known = ~np.any([column.is_replaced | np.isnan(column.quantized_values) for column in columns], axis=0)
    return np.array([*(column.quantized_values[is_known] for column in columns), source.subject_indices[is_known]])


def _mark_repeats(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the rows of `keys`. Return whether each equals its predecessor, and its subject index."""
    keys = keys[:, np.lexsort(keys)]
    return (np.diff(keys, prepend=np.nan) == 0).all(0), keys[-1].astype(int)


def _count_earlier_equals(is_repeat: np.ndarray) -> np.ndarray:
    row_indices = np.arange(len(is_repeat))
    return row_indices - np.maximum.accumulate(np.where(is_repeat, 0, row_indices))


def _compute_collision_rate(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the probability that two rows of a group have equal, non-null `values`. Each row has equal weight."""
    is_repeat, sorted_groups = _mark_repeats(np.array([values, groups]))
    other_counts = np.bincount(sorted_groups)[sorted_groups] - 1
    return float(
        2 * (_count_earlier_equals(is_repeat) / other_counts.clip(min=1)).sum() / max((other_counts > 0).sum(), 1)
    )


def _count_values(sub_column: SubColumn) -> float:
    return float((sub_column.upper_bounds - sub_column.lower_bounds + 1).sum())
