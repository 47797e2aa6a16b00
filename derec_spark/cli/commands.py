"""The commands on stored tables: each reads its inputs, calls its workflow and writes the result."""

from collections.abc import Mapping

from pyspark.sql import DataFrame, SparkSession

from derec_spark.cli import console
from derec_spark.cli.execution import open_command_session, run_and_publish
from derec_spark.config.commands import (
    AuditCommand,
    DetectCommand,
    ImputeCommand,
    RunCommand,
    SampleCommand,
    SynthesizeCommand,
)
from derec_spark.config.sections import ReadConfig, check_table_names, get_table_value
from derec_spark.io import storage
from derec_spark.io.extensions import infer_format_from_extension
from derec_spark.io.locations import find_table
from derec_spark.io.reading import read_table
from derec_spark.io.staging import StagingArea
from derec_spark.io.validation import remove_dropped_columns
from derec_spark.output.overlaps import has_overlap, is_source_location, reject_inputs_inside_output
from derec_spark.output.single_table import check_table_destination, choose_table_format, publish_table
from derec_spark.pipeline import workflows
from derec_spark.pipeline.bundle import ModelBundle
from derec_spark.pipeline.results import Result
from derec_spark.single_table.api import run_imputation
from simpro_spark.data.logs import SubjectColumns, Tables
from simpro_spark.errors import InputError


def execute_detect(command: DetectCommand, *, as_json: bool) -> None:
    inputs = _list_input_locations(command.tables, command.subject)
    with open_command_session(inputs, None, uses_models=False) as spark:
        staging_area = StagingArea(show_progress=console.show_progress)
        tables = _read_tables(spark, command, command.subject, staging_area)
        inspection = workflows.run_detection(tables, command, staging_area)
    console.show_inspection(inspection, as_json)


def execute_synthesize(command: SynthesizeCommand) -> None:
    def run_workflow(spark: SparkSession, staging_area: StagingArea, default_seed: int) -> Result:
        tables = _read_tables(spark, command, command.subject, staging_area)
        return workflows.run_synthesis(tables, command, staging_area, default_seed)

    inputs = _list_input_locations(command.tables, command.subject)
    run_and_publish(run_workflow, inputs, command, write_report=False, subject_count=command.subjects)


def execute_run(command: RunCommand) -> None:
    def run_workflow(spark: SparkSession, staging_area: StagingArea, default_seed: int) -> Result:
        tables = _read_tables(spark, command, command.subject, staging_area)
        return workflows.run_pipeline(tables, command, staging_area, default_seed)

    inputs = _list_input_locations(command.tables, command.subject)
    run_and_publish(run_workflow, inputs, command, write_report=True, subject_count=command.subjects)


def execute_audit(command: AuditCommand) -> None:
    def run_workflow(spark: SparkSession, staging_area: StagingArea, _: int) -> Result:
        return _read_and_audit(spark, command, staging_area)

    inputs = _list_input_locations(command.tables, command.subject)
    if not command.synthetic:
        raise InputError("Name the tables to evaluate with --synthetic NAME=DIR.")
    directories = [*command.synthetic.values(), *filter(None, [command.holdout])]
    inputs += [find_table(directory, name) for directory in directories for name in command.tables]
    run_and_publish(run_workflow, inputs, command, write_report=True, uses_models=False)


def execute_sample(command: SampleCommand) -> None:
    def run_workflow(spark: SparkSession, staging_area: StagingArea, default_seed: int) -> Result:
        return workflows.run_sampling(spark, bundle, command, staging_area, default_seed)

    models_directory = f"{command.models}/models"
    bundle = ModelBundle.load(models_directory if storage.path_exists(models_directory) else command.models)
    reject_inputs_inside_output(command, [command.models])
    subject_count = command.subjects or bundle.subject_count
    run_and_publish(run_workflow, [], command, write_report=False, subject_count=subject_count)


def execute_impute(command: ImputeCommand, imputation_count: int) -> None:
    [(name, location)] = command.tables.items()
    overlap_error = InputError(f"--out overlaps the input {location}, which would be lost. Choose another --out.")
    if has_overlap(location, command.out):
        raise overlap_error
    output_format = choose_table_format(command.out, command.format)
    with open_command_session([location], output_format, uses_models=True) as spark:
        check_table_destination(spark, command.out, overwrite=command.overwrite)
        with console.show_progress("train"):
            table = read_table(spark, location, csv_options=command.csv.get_table_options(name))
            table = remove_dropped_columns({name: table}, command.drop)[name]
            if is_source_location(command.out, table):
                raise overlap_error
            imputation = run_imputation(table, imputation_count, {}, command, is_stored=True)
        with console.show_progress("impute"):
            publish_table(imputation.table, command.out, output_format)
    message_prefix = f"{imputation_count} completed copies are" if imputation_count > 1 else "The completed table is"
    print(imputation.summary, *imputation.warnings, f"{message_prefix} in {command.out}.", sep="\n")


def _list_input_locations(locations: Mapping[str, str], subject: SubjectColumns) -> list[str]:
    """Validate the table names and `subject` before Spark starts, and return the tables' locations."""
    check_table_names(locations)
    if not subject:
        raise InputError(
            "Name the column that identifies a subject with --subject KEY, or --subject NAME=KEY for each table."
        )
    return list(locations.values())


def _read_tables(spark: SparkSession, config: ReadConfig, subject: SubjectColumns, staging_area: StagingArea) -> Tables:
    tables = {}
    with staging_area.track_stage("read"):
        for name, location in config.tables.items():
            options = config.csv.get_table_options(name)
            table = read_table(spark, location, subject_column=get_table_value(subject, name), csv_options=options)
            staging_area.check_input(location, table)
            # A run scans each log many times, and would parse a text format in every scan.
            tables[name] = staging_area.materialize(table) if _is_text_table(table) else table
    return tables


def _is_text_table(table: DataFrame) -> bool:
    return any(infer_format_from_extension(file) in ("csv", "json") for file in table.inputFiles())


def _read_and_audit(spark: SparkSession, command: AuditCommand, staging_area: StagingArea) -> Result:
    real_tables = _read_tables(spark, command, command.subject, staging_area)
    selected_tables = remove_dropped_columns(real_tables, command.drop)

    def read_with_real_schemas(directory: str, *, use_csv_options: bool) -> Tables:
        tables = {
            name: read_table(
                spark,
                find_table(directory, name),
                subject_column=get_table_value(command.subject, name),
                csv_options=command.csv.get_table_options(name) if use_csv_options else None,
                expected_schema=table.schema,
            )
            for name, table in selected_tables.items()
        }
        for table in tables.values():
            staging_area.check_input(directory, table)
        return tables

    # The CSV options describe the parties' files, which include the holdout but not a synthesizer's output.
    synthetic = {
        name: read_with_real_schemas(directory, use_csv_options=False) for name, directory in command.synthetic.items()
    }
    holdout = read_with_real_schemas(command.holdout, use_csv_options=True) if command.holdout else None
    return workflows.run_audit(real_tables, synthetic, holdout, command, staging_area)
