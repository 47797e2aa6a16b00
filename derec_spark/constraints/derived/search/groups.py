"""Proposes totals, counts and other aggregates of a subject's or an entity's rows, and lists arithmetic operands."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from derec_spark.constraints.derived.comparison import Target
from derec_spark.constraints.derived.search.arithmetic import OPERAND_LIMITS
from derec_spark.constraints.derived.search.candidates import Candidate, Family, fit_rounding
from derec_spark.constraints.derived.search.probe import Probe, TermMatrix, get_screen_tolerances, select_best


class AggregateSearch:
    """Searches the aggregates of one group level, "subject" or "entity"."""

    def __init__(self, probe: Probe, per: str) -> None:
        self.probe, self.per = probe, per

    @cached_property
    def varying_terms(self) -> list[str]:
        terms = dict.fromkeys([*self.probe.own_terms, *self.probe.number_terms])
        return [term for term in terms if not self.probe.is_constant(term, self.per)]

    @cached_property
    def varying_numbers(self) -> list[str]:
        number_terms = set(self.probe.number_terms)
        return [term for term in self.varying_terms if term in number_terms]

    @cached_property
    def totals(self) -> list[str]:
        has_entities = self.per == "subject" and "entity" in self.probe.levels
        terms = [
            f"count(per={self.per!r})",
            *(["entity_count()"] if has_entities else []),
            *(f"sum({term}, per={self.per!r})" for term in self.varying_numbers),
        ]
        return list(filter(self.probe.is_varying, terms))

    @cached_property
    def aggregates(self) -> TermMatrix:
        statistics = (
            f"{function}({term}, per={self.per!r})"
            for function in ("mean", "min", "max", "count_distinct", "count")
            for term in (self.varying_terms if function.startswith("count") else self.varying_numbers)
        )
        return self.probe.build_matrix([*self.totals, *statistics])

    def list_operands(self, target: Target) -> list[str]:
        """Return the numbers that are constant within a group, as the operands of a `target` that also is."""
        varying_terms = set(self.varying_numbers)
        constant_terms = (term for term in self.probe.number_terms if term not in varying_terms)
        return [*self.probe.filter_usable(constant_terms, target), *self.totals]

    def propose(self, target: Target) -> Iterator[Candidate]:
        groups = self.probe.frame.get_groups(self.per)
        rows = self.probe.select_rows(target.is_informative & (np.bincount(groups)[groups] > 1))
        observed, tolerances = target.get_numbers()[rows], get_screen_tolerances(target, rows)
        hit_counts = (np.abs(self.aggregates.values[:, rows] - observed) <= tolerances).sum(axis=1)
        expressions = [self.aggregates.terms[index] for index in select_best(hit_counts, len(rows), 4)]
        distances = self.probe.get_distances(self.varying_numbers, target.name)
        factors = np.sort(np.argsort(distances, kind="stable")[: OPERAND_LIMITS[2]])
        values = self.probe.build_matrix(self.varying_numbers).values
        hit_counts = np.zeros((len(factors), len(factors)), int)
        for row, number, tolerance in zip(rows, observed, tolerances, strict=True):
            group_values = np.nan_to_num(values[np.ix_(factors, np.flatnonzero(groups == groups[row]))])
            hit_counts += np.triu(np.abs(group_values @ group_values.T - number) <= tolerance, 1)
        for index in select_best(hit_counts, len(rows), 2):
            first, second = (self.varying_numbers[factors[i]] for i in divmod(index, len(factors)))
            expressions.append(f"sum({first} * {second}, per={self.per!r})")
        for expression in expressions:
            yield Candidate(target.name, fit_rounding(target, expression), Family.AGGREGATE)
