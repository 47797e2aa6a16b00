"""Made-up invoice lines and their payments, with an entity, a foreign key, a lookup and formulas."""

import numpy as np
import pandas as pd


def generate_invoice_logs(subject_count, seed=0):
    """Return both logs. In every line, `credit + coupon <= 30`, which no discovered rule expresses."""
    rng = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(subject_count), rng.integers(1, 5, subject_count))
    invoices = pd.DataFrame(
        {
            "subject_id": subjects,
            "tier": rng.choice(["gold", "basic"], subject_count)[subjects],
            "invoice": [f"INV-{number}" for number in 10_000 + rng.permutation(len(subjects))],
            "issued_at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, len(subjects)), "s"),
            "branch": rng.choice(["north", "south", "west"], len(subjects)),
        }
    )
    lines = invoices.loc[invoices.index.repeat(rng.integers(1, 5, len(invoices)))].reset_index(drop=True)
    articles, credit = rng.integers(9, size=len(lines)), rng.integers(0, 21, len(lines))
    lines = lines.assign(
        article=[f"article {i}" for i in articles],
        shelf=[f"shelf {i // 3}" for i in articles],
        units=rng.integers(1, 8, len(lines)),
        price=rng.integers(5000, 9000, len(lines)) / 100,
        credit=credit,
        coupon=rng.integers(0, np.minimum(20, 30 - credit) + 1),
    )
    lines["amount"] = (lines.units * lines.price).round(2)
    paid = invoices.loc[invoices.index.repeat(rng.integers(0, 3, len(invoices)))].reset_index(drop=True)
    payments = pd.DataFrame(
        {
            "subject_id": paid.subject_id,
            "paid_invoice": paid.invoice,
            "paid_at": paid.issued_at + pd.to_timedelta(rng.integers(3600, 10**6, len(paid)), "s"),
            "fee": rng.integers(0, 40, len(paid)),
            "tip": rng.integers(0, 40, len(paid)),
        }
    )
    return {"lines": lines, "payments": payments}
