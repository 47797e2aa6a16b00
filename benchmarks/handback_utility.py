"""Measures the fraction of the real join's predictive gain that a hand-back retains, per column of the other log.

Each DATA directory contains train_a, train_b, holdout_a and holdout_b as Parquet files with the key `subject`.
"""

import argparse
import tempfile
from pathlib import Path

import simpro_spark
from derec_spark.config.commands import RunSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.runtime.session import start_embedded_session


def measure_utilities(spark, directory, settings, staging_directory):
    """Yield each recipient with its utility per target, measured on the holdout files, which the run never reads."""
    train, holdout = (
        {name: spark.read.parquet(str(directory / f"{dataset}_{name}.parquet")).cache() for name in "ab"}
        for dataset in ("train", "holdout")
    )
    context = workflows.build_context(train, settings, StagingArea(staging_directory), default_seed=0)
    handback_tables, _ = workflows.plan_handback(context, settings).train_and_sample()
    for recipient, other_party in ("ab", "ba"):
        handback_logs = {other_party: handback_tables[recipient][other_party].released.cache()}
        options = {"subject": "subject", "holdout": holdout, "recipient": recipient}
        targets = [f"{other_party}.{column}" for column in train[other_party].columns if column != "subject"]
        yield (
            recipient,
            [simpro_spark.handback_utility(train, handback_logs, target=target, **options) for target in targets],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folds", type=int)
    arguments = parser.parse_args()
    spark = start_embedded_session(delta=False, small=True)
    settings = RunSettings(subject="subject", seed=arguments.seed, folds=arguments.folds)
    for directory in arguments.data:
        with tempfile.TemporaryDirectory() as staging_directory:
            for recipient, utilities in measure_utilities(spark, directory, settings, staging_directory):
                predictable = [utility for utility in utilities if utility.kept is not None]
                for result in predictable:
                    print(
                        f"  {result.target:32} {result.metric:16} real {result.real:.3f}  hand-back "
                        f"{result.handed_back:.3f}  {result.kept:4.0%}"
                    )
                handback_gain = sum(result.handed_back - result.chance for result in predictable)
                retained_fraction = handback_gain / sum(result.real - result.chance for result in predictable)
                retained_column_count = sum(result.kept >= 0.9 for result in predictable)
                print(
                    f"{directory.name}, to {recipient}: keeps {retained_fraction:.0%} of the summed gain, "
                    f"and 90% or more for {retained_column_count} "
                    f"of the {len(predictable)} columns that the real join predicts, of {len(utilities)}."
                )


if __name__ == "__main__":
    main()
