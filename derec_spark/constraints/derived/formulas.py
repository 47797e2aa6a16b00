"""Parses and evaluates formulas, which are a subset of Python's expressions. No formula is executed as code."""

import ast
import keyword
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.time_functions import TIME_FUNCTIONS
from derec_spark.constraints.derived.values import (
    FormulaError,
    Values,
    convert_values,
    get_valid_mask,
    is_text,
    is_time,
    take_values,
    to_microseconds,
    to_numbers,
    to_sort_keys,
)
from derec_spark.constraints.derived.windows import Window

MAX_FORMULA_LENGTH = 20_000
_EPSILON = 1e-7
"""A scaled number that is this close to a rounding boundary is on it."""
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round": np.rint,
    "round_half_up": lambda numbers: np.sign(numbers) * np.floor(np.abs(numbers) + 0.5 + _EPSILON),
    "round_half_even": lambda numbers: np.rint(np.round(numbers, 7)),
    "floor": lambda numbers: np.floor(numbers + _EPSILON),
    "ceil": lambda numbers: np.ceil(numbers - _EPSILON),
    "trunc": lambda numbers: np.trunc(numbers + np.sign(numbers) * _EPSILON),
}
OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_COMPARISONS: dict[type, str] = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
AGGREGATES: dict[str, Callable[..., Values]] = {
    "count": Window.count_rows,
    "count_distinct": Window.count_distinct,
    "sum": Window.compute_sum,
    "mean": Window.compute_mean,
    "min": Window.find_min,
    "max": Window.find_max,
}
ORDERED_FUNCTIONS: dict[str, Callable[..., Values]] = {
    "row_number": Window.number_rows,
    "entity_number": Window.number_entities,
    "running_sum": Window.compute_running_sum,
    "previous": Window.get_previous,
}
_TEXT_PARAMETER_FUNCTIONS = "truncate", "format", "parse_time", "in_zone"


@lru_cache(maxsize=16_384)
def parse_formula(formula: str) -> ast.expr:
    if len(formula) > MAX_FORMULA_LENGTH:
        raise FormulaError(f"it has more than {MAX_FORMULA_LENGTH:,} characters")
    try:
        return ast.parse(formula.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FormulaError("it is not a valid expression") from None


def quote_column(name: str, log_name: str | None = None) -> str:
    """Return the notation of the column `name` of this log, or of the referenced log `log_name`."""
    parts = [name] if log_name is None else [log_name, name]
    if all(part.isascii() and part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return ".".join(parts)
    return f"column({', '.join(map(repr, parts))})"


def get_function_name(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def get_column_path(node: ast.AST) -> tuple[str, ...]:
    """Return (column,) or (log, column) if `node` names a column, and otherwise ()."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("column"), [ast.Constant(str(name))], []):
            return (name,)
        case ast.Attribute(ast.Name(log_name), name) | ast.Call(
            ast.Name("column"), [ast.Constant(str(log_name)), ast.Constant(str(name))], []
        ):
            return log_name, name
    return ()


def list_operands(node: ast.AST) -> list[str]:
    """Return the distinct columns of this log that `node` reads."""
    if (path := get_column_path(node)) or get_function_name(node) == "referenced":
        return list(path) if len(path) == 1 else []
    children = [*node.args, *node.keywords] if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return list(dict.fromkeys(name for child in children for name in list_operands(child)))


def get_group_level(node: ast.Call) -> str:
    """Return the argument `per` of the call `node`."""
    return next((_get_text(argument.value) for argument in node.keywords if argument.arg == "per"), "subject")


def is_contextual(node: ast.AST, frame: Frame) -> bool:
    """Return whether `node` has the same value in all rows of a subject, in any data."""
    if path := get_column_path(node):
        return path[-1] in (frame if len(path) == 1 else frame.referenced_frame).contextual_names
    if not isinstance(node, ast.Call):
        return all(is_contextual(child, frame) for child in ast.iter_child_nodes(node))
    name = get_function_name(node)
    if name in (*AGGREGATES, "entity_count", "opening"):
        return get_group_level(node) == "subject"
    return name not in (*ORDERED_FUNCTIONS, "referenced") and all(is_contextual(child, frame) for child in node.args)


@dataclass(frozen=True)
class Evaluator:
    """See `Window` for `observed` and `decimals`."""

    frame: Frame
    observed: np.ndarray | None = None
    decimals: int | None = None

    def evaluate(self, node: ast.expr) -> Values:
        """Return the value of `node` in each row. An undefined result, as of a division by zero, is null."""
        try:
            with np.errstate(all="ignore"):
                values = self._evaluate_node(node)
        except (
            TypeError,
            ValueError,
            OverflowError,
            RecursionError,
            pa.ArrowException,
        ):  # Arrow's messages can hold values.
            raise FormulaError("a function or an operator has invalid arguments") from None
        return np.where(np.isfinite(values), values, np.nan) if isinstance(values, np.ndarray) else values

    def _evaluate_node(self, node: ast.expr) -> Values:
        if path := get_column_path(node):
            return self.frame.get_column(*path) if len(path) == 1 else self._get_referenced_column(*path)
        match node:
            case ast.Constant(int(number) | float(number)):
                return np.full(len(self.frame), float(number))
            case ast.Constant(str(text)):
                return pa.repeat(text, len(self.frame))
            case ast.UnaryOp(ast.USub(), operand):
                return -to_numbers(self._evaluate_node(operand))
            case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
                return OPERATORS[type(operation)](*(to_numbers(self._evaluate_node(side)) for side in (left, right)))
            case ast.Compare(left, [ast.In()], [ast.List(items)]) if items:
                values = self._evaluate_node(left)
                return np.max([_compare_values("equal", values, self._evaluate_node(item)) for item in items], axis=0)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                return _compare_values(_COMPARISONS[type(comparison)], *map(self._evaluate_node, (left, right)))
            case ast.Call(ast.Name(name)) if name in AGGREGATES | ORDERED_FUNCTIONS:
                return self._evaluate_window_function(name, node)
            case ast.Call(ast.Name("entity_count"), [], []):
                window = Window(self.frame.subject_indices, np.zeros(len(self.frame)))
                return window.count_distinct(self.frame.get_groups("entity").astype(float))
            case ast.Call(ast.Name("step"), [argument, ast.List(bounds), ast.List(labels)], []):
                return _look_up_steps(
                    self._evaluate_node(argument), *(list(map(ast.literal_eval, items)) for items in (bounds, labels))
                )
            case ast.Call(ast.Name("referenced"), [argument], []):
                return self.frame.take_referenced(Evaluator(self.frame.referenced_frame).evaluate(argument), "entity")
            case ast.Call(ast.Name(name), [argument, text], []) if name in _TEXT_PARAMETER_FUNCTIONS:
                return TIME_FUNCTIONS[name](self._evaluate_node(argument), _get_text(text))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self._evaluate_node, arguments))
        raise FormulaError(f"{ast.unparse(node)!r} is not supported")

    def _get_referenced_column(self, log_name: str, name: str) -> Values:
        referenced_frame = self.frame.referenced_frame
        if log_name != self.frame.referenced_name:
            raise FormulaError(f"the log does not reference a log {log_name!r}")
        per = "subject" if name in referenced_frame.contextual_names else "entity"
        return self.frame.take_referenced(referenced_frame.get_column(name), per)

    def _evaluate_window_function(self, name: str, node: ast.Call) -> Values:
        options = {argument.arg: argument.value for argument in node.keywords if argument.arg != "per"}
        order_node = options.pop("order_by", None) if name in ORDERED_FUNCTIONS else None
        order_keys = np.zeros(len(self.frame)) if order_node is None else to_sort_keys(self._evaluate_node(order_node))
        groups = self.frame.get_groups(get_group_level(node))
        window = Window(groups, np.nan_to_num(order_keys, nan=np.inf), self.observed, self.decimals)
        arguments: list[Any] = [self.frame.get_groups("entity")] if name == "entity_number" else []
        arguments += map(self._evaluate_node, node.args)
        text_options = {str(key): _get_text(value) for key, value in options.items()}
        return (AGGREGATES | ORDERED_FUNCTIONS)[name](window, *arguments, **text_options)


def _get_text(node: ast.expr) -> str:
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        raise FormulaError(f"{ast.unparse(node)!r} must be a quoted string")
    return node.value


def _round_values(rounding: str, values: Values, decimals: Values | None = None) -> np.ndarray:
    scale = 1.0 if decimals is None else 10.0 ** to_numbers(decimals)
    return ROUNDINGS[rounding](to_numbers(values) * scale) / scale


def _compare_values(arrow_function: str, left: Values, right: Values) -> np.ndarray:
    def convert_operand(values: Values) -> pa.Array:
        if is_text(values):
            return values
        return pa.array(
            to_microseconds(values, is_local=True) if is_time(values) else to_numbers(values), from_pandas=True
        )

    return to_numbers(pc.call_function(arrow_function, [convert_operand(left), convert_operand(right)]))


def _look_up_steps(values: Values, bounds: list[float], labels: list[Any]) -> pa.Array:
    """Return `labels[i]` for each of `values` that has reached i of the ascending `bounds`."""
    if len(labels) != len(bounds) + 1 or sorted(bounds) != bounds:
        raise FormulaError("step needs ascending bounds, and one more label than bounds")
    numbers = to_numbers(values)
    return take_values(pa.array(labels), np.where(np.isnan(numbers), -1, np.searchsorted(bounds, numbers, "right")))


def _select_values(condition: Values, true_values: Values, false_values: Values) -> Values:
    """A null `condition` selects `false_values`."""
    mask = np.nan_to_num(to_numbers(condition)) != 0
    if is_time(true_values) or is_text(true_values):
        return pc.if_else(mask, true_values, convert_values(false_values, true_values.type, None))
    return np.where(mask, to_numbers(true_values), to_numbers(false_values))


_FUNCTIONS: dict[str, Callable[..., Values]] = {
    **{name: function for name, function in TIME_FUNCTIONS.items() if name not in _TEXT_PARAMETER_FUNCTIONS},
    **{name: partial(_round_values, name) for name in ROUNDINGS},
    "abs": lambda values: np.abs(to_numbers(values)),
    "least": lambda *arguments: reduce(np.fmin, map(to_numbers, arguments)),
    "greatest": lambda *arguments: reduce(np.fmax, map(to_numbers, arguments)),
    "coalesce": lambda values, default: _select_values(get_valid_mask(values), values, default),
    "where": _select_values,
    "timestamp": lambda text: pc.cast(text, pa.timestamp("us")),
}
