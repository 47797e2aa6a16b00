"""Measures how well a hand-back lets its recipient predict another party's column for holdout subjects."""

import numpy as np
from scipy.stats import spearmanr
from sklearn.ensemble import ExtraTreesRegressor

from simpro_spark.data.findings import Utility
from simpro_spark.data.levels import Discretizer, fit_safe_codebook
from simpro_spark.data.protection import MIN_SUBJECTS
from simpro_spark.data.rows import NumericRows, SubjectSample
from simpro_spark.data.schema import AuditSchema
from simpro_spark.errors import InputError
from simpro_spark.fidelity.histograms import compute_subject_fractions
from simpro_spark.privacy.significance import compute_auc

TREE_COUNT = 100
MAX_SUBJECTS = 10_000


def measure_utility(schema: AuditSchema, recipient: str, target: str, seed: int, sample: SubjectSample) -> Utility:
    """Score two models that predict `target` from `recipient`'s log.

    `sample` holds three datasets: training, holdout, and the recipient's log with its hand-back.
    """
    recipient_log_index = schema.log_names.index(recipient)
    target_log_index, column_index = schema.locate_column(target)
    codebook = fit_safe_codebook(schema, sample[:1])
    real, test, handback = (
        _build_examples(
            dataset[recipient_log_index],
            codebook[recipient_log_index],
            dataset[target_log_index],
            column_index,
            codebook[target_log_index][column_index],
        )
        for dataset in sample
    )
    if min(len(labels) for _, labels in (real, test, handback)) < MIN_SUBJECTS:
        raise InputError(
            f"Fewer than {MIN_SUBJECTS} subjects have both rows in {recipient} and a value of {target}. "
            "Choose another target."
        )
    is_ordered = schema.columns[target_log_index][column_index].is_ordered
    scores = []
    for features, labels in (real, handback):
        forest = ExtraTreesRegressor(TREE_COUNT, min_samples_leaf=10, max_features=0.3, random_state=seed % 2**32)
        predicted = forest.fit(features, labels).predict(test[0])
        scores.append(
            _compute_rank_correlation(predicted, test[1]) if is_ordered else _compute_weighted_auc(predicted, test[1])
        )
    metric, baseline_score = ("rank correlation", 0.0) if is_ordered else ("AUC", 0.5)
    return Utility(recipient, target, metric, baseline_score, scores[0], scores[1], len(test[1]))


def _build_examples(
    recipient_rows: NumericRows,
    discretizers: list[Discretizer],
    target_rows: NumericRows,
    column_index: int,
    target_discretizer: Discretizer,
) -> tuple[np.ndarray, np.ndarray]:
    """Return features and labels for the subjects in both `recipient_rows` and `target_rows`.

    A label is the subject's fraction of rows per target category, or its mean rank for an ordered target.
    """
    values = target_rows.values[:, column_index]
    subject_keys = np.intersect1d(
        recipient_rows.keys,
        target_rows.keys if target_discretizer.positions is None else target_rows.keys[~np.isnan(values)],
    )
    subject_keys = subject_keys[:MAX_SUBJECTS]
    keys, row_counts = np.unique(recipient_rows.keys, return_counts=True)
    features = [row_counts[np.isin(keys, subject_keys), None]]
    for discretizer, column in zip(discretizers, recipient_rows.values.T, strict=True):
        fractions = compute_subject_fractions(
            recipient_rows, discretizer.encode(column), discretizer.level_count, subject_keys
        )
        features.append(
            fractions if discretizer.positions is None else _compute_rank_features(fractions, discretizer.positions)
        )
    labels = compute_subject_fractions(
        target_rows, target_discretizer.encode(values), target_discretizer.level_count, subject_keys
    )
    if target_discretizer.positions is not None:
        labels = _compute_rank_features(labels, target_discretizer.positions)[:, 0]
    return np.hstack(features), labels


def _compute_rank_features(fractions: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return each subject's mean, minimum and maximum rank, and its null fraction."""
    non_null_fractions = fractions[:, :-1]
    mean_rank = non_null_fractions @ positions / np.maximum(non_null_fractions.sum(axis=1), 1e-9)
    min_rank = np.where(non_null_fractions > 0, positions, 1).min(axis=1)
    max_rank = np.where(non_null_fractions > 0, positions, 0).max(axis=1)
    return np.column_stack([mean_rank, min_rank, max_rank, fractions[:, -1]])


def _compute_rank_correlation(predicted: np.ndarray, actual: np.ndarray) -> float:
    if np.ptp(predicted) == 0 or np.ptp(actual) == 0:
        return 0.0
    return float(spearmanr(predicted, actual).statistic)


def _compute_weighted_auc(predicted: np.ndarray, actual: np.ndarray) -> float:
    """Return the one-vs-rest AUC for each subject's modal category in `actual`, weighted by class frequency."""
    modes = actual.argmax(axis=1)
    classes, counts = np.unique(modes, return_counts=True)
    if len(classes) == 1:
        return 0.5
    aucs = [compute_auc(predicted[modes == c, c], predicted[modes != c, c]) for c in classes]
    return float(np.average(aucs, weights=counts))
