"""Writes made-up logs with DIGIX's schema as Parquet, for the scalability benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from derec_spark.cli.demo_data import (
    FULL_USER_COUNT,
    SUBJECT_COLUMNS,
    USERS_PER_BLOCK,
    DemoDataConfig,
    generate_demo_block,
)


def write_demo_logs(work_directory: Path, fraction: float, *, is_skewed: bool = False) -> dict[str, Path]:
    """Write `fraction` of the full-size logs under `work_directory`, and return each log's directory.

    A log that is already complete is reused. `is_skewed` assigns every third row of each log to one subject.
    """
    config = DemoDataConfig(user_count=round(FULL_USER_COUNT * fraction))
    directories = {
        name: work_directory / f"{config.user_count}-users{'-skewed' * is_skewed}" / name for name in SUBJECT_COLUMNS
    }
    for name, directory in directories.items():
        if (directory / "_SUCCESS").exists():
            continue
        directory.mkdir(parents=True, exist_ok=True)
        for block_index in range(-(-config.user_count // USERS_PER_BLOCK)):
            table = generate_demo_block(name, config, block_index)
            if is_skewed:
                subject_column = SUBJECT_COLUMNS[name]
                keys = np.where(np.arange(len(table)) % 3, table[subject_column].to_numpy(), 1)
                table = table.set_column(table.column_names.index(subject_column), subject_column, pa.array(keys))
            pq.write_table(table, directory / f"part-{block_index:03}.parquet")
        (directory / "_SUCCESS").touch()
    return directories


def build_input_arguments(directories: dict[str, Path]) -> list[str]:
    table_arguments = [f"{name}={directory}" for name, directory in directories.items()]
    return [*table_arguments, *(f"--subject={name}={key}" for name, key in SUBJECT_COLUMNS.items())]
