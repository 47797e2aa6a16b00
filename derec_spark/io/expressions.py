"""Validates and evaluates a user's Spark SQL expression over the columns of one row.

The text is passed only to `F.expr`, so it is parsed as one expression. Validation uses the analyzer and runs no job.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.logger import PySparkLogger
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StructField, StructType

from simpro_spark.errors import InputError

_SESSION_FUNCTION = re.compile(r"\b(current_\w+|now|curdate|localtimestamp|user|session_user|version)\(\d*\)")
"""Spark treats these as deterministic, because they are constant within one query."""
_DATA_ERROR = re.compile(r"\[([A-Z_.]+)\](?:(?!SQLSTATE).)*SQLSTATE: (?:22|P0)", re.DOTALL)
_INTERNAL_NAME = "(column {})"


@dataclass(frozen=True)
class RowExpression:
    sql: str
    data_type: DataType
    inputs: list[str]
    """The columns that the expression reads."""

    @staticmethod
    def parse(spark: SparkSession, sql: str, fields: Sequence[StructField], display_name: str) -> "RowExpression":
        """Raise InputError unless `sql` is a deterministic scalar expression over the columns `fields`."""

        def build_frame(selected_fields: Sequence[StructField]) -> DataFrame:
            return spark.range(0).select(*(F.lit(None).cast(f.dataType).alias(f.name) for f in selected_fields))

        def find_error(frame: DataFrame, wrap: Callable[[Column], Column] = F.isnull) -> str | None:
            return find_analysis_error(lambda: frame.select(wrap(F.expr(sql))))

        # Backticks and non-ASCII letter case change the spelling of a name, so such names are always candidates.
        candidates = [f for f in fields if f.name.lower() in sql.lower() or "`" in f.name or not f.name.isascii()]
        frame, prefix = build_frame(candidates), f"{display_name} is invalid"
        if error := find_error(frame, lambda expression: expression):
            raise InputError(
                f"{prefix}: Spark rejects it with {error}. It must be one SQL expression over the log's columns other "
                "than the subject."
            )
        # The analyzer rejects each of these in the argument of an aggregate, or in a lambda function.
        if (
            find_error(frame, lambda expression: F.count(F.isnull(expression)))
            or find_error(frame, lambda expression: F.exists(F.array(F.lit(0)), lambda _: F.isnull(expression)))
            or _SESSION_FUNCTION.search(name := frame.select(F.isnull(F.expr(sql))).columns[0])
            # Only the expansion of a star depends on an additional column.
            or find_error(wider_frame := frame.withColumn(_INTERNAL_NAME.format(0), F.lit(0)))
            or wider_frame.select(F.isnull(F.expr(sql))).columns != [name]
        ):
            raise InputError(
                f"{prefix}: it must be deterministic and depend only on named columns of its own row, without a "
                "subquery, aggregate, window, generator, star or the current time."
            )
        inputs = [f.name for f in candidates if find_error(build_frame([g for g in candidates if g is not f]))]
        schema: StructType = frame.select(F.expr(sql)).schema
        return RowExpression(sql, schema[0].dataType, inputs)


def evaluate_expressions(
    rows: DataFrame, expressions: Sequence[RowExpression], names: Mapping[str, str], condition: str | None
) -> tuple[DataFrame, list[str]]:
    """Return `rows` with one additional column for each of `expressions`, and the names of these columns.

    `names` maps the user's column names to those in `rows`. If `condition` names a boolean column, the expressions are
    evaluated only where that is true, and are null elsewhere.
    """
    user_names, columns = {names[name]: name for expression in expressions for name in expression.inputs}, rows.columns
    aliases = {column: user_names.get(column, _INTERNAL_NAME.format(i)) for i, column in enumerate(columns)}
    values = [F.expr(expression.sql) for expression in expressions]
    if condition is not None:
        values = [F.when(F.col(aliases[condition]), value) for value in values]
    value_columns = [f"value{i}" for i in range(len(values))]
    return rows.toDF(*aliases.values()).select("*", *values).toDF(*columns, *value_columns), value_columns


def find_analysis_error(build_frame: Callable[[], DataFrame]) -> str | None:
    """Return the name of the error with which Spark's parser or analyzer rejects the frame, or None."""
    try:
        with _disable_query_logs():
            _ = build_frame().schema
    except PySparkException as error:
        return error.getCondition() or type(error).__name__
    return None


@contextmanager
def translate_evaluation_errors(row_description: str) -> Iterator[None]:
    """Re-raise the failure of an expression on a row as InputError, without Spark's message, which quotes values."""
    try:
        with _disable_query_logs():
            yield
    except (PySparkException, Py4JError) as error:
        if data_error := _DATA_ERROR.search(str(error)):
            raise InputError(
                f"An expression in `formulas` or `checks` fails with {data_error[1]} on {row_description}. "
                "Use functions that return null instead, such as try_divide and try_cast."
            ) from None
        raise


@contextmanager
def _disable_query_logs() -> Iterator[None]:
    """PySpark logs the message of each error in an expression to stderr, even if the error is handled."""

    def reject_record(_: logging.LogRecord) -> bool:
        return False

    loggers = [PySparkLogger.getLogger(f"{context}QueryContextLogger") for context in ("SQL", "DataFrame")]
    for logger in loggers:
        logger.addFilter(reject_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(reject_record)
