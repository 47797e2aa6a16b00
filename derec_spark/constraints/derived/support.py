"""Decides whether the real data supports a proposed formula, or whether it could be a coincidence."""

import ast
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.comparison import (
    Comparison,
    Target,
    compare_formula,
    encode_values,
    mark_non_modal_rows,
)
from derec_spark.constraints.derived.formulas import (
    ORDERED_FUNCTIONS,
    get_column_path,
    get_function_name,
    get_group_level,
    list_operands,
    parse_formula,
)
from derec_spark.constraints.derived.values import get_valid_mask, to_numbers
from derec_spark.constraints.derived.windows import Window
from derec_spark.encoding.protection import has_min_subjects
from simpro_spark.data.protection import MIN_SUBJECTS

MIN_MATCH_FRACTION = 0.5
"""A formula holds in most rows if it holds in more than this fraction of them."""
MIN_SUPPORTING_SUBJECTS = 2 * MIN_SUBJECTS
MIN_EVIDENCE = 25
"""The minimum log-likelihood ratio against independence, in nats, with each subject counted once.

It is high because a formula is the best of up to millions of candidates.
"""
MIN_INEXACT_VALUES = 10
"""A formula with exceptions must produce this many distinct values of the column."""
MIN_PEAK_RATIO = 3
"""A formula with exceptions must match this many times as often as it misses by one or two units."""
MIN_LOOKUP_FRACTION = 0.8
_EXACT_ONLY_FUNCTIONS = *ORDERED_FUNCTIONS, "min", "max", "step"
"""An exception to one of these functions would contradict the other rows."""


@dataclass(frozen=True)
class Support:
    is_exact: bool
    """Whether fewer than MIN_SUBJECTS subjects have a value that is not the formula's."""
    coverage: float
    """The fraction of the column's non-null values that the formula computes."""
    is_significant: bool


def measure_support(target: Target, formula: str) -> Support | None:
    """Return None unless `formula` holds in most of the rows that neither a constant nor a simpler formula explains."""
    frame, comparison, node = target.frame, compare_formula(target, formula), parse_formula(formula)
    calls = [call for call in ast.walk(node) if isinstance(call, ast.Call)]
    is_relevant = comparison.is_tested & target.is_informative
    if "referenced" not in map(get_function_name, calls):
        # In a group with one row, a total or a running total is only a copy.
        for call in (call for call in calls if get_function_name(call) in ("sum", "mean", "min", "max", "running_sum")):
            groups = frame.get_groups(get_group_level(call))
            is_relevant &= np.bincount(groups)[groups] > 1
    if not (_is_mostly_true(comparison, is_relevant) and _is_mostly_true(comparison, comparison.is_tested)):
        return None
    has_exceptions = has_min_subjects(comparison.is_violation, frame.subject_indices)
    if has_exceptions and (
        any(get_function_name(call) in _EXACT_ONLY_FUNCTIONS for call in calls)
        or not _is_inexact_formula_plausible(target, node, comparison, is_relevant)
    ):
        return None
    is_unexplained = target.is_present & ~(get_valid_mask(comparison.computed) & ~comparison.is_violation)
    return Support(
        is_exact=not has_min_subjects(is_unexplained, frame.subject_indices),
        coverage=1 - is_unexplained.sum() / target.is_present.sum(),
        is_significant=_is_significant(target, comparison, is_relevant),
    )


def _is_mostly_true(comparison: Comparison, mask: np.ndarray) -> bool:
    return bool(comparison.is_match[mask].sum() > MIN_MATCH_FRACTION * mask.sum())


def _is_inexact_formula_plausible(target: Target, node: ast.expr, comparison: Comparison, mask: np.ndarray) -> bool:
    """Reject a formula that has few values, that has an unnecessary operand, or that has noise.

    A relation between codes is also rejected if a lookup keeps it without exceptions.
    """
    is_copy = len(get_column_path(node)) == 2
    if not is_copy and len(np.unique(encode_values(target.column)[mask & comparison.is_match])) < MIN_INEXACT_VALUES:
        return False
    operands = [target.frame.get_column(name) for name in list_operands(node)]
    if not all(_is_operand_necessary(target, node, name, comparison, mask) for name in list_operands(node)):
        return False
    pairs = [(operand, target.column) for operand in operands]
    pairs += [(target.column, operands[0])] if len(operands) == 1 else []
    is_violation = comparison.is_violation & mask
    if any(is_lookup(encode_values(keys), encode_values(values), is_violation) for keys, values in pairs):
        return False
    if target.numbers is None or is_copy:
        return True
    is_near = np.abs(to_numbers(comparison.computed) - target.numbers) < 2.5 * target.step
    return bool((mask & comparison.is_match).sum() >= MIN_PEAK_RATIO * (mask & is_near & ~comparison.is_match).sum())


def _is_operand_necessary(target: Target, node: ast.expr, name: str, comparison: Comparison, mask: np.ndarray) -> bool:
    """Return whether the formula holds where the operand `name` is not its mode, and would not hold with the mode."""
    operand = target.frame.get_column(name)
    is_non_modal = mark_non_modal_rows(operand)
    modal_rows = np.full(len(operand), (get_valid_mask(operand) & ~is_non_modal).argmax())
    frame = target.frame.replace_column(name, operand.take(modal_rows))
    constant_comparison = compare_formula(Target(frame, target.name, target.decimals), ast.unparse(node))
    match_counts = [item.is_match[mask & is_non_modal].sum() for item in (comparison, constant_comparison)]
    return _is_mostly_true(comparison, mask & is_non_modal) and match_counts[0] > 2 * match_counts[1]


def is_lookup(key_codes: np.ndarray, value_codes: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether nearly all keys in `mask` recur, and have the same value in all rows."""
    window = Window(key_codes, np.zeros(len(key_codes)))
    is_determined = (window.count_rows() > 1) & (window.count_distinct(value_codes.astype(float)) == 1)
    return bool(is_determined[mask].sum() > MIN_LOOKUP_FRACTION * mask.sum())


def _is_significant(target: Target, comparison: Comparison, mask: np.ndarray) -> bool:
    """Compare the match rate in `mask` with the rate that it would have if the formula's results were shuffled."""
    subject_count = len(np.unique(target.frame.subject_indices[mask & comparison.is_match]))
    observed_codes, computed_codes = np.split(encode_values(pa.concat_arrays([target.column, comparison.computed])), 2)
    frequencies = np.bincount(computed_codes[comparison.is_tested], minlength=observed_codes.max() + 1)
    tested_count = comparison.is_tested.sum()
    chance = np.clip(frequencies[observed_codes[mask]].mean() / tested_count, 1 / tested_count, 0.999)
    rate = comparison.is_match[mask].mean()
    if subject_count < MIN_SUPPORTING_SUBJECTS or rate - chance < MIN_MATCH_FRACTION * (1 - chance):
        return False
    divergence = rate * np.log(rate / chance) + (1 - rate) * np.log(max(1 - rate, 1e-9) / (1 - chance))
    return bool(subject_count * divergence >= MIN_EVIDENCE)
