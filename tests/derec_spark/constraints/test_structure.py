"""Discovery of entities and foreign keys. tests/derec_spark/synthesizers/joint/test_relations.py samples them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from derec_spark.config.hints import Hints
from derec_spark.constraints.structure import BatchStructure
from simpro_spark.errors import InputError
from tests.support.order_logs import SUBJECT_COUNT, generate_order_lines, generate_shipments, to_batch

LINES = generate_order_lines(np.random.default_rng(0))
SHIPMENTS = generate_shipments(LINES, np.random.default_rng(1))


def fit_structure(hints=None, **tables):
    return BatchStructure.fit(to_batch(**tables), hints or {}).logs


@pytest.mark.parametrize(
    ("lines", "expected_key"),
    [
        (LINES, "order"),
        (LINES.assign(order="PO-" + LINES.order.astype(str)), "order"),
        (LINES.assign(order=LINES.order.astype(float).where(LINES.order % 10 > 0)), "order"),
        (LINES.drop(columns="order"), "ordered_at"),
        (
            LINES.drop(columns="order").assign(ordered_at=LINES.ordered_at.dt.strftime("%Y-%m-%d %H:%M:%S")),
            "ordered_at",
        ),
        (
            LINES.drop(columns="ordered_at").assign(order=LINES.groupby("subject").order.rank("dense").astype(int)),
            "order",
        ),
    ],
    ids=["integer", "text", "nullable", "timestamp", "text timestamp", "counter"],
)
def test_an_entity_is_found_with_its_constant_columns(lines, expected_key):
    entity = fit_structure(a=lines)["a"].entity
    assert entity.key == expected_key
    assert "channel" in entity.columns
    assert "item" not in entity.columns


def test_exceptions_in_fewer_than_five_subjects_do_not_remove_an_entity_column():
    is_exception = (LINES.subject < 4) & LINES.order.duplicated()
    assert (
        "channel" in fit_structure(a=LINES.assign(channel=LINES.channel.mask(is_exception, "fax")))["a"].entity.columns
    )


def test_an_identifier_that_recurs_over_time_is_not_an_entity():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(SUBJECT_COUNT), 12)
    devices = [
        f"device-{subject}-{index}" for subject, index in zip(subjects, rng.integers(0, 2, len(subjects)), strict=True)
    ]
    times = pd.to_datetime(rng.integers(10**9, 2 * 10**9, len(subjects)), unit="s")
    assert fit_structure(a=pd.DataFrame({"subject": subjects, "device": devices, "at": times}))["a"].entity is None


def test_the_referenced_log_is_sampled_first_whatever_the_names_and_types():
    structure = fit_structure(b=SHIPMENTS.assign(shipped_order=SHIPMENTS.shipped_order.astype(str)), a=LINES)
    foreign_key = structure["b"].foreign_key
    assert list(structure) == ["a", "b"]
    assert (foreign_key.column, foreign_key.referenced_column) == ("shipped_order", "order")


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000), subject_count=st.integers(20, SUBJECT_COUNT))
def test_independent_columns_and_unrelated_serial_ids_give_no_structure(seed, subject_count):
    rng = np.random.default_rng(seed)

    def generate_log():
        subjects = np.repeat(np.arange(subject_count), rng.integers(1, 9, subject_count))
        columns = {f"c{size}": rng.integers(0, size, len(subjects)) for size in (2, 5, 50, 10**4)}
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 30, len(subjects)), "D")
        return pd.DataFrame({"subject": subjects, "id": rng.permutation(len(subjects)), "day": days, **columns})

    structure = BatchStructure.fit(to_batch(subject_count, a=generate_log(), b=generate_log()), {})
    assert [(log.entity, log.foreign_key) for log in structure.logs.values()] == [(None, None)] * 2


def test_hints_turn_the_structure_off_or_declare_it():
    structure = fit_structure({name: Hints(entity="", references={}) for name in "ab"}, a=LINES, b=SHIPMENTS)
    assert [(log.entity, log.foreign_key) for log in structure.values()] == [(None, None)] * 2
    assert fit_structure({"a": Hints(entity="item")}, a=LINES)["a"].entity.key == "item"
    hints = {"b": Hints(references={}, aligned={"shipped_order": "a.order"})}
    assert fit_structure(hints, a=LINES, b=SHIPMENTS)["b"].foreign_key.column == "shipped_order"


def test_a_declared_reference_that_the_data_contradicts_is_rejected_with_the_row_count():
    shipments = SHIPMENTS.assign(shipped_order=SHIPMENTS.shipped_order + 10**6)
    with pytest.raises(InputError, match=f"{len(shipments):,} rows"):
        fit_structure({"b": Hints(references={"shipped_order": "a.order"})}, a=LINES, b=shipments)
