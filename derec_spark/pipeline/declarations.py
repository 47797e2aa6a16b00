"""A log's hints `formulas` and `checks`: parses them, computes the formulas, and finds the rows that violate them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, DoubleType, FloatType, StructField

from derec_spark.constraints.rules import RuleSummary
from derec_spark.io.expressions import (
    RowExpression,
    evaluate_expressions,
    find_analysis_error,
    translate_evaluation_errors,
)
from simpro_spark.data.logs import SUBJECT, SparkLog
from simpro_spark.errors import InputError

FLOAT_TOLERANCE, DOUBLE_TOLERANCE = 1e-5, 1e-9
"""Relative to the real value, or absolute below 1. The first applies if a formula reads or computes a 32-bit float."""
VIOLATION_COLUMN = "violation"
"""The index in `display_names` of the first declaration that a row violates, or null."""


@dataclass(frozen=True)
class RowDeclarations:
    """In the methods, `names` maps the user's column names to those in `rows`.

    `condition` is None, or the name of a boolean column that selects the log's rows.
    """

    log_name: str
    fields: dict[str, StructField]
    formula_expressions: dict[str, RowExpression]
    """Each formula follows those of the columns that it reads."""
    check_expressions: list[RowExpression]

    @staticmethod
    def parse(
        spark: SparkSession,
        log_name: str,
        fields: Sequence[StructField],
        formulas: Mapping[str, str],
        checks: Sequence[str],
    ) -> "RowDeclarations":
        """Raise InputError if one of `formulas` or `checks` is invalid for a log with the non-key columns `fields`."""
        fields_by_name, formula_expressions, check_expressions = {field.name: field for field in fields}, {}, []
        for column, sql in formulas.items():
            display_name, data_type = _format_formula_name(log_name, column), fields_by_name[column].dataType
            expression = formula_expressions[column] = RowExpression.parse(spark, sql, fields, display_name)
            cast = F.lit(None).cast(expression.data_type).try_cast(data_type)
            if find_analysis_error(lambda cast=cast: spark.range(0).select(cast)):  # type: ignore[misc]
                raise InputError(
                    f"{display_name} is invalid: its type {expression.data_type.simpleString()} cannot be cast to the "
                    f"column's type {data_type.simpleString()}."
                )
        for index, sql in enumerate(checks):
            check_expressions.append(RowExpression.parse(spark, sql, fields, _format_check_name(log_name, index)))
            if check_expressions[-1].data_type != BooleanType():
                raise InputError(f"{_format_check_name(log_name, index)} is invalid: its type must be boolean.")
        try:
            order = list(TopologicalSorter({c: e.inputs for c, e in formula_expressions.items()}).static_order())
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise InputError(f"`formulas` of log {log_name} has the cycle {cycle}. Remove one formula.") from None
        sorted_expressions = {column: formula_expressions[column] for column in order if column in formulas}
        return RowDeclarations(log_name, fields_by_name, sorted_expressions, check_expressions)

    @property
    def formulas(self) -> dict[str, str]:
        return {column: expression.sql for column, expression in self.formula_expressions.items()}

    @property
    def checks(self) -> list[str]:
        return [expression.sql for expression in self.check_expressions]

    @property
    def display_names(self) -> list[str]:
        """Name the formulas and then the checks in messages. They omit the SQL, whose literals can be data values."""
        return [
            *(_format_formula_name(self.log_name, column) for column in self.formula_expressions),
            *(_format_check_name(self.log_name, index) for index in range(len(self.check_expressions))),
        ]

    def list_sampled_inputs(self, expression: RowExpression) -> set[str]:
        """Return the columns without a formula that `expression` reads, directly or through formulas."""
        formulas = self.formula_expressions
        return set().union(
            *(self.list_sampled_inputs(formulas[name]) if name in formulas else {name} for name in expression.inputs)
        )

    def summarize_rules(self, subject_count: int) -> Iterator[RuleSummary]:
        for column, formula in self.formula_expressions.items():
            yield RuleSummary(
                hint="formulas",
                value={column: formula.sql},
                description=f"{column} = {formula.sql}",
                columns=[column, *formula.inputs],
                subject_count=subject_count,
            )
        for check in self.check_expressions:
            yield RuleSummary(
                hint="checks",
                value=[check.sql],
                description=check.sql,
                columns=check.inputs,
                subject_count=subject_count,
            )

    def validate_real_rows(self, log: SparkLog) -> None:
        """Raise InputError if a row of `log` that has a subject violates a declaration."""
        names = {field.name: internal_name for internal_name, field in log.fields.items()}
        rows = self.mark_violations(log.rows.where(f"{SUBJECT} IS NOT NULL"), names, None)
        with translate_evaluation_errors(f"a real row of log {self.log_name}"):
            counts = dict(map(tuple, rows.groupBy(VIOLATION_COLUMN).count().dropna().collect()))
        if counts:
            raise InputError(
                f"{self.display_names[min(counts)]} is violated by {counts[min(counts)]:,} real rows. "
                "Correct the data or the expression."
            )

    def compute_formulas(self, rows: DataFrame, names: Mapping[str, str], condition: str | None) -> DataFrame:
        """Overwrite the formulas' columns. A value that the column's type cannot hold becomes null."""
        # One projection for all formulas whose inputs are ready keeps the query plan shallow.
        remaining = self.formula_expressions
        while ready := {column: e for column, e in remaining.items() if remaining.keys().isdisjoint(e.inputs)}:
            rows, value_columns = evaluate_expressions(rows, list(ready.values()), names, condition)
            values = {
                names[column]: F.col(value_column).try_cast(self.fields[column].dataType)
                for column, value_column in zip(ready, value_columns, strict=True)
            }
            rows = rows.withColumns(values).drop(*value_columns)
            remaining = {column: expression for column, expression in remaining.items() if column not in ready}
        return rows

    def mark_violations(self, rows: DataFrame, names: Mapping[str, str], condition: str | None) -> DataFrame:
        """Set VIOLATION_COLUMN in the rows that violate a declaration. It is added if `rows` lacks it."""
        expressions = [*self.formula_expressions.values(), *self.check_expressions]
        rows, value_columns = evaluate_expressions(rows, expressions, names, condition)
        tests = list(map(F.col, value_columns))
        for index, column in enumerate(self.formula_expressions):
            tests[index] = self._test_formula(column, F.col(names[column]), tests[index])
        violation = F.coalesce(*(F.when(~is_satisfied, index) for index, is_satisfied in enumerate(tests)))
        if condition is not None:
            violation = F.when(F.col(condition), violation)
        if VIOLATION_COLUMN in rows.columns:
            violation = F.coalesce(VIOLATION_COLUMN, violation)
        return rows.withColumn(VIOLATION_COLUMN, violation).drop(*value_columns)

    def _test_formula(self, column: str, actual: Column, value: Column) -> Column:
        """Return a non-null predicate: whether `actual` equals the formula's `value`, which `column` can hold."""
        field = self.fields[column]
        expected = value.try_cast(field.dataType)
        is_equal = actual.eqNullSafe(expected)
        if isinstance(field.dataType, FloatType | DoubleType):
            data_types = [self.fields[name].dataType for name in (column, *self.formula_expressions[column].inputs)]
            tolerance = FLOAT_TOLERANCE if FloatType() in data_types else DOUBLE_TOLERANCE
            error = F.abs(actual - expected) / F.greatest(F.abs(actual), F.lit(1.0))
            is_equal |= F.coalesce(error <= tolerance, F.lit(False))
        return is_equal & (expected.isNotNull() | (value.isNull() & F.lit(field.nullable)))


def _format_formula_name(log_name: str, column: str) -> str:
    return f"The entry for {column} in `formulas` of log {log_name}"


def _format_check_name(log_name: str, index: int) -> str:
    return f"Entry {index + 1} in `checks` of log {log_name}"
