"""Detects identifier columns, such as row IDs and email addresses, whose values a synthesizer replaced."""

import numpy as np
import pandas as pd

from simpro_spark.data.rows import NumericRows
from simpro_spark.data.schema import AuditColumn, ValueType

_MIN_EXPECTED_COLLISIONS = 10


def is_replaced(column: AuditColumn, real: np.ndarray, other: np.ndarray) -> bool:
    """Return whether `other` has no real value and, for an ordered column, lies outside the central real range."""
    real, other = real[~np.isnan(real)], other[~np.isnan(other)]
    if not (len(real) and len(other)):
        return False
    if column.is_ordered:
        # Generated serial numbers ignore outliers, so they can be below the real maximum.
        low, high = np.quantile(real, [0.05, 0.95], method="nearest")
        if other.min() <= high and other.max() >= low:
            return False
    return not pd.Series(other).isin(real).any()


def is_renumbered(column: AuditColumn, column_index: int, datasets: list[NumericRows]) -> bool:
    """Return whether `column` holds serial numbers in `datasets[0]` (the real data) that another dataset replaced.

    Serial numbers are integers that no two subjects share, although they are so dense that random measurements would
    collide many times.
    """
    real, *others = (rows.values[:, column_index] for rows in datasets)
    if column.value_type is not ValueType.NUMBER or not any(is_replaced(column, real, other) for other in others):
        return False
    subject_numbers = pd.DataFrame({"number": real, "subject": datasets[0].keys}).dropna().drop_duplicates()
    gaps = np.diff(np.sort(subject_numbers["number"]))
    is_serial = len(gaps) > 0 and (gaps >= 1).all() and (subject_numbers["number"] % 1 == 0).all()
    return bool(is_serial and len(gaps) / np.median(gaps) / 3 > _MIN_EXPECTED_COLLISIONS)
