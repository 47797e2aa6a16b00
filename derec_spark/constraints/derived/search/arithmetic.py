"""Proposes sums, differences, products, ratios and constant rates.

Each target is tested against a bounded number of operands, so the cost of the templates is linear in the width.
"""

import ast
from collections.abc import Iterator, Sequence
from functools import cache
from string import ascii_lowercase

import numpy as np

from derec_spark.constraints.derived.comparison import Target
from derec_spark.constraints.derived.formulas import OPERATORS, list_operands, parse_formula
from derec_spark.constraints.derived.search.candidates import (
    Candidate,
    Family,
    add_offset,
    find_simplest_number,
    fit_rounding,
    format_number,
    propose_linear_formulas,
)
from derec_spark.constraints.derived.search.probe import Probe, TermMatrix, get_screen_tolerances, select_best

OPERAND_LIMITS = {2: 48, 3: 14}
"""The number of operands that are tried, by the number of operands in a template."""
MAX_SUM_TERMS = 12
MAX_CANDIDATES_PER_TEMPLATE = 3
CORRELATION_ROW_COUNT = 96
MIN_RATE_CORRELATION = 0.4
TEMPLATES = {
    "{a} + {b}": Family.SUM,
    "{a} - {b}": Family.SUM,
    "{a} + {b} + {c}": Family.SUM,
    "{a} + {b} - {c}": Family.SUM,
    "{a} - {b} - {c}": Family.SUM,
    "{a} * {b}": Family.PRODUCT,
    "{a} / {b}": Family.PRODUCT,
    "{a} * {b} * {c}": Family.PRODUCT,
    "{a} * {b} / {c}": Family.PRODUCT,
    "{a} * {b} + {c}": Family.PRODUCT,
    "{a} * {b} - {c}": Family.PRODUCT,
    "({a} + {b}) * {c}": Family.PRODUCT,
    "({a} - {b}) * {c}": Family.PRODUCT,
    "({a} - {b}) / {c}": Family.PRODUCT,
} | {
    f"{base} * (1 {sign} {rate}{unit})": Family.PRODUCT
    for base, rate in (("{a}", "{b}"), ("{a} * {b}", "{c}"))
    for sign in "+-"
    for unit in ("", " / 100")
}
SCALED_TEMPLATES = {
    "{a} * {b}": Family.PRODUCT,
    "{a} / {b}": Family.PRODUCT,
    "{a} / {b} ** 2": Family.PRODUCT,
    "({a} - {b}) / {a}": Family.PRODUCT,
    "({a} - {b}) / {b}": Family.PRODUCT,
    "{a} / ({a} + {b})": Family.PRODUCT,
    "({a} + {b})": Family.SUM,
    "({a} - {b})": Family.SUM,
}
"""The templates that are tried with any constant factor, such as that of a percentage."""


def propose_arithmetic(probe: Probe, target: Target, matrix: TermMatrix) -> Iterator[Candidate]:
    """`matrix` has the possible operands."""
    many_rows = probe.select_rows(target.is_informative, CORRELATION_ROW_COUNT)
    correlations = matrix.compute_correlations(target, many_rows)
    for formula in propose_rates(target, matrix, correlations):
        yield Candidate(target.name, formula, Family.RATE)
    operands = rank_operands(correlations, probe.get_distances(matrix.terms, target.name))
    rows = probe.select_rows(target.is_informative)
    observed, tolerances = target.get_numbers()[rows], get_screen_tolerances(target, rows)
    values = np.nan_to_num(matrix.values[np.ix_(operands, rows)])
    for template, family in TEMPLATES.items():
        for indices in match_template(template, values, observed, tolerances):
            for expression in _fill_template(template, matrix, operands[indices], target):
                yield Candidate(target.name, fit_rounding(target, expression), family)
    for template, family in SCALED_TEMPLATES.items():
        for indices in _match_scaled_template(template, values, observed, tolerances):
            expression = format_template(template, [matrix.terms[index] for index in operands[indices]])
            for formula in propose_linear_formulas(target, expression, target.evaluate(parse_formula(expression))):
                yield Candidate(target.name, formula, family)
    # An outlier breaks a least-squares fit, so there are two attempts on different rows.
    for fit_rows in many_rows[::2], many_rows[1::2]:
        yield from _propose_weighted_sum(target, matrix, operands, fit_rows)


def propose_rates(target: Target, matrix: TermMatrix, correlations: np.ndarray) -> Iterator[str]:
    """Yield linear functions of the terms that are most correlated with `target`."""
    for index in np.argsort(-correlations, kind="stable")[:MAX_CANDIDATES_PER_TEMPLATE]:
        if correlations[index] >= MIN_RATE_CORRELATION:
            yield from propose_linear_formulas(target, matrix.terms[index], matrix.values[index])


def rank_operands(correlations: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the indices of the likeliest operands: alternately the most correlated term and the nearest column."""
    orders = np.argsort(-correlations, kind="stable"), np.argsort(np.where(distances, distances, 4), kind="stable")
    indices = np.column_stack(orders).ravel()
    indices = indices[np.sort(np.unique(indices, return_index=True)[1])]
    return indices[correlations[indices] >= 0][: max(OPERAND_LIMITS.values())]


def match_template(template: str, values: np.ndarray, observed: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    """Return the combinations of the operands `values`, terms by rows, for which `template` best fits `observed`."""
    combinations = _list_combinations(template, len(values))
    # Most combinations fit none of the first rows, and need no further test.
    first_results = _evaluate_template(template, values[:, :5], combinations)
    combinations = combinations[(np.abs(first_results - observed[:5]) <= tolerances[:5]).any(axis=1)]
    if not len(combinations):
        return combinations
    hit_counts = (np.abs(_evaluate_template(template, values, combinations) - observed) <= tolerances).sum(axis=1)
    return combinations[select_best(hit_counts, len(observed), MAX_CANDIDATES_PER_TEMPLATE)]


def format_template(template: str, terms: Sequence[str]) -> str:
    return template.format_map(dict(zip(ascii_lowercase, terms, strict=False)))


def _match_scaled_template(
    template: str, values: np.ndarray, observed: np.ndarray, tolerances: np.ndarray
) -> np.ndarray:
    combinations = _list_combinations(template, len(values))
    results = _evaluate_template(template, values, combinations)
    factors = np.sort(observed / results, axis=1)[:, len(observed) // 2, None]
    hit_counts = (np.abs(factors * results - observed) <= tolerances + 1e-3 * np.abs(observed)).sum(axis=1)
    return combinations[select_best(hit_counts - 2, len(observed), 2)]


@cache
def _parse_template(template: str) -> ast.expr:
    return parse_formula(format_template(template, ascii_lowercase))


@cache
def _list_combinations(template: str, term_count: int) -> np.ndarray:
    """Return the tuples of distinct term indices, without those that only swap the operands of a symmetric template."""
    arity = len(list_operands(_parse_template(template)))
    combinations = np.indices([min(term_count, OPERAND_LIMITS.get(arity, term_count))] * arity).reshape(arity, -1).T
    samples, identity = np.pi ** np.arange(1, arity + 1)[:, None], np.arange(arity)
    for first, second in zip(*np.triu_indices(arity, 1), strict=True):
        swapped = identity.copy()
        swapped[[first, second]] = second, first
        is_symmetric = np.allclose(*_evaluate_template(template, samples, np.array([identity, swapped])))
        comparison = np.less if is_symmetric else np.not_equal
        combinations = combinations[comparison(combinations[:, first], combinations[:, second])]
    return combinations


def _evaluate_template(template: str, values: np.ndarray, combinations: np.ndarray) -> np.ndarray:
    def evaluate_node(node: ast.expr) -> np.ndarray:
        if isinstance(node, ast.BinOp):
            return OPERATORS[type(node.op)](evaluate_node(node.left), evaluate_node(node.right))
        if isinstance(node, ast.UnaryOp):
            return -evaluate_node(node.operand)
        if isinstance(node, ast.Name):
            return values[combinations[:, ascii_lowercase.index(node.id)]]
        return ast.literal_eval(node)

    return evaluate_node(_parse_template(template))


def _fill_template(template: str, matrix: TermMatrix, indices: Sequence[int], target: Target) -> set[str]:
    """Return `template` with the terms at `indices`. A term that is null where `target` is not can count as 0."""
    terms = [matrix.terms[index] for index in indices]
    has_nulls = np.isnan(matrix.values[indices][:, target.is_present]).any(axis=1)
    filled_terms = [f"coalesce({term}, 0)" if flag else term for term, flag in zip(terms, has_nulls, strict=True)]
    return {format_template(template, terms), format_template(template, filled_terms)}


def _propose_weighted_sum(
    target: Target, matrix: TermMatrix, operands: np.ndarray, rows: np.ndarray
) -> Iterator[Candidate]:
    """Select terms by orthogonal least squares until only rounding errors remain, and simplify their weights."""
    values = np.nan_to_num(matrix.values[np.ix_(operands, rows)], posinf=0, neginf=0)
    observed = target.get_numbers()[rows]
    tolerance = target.step / 2 + 2 * target.float_tolerances[rows].max(initial=0)
    if len(rows) < 16 or not len(operands) or not np.isfinite(np.abs(observed).sum() ** 2 + np.abs(values).sum() ** 2):
        return
    basis, residuals = values - values.mean(axis=1, keepdims=True), observed - observed.mean()
    min_norms = 1e-14 * np.sum(basis**2, axis=1)
    selected: list[int] = []
    while np.abs(residuals).max() > 1.5 * tolerance:
        norms = np.sum(basis**2, axis=1)
        gains = np.where(norms > min_norms, (basis @ residuals) ** 2 / norms, 0)
        if len(selected) >= min(MAX_SUM_TERMS + 4, len(rows) // 3) or not gains.any():
            return
        selected.append(gains.argmax())
        direction = basis[selected[-1]] / np.sqrt(norms[selected[-1]])
        basis, residuals = (
            basis - np.outer(basis @ direction, direction),
            residuals - (residuals @ direction) * direction,
        )
    design = np.column_stack([*values[selected], np.ones(len(rows))])
    estimates = np.linalg.lstsq(design, observed)[0][:-1]
    for decimals in range(4):
        weights = estimates.round(decimals)
        offsets = observed - weights @ values[selected]
        if np.ptp(offsets) <= 2.001 * tolerance and 2 <= np.count_nonzero(weights) <= MAX_SUM_TERMS:
            order = np.lexsort([operands[selected], weights < 0])
            order = order[weights[order] != 0]
            template = _build_sum_template(weights[order])
            intercept = find_simplest_number(offsets.max() - 1.001 * tolerance, offsets.min() + 1.001 * tolerance)
            for expression in _fill_template(
                add_offset(template, intercept), matrix, operands[selected][order], target
            ):
                family = Family.SUM if (np.abs(weights[order]) == 1).all() else Family.WEIGHTED_SUM
                yield Candidate(target.name, fit_rounding(target, expression), family)
            return


def _build_sum_template(weights: np.ndarray) -> str:
    terms = []
    for weight, name in zip(weights, ascii_lowercase, strict=False):
        factor = "" if abs(weight) == 1 else f"{format_number(abs(weight))} * "
        terms.append(f"{'+' if weight > 0 else '-'} {factor}{{{name}}}")
    return " ".join(terms).removeprefix("+ ")
