"""Property tests of table encoding on random schemas, with edge-case values at random frequencies."""

import math
from collections import defaultdict
from decimal import Context, Decimal

import numpy as np
import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from derec_spark.derec.batch import NormalizedLog
from derec_spark.encoding.log import get_subject_indices
from derec_spark.encoding.table import TableEncoder
from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions

SCALAR_STRATEGIES = [
    *((pa.type_for_alias(f"int{bits}"), st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)) for bits in (8, 32, 64)),
    (pa.float64(), st.floats()),
    (pa.float32(), st.floats(width=32)),
    (pa.decimal128(9, 2), st.integers(1 - 10**9, 10**9 - 1).map(lambda n: Decimal(n) / 100)),
    (pa.decimal128(38, 10), st.integers(1 - 10**38, 10**38 - 1).map(lambda n: Decimal(n).scaleb(-10, Context(38)))),
    (pa.bool_(), st.booleans()),
    (pa.binary(), st.binary(max_size=6)),
    (pa.string(), st.text(max_size=8)),
    (pa.string(), st.text("0123456789.,-^/: ", max_size=10)),
    (pa.string(), st.datetimes().map(str)),
    (pa.date32(), st.dates()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.timestamp("us", "UTC"), st.datetimes()),
]
LIST_STRATEGIES = [
    (pa.list_(data_type), st.lists(st.none() | strategy, max_size=3)) for data_type, strategy in SCALAR_STRATEGIES
]


def build_struct_strategy(fields):
    data_types, strategies = zip(*fields, strict=True)
    return pa.struct(zip("ab", data_types, strict=False)), st.tuples(*strategies)


TYPE_STRATEGY = st.recursive(
    st.sampled_from(SCALAR_STRATEGIES * 2 + LIST_STRATEGIES),
    lambda inner: st.lists(inner, min_size=1, max_size=2).map(build_struct_strategy),
    max_leaves=2,
)


@st.composite
def generate_tables(draw, row_count):
    columns = {}
    for name in draw(st.lists(st.sampled_from(["a.b", "`", "é ü", "subject", "c0", "[x]"]), max_size=3, unique=True)):
        data_type, strategy = draw(TYPE_STRATEGY)
        values = draw(st.lists(strategy, min_size=draw(st.sampled_from([1, 4, 25])), max_size=30))
        values += [None] * draw(st.integers(0, 1))
        rng = np.random.default_rng(draw(st.integers(0, 9)))
        probabilities = rng.dirichlet(np.full(len(values), draw(st.sampled_from([0.2, 20]))))
        columns[name] = pa.array(values, data_type).take(rng.choice(len(values), row_count, p=probabilities))
    return pa.table(columns)


def iterate_leaf_columns(column, subject_indices):
    """Yield the scalar columns nested in `column`, each with the subject indices of its cells."""
    is_present = column.is_valid().to_numpy(zero_copy_only=False)
    if pa.types.is_struct(column.type):
        for field_values in column.drop_null().flatten():
            yield from iterate_leaf_columns(field_values, subject_indices[is_present])
    elif pa.types.is_list(column.type):
        yield column.flatten(), np.repeat(subject_indices, column.value_lengths().fill_null(0))
    else:
        yield column, subject_indices


def assert_table_protected(real, subject_indices, sampled):
    assert sampled.schema == real.schema
    for name in real.column_names:
        sampled[name].validate(full=True)
        real_leaves = iterate_leaf_columns(real[name].combine_chunks(), subject_indices)
        sampled_leaves = iterate_leaf_columns(sampled[name].combine_chunks(), np.zeros(sampled.num_rows, int))
        for (real_column, subjects), (sampled_column, _) in zip(real_leaves, sampled_leaves, strict=True):
            assert_values_protected(real_column, subjects, sampled_column)


def assert_values_protected(real_column, subject_indices, sampled_column):
    subjects_by_value = defaultdict(set)
    for value, subject_index in zip(real_column.to_pylist(), subject_indices, strict=True):
        key = "NaN" if value != value and pa.types.is_floating(real_column.type) else value
        subjects_by_value[key].add(subject_index)
    assert real_column.null_count or not sampled_column.null_count or len(set(subject_indices)) < 5
    sampled = {value for value in sampled_column.to_pylist() if value is not None and value == value}
    if real_column.type in (pa.string(), pa.binary(), pa.bool_()):
        # Times and numbers in text are protected by their range, and lists by their items.
        categories = {
            value for value in sampled if not (isinstance(value, str) and set(value) <= set("0123456789.,-^/: "))
        }
        assert not {value for value in categories if 0 < len(subjects_by_value[value]) < 5}
        return
    is_identifier = (
        len(subjects_by_value) >= 20 and sum(len(subjects) > 1 for subjects in subjects_by_value.values()) <= 2
    )
    for value in sampled:
        if isinstance(value, float) and math.isinf(value):
            assert len(subjects_by_value[value]) >= 5
        ordered_entries = [
            (other, subjects) for other, subjects in subjects_by_value.items() if other is not None and other != "NaN"
        ]
        subjects_below, subjects_above = (
            {subject for other, subjects in ordered_entries if compare(other) for subject in subjects}
            for compare in (value.__ge__, value.__le__)
        )
        # With fewer than ten subjects, the fifth lowest value is above the fifth highest.
        assert (
            min(len(subjects_below), len(subjects_above)) >= 5
            or len(subjects_below | subjects_above) < 10
            or (is_identifier and value not in subjects_by_value)
        )


def build_deterministic_settings(example_count):
    return settings(
        max_examples=example_count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@build_deterministic_settings(120)
@given(st.data(), st.sampled_from([12, 40, 150]), st.integers(1, 3))
def test_encoding_protects_any_schema_and_ignores_row_order(data, subject_count, rows_per_subject):
    table = data.draw(generate_tables(subject_count * rows_per_subject))
    subject_indices = get_subject_indices(np.full(subject_count, rows_per_subject))
    if not table.num_columns:
        return
    adapter = TypeAdapter(TableEncoder)
    encoder, encoded = TableEncoder.fit(table, subject_indices, {})
    encoder = adapter.validate_json(adapter.dump_json(encoder))
    assert_table_protected(
        table,
        subject_indices,
        encoder.decode(encoded.quantized_values, np.random.default_rng(0), subject_indices=subject_indices),
    )
    refitted_encoder, reordered = TableEncoder.fit(
        table.take(np.lexsort([-np.arange(len(subject_indices)), subject_indices])), subject_indices, {}
    )
    assert adapter.dump_json(refitted_encoder) == adapter.dump_json(encoder)
    np.testing.assert_array_equal(reordered.quantized_values, encoded.quantized_values)


@build_deterministic_settings(10)
@given(st.data())
def test_any_schema_round_trips_through_training_saving_and_sampling(data):
    batch = {}
    for name, row_counts in {"a": np.arange(40) % 3 + 1, "b": np.arange(40) % 4}.items():
        parent = data.draw(generate_tables(40))
        if parent.num_columns:
            parent = parent.take(pa.array(np.arange(40), mask=row_counts == 0))
        child = data.draw(generate_tables(int(row_counts.sum())))
        batch[name] = NormalizedLog(parent.rename_columns([f"{c}!" for c in parent.column_names]), row_counts, child)
    model = TrainedModel.from_bytes(train_model(batch, TrainingOptions(steps=2)).to_bytes())
    for name, sampled in model.sample(30, SamplingOptions()).items():
        real = batch[name]
        assert_table_protected(real.child, get_subject_indices(real.row_counts), sampled.child)
        if real.parent.num_columns:
            present_indices = np.flatnonzero(real.row_counts)
            assert_table_protected(
                real.parent.take(present_indices), present_indices, sampled.parent.filter(sampled.row_counts > 0)
            )
