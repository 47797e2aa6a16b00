"""Keeps the inequalities between a derived column and sampled columns, which the model cannot see."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.column import DerivedColumn, is_entity_constant
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.signs import is_determined
from derec_spark.constraints.derived.support import MIN_EVIDENCE
from derec_spark.constraints.derived.values import is_number_type, to_numbers
from derec_spark.encoding.protection import has_min_subjects

_TOLERANCE = 1e-9


def find_bounded_columns(frame: Frame, column: DerivedColumn, fixed_columns: Collection[str]) -> dict[str, int]:
    """Return the child columns that are never above `column`, with the sign 1, or never below it, with -1."""
    if not is_number_type(column.data_type) or column.is_sampled:
        return {}
    limits, signs = to_numbers(frame.get_column(column.name)), {}
    for field in frame.log.child.schema:
        if field.name in fixed_columns or not is_number_type(field.type):
            continue
        numbers = to_numbers(frame.get_column(field.name))
        for sign in 1, -1:
            if (
                _is_upper_bound(sign * limits, sign * numbers, frame.subject_indices)
                and (is_entity_constant(frame, column.name) or not is_entity_constant(frame, field.name))
                and not is_determined(frame, field.name, column.name)
            ):
                signs[field.name] = sign
    return signs


def resample_beyond_limits(frame: Frame, name: str, limits: pa.Array, sign: int, rng: np.random.Generator) -> pa.Array:
    """Return the column `name` with each value beyond `limits` replaced by another row's value within them.

    If no row has such a value, the nearest one is used. The rows of an entity share their random number.
    """
    column = frame.get_column(name)
    numbers, upper_limits = sign * to_numbers(column), sign * to_numbers(limits) + _TOLERANCE
    order, rows = np.argsort(numbers), np.arange(len(frame))
    groups = rows if frame.log.entity_indices is None else frame.log.entity_indices
    valid_counts = np.searchsorted(numbers[order], np.nan_to_num(upper_limits), "right")
    positions = (rng.random(groups.max(initial=0) + 1)[groups] * valid_counts).astype(int)
    return column.take(np.where(numbers > upper_limits, order[positions], rows))


def _is_upper_bound(limits: np.ndarray, numbers: np.ndarray, subject_indices: np.ndarray) -> bool:
    """Return whether fewer than MIN_SUBJECTS subjects exceed `limits`, and many would if they were independent."""
    is_violation = numbers > limits + _TOLERANCE
    if has_min_subjects(is_violation, subject_indices):
        return False
    is_tested = ~np.isnan(numbers + limits)
    if not is_tested.any():
        return False
    chance = np.searchsorted(np.sort(limits[is_tested]) + _TOLERANCE, numbers[is_tested]).mean() / is_tested.sum()
    return bool(chance * len(np.unique(subject_indices[is_tested])) >= MIN_EVIDENCE)
