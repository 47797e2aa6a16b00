"""Checks and times the synthesizers without Spark, on made-up logs with DIGIX's schema.

python -m benchmarks.paper_presets tabddpm macode [--device cuda] [--preset published] [--steps N]

The cross-log correlation is between a subject's age in one log and its phone price in the other.
"""

import argparse
import time

import numpy as np
import pyarrow as pa
import torch

from derec_spark.cli.demo_data import SUBJECT_COLUMNS, DemoDataConfig, generate_demo_block
from derec_spark.config.registry import SYNTHESIZERS
from derec_spark.derec.batch import NormalizedLog, SubjectBatch
from derec_spark.encoding.log import get_subject_indices
from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions


def generate_batch(config: DemoDataConfig, uses_derec: bool) -> SubjectBatch:
    """Generate the demo logs of `config`. If `uses_derec`, columns constant within every subject are contextual."""
    batch = {}
    for name in ("feeds", "ads"):
        log = generate_demo_block(name, config).sort_by(SUBJECT_COLUMNS[name])
        _, start_indices, row_counts = np.unique(log[SUBJECT_COLUMNS[name]], return_index=True, return_counts=True)
        log = log.drop_columns(SUBJECT_COLUMNS[name])
        first_rows = log.take(start_indices.repeat(row_counts))
        contextual_columns = [column for column in log.column_names if uses_derec and log[column] == first_rows[column]]
        parent = log.select(contextual_columns).take(start_indices) if contextual_columns else pa.table({})
        batch[name] = NormalizedLog(parent, row_counts, log.drop_columns(contextual_columns))
    return batch


def compute_subject_means(log: NormalizedLog, column: str) -> np.ndarray:
    if column in log.parent.column_names:
        return log.parent[column].to_numpy()
    totals = np.bincount(get_subject_indices(log.row_counts), log.child[column], len(log.row_counts))
    return totals / log.row_counts


def compute_cross_log_correlation(batch: SubjectBatch) -> float:
    ages = compute_subject_means(batch["ads"], "age")
    phone_prices = compute_subject_means(batch["feeds"], "u_phonePrice")
    return np.corrcoef(ages, phone_prices)[0, 1]


def benchmark_synthesizer(config: DemoDataConfig, options: TrainingOptions) -> str:
    real = generate_batch(config, SYNTHESIZERS[options.synthesizer].uses_derec)
    clock = time.process_time if options.device == "cpu" else time.perf_counter
    start_time = clock()
    model_bytes = train_model(real, options).to_bytes()
    training_end_time = clock()
    synthetic = TrainedModel.from_bytes(model_bytes).sample(config.user_count, SamplingOptions(device=options.device))
    sampling_end_time = clock()
    for name, log in real.items():
        assert (synthetic[name].parent.schema, synthetic[name].child.schema) == (log.parent.schema, log.child.schema)
    real_row_count, synthetic_row_count = (
        sum(log.row_counts.sum() for log in batch.values()) for batch in (real, synthetic)
    )
    return (
        f"{options.synthesizer}, {options.resolved_preset}, {options.device}, steps {options.steps or 'as preset'}: "
        f"trained on {real_row_count:,} rows in {training_end_time - start_time:.1f} s, "
        f"sampled {synthetic_row_count:,} in {sampling_end_time - training_end_time:.1f} s, "
        f"model {len(model_bytes) / 1e6:.1f} MB, cross-log correlation {compute_cross_log_correlation(synthetic):.2f} "
        f"(real {compute_cross_log_correlation(real):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("synthesizers", nargs="+", choices=SYNTHESIZERS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--preset", choices=["small", "published"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--subjects", type=int, default=100)
    parser.add_argument("--rows", type=float, default=8, help="mean row count per subject in each log")
    args = parser.parse_args()
    torch.set_num_threads(1)
    config = DemoDataConfig(
        user_count=args.subjects, ads_user_fraction=1.0, ads_per_user=args.rows, feeds_per_user=args.rows
    )
    for name in args.synthesizers:
        options = TrainingOptions(synthesizer=name, preset=args.preset, steps=args.steps, device=args.device)
        print(benchmark_synthesizer(config, options), flush=True)


if __name__ == "__main__":
    main()
