"""Measures the single-core throughput of the table encoder on made-up logs with the DIGIX schema.

python benchmarks/column_encoding.py [--users N]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from derec_spark.cli.demo_data import SUBJECT_COLUMNS, USERS_PER_BLOCK, DemoDataConfig, generate_demo_block
from derec_spark.encoding.table import TableEncoder


def time_step[T](step_name: str, row_count: int, operation: Callable[[], T]) -> T:
    """Run `operation`, print its rows per second, and return its result. CPU time excludes other processes' load."""
    start = time.process_time()
    result = operation()
    print(f"  {step_name:7}{row_count / (time.process_time() - start):12,.0f} rows/s")
    return result


def measure_throughput(log_name: str, config: DemoDataConfig) -> None:
    log = pa.concat_tables(
        generate_demo_block(log_name, config, block_index)
        for block_index in range(-(-config.user_count // USERS_PER_BLOCK))
    )
    subject_indices = np.unique(log[SUBJECT_COLUMNS[log_name]], return_inverse=True)[1]
    log, row_count = log.drop_columns(SUBJECT_COLUMNS[log_name]), log.num_rows
    print(f"{log_name}: {row_count:,} rows of {log.num_columns} columns")
    encoder, encoded = time_step("fit", row_count, lambda: TableEncoder.fit(log, subject_indices, {}))
    time_step("encode", row_count, lambda: encoder.encode(log, subject_indices))
    time_step(
        "decode",
        row_count,
        lambda: encoder.decode(encoded.quantized_values, np.random.default_rng(0), subject_indices=subject_indices),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=5000, help="number of users in the made-up logs")
    pa.set_cpu_count(1)
    for name in SUBJECT_COLUMNS:
        measure_throughput(name, DemoDataConfig(user_count=parser.parse_args().users))
