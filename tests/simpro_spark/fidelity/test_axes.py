import numpy as np

from simpro_spark.data.schema import ValueType
from simpro_spark.fidelity.axes import build_axis


def test_fractional_values_of_one_subject_do_not_change_integer_bins():
    values = np.arange(100.0) % 4
    outlier_values = np.linspace(0.1, 2.9, 20)
    subject_indices = np.arange(120).clip(max=100)
    axis = build_axis(ValueType.NUMBER, np.append(values, outlier_values), subject_indices, None, 9)
    assert axis.level_names == ["under 1", "1 to 2", "from 2", "(null)"]
