"""Finds linear predictors and inequalities that relate an ordered sub-column to values sampled before it."""

from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.references import ColumnReference
from derec_spark.constraints.significance import zero_insignificant_gain
from derec_spark.encoding.sub_columns import SubColumn

MAX_LINEAR_REFERENCES = 3
MIN_REFERENCE_GAIN = 0.12
"""Minimum reduction of the mean log distance to the prediction, in nats, relative to permuted predictions."""
MIN_ROW_COUNT = 20


@dataclass(frozen=True)
class LinearReference:
    """Predicts a sub-column as `slope` * (value of `reference`) + `intercept`."""

    reference: ColumnReference
    slope: float = 1.0
    intercept: float = 0.0

    def predict_quantized(self, values: np.ndarray, sub_column: SubColumn) -> np.ndarray:
        return np.rint(sub_column.quantize_values(self.slope * values + self.intercept))


@dataclass(frozen=True)
class Inequality:
    reference: ColumnReference
    sign: int
    """1 if the sub-column is never less than `reference`, -1 if it is never greater."""
    is_strict: bool = False


def find_linear_references(
    sub_column: SubColumn,
    quantized_values: np.ndarray,
    subject_indices: np.ndarray,
    weights: np.ndarray,
    candidates: dict[ColumnReference, tuple[SubColumn, np.ndarray]],
) -> list[LinearReference]:
    """Greedily select the linear references that most reduce the log distance to the nearest prediction.

    `quantized_values` are the targets, and `weights` their row weights. `candidates` maps each available reference to
    its sub-column and its dequantized values in the same rows. Each reference is selected at most once.
    """
    permutation = np.random.default_rng(0).permutation(len(quantized_values))
    permuted_distances = np.log1p(np.abs(quantized_values - quantized_values[permutation]))
    marginal_distance = np.nanmean(permuted_distances) if not np.isnan(permuted_distances).all() else 0.0
    distances = {}
    for reference, (other_sub_column, values) in candidates.items():
        for linear_reference in _propose_linear_references(
            reference, sub_column, sub_column.dequantize_values(quantized_values), other_sub_column, values
        ):
            predictions = linear_reference.predict_quantized(values, sub_column)
            distances[linear_reference] = [
                np.nan_to_num(np.log1p(np.abs(quantized_values - predicted)), nan=marginal_distance)
                for predicted in (predictions, predictions[permutation])
            ]
    selected: list[LinearReference] = []
    min_distances = np.full(len(quantized_values), np.inf)

    def compute_gain(linear_reference: LinearReference) -> float:
        observed, permuted = (np.minimum(distance, min_distances) for distance in distances[linear_reference])
        gain = min(np.average(permuted, weights=weights), marginal_distance) - np.average(observed, weights=weights)
        return zero_insignificant_gain(float(gain), permuted - observed, weights, subject_indices)

    while (
        distances
        and len(selected) < MAX_LINEAR_REFERENCES
        and compute_gain(best := max(distances, key=compute_gain)) >= MIN_REFERENCE_GAIN
    ):
        selected.append(best)
        min_distances = np.minimum(min_distances, distances[best][0])
        distances = {other: pair for other, pair in distances.items() if other.reference != best.reference}
    return selected


def find_inequalities(reference: ColumnReference, values: np.ndarray, other_values: np.ndarray) -> list[Inequality]:
    """Return the inequalities between `values` and `other_values` that hold in every row where both are non-null.

    The result is empty if the two ranges are disjoint, because the ranges then imply the inequality.
    """
    is_complete = ~np.isnan(values + other_values)
    values, other_values = values[is_complete], other_values[is_complete]
    if len(values) < MIN_ROW_COUNT or values.min() > other_values.max() or values.max() < other_values.min():
        return []
    min_gaps = {sign: (sign * (values - other_values)).min() for sign in (1, -1)}
    return [Inequality(reference, sign, is_strict=bool(gap > 0)) for sign, gap in min_gaps.items() if gap >= 0]


def _propose_linear_references(
    reference: ColumnReference,
    sub_column: SubColumn,
    values: np.ndarray,
    other_sub_column: SubColumn,
    other_values: np.ndarray,
) -> list[LinearReference]:
    """Return the candidate linear references from `other_values` to `values`.

    They are the identity, if the units match, and a robust line whose slope is the ratio of the interquartile ranges
    and whose intercept is the median residual, both rounded.
    """
    linear_references = [LinearReference(reference)] if sub_column.unit == other_sub_column.unit else []
    is_complete = ~np.isnan(values + other_values)
    if is_complete.sum() < MIN_ROW_COUNT or reference.scope == "previous":
        return linear_references
    (y1, y2, y3), (x1, x2, x3) = (
        np.quantile(series[is_complete], [0.25, 0.5, 0.75]) for series in (values, other_values)
    )
    if x3 > x1 and y3 > y1:
        sign = np.sign(np.sum(np.sign(values[is_complete] - y2) * np.sign(other_values[is_complete] - x2)))
        slope = float(f"{sign * (y3 - y1) / (x3 - x1):.2g}")
        rounding_step = 10 ** np.floor(np.log10((y3 - y1) / 10))
        median_residual = np.median(values[is_complete] - slope * other_values[is_complete])
        intercept = float(np.rint(median_residual / rounding_step) * rounding_step)
        linear_references.append(LinearReference(reference, slope, intercept))
    return linear_references
