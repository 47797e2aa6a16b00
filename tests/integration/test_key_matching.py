"""Test `key_matching`, which links subject keys that differ only in case, whitespace or zero padding."""

import pandas as pd
import pytest

import derec_spark
from derec_spark.cli.options import parse_command
from derec_spark.config.commands import RunCommand, RunSettings
from derec_spark.config.limits import MAX_CELL_BYTES
from derec_spark.io.key_matching import reject_inexact_matches
from derec_spark.io.staging import StagingArea
from derec_spark.io.validation import prepare_validated_logs
from derec_spark.pipeline import workflows
from simpro_spark.errors import InputError
from tests.support import shop_logs

EMAIL = "concat('user', id, '@example.com')"


def build_tables(spark, *key_expressions):
    return {
        name: spark.range(500, 600, numPartitions=1).selectExpr(f"{key} AS user", "id % 2 AS x")
        for name, key in zip("abc", key_expressions, strict=False)
    }


def count_shared_subjects(tables, **settings):
    context = workflows.build_context(tables, RunSettings(subject="user", **settings), StagingArea(), default_seed=0)
    return context.subject_counts.compute_size("ab").subject_count


@pytest.mark.parametrize(
    ("key_a", "key_b", "variant_b"),
    [
        (EMAIL, EMAIL, f"initcap({EMAIL})"),
        (EMAIL, EMAIL, f"concat({EMAIL}, ' ')"),
        ("id", "string(id)", "concat('0', id)"),
        ("double(id)", "string(id)", "concat(id, '.00')"),
        ("concat('C', id)", "concat('C', id)", "concat('C00', id)"),
    ],
)
def test_inexact_matches_require_the_option(spark, key_a, key_b, variant_b):
    tables = build_tables(spark, key_a, f"if(id < 540, {variant_b}, {key_b})")
    with pytest.raises(InputError, match=r"^40 keys .* 60 match exactly.* --key-matching normalized .* exact"):
        count_shared_subjects(tables)
    assert count_shared_subjects(tables, key_matching="exact") == 60
    assert count_shared_subjects(tables, key_matching="normalized") == 100


def test_a_few_inexact_matches_are_tolerated(spark):
    assert count_shared_subjects(build_tables(spark, EMAIL, f"if(id < 502, upper({EMAIL}), {EMAIL})")) == 98


def test_every_pair_of_logs_is_checked(spark):
    with pytest.raises(InputError, match="100 keys of table a match a key of table c"):
        count_shared_subjects(build_tables(spark, EMAIL, EMAIL, f"upper({EMAIL})"))


def test_normalization_keeps_fractional_keys_distinct(spark):
    tables = build_tables(spark, "concat('1.', id)", "concat('1.', if(id < 520, '0', ''), id, if(id < 580, '', '0'))")
    assert count_shared_subjects(tables, key_matching="normalized") == 60


def test_numeric_keys_are_not_scanned(spark):
    tables = build_tables(spark, "bigint(raise_error('scanned'))", "double(id)")
    assert reject_inexact_matches(prepare_validated_logs(tables, RunSettings(subject="user"))) is None


def test_command_line_options_set_key_matching_and_max_year():
    options = {"tables": ("a=x", "b=y"), "key_matching": "normalized", "max_year": ("a=2030",)}
    command = parse_command(RunCommand, options)
    assert command.key_matching == "normalized"
    assert [command.csv.get_table_options(name).max_year for name in "ab"] == [2030, None]


def test_handbacks_preserve_the_original_keys_of_each_recipient(spark, tmp_path):
    users = shop_logs.generate_users(200)
    logs = {"a": shop_logs.generate_visits(users), "b": shop_logs.generate_orders(users)}
    logs["a"]["user"] = [f"Id{user}" for user in logs["a"].user]
    logs["b"]["user"] = [f" ID00{user}" for user in logs["b"].user]
    tables = {name: spark.createDataFrame(pd.DataFrame(log)) for name, log in logs.items()}
    settings = {"key_matching": "normalized", "steps": 5, "folds": 2, "seed": 7, "target": "b.trait"}
    result = derec_spark.run(tables, subject="user", staging=str(tmp_path), **settings)
    for recipient, other_party in ("ab", "ba"):
        for name in (recipient, other_party):
            assert {row.user for row in result.parties[recipient][name].collect()} == set(logs[recipient].user)
    assert [utility.recipient for utility in result.audit.utility] == ["a"]


def test_the_audit_compares_normalized_keys(spark):
    real = build_tables(spark, EMAIL, f"upper({EMAIL})")
    synthetic = {"copy": build_tables(spark, EMAIL, EMAIL)}
    audits = [
        derec_spark.audit(tables, subject="user", synthetic=synthetic, key_matching="normalized").audit
        for tables in (real, synthetic["copy"])
    ]
    frames = [{name: table.toPandas() for name, table in audit.frames(spark).items()} for audit in audits]
    for name, expected in frames[1].items():
        pd.testing.assert_frame_equal(frames[0][name], expected)


@pytest.mark.parametrize("cell", ["{}", "binary({})", "array('a', {})", "named_struct('b.c', {})"])
def test_an_oversized_cell_is_reported_with_its_table(spark, cell):
    tables = build_tables(spark, "id", "id")
    text = f"repeat('a', if(user = 550, {MAX_CELL_BYTES + 1}, 1))"
    tables["a"] = tables["a"].selectExpr("*", f"{cell.format(text)} AS note")
    with pytest.raises(InputError, match=r"^Column 'note' of table a has a cell of more than 1,048,576 bytes"):
        derec_spark.synthesize(tables, subject="user")
