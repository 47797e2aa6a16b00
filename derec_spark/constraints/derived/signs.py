"""Keeps a difference or a running total non-negative if the real one is, by reducing what it subtracts."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.column import DerivedColumn, is_entity_constant
from derec_spark.constraints.derived.comparison import encode_values, split_opening
from derec_spark.constraints.derived.formulas import Evaluator
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.support import is_lookup
from derec_spark.constraints.derived.values import is_number_type, to_numbers
from derec_spark.constraints.derived.windows import mark_run_starts
from derec_spark.encoding.columns.conversions import is_text_type
from derec_spark.encoding.protection import has_min_subjects

MAX_REDUCTION_ROUNDS = 40


def find_subtrahend(frame: Frame, column: DerivedColumn, fixed_columns: Collection[str]) -> str | None:
    """Return the operand that can make the non-negative `column` negative, and that cannot when it is 0.

    `fixed_columns` must not be changed, nor must a column that another one determines.
    """
    if not is_number_type(column.data_type) or column.is_sampled or "opening" in column.helpers:
        return None
    if has_min_subjects(to_numbers(frame.get_column(column.name)) < 0, frame.subject_indices):
        return None
    for name in column.operands:
        operand = frame.get_column(name)
        if name in fixed_columns or name in frame.contextual_names or not is_number_type(operand.type):
            continue
        numbers = to_numbers(operand)
        at_zero, *at_extremes = (
            _turns_negative(frame, column, name, number)
            for number in (0, np.fmin.reduce(numbers), np.fmax.reduce(numbers))
        )
        is_shared = _is_running_total(column) and is_entity_constant(frame, name)
        if any(at_extremes) and not (at_zero or is_shared or is_determined(frame, name, column.name)):
            return name
    return None


def reduce_subtrahend(frame: Frame, column: DerivedColumn, name: str, rng: np.random.Generator) -> pa.Array:
    """Return the operand `name` with another row's value of smaller magnitude wherever `column` would be negative.

    Repeating this until the result is valid samples from the operand's distribution, truncated at the row's limit.
    """
    donors = operand = frame.get_column(name)
    magnitudes = np.abs(to_numbers(donors))
    donor_order, rows = np.argsort(magnitudes), np.arange(len(frame))
    # A value of the smallest magnitude can still be replaced with one of the opposite sign.
    min_count = np.sum(magnitudes == np.fmin.reduce(magnitudes, initial=np.inf))
    groups = rows if frame.log.entity_indices is None else frame.log.entity_indices
    for round_index in range(MAX_REDUCTION_ROUNDS):
        is_negative = to_numbers(column.compute(frame.replace_column(name, operand), rng)) < 0
        smaller_counts = np.searchsorted(magnitudes[donor_order], np.nan_to_num(magnitudes[rows]))
        smaller_counts = smaller_counts.clip(min=min_count)
        is_reduced = is_negative & ~np.isnan(magnitudes[rows])
        if not is_reduced.any():
            break
        if _is_running_total(column) and round_index < MAX_REDUCTION_ROUNDS // 2:
            is_reduced &= mark_run_starts(frame.subject_indices, is_reduced)  # The next rows may need no change.
        positions = (rng.random(groups.max() + 1)[groups] * smaller_counts).astype(int)
        rows = np.where(is_reduced, donor_order[positions], rows)
        operand = donors.take(rows)
    return operand


def _is_running_total(column: DerivedColumn) -> bool:
    return "running_sum(" in column.formula


def _turns_negative(frame: Frame, column: DerivedColumn, name: str, number: float) -> bool:
    constant_frame = frame.replace_column(name, pa.repeat(float(number), len(frame)))
    results = to_numbers(Evaluator(constant_frame).evaluate(split_opening(column.formula)[1]))
    return has_min_subjects(results < -1e-9, frame.subject_indices)


def is_determined(frame: Frame, name: str, result_name: str) -> bool:
    """Return whether a child column other than `result_name` determines the column `name`, as a lookup does."""
    codes, is_tested = encode_values(frame.get_column(name)), np.ones(len(frame), bool)
    keys = (frame.get_column(key) for key in frame.log.child.column_names if key not in (name, result_name))
    return not is_entity_constant(frame, name) and any(
        is_lookup(encode_values(key), codes, is_tested)
        for key in keys
        if is_text_type(key.type) or pa.types.is_integer(key.type)
    )
