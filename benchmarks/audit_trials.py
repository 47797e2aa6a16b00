"""Measures the audit's calibration and power, and the gate's decisions, on real data.

    python -m benchmarks.audit_trials fidelity DATA...      real against real, and with one log's subjects shuffled
    python -m benchmarks.audit_trials gate DATA...          independent subjects and leaks, with a 10% holdout
    python -m benchmarks.audit_trials default DATA...       `derec synthesize`, which the gate must pass

Each DATA directory holds train_a, train_b, holdout_a and holdout_b (.parquet), whose key is `subject`. The first two
commands run the audit's stages in this process, as the tests do, since they make hundreds of trials.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from simpro_spark.fidelity.comparison import flag_differences
from tests.support import in_memory_audit, log_transforms


def evaluate_fidelity(directory: Path, seed_count: int) -> None:
    train, holdout = read_logs(directory, "train"), read_logs(directory, "holdout")
    for method in ("safe", "paper"):
        print(
            f"  train against holdout, {method}: "
            f"{compute_rejection_rate(in_memory_audit.run_grid(train, holdout, method)):.1%} under 0.05"
        )
    combined = log_transforms.concatenate_logs(train, holdout)
    half_count = len(log_transforms.get_subject_keys(combined)) // 2
    rejection_rates = [
        compute_rejection_rate(
            in_memory_audit.run_grid(*log_transforms.split_subjects(combined, [half_count, half_count], seed))
        )
        for seed in range(seed_count)
    ]
    print(
        f"  {seed_count} random halves: {sum(rejection_rates) / seed_count:.1%} on average, "
        f"{max(rejection_rates):.1%} at most"
    )
    for display_name, other in {
        "holdout": holdout,
        "shuffled": log_transforms.permute_subject_keys(holdout, "b", 0),
    }.items():
        grid = flag_differences(
            in_memory_audit.run_grid(train, other).reset_index().assign(synthesizer=display_name, subgroup="")
        )
        is_link = grid["given"].str[0] != grid["target"].str[0]
        flags = [f"{part['differs'].sum()} of {len(part)}" for part in (grid[is_link], grid[~is_link])]
        print(f"  {display_name}: flagged {flags[0]} links, and {flags[1]} other pairs")


def evaluate_gate(directory: Path, seed_count: int) -> None:
    train = read_logs(directory, "train")
    combined, subject_count = (
        log_transforms.concatenate_logs(train, read_logs(directory, "holdout")),
        len(log_transforms.get_subject_keys(train)),
    )
    rejection_counts: Counter[str] = Counter()
    for seed in range(seed_count):
        training, holdout, independent = log_transforms.split_subjects(
            combined, [subject_count - subject_count // 10, subject_count // 10, subject_count], seed
        )
        perturbed = log_transforms.perturb_cells(training, 0.1, seed)
        cases = {
            "independent real subjects": independent,
            "a copy": training,
            "a copy with 10% of its cells changed": perturbed,
            "5% copies": log_transforms.inject_copies(independent, training, 0.05, seed),
            "5% copies with 10% of their cells changed": log_transforms.inject_copies(
                independent, perturbed, 0.05, seed
            ),
            "real rows reassigned to new subjects": log_transforms.reassign_rows(training, seed),
        }
        for case, synthetic in cases.items():
            rejection_counts[case] += not in_memory_audit.run_gate(
                training, holdout, log_transforms.prefix_keys(synthetic), seed=seed
            ).passed
        datasets = [{"b": dataset["b"]} for dataset in (training, holdout, independent)]
        for fraction in (0, 0.05, 0.25):
            handback = log_transforms.build_handback(*datasets, fraction, 0, seed)
            verdict = in_memory_audit.run_gate(*datasets[:2], handback, seed=seed, has_real_keys=True)
            rejection_counts[
                f"a hand-back with {fraction:.0%} of the training subjects' own rows"
            ] += not verdict.passed
    for case, count in rejection_counts.items():
        print(f"  {case}: refused {count} of {seed_count}")


def evaluate_default(directory: Path, seed_count: int) -> None:
    tables = [f"{log}={directory}/train_{log}.parquet" for log in "ab"]
    for seed in range(seed_count):
        with tempfile.TemporaryDirectory() as output_directory:
            options = ["--subject", "subject", "--seed", str(seed), "--format", "parquet", "--out", output_directory]
            command = [sys.executable, "-m", "derec_spark", "synthesize", *tables, *options]
            print(f"  seed {seed}: exit status {subprocess.run(command, capture_output=True).returncode}")


def read_logs(directory: Path, split_name: str) -> dict[str, pd.DataFrame]:
    return {
        log: pq.read_table(directory / f"{split_name}_{log}.parquet").to_pandas(date_as_object=False) for log in "ab"
    }


def compute_rejection_rate(grid: pd.DataFrame) -> float:
    return (grid["p_pair"] < 0.05).mean()


def main() -> None:
    trials = {
        trial.__name__.removeprefix("evaluate_"): trial
        for trial in (evaluate_fidelity, evaluate_gate, evaluate_default)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for directory in options.data:
        print(directory.name, flush=True)
        trials[options.trial](directory, options.seeds)


if __name__ == "__main__":
    main()
