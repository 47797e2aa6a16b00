"""Compares CSV throughput, in rows per second, with Spark's reader on a made-up log of DIGIX's shape.

python benchmarks/csv_reading.py [--users N]
"""

import argparse
import tempfile
import time
from collections.abc import Callable

from pyarrow import csv
from pyspark.sql import DataFrame

from derec_spark.cli.demo_data import USERS_PER_BLOCK, DemoDataConfig, generate_demo_block
from derec_spark.io.reading import read_table
from derec_spark.runtime.session import start_embedded_session


def measure_throughput(reader_name: str, row_count: int, read_dataframe: Callable[[], DataFrame]) -> None:
    start = time.monotonic()
    table = read_dataframe()
    inference_end = time.monotonic()
    table.write.format("noop").mode("overwrite").save()
    inference_rate, scan_rate = row_count / (inference_end - start), row_count / (time.monotonic() - inference_end)
    print(f"{reader_name:6} types {inference_rate:9,.0f} rows/s, a scan {scan_rate:9,.0f} rows/s")


def main(config: DemoDataConfig, directory: str) -> None:
    row_count = 0
    for block_index in range(-(-config.user_count // USERS_PER_BLOCK)):
        log = generate_demo_block("ads", config, block_index)
        csv.write_csv(log, f"{directory}/{block_index}.csv", csv.WriteOptions(quoting_style="none"))
        row_count += log.num_rows
    print(f"{row_count:,} rows. The first round is a warm-up.")
    spark = start_embedded_session(delta=False, small=False)
    for _ in range(2):
        measure_throughput("spark", row_count, lambda: spark.read.csv(directory, header=True, inferSchema=True))
        measure_throughput("derec", row_count, lambda: read_table(spark, directory, subject_column="user_id"))
    spark.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=8000)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(DemoDataConfig(user_count=parser.parse_args().users), temporary_directory)
