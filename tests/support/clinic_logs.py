"""Made-up logs of visits (a) and orders (b), linked by each subject's risk."""

import numpy as np
import pandas as pd

CORRELATED_PAIRS = [("a.pressure", "b.dose"), ("b.dose", "a.pressure"), ("a.ward", "b.drug"), ("b.drug", "a.ward")]


def generate_logs(subject_count, seed, *, slope=1.0):
    """Return logs with keys unique to `seed`. A subject's rows are correlated, and 20% of subjects have no orders."""
    rng = np.random.default_rng(seed)
    keys, risk = seed * 1_000_000 + np.arange(subject_count), rng.normal(size=subject_count)
    visit_subject_indices = np.repeat(np.arange(subject_count), rng.geometric(0.2, subject_count))
    order_subject_indices = np.repeat(
        np.arange(subject_count), rng.geometric(0.3, subject_count) * (rng.random(subject_count) < 0.8)
    )

    def add_noise(values, std):
        return values + rng.normal(0, std, len(values))

    def bin_into_categories(prefix, values, category_count):
        return np.char.add(
            prefix, np.clip(values + category_count / 2, 0, category_count - 1).astype(int).astype(str)
        ).astype(object)

    a = {
        "subject": keys[visit_subject_indices],
        "age": rng.integers(18, 90, subject_count)[visit_subject_indices],
        "pressure": np.round(120 + 15 * add_noise(risk[visit_subject_indices], 0.5)),
        "ward": bin_into_categories("ward ", add_noise(risk[visit_subject_indices], 0.3), 4),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(365, size=len(visit_subject_indices)), "D"),
        "urgent": rng.random(len(visit_subject_indices)) < 0.05,
    }
    b = {
        "subject": keys[order_subject_indices],
        "dose": np.round(50 + 10 * add_noise(slope * risk[order_subject_indices], 0.5), 1),
        "drug": bin_into_categories("drug ", add_noise(2 * risk[order_subject_indices], 1), 8),
        "cost": np.where(
            rng.random(len(order_subject_indices)) < 0.2,
            np.nan,
            np.round(rng.lognormal(3, 1, len(order_subject_indices)), 2),
        ),
        "payer": bin_into_categories("payer ", rng.normal(size=subject_count), 3)[order_subject_indices],
    }
    return {"a": pd.DataFrame(a), "b": pd.DataFrame(b)}


def generate_low_cardinality_logs(subject_count, seed):
    """Return logs with so few distinct values that most subjects have an exact duplicate."""
    rng = np.random.default_rng(seed)
    keys, tables = seed * 1_000_000 + np.arange(subject_count), {}
    for name in "ab":
        row_keys = np.repeat(keys, rng.geometric(0.8, subject_count))
        tables[name] = pd.DataFrame(
            {"subject": row_keys, "plan": rng.geometric(0.6, len(row_keys)), "paid": rng.random(len(row_keys)) < 0.8}
        )
    return tables
