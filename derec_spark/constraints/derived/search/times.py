"""Proposes date parts, durations, ages, and times that follow from other times."""

from collections.abc import Iterator
from itertools import chain, permutations

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.comparison import Target
from derec_spark.constraints.derived.formulas import quote_column
from derec_spark.constraints.derived.search.arithmetic import CORRELATION_ROW_COUNT, MIN_RATE_CORRELATION, propose_rates
from derec_spark.constraints.derived.search.candidates import Candidate, Family, find_mode, fit_rounding, format_number
from derec_spark.constraints.derived.search.probe import Probe, get_screen_tolerances, select_best
from derec_spark.constraints.derived.time_functions import UNIT_MICROSECONDS
from derec_spark.constraints.derived.values import get_time_zone, to_microseconds, to_numbers

MAX_TIME_OPERANDS = 8
MAX_INTERVALS = 6
MAX_CANDIDATES = 6
_EPOCH = "timestamp('1970-01-01')"
PART_TEMPLATES = (
    *(f"{field}({{t}})" for field in ("year", "quarter", "month", "day", "weekday", "day_of_year", "iso_week")),
    *(f"{field}({{t}})" for field in ("iso_year", "hour", "minute", "second")),
    "(weekday({t}) + 1) % 7",
    "(weekday({t}) >= 5)",
    "(weekday({t}) < 5)",
    "(day_of_year({t}) + 6) // 7",
    "(day_of_year({t}) + 6 - weekday({t})) // 7",
    "(day_of_year({t}) + 6 - (weekday({t}) + 1) % 7) // 7",
    "(hour({t}) * 60 + minute({t}))",
    "(hour({t}) * 100 + minute({t}))",
    "(year({t}) * 12 + month({t}))",
    "(year({t}) * 100 + month({t}))",
    "(iso_year({t}) * 100 + iso_week({t}))",
    "(year({t}) * 10000 + month({t}) * 100 + day({t}))",
    f"days_between({_EPOCH}, date({{t}}))",
    f"seconds_between({_EPOCH}, {{t}})",
)
DURATION_TEMPLATES = (
    *(f"{unit}_between({{start}}, {{end}})" for unit in (*UNIT_MICROSECONDS, "years", "months")),
    "days_between(date({start}), date({end}))",
    "days_between({start}, {end}) / 365.25",
    "days_between({start}, {end}) / 365",
    "(year({end}) - year({start}))",
    "((year({end}) - year({start})) * 12 + month({end}) - month({start}))",
)
TRUNCATION_TEMPLATES = (
    "{t}",
    "date({t})",
    *(f"truncate({{t}}, {unit!r})" for unit in ("minute", "hour", "week", "month", "quarter", "year")),
)
TEXT_PATTERNS = "%A", "%a", "%B", "%b", "%Y", "%m", "%Y-%m", "%Y%m", "%Y-%m-%d", "%G-W%V", "%H:%M", "%H:%M:%S"


class TimeSearch:
    def __init__(self, probe: Probe, order_term: str | None) -> None:
        """`order_term` is the time column that orders the rows."""
        self.probe, self.order_term = probe, order_term

    def propose_numbers(self, target: Target, has_many_values: bool) -> Iterator[Candidate]:
        probe, times = self.probe, self._select_times(target)
        rows = probe.select_rows(target.is_informative)
        many_rows = probe.select_rows(target.is_informative, CORRELATION_ROW_COUNT)
        term_lists = [[template.format(t=time) for template in PART_TEMPLATES] for time in times]
        for start, end in self._select_intervals(target, times, many_rows):
            term_lists.append([template.format(start=start, end=end) for template in DURATION_TEMPLATES])
        for matrix in map(probe.build_matrix, term_lists):
            hit_counts = _count_shifted_hits(target, matrix.values[:, rows], rows)
            for index in select_best(hit_counts, len(rows), MAX_CANDIDATES):
                yield Candidate(target.name, fit_rounding(target, matrix.terms[index], allows_offset=True), Family.TIME)
            if has_many_values:
                for formula in propose_rates(target, matrix, matrix.compute_correlations(target, many_rows)):
                    yield Candidate(target.name, formula, Family.RATE)

    def _select_intervals(self, target: Target, times: list[str], rows: np.ndarray) -> list[tuple[str, str]]:
        """Return the pairs (start, end) whose duration is most correlated with `target` in `rows`."""
        pairs = list(permutations(times, 2))
        if order_by := self.order_term:
            first, last = (f"{function}({order_by}, per='subject')" for function in ("min", "max"))
            pairs.append((first, last))
            if order_by in times:
                pairs += [(first, order_by), (order_by, last), (f"previous({order_by}, order_by={order_by})", order_by)]
        if not pairs:
            return []
        values = {term: self.probe.build_matrix([term]).values[0, rows] for term in set(chain(*pairs))}
        durations = np.nan_to_num([values[end] - values[start] for start, end in pairs])
        ranks = (
            np.vstack([target.get_numbers()[rows], durations]).argsort(kind="stable").argsort() - (len(rows) - 1) / 2
        )
        correlations = ranks[1:] @ ranks[0] / (ranks[0] @ ranks[0])
        best_indices = np.argsort(-correlations, kind="stable")[:MAX_INTERVALS]
        return [pairs[index] for index in best_indices if correlations[index] >= MIN_RATE_CORRELATION]

    def propose_times(self, target: Target) -> Iterator[Candidate]:
        probe, times = self.probe, self._select_times(target)
        extremes = [
            f"{function}({time}, per={per!r})"
            for per in probe.list_constant_levels(target)
            for time in self._select_nearest(probe.time_terms, target)
            if not probe.is_constant(time, per)
            for function in ("min", "max")
        ]
        terms = [template.format(t=time) for template in TRUNCATION_TEMPLATES for time in (*times, *extremes)]
        matrix, rows = probe.build_matrix(probe.filter_usable(terms, target)), probe.select_rows(target.is_informative)
        residuals = to_microseconds(target.column, is_local=True)[rows] - matrix.values[:, rows]
        offsets = np.array([find_mode(row) for row in residuals])
        hit_counts = (residuals == offsets[:, None]).sum(axis=1)
        for index in select_best(hit_counts, len(rows), MAX_CANDIDATES):
            formula, offset = matrix.terms[index], offsets[index]
            if offset:
                units = (unit for unit, length in UNIT_MICROSECONDS.items() if offset % length == 0 and unit != "weeks")
                unit = next(units, "milliseconds")
                formula = f"add_{unit}({formula}, {format_number(offset / UNIT_MICROSECONDS[unit])})"
            yield Candidate(target.name, formula, Family.TIME)
        for time in times:
            months = to_numbers(probe.evaluate(f"months_between({time}, {quote_column(target.name)})"))[rows]
            if (count := find_mode(months)) and np.mean(months == count) > 0.5:
                yield Candidate(target.name, f"add_months({time}, {format_number(count)})", Family.TIME)

    def list_label_terms(self, target: Target) -> list[str]:
        """Return the functions of times that can equal `target`, which has strings or booleans."""
        if pa.types.is_boolean(target.column.type):
            templates = ["weekday({t}) >= 5", "weekday({t}) < 5"]
        else:
            templates = [f"format({{t}}, {pattern!r})" for pattern in TEXT_PATTERNS]
        return [template.format(t=time) for time in self._select_times(target) for template in templates]

    def _select_nearest(self, terms: list[str], target: Target) -> list[str]:
        """Return the order column and the `terms` that are nearest to `target` in the schema."""
        own_time = self.probe.times_by_term.get(quote_column(target.name))
        terms = [term for term in terms if term != own_time]
        distances = np.where(
            [term == self.order_term for term in terms], -1, self.probe.get_distances(terms, target.name)
        )
        return [terms[index] for index in np.sort(np.argsort(distances, kind="stable")[:MAX_TIME_OPERANDS])]

    def _select_times(self, target: Target) -> list[str]:
        """Return the times that are tried as operands of `target`. A time with a zone is also tried in UTC."""
        terms = self._select_nearest(self.probe.filter_usable(self.probe.time_terms, target), target)
        zoned_terms = [term for term in terms if get_time_zone(self.probe.evaluate(term)) not in (None, "UTC")]
        return [*terms, *(f"in_zone({term}, 'UTC')" for term in zoned_terms[:2])]


def _count_shifted_hits(target: Target, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return for each term of `values` how many `rows` of `target` it fits, as it is or with a constant offset."""
    residuals, tolerances = target.get_numbers()[rows] - values, get_screen_tolerances(target, rows)
    offsets = np.rint(np.sort(residuals, axis=1)[:, len(rows) // 2, None])
    # The offset is fitted to these rows, so a shifted term needs more hits.
    shifted_counts = (np.abs(residuals - offsets) <= tolerances).sum(axis=1) - 2
    is_varying = np.ptp(np.nan_to_num(values), axis=1) >= target.step
    return np.maximum((np.abs(residuals) <= tolerances).sum(axis=1), shifted_counts * is_varying)
