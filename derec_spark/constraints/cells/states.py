"""Finds the columns that follow a state machine: only some first states, transitions and last states occur."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import Evidence, TestedRule, build_hint_error, count_expected_violations
from derec_spark.constraints.cells.source import RuleSource, Scope, Sequences, SourceColumn
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

MAX_INFERRED_STATES = 32
MIN_ORDERED_FRACTION = 0.8
"""The minimum fraction of the rows whose time differs from their neighbors', so that their order is known."""
MAX_RARE_CHANGE_FRACTION = 0.01
"""The maximum number of rare transitions that an inferred state machine may drop, per change of state."""


@dataclass(frozen=True, kw_only=True)
class StateMachine(TestedRule):
    index: int
    scope: Scope
    transitions: list[int]
    """The allowed pairs of levels, as flat indices into a square matrix.

    Its additional last row holds the first states, and its additional last column the last states.
    """

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        position, level_count = context.positions[self.scope], domain.sub_column.level_count
        matrix = self._build_matrix(level_count)
        previous_levels = domain.sub_column.get_levels(context.rows.previous_values[:, self.index])
        domain.level_masks.append(matrix[np.where(position.is_first, -1, previous_levels), :-1])
        # The sequence length is fixed, so prefer the states from which a path of that length exists, and of those the
        # states whose path ends in a last state.
        for key, is_end in (("any end", np.ones(level_count, bool)), ("last state", matrix[:-1, -1])):
            can_finish: list[np.ndarray] = context.get_state((self.index, key), partial(list, [is_end]))
            while len(can_finish) < position.remaining_counts.max():
                can_finish.append(matrix[:-1, :-1] @ can_finish[-1])
            counts, count_indices = np.unique(position.remaining_counts, return_inverse=True)
            domain.level_masks.append(np.array([can_finish[count - 1] for count in counts])[count_indices])

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        matrix = self._build_matrix(table.sub_columns[self.index].level_count)
        terminal_count = (matrix[:, :-1].any(0) & ~matrix[:-1, :-1].any(1)).sum()
        description = (
            f"{self.columns[0]} is a state machine (first states: {matrix[-1].sum()}, "
            f"transitions: {matrix[:-1, :-1].sum()}, terminal states: {terminal_count})"
        )
        return self.build_summary("state_columns", self.columns, description)

    def _build_matrix(self, level_count: int) -> np.ndarray:
        matrix = np.zeros((level_count + 1, level_count + 1), bool)
        matrix.flat[self.transitions] = True
        return matrix


def find_state_machines(source: RuleSource, declared_names: Sequence[str] | None) -> list[StateMachine]:
    """Return the state machines of the columns `declared_names`, or infer them if it is None."""
    if source.is_parent:
        return []
    if declared_names is None:
        columns = [
            column
            for column in source.sampled_columns
            if column.sub_column.level_count <= MAX_INFERRED_STATES + 1
            and not column.sub_column.is_binned
            and column.index != source.time_index
        ]
    else:
        resolved = (source.resolve_sequence_hint("state_columns", [name]) for name in declared_names)
        columns = [hint_columns[0] for hint_columns in resolved if hint_columns]
    machines = []
    for column in columns:
        if column.sub_column.is_binned:
            raise build_hint_error("state_columns", [column.name], "the column has too many distinct values")
        # An entity, such as an order with one row per status, is tried before the subject.
        for sequences in reversed(source.sequences):
            candidate_count = len(columns) if declared_names is None else None
            if machine := _fit_state_machine(column, sequences, candidate_count):
                machines.append(machine)
                break
        else:
            if declared_names is not None:
                reason = f"no time column orders its rows, or no first state has {MIN_SUBJECTS} subjects"
                raise build_hint_error("state_columns", [column.name], reason)
    return machines


def _fit_state_machine(column: SourceColumn, sequences: Sequences, candidate_count: int | None) -> StateMachine | None:
    """Allow the transitions that MIN_SUBJECTS subjects have. `candidate_count` is None for a declared column."""
    is_ordered = ~sequences.is_tied
    if not len(is_ordered) or (candidate_count and is_ordered.mean() < MIN_ORDERED_FRACTION):
        return None
    boundary, is_known = column.sub_column.level_count, is_ordered & ~column.is_replaced
    levels = column.sub_column.get_levels(column.quantized_values)
    has_predecessor, is_last = is_known & (sequences.is_first | np.roll(is_known, 1)), is_known & sequences.is_last
    sources = np.append(np.where(sequences.is_first, boundary, np.roll(levels, 1))[has_predecessor], levels[is_last])
    targets = np.append(levels[has_predecessor], np.full(is_last.sum(), boundary))
    subject_indices = np.append(sequences.subject_indices[has_predecessor], sequences.subject_indices[is_last])
    size = boundary + 1
    cells = sources * size + targets
    is_allowed = (count_distinct_subjects(cells, subject_indices, size**2) >= MIN_SUBJECTS).reshape(size, size)
    if not is_allowed[-1].any():
        return None
    is_violated = ~is_allowed.ravel()[cells]
    evidence = Evidence.from_violations([column.name], is_violated, subject_indices)
    if candidate_count:
        change_count = ((sources != targets) & (sources != boundary) & (targets != boundary)).sum()
        if not (evidence.has_few_exceptions or is_violated.sum() <= MAX_RARE_CHANGE_FRACTION * change_count):
            return None
        if not _has_structural_zero(cells, subject_indices, is_allowed, candidate_count):
            return None
    transitions = np.flatnonzero(is_allowed).tolist()
    return StateMachine(index=column.index, scope=sequences.scope, transitions=transitions, evidence=evidence)


def _has_structural_zero(
    cells: np.ndarray, subject_indices: np.ndarray, is_allowed: np.ndarray, candidate_count: int
) -> bool:
    """Return whether the forbidden successors of some state are significantly rarer than in shuffled sequences.

    A column that rarely changes has few transitions of any kind, so the null model keeps each repeat of a state and
    shuffles only the changes.
    """
    size = len(is_allowed)
    subject_indices, cells = np.divmod(np.unique(subject_indices * size**2 + cells), size**2)
    sources, targets = np.divmod(cells, size)
    is_change = sources != targets
    target_counts = np.bincount(targets[is_change], minlength=size)
    for state in np.unique(sources):
        # A state that never repeats is tested against all successors, including itself.
        is_candidate = (np.arange(size) != state) | (~is_allowed[state] & (state < size - 1))
        is_tested = (sources == state) & is_candidate[targets]
        probability = target_counts[is_candidate & ~is_allowed[state]].sum() / max(target_counts[is_candidate].sum(), 1)
        evidence = Evidence.from_violations([], ~is_allowed[state, targets[is_tested]], subject_indices[is_tested])
        expected_count = count_expected_violations(np.full(is_tested.sum(), probability), subject_indices[is_tested])
        if evidence.is_significant(expected_count, candidate_count * size):
            return True
    return False
