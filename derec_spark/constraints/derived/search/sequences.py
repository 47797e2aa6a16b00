"""Proposes row numbers and running totals."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.comparison import Target, compare_formula, encode_values
from derec_spark.constraints.derived.formulas import quote_column
from derec_spark.constraints.derived.search.arithmetic import format_template, match_template, rank_operands
from derec_spark.constraints.derived.search.candidates import Candidate, Family, add_offset, find_mode
from derec_spark.constraints.derived.search.probe import SCREEN_ROW_COUNT, Probe, select_best
from derec_spark.constraints.derived.values import MAX_DECIMALS, is_time, to_sort_keys
from derec_spark.constraints.derived.windows import Window, mark_run_starts
from derec_spark.encoding.columns.conversions import is_text_type
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

MAX_ORDER_COLUMNS = 3
"""The number of times, and of whole numbers, that are tried as the order of the rows."""
MAX_STEP_COUNT = 128
MAX_OPERANDS = 16
MAX_SIGN_CATEGORIES = 12


@dataclass(frozen=True)
class Steps:
    """Pairs of consecutive runs in one order. A run is the rows of a group that have the same order key."""

    order_by: str
    per: str
    sums: np.ndarray
    """The sum of each number in the earlier and in the later run: 2 by terms by steps."""
    changes: np.ndarray
    """The change of each number's maximum and of its minimum: 2 by terms by steps."""
    rows: np.ndarray
    """The first row of the earlier and of the later run: 2 by steps."""


class SequenceSearch:
    def __init__(self, probe: Probe) -> None:
        self.probe, self.numbers = probe, probe.build_matrix(probe.number_terms)

    @cached_property
    def order_terms(self) -> list[str]:
        """The columns that are likeliest to order the rows: the time column, then those with the fewest ties."""
        probe = self.probe
        times: dict[str, int] = {}
        counters: dict[str, int] = {}
        window, number_terms = Window(probe.frame.subject_indices, np.zeros(len(probe.frame))), set(probe.number_terms)
        for name in probe.frame.log.child.column_names:
            term, column = quote_column(name), probe.frame.get_column(name)
            is_whole = term in number_terms and not (np.nan_to_num(to_sort_keys(column)) % 1).any()
            if (is_whole or term in probe.times_by_term) and column.null_count < 0.05 * len(column):
                distinct_counts = times if term in probe.times_by_term else counters
                distinct_counts[probe.times_by_term.get(term, term)] = window.count_distinct(column).sum()
        terms = (
            [quote_column(probe.time_name)] if probe.time_name and probe.time_name in probe.frame.column_names else []
        )
        terms = [probe.times_by_term.get(term, term) for term in terms]
        for distinct_counts in times, counters:
            terms += sorted(distinct_counts, key=lambda term: -distinct_counts[term])[:MAX_ORDER_COLUMNS]
        return list(dict.fromkeys(terms))

    @cached_property
    def steps(self) -> list[Steps]:
        return [self._build_steps(order_by, per) for order_by in self.order_terms for per in self.probe.levels]

    def propose_row_numbers(self, target: Target) -> Iterator[Candidate]:
        own_term, probe = quote_column(target.name), self.probe
        functions = {"row_number": probe.levels, "entity_number": ["subject"] if "entity" in probe.levels else []}
        for function, per in ((function, per) for function, levels in functions.items() for per in levels):
            groups = probe.frame.get_groups(per)
            lows, highs = np.full(groups.max() + 1, np.inf), np.full(groups.max() + 1, -np.inf)
            np.fmin.at(lows, groups, target.get_numbers())
            np.fmax.at(highs, groups, target.get_numbers())
            counts = probe.evaluate(f"count(per={per!r})" if function == "row_number" else "entity_count()")
            if not (counts > 1).any() or np.mean(((highs - lows + 1)[groups] == counts)[counts > 1]) < 0.5:
                continue
            offset, level = find_mode(lows) - 1, f"per={per!r}"
            orders = [term for term in self.order_terms if term != own_term and not probe.is_constant(term, per)]
            for order_by in orders:
                is_time_rank = is_time(probe.evaluate(order_by)) or order_by == quote_column(probe.time_name or "")
                formula = add_offset(f"{function}({level}, order_by={order_by})", offset)
                yield Candidate(target.name, formula, Family.TIME_RANK if is_time_rank else Family.RANK)
            # A column that orders a subject's rows is still sampled, because other columns depend on that order.
            arguments = level if per == "entity" else f"{level}, order_by={own_term}"
            yield Candidate(target.name, add_offset(f"{function}({arguments})", offset), Family.RANK)

    def propose_running_totals(self, target: Target) -> Iterator[Candidate]:
        own_term, distances = quote_column(target.name), self.probe.get_distances(self.numbers.terms, target.name)
        for steps in (steps for steps in self.steps if steps.order_by != own_term):
            for amount, through in dict.fromkeys(self._propose_amounts(target, steps, distances)):
                option = "" if through == "row" else f", through={through!r}"
                total = f"running_sum({amount}, per={steps.per!r}, order_by={steps.order_by}{option})"
                for formula in self._propose_openings(target, total, steps.per):
                    yield Candidate(target.name, formula, Family.RUNNING_TOTAL)

    def _propose_amounts(self, target: Target, steps: Steps, distances: np.ndarray) -> Iterator[tuple[str, str]]:
        """Yield the expressions that equal the changes of `target`, each with the `through` of its running sum."""
        terms, own_index = self.numbers.terms, self.numbers.terms.index(quote_column(target.name))
        tolerance, own_changes = target.step / 2 + 2 * target.float_tolerances.max(), steps.changes[:, own_index]
        for changes in own_changes[: 1 if np.array_equal(*own_changes, equal_nan=True) else 2]:
            is_informative = (np.abs(changes) > tolerance) & (changes != find_mode(changes))
            screened = np.flatnonzero(is_informative)[:SCREEN_ROW_COUNT]
            observed = changes[screened]
            if len(screened) < 3:
                continue
            for sums, throughs in zip(steps.sums, (["previous"], ["row", "ties"]), strict=True):
                hit_counts = (np.abs(np.abs(sums[:, screened]) - np.abs(observed)) <= tolerance).sum(axis=1)
                hit_counts[own_index] = -1
                amounts: list[str] = []
                for index in select_best(hit_counts - 2, len(screened), 2):
                    is_match = (np.abs(np.abs(changes) - np.abs(sums[index])) <= tolerance) & (sums[index] != 0)
                    rows = steps.rows[int("row" in throughs)][is_match]
                    amounts += self._propose_signs(terms[index], rows, (changes * sums[index] < 0)[is_match])
                if "row" in throughs:
                    operands = rank_operands(hit_counts, distances)[:MAX_OPERANDS]
                    values, tolerances = sums[np.ix_(operands, screened)], np.full(len(screened), tolerance)
                    amounts += [
                        format_template(template, [*map(self._fill_nulls, operands[indices])])
                        for template in ("{a} - {b}", "{a} + {b}", "{a} * {b}")
                        for indices in match_template(template, values, observed, tolerances)
                    ]
                yield from ((amount, through) for amount in amounts for through in throughs)

    def _fill_nulls(self, index: int) -> str:
        term = self.numbers.terms[index]
        return f"coalesce({term}, 0)" if np.isnan(self.numbers.values[index]).any() else term

    def _propose_signs(self, term: str, rows: np.ndarray, is_negative: np.ndarray) -> Iterator[str]:
        """Yield `term` with the signs that it has in `rows`: fixed, or determined by a category such as "debit"."""
        yield f"-{term}" if is_negative.mean() > 0.5 else term
        if not 0.05 < is_negative.mean() < 0.95:
            return
        for category_term, labels in self.categories.items():
            for sign_mask, branches in (is_negative, f"-{term}, {term}"), (~is_negative, f"{term}, -{term}"):
                selected = sorted(set(labels[rows[sign_mask]]) - {None})
                if selected and np.mean(np.isin(labels[rows], np.array(selected, object)) == sign_mask) > 0.9:
                    yield f"where({category_term} in {selected!r}, {branches})"

    @cached_property
    def categories(self) -> dict[str, np.ndarray]:
        """The columns with few distinct values. A value of fewer than MIN_SUBJECTS subjects is None."""
        categories, subject_indices = {}, self.probe.frame.subject_indices
        for term in self.probe.own_terms:
            column = self.probe.evaluate(term)
            codes, data_type = encode_values(column), column.type
            is_nominal = is_text_type(data_type) or pa.types.is_boolean(data_type) or pa.types.is_integer(data_type)
            if is_nominal and codes.max() <= MAX_SIGN_CATEGORIES:
                is_common = count_distinct_subjects(codes, subject_indices, codes.max() + 1)[codes] >= MIN_SUBJECTS
                categories[term] = np.where(is_common, np.array(column.to_pylist(), object), None)
        return categories

    def _propose_openings(self, target: Target, total: str, per: str) -> Iterator[str]:
        """Yield `total` with a constant opening value, with one from another column, and with a sampled one."""
        sampled_formula = f"opening(per={per!r}) + {total}"
        comparison = compare_formula(target, sampled_formula)
        if comparison.match_fraction < 0.9 or comparison.openings is None:
            return
        openings = comparison.openings.round(MAX_DECIMALS if target.decimals is None else target.decimals)
        yield add_offset(total, find_mode(openings))
        rows = self.probe.select_rows(np.isfinite(openings) & (openings != find_mode(openings)))
        hit_counts = np.isclose(self.numbers.values[:, rows], openings[rows], rtol=1e-6).sum(axis=1)
        yield from (f"{self.numbers.terms[index]} + {total}" for index in select_best(hit_counts, len(rows), 2))
        yield sampled_formula

    def _build_steps(self, order_by: str, per: str) -> Steps:
        """Steps between single rows come first, because tied rows can hide a running total."""
        groups, keys = self.probe.frame.get_groups(per), to_sort_keys(self.probe.evaluate(order_by))
        order = np.lexsort([keys, groups])
        starts = np.flatnonzero(mark_run_starts(groups[order], keys[order]))
        sizes, values = np.diff(starts, append=len(order)), self.numbers.values[:, order]
        runs = np.random.default_rng(0).permutation(np.flatnonzero(~mark_run_starts(groups[order][starts])))
        runs = runs[np.argsort(sizes[runs] + sizes[runs - 1] > 2, kind="stable")[:MAX_STEP_COUNT]]
        pairs, sums = np.array([runs - 1, runs]), np.add.reduceat(np.nan_to_num(values), starts, axis=1)
        extremes = (function.reduceat(values, starts, axis=1) for function in (np.fmax, np.fmin))
        changes = np.array([extreme[:, runs] - extreme[:, runs - 1] for extreme in extremes])
        return Steps(order_by, per, sums[:, pairs].swapaxes(0, 1), changes, order[starts[pairs]])
