import pandas as pd
import pytest

from derec_spark.config.commands import RunSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.pipeline.population import TrainingPopulation
from simpro_spark.errors import InputError


def build_context(tables, **settings):
    return workflows.build_context(tables, RunSettings(subject="user", **settings), StagingArea(), 0)


def build_population(tables, **settings):
    return TrainingPopulation.from_context(build_context(tables, **settings), RunSettings(**settings))


@pytest.fixture(scope="module")
def task_logs(spark):
    """Users 0-99 have tasks x, x and y, 100-159 have y, 160-189 a unique task, and the rest none."""
    rows = [(u, t) for u in range(100) for t in "xxy"] + [(u, "y") for u in range(100, 160)]
    rows += [(u, f"unique{u}") for u in range(160, 190)]
    return {
        "a": spark.createDataFrame(rows, "user int, `the.task` string"),
        "b": spark.range(200).selectExpr("int(id) AS user"),
    }


def get_subgroup_sizes(population):
    return {label: size.subject_count for label, size in zip(population.labels, population.sizes, strict=True)}


def test_subgroups_are_disjoint_with_remainder_group(task_logs):
    population = build_population(task_logs, subgroup="a.the.task")
    assert get_subgroup_sizes(population) == {"x": 100, "y": 60, "(other)": 40}
    rows = population.build_training_rows().toPandas()
    assert rows.groupby("subject").group.nunique().max() == 1
    assert list(rows.groupby("group").subject.nunique()) == [size.trainable_count for size in population.sizes]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"subgroup": "a.the.task=y,unique170"}, {"y": 60, "(other)": 140}),
        ({"subgroup": "a.the.task", "largest": 1}, {"x": 100, "(other)": 100}),
    ],
)
def test_subgroups_are_selected_by_value_or_size(task_logs, settings, expected):
    assert get_subgroup_sizes(build_population(task_logs, **settings)) == expected


def test_paper_method_subgroups_overlap_and_contain_only_matching_rows(task_logs):
    population = build_population(task_logs, subgroup="a.the.task", method="paper")
    assert get_subgroup_sizes(population) == {"y": 160, "x": 100}
    rows = population.build_training_rows().where("log = 0").toPandas()
    assert rows.groupby("group").log0_c0.unique().map(list).to_dict() == {0: ["y"], 1: ["x"]}


def test_subgroup_count_above_limit_is_rejected(task_logs, monkeypatch):
    monkeypatch.setattr("derec_spark.subjects.subgroups.MAX_SUBGROUPS", 1)
    with pytest.raises(InputError, match="--largest"):
        build_population(task_logs, subgroup="a.the.task")


def test_holdout_size_is_within_bounds(spark):
    for subject_count, min_count, max_count in ((30, 5, 8), (600, 20, 40)):
        log = spark.range(subject_count).toDF("user")
        size = build_context({"a": log, "b": log}).subject_counts.compute_size()
        assert min_count <= size.subject_count - size.trainable_count <= max_count


def test_holdout_is_capped_when_overlap_is_small(spark):
    size = build_context(
        {"a": spark.range(500).toDF("user"), "b": spark.range(492, 1000).toDF("user")}
    ).subject_counts.compute_size()
    assert size.trainable_count > 800


def test_column_count_above_gate_limit_is_rejected_before_training(task_logs, monkeypatch):
    monkeypatch.setattr("simpro_spark.data.limits.MAX_COLUMNS", 0)
    with pytest.raises(InputError, match="columns besides the subject"):
        build_population(task_logs)


def test_training_sample_has_complete_subjects_disjoint_from_holdout(spark):
    log = spark.range(20_000).selectExpr("id % 5000 AS user", "id AS x")
    population = build_population({"a": log, "b": log}, training_rows=2000)
    training_keys, holdout_keys = (
        tables["a"].toPandas().user for tables in (population.get_training_tables(), population.get_holdout_tables())
    )
    assert len(training_keys) == pytest.approx(2000, rel=0.15)
    assert holdout_keys.nunique() == pytest.approx(150, rel=0.2)
    assert set(training_keys.value_counts()) == {4}
    assert pd.Index(training_keys).intersection(holdout_keys).empty
