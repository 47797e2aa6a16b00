"""Tests that the gate rejects leaks and passes independent data, mostly with 40 holdout subjects."""

import numpy as np
import pytest

from simpro_spark.errors import InputError
from simpro_spark.privacy import job, search
from simpro_spark.privacy.checks import (
    COPIED_ROWS,
    EXACT_COPIES,
    MEMBERSHIP,
    NEAR_COPIES,
    NEARER_TO_TRAINING,
    OWN_RECORD,
)
from tests.support import clinic_logs, in_memory_audit
from tests.support.log_transforms import (
    build_handback,
    concatenate_logs,
    filter_subjects,
    get_subject_keys,
    inject_copies,
    permute_subject_keys,
    perturb_cells,
    prefix_keys,
    reassign_rows,
)

TRAIN, HOLDOUT, INDEPENDENT = (
    clinic_logs.generate_logs(360, 0),
    clinic_logs.generate_logs(40, 1),
    clinic_logs.generate_logs(400, 2),
)
JITTERED = {"a": TRAIN["a"].eval("pressure = pressure + 1"), "b": TRAIN["b"].eval("dose = dose * 1.01")}
LEAKS = {
    "a copy": (prefix_keys(TRAIN), {EXACT_COPIES, NEAR_COPIES, COPIED_ROWS, MEMBERSHIP, NEARER_TO_TRAINING}),
    "a copy under the real keys": (TRAIN, {EXACT_COPIES, NEAR_COPIES}),
    "10% of the cells changed": (perturb_cells(TRAIN, 0.1, 0), {NEAR_COPIES, MEMBERSHIP}),
    "30% of the cells changed": (perturb_cells(TRAIN, 0.3, 0), {MEMBERSHIP}),
    "jittered numbers": (JITTERED, {NEAR_COPIES}),
    "5% copies": (inject_copies(INDEPENDENT, TRAIN, 0.05, 0), {EXACT_COPIES}),
    "5% shifted copies": (inject_copies(INDEPENDENT, JITTERED, 0.05, 0), {NEAR_COPIES}),
    "one log copied": ({"a": INDEPENDENT["a"], "b": TRAIN["b"]}, {EXACT_COPIES}),
    "one log's keys permuted": (permute_subject_keys(TRAIN, "b", 0), {EXACT_COPIES}),
    "rows reassigned to new subjects": (reassign_rows(TRAIN, 0), {COPIED_ROWS}),
    "a copy among ten times as many independent subjects": (
        concatenate_logs(TRAIN, clinic_logs.generate_logs(3600, 3)),
        {EXACT_COPIES},
    ),
}


def get_failed_measures(verdict):
    return {check.measure for check in verdict.failures}


@pytest.mark.parametrize("leak", LEAKS)
def test_gate_rejects_leak(leak):
    synthetic, measures = LEAKS[leak]
    verdict = in_memory_audit.run_gate(TRAIN, HOLDOUT, synthetic)
    assert get_failed_measures(verdict) >= measures
    assert all(measure in verdict.message for measure in measures) and "--temperature" in verdict.message


@pytest.mark.parametrize("generate_logs", [clinic_logs.generate_logs, clinic_logs.generate_low_cardinality_logs])
@pytest.mark.parametrize("sizes", [(20, 2, 22), (360, 40, 400), (200, 200, 30), (300, 30, 1500)])
def test_gate_passes_independent_subjects(generate_logs, sizes):
    for seed in range(5):
        verdict = in_memory_audit.run_gate(
            *(generate_logs(size, 3 * seed + dataset_index) for dataset_index, size in enumerate(sizes)), seed=seed
        )
        assert verdict.judged and verdict.checks and verdict.passed, verdict.message


def test_gate_rejects_copy_when_most_subjects_are_duplicates():
    train = clinic_logs.generate_low_cardinality_logs(900, 0)
    assert EXACT_COPIES in get_failed_measures(
        in_memory_audit.run_gate(train, clinic_logs.generate_low_cardinality_logs(100, 1), prefix_keys(train))
    )


@pytest.mark.parametrize("leak", ["5% copies", "rows reassigned to new subjects"])
def test_new_identifiers_do_not_hide_copies(leak):
    def add_identifiers(logs, first_id):
        numbered = {name: log.assign(row=first_id + np.arange(len(log))) for name, log in logs.items()}
        return {name: log.assign(email=log["row"].astype(str) + "@example.org") for name, log in numbered.items()}

    real = add_identifiers(TRAIN, 0), add_identifiers(HOLDOUT, 5000)
    synthetic, measures = LEAKS[leak]
    assert get_failed_measures(in_memory_audit.run_gate(*real, add_identifiers(synthetic, 10_000))) >= measures
    assert in_memory_audit.run_gate(*real, add_identifiers(INDEPENDENT, 10_000)).passed


def test_gate_rejects_copy_of_twenty_subjects():
    train = clinic_logs.generate_logs(20, 0)
    assert not in_memory_audit.run_gate(train, clinic_logs.generate_logs(2, 1), prefix_keys(train)).passed


def test_sharded_search_equals_single_task_search(monkeypatch):
    synthetic = LEAKS["5% copies"][0]
    expected = in_memory_audit.run_gate(TRAIN, HOLDOUT, synthetic)
    monkeypatch.setattr(job, "SUBJECTS_PER_SHARD", 300)
    actual = in_memory_audit.run_gate(TRAIN, HOLDOUT, synthetic, bucket_count=4)
    for check, expected_check in zip(actual.checks, expected.checks, strict=True):
        assert (check.passed, check.training) == (
            expected_check.passed,
            pytest.approx(expected_check.training, abs=0.01),
        )


def test_query_sample_estimates_copy_fraction(monkeypatch):
    monkeypatch.setattr(search, "TARGET_QUERY_COUNT", 150)
    verdict = in_memory_audit.run_gate(TRAIN, HOLDOUT, inject_copies(INDEPENDENT, JITTERED, 0.5, 0))
    near_check = next(check for check in verdict.checks if check.measure == NEAR_COPIES)
    assert not near_check.passed and near_check.training == pytest.approx(200 / 360, abs=0.12)


def test_holdout_overlapping_training_data_raises():
    with pytest.raises(InputError, match="held-out subjects are in the real tables too"):
        in_memory_audit.run_gate(concatenate_logs(TRAIN, HOLDOUT), HOLDOUT, INDEPENDENT)


def test_empty_holdout_skips_evaluation():
    verdict = in_memory_audit.run_gate(TRAIN, filter_subjects(HOLDOUT, []), TRAIN)
    assert verdict.passed and verdict.message.startswith("Privacy was not judged")


def evaluate_handback(leak_fraction, noise_fraction=0.0, recipient_slice=slice(None)):
    train, holdout, unrelated_logs = (
        {"b": dataset["b"]} for dataset in (TRAIN, HOLDOUT, clinic_logs.generate_logs(500, 4))
    )
    handback = build_handback(train, holdout, unrelated_logs, leak_fraction, noise_fraction, 0)
    return in_memory_audit.run_gate(
        train, holdout, filter_subjects(handback, get_subject_keys(handback)[recipient_slice]), has_real_keys=True
    )


def test_independent_handback_passes():
    verdict = evaluate_handback(0)
    assert verdict.passed and OWN_RECORD in {check.measure for check in verdict.checks}


@pytest.mark.parametrize(("leak_fraction", "noise_fraction"), [(1, 0), (1, 0.1), (1, 0.4), (0.35, 0)])
def test_handback_of_training_subjects_own_rows_is_rejected(leak_fraction, noise_fraction):
    assert OWN_RECORD in get_failed_measures(evaluate_handback(leak_fraction, noise_fraction))


def test_leak_is_detected_when_recipient_has_subset_of_subjects():
    assert OWN_RECORD in get_failed_measures(evaluate_handback(1, 0.4, slice(None, None, 3)))
