"""One derived column: its formula, and the helper columns that are sampled for what the formula does not determine."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.constraints.derived.comparison import Comparison, Target, compare_formula, encode_values, split_opening
from derec_spark.constraints.derived.formulas import Evaluator, get_column_path, list_operands, parse_formula
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.values import (
    Values,
    convert_values,
    get_valid_mask,
    is_number_type,
    take_values,
    to_numbers,
)
from derec_spark.constraints.derived.windows import Window
from derec_spark.encoding.columns.conversions import nullify_outside_mask, to_mask
from derec_spark.encoding.protection import has_min_subjects

HelperRole = Literal["opening", "exception", "fallback", "is_null"]
ExceptionForm = Literal["value", "difference", "ratio"]


@dataclass(frozen=True, kw_only=True)
class DerivedColumn:
    name: str
    formula: str
    arrow_schema: str
    """A schema with only this column, serialized and base64-encoded."""
    is_contextual: bool
    is_entity_constant: bool = False
    """Whether the rows of an entity share the value, which sampled helper columns would not guarantee."""
    decimals: int | None
    nullable: bool
    """Whether the column can be null where the formula is null."""
    helpers: dict[HelperRole, str] = field(default_factory=dict)
    """The names of the helper columns.

    `opening` is the value of `opening()`. `exception` is null where the formula holds, so it is also the flag of the
    exceptions. `fallback` is the column's value where the formula is null. `is_null` marks nulls where it is not.
    """
    exception_form: ExceptionForm = "value"
    """Whether `exception` has the column's value, or its difference from or ratio to the formula's result."""
    is_anchored_at_min: bool = False
    """Whether `opening` has the group's lowest value instead, so that a balance that is never negative cannot be."""
    subtrahend: str | None = None
    """The operand that is reduced in the rows where the column would be negative."""
    bounded_columns: dict[str, int] = field(default_factory=dict)
    """The sampled columns that are at most this one, with the sign 1, or at least this one, with -1."""

    @staticmethod
    def fit(target: Target, formula: str) -> "DerivedColumn":
        """Add a helper column for each type of deviation from `formula` that at least MIN_SUBJECTS subjects have."""
        frame, comparison = target.frame, compare_formula(target, formula)
        is_defined = get_valid_mask(comparison.computed)
        masks: dict[HelperRole, np.ndarray] = {
            "exception": comparison.is_violation,
            "fallback": target.is_present & ~is_defined,
            "is_null": ~target.is_present & is_defined,
        }
        roles: list[HelperRole] = ["opening"] if comparison.openings is not None else []
        roles += [role for role, mask in masks.items() if has_min_subjects(mask, frame.subject_indices)]
        separator = "#"
        while any(name.startswith(target.name + separator) for name in frame.column_names):
            separator += "#"
        return DerivedColumn(
            name=target.name,
            formula=formula,
            arrow_schema=b64encode(pa.schema({target.name: target.column.type}).serialize()).decode(),
            is_contextual=target.name in frame.contextual_names,
            is_entity_constant=bool(roles) and is_entity_constant(frame, target.name),
            decimals=target.decimals,
            nullable=has_min_subjects(~target.is_present & ~is_defined, frame.subject_indices),
            is_anchored_at_min=comparison.openings is not None and _has_floor_at_zero(target, comparison.openings),
            helpers={role: f"{target.name}{separator}{role}" for role in roles},
            exception_form=_select_exception_form(target, comparison) if "exception" in roles else "value",
        )

    @property
    def data_type(self) -> pa.DataType:
        return pa.ipc.read_schema(pa.py_buffer(b64decode(self.arrow_schema))).types[0]

    @property
    def operands(self) -> list[str]:
        return list_operands(parse_formula(self.formula))

    @property
    def is_sampled(self) -> bool:
        """Whether the column is sampled and then renumbered, because it is the order of its own row numbers."""
        return self.name in self.operands

    @property
    def numeric_helpers(self) -> list[str]:
        """The helper columns that hold quantities, which must not be mistaken for identifiers, codes or times."""
        is_quantity = is_number_type(self.data_type) and not get_column_path(parse_formula(self.formula))
        return [
            name
            for role, name in self.helpers.items()
            if (is_quantity and role != "is_null") or (role == "exception" and self.exception_form != "value")
        ]

    def is_helper_contextual(self, role: HelperRole) -> bool:
        return self.is_contextual or (role == "opening" and split_opening(self.formula)[0] == "subject")

    def compare(self, frame: Frame) -> Comparison:
        return compare_formula(Target(frame, self.name, self.decimals), self.formula)

    def extract_helpers(self, frame: Frame) -> dict[HelperRole, pa.Array]:
        """Return the values of the helper columns in each row of `frame`, which has the real column."""
        if not self.helpers:
            return {}
        comparison, column = self.compare(frame), frame.get_column(self.name)
        is_defined = get_valid_mask(comparison.computed)
        helpers: dict[HelperRole, pa.Array] = {}
        for role in self.helpers:
            if role == "opening":
                anchors = self._find_group_min(frame, column) if self.is_anchored_at_min else comparison.openings
                helpers[role] = convert_values(anchors, pa.float64(), self.decimals)
            elif role == "exception":
                helpers[role] = nullify_outside_mask(
                    self._encode_exceptions(column, comparison), comparison.is_violation
                )
            elif role == "fallback":
                helpers[role] = nullify_outside_mask(column, ~is_defined)
            else:
                helpers[role] = pa.array(~get_valid_mask(column))
        return helpers

    def compute(self, frame: Frame, rng: np.random.Generator) -> pa.Array:
        """Return the column's value in each row of `frame`, which has the operands and the helper columns."""
        helpers = {role: frame.get_column(name) for role, name in self.helpers.items()}
        values = Evaluator(frame).evaluate(split_opening(self.formula)[1])
        if "opening" in helpers:
            values = to_numbers(values) - (self._find_group_min(frame, values) if self.is_anchored_at_min else 0)
            anchors = to_numbers(helpers["opening"])[_find_first_rows(self._get_opening_groups(frame))]
            values = values + np.nan_to_num(anchors)
        column = convert_values(values, self.data_type, self.decimals)
        is_defined = get_valid_mask(column)
        if "exception" in helpers:
            exceptions = self._decode_exceptions(helpers["exception"], column)
            column = pc.if_else(is_defined & get_valid_mask(exceptions), exceptions, column)
        if "fallback" in helpers:
            column = pc.if_else(is_defined, column, helpers["fallback"])
        if not self.nullable:
            has_fallbacks = "fallback" in helpers and get_valid_mask(helpers["fallback"]).any()
            column = _fill_nulls(column, helpers["fallback"] if has_fallbacks else column, frame, rng)
        if "is_null" in helpers:
            column = nullify_outside_mask(column, ~(is_defined & to_mask(helpers["is_null"])))
        if self.is_entity_constant and frame.log.entity_indices is not None:
            return column.take(_find_first_rows(frame.log.entity_indices))
        return column

    def _get_opening_groups(self, frame: Frame) -> np.ndarray:
        return frame.get_groups(split_opening(self.formula)[0] or "subject")

    def _find_group_min(self, frame: Frame, values: Values) -> np.ndarray:
        return to_numbers(Window(self._get_opening_groups(frame), np.zeros(len(frame))).find_min(values))

    def _encode_exceptions(self, column: pa.Array, comparison: Comparison) -> pa.Array:
        if self.exception_form == "value":
            return column
        numbers, computed = to_numbers(column), to_numbers(comparison.computed)
        with np.errstate(all="ignore"):
            if self.exception_form == "difference":
                return convert_values(numbers - computed, pa.float64(), self.decimals)
            return convert_values(np.where(computed == 0, np.nan, numbers / computed), pa.float64(), None)

    def _decode_exceptions(self, exceptions: pa.Array, computed: pa.Array) -> pa.Array:
        if self.exception_form == "value":
            return exceptions
        operation = np.add if self.exception_form == "difference" else np.multiply
        with np.errstate(all="ignore"):
            numbers = operation(to_numbers(computed), to_numbers(exceptions))
        return convert_values(numbers, self.data_type, self.decimals)


def _find_first_rows(groups: np.ndarray) -> np.ndarray:
    _, first_rows, codes = np.unique(groups, return_index=True, return_inverse=True)
    return first_rows[codes]


def is_entity_constant(frame: Frame, name: str) -> bool:
    if (entity_indices := frame.log.entity_indices) is None:
        return False
    codes = encode_values(frame.get_column(name))
    return not has_min_subjects(codes != codes[_find_first_rows(entity_indices)], frame.subject_indices)


def _has_floor_at_zero(target: Target, openings: np.ndarray) -> bool:
    """Return whether `target` falls below its `openings`, but not below 0."""
    numbers, subject_indices = to_numbers(target.column), target.frame.subject_indices
    is_lower = numbers < openings - target.step / 2 - target.float_tolerances
    return has_min_subjects(is_lower, subject_indices) and not has_min_subjects(numbers < 0, subject_indices)


def _select_exception_form(target: Target, comparison: Comparison) -> ExceptionForm:
    """Select the form that depends least on the formula's result, because the model does not see that result."""
    if target.numbers is None:
        return "value"
    is_violation = comparison.is_violation
    numbers, computed = target.numbers[is_violation], to_numbers(comparison.computed)[is_violation]
    with np.errstate(all="ignore"):
        forms: dict[ExceptionForm, np.ndarray] = {"value": numbers, "difference": numbers - computed}
        if not has_min_subjects(computed == 0, target.frame.subject_indices[is_violation]):
            forms["ratio"] = numbers / computed
        dependences = {
            form: max(
                _compute_rank_correlation(series, computed) for series in (values, np.abs(values - np.median(values)))
            )
            for form, values in forms.items()
        }
    best_form = min(dependences, key=dependences.__getitem__)
    return best_form if dependences["value"] - dependences[best_form] > 0.2 else "value"


def _compute_rank_correlation(left: np.ndarray, right: np.ndarray) -> float:
    ranks = [np.searchsorted(np.sort(numbers), numbers) for numbers in (left.round(9), right)]
    return float(np.nan_to_num(abs(np.corrcoef(ranks)[0, 1])))


def _fill_nulls(column: pa.Array, donors: pa.Array, frame: Frame, rng: np.random.Generator) -> pa.Array:
    """Replace the nulls in `column` with random non-null `donors`. The rows of an entity get the same one."""
    donor_rows = np.flatnonzero(get_valid_mask(donors))
    if not column.null_count or not len(donor_rows):
        return column
    groups = np.arange(len(frame)) if frame.log.entity_indices is None else frame.log.entity_indices
    return pc.coalesce(column, take_values(donors, rng.choice(donor_rows, groups.max() + 1)[groups]))
