from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from derec_spark.encoding.columns.base import DecodeContext
from derec_spark.encoding.columns.id_generators.numeric import NumericIdGenerator
from simpro_spark.errors import InputError


@pytest.mark.parametrize("outlier", [450, 2900, 987_654_321])
def test_outlier_id_is_skipped_and_does_not_shift_the_generated_ids(round_trip, outlier):
    baseline, result = (round_trip([*range(1, 301), *extra]) for extra in ([], [outlier]))
    assert result.encoder.column_encoders[0].generator.upper_start == 400
    assert len(set(result.values) - set(baseline.values)) <= 11
    ids = [value for chunk_index in range(12) for value in result.sample_column(chunk_index, 12).to_pylist()]
    assert max(ids) > 2900
    assert outlier not in ids
    assert len(set(ids)) == len(ids)


def test_outlier_id_does_not_shift_the_generated_range(round_trip):
    baseline_result, outlier_result = (
        round_trip([*range(1, 500), last_id], rows_per_subject=5, kind="identifier") for last_id in (500, 987_654_321)
    )
    assert {value // 100 for value in outlier_result.values} >= {6, 7, 8, 9}
    assert max(outlier_result.values) < 1.2 * max(baseline_result.values)


def test_sequential_ids_skip_the_outlier_ids_of_a_single_subject(round_trip):
    ids = [*range(1, 496), *range(600, 1100, 100)]
    assert not set(round_trip(ids, rows_per_subject=5, kind="identifier").values) & set(ids)


@pytest.mark.parametrize("subject_count", range(5, 15))
def test_the_ids_of_few_subjects_are_not_stored(round_trip, subject_count):
    ids = [7_345_671 + 1013 * index for index in range(subject_count)]
    generator = round_trip(ids, kind="identifier").encoder.column_encoders[0].generator
    assert all(limit % 100 == 0 for limit in (generator.low, generator.high, generator.upper_start))


def test_generator_without_a_block_filter_skips_no_ids(rng):
    generator = NumericIdGenerator(low=10, high=290, lower_start=0, upper_start=400, collision_filter=None)
    context = DecodeContext("x", pa.int16(), np.arange(3), rng, 1, 2)
    assert generator.generate_ids(3, context, True) == ["401", "403", "405"]
    assert replace(generator, upper_start=32_765).generate_ids(3, context, True) == ["-7", "-5", "-3"]


def test_unique_measurements_are_not_detected_as_ids(round_trip, rng):
    assert round_trip(np.unique(rng.lognormal(16, 1.5, 300).astype(int))).kind == "number"


def test_ids_that_exhaust_their_type_are_rejected(round_trip):
    with pytest.raises(InputError, match="too few unused values for 240 new ids"):
        round_trip(range(-120, 120), pa.int8())
