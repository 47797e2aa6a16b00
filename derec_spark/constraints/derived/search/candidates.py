"""A proposed formula, and the fit of its rounding and constants."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from derec_spark.constraints.derived.comparison import Target
from derec_spark.constraints.derived.formulas import ROUNDINGS, parse_formula
from derec_spark.constraints.derived.values import to_numbers

MAX_SIGNIFICANT_DIGITS = 8
MAX_FIT_ROWS = 200


class Family(IntEnum):
    """The types of formulas. If several compute a column, or compute columns from each other, the first is used."""

    TIME_RANK = auto()
    RUNNING_TOTAL = auto()
    RANK = auto()
    AGGREGATE = auto()
    REFERENCED_COPY = auto()
    COPY = auto()
    TIME = auto()
    PRODUCT = auto()
    """Precedes sums, because the inverse of a sum is exact and that of a product is not."""
    RATE = auto()
    SUM = auto()
    WEIGHTED_SUM = auto()
    """Has so many constants that it is only trusted without exceptions."""
    STEP = auto()


@dataclass(frozen=True)
class Candidate:
    name: str
    formula: str
    family: Family


def format_number(number: float) -> str:
    return np.format_float_positional(number + 0.0, precision=15, fractional=False, trim="-")


def add_offset(expression: str, offset: float) -> str:
    return f"{expression} {'+' if offset > 0 else '-'} {format_number(abs(offset))}" if offset else expression


def find_mode(numbers: np.ndarray) -> float:
    """Return the most frequent of the finite `numbers`, or 0 if there are none."""
    distinct_numbers, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    return float(distinct_numbers[counts.argmax()]) if len(counts) else 0.0


def find_simplest_number(low: float, high: float) -> float:
    """Return a number between `low` and `high` that has the fewest significant digits."""
    roundings = (round((low + high) / 2, decimals) for decimals in range(-15, 16))
    return float(next((number for number in roundings if low <= number <= high), (low + high) / 2))


def fit_rounding(target: Target, expression: str, *, allows_offset: bool = False) -> str:
    """Return `expression` with the rounding, and optionally the constant offset, that equal `target` most often."""
    values = to_numbers(target.evaluate(parse_formula(expression)))
    if target.decimals is None:
        return expression
    scale = 10.0**target.decimals
    scaled_values, observed = values * scale, np.rint(target.get_numbers() * scale)
    variants = {expression: np.round(scaled_values, 3)} | {
        f"{name}({expression}{f', {target.decimals}' if target.decimals else ''})": function(scaled_values)
        for name, function in ROUNDINGS.items()
    }
    match_counts = {formula: np.sum(results == observed) for formula, results in variants.items()}
    for formula, results in variants.items() if allows_offset else ():
        offset = np.rint(find_mode(observed - results))
        match_counts[add_offset(formula, offset / scale)] = np.sum(results + offset == observed)
    return max(match_counts, key=match_counts.__getitem__)


def propose_linear_formulas(target: Target, expression: str, values: np.ndarray) -> Iterator[str]:
    """Yield the best multiple of `expression`, whose results are `values`, without and with an intercept."""
    rows = np.flatnonzero(target.is_informative & np.isfinite(values + target.get_numbers()))
    rows = rows[:: len(rows) // MAX_FIT_ROWS + 1]
    rows = rows[np.argsort(values[rows], kind="stable")]
    half = len(rows) // 2
    if half < 3:
        return
    x, y, tolerance = values[rows], target.get_numbers()[rows], 2 * np.median(target.float_tolerances[rows])
    width = target.step + tolerance
    large_rows = np.argsort(-np.abs(x), kind="stable")[:half]
    estimates = np.median(y[large_rows] / x[large_rows]), np.median((y[-half:] - y[:half]) / (x[-half:] - x[:half]))
    for has_intercept, estimate in enumerate(estimates):
        if not (np.isfinite(estimate) and estimate):
            continue
        slopes = _list_simple_slopes(expression, estimate)
        residuals = np.sort(y - np.array(list(slopes.values()))[:, None] * x)
        # The residuals of a rounded formula lie in an interval of the rounding step's width.
        counts = np.array([np.searchsorted(row, row + width, "right") for row in residuals]) - np.arange(len(rows))
        if not has_intercept:
            counts = counts * (np.abs(residuals + width / 2) <= width)
        slope_index, start = np.unravel_index(counts.argmax(), counts.shape)
        if counts.max() < half:
            continue
        product = list(slopes)[slope_index]
        yield fit_rounding(target, product, allows_offset=bool(has_intercept))
        if has_intercept:
            low, high = residuals[slope_index, [start, start + counts.max() - 1]]
            intercept = find_simplest_number(high - 0.499 * width, low + 0.499 * width)
            yield fit_rounding(target, add_offset(product, intercept))


def _list_simple_slopes(expression: str, estimate: float) -> dict[str, float]:
    """Return the products of `expression` with roundings of `estimate`, simplest first, and their factors."""
    slopes = {}
    for digits in range(MAX_SIGNIFICANT_DIGITS):
        factor, divisor = (float(f"{number:.{digits}e}") for number in (estimate, 1 / estimate))
        slopes[expression if factor == 1 else f"{expression} * {format_number(factor)}"] = factor
        slopes[expression if divisor == 1 else f"{expression} / {format_number(divisor)}"] = 1 / divisor
    return slopes
