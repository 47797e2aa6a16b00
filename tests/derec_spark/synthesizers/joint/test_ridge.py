import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from derec_spark.synthesizers.joint.ridge import MAX_LEVERAGE, fit_column_regressions


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(150, 400), st.integers(2, 6), st.integers(0, 2))
def test_column_term_selects_source_column_and_bounds_leverage(seed, subject_count, level_count, source_index):
    rng = np.random.default_rng(seed)
    embeddings = rng.standard_normal((subject_count, 30), np.float32) / np.float32(30**0.5)
    feature_blocks = [
        np.eye(level_count, dtype=np.float32)[rng.integers(level_count, size=subject_count)] for _ in range(3)
    ]
    targets = feature_blocks[source_index] + 0.1 * rng.standard_normal((subject_count, level_count), np.float32)
    perturbed_targets = targets + np.eye(subject_count, level_count, dtype=np.float32) * (np.arange(level_count) == 0)
    embeddings -= embeddings.mean(0)

    regressions = fit_column_regressions(
        embeddings,
        [*map(sparse.csr_array, feature_blocks)],
        [block - block.mean(0) for block in (targets, perturbed_targets)],
    )

    assert set(regressions[0].column_term_coefficients.nonzero()[0] // level_count) == {source_index}
    assert regressions[0].leverage.max() <= MAX_LEVERAGE + 1e-6
    before, after = (
        embeddings @ regression.coefficients + np.hstack(feature_blocks) @ regression.column_term_coefficients
        for regression in regressions
    )
    influence = (after - before)[:, 0]
    assert np.isclose(influence[0] - influence.mean(), regressions[0].leverage[0], atol=1e-4)
