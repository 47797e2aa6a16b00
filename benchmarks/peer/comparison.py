"""Run each synthesizer as a whole process, score its output, and print a Markdown table."""

import sys
import tempfile
from pathlib import Path
from statistics import mean

import pandas as pd

from benchmarks.peer.scorer import SUBJECT_COLUMN, score_logs
from benchmarks.process_monitor import measure_command

LOG_NAMES = ("a", "b")
RUNNER_PATH = Path(__file__).with_name("mostlyai_runner.py")
TABLE_COLUMNS = {
    "excess": ("excess", "z.2f"),
    "auc": ("AUC", ".3f"),
    "nearer": ("nearer", ".3f"),
    "copies": ("copies", "z.3f"),
    "out_of_domain": ("out of domain", ".4f"),
    "subject_ratio": ("subject ratio", ".2f"),
    "seconds": ("seconds", ".1f"),
    "cpu_seconds": ("CPU seconds", ".0f"),
}
"""The heading and format specification of each metric."""

type Metrics = dict[str, float]


def read_splits(dataset_directory: Path) -> list[dict[str, pd.DataFrame]]:
    """Return the training logs and the holdout logs."""
    return [
        {name: pd.read_parquet(dataset_directory / f"{split}_{name}.parquet") for name in LOG_NAMES}
        for split in ("train", "holdout")
    ]


def evaluate_command(command: list[object], dataset_directory: Path, synthetic_directory: Path) -> Metrics:
    """Time `command`, and score the logs that it writes under `synthetic_directory`. Scoring is not timed."""
    train, holdout = read_splits(dataset_directory)
    measurement = measure_command(command)
    # A Delta table with one version reads as a directory of Parquet files.
    synthetic = {name: pd.read_parquet(synthetic_directory / name) for name in LOG_NAMES}
    timings = {"seconds": measurement.seconds, "cpu_seconds": measurement.cpu_seconds.total()}
    return score_logs(train, holdout, synthetic) | timings


def evaluate_derec(dataset_directory: Path, seed: int) -> Metrics:
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory) / "output"
        inputs = [f"{name}={dataset_directory / f'train_{name}.parquet'}" for name in LOG_NAMES]
        options = ["--subject", SUBJECT_COLUMN, "--seed", seed, "--out", output_directory]
        command = [sys.executable, "-m", "derec_spark", "synthesize", *inputs, *options]
        return evaluate_command(command, dataset_directory, output_directory / "synthetic")


def evaluate_peer(dataset_directory: Path, peer_python: Path, max_minutes: float) -> Metrics:
    with tempfile.TemporaryDirectory() as output_directory:
        command = [peer_python, RUNNER_PATH, dataset_directory, output_directory, "--minutes", max_minutes]
        return evaluate_command(command, dataset_directory, Path(output_directory))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_mean_metrics(dataset_name: str, system_name: str, runs: list[Metrics]) -> None:
    cells = [format(mean(run[metric] for run in runs), spec) for metric, (_, spec) in TABLE_COLUMNS.items()]
    print_row(dataset_name, system_name, *cells)


def print_comparison(
    dataset_directories: list[Path], seed_count: int, peer_python: Path | None, peer_minutes: float
) -> None:
    """For each data set, print the mean of `seed_count` derec runs, and one run of the peer if `peer_python` is set."""
    headings = ["data", "system", *(heading for heading, _ in TABLE_COLUMNS.values())]
    print_row(*headings)
    print_row(*["---"] * len(headings))
    for directory in dataset_directories:
        if seed_count > 0:
            print_mean_metrics(directory.name, "derec", [evaluate_derec(directory, seed) for seed in range(seed_count)])
        if peer_python:
            print_mean_metrics(directory.name, "MOSTLY AI", [evaluate_peer(directory, peer_python, peer_minutes)])
