"""Applies a table's cell rules while a block of subjects is decoded."""

from typing import Any

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain, SequencePosition
from derec_spark.constraints.cells.rule_set import CellRule, CellRules
from derec_spark.constraints.cells.source import Scope
from derec_spark.constraints.references import ConditioningTables, RowBuffer


class RuleEnforcer:
    """The state of `rules` for one block. Its subjects are sorted by decreasing row count."""

    def __init__(self, rules: CellRules, conditioning: ConditioningTables) -> None:
        self._rules, self._conditioning = rules, conditioning
        self._grids = rules.build_grids(conditioning.sub_columns)
        self._rules_by_index: dict[int, list[CellRule]] = {}
        for index, rule in rules.iter_restrictions():
            self._rules_by_index.setdefault(index, []).append(rule)
        self._block_state: dict[Any, Any] = {}

    def start_row(self, rows: RowBuffer, positions: dict[Scope, SequencePosition]) -> None:
        self._context = CellContext(self._conditioning, rows, positions, self._grids, self._block_state)

    def build_domain(self, index: int, low: np.ndarray, high: np.ndarray) -> CellDomain:
        """Return the domain of sub-column `index` within the quantized bounds `low` and `high`."""
        domain = CellDomain(index, self._grids[index], low, high, index in self._rules_by_index)
        for rule in self._rules_by_index.get(index, []):
            rule.restrict_cell(domain, self._context)
        if domain.has_rules and domain.sub_column.is_ordered:
            domain.round_bounds()
        return domain

    def record_cell(self, index: int) -> None:
        if (period := self._rules.period) and period.index == index:
            period.record_cell(self._context)

    def end_row(self) -> None:
        for rule in self._rules.unique_combinations:
            rule.record_row(self._context)
