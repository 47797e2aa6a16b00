"""Generate made-up logs of visits (a) and orders (b).

The column b.trait is predictable from a.page. The column b.secret is independent of log a, so a hand-back that
predicts it has leaked it.
"""

import numpy as np
import pandas as pd

INTERESTS = np.array(["books", "games", "tools"])
REGIONS = np.array([f"region{i}" for i in range(8)])
CANARY_CATEGORY, CANARY_AMOUNT, CANARY_ROW_COUNT = "canary-category", 987654321.0, 777
CANARIES = (CANARY_CATEGORY, "987654321", "9.87654321")


def generate_users(user_count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": 1000 + np.arange(user_count),
            "trait": rng.choice(INTERESTS, user_count),
            "secret": rng.choice(["yes", "no"], user_count),
            "region": REGIONS[np.arange(user_count) % len(REGIONS)],
        }
    )


def generate_visits(users, seed=1):
    rng = np.random.default_rng(seed)
    rows = users.loc[users.index.repeat(rng.integers(2, 6, len(users)))].reset_index(drop=True)
    page = np.where(rng.random(len(rows)) < 0.85, rows.trait, rng.choice(INTERESTS, len(rows)))
    return rows[["user", "region"]].assign(page=page, seconds=rng.integers(1, 60, len(rows)))


def generate_orders(users, seed=2):
    rng = np.random.default_rng(seed)
    rows = users.loc[users.index.repeat(rng.integers(1, 4, len(users)))].reset_index(drop=True)
    item = rng.choice(["new", "used", "gift"], len(rows))
    return rows[["user", "trait", "secret"]].assign(item=item, amount=rng.gamma(2, 20, len(rows)).round(2))


def add_canaries(log):
    """Return the orders in `log` with values that no output may contain.

    Each subject gets a unique e-mail address. Of the first three subjects, one gets a unique category, one an outlier
    amount and one an outlier row count.
    """
    category_user, amount_user, row_count_user = log.user.unique()[:3]
    category_rows = (
        log[log.user == category_user].sample(400, replace=True, random_state=0).assign(item=CANARY_CATEGORY)
    )
    outlier_row = log[log.user == amount_user].head(1).assign(amount=CANARY_AMOUNT)
    repeated_rows = log[log.user == row_count_user].sample(CANARY_ROW_COUNT, replace=True, random_state=0)
    log = pd.concat([log[log.user != row_count_user], category_rows, outlier_row, repeated_rows], ignore_index=True)
    return log.assign(email=[f"{np.base_repr(user * 7919, 36).lower()}@canary.example" for user in log.user])


def sort_rows(table):
    """Return `table` sorted by all columns, for comparisons that ignore the row order."""
    return table.sort_values(list(table.columns)).reset_index(drop=True)
