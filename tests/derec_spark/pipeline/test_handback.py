"""Tests the hand-back plan, and that a fold's rows are independent of the other party's data about that fold."""

import pandas as pd
import pytest

from derec_spark.config.commands import RunSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.subjects.splits import HashSplitter
from simpro_spark.errors import InputError
from tests.support import shop_logs

SEED = 3
USERS = shop_logs.generate_users(150)
VISITS, ORDERS = shop_logs.generate_visits(USERS[:130]), shop_logs.generate_orders(USERS[20:])


def plan_handback(spark, tables, **options):
    frames = {name: spark.createDataFrame(table) for name, table in tables.items()}
    return build_plan(frames, steps=10, folds=2, **options)


def build_plan(frames, **options):
    settings = RunSettings(subject="user", **options)
    return workflows.plan_handback(workflows.build_context(frames, settings, StagingArea(), SEED), settings)


def sample_handback_for_a(spark, a, b, **options):
    return plan_handback(spark, {"a": a, "b": b}, **options).train_and_sample()[0]["a"]["b"].released.toPandas()


def test_fold_rows_are_independent_of_other_party_data_in_fold_and_of_markers(spark):
    all_subjects = spark.createDataFrame(USERS[["user"]]).toDF("subject")
    fold_subjects = [row.subject for row in all_subjects.where(f"{HashSplitter(SEED).build_fold_sql(2)} = 0").collect()]
    absent_from_b, target = set(fold_subjects) - set(ORDERS.user), max(set(VISITS.user) - set(fold_subjects))
    assert len(absent_from_b) >= 5
    marked = VISITS.assign(region=VISITS.region.mask(VISITS.user.isin([*absent_from_b, target]), "marker"))
    before = sample_handback_for_a(spark, marked, ORDERS)

    # Remove a third of the fold from b, and vary a contextual column for the rest, which changes Detect's decision.
    changed = ORDERS[~ORDERS.user.isin(fold_subjects[::3])].copy()
    is_in_fold = changed.user.isin(fold_subjects)
    changed.loc[is_in_fold, "trait"] = changed.item
    changed.loc[is_in_fold, "amount"] += 1000
    unmarked = marked.assign(region=marked.region.mask(marked.user.isin(absent_from_b), "not the target's"))
    after = sample_handback_for_a(spark, unmarked, changed.sample(frac=1, random_state=0), subgroup="b.secret")

    fold_rows_before, fold_rows_after = (
        rows[rows.user.isin(fold_subjects)].reset_index(drop=True) for rows in (before, after)
    )
    pd.testing.assert_frame_equal(fold_rows_after, fold_rows_before)
    assert absent_from_b & set(fold_rows_after.user)
    assert after[~after.user.isin(fold_subjects)].amount.max() > 1000
    assert after.user.is_monotonic_increasing
    assert set(after.user) < set(VISITS.user)


def test_plan_includes_only_log_pairs_with_min_shared_subjects(spark):
    plan = plan_handback(spark, {"a": VISITS, "b": ORDERS, "c": shop_logs.generate_orders(USERS[:22])})
    assert {training_set.log_pair for training_set in plan.training_sets} == {("a", "b")}
    assert plan.notes[1] == "Logs b and c share 2 subjects, too few to protect in a hand-back."


def test_logs_exceeding_training_sample_use_two_folds(spark):
    log = spark.range(20_000).selectExpr("id % 5000 AS user")
    plan = build_plan({"a": log, "b": log}, training_rows=2000)
    context = plan.context
    second_fold_count = context.logs["a"].rows.where(f"{context.splitter.build_fold_sql(2)} = 1").distinct().count()
    assert [training_set.size.subject_count for training_set in plan.training_sets] == [
        second_fold_count,
        5000 - second_fold_count,
    ]


def test_plan_rejects_too_few_shared_subjects(spark):
    with pytest.raises(InputError, match="share 10 subjects"):
        plan_handback(spark, {"a": VISITS, "b": shop_logs.generate_orders(USERS[120:])})


def test_unconditional_synthesizer_skips_handback_with_note(spark):
    plan = plan_handback(spark, {"a": VISITS, "b": ORDERS}, synthesizers=["tabddpm"])
    assert plan.train_and_sample() == ({}, [])
    assert "tabddpm cannot sample conditionally" in plan.notes[0]
