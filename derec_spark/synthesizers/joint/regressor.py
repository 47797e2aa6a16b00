"""Kernel ridge regression from a subject's data in other logs to the subject's level fractions in one table.

The network sees the other logs through a few features and is strongly regularized, so it misses weak dependencies. The
regression finds them, and the network learns a coefficient for its predictions. The regression weights reveal much
about the training subjects, so only hand-back models have a regressor: they are never published, and never sample for
their own training subjects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.joint.features import iter_subject_histograms
from derec_spark.synthesizers.joint.ridge import fit_column_regressions, predict_leave_one_out
from derec_spark.synthesizers.joint.subject_features import compute_principal_axes, compute_subject_features
from derec_spark.synthesizers.serialization import Weights

MAX_COMPONENT_COUNT, FOURIER_FEATURE_COUNT = 256, 128
MAX_FIT_SUBJECTS, MAX_FIT_CELLS = 10_000, 500_000
LIFT_SMOOTHING = 0.1
"""Additive smoothing of the lift (predicted fraction / marginal fraction), and about the minimum lift."""

RegressorInputs = Sequence[tuple[EncodedTable, list[np.ndarray]]]
"""The tables to predict from, each with its level embeddings."""


@dataclass(frozen=True)
class LevelRegressor:
    inputs: RegressorInputs
    class_matrices: list[sparse.csr_array]
    """For each sub-column, a matrix that maps levels to the classes whose fractions are predicted."""
    weights: Weights
    training_state: tuple[EncodedTable, np.ndarray] | None = None
    """The training table and the leverages by sub-column and subject. Set only to predict for the training subjects."""
    is_variance_corrected: bool = True

    @staticmethod
    def fit(
        inputs: RegressorInputs, table: EncodedTable, level_embeddings: list[np.ndarray], rng: np.random.Generator
    ) -> "LevelRegressor":
        """Fit a regressor from `inputs` to `table`. It returns leave-one-out predictions for the same subjects."""
        class_matrices = build_class_matrices(table.sub_columns, level_embeddings)
        sub_column_count = sum(len(input_table.sub_columns) for input_table, _ in inputs)
        max_subject_count = min(MAX_FIT_SUBJECTS, MAX_FIT_CELLS // sub_column_count)
        fit_subjects = rng.permutation(np.flatnonzero(table.row_counts))[:max_subject_count]
        feature_blocks = _build_feature_blocks(inputs, fit_subjects)
        class_fractions = _compute_class_fractions(table.select_subjects(fit_subjects), class_matrices)
        subject_features = sparse.hstack(feature_blocks, format="csr")
        axes = compute_principal_axes(subject_features, min(MAX_COMPONENT_COUNT, *subject_features.shape), 2, rng)
        projections = subject_features @ axes
        scale = np.sqrt(projections.var(0).sum()) + np.float32(1e-3)
        frequencies = rng.standard_normal((axes.shape[1], FOURIER_FEATURE_COUNT), np.float32)
        weights = {
            "principal_axes": axes / scale,
            "projection_means": projections.mean(0) / scale,
            "frequencies": frequencies,
        }
        embeddings = _embed_subjects(subject_features, weights)
        marginals = [fractions.mean(0) for fractions in class_fractions]
        deviations = [fractions - marginal for fractions, marginal in zip(class_fractions, marginals, strict=True)]
        regressions = fit_column_regressions(embeddings - embeddings.mean(0), feature_blocks, deviations)
        column_terms = sparse.hstack([regression.column_term_coefficients for regression in regressions], format="coo")
        weights |= {
            "marginals": np.hstack(marginals),
            "coefficients": np.hstack([regression.coefficients for regression in regressions]),
            "column_term_values": column_terms.data,
            "column_term_indices": np.stack(column_terms.coords),
            "variance_corrections": np.array(
                [regression.variance_correction for regression in regressions], np.float32
            ),
            "is_dependent": np.array([regression.is_trusted for regression in regressions]),
        }
        weights["score_means"] = _compute_scores(subject_features, embeddings, weights).mean(0)
        leverage = np.zeros((len(regressions), len(table.row_counts)), np.float32)
        leverage[:, fit_subjects] = [regression.leverage for regression in regressions]
        return LevelRegressor(inputs, class_matrices, weights, (table, leverage), is_variance_corrected=False)

    def is_dependent(self, sub_column_index: int) -> bool:
        """Return whether sub-column `sub_column_index` is modeled as dependent on `inputs`."""
        return bool(self.weights["is_dependent"][sub_column_index])

    def enable_variance_correction(self) -> "LevelRegressor":
        """Return a copy that applies the variance correction, as sampling does."""
        return replace(self, is_variance_corrected=True)

    def predict_log_lifts(self, subject_indices: np.ndarray) -> list[np.ndarray]:
        """Return log(predicted fraction / marginal fraction) for each sub-column, by subject and level."""
        weights = self.weights
        subject_features = sparse.hstack(_build_feature_blocks(self.inputs, subject_indices), format="csr")
        scores = _compute_scores(subject_features, _embed_subjects(subject_features, weights), weights)
        marginals = self._split_by_sub_column(weights["marginals"])
        deviations = self._split_by_sub_column(scores - weights["score_means"])
        if self.training_state:
            table, leverages = self.training_state
            per_sub_column = zip(
                deviations,
                _compute_class_fractions(table.select_subjects(subject_indices), self.class_matrices),
                marginals,
                leverages,
                strict=True,
            )
            deviations = [
                predict_leave_one_out(deviation, fractions - marginal, leverage[subject_indices])
                for deviation, fractions, marginal, leverage in per_sub_column
            ]
        corrections = weights["variance_corrections"] if self.is_variance_corrected else np.float32(1)
        gains = weights["is_dependent"] * corrections
        return [
            np.ascontiguousarray(gain * _compute_log_lift(deviation, marginal) @ class_matrix.T)
            for gain, deviation, marginal, class_matrix in zip(
                gains, deviations, marginals, self.class_matrices, strict=True
            )
        ]

    def _split_by_sub_column(self, class_values: np.ndarray) -> list[np.ndarray]:
        return np.hsplit(
            class_values, np.cumsum([class_matrix.shape[1] for class_matrix in self.class_matrices[:-1]], dtype=int)
        )


def build_class_matrices(sub_columns: list[SubColumn], level_embeddings: list[np.ndarray]) -> list[sparse.csr_array]:
    """Return a matrix of shape (level count, class count) for each of `sub_columns`.

    Each category is its own class. For an ordered sub-column, the classes are the uncentered basis functions and null
    indicator of its `level_embeddings`.
    """
    return [
        sparse.csr_array((embeddings - embeddings.min(0))[:, 1:].round(5))
        if sub_column.is_ordered
        else sparse.eye_array(sub_column.level_count, dtype=np.float32, format="csr")
        for sub_column, embeddings in zip(sub_columns, level_embeddings, strict=True)
    ]


def _compute_log_lift(deviation: np.ndarray, marginal: np.ndarray) -> np.ndarray:
    return np.log((np.maximum(1 + deviation / (marginal + 1e-6), 0) + LIFT_SMOOTHING) / (1 + LIFT_SMOOTHING))


def _compute_class_fractions(table: EncodedTable, class_matrices: list[sparse.csr_array]) -> list[np.ndarray]:
    row_counts = table.row_counts.clip(min=1).astype(np.float32)[:, None]
    return [
        (level_counts @ class_matrix).toarray() / row_counts
        for level_counts, class_matrix in zip(iter_subject_histograms(table), class_matrices, strict=True)
    ]


def _build_feature_blocks(inputs: RegressorInputs, subject_indices: np.ndarray) -> list[sparse.csr_array]:
    table_blocks = (
        compute_subject_features(table.select_subjects(subject_indices), level_embeddings, embed_all_ordered=True)
        for table, level_embeddings in inputs
    )
    return [block.astype(np.float32) for blocks in table_blocks for block in blocks]


def _compute_scores(subject_features: sparse.csr_array, embeddings: np.ndarray, weights: Weights) -> np.ndarray:
    shape = subject_features.shape[1], len(weights["marginals"])
    column_terms = sparse.csr_array((weights["column_term_values"], tuple(weights["column_term_indices"])), shape)
    return embeddings @ weights["coefficients"] + (subject_features @ column_terms).toarray()


def _embed_subjects(subject_features: sparse.csr_array, weights: Weights) -> np.ndarray:
    """Return the principal components of `subject_features`, and random Fourier features for a Gaussian kernel."""
    embeddings = subject_features @ weights["principal_axes"] - weights["projection_means"]
    # Limit the norm to 1, so that an outlier cannot dominate a direction.
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1)
    phases = embeddings @ weights["frequencies"]
    return np.hstack(
        [embeddings, np.cos(phases) * FOURIER_FEATURE_COUNT**-0.5, np.sin(phases) * FOURIER_FEATURE_COUNT**-0.5]
    )
