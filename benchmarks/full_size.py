"""Measures the time and memory of `derec run` on made-up logs of DIGIX's size. Unknown options go to derec."""

import argparse
import json
import sys
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.demo_data_files import build_input_arguments, write_demo_logs
from benchmarks.process_monitor import measure_command


def count_rows(directory):
    return sum(pq.read_metadata(file).num_rows for file in directory.glob("*.parquet"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("work_directory", type=Path, help="directory for the generated input and the output")
    parser.add_argument("--fraction", type=float, default=1.0, help="fraction of DIGIX's subject count")
    parser.add_argument("--skewed", action="store_true", help="assign a third of the rows to one subject")
    parser.add_argument("--command", choices=["run", "synthesize"], default="run", help="derec command to measure")
    arguments, derec_arguments = parser.parse_known_args()
    input_directories = write_demo_logs(arguments.work_directory, arguments.fraction, is_skewed=arguments.skewed)
    output_directory = arguments.work_directory / "out"
    command = [sys.executable, "-m", "derec_spark", arguments.command, *build_input_arguments(input_directories)]
    measurement = measure_command([*command, f"--out={output_directory}", "--overwrite", "--seed=0", *derec_arguments])

    run_metadata = json.loads((output_directory / "run.json").read_text())
    print(measurement.output)
    output_names = [name for name in run_metadata["outputs"] if name.startswith(("synthetic", "parties"))]
    directories = input_directories | {name: output_directory / name for name in output_names}
    print("rows:", ", ".join(f"{name} {count_rows(directory):,}" for name, directory in directories.items()))
    print(f"seconds: {measurement.seconds:.0f}, by stage {run_metadata['timings']}")
    print(
        f"training tasks: {len(run_metadata['models'])}, "
        f"the longest {max(model['seconds'] for model in run_metadata['models'])} s"
    )
    print("CPU seconds:", ", ".join(f"{role} {seconds:.0f}" for role, seconds in measurement.cpu_seconds.items()))
    print("peak GB:", ", ".join(f"{role} {peak_gb:.2f}" for role, peak_gb in measurement.peak_gb.items()))


if __name__ == "__main__":
    main()
