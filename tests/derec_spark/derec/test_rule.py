from derec_spark.derec.rule import ContextualRule, VariationCounts


def test_safe_method_classifies_column_as_varying_when_subjects_have_one_row():
    counts = VariationCounts(row_count_histogram={1: 100}, varying_subject_count=0, frequency_histogram={50: 2})
    assert not ContextualRule("safe").classify_column("x", counts)[0]
    assert ContextualRule("paper").classify_column("x", counts)[0]


def test_threshold_is_inclusive():
    assert ContextualRule("paper").classify_column("x", VariationCounts({2: 100}, 5, {100: 2}))[0]
    assert not ContextualRule("paper").classify_column("x", VariationCounts({2: 100}, 6, {100: 2}))[0]
