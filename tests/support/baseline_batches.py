"""Generates made-up subject batches for the tests of the baseline synthesizers."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa

from derec_spark.config.registry import SYNTHESIZERS
from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices

BASELINE_NAMES = [name for name in SYNTHESIZERS if name != "joint"]
EMPTY_TABLE = pa.table({})
RARE_CATEGORY, OUTLIER_AMOUNT, OUTLIER_ROW_COUNT = "seen-by-one-subject", 987654.25, 400


def generate_correlated_batch(subject_count=100):
    """Return logs a and b, in which a's contextual `tier` determines `item`, the mean `amount` and b's `topic`.

    About a third of the subjects do not occur in b.
    """
    rng = np.random.default_rng(0)
    is_gold = rng.random(subject_count) < 0.5
    a_row_counts, b_row_counts = rng.integers(1, 5, subject_count), rng.integers(0, 3, subject_count)
    child_columns = {
        "item": np.where(is_gold, "ring", "nail").repeat(a_row_counts),
        "amount": rng.normal(10 * is_gold.repeat(a_row_counts)).round(2),
    }
    return {
        "a": NormalizedLog(
            pa.table({"tier": np.where(is_gold, "gold", "iron")}), a_row_counts, pa.table(child_columns)
        ),
        "b": NormalizedLog(
            EMPTY_TABLE, b_row_counts, pa.table({"topic": np.where(is_gold, "yachts", "tools").repeat(b_row_counts)})
        ),
    }


def generate_edge_case_batch(subject_count=40):
    """Return logs with data types that the third-party packages would alter.

    Subject 0 is an outlier in its row count, its category and its amount.
    """
    rng = np.random.default_rng(1)
    a_row_counts, b_row_counts = rng.integers(1, 4, subject_count), rng.integers(0, 3, subject_count)
    a_row_counts[0] = OUTLIER_ROW_COUNT
    is_outlier_row, row_count = get_subject_indices(a_row_counts) == 0, a_row_counts.sum()
    parent_columns = {
        "code": pa.array(rng.choice(["00123", "0311"], subject_count)),
        "born": pa.array(
            [date(1950, 1, 1) + timedelta(days=int(day_offset)) for day_offset in rng.integers(0, 9000, subject_count)]
        ),
    }
    child_columns = {
        "shop.name": np.where(is_outlier_row, RARE_CATEGORY, rng.choice(["north", "south"], row_count)),
        "amount": np.where(is_outlier_row, OUTLIER_AMOUNT, rng.uniform(0, 50, row_count).round(2)),
        "flag": pa.array(rng.random(row_count) < 0.5, mask=rng.random(row_count) < 0.3),
        "visits": pa.array(rng.integers(0, 9000, row_count), pa.int16(), mask=rng.random(row_count) < 0.3),
        "price": pa.array([Decimal(int(cents)) / 100 for cents in rng.integers(0, 3, row_count)], pa.decimal128(6, 2)),
        "constant": np.full(row_count, 7),
    }
    region = pa.array(rng.choice(["east", "west"], subject_count), mask=b_row_counts == 0)
    return {
        "a": NormalizedLog(pa.table(parent_columns), a_row_counts, pa.table(child_columns)),
        "b": NormalizedLog(pa.table({"region": region}), b_row_counts, EMPTY_TABLE),
    }


def denormalize_log(log):
    """Return the child rows of `log` joined with its contextual columns."""
    parent = log.parent.take(get_subject_indices(log.row_counts)) if log.parent.num_columns else EMPTY_TABLE
    return pa.table([*parent.columns, *log.child.columns], parent.column_names + log.child.column_names)


def adapt_batch(synthesizer_name, batch):
    """Return `batch` in the form that `synthesizer_name` trains on: denormalized if it does not use DEREC."""
    if SYNTHESIZERS[synthesizer_name].uses_derec:
        return batch
    return {name: NormalizedLog(EMPTY_TABLE, log.row_counts, denormalize_log(log)) for name, log in batch.items()}
