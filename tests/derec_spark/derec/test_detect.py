import pyarrow as pa
import pytest

from derec_spark.config.sections import DetectConfig
from derec_spark.derec import detect
from derec_spark.derec.recreate import find_contextual_columns
from derec_spark.derec.rule import ContextualRule
from simpro_spark.data.logs import prepare_logs


def detect_decisions(table, method="safe", **options):
    rules = {"a": ContextualRule.from_config("a", method, DetectConfig(**options))}
    detection = detect.detect_contextual_columns(prepare_logs({"a": table}, "user"), rules)["a"]
    return {decision.column: decision for decision in detection.decisions}


def get_contextual_columns(decisions):
    return [column for column, decision in decisions.items() if decision.contextual]


def test_detect_matches_exact_distinct_counts(spark, ads_log):
    decisions = detect_decisions(spark.createDataFrame(ads_log))
    row_counts = ads_log.groupby("user").size().to_numpy()
    for column, decision in decisions.items():
        is_varying = ads_log.groupby("user")[column].nunique(dropna=False) > 1
        probabilities = ads_log[column].value_counts(normalize=True, dropna=False).to_numpy(float)
        expected = (1 - (probabilities ** row_counts[:, None]).sum(1)).sum()
        assert decision.share == pytest.approx(1 - is_varying.mean())
        assert decision.kappa == pytest.approx(1 - is_varying.sum() / expected)
    assert get_contextual_columns(decisions) == ["age", "city", "plan"]
    assert find_contextual_columns(
        pa.table(ads_log.drop(columns="user")), ads_log.user.to_numpy(), ContextualRule()
    ) == ["age", "city", "plan"]


def test_paper_method_classifies_rare_event_column_as_contextual(spark, ads_log):
    decisions = detect_decisions(spark.createDataFrame(ads_log), method="paper", hints={"a": {"varying": ["age"]}})
    assert get_contextual_columns(decisions) == ["city", "plan", "click"]


def test_sampled_frequencies_give_same_decisions(spark, ads_log, monkeypatch):
    monkeypatch.setattr(detect, "FREQUENCY_SAMPLE_ROWS", 2000)
    assert get_contextual_columns(detect_decisions(spark.createDataFrame(ads_log))) == ["age", "city", "plan"]


def test_detect_counts_nested_nulls_and_ignores_null_subjects(spark):
    rows = [(1, [None], (1, None), ""), (1, [], (None, 1), None), (None, [1], (2, 2), "x"), (None, [2], (3, 3), "y")]
    table = spark.createDataFrame(rows, "user int, items array<int>, pair struct<x:int,y:int>, text string")
    assert [decision.share for decision in detect_decisions(table).values()] == [0, 0, 0]
