"""Made-up logs with realistic constraints and distributions, and conversions between DataFrames and batches."""

import numpy as np
import pandas as pd
import pyarrow as pa

from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices

PRODUCT_COUNT = 40
CLICK_RATE = 0.015


def generate_shop_logs(subject_count=1200, seed=0):
    """Return a log of orders, and a log of support calls that each fall on the day of an order."""
    rng = np.random.default_rng(seed)
    row_counts = 1 + rng.negative_binomial(2, 0.15, subject_count)
    subject_indices = get_subject_indices(row_counts)
    row_count = len(subject_indices)
    preferences, home_stores = rng.integers(4, size=subject_count), rng.integers(30, size=subject_count)
    product = np.where(
        rng.random(row_count) < 0.8,
        preferences[subject_indices] * 10 + rng.integers(10, size=row_count),
        rng.integers(PRODUCT_COUNT, size=row_count),
    )
    days = (
        pd.Series(1 + rng.geometric(0.15, row_count)).groupby(subject_indices).cumsum()
        + rng.integers(700, size=subject_count)[subject_indices]
    )
    start = rng.integers(480, 1200, row_count)
    is_returned = rng.random(row_count) < 0.2
    orders = pd.DataFrame(
        {
            "subject_id": subject_indices,
            "tier": np.array(list("wxyz"))[preferences[subject_indices]],
            "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"),
            "product": [f"p{i}" for i in product],
            "aisle": [f"aisle {i // 5}" for i in product],
            "store": [
                f"s{i}"
                for i in np.where(
                    rng.random(row_count) < 0.95, home_stores[subject_indices], rng.integers(30, size=row_count)
                )
            ],
            "start": start,
            "end": start + rng.geometric(0.05, row_count) - 1,
            "amount": np.where(rng.random(row_count) < 0.3, 0, 5 * rng.pareto(1.5, row_count)).round(2),
            "clicked": rng.random(row_count) < CLICK_RATE,
            "returned": is_returned,
            "reason": np.where(is_returned, rng.choice(["late", "broken"], row_count), None),
        }
    )
    orders_with_calls = orders[(rng.random(row_count) < 0.4) & (rng.random(subject_count) < 0.7)[subject_indices]]
    topic = np.where(rng.random(subject_count) < 0.9, preferences, rng.integers(4, size=subject_count))
    calls = pd.DataFrame(
        {
            "subject_id": orders_with_calls.subject_id,
            "topic": np.array(["toys", "tools", "food", "books"])[topic[orders_with_calls.subject_id]],
            "called_on": orders_with_calls.day,
            "minutes": rng.poisson(6, len(orders_with_calls)),
        }
    )
    return {"orders": orders, "calls": calls}


def build_batch(logs, contextual_columns=("tier", "topic")):
    """Convert `logs`, a dict of DataFrames that are sorted by `subject_id`, to a batch."""
    subject_count = 1 + max(log.subject_id.max() for log in logs.values())
    batch = {}
    for name, log in logs.items():
        row_counts = np.bincount(log.subject_id, minlength=subject_count)
        table = pa.Table.from_pandas(log.drop(columns="subject_id"), preserve_index=False)
        parent_columns = [column for column in table.column_names if column in contextual_columns]
        first_row_indices = pa.array(np.cumsum(row_counts) - row_counts, mask=row_counts == 0)
        batch[name] = NormalizedLog(
            table.select(parent_columns).take(first_row_indices) if parent_columns else pa.table({}),
            row_counts,
            table.drop_columns(parent_columns),
        )
    return batch


def convert_to_frames(batch):
    """Return one DataFrame per log of `batch`, with its parent columns and `subject_id` joined to the child rows."""
    frames = {}
    for name, log in batch.items():
        subject_indices = get_subject_indices(log.row_counts)
        parent = {column: log.parent[column].take(subject_indices).to_pandas() for column in log.parent.column_names}
        frames[name] = log.child.to_pandas().assign(subject_id=subject_indices, **parent)
    return frames
