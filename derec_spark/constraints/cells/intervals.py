"""Finds pairs of start and end columns whose intervals do not overlap within a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import Evidence, TestedRule, build_hint_error, count_expected_violations
from derec_spark.constraints.cells.periods import FixedPeriod
from derec_spark.constraints.cells.source import RuleSource, Scope, Sequences, SourceColumn
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.protection import compute_protected_range, has_min_subjects

SCREENING_ROW_COUNT = 2000


@dataclass(frozen=True, kw_only=True)
class DisjointIntervals(TestedRule):
    """Each interval starts at or after the end of the previous one. The start is sampled before the end."""

    start_index: int
    end_index: int
    scope: Scope
    has_positive_gaps: bool
    """Whether an interval never starts exactly at the previous end."""
    fixed_gap: float | None
    """The time from each end to the next start if it is constant, as in a history of contiguous versions."""
    min_duration: float
    """The time that sampling reserves for each later interval. If it is positive, no interval is empty."""
    is_only_last_open: bool
    """Whether only the last interval of a sequence may have a null end."""
    period: FixedPeriod | None = None
    """The period of the starts, if they have one."""

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        position, quantize_values = context.positions[self.scope], domain.sub_column.quantize_values
        latest_starts, latest_ends = self._get_latest_times(context, position.remaining_counts).T
        if domain.index == self.start_index:
            previous_ends = np.where(position.is_first, np.nan, context.get_values(self.end_index, is_previous=True))
            domain.low = np.fmax(domain.low, _get_least_above(quantize_values(previous_ends), self.has_positive_gaps))
            domain.reduce_high(np.floor(quantize_values(latest_starts)))
            if self.fixed_gap is not None:
                starts = quantize_values(previous_ends + self.fixed_gap)
                domain.fix_values(starts == np.rint(starts), starts)
            return
        starts = quantize_values(context.get_values(self.start_index))
        domain.low = np.fmax(domain.low, _get_least_above(starts, self.min_duration > 0))
        limits = np.floor(quantize_values(latest_ends))
        if self.period:
            next_starts = quantize_values(self.period.get_next_times(context) - (self.fixed_gap or 0))
            if self.fixed_gap is not None:
                domain.fix_values(next_starts == np.rint(next_starts), next_starts)
            limits = -_get_least_above(-next_starts, self.has_positive_gaps and self.fixed_gap is None)
        domain.reduce_high(np.where(position.remaining_counts > 1, limits, np.nan))
        if self.is_only_last_open:
            domain.forbid_null(position.remaining_counts > 1)

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        start, end = self.columns
        return self.build_summary("intervals", [[start, end]], f"the intervals from {start} to {end} do not overlap")

    def _get_latest_times(self, context: CellContext, remaining_counts: np.ndarray) -> np.ndarray:
        """Return the latest start and end that leave a value in each column's range for all later intervals."""
        start_grid, end_grid = context.grids[self.start_index], context.grids[self.end_index]
        limits: list[tuple[float, float]] = context.get_state((self.start_index, self.end_index, "limits"), list)
        while len(limits) < remaining_counts.max():
            next_start = limits[-1][0] - (self.fixed_gap or 0) if limits else np.inf
            end = end_grid.round_number_down(next_start, self.has_positive_gaps and self.fixed_gap is None)
            limits.append((start_grid.round_number_down(end - self.min_duration), end))
        counts, count_indices = np.unique(remaining_counts, return_inverse=True)
        # Minus infinity means that the intervals cannot fit. Any time below the ranges has the same effect.
        return np.array([limits[count - 1] for count in counts]).clip(min=-(2.0**60))[count_indices]


def find_intervals(source: RuleSource, declared_pairs: Sequence[tuple[str, str]] | None) -> list[DisjointIntervals]:
    """Return the `declared_pairs` of starts and ends, or infer the pairs that the time column is part of."""
    if source.is_parent:
        return []
    if declared_pairs is not None:
        resolved = (source.resolve_sequence_hint("intervals", list(pair)) for pair in declared_pairs)
        return [_fit_declared_intervals(source, columns) for columns in resolved if columns]
    if source.time_index is None or source.time_index in source.unsampled_indices:
        return []
    time_column = source.columns[source.time_index]
    columns = [column for column in source.sampled_columns if column.sub_column.unit == time_column.sub_column.unit]

    def infer_rule(start: SourceColumn, end: SourceColumn) -> DisjointIntervals | None:
        is_reversed = start.values[:SCREENING_ROW_COUNT] > end.values[:SCREENING_ROW_COUNT]
        if start is end or has_min_subjects(is_reversed, source.subject_indices[:SCREENING_ROW_COUNT]):
            return None
        for sequences in source.sequences:
            rule, expected_count = _fit_intervals(start, end, sequences)
            if rule.evidence and rule.evidence.is_significant(expected_count, 2 * len(columns)):
                return rule
        return None

    starts = [column for column in columns if infer_rule(column, time_column)]
    start = min(starts, key=lambda column: np.nanmean(column.values - time_column.values), default=time_column)
    return [rule for column in columns if (rule := infer_rule(start, column))]


def _fit_declared_intervals(source: RuleSource, columns: list[SourceColumn]) -> DisjointIntervals:
    (start, end), names = columns, [column.name for column in columns]
    if any(map(source.is_inherited, columns)):
        raise build_hint_error("intervals", names, "only one of the columns is constant within an entity")
    if start is end or not start.sub_column.is_ordered or start.sub_column.unit != end.sub_column.unit:
        raise build_hint_error("intervals", names, "the start and the end must be two times or two numbers")
    if not source.sequences:
        raise build_hint_error("intervals", names, "no time column orders the rows. Set `time` to the start column")
    rules = [_fit_intervals(start, end, sequences)[0] for sequences in source.sequences]
    rule = min(rules, key=lambda rule: rule.evidence.violating_row_count if rule.evidence else 0)
    assert rule.evidence is not None
    rule.evidence.validate_hint("intervals")
    return rule


def _fit_intervals(start: SourceColumn, end: SourceColumn, sequences: Sequences) -> tuple[DisjointIntervals, float]:
    """Return the rule with its evidence, and the expected violations if the starts were a Poisson process."""
    starts, ends = start.values, end.values
    subject_indices, tolerance = sequences.subject_indices, 0.25 / max(start.sub_column.scale, end.sub_column.scale)
    durations, gaps = ends - starts, starts - sequences.shift_values(ends)
    is_tested, has_duration = ~np.isnan(gaps), ~np.isnan(durations)
    is_violated = (gaps < -tolerance) | (durations < -tolerance)
    is_counted = is_tested | is_violated
    evidence = Evidence.from_violations([start.name, end.name], is_violated[is_counted], subject_indices[is_counted])
    previous_durations = np.nan_to_num(sequences.shift_values(durations)[is_tested]).clip(min=0)
    mean_spacing = max((previous_durations + gaps[is_tested]).sum() / max(is_tested.sum(), 1), tolerance)
    expected_count = count_expected_violations(
        -np.expm1(-previous_durations / mean_spacing), subject_indices[is_tested]
    )
    min_duration, fixed_gap = 0.0, None
    if has_min_subjects(has_duration, subject_indices):
        shortest, _ = compute_protected_range(durations[has_duration], subject_indices[has_duration])
        # Rounding down to a power of 2 hides the exact duration of one subject.
        min_duration = float(2 ** np.floor(np.log2(shortest))) if shortest > tolerance else 0.0
    if is_tested.any():
        median_gap = float(np.quantile(gaps[is_tested], 0.5, method="lower").round(6))
        is_other_gap = np.abs(gaps[is_tested] - median_gap) > tolerance
        if Evidence.from_violations([], is_other_gap, subject_indices[is_tested]).has_few_exceptions:
            fixed_gap = median_gap
    is_open = np.isnan(end.quantized_values) & ~sequences.is_last & ~sequences.is_displaced
    rule = DisjointIntervals(
        start_index=start.index,
        end_index=end.index,
        scope=sequences.scope,
        has_positive_gaps=not has_min_subjects(np.abs(gaps) < tolerance, subject_indices),
        fixed_gap=fixed_gap,
        min_duration=min_duration,
        is_only_last_open=not has_min_subjects(is_open, subject_indices),
        evidence=evidence,
    )
    return rule, expected_count


def _get_least_above(limits: np.ndarray, is_strict: bool) -> np.ndarray:
    return np.floor(limits) + 1 if is_strict else np.ceil(limits)
