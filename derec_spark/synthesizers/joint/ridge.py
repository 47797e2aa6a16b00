"""The ridge regressions of the level regressor, evaluated by leave-one-out prediction.

A column term is an additional regression on the features of a single input sub-column.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

MIN_PENALTY, MIN_COLUMN_TERM_PENALTY = 0.7, 0.3
"""The minimum penalties for the subject embeddings, whose total variance is about 1, and for a column term."""
MAX_LEVERAGE = 0.25
"""The penalty grows until no leverage exceeds this. That bounds a subject's weight in any subject's prediction."""
BASE_PENALTY_FACTOR = 3
"""Multiplies the embeddings' penalty when a column term is added, which leaves part of MAX_LEVERAGE for that term."""
MIN_Z_SCORE, MIN_COLUMN_TERM_Z_SCORE = 2.0, 3.5
"""The significance thresholds. That of a column term is higher, because it is the best of many candidates."""
LARGE_SAMPLE_SIZE = 2000
"""From this subject count, a spurious dependence reveals almost nothing about one subject, so no test is needed.

Column terms are omitted too, because the network then learns those dependencies itself.
"""
MAX_VARIANCE_CORRECTION, MIN_CHI_SQUARED = 3.0, 10.0


@dataclass(frozen=True)
class RidgeSolver:
    """Solves ridge regressions on centered inputs, through the eigendecomposition of their Gram matrix."""

    eigenvectors: np.ndarray
    rotated_inputs: np.ndarray
    """The inputs in the basis `eigenvectors`, in which they are uncorrelated."""
    eigenvalues: np.ndarray
    penalty: float

    @staticmethod
    def from_inputs(
        inputs: np.ndarray, residual_inputs: np.ndarray, penalty: float, base_leverage: np.ndarray | float
    ) -> "RidgeSolver":
        """Return a solver whose penalty is `penalty`, increased until no total leverage exceeds MAX_LEVERAGE.

        `residual_inputs` are the residuals of `inputs` under a base regression whose leverage is `base_leverage`.
        Without a base regression, pass `inputs` and 0.
        """
        eigenvalues, eigenvectors = np.linalg.eigh((inputs.T @ residual_inputs).astype(float))
        eigenvalues, eigenvectors = eigenvalues.clip(min=0).astype(np.float32), eigenvectors.astype(np.float32)
        rotated_inputs = residual_inputs @ eigenvectors
        squares = rotated_inputs**2
        while (base_leverage + squares @ (1 / (eigenvalues + penalty))).max() > MAX_LEVERAGE:
            penalty *= 1.2
        return RidgeSolver(eigenvectors, rotated_inputs, eigenvalues, penalty)

    @property
    def leverage(self) -> np.ndarray:
        return self.rotated_inputs**2 @ (1 / (self.eigenvalues + self.penalty))

    def solve_coefficients(self, targets: np.ndarray) -> np.ndarray:
        return self.eigenvectors @ self._solve_rotated_coefficients(targets)

    def compute_fitted_values(self, targets: np.ndarray) -> np.ndarray:
        return self.rotated_inputs @ self._solve_rotated_coefficients(targets)

    def _solve_rotated_coefficients(self, targets: np.ndarray) -> np.ndarray:
        return self.rotated_inputs.T @ targets / (self.eigenvalues + self.penalty)[:, None]


@dataclass(frozen=True)
class ColumnRegression:
    """A regression from the input tables to the class fractions of one sub-column."""

    coefficients: np.ndarray
    column_term_coefficients: sparse.csr_array
    """Coefficients by subject feature and class. They are zero outside the selected input sub-column."""
    leverage: np.ndarray
    correlation: float
    is_trusted: bool

    @property
    def variance_correction(self) -> float:
        """The factor on predictions that makes a sampled dependence as strong as the real one.

        Estimation error attenuates the dependence. Its variance is about the mean leverage times the unexplained
        variance. The factor approaches 1 with many subjects or a strong dependence, and is 1 for an insignificant one.
        """
        r_squared = max(self.correlation, 0) ** 2
        if r_squared * len(self.leverage) <= MIN_CHI_SQUARED:
            return 1.0
        return min(MAX_VARIANCE_CORRECTION, float(np.sqrt(1 + self.leverage.mean() * (1 - r_squared) / r_squared)))


def fit_column_regressions(
    embeddings: np.ndarray, feature_blocks: list[sparse.csr_array], target_blocks: list[np.ndarray]
) -> list[ColumnRegression]:
    """Regress each of `target_blocks` on `embeddings`, adding a column term where it improves the correlation.

    Targets and embeddings must be centered. The embeddings mix all input sub-columns, which dilutes a dependence on
    only one of them. A column term adds the corresponding one of `feature_blocks`.
    """
    ridge = RidgeSolver.from_inputs(embeddings, embeddings, MIN_PENALTY, 0)
    feature_count = sum(block.shape[1] for block in feature_blocks)
    leverage, is_large_sample, regressions = ridge.leverage, len(embeddings) >= LARGE_SAMPLE_SIZE, []
    for targets in target_blocks:
        correlation, is_significant = _evaluate_fit(
            ridge.compute_fitted_values(targets), targets, leverage, MIN_Z_SCORE
        )
        zero_column_term = sparse.csr_array((feature_count, targets.shape[1]), dtype="f")
        coefficients, is_trusted = ridge.solve_coefficients(targets), is_significant or is_large_sample
        regressions.append(ColumnRegression(coefficients, zero_column_term, leverage, correlation, is_trusted))
    if not is_large_sample:
        base_ridge = replace(ridge, penalty=BASE_PENALTY_FACTOR * ridge.penalty)
        for sub_column_index, regression in _fit_column_terms(base_ridge, feature_blocks, target_blocks):
            if regression.is_trusted and regression.correlation > regressions[sub_column_index].correlation:
                regressions[sub_column_index] = regression
    return regressions


def _fit_column_terms(
    base_ridge: RidgeSolver, feature_blocks: list[sparse.csr_array], target_blocks: list[np.ndarray]
) -> Iterator[tuple[int, ColumnRegression]]:
    """Yield the index of each target block, and its regression with the column term of highest Bayes factor."""
    base_leverage, block_offsets = base_ridge.leverage, np.cumsum([0, *(block.shape[1] for block in feature_blocks)])

    def build_column_term(block_index: int) -> tuple[np.ndarray, RidgeSolver]:
        inputs = feature_blocks[block_index].toarray()
        inputs -= inputs.mean(0)
        return inputs, RidgeSolver.from_inputs(
            inputs, inputs - base_ridge.compute_fitted_values(inputs), MIN_COLUMN_TERM_PENALTY, base_leverage
        )

    stacked_targets = np.hstack(target_blocks)
    target_offsets = np.cumsum([0, *(targets.shape[1] for targets in target_blocks[:-1])])
    residuals = stacked_targets - base_ridge.compute_fitted_values(stacked_targets)
    noise_variances = np.add.reduceat((stacked_targets * residuals).mean(0), target_offsets) + 1e-9
    log_bayes_factors = [
        _compute_log_bayes_factors(build_column_term(i)[1], block.T @ residuals, target_offsets, noise_variances)
        for i, block in enumerate(feature_blocks)
    ]
    best_block_indices = np.argmax(log_bayes_factors, 0)
    for block_index in np.unique(best_block_indices):
        inputs, column_term = build_column_term(block_index)
        leverage = base_leverage + column_term.leverage
        scatter_matrix = sparse.eye_array(
            block_offsets[-1], inputs.shape[1], k=-block_offsets[block_index], dtype="f", format="csr"
        )
        for sub_column_index in np.flatnonzero(best_block_indices == block_index).tolist():
            targets = target_blocks[sub_column_index]
            column_term_coefficients = column_term.solve_coefficients(targets)
            coefficients = base_ridge.solve_coefficients(targets - inputs @ column_term_coefficients)
            fitted_values = base_ridge.compute_fitted_values(targets) + column_term.compute_fitted_values(targets)
            evaluation = _evaluate_fit(fitted_values, targets, leverage, MIN_COLUMN_TERM_Z_SCORE)
            sparse_coefficients = scatter_matrix @ sparse.csr_array(column_term_coefficients)
            yield sub_column_index, ColumnRegression(coefficients, sparse_coefficients, leverage, *evaluation)


def predict_leave_one_out(predictions: np.ndarray, targets: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """Convert in-sample `predictions` of `targets` to leave-one-out predictions, using each subject's `leverage`."""
    return (predictions - leverage[:, None] * targets) / (1 - leverage[:, None])


def _compute_log_bayes_factors(
    column_term: RidgeSolver, products: np.ndarray, target_offsets: np.ndarray, noise_variances: np.ndarray
) -> np.ndarray:
    """Return 2 log(Bayes factor) of `column_term` for each target block. `products` is inputs.T @ residuals."""
    explained = (1 / (column_term.eigenvalues + column_term.penalty)) @ (column_term.eigenvectors.T @ products) ** 2
    return (
        np.add.reduceat(explained, target_offsets) / noise_variances
        - np.log1p(column_term.eigenvalues / column_term.penalty).sum()
    )


def _evaluate_fit(
    fitted_values: np.ndarray, targets: np.ndarray, leverage: np.ndarray, min_z_score: float
) -> tuple[float, bool]:
    """Return the correlation of leave-one-out predictions with `targets`, and whether z exceeds `min_z_score`."""
    predictions = predict_leave_one_out(fitted_values, targets, leverage)
    subject_products = (predictions * targets).sum(1, dtype=float)
    correlation = subject_products.sum() / (np.linalg.norm(predictions) * np.linalg.norm(targets) + 1e-9)
    # Each pair of subjects contributes to the products of both, which doubles the variance of the sum.
    standard_error = np.sqrt(2 * np.square(subject_products).sum())
    return float(correlation), bool(subject_products.sum() > min_z_score * standard_error)
