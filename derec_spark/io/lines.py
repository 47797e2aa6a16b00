"""Reads text files by line, and finds the file and line number of an invalid row."""

from dataclasses import dataclass
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from derec_spark.io.schemas import get_column
from derec_spark.io.sources import FileSource

NOT_UTF8_MESSAGE = "is not UTF-8"


@dataclass(frozen=True)
class LocatedRows:
    """Rows with their position in the input files, for error messages."""

    rows: DataFrame
    """The data columns, `file`, `block` (the byte offset of the file split) and `partitions`.

    `partitions` is a struct of the columns that directory names such as day=1 define.
    """
    unit: str = "line"
    """What messages call a row: "line", or "row" if it can span several lines."""

    @staticmethod
    def from_dataframe(df: DataFrame, data_columns: list[str], unit: str = "line") -> "LocatedRows":
        """Wrap the file scan `df`. Its columns that are not in `data_columns` are partition columns."""
        partitions = F.struct(*(get_column(name) for name in df.columns if name not in data_columns))
        location_columns = (
            F.col("_metadata.file_path").alias("file"),
            F.col("_metadata.file_block_start").alias("block"),
        )
        return LocatedRows(df.select(*data_columns, partitions.alias("partitions"), *location_columns), unit)

    @property
    def partition_columns(self) -> dict[str, Column]:
        return {name: F.col("partitions")[name].alias(name) for name in self.rows.select("partitions.*").columns}

    def locate_error(self, has_error: Column, use_last: bool = False) -> str:
        """Return the position of the first or last row where `has_error` is true, such as "Line 7 of /data/a.csv"."""
        # Row ids are consecutive within a block, so their difference is an offset.
        row_id = F.col("row_id")
        error_row_id = (F.max if use_last else F.min)(F.when(has_error, row_id))
        blocks = (
            self.rows.withColumn("row_id", F.monotonically_increasing_id())
            .groupBy("file", "block")
            .agg(F.count("*").alias("row_count"), (error_row_id - F.min(row_id)).alias("error_offset"))
            .collect()
        )
        file, block, offset = (max if use_last else min)(
            (row.file, row.block, row.error_offset) for row in blocks if row.error_offset is not None
        )
        preceding_row_count = sum(row.row_count for row in blocks if row.file == file and row.block < block)
        return f"{self.unit.capitalize()} {preceding_row_count + offset + 1} of {unquote(file).removeprefix('file:')}"


def read_lines(spark: SparkSession, source: FileSource) -> LocatedRows:
    """Return the lines of `source` in the column `value`, without a byte order mark or UTF-8 validation."""
    lines = source.load_files(spark.read.format("text"), StructType().add("value", "string"))
    return LocatedRows.from_dataframe(lines, ["value"])
