import numpy as np
import pyarrow as pa

from derec_spark.encoding.table import TableEncoder


def test_generated_ids_avoid_real_values_when_the_pattern_is_exhausted(round_trip):
    values = [a + b for a in "abcdef" for b in "abcdef"]
    assert not set(round_trip(values).values) & set(values)


def test_ids_are_generated_when_one_subject_has_every_value_of_the_pattern(rng):
    codes = [f"{index:03}-x" for index in range(1000)]
    values = [*rng.choice(codes, 20, replace=False), *codes]
    subject_indices = np.arange(len(values)).clip(max=20)
    encoder, encoded = TableEncoder.fit(pa.table({"x": values}), subject_indices, {"x": "identifier"})
    assert not set(encoder.decode(encoded.quantized_values[:10], rng)["x"].to_pylist()) & set(values)


def test_short_binary_ids_of_mixed_lengths_are_unique_and_never_real(round_trip):
    real_ids = [bytes([value]) for value in range(150)] + [bytes([value, 16 * (value % 16)]) for value in range(150)]
    result = round_trip(real_ids, kind="identifier")
    for seed in range(20):
        rows = result.quantized_values[:40]
        table = result.encoder.decode(rows, np.random.default_rng(seed), 0, 1, result.subject_indices[:40])
        generated_ids = set(table["x"].to_pylist())
        assert len(generated_ids) == 40
        assert generated_ids.isdisjoint(real_ids)
