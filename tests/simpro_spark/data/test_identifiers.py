from types import SimpleNamespace

import numpy as np

from simpro_spark.data.identifiers import is_replaced


def test_serial_numbers_below_a_real_outlier_count_as_replaced():
    column, real = SimpleNamespace(is_ordered=True), np.append(np.arange(1.0, 301), 2900)
    assert is_replaced(column, real, np.arange(400.0, 700))
    assert not is_replaced(column, real, np.arange(150.5, 450))
    assert not is_replaced(column, real, np.append(np.arange(400.0, 700), 2900))
