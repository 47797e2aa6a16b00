import datetime

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

from benchmarks.peer.scorer import score_logs

SUBJECT_COUNT = 300


@pytest.fixture(autouse=True)
def limit_threads():
    with threadpool_limits(1):
        yield


def generate_logs(seed, subject_count=SUBJECT_COUNT):
    """Return made-up logs in which every column depends on one latent value per subject."""
    rng = np.random.default_rng(seed)
    latent = rng.normal(size=subject_count)
    a_subjects, b_subjects = (np.repeat(np.arange(subject_count), rng.integers(5, 12, subject_count)) for _ in "ab")
    amounts = latent[a_subjects] + rng.normal(scale=0.5, size=len(a_subjects))
    day_offsets = 30 * (latent[b_subjects] + rng.normal(scale=0.5, size=len(b_subjects)))
    dates = [datetime.date(2020, 1, 1) + datetime.timedelta(days=int(offset)) for offset in day_offsets]
    return {
        "a": pd.DataFrame({"subject": a_subjects, "amount": amounts, "sign": np.where(amounts > 0, "plus", None)}),
        "b": pd.DataFrame({"subject": b_subjects, "date": dates}),
    }


TRAIN, HOLDOUT, INDEPENDENT = (generate_logs(seed) for seed in range(3))


def test_independent_sample_scores_near_the_optimum():
    scores = score_logs(TRAIN, HOLDOUT, INDEPENDENT)
    assert scores["excess"] == pytest.approx(0, abs=3)
    assert scores["auc"] == pytest.approx(0.5, abs=0.1)
    assert scores["nearer"] == pytest.approx(0.5, abs=0.1)
    assert scores["copies"] == pytest.approx(0, abs=0.02)
    assert scores["subject_ratio"] == 1


def test_copy_is_detected_with_new_keys_row_order_and_date_type():
    copy = {name: log.assign(subject="s" + log["subject"].astype(str)).iloc[::-1] for name, log in TRAIN.items()}
    copy["b"]["date"] = pd.to_datetime(copy["b"]["date"])
    scores = score_logs(TRAIN, HOLDOUT, copy)
    assert scores["excess"] == pytest.approx(0, abs=1e-9)
    # A few subjects have all rows in an extreme decile, so they also match a holdout subject and count as ties.
    assert scores["copies"] > 0.9
    assert scores["nearer"] == pytest.approx(0.5 + scores["copies"] / 2)
    assert scores["out_of_domain"] == 0


def test_permuting_the_subjects_of_one_log_raises_excess_and_auc():
    permutation = np.random.default_rng(0).permutation(SUBJECT_COUNT)
    permuted_log = INDEPENDENT["b"].assign(subject=permutation[INDEPENDENT["b"]["subject"]])
    scores = score_logs(TRAIN, HOLDOUT, INDEPENDENT | {"b": permuted_log})
    assert scores["excess"] > 5
    assert scores["auc"] > 0.75


@pytest.mark.filterwarnings("ignore:Only one class")  # Too few distinct subjects for the AUC.
def test_excess_matches_a_closed_form_with_subjects_weighted_equally():
    def build_logs(b_values):
        subjects = np.repeat(np.arange(12), [2, 6] * 6)
        parities = subjects % 2
        a = pd.DataFrame({"subject": subjects, "x": parities, "y": parities})
        return {"a": a, "b": pd.DataFrame({"subject": subjects, "z": b_values(parities)})}

    real = build_logs(lambda parities: parities)
    # The distances are 0 for (x, y); 0, 0 and 1/2 for x, y and z across rows; 1/2 for (x, z) and (y, z).
    expected = 100 * (0 + 1 / 6 + 1 / 2) / 3
    assert score_logs(real, real, build_logs(np.zeros_like))["excess"] == pytest.approx(expected)


def test_out_of_domain_counts_unknown_categories_and_numbers_outside_the_range():
    synthetic = TRAIN | {"a": TRAIN["a"].assign(amount=1e6, sign="unknown")}
    assert score_logs(TRAIN, HOLDOUT, synthetic)["out_of_domain"] == pytest.approx(2 / 3)


def test_empty_synthetic_log_is_scored():
    scores = score_logs(TRAIN, HOLDOUT, INDEPENDENT | {"b": INDEPENDENT["b"].head(0)})
    assert scores["excess"] > 30
    assert scores["auc"] == 1
