"""Converts between Spark logs and stacked rows. See connect.py for the layout."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.config.limits import MAX_ROWS_PER_SUBJECT
from derec_spark.derec.connect import LOG_COLUMN, POSITION_COLUMN, StackedLogSchema
from derec_spark.derec.detect import build_cell_hash_sql, build_row_hash_sql
from derec_spark.io.validation import restore_column_names
from simpro_spark.data.logs import SUBJECT, SparkLog


def stack_logs(logs: Iterable[tuple[SparkLog, StackedLogSchema]], *, cap_rows: bool) -> DataFrame:
    """Return the rows of `logs` that have a non-null key, as stacked rows.

    With `cap_rows`, keep only the MAX_ROWS_PER_SUBJECT rows with the lowest hashes per subject and log.
    """
    frames, logs = [], list(logs)
    source_columns = [
        (log, *pair) for log, log_schema in logs for pair in zip(log.fields, log_schema.stacked_columns, strict=True)
    ]
    for log, log_schema in logs:
        columns = [
            (F.col(column) if source_log is log else F.lit(None).cast(source_log.fields[column].dataType)).alias(
                stacked_name
            )
            for source_log, column, stacked_name in source_columns
        ]
        # The hash must be last: Spark's optimizer copies it for each subset of the columns aliased after it.
        position = F.expr(build_row_hash_sql(build_cell_hash_sql(log))).alias(POSITION_COLUMN)
        keyed_rows = log.rows.where(f"{SUBJECT} IS NOT NULL")
        frames.append(keyed_rows.select(SUBJECT, F.lit(log_schema.index).alias(LOG_COLUMN), *columns, position))
    rows = reduce(lambda left, right: left.union(right), frames)
    if cap_rows:
        rank = f"row_number() OVER (PARTITION BY {SUBJECT}, {LOG_COLUMN} ORDER BY {POSITION_COLUMN}) AS rank"
        rows = rows.selectExpr("*", rank).where(f"rank <= {MAX_ROWS_PER_SUBJECT}").drop("rank")
    return rows


def build_stacked_spark_schema(
    key_type: T.DataType, stacked_schemas: Iterable[StackedLogSchema], schemas: Mapping[str, T.StructType]
) -> T.StructType:
    """Return the schema of synthetic stacked rows. Void columns become strings, which Parquet can store."""
    fields = [
        T.StructField(SUBJECT, key_type),
        T.StructField(LOG_COLUMN, T.IntegerType()),
        T.StructField(POSITION_COLUMN, T.LongType()),
    ]
    for log_schema in stacked_schemas:
        for name, stacked_name in zip(log_schema.columns, log_schema.stacked_columns, strict=True):
            data_type = schemas[log_schema.name][name].dataType
            fields.append(
                T.StructField(stacked_name, T.StringType() if isinstance(data_type, T.NullType) else data_type)
            )
    return T.StructType(fields).toNullable()


def unstack_log(rows: DataFrame, log_schema: StackedLogSchema, key: str, schema: T.StructType) -> DataFrame:
    """Extract the log `log_schema` from the stacked `rows`, with exactly `schema` and the subject column `key`."""
    table = restore_column_names(
        rows.where(f"{LOG_COLUMN} = {log_schema.index}").select(SUBJECT, *log_schema.stacked_columns), key, schema
    )
    if schema == schema.toNullable():
        return table
    # No cast makes a column non-nullable, but Spark trusts the schema that mapInArrow declares.
    positional_schema = T.StructType(
        [T.StructField(f"c{i}", f.dataType, f.nullable, f.metadata) for i, f in enumerate(schema)]
    )
    return table.toDF(*positional_schema.names).mapInArrow(_forward_batches, positional_schema).toDF(*schema.names)


def _forward_batches(batches: Iterator) -> Iterator:
    yield from batches
