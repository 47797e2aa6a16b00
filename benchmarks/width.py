"""Times each command through the CLI, the Python API and spark-submit, in a new process with Parquet output."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.process_monitor import measure_command
from derec_spark.io.sizes import is_small_input

COMMANDS = ("detect", "synthesize", "sample", "audit", "run", "impute")
INTERFACES = ("command", "api", "submit")
PROJECT_ROOT = Path(__file__).parents[1]


def read_with_missing_cells(location, subject_column):
    """Read the table at `location`, drop `subject_column`, and set about 5% of the cells to null."""
    table, rng = pq.read_table(location).drop_columns(subject_column), np.random.default_rng(0)
    return pa.table({name: pc.if_else(rng.random(len(table)) < 0.05, None, table[name]) for name in table.column_names})


def build_command_line(command, interface, tables, subject_arguments, work_directory):
    """Return the argument list that runs `command` through `interface`.

    `sample` and `audit` read the output that `synthesize` wrote through the CLI.
    """
    synthesize_directory = work_directory / "synthesize-command"
    output_directory = work_directory / f"{command}-{interface}"
    if interface == "api":
        api_arguments = [command, synthesize_directory, output_directory, *tables, *subject_arguments]
        return [sys.executable, "-m", "benchmarks.width_api", *api_arguments]
    arguments = [*tables, *(f"--subject={subject}" for subject in subject_arguments)]
    if command == "sample":
        arguments = [synthesize_directory]
    if command == "impute":
        arguments = [f"{synthesize_directory}.incomplete.parquet"]
    if command == "audit":
        arguments.append(f"--synthetic=joint={synthesize_directory / 'synthetic'}")
    if command != "detect":
        arguments += [f"--out={output_directory}", "--format=parquet", "--seed=0"]
    if interface == "command":
        return [sys.executable, "-m", "derec_spark", command, *arguments]
    submit_command = [Path(sys.executable).with_name("spark-submit"), "--driver-memory=4g"]
    if is_small_input([table.partition("=")[2] for table in tables]):
        submit_command.append(f"--properties-file={PROJECT_ROOT / 'conf/small.conf'}")
    return [*submit_command, PROJECT_ROOT / f"jobs/{command}.py", *arguments]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="NAME=PARQUET")
    parser.add_argument("--subject", nargs="+", required=True, metavar="KEY", help="subject column of each table")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--work-directory", type=Path, help="keep the outputs here, so that later runs can reuse them")
    arguments = parser.parse_args()
    names = [table.partition("=")[0] for table in arguments.tables]
    subject_arguments = [f"{name}={key}" for name, key in zip(names, arguments.subject, strict=True)]
    environment = os.environ | {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    help_seconds = min(measure_command([sys.executable, "-m", "derec_spark", "--help"]).seconds for _ in range(3))
    print(f"--help: {help_seconds:.2f} s")
    with tempfile.TemporaryDirectory() as temp_directory:
        work_directory = arguments.work_directory or Path(temp_directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        incomplete_table = read_with_missing_cells(arguments.tables[0].partition("=")[2], arguments.subject[0])
        pq.write_table(incomplete_table, work_directory / "synthesize-command.incomplete.parquet")
        for command in arguments.commands:
            for interface in arguments.interfaces:
                command_line = build_command_line(
                    command, interface, arguments.tables, subject_arguments, work_directory
                )
                measurement = measure_command(command_line, environment)
                api_statistics = measurement.output.splitlines()[-1] if interface == "api" else ""
                timings = f"{measurement.seconds:6.1f} s  {measurement.cpu_seconds.total():6.1f} CPU s"
                print(f"{command:10} {interface:8} {timings}  {api_statistics}", flush=True)


if __name__ == "__main__":
    main()
