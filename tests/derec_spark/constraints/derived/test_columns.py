from dataclasses import replace
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ConfigDict, TypeAdapter

from derec_spark.constraints.derived.columns import DerivedColumns
from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from simpro_spark.errors import InputError
from tests.support.derived_logs import (
    ROW_COUNT,
    SUBJECT_COUNT,
    SUBJECTS,
    assert_round_trip,
    build_log,
    fit_columns,
    sample_amounts,
    sample_times,
)


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.fixture
def log(rng):
    a, b = rng.integers(1, 10, ROW_COUNT), rng.integers(1, 10, ROW_COUNT)
    child = {"a": a, "b": b, "product": a * b, "time": sample_times(rng), "label": np.where(a > b, "high", "low")}
    child["capped"] = np.where(SUBJECTS % 10 == 0, 0, a + b)
    return build_log(child, {"limit": rng.integers(0, 99, SUBJECT_COUNT)})


def restore_child(columns, child, rng):
    row_counts = np.array([len(next(iter(child.values())))])
    return columns.restore(build_log(child, row_counts=row_counts), None, rng).child


def test_no_columns_is_the_identity(log, rng):
    assert DerivedColumns().restore(DerivedColumns().remove(log, None), None, rng) is log


def test_json_round_trip(log):
    columns, adapter = fit_columns(log), TypeAdapter(list[DerivedColumns], config=ConfigDict(extra="forbid"))
    assert {column.name for column in columns.columns} == {"product", "capped"}
    assert adapter.validate_json(adapter.dump_json([columns])) == [columns]
    assert columns.helper_kinds == {"capped#exception": "number"}


def test_declared_formulas(log):
    formulas = {"label": "where(product > b * b, 'high', 'low')", "product": "a * b", "capped": "mostly(a + b)"}
    columns = fit_columns(log, derived=formulas)
    assert columns.remove(log, None).child.column_names == ["a", "b", "time", "capped#exception"]
    assert_round_trip(columns, log)


def test_contradicted_formula_reports_the_row_count(log):
    with pytest.raises(InputError, match=f"{np.sum(SUBJECTS % 10 == 0)} of {ROW_COUNT} rows violate it, which mostly"):
        fit_columns(log, derived={"capped": "a + b"})


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"derived": {"product": "mostly(a + b)"}}, "rows violate it. Correct"),
        ({"derived": {"product": "a *"}}, "not a valid expression"),
        ({"derived": {"product": "a * c"}}, "no column 'c'"),
        ({"derived": {"missing": "a"}}, "no column 'missing'"),
        ({"derived": {"product": "len(a)"}}, "not supported"),
        ({"derived": {"product": "a.b.c"}}, "not supported"),
        ({"derived": {"product": "round()"}}, "invalid arguments"),
        ({"derived": {"product": "a * label"}}, "type string as a number"),
        ({"derived": {"product": "year(a)"}}, "not a date"),
        ({"derived": {"label": "a"}}, "cannot be converted"),
        ({"derived": {"product": "sum(a, per='entity')"}}, "no entities"),
        ({"derived": {"product": "orders.total"}}, "references no other log"),
        ({"derived": {"product": "product"}}, "reads the column that it computes"),
        ({"derived": {"product": "a / 0"}}, "null in every row"),
        ({"derived": {"limit": "a"}}, "can vary within a subject"),
        ({"derived": {"product": "a * b", "a": "product / b"}}, "from each other"),
        ({"derived": {"product": "a * b"}, "time": "product"}, "another hint names the column"),
        ({"derived": {"product": "a * b"}, "key_columns": ["b"]}, "'b' is a key"),
    ],
)
def test_invalid_hint(log, hints, message):
    with pytest.raises(InputError, match=message):
        fit_columns(log, **hints)


@pytest.mark.parametrize(
    ("data_type", "limit"),
    [
        (pa.int8(), 127),
        (pa.int64(), 2**63 - 1024),
        (pa.decimal128(4, 2), Decimal("99.99")),
        (pa.decimal128(38, 10), Decimal("9" * 28 + "." + "9" * 10)),
        (pa.float32(), float(np.finfo(np.float32).max)),
    ],
)
def test_result_is_clipped_to_its_type(log, rng, data_type, limit):
    products = log.child["product"].combine_chunks().cast(pa.string()).cast(data_type)
    columns = fit_columns(build_log({"a": log.child["a"], "b": log.child["b"], "product": products}))
    assert restore_child(columns, {"a": [1e30, 3], "b": [1e30, 2]}, rng)["product"].to_pylist() == [limit, 6]


def test_time_is_clipped_to_the_calendar(rng):
    days = sample_times(rng).astype("datetime64[D]")
    columns = fit_columns(build_log({"start": days, "end": days + np.timedelta64(30, "D")}))
    assert restore_child(columns, {"start": [date(9999, 12, 20)]}, rng)["end"].to_pylist() == [date(9999, 12, 31)]


def test_division_by_zero_gives_no_null_in_a_column_without_nulls(rng):
    a, b = sample_amounts(rng), sample_amounts(rng)
    columns = fit_columns(build_log({"a": a, "b": b, "ratio": a / b}))
    assert restore_child(columns, {"a": [1.0, 6.0], "b": [0.0, 3.0]}, rng)["ratio"].to_pylist() == [2, 2]


def test_entity_shares_its_sampled_exception(rng):
    entities, amounts = np.unique(SUBJECTS * 2 + np.arange(ROW_COUNT) % 2, return_inverse=True)[1], sample_amounts(rng)
    totals = (np.bincount(entities, amounts) * (rng.random(entities.max() + 1) < 0.8))[entities]
    columns = fit_columns(build_log({"amount": amounts, "total": totals}, entity_indices=entities))
    child = {"amount": [1.0, 2.0, 3.0, 4.0], "total#exception": [0, np.nan, np.nan, 0]}
    log = build_log(child, row_counts=np.array([4]), entity_indices=np.array([0, 0, 1, 1]))
    assert columns.restore(log, None, rng).child["total"].to_pylist() == [0, 0, 7, 7]


def test_log_without_sampled_child_columns_and_log_without_rows(rng):
    numbers = np.arange(ROW_COUNT) - np.searchsorted(SUBJECTS, SUBJECTS) + 1
    log = build_log({"number": numbers}, {"count": np.bincount(SUBJECTS, minlength=SUBJECT_COUNT)})
    columns = fit_columns(log, derived={"number": "row_number()", "count": "count()"})
    assert_round_trip(columns, log)
    empty_log = replace(columns.remove(log, None), row_counts=np.zeros(3, int))
    restored = columns.restore(empty_log, None, rng)
    assert (restored.parent.to_pydict(), restored.child.to_pydict()) == ({"count": [None] * 3}, {"number": []})


def test_stored_model_keeps_formulas_and_exception_rate(rng):
    times, prices, units = np.sort(sample_times(rng)), sample_amounts(rng), rng.integers(1, 6, ROW_COUNT)
    charges = np.where(rng.random(ROW_COUNT) < 0.8, prices * units, 0)
    totals = np.cumsum(charges) - (np.cumsum(charges) - charges)[np.searchsorted(SUBJECTS, SUBJECTS)]
    balances = sample_amounts(rng, 900, SUBJECT_COUNT)[SUBJECTS] - totals
    log = build_log({"time": times, "price": prices, "units": units, "charge": charges, "balance": balances})
    model = TrainedModel.from_bytes(train_model({"a": log}, TrainingOptions(steps=60)).to_bytes())
    sampled = model.sample(500, SamplingOptions())["a"]
    assert (sampled.child.schema, sampled.parent.num_columns) == (log.child.schema, 0)
    rows = sampled.child.to_pandas().assign(subject=np.repeat(np.arange(500), sampled.row_counts))
    is_regular = np.isclose(rows.charge, rows.price * rows.units)
    assert is_regular.mean() == pytest.approx(0.8, abs=0.06)
    assert (rows.charge[~is_regular] == 0).all()
    changes = rows.sort_values("time", kind="stable").groupby("subject").balance.diff().dropna()
    np.testing.assert_allclose(changes, -rows.charge[changes.index], atol=1e-6)


def shuffle_column(log, name, rng):
    shuffled = log.child[name].take(rng.permutation(ROW_COUNT))
    return replace(log, child=log.child.drop_columns(name).append_column(name, shuffled))


def test_difference_stays_non_negative(rng):
    gross = sample_amounts(rng)
    discounts = (gross * rng.uniform(-0.3, 0.6, ROW_COUNT).clip(min=0)).round(2)
    log = build_log({"gross": gross, "discount": discounts, "net": gross - discounts})
    columns = fit_columns(log, derived={"net": "gross - discount"})
    sampled_log = shuffle_column(columns.remove(log, None), "discount", rng)
    is_valid = sampled_log.child["discount"].to_numpy() <= gross
    rows = columns.restore(sampled_log, None, rng).child.to_pandas()
    assert is_valid.mean() < 0.95
    assert rows.net.min() >= 0
    np.testing.assert_allclose(rows.net, gross - rows.discount, atol=1e-9)
    np.testing.assert_array_equal(rows.discount[is_valid], sampled_log.child["discount"].to_numpy()[is_valid])


@pytest.mark.parametrize("max_opening", [0, 50])
def test_running_total_stays_non_negative(rng, max_opening):
    stocks, is_first = rng.integers(0, 40, ROW_COUNT), np.diff(SUBJECTS, prepend=-1) > 0
    moves = stocks - np.where(is_first, rng.integers(0, max_opening + 1, ROW_COUNT), np.roll(stocks, 1))
    log = build_log({"time": np.sort(sample_times(rng)), "move": moves, "stock": stocks})
    columns = fit_columns(log)
    assert_round_trip(columns, log)
    rows = columns.restore(shuffle_column(columns.remove(log, None), "move", rng), None, rng).child.to_pandas()
    assert rows.stock.min() >= 0
    np.testing.assert_array_equal(rows.stock.diff()[~is_first], rows.move[~is_first])


def test_sampled_column_stays_below_a_derived_column(rng):
    prices, units = sample_amounts(rng), rng.integers(1, 6, ROW_COUNT)
    paid = (prices * units * rng.uniform(-0.1, 1, ROW_COUNT).clip(min=0)).round(2)
    child = {"price": prices, "units": units, "total": prices * units, "paid": paid, "other": sample_amounts(rng)}
    log = build_log(child)
    columns = fit_columns(log)
    assert [rule.description for rule in columns.summarize(log, None)] == ["total = price * units, paid <= total"]
    assert_round_trip(columns, log)
    rows = columns.restore(shuffle_column(columns.remove(log, None), "paid", rng), None, rng).child.to_pandas()
    assert (rows.paid <= rows.total).all()
    assert not fit_columns(log, inequalities=[]).columns[0].bounded_columns
