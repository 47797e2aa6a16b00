"""Compares a formula with the real values of the column that it is to compute."""

import ast
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.constraints.derived.formulas import Evaluator, get_function_name, get_group_level, parse_formula
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.values import (
    Values,
    compute_float_tolerances,
    convert_values,
    get_valid_mask,
    is_number_type,
    to_numbers,
)
from derec_spark.encoding.columns.conversions import to_mask


@dataclass(frozen=True)
class Target:
    """The column that a formula is to compute."""

    frame: Frame
    name: str
    decimals: int | None

    @property
    def column(self) -> pa.Array:
        return self.frame.get_column(self.name)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """None if the column is not numeric."""
        return to_numbers(self.column) if is_number_type(self.column.type) else None

    def get_numbers(self) -> np.ndarray:
        """Return the values of a column that the caller knows to be numeric."""
        assert self.numbers is not None
        return self.numbers

    @cached_property
    def is_present(self) -> np.ndarray:
        return get_valid_mask(self.column)

    @cached_property
    def is_informative(self) -> np.ndarray:
        return mark_non_modal_rows(self.column)

    @property
    def step(self) -> float:
        """The unit of the last decimal place, or 0 if the number of decimal places is not fixed."""
        return 0.0 if self.decimals is None else 10.0**-self.decimals

    @cached_property
    def float_tolerances(self) -> np.ndarray:
        return compute_float_tolerances(self.numbers, self.column.type) * (1 if self.step else 4)

    def evaluate(self, node: ast.expr) -> Values:
        return Evaluator(self.frame, self.numbers, self.decimals).evaluate(node)


@dataclass(frozen=True)
class Comparison:
    computed: pa.Array
    """The formula's results, in the column's type."""
    is_tested: np.ndarray
    """Marks the rows in which the column and the formula are not null, except those that set an opening value."""
    is_match: np.ndarray
    openings: np.ndarray | None

    @property
    def is_violation(self) -> np.ndarray:
        return self.is_tested & ~self.is_match

    @property
    def match_fraction(self) -> float:
        return float(self.is_match[self.is_tested].mean()) if self.is_tested.any() else 0.0


def split_opening(formula: str) -> tuple[str | None, ast.expr]:
    """Split `opening(per=...) + expression` into the group level and the expression. The level of others is None."""
    match node := parse_formula(formula):
        case ast.BinOp(ast.Call(ast.Name("opening"), []) as call, ast.Add(), expression):
            return get_group_level(call), expression
    return None, node


def compare_formula(target: Target, formula: str) -> Comparison:
    """A number matches if it is a nearest one with the column's decimal places, so a tie can be rounded either way."""
    opening_level, node = split_opening(formula)
    values, openings, is_anchor = target.evaluate(node), None, np.zeros(len(target.frame), bool)
    if opening_level:
        residuals = to_numbers(target.column) - to_numbers(values)
        anchor_rows = _find_median_rows(residuals, target.frame.get_groups(opening_level))
        openings, is_anchor[anchor_rows] = residuals[anchor_rows], True
        values = to_numbers(values) + openings
    computed = convert_values(values, target.column.type, target.decimals)
    is_tested = target.is_present & get_valid_mask(computed) & ~is_anchor
    is_match = to_mask(pc.equal(computed, target.column))
    if target.numbers is not None and isinstance(values, np.ndarray):
        if not opening_level and (get_function_name(node) or "").startswith("round") and isinstance(node, ast.Call):
            unrounded = to_numbers(target.evaluate(node.args[0]))
            values = np.where(np.abs(unrounded - values) <= 0.500001 * target.step, unrounded, values)
        with np.errstate(invalid="ignore"):
            is_match = is_match | (np.abs(values - target.numbers) <= 0.500001 * target.step + target.float_tolerances)
    return Comparison(computed, is_tested, is_match, openings)


def encode_values(column: pa.Array) -> np.ndarray:
    """Return a code from 1 for each distinct value of `column`, and 0 for null."""
    return np.where(get_valid_mask(column), column.dictionary_encode().indices.fill_null(0).to_numpy() + 1, 0)


def mark_non_modal_rows(column: pa.Array) -> np.ndarray:
    """Mark the rows that are neither null nor equal to the most frequent value. A constant does not explain them."""
    codes = encode_values(column)
    return (codes > 0) & (codes != np.bincount(codes, minlength=2)[1:].argmax() + 1)


def _find_median_rows(numbers: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return for each row the index of the row with its group's median of the non-null `numbers`."""
    order = np.lexsort([numbers, groups])
    valid_counts = np.bincount(groups, ~np.isnan(numbers)).astype(int)[groups]
    return order[np.searchsorted(groups[order], groups) + valid_counts // 2]
