"""Made-up logs of orders and of the events that reference them, as pandas tables and as subject batches."""

import numpy as np
import pandas as pd
import pyarrow as pa

from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices

SUBJECT_COUNT = 300


def generate_order_lines(rng, subject_count=SUBJECT_COUNT):
    """Return the lines of 1 to 5 orders per subject. An order has one id, time and channel, and 1 to 4 lines."""
    subjects = np.repeat(np.arange(subject_count), rng.integers(1, 6, subject_count))
    orders = pd.DataFrame(
        {
            "subject": subjects,
            "order": 70_000 + rng.permutation(len(subjects)),
            "ordered_at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, len(subjects)), "s"),
            "channel": rng.choice(["web", "phone"], len(subjects)),
        }
    )
    lines = orders.loc[orders.index.repeat(rng.integers(1, 5, len(orders)))].reset_index(drop=True)
    return lines.assign(item=rng.choice(["pen", "ink", "pad"], len(lines)))


def generate_shipments(lines, rng):
    """Return 1 to 3 shipments for each web order, and one for half of the phone orders."""
    orders = lines.drop_duplicates("order")
    counts = np.where(orders.channel == "web", rng.integers(1, 4, len(orders)), rng.integers(0, 2, len(orders)))
    orders = orders.loc[orders.index.repeat(counts)].reset_index(drop=True)
    return pd.DataFrame(
        {
            "subject": orders.subject,
            "shipped_order": orders.order,
            "shipped_at": orders.ordered_at + pd.to_timedelta(rng.integers(3600, 10**5, len(orders)), "s"),
            "carrier": np.where((orders.channel == "web") == (rng.random(len(orders)) < 0.9), "air", "road"),
        }
    )


def to_batch(subject_count=SUBJECT_COUNT, **tables):
    """Return `tables` as a batch in which every column is varying."""
    batch = {}
    for name, table in tables.items():
        table = table.sort_values("subject", kind="stable")
        child = pa.Table.from_pandas(table.drop(columns="subject"), preserve_index=False).replace_schema_metadata()
        batch[name] = NormalizedLog(pa.table({}), np.bincount(table.subject, minlength=subject_count), child)
    return batch


def to_frame(log):
    return log.child.to_pandas().assign(subject=get_subject_indices(log.row_counts))
