"""Verifies the proposed formulas on all rows, and selects which column of each relation is computed."""

import ast
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from derec_spark.constraints.derived.column import DerivedColumn
from derec_spark.constraints.derived.comparison import Target
from derec_spark.constraints.derived.declarations import sort_by_dependency
from derec_spark.constraints.derived.formulas import list_operands, parse_formula, quote_column
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.search.candidates import Candidate, Family
from derec_spark.constraints.derived.search.probe import Probe
from derec_spark.constraints.derived.search.proposals import FormulaSearch
from derec_spark.constraints.derived.search.steps import propose_steps
from derec_spark.constraints.derived.support import MIN_SUPPORTING_SUBJECTS, Support, measure_support
from derec_spark.constraints.derived.values import FormulaError, infer_decimals, is_number_type, is_time, to_numbers
from derec_spark.encoding.protection import has_min_subjects

MIN_COVERAGE = 0.3
"""A formula that is null in some rows must compute this fraction of the column, unless it is a referenced column."""
OPERAND_PENALTY = 0.01
"""The coverage that an additional operand must add to a formula with exceptions."""
MAX_STEP_ARGUMENTS = 16


@dataclass(frozen=True)
class _ScreenedCandidate(Candidate):
    support: Support
    """The support in the probe."""

    @cached_property
    def operands(self) -> set[str]:
        return set(list_operands(parse_formula(self.formula)))

    @property
    def size(self) -> int:
        """The number of nodes. A constant counts more, because it was fitted."""
        return sum(5 if isinstance(node, ast.Constant) else 1 for node in ast.walk(parse_formula(self.formula)))


def discover_columns(
    frame: Frame, key_columns: Collection[str], sampled_columns: Collection[str], time_name: str | None
) -> list[DerivedColumn]:
    """Return the derived columns of `frame` in the order of their computation. None removes `sampled_columns`."""
    if np.count_nonzero(frame.log.row_counts) < MIN_SUPPORTING_SUBJECTS:
        return []
    with np.errstate(all="ignore"):
        return _Discovery(frame, Probe(frame, key_columns, time_name), sampled_columns).select_columns()


class _Discovery:
    def __init__(self, frame: Frame, probe: Probe, sampled_columns: Collection[str]) -> None:
        self.frame, self.probe, self.search = frame, probe, FormulaSearch(probe)
        own_terms = set(probe.own_terms)
        self.probe_targets = {
            name: Target(probe.frame, name, infer_decimals(frame.get_column(name), frame.subject_indices))
            for name in probe.frame.column_names
            if quote_column(name) in own_terms
        }
        time_names = list_operands(parse_formula(self.search.time_term)) if self.search.time_term else []
        self.sampled_columns = {*sampled_columns, *time_names}
        self.selected: dict[str, _ScreenedCandidate] = {}
        self._supports: dict[_ScreenedCandidate, Support | None] = {}

    def select_columns(self) -> list[DerivedColumn]:
        """Select greedily: first the exact formulas, then those with exceptions, then the functions of the results."""
        candidates = self._screen(
            item for target in self.probe_targets.values() for item in self.search.propose(target)
        )
        exact_candidates = sorted((item for item in candidates if item.support.is_exact), key=self._rank_exact)
        for candidate in exact_candidates:
            self._try_select(candidate, must_be_exact=True)
        self._prefer_sums(exact_candidates)
        for candidate in sorted(candidates, key=self._rank_inexact):
            self._try_select(candidate, must_be_exact=candidate.family == Family.WEIGHTED_SUM)
        for candidate in self._screen(self._propose_steps()):
            self._try_select(candidate, must_be_exact=True)
        return sort_by_dependency(
            DerivedColumn.fit(self._build_target(name), candidate.formula) for name, candidate in self.selected.items()
        )

    def _build_target(self, name: str) -> Target:
        return Target(self.frame, name, self.probe_targets[name].decimals)

    def _screen(self, candidates: Iterable[Candidate]) -> list[_ScreenedCandidate]:
        screened = []
        for candidate in dict.fromkeys(candidates):
            with suppress(FormulaError):  # The result's type can be incompatible with the column's.
                if support := measure_support(self.probe_targets[candidate.name], candidate.formula):
                    screened.append(_ScreenedCandidate(candidate.name, candidate.formula, candidate.family, support))
        return screened

    def _try_select(self, candidate: _ScreenedCandidate, *, must_be_exact: bool) -> None:
        is_renumbered = candidate.name in candidate.operands
        if candidate.name in self.selected or (candidate.name in self.sampled_columns and not is_renumbered):
            return
        if is_renumbered and candidate.family != Family.RANK:
            return
        if candidate.name not in self._list_ancestors(candidate) and self._verify(candidate, must_be_exact):
            self.selected[candidate.name] = candidate

    def _verify(self, candidate: _ScreenedCandidate, must_be_exact: bool) -> bool:
        if candidate not in self._supports:
            self._supports[candidate] = measure_support(self._build_target(candidate.name), candidate.formula)
        support = self._supports[candidate]
        if support is None or not support.is_significant:
            return False
        has_coverage = support.coverage >= MIN_COVERAGE or candidate.family == Family.REFERENCED_COPY
        return support.is_exact or (has_coverage and not must_be_exact)

    def _list_ancestors(self, candidate: _ScreenedCandidate) -> set[str]:
        """Return the columns that `candidate` reads, directly or through the selected formulas."""
        ancestors, pending = set(), list(candidate.operands - {candidate.name})
        while pending:
            if (name := pending.pop()) not in ancestors:
                ancestors.add(name)
                pending += self.selected[name].operands if name in self.selected else ()
        return ancestors

    def _prefer_sums(self, candidates: list[_ScreenedCandidate]) -> None:
        """Replace a product with a sum that has the same sampled inputs. Separately rounded products do not add up."""
        for candidate in (item for item in candidates if item.family == Family.SUM):
            current = self.selected.get(candidate.name)
            if current and current.family in (Family.PRODUCT, Family.RATE):
                ancestors, current_ancestors = self._list_ancestors(candidate), self._list_ancestors(current)
                has_same_inputs = ancestors - self.selected.keys() <= current_ancestors
                if candidate.name not in ancestors and has_same_inputs and self._verify(candidate, True):
                    self.selected[candidate.name] = candidate

    def _propose_steps(self) -> Iterable[Candidate]:
        arguments = [
            name
            for name, candidate in self.selected.items()
            if is_number_type(self.frame.get_column(name).type) and name not in candidate.operands
        ][:MAX_STEP_ARGUMENTS]
        for name, probe_target in self.probe_targets.items():
            if arguments and name not in self.selected and not is_time(probe_target.column):
                is_contextual = name in self.frame.contextual_names
                usable = [item for item in arguments if not is_contextual or item in self.frame.contextual_names]
                yield from propose_steps(self._build_target(name), probe_target, usable)

    def _rank_exact(self, candidate: _ScreenedCandidate) -> tuple[float, ...]:
        resolution = self._resolutions[candidate.name]
        # Row numbers and running totals are proposed in the order of preference.
        size = 0 if candidate.family <= Family.RANK else candidate.size
        return candidate.family, self._can_turn_negative(candidate), -resolution, size

    def _rank_inexact(self, candidate: _ScreenedCandidate) -> tuple[float, ...]:
        score = candidate.support.coverage - OPERAND_PENALTY * len(candidate.operands)
        return -self._resolutions[candidate.name], -round(score, 2), candidate.family

    def _can_turn_negative(self, candidate: _ScreenedCandidate) -> bool:
        """Return whether `candidate` computes a column that is never negative from an operand that is."""
        has_negative_operand = not self._signed_columns.isdisjoint(candidate.operands)
        return candidate.family >= Family.SUM and has_negative_operand and candidate.name not in self._signed_columns

    @cached_property
    def _signed_columns(self) -> set[str]:
        return {
            name
            for name, target in self.probe_targets.items()
            if target.numbers is not None and has_min_subjects(target.numbers < 0, self.probe.frame.subject_indices)
        }

    @cached_property
    def _resolutions(self) -> dict[str, float]:
        """Each column's mean magnitude in units of its last decimal place.

        In a relation, the column with the highest is the sum, the product, or a ratio with many decimal places.
        Computing it loses no digits, so the relation then holds in every direction.
        """
        return {
            name: 0.0
            if target.numbers is None
            else float(np.nan_to_num(np.abs(to_numbers(target.column))).mean() / (target.step or 1e-15))
            for name, target in self.probe_targets.items()
        }
