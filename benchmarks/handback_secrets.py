"""Measures how well a recipient can infer random secret bits in the other log from its hand-back.

Each DATA directory contains train_a and train_b as Parquet files with the key `subject`. The recipient knows the folds.
For each subject, it fits a kernel ridge regression on the other folds' rows, whose models trained on that subject.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from derec_spark.config.commands import RunSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.runtime.session import start_embedded_session

SECRET_COLUMNS = [f"coin{i}" for i in range(20)]


def compute_subject_features(log):
    """Return, per subject of `log`, the normalized square roots of its category and decile frequencies."""
    cells = log.set_index("subject")
    for column in cells.select_dtypes(["number", "datetime"]):
        cells[column] = (10 * cells[column].rank(pct=True)).round()
    sqrt_frequencies = np.sqrt(pd.get_dummies(cells.astype(str)).groupby("subject").mean())
    return (sqrt_frequencies - sqrt_frequencies.mean()) / np.sqrt(sqrt_frequencies.var().sum())


def measure_secret_inference(spark, directory, seed, staging_directory):
    """Return the AUC of each secret bit, as predicted from a subject's own hand-back rows and by the regression."""
    subject_features = compute_subject_features(pd.read_parquet(directory / "train_a.parquet"))
    secret_bits = pd.DataFrame(
        np.random.default_rng(seed).random((len(subject_features), len(SECRET_COLUMNS))) < 0.5,
        subject_features.index,
        SECRET_COLUMNS,
    )
    logs = {name: spark.read.parquet(str(directory / f"train_{name}.parquet")) for name in "ab"}
    secret_table = spark.createDataFrame(secret_bits.reset_index())
    logs["b"] = logs["b"].join(secret_table, "subject").cache()
    settings = RunSettings(subject="subject")
    context = workflows.build_context(logs, settings, StagingArea(staging_directory), seed)
    plan = workflows.plan_handback(context, settings)
    released = plan.train_and_sample()[0]["a"]["b"].released.toPandas()
    handback_means = released.groupby("subject")[SECRET_COLUMNS].mean().loc[subject_features.index]
    fold_sql = plan.subject_counts.splitter.build_fold_sql(plan.fold_count)
    folds = secret_table.selectExpr("subject", f"{fold_sql} AS fold").toPandas()
    split = PredefinedSplit(folds.set_index("subject").fold[subject_features.index])
    predictions = cross_val_predict(
        KernelRidge(kernel="rbf", gamma=0.5, alpha=0.5),
        subject_features,
        handback_means - handback_means.mean(),
        cv=split,
    )
    return {
        "own rows": roc_auc_score(secret_bits, handback_means, average=None),
        "regression": roc_auc_score(secret_bits, predictions, average=None),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    spark = start_embedded_session(delta=False, small=True)
    for directory in arguments.data:
        with tempfile.TemporaryDirectory() as staging_directory:
            results = measure_secret_inference(spark, directory, arguments.seed, staging_directory)
            for source, auc_scores in results.items():
                print(
                    f"{directory.name}, {source}: AUC {auc_scores.mean():.3f}, "
                    f"from {auc_scores.min():.2f} to {auc_scores.max():.2f}"
                )


if __name__ == "__main__":
    main()
