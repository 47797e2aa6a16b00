"""Discovers all cell rules of a table, and derives the decoding order that they need."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from derec_spark.config.hints import Hints
from derec_spark.constraints.cells.calendars import EventCalendar, find_calendars
from derec_spark.constraints.cells.clipped_bounds import ClippedBounds, find_clipped_bounds
from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import build_hint_error
from derec_spark.constraints.cells.intervals import DisjointIntervals, find_intervals
from derec_spark.constraints.cells.null_patterns import NullRule, find_null_rules
from derec_spark.constraints.cells.pair_dependencies import PairDependency, find_pair_dependencies
from derec_spark.constraints.cells.periods import FixedPeriod, find_period
from derec_spark.constraints.cells.source import RuleSource
from derec_spark.constraints.cells.states import StateMachine, find_state_machines
from derec_spark.constraints.cells.uniqueness import UniqueCombination, find_unique_combinations
from derec_spark.constraints.cells.value_grid import ValueGrid
from derec_spark.constraints.dependencies import FunctionalDependency
from derec_spark.encoding.sub_columns import SubColumn

_HINT_NAMES = "period", "state_columns", "intervals", "calendar_columns", "dependencies", "unique", "null_rules"
_EMPTY_HINTS = Hints(
    period="", state_columns=[], intervals=[], calendar_columns=[], dependencies={}, unique=[], null_rules=[]
)


class CellRule(Protocol):
    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        """Restrict `domain`, given the cells in `context` that precede it."""


@dataclass(frozen=True, kw_only=True)
class CellRules:
    period: FixedPeriod | None = None
    intervals: list[DisjointIntervals] = field(default_factory=list)
    calendars: list[EventCalendar] = field(default_factory=list)
    state_machines: list[StateMachine] = field(default_factory=list)
    pair_dependencies: list[PairDependency] = field(default_factory=list)
    unique_combinations: list[UniqueCombination] = field(default_factory=list)
    null_rules: list[NullRule] = field(default_factory=list)
    clipped_bounds: list[ClippedBounds] = field(default_factory=list)

    def iter_restrictions(self) -> Iterator[tuple[int, CellRule]]:
        """Yield each restricted sub-column index with its rule, by decreasing priority."""
        if self.period:
            yield self.period.index, self.period
        yield from ((index, rule) for rule in self.intervals for index in (rule.start_index, rule.end_index))
        yield from ((rule.index, rule) for rule in self.null_rules)
        yield from ((rule.index, rule) for rule in self.pair_dependencies)
        yield from ((rule.index, rule) for rule in self.calendars)
        yield from ((rule.index, rule) for rule in self.state_machines)
        yield from ((index, rule) for rule in self.unique_combinations for index in rule.indices)
        yield from ((rule.index, rule) for rule in self.clipped_bounds)

    def build_grids(self, sub_columns: list[SubColumn]) -> list[ValueGrid]:
        slots = {
            calendar.index: calendar.build_slots(sub_columns[calendar.index].scale)
            for calendar in self.calendars
            if sub_columns[calendar.index].support is None
        }
        return [ValueGrid(sub_column, slots.get(i)) for i, sub_column in enumerate(sub_columns)]


def find_cell_rules(
    source: RuleSource,
    hints: Hints,
    is_discovery_enabled: bool,
    leading_indices: list[int],
    other_indices: list[int],
    lookups: list[FunctionalDependency],
) -> tuple[CellRules, list[int]]:
    """Return the rules of `source`, and the decoding order of `leading_indices` and `other_indices` that they need."""
    if not is_discovery_enabled:
        unset_names = [name for name in _HINT_NAMES if getattr(hints, name) is None]
        hints = replace(hints, **{name: getattr(_EMPTY_HINTS, name) for name in unset_names})
    calendars = find_calendars(source, hints.calendar_columns)
    intervals = find_intervals(source, hints.intervals)
    period = find_period(source, hints.period, calendars, [(rule.start_index, rule.end_index) for rule in intervals])
    intervals = [
        replace(rule, period=period)
        if period and (period.index, period.scope) == (rule.start_index, rule.scope)
        else rule
        for rule in intervals
    ]
    state_machines = find_state_machines(source, hints.state_columns)
    unique_combinations = find_unique_combinations(source, hints.unique)
    rules = CellRules(
        period=period,
        intervals=intervals,
        calendars=calendars,
        state_machines=state_machines,
        unique_combinations=unique_combinations,
        clipped_bounds=find_clipped_bounds(source) if is_discovery_enabled else [],
    )
    free_indices = set(other_indices) - {index for index, _ in rules.iter_restrictions()}
    rules = replace(rules, pair_dependencies=find_pair_dependencies(source, hints.dependencies, free_indices))
    order = _order_sub_columns(source, rules, leading_indices, other_indices, lookups)
    decoded_indices = [
        index for i in order for index in (i, *(lookup.dependent_index for lookup in lookups if lookup.key_index == i))
    ]
    rules = replace(
        rules,
        unique_combinations=[rule.sort_indices(order) for rule in unique_combinations],
        null_rules=find_null_rules(source, hints.null_rules, decoded_indices),
    )
    return rules, order


def list_declared_columns(hints: Hints) -> set[str]:
    """Return the columns that a hint restricts. They must be sampled, and not looked up."""
    groups = [*(hints.intervals or []), *(hints.unique or []), *(hints.null_rules or [])]
    return {*(hints.state_columns or []), *(hints.dependencies or {}), *(name for group in groups for name in group)}


def _order_sub_columns(
    source: RuleSource,
    rules: CellRules,
    leading_indices: list[int],
    other_indices: list[int],
    lookups: list[FunctionalDependency],
) -> list[int]:
    """Put the sub-columns with the fewest choices before `other_indices`, so that these can adapt to them."""
    lookup_keys = {lookup.dependent_index: lookup.key_index for lookup in lookups}
    predecessors: dict[int | None, list[int]] = {rule.end_index: [rule.start_index] for rule in rules.intervals}
    if rules.period and source.time_index not in (None, rules.period.index):
        predecessors.setdefault(source.time_index, []).insert(0, rules.period.index)
    for rule in rules.pair_dependencies:
        key_indices = [key.sub_column_index for key in rule.keys if not key.table_name]
        predecessors.setdefault(rule.index, []).extend(lookup_keys.get(index, index) for index in key_indices)
    order: dict[int, None] = {}
    sampled_indices = {*leading_indices, *other_indices}

    def append_index(index: int, path: list[int]) -> None:
        if index in path:
            raise build_hint_error("dependencies", [source.columns[i].name for i in path], "they depend on each other")
        if index in sampled_indices and index not in order:
            for predecessor in predecessors.get(index, []):
                append_index(predecessor, [*path, index])
            order[index] = None

    restricted_indices = [rule.index for rule in rules.state_machines] + [
        rule.index for rule in rules.pair_dependencies
    ]
    for index in (*leading_indices, *restricted_indices, *other_indices):
        append_index(index, [])
    return list(order)
