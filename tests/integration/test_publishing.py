"""Test the permissions, locations and replacement of a command's output."""

import contextlib
import stat

import pandas as pd
import pytest
from deltalake import DeltaTable
from pyspark.errors import PySparkException

import derec_spark
from derec_spark.cli import console
from derec_spark.io.locations import get_mounted_path, resolve_uri
from derec_spark.io.writing import write_table
from derec_spark.output import journal, single_table
from derec_spark.output.single_table import check_table_destination, publish_table
from derec_spark.pipeline import workflows
from derec_spark.pipeline.bundle import ModelBundle
from simpro_spark.errors import DerecError
from tests.support import shop_logs

OPTIONS = ["--subject=user", "--steps=1", "--seed=0"]


@pytest.fixture
def tables(tmp_path):
    users = shop_logs.generate_users(100)
    shop_logs.generate_visits(users).to_csv(tmp_path / "a.csv", index=False)
    shop_logs.generate_orders(users).to_parquet(tmp_path / "b.parquet")
    return [f"a={tmp_path}/a.csv", f"b={tmp_path}/b.parquet"]


@pytest.fixture
def schema(spark, tmp_path):
    spark.sql(f"CREATE SCHEMA publishing LOCATION '{tmp_path / 'schema'}'")
    yield "spark_catalog.publishing"
    spark.sql("DROP SCHEMA publishing CASCADE")


@pytest.fixture
def other_default_file_system(spark, tmp_path):
    """Make `fs.defaultFS` a view file system on which every absolute path is below the returned directory."""
    (root := tmp_path / "default_file_system").mkdir()
    settings = {"fs.defaultFS": "viewfs://test/", "fs.viewfs.mounttable.test.linkFallback": f"file:{root}"}
    for key, value in settings.items():
        spark.conf.set(key, value)
    yield root
    for key in settings:
        spark.conf.unset(key)


def get_modes(directory):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_output_and_staging_are_private_and_local(run_cli, tables, other_default_file_system, tmp_path, monkeypatch):
    output_directory, staging_modes = tmp_path / "50%25 out", {}

    def record_modes(stage):
        if stage == "write":
            staging_modes.update(get_modes(output_directory) | get_modes(output_directory / "_derec_staging"))
        return contextlib.nullcontext()

    monkeypatch.setattr(console, "show_progress", record_modes)
    assert run_cli("synthesize", *tables, *OPTIONS, "--format=parquet", f"--out={output_directory}")[0] == 0

    assert staging_modes == {"_derec_staging": 0o700, "claim.json": 0o600, "models": 0o700, "tables": 0o700}
    assert get_modes(output_directory) == {"models": 0o700, "run.json": 0o600, "synthetic": 0o700}
    assert set(get_modes(output_directory / "models").values()) == {0o600}
    assert pd.read_parquet(output_directory / "synthetic/a").user.nunique() == 100
    assert not list(other_default_file_system.iterdir())


def test_the_api_stages_and_saves_privately(spark, tmp_path):
    users = shop_logs.generate_users(100)
    logs = {
        "a": spark.createDataFrame(shop_logs.generate_visits(users)),
        "b": spark.createDataFrame(shop_logs.generate_orders(users)),
    }
    result = derec_spark.synthesize(logs, subject="user", steps=1, seed=0, staging=str(tmp_path))
    result.models.save(str(tmp_path / "saved"))
    assert get_modes(tmp_path) == {"models": 0o700, "saved": 0o700, "tables": 0o700}


@pytest.mark.parametrize(
    ("location", "is_databricks", "expected_uri", "expected_path"),
    [
        ("/data/a%20b/", False, "file:/data/a%20b", "/data/a%20b"),
        ("file:///data/a%20b", False, "file:/data/a b", "/data/a b"),
        ("s3a://bucket/out/", False, "s3a://bucket/out", None),
        ("/Volumes/disk/out", False, "file:/Volumes/disk/out", "/Volumes/disk/out"),
        ("/Volumes/main/files/out", True, "dbfs:/Volumes/main/files/out", "/Volumes/main/files/out"),
        ("/dbfs/out", True, "dbfs:/out", "/dbfs/out"),
    ],
)
def test_a_location_resolves_to_one_uri(monkeypatch, location, is_databricks, expected_uri, expected_path):
    if is_databricks:
        monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "17.3")
    assert resolve_uri(location) == resolve_uri(expected_uri) == expected_uri
    assert get_mounted_path(expected_uri) == expected_path


def test_overwrite_keeps_the_previous_output_until_the_new_one_is_complete(
    run_cli, spark, tables, tmp_path, monkeypatch
):
    def raise_os_error(models, directory):
        raise OSError

    arguments = ["synthesize", *tables, *OPTIONS, f"--out={tmp_path}/out", "--overwrite"]
    assert run_cli(*arguments)[0] == 0
    table_path, expected_files = str(tmp_path / "out/synthetic/a"), read_files(tmp_path / "out")
    assert spark.read.format("delta").load(table_path).select("user").distinct().count() == 100
    with monkeypatch.context() as patch:
        patch.setattr(ModelBundle, "save", raise_os_error)
        assert run_cli(*arguments)[0] == 1
    assert read_files(tmp_path / "out") == expected_files

    assert run_cli(*arguments, "--subjects=120")[0] == 0
    assert spark.read.format("delta").load(table_path).select("user").distinct().count() == 120
    assert DeltaTable(table_path).version() == 0

    expected_files = read_files(tmp_path / "out")
    exit_code, output = run_cli("synthesize", f"a={tmp_path}/o*/synthetic/a", *arguments[2:])
    assert (exit_code, "part of the output" in output) == (2, True)
    assert read_files(tmp_path / "out") == expected_files


def test_catalog_tables_are_replaced_in_place_and_a_failed_commit_resumes(
    run_cli, spark, tables, schema, tmp_path, monkeypatch
):
    def write_first_table_only(table, name, *arguments, **options):
        if name.endswith("__b"):
            raise OSError
        write_table(table, name, *arguments, **options)

    def get_table_id():
        return DeltaTable(tmp_path / "schema/synthetic__b").metadata().id

    files_directory = tmp_path / "files[1]"
    arguments = ["synthesize", *tables, *OPTIONS, f"--out={schema}", f"--files={files_directory}"]
    assert run_cli(*arguments)[0] == 0
    expected_id = get_table_id()
    with monkeypatch.context() as patch:
        patch.setattr(journal, "write_table", write_first_table_only)
        exit_code, output = run_cli(*arguments, "--overwrite", "--subjects=120")
    assert (exit_code, "repeat the command" in output) == (1, True)
    assert not (files_directory / "run.json").exists()
    assert (files_directory / "_derec_staging/previous_run.json").exists()
    assert (files_directory / "models/models.json").exists()

    assert "finished run" in run_cli(*arguments)[1]
    assert spark.table(f"{schema}.synthetic__b").select("user").distinct().count() == 120
    assert get_table_id() == expected_id

    for alias in ("publishing.synthetic__a", f"{schema}.`synthetic__a`", tmp_path / "schema/synthetic__a"):
        exit_code, output = run_cli("synthesize", f"a={alias}", *arguments[2:], "--overwrite")
        assert (exit_code, "part of the output" in output) == (2, True)


@pytest.mark.parametrize("table_format", ["delta", "parquet"])
def test_an_invalid_table_name_is_rejected_before_training(
    run_cli, spark, tables, schema, tmp_path, monkeypatch, table_format
):
    monkeypatch.setattr(workflows, "run_synthesis", lambda *arguments: pytest.fail("The workflow started."))
    options = [*OPTIONS, f"--out={schema}", f"--files={tmp_path}/files", f"--format={table_format}"]
    exit_code, output = run_cli("synthesize", f"my-log={tmp_path}/a.csv", tables[1], *options)
    assert (exit_code, "Rename the logs" in output) == (2, True)
    assert not spark.sql(f"SHOW TABLES IN {schema}").collect()


def test_a_table_that_is_created_during_training_is_not_replaced(run_cli, spark, tables, schema, tmp_path, monkeypatch):
    def create_table(stage):
        if stage == "write":
            spark.range(3).write.saveAsTable(f"{schema}.synthetic__a", format="parquet")
        return contextlib.nullcontext()

    monkeypatch.setattr(console, "show_progress", create_table)
    options = [*OPTIONS, f"--out={schema}", f"--files={tmp_path}/files", "--format=parquet"]
    exit_code, output = run_cli("synthesize", *tables, *options)
    assert (exit_code, "never replaced" in output) == (2, True)
    assert spark.table(f"{schema}.synthetic__a").count() == 3


def test_a_replaced_party_table_exposes_no_earlier_row(spark, schema, tmp_path):
    table_name = f"{schema}.parties__a__b"
    for value in ("earlier-value", "new-value"):
        write_table(spark.createDataFrame([(value,)], "x string"), f"{tmp_path}/{value}", "delta")
        commit = journal.Commit(pending_path="pending", obsolete_paths=[], table_paths={table_name: value})
        journal.write_journal(resolve_uri(str(tmp_path)), commit)
        journal.apply_journal(resolve_uri(str(tmp_path)), lambda: spark)

    assert [row.x for row in spark.table(table_name).collect()] == ["new-value"]
    assert not any(b"earlier-value" in content for content in read_files(tmp_path / "schema").values())
    with pytest.raises(Exception, match=r"FILE_NOT_EXIST|DELTA_UNSUPPORTED_TIME_TRAVEL"):
        spark.sql(f"SELECT * FROM {table_name} VERSION AS OF 0").collect()


@pytest.mark.parametrize("table_format", ["parquet", "csv"])
def test_a_non_delta_catalog_table_is_replaced_in_place(spark, schema, table_format):
    table_name = f"{schema}.t"
    publish_table(spark.range(3), table_name, table_format)
    spark.sql(f"ALTER TABLE {table_name} SET TBLPROPERTIES (marker = 'kept')")
    with pytest.raises(PySparkException, match="USER_RAISED"):
        publish_table(spark.range(2).selectExpr("id + int(raise_error('failed')) AS id"), table_name, table_format)
    assert spark.table(table_name).count() == 3

    publish_table(spark.range(2), table_name, table_format)
    assert spark.table(table_name).count() == 2
    assert spark.sql(f"SHOW TBLPROPERTIES {table_name} (marker)").first().value == "kept"
    assert [row.tableName for row in spark.sql(f"SHOW TABLES IN {schema}").collect()] == ["t"]


def test_a_failed_catalog_replacement_names_its_pending_table(spark, schema, monkeypatch):
    def write_pending_table_only(table, name, table_format):
        if name == table_name:
            raise OSError
        write_table(table, name, table_format)

    table_name = f"{schema}.`t`"
    publish_table(spark.range(3), table_name, "parquet")
    with monkeypatch.context() as patch, pytest.raises(DerecError, match="t_derec_partial_"):
        patch.setattr(single_table, "write_table", write_pending_table_only)
        publish_table(spark.range(2), table_name, "parquet")

    publish_table(spark.range(2), table_name, "parquet")
    assert [row.tableName for row in spark.sql(f"SHOW TABLES IN {schema}").collect()] == ["t"]


def test_a_csv_catalog_table_keeps_line_breaks(spark, schema):
    spark.sql(f"CREATE TABLE {schema}.existing (x string) USING csv")
    rows = spark.createDataFrame([("one\ntwo",), ('"three"\r\nfour',)], "x string").coalesce(1)
    for name in ("existing", "new", "new"):
        write_table(rows, f"{schema}.{name}", "csv")
        assert spark.table(f"{schema}.{name}").collect() == rows.collect()


def test_a_delta_table_with_column_mapping_is_replaceable(spark, tmp_path):
    for row_count in (3, 2):
        check_table_destination(spark, str(tmp_path / "t"), overwrite=True)
        publish_table(spark.range(row_count).toDF("a b"), str(tmp_path / "t"), "delta")
    assert spark.read.format("delta").load(str(tmp_path / "t")).count() == 2


def test_varchar_and_default_columns_are_written_to_delta(spark, schema, tmp_path):
    spark.sql(
        f"CREATE TABLE {schema}.source (user varchar(2), n int DEFAULT 1 COMMENT 'a count', s struct<c: char(1)>, "
        "m int DEFAULT 2) USING parquet"
    )
    rows = spark.createDataFrame([("10000", 1, ("long",), 2)], spark.table(f"{schema}.source").schema)
    write_table(rows, str(tmp_path / "out"), "delta")
    stored = spark.read.format("delta").load(str(tmp_path / "out"))
    assert stored.collect() == rows.collect()
    assert [field.metadata for field in stored.schema] == [{}, {"comment": "a count"}, {}, {}]


def test_catalog_table_with_varchar_key_and_default_column_is_synthesized_to_delta(run_cli, spark, schema, tmp_path):
    # With these keys, the unused keys above them have more than the 4 characters that the source table allows.
    users = shop_logs.generate_users(100).assign(user=[str(key) for key in range(9900, 10000)])
    spark.sql(f"CREATE TABLE {schema}.a (user varchar(4), page string DEFAULT 'books', seconds bigint) USING parquet")
    spark.createDataFrame(shop_logs.generate_visits(users).drop(columns="region")).write.insertInto(f"{schema}.a")
    shop_logs.generate_orders(users).to_parquet(tmp_path / "b.parquet")

    tables = [f"a={schema}.a", f"b={tmp_path}/b.parquet"]
    exit_code, output = run_cli("synthesize", *tables, *OPTIONS, f"--out={tmp_path}/out")

    assert exit_code == 0, output
    synthetic = DeltaTable(tmp_path / "out/synthetic/a").to_pyarrow_dataset().to_table().to_pandas()
    assert list(synthetic) == ["user", "page", "seconds"]
    assert synthetic.user.nunique() == 100
    assert synthetic.user.str.len().min() > 4
    assert set(synthetic.page) == set(shop_logs.INTERESTS)
