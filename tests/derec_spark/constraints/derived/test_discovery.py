from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.derived_logs import (
    ROW_COUNT,
    ROW_COUNTS,
    SUBJECT_COUNT,
    SUBJECTS,
    build_log,
    discover_formulas,
    fit_columns,
    get_formulas,
    sample_amounts,
    sample_times,
)

ENTITIES = np.unique(SUBJECTS * 3 + np.random.default_rng(1).integers(0, 3, ROW_COUNT), return_inverse=True)[1]
ENTITY_COUNT = ENTITIES.max() + 1


@pytest.fixture
def rng():
    return np.random.default_rng(2)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "price": sample_amounts(rng),
            "fee": sample_amounts(rng, 3),
            "units": rng.geometric(0.4, ROW_COUNT),
            "percent": rng.choice([0, 0, 5, 10, 25], ROW_COUNT),
            "size": rng.integers(50, 5000, ROW_COUNT),
            "ratio": rng.uniform(1.4, 2.1, ROW_COUNT).round(2),
        }
    )


def accumulate(values, order, groups=SUBJECTS):
    return pd.Series(values).iloc[order].groupby(groups[order]).cumsum().sort_index().to_numpy()


@pytest.mark.parametrize(
    "compute",
    [
        lambda t: t.price + t.fee,
        lambda t: t.price * t.units,
        lambda t: (t.price * t.ratio).round(2),
        lambda t: t.price / t["size"],
        lambda t: (100 * t.fee / t.price).round(1),
        lambda t: (t["size"] / t.ratio**2).round(1),
        lambda t: (t.price * 0.0825).round(2),
        lambda t: (t.price * 0.029 + 0.3).round(2),
        lambda t: np.floor(t.price / 2.5).astype(int),
        lambda t: (t["size"] + 2) // 7,
        lambda t: np.ceil(t["size"] / 60),
        lambda t: t["size"] * 1024,
        lambda t: (t.price * t.units * (1 - t.percent / 100)).round(2),
        lambda t: t.price * t.units + t.fee,
        lambda t: (t.price * t.percent / 100).round(2),
        lambda t: t.price + t.fee + t.units + t["size"] - t.ratio,
        lambda t: (0.3 * t.price + 0.7 * t.fee).round(2),
        lambda t: ((t.price - t.fee) / t.price).round(4),
    ],
)
def test_arithmetic_formula_is_exact(frame, compute):
    log = build_log(frame.assign(result=compute(frame)))
    columns = fit_columns(log)
    [(name, formula)] = get_formulas(columns, log).items()
    assert name == "result"
    assert not formula.startswith("mostly")
    restored = columns.restore(columns.remove(log, None), None, np.random.default_rng(0)).child["result"]
    assert np.isclose(restored.to_numpy(), compute(frame), rtol=1e-9).mean() > 0.98


def test_decimals_keep_rounding_half_up(rng):
    prices = [Decimal(int(cents)).scaleb(-2) for cents in rng.integers(1, 9000, ROW_COUNT)]
    taxes = [(price * Decimal("0.25")).quantize(Decimal("0.01"), ROUND_HALF_UP) for price in prices]
    columns = {"net": prices, "tax": taxes, "gross": np.add(prices, taxes)}
    log = build_log({name: pa.array(list(values), pa.decimal128(38, 18)) for name, values in columns.items()})
    formulas = discover_formulas(log)
    assert formulas["tax"] == "round_half_up(net / 4, 2)"
    assert formulas["gross"] in ("net + tax", "tax + net")


def test_float32_and_quoted_names(frame):
    columns = {"unit price": frame.price, "class": frame.units, "line.total": frame.price * frame.units}
    formulas = discover_formulas(build_log({name: values.astype("float32") for name, values in columns.items()}))
    assert formulas == {"line.total": "round(column('unit price') * column('class'), 2)"}


def test_chain_computes_difference_of_derived_product(frame):
    gross = frame.price * frame.units
    discount = (gross * np.random.default_rng(0).uniform(0, 0.3, ROW_COUNT)).round(2)
    formulas = discover_formulas(build_log(frame.assign(net=gross - discount, discount=discount, gross=gross)))
    assert formulas.keys() == {"gross", "net"}
    assert formulas["net"] == "gross - discount"


def test_copy_has_no_unnecessary_operand(frame):
    log = build_log(frame.assign(copy=frame.price, rebate=np.where(SUBJECTS[0] == SUBJECTS, 0.0, np.nan)))
    assert discover_formulas(log) == {"price": "copy"}


def test_column_with_both_signs_is_computed(rng):
    revenue, cost = sample_amounts(rng), sample_amounts(rng)
    log = build_log({"revenue": revenue, "cost": cost, "profit": revenue - cost})
    assert discover_formulas(log) == {"profit": "revenue - cost"}


def test_precise_ratio_is_computed_instead_of_its_numerator(rng):
    views = rng.integers(100, 2000, ROW_COUNT)
    clicks = rng.binomial(views, 0.04)
    log = build_log({"clicks": clicks, "rate": (clicks / views).round(5), "views": views})
    assert discover_formulas(log) == {"rate": "round(clicks / views, 5)"}


@pytest.mark.parametrize("counts_as_zero", [False, True])
def test_null_operand(frame, rng, counts_as_zero):
    fee = frame.fee.where(rng.random(ROW_COUNT) < 0.6)
    total = frame.price + (fee.fillna(0) if counts_as_zero else fee)
    formulas = discover_formulas(build_log({"price": frame.price, "fee": fee, "total": total}))
    assert set(formulas["total"].split(" + ")) == {"price", "coalesce(fee, 0)" if counts_as_zero else "fee"}


@pytest.mark.parametrize(
    ("compute_exception", "form"),
    [(lambda total, noise: 0, "value"), (lambda total, noise: total * noise, "ratio"), (np.add, "difference")],
)
def test_formula_with_exceptions(frame, rng, compute_exception, form):
    total, is_exception = frame.price * frame.units, rng.random(ROW_COUNT) < 0.2
    total = total.where(~is_exception, np.round(compute_exception(total, rng.uniform(0.5, 0.9, ROW_COUNT)), 2))
    log = build_log(frame.assign(total=total.where(rng.random(ROW_COUNT) < 0.9)))
    assert discover_formulas(log)["total"].startswith("mostly(")
    columns = fit_columns(log)
    [column], [summary] = columns.columns, columns.summarize(log, None)
    assert (column.exception_form, list(column.helpers)) == (form, ["exception", "is_null"])
    assert summary.fraction == pytest.approx(0.8, abs=0.04)


def test_exceptions_of_four_subjects_leave_no_trace(frame):
    clean_log = build_log(frame.assign(total=frame.price + frame.fee))
    log = build_log(frame.assign(total=np.where(np.isin(SUBJECTS, SUBJECTS[::200][:4]), 1e6, frame.price + frame.fee)))
    [column], [summary] = fit_columns(log).columns, fit_columns(log).summarize(log, None)
    assert (column.name, column.helpers, summary.fraction) == ("total", {}, 1.0)
    assert set(column.operands) == set(fit_columns(clean_log).columns[0].operands)
    assert fit_columns(log, derived=summary.value).columns == [column]


@pytest.mark.parametrize("time_zone", [None, "UTC", "America/Chicago"])
def test_date_parts(rng, time_zone):
    times = pd.Series(sample_times(rng))
    times = times.dt.tz_localize("UTC").dt.tz_convert(time_zone) if time_zone else times
    parts = {
        "day_of_week": (times.dt.day_of_week + 1) % 7 + 1,
        "hour": times.dt.hour.astype("int8"),
        "year": times.dt.year,
        "week": times.dt.isocalendar().week.astype(int),
        "date_key": times.dt.strftime("%Y%m%d").astype(int),
        "study_week": (times.dt.tz_localize(None) - pd.Timestamp("2022-12-28")).dt.days // 7 + 1,
        "date": times.dt.date,
        "midnight": times.dt.normalize(),
        "month_name": times.dt.month_name(),
        "is_weekend": times.dt.day_of_week >= 5,
    }
    assert discover_formulas(build_log({**parts, "time": times})).keys() == parts.keys()


@pytest.mark.parametrize(
    "convert",
    [lambda times: times.dt.strftime("%Y-%m-%d %H:%M:%S"), lambda times: times.astype("datetime64[ms]").astype(int)],
)
def test_times_as_text_or_unix_time(rng, convert):
    start, minutes = pd.Series(sample_times(rng)), rng.integers(1, 900, ROW_COUNT)
    end = start + pd.to_timedelta(minutes, "min")
    child = {"start": convert(start), "end": convert(end), "minutes": minutes, "month": start.dt.month}
    assert discover_formulas(build_log(child)).keys() == {"minutes", "month"}


def test_durations_and_ages(rng):
    start = pd.Series(sample_times(rng))
    end = (start + pd.to_timedelta(rng.integers(600, 10**6, ROW_COUNT), "s")).where(rng.random(ROW_COUNT) < 0.9)
    birth = pd.Series(sample_times(rng, SUBJECT_COUNT, 20_000)).dt.normalize() - pd.DateOffset(years=80)
    row_birth = birth[SUBJECTS].reset_index(drop=True)
    age = start.dt.year - row_birth.dt.year - (start.dt.strftime("%m%d") < row_birth.dt.strftime("%m%d"))
    child = {
        "start": start,
        "end": end,
        "hours": ((end - start) / pd.Timedelta(hours=1)).round(1),
        "nights": (end.dt.normalize() - start.dt.normalize()).dt.days,
        "due": (start + pd.Timedelta(days=30)).dt.date,
        "renewal": start + pd.DateOffset(months=3),
        "age": age,
        "band": np.select([age < 40, age < 65], ["young", "middle"], "senior"),
    }
    assert discover_formulas(build_log(child, {"birth": birth.dt.date, "birth_year": birth.dt.year})) == {
        "hours": "round(hours_between(start, end), 1)",
        "nights": "days_between(date(start), date(end))",
        "due": "add_days(date(start), 30)",
        "renewal": "add_months(start, 3)",
        "age": "years_between(birth, start)",
        "band": "step(age, [40, 65], ['young', 'middle', 'senior'])",
        "birth_year": "year(birth)",
    }


def test_duration_since_previous_row(rng):
    times = pd.Series(sample_times(rng)).dt.normalize()
    gaps = times.sort_values(kind="stable").groupby(pd.Series(SUBJECTS)).diff().dt.days.sort_index()
    formulas = discover_formulas(build_log({"day": times.dt.date, "gap": gaps}))
    assert formulas == {"gap": "days_between(previous(day, order_by=day), day)"}


def test_row_numbers(rng):
    times = sample_times(rng, ENTITY_COUNT)[ENTITIES]
    child = {
        "time": times,
        "event": accumulate(np.ones(ROW_COUNT, int), np.lexsort([rng.random(ROW_COUNT), times])) - 1,
        "line": accumulate(np.ones(ROW_COUNT, int), np.arange(ROW_COUNT), ENTITIES),
        "visit": pd.Series(times).groupby(SUBJECTS).rank(method="dense").astype("int16"),
    }
    log = build_log(child, entity_indices=ENTITIES)
    assert get_formulas(fit_columns(log), log) == {
        "event": "row_number(per='subject', order_by=time) - 1",
        "line": "row_number(per='entity')",
        "visit": "entity_number(per='subject', order_by=time)",
    }


def test_row_number_that_orders_the_rows_is_sampled_and_renumbered(rng):
    order, amounts = rng.permutation(ROW_COUNT), sample_amounts(rng)
    log = build_log({"n": accumulate(np.ones(ROW_COUNT, int), order), "x": amounts, "y": accumulate(amounts, order)})
    assert discover_formulas(log) == {
        "n": "row_number(per='subject', order_by=n)",
        "y": "running_sum(x, per='subject', order_by=n)",
    }
    columns = fit_columns(log)
    assert columns.remove(log, None).child.column_names == ["n", "x"]
    sampled_log = build_log({"n": [5, 2, 2], "x": [1.0, 2.0, 4.0]}, row_counts=np.array([3]))
    assert columns.restore(sampled_log, None, rng).child.to_pydict() == {"x": [1, 2, 4], "n": [3, 1, 2], "y": [7, 2, 6]}


def test_totals_and_counts(frame, rng):
    shipping, times = sample_amounts(rng, 2, ENTITY_COUNT)[ENTITIES], sample_times(rng)
    child = frame[["price", "units"]].assign(time=times, shipping=shipping)
    child["order_total"] = child.price.groupby(ENTITIES).transform("sum") + shipping
    child["order_value"] = (child.price * child.units).groupby(ENTITIES).transform("sum")
    child["line_count"] = np.bincount(ENTITIES)[ENTITIES]
    groups = child.assign(entity=ENTITIES).groupby(SUBJECTS)
    parent = {
        "unit_count": groups.units.sum(),
        "order_count": groups.entity.nunique(),
        "max_price": groups.price.max(),
        "first_time": groups.time.min(),
    }
    parent = {name: values.reindex(range(SUBJECT_COUNT)) for name, values in parent.items()}
    formulas = discover_formulas(build_log(child, parent, entity_indices=ENTITIES))
    assert set(formulas.pop("order_total").split(" + ")) == {"shipping", "sum(price, per='entity')"}
    assert formulas == {
        "order_value": "sum(price * units, per='entity')",
        "line_count": "count(per='entity')",
        "unit_count": "sum(units, per='subject')",
        "order_count": "entity_count()",
        "max_price": "max(price, per='subject')",
        "first_time": "min(time, per='subject')",
    }


@pytest.mark.parametrize(
    ("opening", "expected"),
    [("zero", "{}"), ("constant", "{} + 500"), ("column", "deposit + {}"), ("hidden", "opening(per='subject') + {}")],
)
def test_running_total_openings(rng, opening, expected):
    times, amounts = sample_times(rng), sample_amounts(rng) - 40
    deposits, hidden = 500 + sample_amounts(rng, 500, SUBJECT_COUNT), sample_amounts(rng, 500, SUBJECT_COUNT)
    openings = {"zero": 0, "constant": 500, "column": deposits[SUBJECTS], "hidden": hidden[SUBJECTS]}[opening]
    child = {"time": times, "amount": amounts, "balance": openings + accumulate(amounts, np.argsort(times))}
    formulas = discover_formulas(build_log(child, {"deposit": deposits}))
    assert formulas == {"balance": expected.format("running_sum(amount, per='subject', order_by=time)")}


@pytest.mark.parametrize("ledger", ["signed", "two columns", "category", "before"])
def test_running_total_with_tied_dates_in_arbitrary_order(rng, ledger):
    dates, is_debit = sample_times(rng, day_count=8).astype("datetime64[D]"), rng.random(ROW_COUNT) < 0.5
    amounts = rng.integers(1, 12, ROW_COUNT) * 5
    changes = np.where(is_debit, -amounts, amounts)
    balances = rng.integers(0, 900, SUBJECT_COUNT)[SUBJECTS] + accumulate(
        changes, np.lexsort([rng.random(ROW_COUNT), dates])
    )
    child = {
        "signed": {"change": changes, "balance": balances},
        "before": {"change": changes, "balance": balances - changes},
        "two columns": {
            "credit": amounts * ~is_debit,
            "debit": np.where(is_debit, amounts, np.nan),
            "balance": balances,
        },
        "category": {"amount": amounts, "type": np.where(is_debit, "out", "in"), "balance": balances},
    }[ledger]
    [column] = fit_columns(build_log({"date": dates, **child})).columns
    assert (column.name, list(column.helpers)) == ("balance", ["opening"])
    assert set(column.operands) == {"date", *child} - {"balance"}


def build_referencing_logs(rng, reference_rate=1.0):
    """Return a log of order lines, and for each row of a second log a referenced order of its subject, or -1."""
    prices = sample_amounts(rng)
    orders = {
        "price": prices,
        "total": np.bincount(ENTITIES, prices).round(2)[ENTITIES],
        "city": rng.choice(list("abcdefgh"), ENTITY_COUNT)[ENTITIES],
        "time": sample_times(rng, ENTITY_COUNT)[ENTITIES],
    }
    return orders, np.where(rng.random(ROW_COUNT) < reference_rate, ENTITIES, -1)


def test_referenced_columns(rng):
    orders, references = build_referencing_logs(rng, 0.8)
    is_linked, delays = references >= 0, rng.integers(0, 40, ROW_COUNT)
    child = {
        "paid_at": orders["time"] + delays.astype("timedelta64[D]"),
        "amount": np.where(is_linked, orders["total"], sample_amounts(rng)),
        "town": np.where(is_linked, orders["city"], None),
        "delay": np.where(is_linked, delays, np.nan),
        "line_count": np.where(is_linked, np.bincount(ENTITIES)[ENTITIES], np.nan),
    }
    log, referenced_log = build_log(child, referenced_entities=references), build_log(orders, entity_indices=ENTITIES)
    assert discover_formulas(log, referenced_log) == {
        "amount": "orders.total",
        "town": "orders.city",
        "delay": "days_between(orders.time, paid_at)",
        "line_count": "referenced(count(per='entity'))",
    }


def test_total_wins_over_copy(rng):
    orders, references = build_referencing_logs(rng)
    log = build_log(
        {"part": orders["price"], "amount": orders["total"]}, entity_indices=ENTITIES, referenced_entities=references
    )
    formulas = discover_formulas(log, build_log(orders, entity_indices=ENTITIES))
    assert formulas == {"amount": "sum(part, per='entity')"}


def test_keys_and_hinted_columns_are_not_removed(frame):
    log = build_log(frame.assign(total=frame.price * frame.units))
    assert discover_formulas(log, key_columns=["units"]) == {}
    assert "total" not in discover_formulas(log, inequalities=[("price", "total")])
    assert "total" not in discover_formulas(log, kinds={"total": "number"})
    assert discover_formulas(log, derived={}) == {}


@pytest.mark.parametrize("subject_count", [14, 40, SUBJECT_COUNT])
def test_independent_columns_give_no_formula(rng, subject_count):
    row_counts = ROW_COUNTS[:subject_count]
    samplers = [
        lambda size: rng.integers(0, 2, size),
        lambda size: rng.integers(1, 6, size),
        lambda size: rng.geometric(0.5, size),
        lambda size: rng.poisson(8, size),
        lambda size: np.where(rng.random(size) < 0.05, sample_amounts(rng, size=size), 0),
        lambda size: np.where(rng.random(size) < 0.7, np.nan, rng.integers(0, 9, size)),
        lambda size: sample_amounts(rng, size=size),
        lambda size: sample_times(rng, size, 3).astype("datetime64[D]"),
        lambda size: rng.random(size) < 0.3,
    ]
    child = {f"c{index}": sample(row_counts.sum()) for index, sample in enumerate(samplers * 2)}
    parent = {f"p{index}": sample(subject_count) for index, sample in enumerate(samplers)}
    assert not fit_columns(build_log(child, parent, row_counts, entity_indices=ENTITIES[: row_counts.sum()])).columns


def test_noisy_relation_and_codes_are_left_to_the_model(rng):
    x, products = rng.integers(0, 3000, ROW_COUNT), rng.integers(0, 60, ROW_COUNT)
    child = {
        "x": x,
        "y": np.rint(x / 50 + rng.normal(0, 0.4, ROW_COUNT)),
        "product": products,
        "brand": products % 45 + 7,
    }
    assert not fit_columns(build_log(child)).columns


def test_result_is_independent_of_row_order(frame, rng):
    times = sample_times(rng, day_count=20).astype("datetime64[D]")
    total = np.where(rng.random(ROW_COUNT) < 0.6, frame.price + frame.fee, 1)
    log = build_log(frame.assign(time=times, total=total, balance=accumulate(frame.fee, np.argsort(times))))
    shuffled_log = replace(log, child=log.child.take(np.lexsort([rng.random(ROW_COUNT), SUBJECTS])))
    assert len(fit_columns(log).columns) == 2
    assert fit_columns(shuffled_log) == fit_columns(log)


def test_formula_is_found_among_many_columns(rng):
    child = {f"c{index}": sample_amounts(rng) for index in range(100)}
    formulas = discover_formulas(build_log(child | {"c50": child["c3"] + child["c97"]}))
    assert formulas in ({"c50": "c3 + c97"}, {"c50": "c97 + c3"})
