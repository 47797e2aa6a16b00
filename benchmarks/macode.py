"""Runs the MaCoDE paper's privacy-utility and missing-data experiments on scikit-learn's breast cancer table.

python -m benchmarks.macode --out trials.jsonl [--preset published --device cuda] [--repeats 3] [--workers 4]
python -m benchmarks.macode_report trials.jsonl --plot docs/macode.png

Trials that are already in the output file are skipped. Seconds are CPU time on a CPU, and wall time on a GPU.
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.impute import IterativeImputer
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from benchmarks.macode_missingness import MECHANISMS
from derec_spark.single_table.pooling import pool
from derec_spark.synthesizers.baselines.macode.table_model import MacodeTableModel
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from simpro_spark.ml_utility import machine_learning_utility
from simpro_spark.privacy.records import (
    QUASI_IDENTIFIER_COUNT,
    compute_attribute_disclosure,
    compute_closest_record_distance,
    compute_k_anonymity,
)

TARGET = "target"
TEMPERATURES = (1, 2, 3, 4, 5)
MISSING_RATES = (0.1, 0.3, 0.5, 0.7)
PRIMARY_CASE = ("MAR", 0.3)
DRAW_COUNT = 10

TrialResult = dict[str, Any]


@dataclass(frozen=True)
class MacodeTrial:
    training_options: TrainingOptions
    mechanism: str | None = None
    missing_rate: float = 0.0
    is_reduced: bool = False
    """Whether to skip the temperatures above 1 and the control, whose random forests take most of the time."""

    def build_sampling_options(self, **options: Any) -> SamplingOptions:
        return SamplingOptions(seed=self.training_options.seed, device=self.training_options.device, **options)

    def read_clock(self) -> float:
        return time.process_time() if self.training_options.device == "cpu" else time.perf_counter()

    @property
    def parameters(self) -> TrialResult:
        options = self.training_options
        return {"preset": options.preset, "seed": options.seed, "mechanism": self.mechanism, "rate": self.missing_rate}


def run_trial(trial: MacodeTrial) -> list[TrialResult]:
    torch.set_num_threads(1)
    seed = trial.training_options.seed
    train, test = train_test_split(load_breast_cancer(as_frame=True).frame, test_size=0.2, random_state=seed)
    experiment = run_missing_data_experiment if trial.mechanism else run_tradeoff_experiment
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        results = list(experiment(trial, train.reset_index(drop=True), test))
    return [trial.parameters | result for result in results]


def run_tradeoff_experiment(trial: MacodeTrial, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[TrialResult]:
    start_time = trial.read_clock()
    model = MacodeTableModel.fit(pa.Table.from_pandas(train), trial.training_options)
    seconds = trial.read_clock() - start_time
    for temperature in TEMPERATURES[:1] if trial.is_reduced else TEMPERATURES:
        synthetic = model.sample(len(train), trial.build_sampling_options(temperature=temperature)).to_pandas()
        yield (
            {"method": f"tau {temperature}", "seconds": seconds}
            | evaluate_utility(trial, train, synthetic, test)
            | evaluate_privacy(train, synthetic)
        )
    if trial.is_reduced:
        return
    # The control evaluates one half of the real rows as synthetic data for the other half.
    first_half, second_half = train[::2], train[1::2]
    yield (
        {"method": "real half"}
        | evaluate_utility(trial, first_half, second_half, test)
        | evaluate_privacy(first_half, second_half)
    )


def run_missing_data_experiment(trial: MacodeTrial, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[TrialResult]:
    rng = np.random.default_rng(trial.training_options.seed)
    is_missing = MECHANISMS[str(trial.mechanism)](train.to_numpy(), trial.missing_rate, rng)
    incomplete = train.mask(is_missing)
    table, start_time = pa.Table.from_pandas(incomplete), trial.read_clock()
    model = MacodeTableModel.fit(table, trial.training_options)
    imputations = [
        model.impute(table, trial.build_sampling_options(chunk_index=draw_index)).to_pandas()
        for draw_index in range(DRAW_COUNT)
    ]
    seconds = trial.read_clock() - start_time
    result = {"method": "MaCoDE", "seconds": seconds} | evaluate_imputation(train, incomplete, imputations)
    synthetic = model.sample(len(train), trial.build_sampling_options()).to_pandas()
    yield result | evaluate_utility(trial, train, synthetic, test)
    if (trial.mechanism, trial.missing_rate) == PRIMARY_CASE:
        start_time = trial.read_clock()
        imputers = [
            IterativeImputer(sample_posterior=True, skip_complete=True, random_state=i) for i in range(DRAW_COUNT)
        ]
        imputations = [imputer.set_output(transform="pandas").fit_transform(incomplete) for imputer in imputers]
        seconds = trial.read_clock() - start_time
        yield {"method": "IterativeImputer", "seconds": seconds} | evaluate_imputation(train, incomplete, imputations)


def evaluate_utility(
    trial: MacodeTrial, real: pd.DataFrame, synthetic: pd.DataFrame, test: pd.DataFrame
) -> TrialResult:
    return asdict(machine_learning_utility(real, synthetic, test, target=TARGET, seed=trial.training_options.seed))


def evaluate_privacy(real: pd.DataFrame, synthetic: pd.DataFrame) -> TrialResult:
    continuous = real.drop(columns=TARGET)
    real_values, synthetic_values = (
        ((table[continuous.columns] - continuous.mean()) / continuous.std()).to_numpy() for table in (real, synthetic)
    )
    disclosure = compute_attribute_disclosure(
        real_values[:, :QUASI_IDENTIFIER_COUNT],
        real[[TARGET]].to_numpy(),
        synthetic_values[:, :QUASI_IDENTIFIER_COUNT],
        synthetic[[TARGET]].to_numpy(),
    )
    return {
        "k_anonymity": 100 * compute_k_anonymity(synthetic_values),
        "closest_record": compute_closest_record_distance(real_values, synthetic_values),
        "attribute_disclosure": np.mean(list(disclosure.values())),
    }


def evaluate_imputation(
    complete: pd.DataFrame, incomplete: pd.DataFrame, imputed_tables: list[pd.DataFrame]
) -> TrialResult:
    """Return the bias, coverage and interval width of a pooled estimate, and the errors of `imputed_tables`.

    For each continuous column with missing cells, the estimand is the fraction of its values above its mean in
    `complete`. The table has no negative values, so `negative_fraction` counts invalid imputations.
    """
    columns = [name for name in complete if name != TARGET and incomplete[name].isna().any()]
    imputed_values = np.stack([table[columns].to_numpy() for table in imputed_tables])
    true_values = complete[columns].to_numpy()
    true_fractions = (true_values > true_values.mean(0)).mean(0)
    fractions = (imputed_values > true_values.mean(0)).mean(1)
    pooled = pool(fractions, fractions * (1 - fractions) / len(true_values))
    errors = ((imputed_values.mean(0) - true_values) / true_values.std(0))[incomplete[columns].isna().to_numpy()]
    return {
        "bias": np.abs(pooled.estimate - true_fractions).mean(),
        "coverage": ((pooled.low <= true_fractions) & (true_fractions <= pooled.high)).mean(),
        "width": (pooled.high - pooled.low).mean(),
        "rmse": np.sqrt((errors**2).mean()),
        "negative_fraction": (imputed_values < 0).sum() / (DRAW_COUNT * errors.size),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="JSON Lines file to append the results to")
    parser.add_argument("--preset", choices=["small", "published"], default="small")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5, help="seed count for temperature 1 and for 30%% MAR")
    parser.add_argument("--grid-repeats", type=int, default=1, help="seed count for all other cases")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    grid = [
        (mechanism, missing_rate)
        for mechanism in MECHANISMS
        for missing_rate in MISSING_RATES
        if (mechanism, missing_rate) != PRIMARY_CASE
    ]
    trials = [
        MacodeTrial(
            TrainingOptions(seed=seed, preset=args.preset, device=args.device),
            mechanism,
            missing_rate,
            seed >= args.grid_repeats,
        )
        for cases, repeat_count in (([(None, 0.0), PRIMARY_CASE], args.repeats), (grid, args.grid_repeats))
        for seed in range(repeat_count)
        for mechanism, missing_rate in cases
    ]
    existing_results = [json.loads(line) for line in args.out.read_text().splitlines()] if args.out.exists() else []
    trials = [
        trial for trial in trials if not any(trial.parameters.items() <= result.items() for result in existing_results)
    ]
    with ProcessPoolExecutor(args.workers, get_context("spawn")) as executor, args.out.open("a") as output_file:
        for future in as_completed([executor.submit(run_trial, trial) for trial in trials]):
            print(*map(json.dumps, future.result()), sep="\n", file=output_file, flush=True)


if __name__ == "__main__":
    main()
