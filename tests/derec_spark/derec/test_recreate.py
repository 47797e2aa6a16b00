from collections import Counter

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from derec_spark.derec.recreate import recreate_parent

subject_value_pairs = st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, 3)), min_size=1, max_size=40)


@given(subject_value_pairs)
@settings(derandomize=True, deadline=None, max_examples=60)
def test_recreate_selects_mode_or_first_value(pairs):
    subject_indices, values = zip(*sorted(pairs, key=lambda pair: pair[0]), strict=True)
    table = pa.table({"x": pa.array(values, pa.int64()), "list": pa.array([[v] for v in values], pa.list_(pa.int64()))})
    safe, paper = (
        recreate_parent(table, np.array(subject_indices), 6, method).to_pylist() for method in ("safe", "paper")
    )
    for subject in range(6):
        subject_values = [
            value for subject_index, value in zip(subject_indices, values, strict=True) if subject_index == subject
        ]
        mode = Counter(subject_values).most_common(1)[0][0] if subject_values else None
        assert safe[subject] == {"x": mode, "list": [mode] if subject_values else None}
        assert paper[subject]["x"] == (subject_values[0] if subject_values else None)
