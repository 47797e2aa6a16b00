"""Finds a fixed period between consecutive rows: a number of seconds, or of calendar months."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from derec_spark.constraints.cells.calendars import SECONDS_PER_DAY, EventCalendar, round_seconds
from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import Evidence, TestedRule, build_hint_error
from derec_spark.constraints.cells.source import RuleSource, Scope, Sequences, SourceColumn
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn

MonthMode = Literal["first_day", "previous_day", "month_end"]
"""The day of the month that follows a short month.

It is the day of the sequence's first row, that of the previous row, or like "first_day" except that a sequence that
starts at the end of a month stays at month ends.
"""
MONTH_MODES: tuple[MonthMode, ...] = ("first_day", "previous_day", "month_end")
StartDays = Literal["any", "up_to_28", "month_start", "month_end"]
SECONDS_PER_MONTH = 2_629_746
SECONDS_BY_UNIT = {"week": 7 * SECONDS_PER_DAY, "day": SECONDS_PER_DAY, "hour": 3600, "minute": 60, "second": 1}
MONTHS_BY_UNIT = {"year": 12, "quarter": 3, "month": 1}
MIN_TESTED_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class FixedPeriod(TestedRule):
    """Each row of a sequence follows the previous one by `length`."""

    index: int
    scope: Scope
    length: float
    """In months if `month_mode` is set, and otherwise in the unit of the sub-column."""
    month_mode: MonthMode | None = None
    start_days: StartDays = "any"
    """The days of the month on which a sequence with a `month_mode` begins."""
    calendar: EventCalendar | None = None
    """If set, the sequence skips the closed slots, as a series of business days does."""

    def advance_times(self, times: np.ndarray, first_times: np.ndarray) -> np.ndarray:
        """Return the successor of each of `times`, in sequences that begin at `first_times`."""
        if self.month_mode:
            anchors = times if self.month_mode == "previous_day" else first_times
            return _add_months(times, int(self.length), anchors, self.month_mode == "month_end")
        times = times + self.length
        return _skip_closed_slots(times, self.length, self.calendar) if self.calendar else times

    def get_next_times(self, context: CellContext) -> np.ndarray:
        """Return the time of the row after the current one, whose time must be decoded."""
        return self.advance_times(context.get_values(self.index), self._get_first_times(context))

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        position, sub_column = context.positions[self.scope], domain.sub_column
        previous_times = np.where(position.is_first, np.nan, context.get_values(self.index, is_previous=True))
        next_values = sub_column.quantize_values(self.advance_times(previous_times, self._get_first_times(context)))
        domain.fix_values(_is_representable(next_values, sub_column), np.rint(next_values))
        if not (is_first := np.isnan(previous_times)).any():
            return
        counts = np.where(is_first, position.remaining_counts, 1)
        last_values = domain.high.clip(sub_column.lower_bounds[0], sub_column.upper_bounds[-1])
        first_times = self._subtract_periods(sub_column.dequantize_values(last_values), counts - 1)
        if self.start_days != "any" and sub_column.support is None:
            domain.value_filters.append(lambda _, values: _is_start_day(values / sub_column.scale, self.start_days))
        domain.reduce_high(np.floor(sub_column.quantize_values(first_times)))
        if sub_column.support is not None:
            # Only common values can be sampled, so the first time must begin a long enough chain of them.
            lengths = context.get_state((self.index, "chains"), lambda: self._compute_chain_lengths(sub_column))
            counts = counts.clip(max=lengths.max())
            level_lengths = np.append(np.maximum.reduceat(lengths, sub_column.lower_bounds.astype(int)), 1)
            domain.level_masks.append(level_lengths >= counts[:, None])
            domain.value_filters.append(lambda indices, values: lengths[values.astype(int)] >= counts[indices])

    def record_cell(self, context: CellContext) -> None:
        first_times, is_first = self._get_first_times(context), context.positions[self.scope].is_first
        first_times[is_first] = context.get_values(self.index)[is_first]

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        text = self._format_length(table.sub_columns[self.index])
        description = f"consecutive values of {self.columns[0]} are {text} apart"
        return self.build_summary(
            "period", text, description + ", except for closed hours and days" * bool(self.calendar)
        )

    def _get_first_times(self, context: CellContext) -> np.ndarray:
        row_count = len(context.rows.subject_indices)
        return context.get_state((self.index, "first times"), lambda: np.full(row_count, np.nan))[:row_count]

    def _subtract_periods(self, times: np.ndarray, counts: np.ndarray) -> np.ndarray:
        if self.month_mode:
            return _add_months(times, -int(self.length) * counts, times, keeps_month_end=True)
        if self.calendar is None:
            return times - self.length * counts
        for step in range(counts.max()):
            times = np.where(counts > step, _skip_closed_slots(times - self.length, -self.length, self.calendar), times)
        return times

    def _compute_chain_lengths(self, sub_column: SubColumn) -> np.ndarray:
        """Return, for each value of the support, the length of the longest sequence of such values that it begins."""
        assert sub_column.support is not None
        first_times = times = sub_column.support / sub_column.scale
        lengths, indices = np.ones(len(times), int), np.arange(len(times))
        while len(indices):
            times = self.advance_times(times, first_times[indices])
            next_values = sub_column.quantize_values(times)
            is_continued = _is_representable(next_values, sub_column)
            times, indices = times[is_continued], indices[is_continued]
            if self.month_mode is None:
                # The successor does not depend on the first time, so one backward pass gives all lengths.
                for index, successor in zip(indices[::-1], next_values[is_continued].astype(int)[::-1], strict=True):
                    lengths[index] += lengths[successor]
                break
            lengths[indices] += 1
        return lengths

    def _format_length(self, sub_column: SubColumn) -> str:
        if not sub_column.unit.startswith("time"):
            return f"{self.length:.12g}"
        is_monthly = self.month_mode or _has_month_steps(sub_column)
        length = self.length / SECONDS_PER_MONTH if _has_month_steps(sub_column) else self.length
        unit_lengths = {"year": 12, "month": 1} if is_monthly else SECONDS_BY_UNIT
        unit = next((unit for unit, size in unit_lengths.items() if round(length, 6) % size == 0), "second")
        count = length / unit_lengths[unit]
        return f"{count:.12g} {unit}{'s' * (round(count, 6) != 1)}"


def find_period(
    source: RuleSource, declared: str | None, calendars: list[EventCalendar], interval_indices: list[tuple[int, int]]
) -> FixedPeriod | None:
    """Return the `declared` period or an inferred one, for the first column that has it.

    The candidates are the starts in `interval_indices`, the time column, and the other times without nulls. The end of
    an interval is not one, because it must adapt to its start.
    """
    if declared == "" or source.is_parent or source.is_time_in_entity:
        return None
    if source.time_index is None:
        if declared and not source.is_entity_table:
            raise build_hint_error("period", [], "no time column orders the rows of the log")
        return None
    indices = [*(start for start, _ in interval_indices), source.time_index]
    if declared is None or source.columns[source.time_index].sub_column.unit == "time":
        indices += [
            column.index
            for column in source.sampled_columns
            if column.sub_column.unit == "time" and not column.sub_column.nullable
        ]
    calendars_by_index, end_indices = {rule.index: rule for rule in calendars}, {end for _, end in interval_indices}
    rejected: list[Evidence] = []
    for index in (index for index in dict.fromkeys(indices) if index not in end_indices):
        for sequences in source.sequences:
            for period in _test_periods(source.columns[index], sequences, declared, calendars_by_index.get(index)):
                evidence = period.evidence
                assert evidence is not None
                is_supported = evidence.has_few_exceptions and evidence.row_count >= MIN_TESTED_ROWS
                if is_supported if declared is None else evidence.row_count and not evidence.violating_row_count:
                    return period
                rejected.append(evidence)
    if declared is not None and rejected:
        min(rejected, key=lambda evidence: evidence.violating_row_count or np.inf).validate_hint("period")
    return None


def _test_periods(
    column: SourceColumn, sequences: Sequences, declared: str | None, calendar: EventCalendar | None
) -> list[FixedPeriod]:
    """Return the candidate periods of `column`, best first, each with its evidence."""
    sub_column, times = column.sub_column, column.values
    previous_times = sequences.shift_values(times)
    is_tested = ~np.isnan(times + previous_times)
    first_times = times[sequences.is_first][np.cumsum(sequences.is_first) - 1][is_tested]
    times, previous_times = times[is_tested], previous_times[is_tested]
    if declared is not None:
        length, month_count = _parse_period(declared, column)
    elif len(times):
        median_gap = np.quantile(times - previous_times, 0.5, method="lower")
        length, month_count = (
            np.rint(median_gap * sub_column.scale) / sub_column.scale,
            round(median_gap / SECONDS_PER_MONTH),
        )
    else:
        return []
    template = FixedPeriod(index=column.index, scope=sequences.scope, length=float(length))
    periods = [template, *([replace(template, calendar=calendar)] if calendar else [])] if length > 0 else []
    if month_count > 0 and sub_column.unit == "time" and not _has_month_steps(sub_column):
        periods += [replace(template, length=month_count, month_mode=mode) for mode in MONTH_MODES]
    subject_indices, tested_periods = sequences.subject_indices[is_tested], []
    for period in periods:
        is_violated = np.abs(period.advance_times(previous_times, first_times) - times) * sub_column.scale > 0.5
        mismatch_count = is_violated.sum()
        if period.month_mode:
            # The modes differ only around short months. The best one is kept even if it misses some of those rows.
            is_violated &= ~_is_same_day_if_clipped(times, previous_times, month_count)
            period = replace(period, start_days=_find_start_days(previous_times, subject_indices))
        evidence = Evidence.from_violations([column.name], is_violated, subject_indices)
        tested_periods.append((mismatch_count, replace(period, evidence=evidence)))
    return [period for _, period in sorted(tested_periods, key=lambda entry: entry[0])]


def _find_start_days(times: np.ndarray, subject_indices: np.ndarray) -> StartDays:
    for start_days in ("month_end", "month_start", "up_to_28"):
        if Evidence.from_violations([], ~_is_start_day(times, start_days), subject_indices).has_few_exceptions:
            return start_days
    return "any"


def _is_start_day(times: np.ndarray, start_days: StartDays) -> np.ndarray:
    months, days = _split_months(times)
    if start_days == "month_end":
        return days == _get_last_days(months)
    return days < (1 if start_days == "month_start" else 28)


def _parse_period(text: str, column: SourceColumn) -> tuple[float, int]:
    """Return `text` as a length in the unit of `column`, and as a number of months. One of the two is 0."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*?)s?\s*", text.lower())
    count, unit = (float(match[1]), match[2]) if match else (0.0, "")
    is_time = column.sub_column.unit.startswith("time")
    if count > 0 and is_time and unit in MONTHS_BY_UNIT and count.is_integer():
        month_count = int(count) * MONTHS_BY_UNIT[unit]
        if _has_month_steps(column.sub_column):
            return month_count * SECONDS_PER_MONTH, 0
        if column.sub_column.unit == "time":
            return 0, month_count
    if count > 0 and (unit in SECONDS_BY_UNIT if is_time else not unit):
        return count * SECONDS_BY_UNIT.get(unit, 1), 0
    units = ", ".join([*MONTHS_BY_UNIT, *SECONDS_BY_UNIT])
    expected = f"a positive count and one of the units {units}" if is_time else "a positive number without a unit"
    raise build_hint_error("period", [column.name], f"it must be {expected}")


def _has_month_steps(sub_column: SubColumn) -> bool:
    """Return whether the quantized values count months, as those of the text "2025-03" do."""
    return sub_column.unit == "time" and round(1 / sub_column.scale) == SECONDS_PER_MONTH


def _is_representable(quantized_values: np.ndarray, sub_column: SubColumn) -> np.ndarray:
    """A continuous sub-column can represent any time, even outside its range. A discrete one has only its support."""
    if sub_column.support is None:
        return ~np.isnan(quantized_values)
    return quantized_values == np.rint(quantized_values)


def _skip_closed_slots(times: np.ndarray, step: float, calendar: EventCalendar) -> np.ndarray:
    """Move each of `times` by the least multiple of `step` that leaves the closed slots of `calendar`."""
    slots, times = calendar.build_slots(), round_seconds(times)
    for _ in slots.is_open:
        limits = slots.round_up(times) if step > 0 else np.minimum(times, slots.round_down(np.floor(times)) + 0.999)
        step_counts = np.ceil(np.nan_to_num((limits - times) / step)) * ~slots.contains(times)
        if not step_counts.any():
            break
        times = times + step * step_counts
    return times


def _split_months(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the month and the zero-based day of the month of `times`, in seconds since 1970. NaN counts as 0."""
    dates = (round_seconds(np.nan_to_num(times)) // SECONDS_PER_DAY).astype(np.int64).astype("M8[D]")
    months = dates.astype("M8[M]")
    return months, (dates - months.astype("M8[D]")).astype(np.int64)


def _get_last_days(months: np.ndarray) -> np.ndarray:
    return ((months + np.timedelta64(1, "M")).astype("M8[D]") - months.astype("M8[D]")).astype(np.int64) - 1


def _add_months(times: np.ndarray, counts: np.ndarray | int, anchors: np.ndarray, keeps_month_end: bool) -> np.ndarray:
    """Add `counts` months to `times`, and select the day of the month of `anchors`, or else the last day."""
    months, days = _split_months(times)
    anchor_months, anchor_days = _split_months(np.where(np.isnan(anchors), times, anchors))
    new_months = months + np.asarray(counts, np.int64).astype("m8[M]")
    if keeps_month_end:
        anchor_days = np.where(anchor_days == _get_last_days(anchor_months), 30, anchor_days)
    month_offsets = (new_months.astype("M8[D]") - months.astype("M8[D]")).astype(np.int64)
    return times + (month_offsets + np.minimum(anchor_days, _get_last_days(new_months)) - days) * SECONDS_PER_DAY


def _is_same_day_if_clipped(times: np.ndarray, previous_times: np.ndarray, month_count: int) -> np.ndarray:
    """Return whether some day of the month gives both times, as it does for a log that begins in a short month."""
    (months, days), (previous_months, previous_days) = _split_months(times), _split_months(previous_times)
    is_same_day = (days == previous_days) | np.where(
        days > previous_days, previous_days == _get_last_days(previous_months), days == _get_last_days(months)
    )
    is_same_time = np.rint(times - previous_times) % SECONDS_PER_DAY == 0
    return is_same_day & is_same_time & ((months - previous_months).astype(np.int64) == month_count)
