import numpy as np
import pyarrow as pa

from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import LogEncoder


def test_unreleasable_row_counts_become_one():
    row_counts = np.arange(1, 10)
    log = NormalizedLog(pa.table({}), row_counts, pa.table({"x": np.zeros(row_counts.sum())}))
    assert (LogEncoder.fit(log, {})[1].parent.quantized_values[:, 0] == 1).all()
