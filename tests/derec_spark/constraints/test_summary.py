import json
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

from derec_spark.config.hints import Hints
from derec_spark.config.sections import LogHints
from derec_spark.constraints.summary import summarize_constraints
from simpro_spark.errors import InputError
from tests.support.invoice_logs import generate_invoice_logs
from tests.support.joint_batches import build_batch, generate_shop_logs

LOGS = generate_invoice_logs(150)
LOGS["lines"]["due_at"] = LOGS["lines"].issued_at + (LOGS["lines"].issued_at.dt.second ** 2).astype("timedelta64[s]")
BATCH = build_batch(LOGS)


def build_meter_batch(exception_count=0):
    """Return weekly readings in which `note` is null wherever `level` is, except in `exception_count` subjects."""
    rng, subjects, weeks = np.random.default_rng(0), np.arange(120).repeat(6), np.tile(np.arange(6), 120)
    has_level = (rng.random(720) < 0.7) & (weeks > 0)
    has_note = (has_level & (rng.random(720) < 0.6)) | ((weeks == 0) & (subjects < exception_count))
    readings = {
        "subject_id": subjects,
        "read_at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=120)[subjects] + 7 * weeks, "D"),
        "level": np.where(has_level, rng.normal(size=720).round(2), np.nan),
        "note": np.where(has_note, rng.normal(size=720).round(2), np.nan),
    }
    return build_batch({"meters": pd.DataFrame(readings)})


def test_rule_with_exceptions_is_listed_but_not_printed_as_a_hint():
    [exact], [inexact] = (summarize_constraints(build_meter_batch(count), {}).values() for count in (0, 2))
    assert (exact["null_rules"], inexact["null_rules"]) == ([["level", "note"]], None)
    assert exact["period"] == inexact["period"] != ""
    assert [0.9 < rule["fraction"] < 1 for rule in inexact["rules"] if rule["hint"] == "null_rules"] == [True]


def test_summary_lists_rules_with_their_support_and_only_real_columns():
    lines, payments = summarize_constraints(BATCH, {}).values()
    assert lines["kinds"] == {
        **dict.fromkeys(["tier", "branch", "article", "shelf"], "category"),
        **dict.fromkeys(["units", "price", "credit", "coupon", "amount"], "number"),
        **dict.fromkeys(["issued_at", "due_at"], "time"),
        "invoice": "identifier",
    }
    assert (lines["entity"], lines["lookups"], lines["derived"].keys()) == ("invoice", {"shelf": "article"}, {"amount"})
    assert lines["inequalities"] == [["issued_at", "due_at"]]
    assert (payments["references"], payments["time"]) == ({"paid_invoice": "lines.invoice"}, "paid_at")
    [reference] = [rule for rule in payments["rules"] if rule["hint"] == "references"]
    assert (reference["subject_count"], reference["fraction"]) == (LOGS["payments"].subject_id.nunique(), 1)
    assert all({*rule["columns"]} <= lines["kinds"].keys() for rule in lines["rules"])


@pytest.mark.parametrize("batch", [BATCH, build_meter_batch(2), build_batch(generate_shop_logs(150))])
def test_summary_is_valid_as_hints_and_reproduces_itself(batch):
    def get_hint_values(hints):
        summaries = json.loads(json.dumps(summarize_constraints(batch, hints)))
        return {name: {f.name: summary[f.name] for f in fields(Hints)} for name, summary in summaries.items()}

    inferred = get_hint_values({})
    assert get_hint_values({name: LogHints.parse(v).to_model_hints() for name, v in inferred.items()}) == inferred


def test_empty_hints_and_independent_logs_disable_the_structure():
    hints = dict.fromkeys(BATCH, Hints(entity="", references={}, derived={}))
    for summaries in summarize_constraints(BATCH, hints), summarize_constraints(BATCH, {}, independent_logs=True):
        listed_hints = {rule["hint"] for summary in summaries.values() for rule in summary["rules"]}
        assert "lookups" in listed_hints
        assert listed_hints.isdisjoint(["entity", "references", "derived"])


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        (Hints(lookups={"tier": "article"}), "lines.tier is contextual"),
        (Hints(inequalities=[("units", "tier")]), "lines.tier is contextual"),
        (Hints(aligned={"tier": "payments.fee"}), "lines.tier is contextual"),
        (Hints(lookups={"branch": "invoice"}), "lines.invoice is a key"),
        (Hints(null_rules=[("invoice", "units")]), "lines.invoice is a key"),
        (Hints(aligned={"units": "payments.fee"}), "foreign key already selects"),
        (Hints(lookups={"article": "shelf"}), r"\d+ rows of the training sample violate .* article and shelf"),
        (Hints(inequalities=[("credit", "coupon")]), f"^{sum(LOGS['lines'].credit > LOGS['lines'].coupon)} rows"),
    ],
)
def test_hint_that_cannot_be_honored_raises(hints, message):
    with pytest.raises(InputError, match=message):
        summarize_constraints(BATCH, {"lines": hints})


def test_lookup_between_an_entity_column_and_a_row_column_raises():
    lines = LOGS["lines"].assign(aisle=LOGS["lines"].branch + LOGS["lines"].shelf)
    with pytest.raises(InputError, match="only one of them is constant within an entity"):
        summarize_constraints(build_batch({"lines": lines}), {"lines": Hints(lookups={"branch": "aisle"})})
