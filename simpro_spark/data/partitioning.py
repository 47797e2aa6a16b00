"""Assigns rows to partitions by index, which hash partitioning alone cannot do."""

import math

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F


def repartition_by_index(frame: DataFrame, column: str, partition_count: int) -> DataFrame:
    """Send the rows of `frame` whose `column` is i to partition i, for i in [0, partition_count)."""
    keys = ", ".join(map(str, _find_partition_keys(frame.sparkSession, partition_count)))
    return frame.repartition(partition_count, F.expr(f"array({keys})[`{column}`]"))


def _find_partition_keys(spark: SparkSession, partition_count: int) -> list[int]:
    """Return, for each partition, an integer that Spark's hash partitioning sends to it."""
    # With this many candidates, a uniform hash misses a partition with probability below e ** -20.
    candidate_count = math.ceil(partition_count * (math.log(partition_count) + 20))
    # Spark evaluates a projection of VALUES on the driver, without a job.
    [[partitions]] = spark.sql(
        f"SELECT transform(sequence(0, {candidate_count}), key -> pmod(hash(key), {partition_count})) FROM VALUES (0)"
    ).collect()
    keys = {partition: key for key, partition in enumerate(partitions)}
    return [keys[partition] for partition in range(partition_count)]
