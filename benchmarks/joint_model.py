"""Trains and samples `joint` without Spark, on one core or one GPU, and scores the sample.

Each DATA is a directory that `python -m benchmarks.peer prepare` wrote, or `made-up:USERS` for logs of DIGIX's shape,
which are not scored.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.peer.comparison import read_splits
from benchmarks.peer.scorer import score_logs
from derec_spark.cli.demo_data import SUBJECT_COLUMNS, USERS_PER_BLOCK, DemoDataConfig, generate_demo_block
from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices
from derec_spark.synthesizers.model import train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions

SCORE_NAMES = "excess", "auc", "nearer", "copies"
SAMPLE_SUBJECT_COUNT = 10_000


def load_logs(dataset):
    if not dataset.startswith("made-up:"):
        return {name: pq.read_table(Path(dataset, f"train_{name}.parquet")) for name in "ab"}
    config = DemoDataConfig(user_count=int(dataset.partition(":")[2]))
    block_indices = range(-(-config.user_count // USERS_PER_BLOCK))
    return {
        name: pa.concat_tables(
            generate_demo_block(name, config, block_index) for block_index in block_indices
        ).rename_columns({key: "subject"})
        for name, key in SUBJECT_COLUMNS.items()
    }


def build_batch(logs):
    """Columns that are constant for nearly every subject with several rows go to the parent."""
    keys, batch = np.unique(np.concatenate([log["subject"].to_numpy() for log in logs.values()])), {}
    for name, log in logs.items():
        log = log.sort_by("subject")
        row_counts = np.bincount(np.searchsorted(keys, log["subject"].to_numpy()), minlength=len(keys))
        distinct_counts = log.to_pandas().groupby("subject").nunique(dropna=False)[row_counts[row_counts > 0] > 1]
        contextual_columns = list(distinct_counts.columns[(distinct_counts == 1).mean() > 0.95])
        first_row_indices = pa.array(np.cumsum(row_counts) - row_counts, mask=row_counts == 0)
        batch[name] = NormalizedLog(
            log.select(contextual_columns).take(first_row_indices),
            row_counts,
            log.drop_columns([*contextual_columns, "subject"]),
        )
    return batch, len(keys)


def convert_to_frame(log):
    subject_indices = get_subject_indices(log.row_counts)
    return log.child.to_pandas().join(log.parent.take(subject_indices).to_pandas()).assign(subject=subject_indices)


def run_benchmark(dataset, seed, device):
    (batch, subject_count), start_time = build_batch(load_logs(dataset)), time.perf_counter()
    model = train_model(batch, TrainingOptions(seed=seed, device=device))
    training_end_time = time.perf_counter()
    row_count = sum(
        log.row_counts.sum()
        for log in model.sample(SAMPLE_SUBJECT_COUNT, SamplingOptions(seed=seed, device=device)).values()
    )
    metrics = {
        "training s": training_end_time - start_time,
        "sampled rows/s": row_count / (time.perf_counter() - training_end_time),
    }
    if Path(dataset).is_dir():
        sampled_frames = {
            name: convert_to_frame(log)
            for name, log in model.sample(subject_count, SamplingOptions(seed=seed, device=device)).items()
        }
        scores = score_logs(*read_splits(Path(dataset)), sampled_frames)
        metrics |= {score_name: scores[score_name] for score_name in SCORE_NAMES}
    return metrics


def main(data, device, seeds):
    torch.set_num_threads(1)
    torch.zeros(1, device=device)  # Excludes CUDA initialization from the timings.
    for dataset in data:
        runs = [run_benchmark(dataset, seed, device) for seed in range(seeds)]
        means = (f"{key} {np.mean([run[key] for run in runs]):.{3 if key in SCORE_NAMES else 1}f}" for key in runs[0])
        print(Path(dataset).name, device, ", ".join(means), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
