import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def ads_log():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(4000), rng.integers(2, 5, 4000))
    row_count = len(user)
    return pd.DataFrame(
        {
            "user": user,
            "age": user % 7,
            "city": np.where(rng.random(row_count) < 0.005, "elsewhere", (user % 30).astype(str)),
            "plan": pd.array(np.where(user % 3, user % 2, None), "Int64"),
            "sometimes_null": pd.array(np.where(rng.random(row_count) < 0.3, None, user % 5), "Int64"),
            "click": (rng.random(row_count) < 0.015).astype(int),
            "slot": rng.integers(20, size=row_count),
        }
    )
