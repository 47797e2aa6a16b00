"""The three row-level privacy measures of MaCoDE's appendix. Numbers are standardized by the real data."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial import KDTree

from simpro_spark.data.findings import Check
from simpro_spark.data.rows import NumericRows, SubjectSample, hash_rows
from simpro_spark.data.schema import AuditSchema

K_ANONYMITY, CLOSEST_RECORD, DISCLOSURE = "k-anonymity", "distance to closest record", "attribute disclosure"
CLUSTER_COUNTS = (2, 5, 10, 15)
NEIGHBOR_COUNTS = (1, 10, 100)
QUASI_IDENTIFIER_COUNT = 5
MAX_REAL_ROWS = 1000
MAX_SYNTHETIC_ROWS = 10_000


def compute_k_anonymity(numbers: np.ndarray, seed: int = 0) -> float:
    """Return the size of the smallest k-means cluster of `numbers` over CLUSTER_COUNTS, as a fraction of the rows."""
    min_cluster_size = len(numbers)
    distinct_count = len(np.unique(numbers, axis=0))
    # synthcity, which defines this measure, requires ten rows per cluster.
    for cluster_count in (k for k in CLUSTER_COUNTS if 10 * k <= len(numbers) and k <= distinct_count):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # kmeans2 warns of empty clusters.
            cluster_sizes = np.bincount(kmeans2(numbers, cluster_count, minit="++", seed=seed)[1])
        min_cluster_size = min(min_cluster_size, cluster_sizes[cluster_sizes > 0].min())
    return float(min_cluster_size / len(numbers))


def compute_closest_record_distance(real: np.ndarray, synthetic: np.ndarray) -> float:
    """Return the 5th percentile of the distance from a row of `real` to its nearest row of `synthetic`."""
    return float(np.percentile(KDTree(synthetic).query(real)[0], 5))


def compute_attribute_disclosure(
    real_features: np.ndarray,
    real_sensitive: np.ndarray,
    synthetic_features: np.ndarray,
    synthetic_sensitive: np.ndarray,
) -> dict[int, float]:
    """Return, by k, the accuracy of a k-nearest-neighbor vote of synthetic rows at predicting `real_sensitive`."""
    neighbor_indices = KDTree(synthetic_features).query(
        real_features, np.arange(min(max(NEIGHBOR_COUNTS), len(synthetic_features))) + 1
    )[1]
    accuracies: dict[int, list[float]] = {neighbor_count: [] for neighbor_count in NEIGHBOR_COUNTS}
    for real_column, synthetic_column in zip(real_sensitive.T, synthetic_sensitive.T, strict=True):
        codes = np.unique(np.concatenate([real_column, synthetic_column]), return_inverse=True)[1]
        for neighbor_count in NEIGHBOR_COUNTS:
            predicted = _compute_row_modes(codes[len(real_column) :][neighbor_indices[:, :neighbor_count]])
            accuracies[neighbor_count].append(np.mean(predicted == codes[: len(real_column)]))
    return {
        neighbor_count: float(np.mean(column_accuracies)) for neighbor_count, column_accuracies in accuracies.items()
    }


def compute_record_checks(schema: AuditSchema, seed: int, sample: SubjectSample) -> list[list[Check]]:
    """Return the checks of each synthetic dataset. `sample` holds the training, holdout and synthetic datasets.

    One row is sampled per real subject. A log without ordered columns gets no checks.
    """
    checks: list[list[Check]] = [[] for _ in sample[2:]]
    for log_index, name in enumerate(schema.log_names):
        is_ordered = np.array([column.is_ordered for column in schema.columns[log_index]], bool)
        real = [_sample_rows(dataset[log_index], MAX_REAL_ROWS, seed, per_subject=True) for dataset in sample[:2]]
        for dataset_checks, dataset in zip(checks, sample[2:], strict=True):
            # k-anonymity depends on the row count, so match the holdout's.
            size_matched = _sample_rows(dataset[log_index], len(real[1]), seed, per_subject=True)
            tables = [
                *real,
                _sample_rows(dataset[log_index], MAX_SYNTHETIC_ROWS, seed, per_subject=False),
                size_matched,
            ]
            if is_ordered.any() and all(map(len, tables)):
                numbers = _standardize_tables([table[:, is_ordered] for table in tables])
                dataset_checks += _compute_log_checks(name, numbers, [table[:, ~is_ordered] for table in tables], seed)
    return checks


def _compute_log_checks(
    log_name: str, numbers: list[np.ndarray], sensitive: list[np.ndarray], seed: int
) -> list[Check]:
    *real, synthetic, size_matched = numbers
    checks = [
        Check(K_ANONYMITY, log_name, compute_k_anonymity(size_matched, seed), compute_k_anonymity(real[1], seed)),
        Check(
            CLOSEST_RECORD,
            log_name,
            compute_closest_record_distance(real[0], synthetic),
            compute_closest_record_distance(real[1], synthetic),
        ),
    ]
    if sensitive[0].shape[1]:
        feature_indices = np.random.default_rng(seed).permutation(synthetic.shape[1])[:QUASI_IDENTIFIER_COUNT]
        training, holdout = (
            compute_attribute_disclosure(
                real[i][:, feature_indices], sensitive[i], synthetic[:, feature_indices], sensitive[2]
            )
            for i in range(2)
        )
        checks += [
            Check(f"{DISCLOSURE}, K = {neighbor_count}", log_name, training[neighbor_count], holdout[neighbor_count])
            for neighbor_count in NEIGHBOR_COUNTS
        ]
    return checks


def _sample_rows(rows: NumericRows, row_count: int, seed: int, *, per_subject: bool) -> np.ndarray:
    """Sample up to `row_count` of `rows`, regardless of their order. `per_subject` allows one row per subject."""
    order = np.random.default_rng(seed).permutation(np.lexsort((hash_rows(rows.values), rows.keys)))
    if per_subject:
        order = order[np.sort(np.unique(rows.keys[order], return_index=True)[1])]
    return rows.values[order[:row_count]]


def _standardize_tables(tables: list[np.ndarray]) -> list[np.ndarray]:
    """Standardize `tables` by the mean and standard deviation of the first one, imputing the mean for nulls."""
    real = np.ma.masked_invalid(tables[0])
    mean, std = real.mean(axis=0).filled(0), real.std(axis=0).filled(0)
    return [np.nan_to_num((table - mean) / np.where(std > 0, std, 1), posinf=0, neginf=0) for table in tables]


def _compute_row_modes(codes: np.ndarray) -> np.ndarray:
    """Return the mode of each row of `codes`. The earliest entry wins a tie."""
    offset_codes = codes + (codes.max() + 1) * np.arange(len(codes))[:, None]
    _, inverse_indices, counts = np.unique(offset_codes, return_inverse=True, return_counts=True)
    return np.take_along_axis(codes, counts[inverse_indices.reshape(codes.shape)].argmax(axis=1)[:, None], axis=1)[:, 0]
