"""Validates the formulas of the hint `derived` against the real data."""

import ast
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from graphlib import CycleError, TopologicalSorter
from typing import Any

from derec_spark.config.hints import Hints
from derec_spark.constraints.derived.column import DerivedColumn
from derec_spark.constraints.derived.comparison import Target, compare_formula
from derec_spark.constraints.derived.formulas import is_contextual, list_operands, parse_formula
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.support import MIN_MATCH_FRACTION
from derec_spark.constraints.derived.values import FormulaError, infer_decimals
from simpro_spark.errors import InputError


def fit_declared_columns(frame: Frame, key_columns: Collection[str], hints: Hints) -> list[DerivedColumn]:
    """Raise InputError if a formula is invalid, or if the data contradicts it."""
    columns, hinted_columns = [], list_hinted_columns(hints)
    for name, formula in (hints.derived or {}).items():
        try:
            column = _fit_declared_column(frame, name, formula, key_columns)
            if name in hinted_columns and not column.is_sampled:
                raise FormulaError("another hint names the column, so it has to be sampled")
        except FormulaError as error:
            raise InputError(
                f"The hint derived cannot compute {name!r} as {formula!r}: {error}. Correct or remove the formula."
            ) from None
        columns.append(column)
    try:
        return sort_by_dependency(columns)
    except CycleError as error:
        cycle = ", ".join(map(repr, error.args[1][1:]))
        raise InputError(
            f"The hint derived computes the columns {cycle} from each other. Remove one formula."
        ) from None


def sort_by_dependency(columns: Iterable[DerivedColumn]) -> list[DerivedColumn]:
    by_name = {column.name: column for column in columns}
    graph = {name: [operand for operand in column.operands if operand != name] for name, column in by_name.items()}
    return [by_name[name] for name in TopologicalSorter(graph).static_order() if name in by_name]


def list_hinted_columns(hints: Hints) -> set[str]:
    """Return the strings in the hints that constrain sampling, which include the names of all their columns."""

    def flatten_strings(value: Any) -> list[str]:
        if isinstance(value, str):
            return [value]
        items = value.items() if isinstance(value, Mapping) else value if isinstance(value, Iterable) else ()
        return [text for item in items for text in flatten_strings(item)]

    names = (field.name for field in fields(hints) if field.name not in ("derived", "kinds", "period"))
    return set(flatten_strings([getattr(hints, name) for name in names]))


def _fit_declared_column(frame: Frame, name: str, formula: str, key_columns: Collection[str]) -> DerivedColumn:
    match node := parse_formula(formula):
        case ast.Call(ast.Name("mostly"), [argument], []):
            node, formula, allows_exceptions = argument, ast.unparse(argument), True
        case _:
            allows_exceptions = False
    if frame.get_column(name).type.num_fields:
        raise FormulaError("the column is a list or a struct")
    target = Target(frame, name, infer_decimals(frame.get_column(name), frame.subject_indices))
    comparison, operands = compare_formula(target, formula), list_operands(node)
    if keys := [column for column in (name, *operands) if column in key_columns]:
        raise FormulaError(f"{keys[0]!r} is a key, whose values are generated last")
    if name in operands and (operands != [name] or "_number(" not in ast.unparse(node)):
        raise FormulaError("it reads the column that it computes")
    if name in frame.contextual_names and not is_contextual(node, frame):
        raise FormulaError("the column is contextual, but the formula can vary within a subject")
    violation_count, tested_count = int(comparison.is_violation.sum()), int(comparison.is_tested.sum())
    if not tested_count:
        raise FormulaError("the column or the formula is null in every row")
    is_mostly_true = comparison.match_fraction > MIN_MATCH_FRACTION
    if violation_count and not (allows_exceptions and is_mostly_true):
        advice = ", which mostly(...) around it would allow" if is_mostly_true else ""
        raise FormulaError(f"{violation_count:,} of {tested_count:,} rows violate it{advice}")
    return DerivedColumn.fit(target, formula)
