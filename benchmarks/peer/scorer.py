"""Score synthetic logs against held-out real ones. Imports nothing from the packages under test."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from benchmarks.peer.discretizer import LEVEL_COUNT, ColumnDiscretizer, fit_discretizer

SUBJECT_COLUMN = "subject"
MAX_SAMPLE_SIZE = 5000
REFERENCE_SAMPLE_COUNT = 10
DISTANCE_TOLERANCE = 1e-5

type Logs = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class DiscretizedLog:
    levels: np.ndarray
    """Shape (rows, columns)."""
    subject_indices: np.ndarray
    """Shape (rows,)."""
    row_counts: np.ndarray
    """Shape (subjects,). The subjects are those of all logs, so a count can be 0."""
    level_counts: np.ndarray
    """Shape (subjects, columns, LEVEL_COUNT)."""

    @property
    def histograms(self) -> np.ndarray:
        """`level_counts` as fractions of each subject's rows."""
        return self.level_counts / self.row_counts.clip(min=1)[:, None, None]


def discretize_logs(logs: Logs, discretizers: dict[str, dict[str, ColumnDiscretizer]]) -> list[DiscretizedLog]:
    keys = {name: logs[name][SUBJECT_COLUMN].astype(str) for name in discretizers}
    subjects = pd.Index(pd.concat(keys).unique()).sort_values()
    discretized_logs = []
    for name, columns in discretizers.items():
        levels = np.column_stack([columns[column].get_levels(logs[name][column]) for column in columns])
        subject_indices = subjects.get_indexer(keys[name])
        level_counts = np.zeros((len(subjects), len(columns), LEVEL_COUNT))
        np.add.at(level_counts, (subject_indices[:, None], np.arange(len(columns)), levels), 1)
        discretized_logs.append(DiscretizedLog(levels, subject_indices, level_counts[:, 0].sum(axis=1), level_counts))
    return discretized_logs


def tabulate_same_row_pairs(log: DiscretizedLog) -> np.ndarray:
    """Return a contingency table for each two columns of `log`, over single rows."""
    column_pairs = list(combinations(log.levels.T, 2))
    row_weights = 1 / log.row_counts[log.subject_indices]
    tables = np.zeros((len(column_pairs), LEVEL_COUNT, LEVEL_COUNT))
    for table, column_pair in zip(tables, column_pairs, strict=True):
        np.add.at(table, column_pair, row_weights)
    return tables


def tabulate_same_column_pairs(log: DiscretizedLog) -> np.ndarray:
    """Return a contingency table for each column of `log`, over pairs of distinct rows of one subject."""
    has_row_pairs = log.row_counts > 1
    row_counts, level_counts = log.row_counts[has_row_pairs], log.level_counts[has_row_pairs]
    weighted_counts = level_counts / (row_counts * (row_counts - 1))[:, None, None]
    self_pairs = weighted_counts.sum(axis=0)[:, :, None] * np.eye(LEVEL_COUNT)
    return np.einsum("sci,scj->cij", weighted_counts, level_counts) - self_pairs


def tabulate_cross_log_pairs(first: DiscretizedLog, second: DiscretizedLog) -> np.ndarray:
    """Return a contingency table for each column of `first` with each of `second`, over their join on subject."""
    tables = np.einsum("sci,sdj->cdij", first.histograms, second.histograms, optimize=True)
    return tables.reshape(-1, LEVEL_COUNT, LEVEL_COUNT)


def compute_pair_distributions(logs: list[DiscretizedLog]) -> list[np.ndarray]:
    """Return the normalized same-row, same-column and cross-log tables. Every subject has the same weight."""
    families = [
        np.concatenate([tabulate_same_row_pairs(log) for log in logs]),
        np.concatenate([tabulate_same_column_pairs(log) for log in logs]),
        np.concatenate([tabulate_cross_log_pairs(*log_pair) for log_pair in combinations(logs, 2)]),
    ]
    return [tables / tables.sum(axis=(1, 2), keepdims=True).clip(min=1e-12) for tables in families if len(tables)]


def compute_pair_error(logs: list[DiscretizedLog], holdout: list[DiscretizedLog]) -> float:
    """Return the total variation distance from `holdout` in percent: the mean of the three families' means."""
    families = zip(compute_pair_distributions(logs), compute_pair_distributions(holdout), strict=True)
    # The larger one-sided difference equals half the L1 distance, and is 1 if exactly one table is empty.
    distances = [
        np.maximum((actual - expected).clip(min=0).sum(axis=(1, 2)), (expected - actual).clip(min=0).sum(axis=(1, 2)))
        for actual, expected in families
    ]
    return 100 * float(np.mean([family_distances.mean() for family_distances in distances]))


def stack_histograms(logs: list[DiscretizedLog]) -> np.ndarray:
    """Return one row for each subject, with its histograms of all columns."""
    return np.hstack([log.histograms.reshape(len(log.row_counts), -1) for log in logs])


def build_classifier_features(logs: list[DiscretizedLog]) -> np.ndarray:
    """Return each subject's histograms, row counts, and the mean, variance and distinct count of its levels."""
    features = [stack_histograms(logs)]
    levels = np.arange(LEVEL_COUNT)
    for log in logs:
        means = log.histograms @ levels
        variances = (log.histograms * (levels - means[:, :, None]) ** 2).sum(axis=2)
        features += [log.row_counts[:, None], means, variances, np.count_nonzero(log.level_counts, axis=2)]
    return np.hstack(features).round(6)


def sample_equal_sizes(arrays: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    sample_size = min(MAX_SAMPLE_SIZE, *map(len, arrays))
    return [rng.choice(rows, sample_size, replace=False) for rows in arrays]


def compute_detection_auc(
    holdout: list[DiscretizedLog], synthetic: list[DiscretizedLog], rng: np.random.Generator
) -> float:
    """Return the cross-validated AUC of a classifier that separates `synthetic` from `holdout` subjects."""
    features = np.vstack(sample_equal_sizes([build_classifier_features(logs) for logs in (holdout, synthetic)], rng))
    is_synthetic = np.arange(len(features)) >= len(features) // 2
    # Identical subjects share a fold. Otherwise the classifier would recognize a duplicate from its training folds.
    _, duplicate_groups = np.unique(features, axis=0, return_inverse=True)
    folds = StratifiedGroupKFold(n_splits=3, shuffle=True, random_state=0)
    classifier = HistGradientBoostingClassifier(max_iter=60, max_leaf_nodes=15, max_bins=32, random_state=0)
    fold_aucs = []
    for fit_indices, test_indices in folds.split(features, is_synthetic, duplicate_groups.ravel()):
        classifier.fit(features[fit_indices], is_synthetic[fit_indices])
        fold_aucs.append(
            roc_auc_score(is_synthetic[test_indices], classifier.decision_function(features[test_indices]))
        )
    return float(np.mean(fold_aucs))


def compute_proximity_scores(
    train: list[DiscretizedLog],
    holdout: list[DiscretizedLog],
    synthetic: list[DiscretizedLog],
    rng: np.random.Generator,
) -> dict[str, float]:
    """Return `nearer` and `copies`, from Euclidean distances to equally many `train` and `holdout` subjects.

    Both depend on which subjects are sampled, so they are means over REFERENCE_SAMPLE_COUNT samples.
    """
    [queries] = sample_equal_sizes([stack_histograms(synthetic)], rng)
    references = [stack_histograms(train), stack_histograms(holdout)]
    distances = [
        [pairwise_distances_argmin_min(queries, sample)[1] for sample in sample_equal_sizes(references, rng)]
        for _ in range(REFERENCE_SAMPLE_COUNT)
    ]
    train_distances, holdout_distances = np.hstack(distances)
    margins = holdout_distances - train_distances
    is_tie = np.abs(margins) < DISTANCE_TOLERANCE
    train_match_rate = np.mean(train_distances < DISTANCE_TOLERANCE)
    holdout_match_rate = np.mean(holdout_distances < DISTANCE_TOLERANCE)
    return {
        "nearer": float(np.mean(~is_tie & (margins > 0)) + np.mean(is_tie) / 2),
        "copies": float(train_match_rate - holdout_match_rate),
    }


def score_logs(train: Logs, holdout: Logs, synthetic: Logs) -> dict[str, float]:
    """Score `synthetic`, which was generated from `train` alone. Each maps the same two or more names to logs.

    Every log has the key column `subject`. The result has:

    - excess: the total variation distance from `holdout` on pairs of columns, in percent, minus that of `train`.
    - auc: of a classifier that separates synthetic from holdout subjects. 0.5 is best.
    - nearer: the fraction of synthetic subjects nearer to `train` than to `holdout`. 0.5 is best, and 1 is a copy.
    - copies: the fraction with the histograms of a `train` subject, minus the fraction with those of a `holdout` one.
    - out_of_domain: the fraction of cells outside the real range or categories, averaged over columns.
    - subject_ratio: synthetic subjects per training subject. The other scores are comparable only near 1.
    """
    discretizers = {
        name: {column: fit_discretizer(log[column]) for column in log.columns.drop(SUBJECT_COLUMN)}
        for name, log in train.items()
    }
    out_of_domain_fractions = [
        discretizer.count_out_of_domain(
            synthetic[name][column], pd.concat([train[name][column], holdout[name][column]])
        )
        / max(len(synthetic[name]), 1)
        for name, columns in discretizers.items()
        for column, discretizer in columns.items()
    ]
    train_logs, holdout_logs, synthetic_logs = (
        discretize_logs(logs, discretizers) for logs in (train, holdout, synthetic)
    )
    rng = np.random.default_rng(0)
    return {
        "excess": compute_pair_error(synthetic_logs, holdout_logs) - compute_pair_error(train_logs, holdout_logs),
        "auc": compute_detection_auc(holdout_logs, synthetic_logs, rng),
        **compute_proximity_scores(train_logs, holdout_logs, synthetic_logs, rng),
        "out_of_domain": float(np.mean(out_of_domain_fractions)),
        "subject_ratio": len(synthetic_logs[0].row_counts) / len(train_logs[0].row_counts),
    }
