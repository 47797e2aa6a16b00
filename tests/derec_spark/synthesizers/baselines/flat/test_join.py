from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from derec_spark.encoding.log import EncodedLog, EncodedTable
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.flat.join import sample_join

UNBOUNDED_SUB_COLUMN = SubColumn(column_name="", lower_bounds=np.zeros(1), upper_bounds=np.full(1, 1e9), nullable=False)


def build_indexed_log(row_counts, protected_row_counts=None):
    row_counts = np.array(row_counts)
    parent_values = np.array(row_counts if protected_row_counts is None else protected_row_counts, float)[:, None]
    child_values = np.arange(row_counts.sum(), dtype=float)[:, None]
    return EncodedLog(
        EncodedTable([UNBOUNDED_SUB_COLUMN], parent_values, parent_values < 0, np.ones(len(row_counts), int)),
        EncodedTable([UNBOUNDED_SUB_COLUMN], child_values, child_values < 0, row_counts),
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6), st.integers(0, 3)), min_size=1, max_size=8))
def test_join_within_max_rows_is_exact(row_counts_by_subject):
    logs = {
        name: build_indexed_log(row_counts)
        for name, row_counts in zip("abc", zip(*row_counts_by_subject, strict=True), strict=True)
    }
    expected = []
    for subject_index in range(len(row_counts_by_subject)):
        expected += product(
            *(np.flatnonzero(log.child.subject_indices == subject_index).tolist() or [-1] for log in logs.values())
        )

    joined_table = sample_join(logs, 1000, np.random.default_rng(0))

    assert list(map(tuple, np.where(joined_table.is_missing, -1, joined_table.quantized_values)[:, 1::2])) == expected
    assert (joined_table.quantized_values[:, ::2] == ~joined_table.is_missing[:, 1::2]).all()


def test_large_join_is_sampled_uniformly():
    logs = {"a": build_indexed_log([100_000, 300_000]), "b": build_indexed_log([200_000, 200_000])}
    joined_table = sample_join(logs, 4000, np.random.default_rng(0))
    assert np.bincount(joined_table.subject_indices).tolist() == [1000, 3000]
    assert np.histogram(joined_table.quantized_values[1000:, 3], 4, (200_000, 400_000))[0].min() > 650


def test_subject_is_weighted_by_protected_row_count():
    logs = {"a": build_indexed_log([5000, 3, 3], protected_row_counts=[3, 3, 3]), "b": build_indexed_log([2, 2, 2])}
    assert np.bincount(sample_join(logs, 100, np.random.default_rng(0)).subject_indices).tolist() == [6, 6, 6]
