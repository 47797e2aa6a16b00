import pytest

from derec_spark.config.commands import RunSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.subjects.keys import find_unused_keys
from simpro_spark.errors import InputError


def build_context(tables, **settings):
    return workflows.build_context(tables, RunSettings(subject="user", **settings), StagingArea(), 0)


def build_key_table(spark, values, data_type):
    return spark.createDataFrame([(value,) for value in values], f"user {data_type}")


@pytest.mark.parametrize(
    ("a", "b", "expected_start"),
    [
        (([7, 4321], "int"), (["7", "x", "99999"], "string"), 1_000_000),
        (([7.0, 12.0], "double"), ([7], "bigint"), 1_000_000),
        (([0, 25, 2_000_000_000], "int"), ([25], "bigint"), 1_000_000),
        ((range(2_000_000_000, 2_000_000_005), "int"), ([0, 25, 2_000_000_000], "bigint"), 40),
        ((range(50_000_000, 50_000_005), "int"), ([50_000_000], "int"), 100_000_000),
        ((range(300), "smallint"), ([7], "smallint"), 1000),
        ((range(0, 127, 10), "tinyint"), ([10], "tinyint"), -20),
    ],
)
def test_unused_keys_fit_every_type_and_exclude_real_keys(spark, a, b, expected_start):
    context = build_context({"a": build_key_table(spark, *a), "b": build_key_table(spark, *b)})
    assert find_unused_keys(context.logs, context.subject_counts.top_key_digit_counts, 20).start == expected_start


@pytest.mark.parametrize(
    ("outlier", "expected_start"), [(2900, 10**6), (987_654_321_012, 10**6), (2**63 - 1, 10**6), (1_000_005, 10**7)]
)
def test_an_outlier_key_moves_new_keys_only_if_it_could_collide(spark, outlier, expected_start):
    context = build_context(
        {"a": build_key_table(spark, [*range(300), outlier], "bigint"), "b": build_key_table(spark, [7], "bigint")}
    )
    keys = find_unused_keys(context.logs, context.subject_counts.top_key_digit_counts, 20)
    assert keys.start == expected_start
    assert keys.count >= 9_000_000
    assert outlier not in range(keys.start, keys.start + keys.count)


def test_key_type_with_insufficient_range_is_rejected(spark):
    context = build_context({name: build_key_table(spark, range(-120, 127, 10), "tinyint") for name in "ab"})
    with pytest.raises(InputError, match="no room for 20 new keys"):
        find_unused_keys(context.logs, context.subject_counts.top_key_digit_counts, 20)
