"""Finds pairs of columns in which one is null wherever the other is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.evidence import Evidence, TestedRule, build_hint_error, count_expected_violations
from derec_spark.constraints.cells.source import RuleSource, SourceColumn
from derec_spark.constraints.references import ColumnReference
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable

SCREENING_ROW_COUNT = 2000
MAX_SCREENING_RATIO = 0.2
"""The maximum ratio of violations to their expected number, in the screening rows."""
MAX_TESTS_PER_COLUMN = 8
"""For each of the two directions."""


@dataclass(frozen=True, kw_only=True)
class NullRule(TestedRule):
    """Restricts sub-column `index` by the value of `condition`, which is sampled before it."""

    index: int
    condition: ColumnReference
    is_null_required: bool
    """If true, the cell is null where `condition` is null. Otherwise it is non-null where `condition` is non-null."""

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        is_condition_null = np.isnan(context.conditioning.get_quantized_values(self.condition, context.rows))
        if self.is_null_required:
            domain.fix_values(is_condition_null, np.nan)
        else:
            domain.forbid_null(~is_condition_null)

    def summarize_rule(self, table: EncodedTable) -> RuleSummary:
        x, y = self.columns
        return self.build_summary("null_rules", [[x, y]], f"{y} is null wherever {x} is")


def find_null_rules(
    source: RuleSource, declared_pairs: Sequence[tuple[str, str]] | None, order: list[int]
) -> list[NullRule]:
    """Return the rules for `declared_pairs` (x, y), or inferred ones. `order` has the indices in decoding order."""
    ranks = {index: rank for rank, index in enumerate(order)}

    def get_rank(column: SourceColumn) -> int:
        return -1 if column.is_in_parent else ranks.get(column.index, -1)

    columns = sorted([*source.parent_columns, *source.named_columns], key=get_rank)
    if declared_pairs is None:
        rules = _infer_rules(source, columns)
    else:
        rules = []
        for x, y in filter(None, (source.resolve_hint("null_rules", list(pair)) for pair in declared_pairs)):
            rules += _fit_declared_rule(source, x, y, is_null_required=get_rank(y) > get_rank(x))
    return _add_implied_rules(source, rules, columns)


def _add_implied_rules(source: RuleSource, rules: list[NullRule], columns: list[SourceColumn]) -> list[NullRule]:
    """Add (x, z) for the rules (x, y) and (y, z) if y is decoded last, since no value of y could satisfy both."""
    positions = {column.reference: position for position, column in enumerate(columns)}
    rules_by_index: dict[int, dict[tuple[ColumnReference, bool], NullRule]] = {
        column.index: {} for column in source.columns
    }
    for rule in rules:
        rules_by_index[rule.index][rule.condition, rule.is_null_required] = rule
    for y in (column for column in reversed(columns) if not column.is_in_parent):
        for (x, is_x_required), (z, is_z_required) in product(rules_by_index[y.index], repeat=2):
            condition, column = (columns[position] for position in sorted([positions[x], positions[z]]))
            is_restrictable = not column.is_in_parent and column.index not in source.unsampled_indices
            key = condition.reference, column.reference == z
            if (
                is_x_required
                and not is_z_required
                and x != z
                and is_restrictable
                and key not in rules_by_index[column.index]
            ):
                rules_by_index[column.index][key] = _fit_rule(source, column, condition, key[1])[0]
    return [rule for column_rules in rules_by_index.values() for rule in column_rules.values()]


def _infer_rules(source: RuleSource, columns: list[SourceColumn]) -> list[NullRule]:
    """Screen all pairs of `columns`, which are in decoding order, and test the best ones."""
    columns = [column for column in columns if column.sub_column.nullable and column.sub_column.level_count > 1]
    if len(columns) < 2:
        return []
    row_indices = np.random.default_rng(0).permutation(len(source.subject_indices))[:SCREENING_ROW_COUNT]
    is_known = np.array([column.is_null_known[row_indices] for column in columns])
    is_null = np.isnan([column.quantized_values[row_indices] for column in columns])
    nulls, non_nulls = (is_null & is_known).astype(np.float32), (~is_null & is_known).astype(np.float32)
    expected_counts = np.outer(nulls.sum(1), non_nulls.sum(1) / is_known.sum(1).clip(min=1))
    # The entry (x, y) is the number of screening rows that the rule would correct, or -1 if too many violate it.
    gains = np.where(nulls @ non_nulls.T <= MAX_SCREENING_RATIO * expected_counts, expected_counts, -1)
    return [
        rule
        for position, column in enumerate(columns)
        if not column.is_in_parent and column.index not in source.unsampled_indices
        for is_null_required, column_gains in ((True, gains[:position, position]), (False, gains[position, :position]))
        for rule in _select_rules(source, column, columns, column_gains, is_null_required)
    ]


def _select_rules(
    source: RuleSource, column: SourceColumn, columns: list[SourceColumn], gains: np.ndarray, is_null_required: bool
) -> list[NullRule]:
    """Test the conditions among `columns` with the highest `gains`. Skip those that the selected ones imply."""
    rules, is_covered = [], np.zeros(len(source.subject_indices), bool)
    for position in np.argsort(-gains, kind="stable")[:MAX_TESTS_PER_COLUMN]:
        if gains[position] < 0:
            break
        condition = columns[position]
        is_restricted = (np.isnan(condition.quantized_values) == is_null_required) & condition.is_null_known
        if (is_restricted & ~is_covered).any():
            rule, expected_count = _fit_rule(source, column, condition, is_null_required)
            if rule.evidence and rule.evidence.is_significant(expected_count, len(columns) ** 2):
                rules.append(rule)
                is_covered |= is_restricted
    return rules


def _fit_declared_rule(source: RuleSource, x: SourceColumn, y: SourceColumn, is_null_required: bool) -> list[NullRule]:
    column, condition = (y, x) if is_null_required else (x, y)
    rule, _ = _fit_rule(source, column, condition, is_null_required)
    assert rule.evidence is not None
    rule.evidence.validate_hint("null_rules")
    if not x.sub_column.nullable or y.sub_column.level_count == 1:
        return []  # No sampled row can violate the rule.
    if not y.sub_column.nullable or column.index in source.unsampled_indices:
        raise build_hint_error(
            "null_rules", rule.columns, f"{column.name} is looked up, or too few of its values are null"
        )
    return [rule]


def _fit_rule(
    source: RuleSource, column: SourceColumn, condition: SourceColumn, is_null_required: bool
) -> tuple[NullRule, float]:
    """Return the rule with its evidence, and the expected violations under independence."""
    x, y = (condition, column) if is_null_required else (column, condition)
    is_known = x.is_null_known & y.is_null_known
    is_x_null, has_y = np.isnan(x.quantized_values[is_known]), ~np.isnan(y.quantized_values[is_known])
    subject_indices = source.subject_indices[is_known]
    evidence = Evidence.from_violations([x.name, y.name], has_y[is_x_null], subject_indices[is_x_null])
    # Nulls can be a property of the subject, so each subject counts as one trial, on the side with fewer subjects.
    expected_count = min(
        count_expected_violations(np.full(len(subjects), other_mask.sum() / max(len(other_mask), 1)), subjects)
        for mask, other_mask in ((is_x_null, has_y), (has_y, is_x_null))
        for subjects in [np.unique(subject_indices[mask])]
    )
    rule = NullRule(
        index=column.index, condition=condition.reference, is_null_required=is_null_required, evidence=evidence
    )
    return rule, expected_count
