"""Measures the audit's speed on made-up logs.

    python -m benchmarks.audit_speed reference TOOLS WORK      compared with TOOLS/simpro_reference.py
    python -m benchmarks.audit_speed full WORK                 at DIGIX's size, compared with an empty shuffle
    python -m benchmarks.audit_speed shapes WORK               long logs, a skewed subject, 500 columns
    python -m benchmarks.audit_speed sdmetrics PYTHON WORK     compared with SDMetrics, which PYTHON can import

WORK is the directory for the inputs, which are generated on the first run and reused.
"""

import argparse
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

import simpro_spark as simpro
from derec_spark.cli import demo_data
from derec_spark.runtime.session import start_embedded_session

Tables = dict[str, DataFrame]


def benchmark_reference(spark: SparkSession, tools: Path, work: Path, values: list[int]) -> None:
    sys.path.insert(0, str(tools))
    import simpro_reference

    for value_count in values:
        datasets = [
            generate_numeric_logs(
                seed, subject_count=10_000, rows_per_subject=(5, 4), column_count=10, value_count=value_count
            )
            for seed in (0, 1)
        ]
        real, synthetic = (
            write_and_read_tables(spark, work / f"reference-{value_count}-{i}", dataset)
            for i, dataset in enumerate(datasets)
        )
        run = partial(simpro.grid, real, {"other": synthetic}, subject="subject", method="paper")
        actual = [run() for _ in range(3)][-1]  # Warm up the JIT compiler.
        seconds = float(np.median([measure_seconds(run) for _ in range(7)]))
        start = time.perf_counter()
        expected = simpro_reference.grid(*datasets)
        reference_seconds = time.perf_counter() - start
        errors = (actual[["p_value", "distance"]] - expected[["p_value", "distance"]]).abs().max()
        print(
            f"20 columns of {value_count} values, 200,000 joined rows: reference {reference_seconds:.1f} s, "
            f"simpro_spark {seconds:.2f} s, "
            f"{reference_seconds / seconds:.0f}x. Largest errors: p-value {errors.p_value:.1e}, "
            f"distance {errors.distance:.1e}"
        )


def benchmark_full(spark: SparkSession, work: Path, users: int, steps: list[str]) -> None:
    real, synthetic = (read_tables(spark, generate_digix_directory(work, users, seed)) for seed in (0, 1))
    holdout = read_tables(spark, generate_digix_directory(work, users // 10, 2))
    print({name: table.count() for name, table in real.items()})
    subject = demo_data.SUBJECT_COLUMNS
    runs = {
        "shuffle": partial(run_empty_shuffle, [real, synthetic]),
        "grid": partial(simpro.grid, real, {"other": synthetic}, subject=subject),
        "gate": partial(simpro.gate, real, synthetic, subject=subject, holdout=holdout),
        "audit": lambda: simpro.audit(real, {"other": synthetic}, subject=subject, holdout=holdout).html(),
    }
    for step in steps:
        with monitor_memory() as memory_readings:
            seconds = measure_seconds(runs[step])
        print(f"{step}: {seconds:.1f} s, at most {max(memory_readings) / 1e9:.1f} GB in all processes", flush=True)


def benchmark_shapes(spark: SparkSession, work: Path) -> None:
    cases = {
        "warm-up": {"subject_count": 1000, "rows_per_subject": (2, 2), "column_count": 10},
        "1 million rows a log, 10 million joined": {
            "subject_count": 100_000,
            "rows_per_subject": (10, 10),
            "column_count": 10,
        },
        "1 million rows a log, 1 billion joined": {
            "subject_count": 1000,
            "rows_per_subject": (1000, 1000),
            "column_count": 10,
        },
        "one subject has 1 million rows a log": {
            "subject_count": 1000,
            "rows_per_subject": (2, 2),
            "column_count": 10,
            "skewed_row_count": 10**6,
        },
        "500 columns, 20,000 rows a log": {"subject_count": 5000, "rows_per_subject": (4, 4), "column_count": 250},
    }
    for case_index, (display_name, shape) in enumerate(cases.items()):
        real, synthetic = (
            write_and_read_tables(spark, work / f"shape-{case_index}-{i}", generate_numeric_logs(i, **shape))
            for i in (0, 1)
        )
        with monitor_memory() as memory_readings:
            seconds = measure_seconds(partial(simpro.grid, real, {"other": synthetic}, subject="subject"))
        print(f"{display_name}: {seconds:.1f} s, {max(memory_readings) / 1e9:.1f} GB", flush=True)


def benchmark_sdmetrics(spark: SparkSession, python: Path, work: Path, users: int) -> None:
    directories = [generate_digix_directory(work, users, seed) for seed in (0, 1)]
    real, synthetic = (read_tables(spark, directory) for directory in directories)
    print({name: table.count() for name, table in real.items()})
    run = partial(simpro.grid, real, {"other": synthetic}, subject=demo_data.SUBJECT_COLUMNS)
    print(f"simpro_spark: {measure_seconds(run):.1f} s the first time, then {measure_seconds(run):.1f} s", flush=True)
    script_path = Path(__file__).with_name("audit_sdmetrics.py")
    subprocess.run(
        [python, script_path, *directories, *(f"{log}={key}" for log, key in demo_data.SUBJECT_COLUMNS.items())],
        check=True,
    )


def run_empty_shuffle(datasets: list[Tables]) -> None:
    for dataset in datasets:
        for name, table in dataset.items():
            table.repartition(demo_data.SUBJECT_COLUMNS[name]).mapInArrow(consume_batches, "unused int").collect()


def consume_batches(batches: Iterator) -> Iterator:
    for _ in batches:
        pass
    return iter(())


def generate_numeric_logs(
    seed: int,
    *,
    subject_count: int,
    rows_per_subject: tuple[int, int],
    column_count: int,
    value_count: int = 30,
    skewed_row_count: int = 0,
) -> dict[str, pd.DataFrame]:
    """Return two logs of integers that share a latent factor. Subject 0 has `skewed_row_count` extra rows per log."""
    rng = np.random.default_rng(seed)
    latent_factor, logs = rng.random(subject_count), {}
    for name, row_count in zip("ab", rows_per_subject, strict=True):
        subject_indices = np.append(np.repeat(np.arange(subject_count), row_count), np.zeros(skewed_row_count, int))
        cells = (
            0.3 * latent_factor[subject_indices, None] + 0.7 * rng.random((len(subject_indices), column_count))
        ) * value_count
        logs[name] = pd.DataFrame(cells.astype(int)).add_prefix("x").assign(subject=subject_indices)
    return logs


def write_and_read_tables(spark: SparkSession, directory: Path, logs: dict[str, pd.DataFrame]) -> Tables:
    directory.mkdir(parents=True, exist_ok=True)
    for name, log in logs.items():
        log.to_parquet(directory / name)
    return read_tables(spark, directory)


def generate_digix_directory(work_directory: Path, user_count: int, seed: int) -> Path:
    directory = work_directory / f"digix-{user_count}-{seed}"
    for name in demo_data.SUBJECT_COLUMNS:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for block_index in range(-(-user_count // demo_data.USERS_PER_BLOCK)):
            if not (file := directory / name / f"{block_index}.parquet").exists():
                pq.write_table(
                    demo_data.generate_demo_block(
                        name, demo_data.DemoDataConfig(user_count=user_count, seed=seed), block_index
                    ),
                    file,
                )
    return directory


def read_tables(spark: SparkSession, directory: Path) -> Tables:
    return {path.name: spark.read.parquet(str(path)) for path in sorted(directory.iterdir())}


def measure_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@contextmanager
def monitor_memory() -> Iterator[list[int]]:
    """Record the total RSS of the driver, the JVM and the workers every 0.5 s. Shared pages count once per process."""
    readings: list[int] = []
    done = threading.Event()

    def poll_memory() -> None:
        while not readings or not done.wait(0.5):
            with suppress(psutil.NoSuchProcess):
                current_process = psutil.Process()
                readings.append(
                    sum(
                        process.memory_info().rss
                        for process in [current_process, *current_process.children(recursive=True)]
                    )
                )

    polling_thread = threading.Thread(target=poll_memory)
    polling_thread.start()
    try:
        yield readings
    finally:
        done.set()
        polling_thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    subparsers = {}
    for run, paths in {
        benchmark_reference: ["tools"],
        benchmark_full: [],
        benchmark_shapes: [],
        benchmark_sdmetrics: ["python"],
    }.items():
        subparsers[run] = commands.add_parser(run.__name__.removeprefix("benchmark_"))
        subparsers[run].set_defaults(run=run)
        for name in [*paths, "work"]:
            subparsers[run].add_argument(name, type=Path)
    subparsers[benchmark_reference].add_argument(
        "--values", type=int, nargs="+", default=[30, 200, 1000], help="per column"
    )
    subparsers[benchmark_full].add_argument("--users", type=int, default=demo_data.FULL_USER_COUNT)
    subparsers[benchmark_full].add_argument("--steps", nargs="+", default=["shuffle", "grid", "gate", "audit"])
    subparsers[benchmark_sdmetrics].add_argument("--users", type=int, default=demo_data.FULL_USER_COUNT // 50)
    options = vars(parser.parse_args())
    run = options.pop("run")
    spark = start_embedded_session(delta=False, small=False)
    try:
        run(spark, **options)
    finally:
        spark.stop()


if __name__ == "__main__":
    main()
