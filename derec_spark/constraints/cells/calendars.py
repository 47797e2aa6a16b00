"""Finds the hours and weekdays in which a time column has no events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import (
    Evidence,
    TestedRule,
    build_hint_error,
    count_expected_violations,
    count_subjects,
)
from derec_spark.constraints.cells.source import RuleSource, SourceColumn
from derec_spark.constraints.cells.value_grid import PeriodicSlots
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

SECONDS_PER_HOUR, SECONDS_PER_DAY = 3600, 86_400
WEEKDAY_NAMES = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")
"""In the order of the days since 1970-01-01."""
MIN_SPAN_DAYS_FOR_HOURS, MIN_SPAN_DAYS_FOR_WEEKDAYS = 2, 14


@dataclass(frozen=True, kw_only=True)
class EventCalendar(TestedRule):
    index: int
    slots_per_day: int
    """24, or 1 for dates."""
    closed_slots: list[int]
    """The slots of the week without events, counted from Thursday at midnight."""

    def build_slots(self, steps_per_second: float = 1.0) -> PeriodicSlots:
        is_open = np.ones(7 * self.slots_per_day, bool)
        is_open[self.closed_slots] = False
        return PeriodicSlots(round(SECONDS_PER_DAY / self.slots_per_day * steps_per_second), is_open)

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        # A discrete sub-column has no slots in its grid: all of its values are common, so none is in a closed slot.
        if slots := domain.grid.slots:
            domain.level_masks.append(domain.grid.is_level_nonempty)
            domain.value_filters.append(lambda _, quantized_values: slots.contains(quantized_values))

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        is_closed = ~self.build_slots().is_open.reshape(7, -1)
        is_day_closed, is_hour_closed = is_closed.all(1), is_closed.all(0)
        parts = [f"on {WEEKDAY_NAMES[day]}" for day in np.flatnonzero(is_day_closed)]
        parts += _describe_hours(is_hour_closed)
        for day in np.flatnonzero(~is_day_closed):
            parts += [f"on {WEEKDAY_NAMES[day]} {hours}" for hours in _describe_hours(is_closed[day] & ~is_hour_closed)]
        description = f"{self.columns[0]} is never {', '.join(parts)}"
        return self.build_summary("calendar_columns", self.columns, description)


def find_calendars(source: RuleSource, declared_names: Sequence[str] | None) -> list[EventCalendar]:
    """Return the calendars of the columns `declared_names`, or those of all time columns if it is None."""
    if declared_names is None:
        columns = [column for column in source.sampled_columns if _count_slots_per_day(column.sub_column)]
    else:
        resolved = (source.resolve_hint("calendar_columns", [name]) for name in declared_names)
        columns = [hint_columns[0] for hint_columns in resolved if hint_columns]
    calendars = []
    for column in columns:
        if not _count_slots_per_day(column.sub_column):
            raise build_hint_error("calendar_columns", [column.name], "the column must hold dates or timestamps")
        if calendar := _fit_calendar(column, source.subject_indices, is_declared=declared_names is not None):
            calendars.append(calendar)
    return calendars


def round_seconds(seconds: np.ndarray) -> np.ndarray:
    """Remove the error of dequantization from whole `seconds`, so that the start of a slot stays in that slot."""
    return np.where(np.abs(seconds - np.rint(seconds)) <= 2 * np.spacing(np.abs(seconds)), np.rint(seconds), seconds)


def _count_slots_per_day(sub_column: SubColumn) -> int:
    """Return 24 if the quantization step divides an hour, 1 if it is a day, and otherwise 0."""
    if sub_column.unit != "time":
        return 0
    steps_per_hour = sub_column.scale * SECONDS_PER_HOUR
    return 24 if steps_per_hour > 0.99 else int(np.isclose(24 * steps_per_hour, 1))


def _fit_calendar(column: SourceColumn, subject_indices: np.ndarray, is_declared: bool) -> EventCalendar | None:
    """Close the weekdays, then the hours of every day, then the hours of single weekdays, that have no events."""
    slots_per_day, is_known = _count_slots_per_day(column.sub_column), ~np.isnan(column.values)
    subject_indices, slot_count = subject_indices[is_known], 7 * slots_per_day
    if count_subjects(subject_indices) < MIN_SUBJECTS:
        return None
    seconds = round_seconds(column.values[is_known])
    slots = (seconds // (SECONDS_PER_DAY // slots_per_day) % slot_count).astype(int)
    bounds = column.sub_column.lower_bounds[0], column.sub_column.upper_bounds[-1]
    span_days = np.ptp(column.sub_column.dequantize_values(np.array(bounds))) / SECONDS_PER_DAY
    is_closed = np.zeros((7, slots_per_day), bool)
    days, hours = np.divmod(slots, slots_per_day)
    if is_declared or span_days >= MIN_SPAN_DAYS_FOR_WEEKDAYS:
        is_closed |= _find_closed_slots(days, subject_indices, np.ones(7), is_declared)[:, None]
    if slots_per_day > 1 and (is_declared or span_days >= MIN_SPAN_DAYS_FOR_HOURS):
        is_closed |= _find_closed_slots(hours, subject_indices, np.ones(slots_per_day), is_declared)
    if slots_per_day > 1 and span_days >= MIN_SPAN_DAYS_FOR_WEEKDAYS:
        hour_weights = count_distinct_subjects(hours, subject_indices, slots_per_day)
        for day in np.flatnonzero(~is_closed.all(1)):
            is_on_day = days == day
            is_closed[day] |= _find_closed_slots(hours[is_on_day], subject_indices[is_on_day], hour_weights, False)
    if not is_closed.any() or is_closed.all():
        return None
    evidence = Evidence.from_violations([column.name], is_closed.ravel()[slots], subject_indices)
    closed_slots = np.flatnonzero(is_closed).tolist()
    return EventCalendar(index=column.index, slots_per_day=slots_per_day, closed_slots=closed_slots, evidence=evidence)


def _find_closed_slots(
    slots: np.ndarray, subject_indices: np.ndarray, null_weights: np.ndarray, is_declared: bool
) -> np.ndarray:
    """Mark the runs of cyclic `slots` that have fewer than MIN_SUBJECTS subjects in total.

    Unless `is_declared`, a run must have significantly fewer subjects than it would with the slot frequencies
    `null_weights`.
    """
    slot_count = len(null_weights)
    # A subject that repeats a slot, such as a weekly appointment, counts as one trial.
    subject_indices, slots = np.divmod(np.unique(subject_indices * slot_count + slots), slot_count)
    is_closed = np.zeros(slot_count, bool)
    for run in _iter_cyclic_runs(np.bincount(slots, minlength=slot_count) < MIN_SUBJECTS):
        for candidate in (run, run[1:], run[:-1], run[1:-1]):
            evidence = Evidence.from_violations([], np.isin(slots, candidate), subject_indices)
            probabilities = np.full(len(slots), null_weights[candidate].sum() / null_weights.sum())
            if evidence.is_significant(count_expected_violations(probabilities, subject_indices), slot_count) or (
                is_declared and evidence.violating_subject_count < MIN_SUBJECTS
            ):
                is_closed[candidate] = True
                break
    return is_closed


def _iter_cyclic_runs(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of each run of True in the cyclic `mask`. Yield nothing if `mask` is all True."""
    for start in np.flatnonzero(mask & ~np.roll(mask, 1)):
        yield (start + np.arange(np.roll(mask, -start).argmin())) % len(mask)


def _describe_hours(is_closed: np.ndarray) -> list[str]:
    return [f"from {run[0]:02}:00 to {run[-1]:02}:59" for run in _iter_cyclic_runs(is_closed)]
