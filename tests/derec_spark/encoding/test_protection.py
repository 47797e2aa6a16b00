import numpy as np
import pyarrow as pa
import pytest

from derec_spark.encoding.protection import compute_releasable_range, compute_row_weights


@pytest.mark.parametrize("subject_count", range(1, 31))
@pytest.mark.parametrize("tie_count", [1, 2, 4])
@pytest.mark.parametrize("rows_per_subject", [1, 3])
def test_releasable_range_bounds_are_not_rare_values(rng, subject_count, tie_count, rows_per_subject):
    subject_indices = np.arange(subject_count).repeat(rows_per_subject)
    quantized_values = rng.lognormal(12, 1, subject_count).round()[subject_indices // tie_count]
    bounds = compute_releasable_range(quantized_values, subject_indices)
    if subject_count < 5:
        assert bounds is None
    else:
        assert quantized_values.min() < bounds[0] <= bounds[1] < quantized_values.max()
        assert not np.isin(bounds, quantized_values).any()


@pytest.mark.parametrize("subject_count", range(5, 31))
def test_range_of_consecutive_rare_numbers_spans_five_subjects(subject_count):
    bounds = compute_releasable_range(np.arange(subject_count, dtype=float), np.arange(subject_count))
    assert bounds is None if subject_count < 15 else bounds[1] - bounds[0] >= 4


def test_subject_weight_is_capped_at_the_fifth_largest_row_count():
    subject_indices = np.arange(21).repeat([*[4] * 20, 10_000])
    assert np.bincount(subject_indices, compute_row_weights(subject_indices)) == pytest.approx(2)


@pytest.mark.parametrize("subject_count", range(1, 31))
@pytest.mark.parametrize("tie_count", [1, 3])
def test_no_rare_number_is_sampled_or_stored(round_trip, rng, subject_count, tie_count):
    values = rng.lognormal(11, 1, subject_count).round(2)[np.arange(subject_count) // tie_count]
    result = round_trip([*values, *[None] * 5], pa.float64())
    assert not set(result.values) & set(values)
    assert not any(str(round(value * 100)) in result.encoder_json.replace(".", "") for value in values)
