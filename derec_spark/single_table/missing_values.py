"""Indexes a table's rows and counts its missing cells in a single pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from derec_spark.config.hints import Kind
from derec_spark.config.registry import validate_row_count
from derec_spark.config.suggestions import suggest_name
from derec_spark.io.schemas import check_schema, get_column
from simpro_spark.errors import InputError

TABLE_NAME = "table"
"""The table's name in messages and options."""
SORT_KEY_COLUMN, ROW_INDEX_COLUMN = "sort_key", "row_index"
NULL_LIKE_STRINGS = ("na", "n/a", "#n/a", "nan", "null", "?", "\\n")
_SPLIT_COLUMNS = ["file_path", "block_start", "partition_id"]
"""The columns that identify an input split. Spark reads the rows of one split consecutively."""


@dataclass(frozen=True)
class MissingValueCounts:
    indexed_rows: DataFrame
    """The table as c0, c1, ..., plus SORT_KEY_COLUMN (the row order) and ROW_INDEX_COLUMN (consecutive from 0)."""
    row_count: int
    missing_counts: dict[str, int]
    null_like_counts: dict[str, int]
    """The number of cells in each string column that match NULL_LIKE_STRINGS, which other programs read as null."""

    @staticmethod
    def from_table(table: DataFrame, kinds: Mapping[str, Kind], *, is_stored: bool = False) -> "MissingValueCounts":
        """Validate `table` and `kinds`, count the missing cells, and index the rows.

        If `is_stored`, the rows are ordered by file path and block where Spark has that metadata. Otherwise they are
        ordered by partition.
        """
        check_schema(TABLE_NAME, table.schema)
        for name in kinds.keys() - set(table.columns):
            raise InputError(f"`kinds` names {name!r}, which is not a column. {suggest_name(name, table.columns)}")
        fields = dict(zip(table.columns, build_positional_schema(table.schema), strict=True))
        string_columns = {
            name: field.name for name, field in fields.items() if isinstance(field.dataType, T.StringType)
        }
        file_metadata = _get_file_metadata_columns(table) if is_stored else None
        file_path, block_start = file_metadata or (F.lit(""), F.lit(0))
        rows = table.select(
            *(get_column(name).alias(field.name) for name, field in fields.items()),
            file_path.alias("file_path"),
            block_start.alias("block_start"),
            F.spark_partition_id().alias("partition_id"),
            F.monotonically_increasing_id().alias(SORT_KEY_COLUMN),
        )
        splits = (
            rows.groupBy(_SPLIT_COLUMNS)
            .agg(
                F.min(SORT_KEY_COLUMN).alias("min_sort_key"),
                F.count("*").alias("row_count"),
                *(F.count_if(_is_missing(field)).alias(field.name) for field in fields.values()),
                *(
                    F.count_if(F.lower(alias).isin(*NULL_LIKE_STRINGS)).alias(f"{alias}_null_like")
                    for alias in string_columns.values()
                ),
            )
            .collect()
        )
        splits.sort()
        # Sort keys are consecutive within a split, so one offset per split converts them to row indices.
        *start_indices, row_count = accumulate((split["row_count"] for split in splits), initial=0)
        validate_row_count(row_count)
        index_offsets = {key: [split[key] for split in splits] for key in _SPLIT_COLUMNS}
        index_offsets["index_offset"] = [
            start - split["min_sort_key"] for start, split in zip(start_indices, splits, strict=True)
        ]
        # The left join retains every row even if the table changes between the two scans.
        rows_with_offsets = rows.join(
            F.broadcast(table.sparkSession.createDataFrame(pa.table(index_offsets))), _SPLIT_COLUMNS, "left"
        )
        row_index = F.col(SORT_KEY_COLUMN) + F.coalesce("index_offset", F.lit(0))
        sort_key = row_index if file_metadata else F.col(SORT_KEY_COLUMN)
        return MissingValueCounts(
            rows_with_offsets.select(
                *(field.name for field in fields.values()),
                sort_key.alias(SORT_KEY_COLUMN),
                row_index.alias(ROW_INDEX_COLUMN),
            ),
            row_count,
            {name: sum(split[field.name] for split in splits) for name, field in fields.items()},
            {name: sum(split[f"{alias}_null_like"] for split in splits) for name, alias in string_columns.items()},
        )


def build_positional_schema(schema: T.StructType) -> T.StructType:
    """Return `schema` with the columns renamed to c0, c1, ..., because dots and backticks break Arrow UDFs."""
    return T.StructType([T.StructField(f"c{i}", field.dataType, field.nullable) for i, field in enumerate(schema)])


def _get_file_metadata_columns(table: DataFrame) -> tuple[Column, Column] | None:
    """Return the columns of each row's file path and block offset, or None if `table` has no file metadata.

    Spark reads the largest file first, so the partition order is not the order of the file names.
    """
    try:
        metadata = table.metadataColumn("_metadata")
        table.select(metadata).schema  # noqa: B018  Forces analysis, which Spark Connect defers.
    except AnalysisException:
        return None
    return metadata["file_path"], metadata["file_block_start"]


def _is_missing(field: T.StructField) -> Column:
    is_float = isinstance(field.dataType, T.FloatType | T.DoubleType)
    return F.isnull(field.name) | F.isnan(field.name) if is_float else F.isnull(field.name)
