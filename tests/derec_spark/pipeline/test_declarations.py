"""Tests the validation of the hints against a log, especially of `formulas` and `checks`."""

import logging
from decimal import Decimal

import pytest
from pyspark.logger import PySparkLogger

from derec_spark.config.sections import LogHints
from derec_spark.io.validation import validate_hints
from derec_spark.pipeline.declarations import RowDeclarations
from simpro_spark.data.logs import prepare_logs
from simpro_spark.errors import InputError


@pytest.fixture(scope="module")
def log(spark):
    rows = [
        (1, 2, 0.1, 0.30000001, Decimal("0.20"), "secret", [1]),
        (1, 4, 0.2, 0.6, Decimal("0.80"), "secret", [2]),
        (2, None, 0.7, 2.1, None, None, None),
        (None, -1, 0.0, 5.0, None, None, None),
    ]
    schema = "user int, log int, `unit.price` double, value float, total decimal(6, 2), note string, tags array<int>"
    return prepare_logs({"a": spark.createDataFrame(rows, schema)}, "user")["a"]


def parse_declarations(log, formulas=None, checks=()):
    return RowDeclarations.parse(log.rows.sparkSession, "a", list(log.fields.values()), formulas or {}, checks)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("log >", "PARSE_SYNTAX_ERROR"),
        ("true; SELECT 1", "PARSE_SYNTAX_ERROR"),
        ("log > 0) OR (true", "PARSE_SYNTAX_ERROR"),
        ("missing > 0", "UNRESOLVED_COLUMN"),
        ("log + 1", "must be boolean"),
        *(
            (sql, "must be deterministic")
            for sql in [
                "rand(1) < 2",
                "max(log) > 0",
                "row_number() OVER (ORDER BY log) > 0",
                "log > (SELECT 0)",
                "log IN (SELECT 2)",
                "EXISTS (SELECT 1)",
                "explode(array(true))",
                "year(current_date) > log",
                "unix_timestamp() > log",
                "hash(*) != log",
            ]
        ),
    ],
)
def test_invalid_check_raises(log, sql, message):
    with pytest.raises(InputError, match=f"Entry 2 in `checks` of log a is invalid.*{message}"):
        parse_declarations(log, checks=["true", sql])


@pytest.mark.parametrize(
    ("formulas", "message"),
    [({"log": "total", "total": "log"}, "has the cycle"), ({"log": "tags"}, "array<int> cannot be cast")],
)
def test_invalid_formula_raises(log, formulas, message):
    with pytest.raises(InputError, match=message):
        parse_declarations(log, formulas)


def test_real_rows_satisfy_declarations_despite_nulls_rounding_and_rows_without_subject(log):
    declarations = parse_declarations(
        log,
        {"total": "LOG * value / 3", "value": "3 * `unit.price`"},
        ["log > 0 AND note != 'tags'", "exists(tags, total -> total > 0)"],
    )
    declarations.validate_real_rows(log)
    assert list(declarations.formulas) == ["value", "total"]
    assert [check.inputs for check in declarations.check_expressions] == [["log", "note"], ["tags"]]
    assert declarations.list_sampled_inputs(declarations.formula_expressions["total"]) == {"log", "unit.price"}


@pytest.mark.parametrize(
    ("formulas", "checks", "message"),
    [
        ({}, ["log > 0", "note != 'secret'"], "Entry 2 in `checks` of log a is violated by 2 real rows"),
        ({"value": "3.001 * `unit.price`"}, [], "value in `formulas` of log a is violated by 3 real rows"),
        ({"log": "20 * `unit.price`"}, [], "violated by 1 real rows"),
        ({}, ["int(note) > 0"], "fails with CAST_INVALID_INPUT on a real row"),
    ],
)
def test_contradicted_declaration_raises_without_data_values(log, formulas, checks, message, caplog):
    logger = PySparkLogger.getLogger("SQLQueryContextLogger")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.ERROR), pytest.raises(InputError, match=message) as error_info:
            parse_declarations(log, formulas, checks).validate_real_rows(log)
    finally:
        logger.removeHandler(caplog.handler)
    assert "secret" not in f"{error_info.value} {error_info.value.__cause__} {caplog.text}"


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"unique": [["log", "nope"]]}, "no column 'nope'"),
        ({"formulas": {"user": "1"}}, "no column 'user' besides its subject"),
        ({"references": {"log": "b.key"}}, "no table 'b'"),
        ({"references": {"log": "a.total"}}, "Name another log's column"),
        ({"formulas": {"log": "1"}, "entity": "log"}, "Remove it from one of the hints"),
    ],
)
def test_invalid_column_name_raises(log, hints, message):
    with pytest.raises(InputError, match=message):
        validate_hints({"a": LogHints.parse(hints)}, {"a": log})
