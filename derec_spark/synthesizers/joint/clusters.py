"""Clusters subjects by the distribution of values in their rows."""

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans, vq

from derec_spark.encoding.log import EncodedTable
from derec_spark.synthesizers.joint.subject_features import compute_principal_axes, compute_subject_features

TARGET_CLUSTER_SIZE, MIN_CLUSTER_SIZE = 14, 8
MAX_CLUSTER_COUNT = 64
COMPONENT_COUNT = 24
MAX_FIT_SUBJECTS = 4000


def cluster_subjects(
    table: EncodedTable, level_embeddings: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the k-means cluster index of each subject that has rows in `table`, and the centroids.

    The smallest cluster is removed and its subjects are reassigned until all have at least MIN_CLUSTER_SIZE subjects,
    or one cluster remains.
    """
    feature_blocks = compute_subject_features(table, level_embeddings)
    subject_features = sparse.hstack(feature_blocks, format="csr")[table.row_counts > 0]
    subject_embeddings = subject_features @ compute_principal_axes(subject_features, COMPONENT_COUNT, 4, rng)
    fit_sample = rng.permutation(subject_embeddings)[:MAX_FIT_SUBJECTS]
    cluster_count = min(MAX_CLUSTER_COUNT, max(1, len(fit_sample) // TARGET_CLUSTER_SIZE))
    centroids = kmeans(fit_sample, fit_sample[:cluster_count], thresh=1e-3)[0]
    while True:
        cluster_indices = vq(subject_embeddings, centroids)[0]
        cluster_sizes = np.bincount(cluster_indices, minlength=len(centroids))
        if len(centroids) == 1 or cluster_sizes.min() >= MIN_CLUSTER_SIZE:
            return cluster_indices, centroids
        centroids = np.delete(centroids, cluster_sizes.argmin(), axis=0)
