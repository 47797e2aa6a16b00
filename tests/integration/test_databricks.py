"""Test the Databricks notebook, the bundle and catalog output on a local SparkSession."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import yaml

from derec_spark.cli.app import derec as command_group
from derec_spark.cli.options import parse_command
from derec_spark.config.commands import RunCommand
from derec_spark.pipeline.bundle import ModelBundle
from tests.support import shop_logs

DATABRICKS_DIRECTORY = Path(__file__).parents[2] / "conf/databricks"


def test_notebook_runs_on_catalog_tables(spark, run_cli, tmp_path):
    users = shop_logs.generate_users(100)
    spark.sql(f"CREATE SCHEMA room LOCATION '{tmp_path / 'room'}'")
    spark.createDataFrame(shop_logs.generate_visits(users)).write.saveAsTable("room.a")
    spark.createDataFrame(shop_logs.generate_orders(users)).write.saveAsTable("room.b")
    widget_values = {"a": "room.a", "b": "room.b", "subject": "user", "files": str(tmp_path / "files")}
    widget_values |= {"out": "spark_catalog.room", "options": "--steps 2 --seed 0 --format parquet"}
    widgets, displayed = SimpleNamespace(text=lambda name, default: None, get=widget_values.get), []
    notebook_globals = {"spark": spark, "dbutils": SimpleNamespace(widgets=widgets), "display": displayed.append}

    runpy.run_path(str(DATABRICKS_DIRECTORY / "notebook.py"), notebook_globals | {"displayHTML": displayed.append})

    report, handback = displayed
    assert "<html" in report
    assert {row.user for row in handback.collect()} == set(users.user)
    assert spark.table("room.synthetic__a").schema == spark.table("room.a").schema
    rerun_arguments = ["run", "a=room.a", "b=room.b", "--subject=user", "--out=spark_catalog.room", "--overwrite"]
    exit_code, output = run_cli(*rerun_arguments, f"--files={tmp_path / 'other'}")
    assert exit_code == 2
    assert "never replaced" in output
    spark.sql("DROP SCHEMA room CASCADE")


def test_failed_write_drops_catalog_tables(spark, run_cli, tmp_path, monkeypatch):
    def raise_os_error(models, directory):
        raise OSError

    monkeypatch.setattr(ModelBundle, "save", raise_os_error)
    users = shop_logs.generate_users(100)
    shop_logs.generate_visits(users).to_parquet(tmp_path / "a.parquet")
    shop_logs.generate_orders(users).to_parquet(tmp_path / "b.parquet")
    spark.sql(f"CREATE SCHEMA half LOCATION '{tmp_path / 'half'}'")
    tables = [f"{name}={tmp_path / name}.parquet" for name in "ab"]
    options = ["--subject=user", "--steps=1", "--seed=0", "--format=parquet", f"--files={tmp_path / 'files'}"]

    exit_code, _ = run_cli("synthesize", *tables, *options, "--out=spark_catalog.half")

    assert exit_code == 1
    assert spark.sql("SHOW TABLES IN half").isEmpty()
    spark.sql("DROP SCHEMA half")


def test_bundle_parameters_parse_as_valid_command():
    bundle = yaml.safe_load((DATABRICKS_DIRECTORY / "databricks.yml").read_text())
    [task] = bundle["resources"]["jobs"]["derec"]["tasks"]
    command_line = " ".join(task["python_wheel_task"]["parameters"])
    for name, variable in bundle["variables"].items():
        command_line = command_line.replace(f"${{var.{name}}}", variable.get("default", ""))
    command_name, *arguments = command_line.split()
    options = command_group.commands[command_name].make_context(command_name, arguments).params
    parsed_command = parse_command(RunCommand, options)
    assert (parsed_command.tables["a"], parsed_command.out) == ("main.clean_room.a", "main.derec")
