"""Fixtures that run the command line on the shared SparkSession."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

from derec_spark.cli import main
from tests.support import shop_logs


@pytest.fixture
def run_cli(spark, capsys):
    """Return a function that runs `derec` in this process and returns its exit code and its stdout plus stderr."""

    def invoke_main(*arguments):
        exit_code = 0
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit_error:
            exit_code = exit_error.code
        return exit_code, "".join(capsys.readouterr())

    return invoke_main


@dataclass(frozen=True)
class ReferenceRun:
    """A local `derec synthesize` run on eight subgroups. Every other deployment mode must reproduce its rows."""

    directory: Path
    settings = {"subject": "user", "subgroup": "a.region", "steps": 20, "seed": 7}  # noqa: RUF012

    def build_arguments(self, output_directory):
        tables = [f"{name}={self.directory / name}.parquet" for name in "ab"]
        options = [f"--{key}={value}" for key, value in self.settings.items()]
        return [*tables, *options, "--format=parquet", f"--out={output_directory}"]

    def read_metadata(self, output_directory=None):
        return json.loads(((output_directory or self.directory / "out") / "run.json").read_text())

    def assert_same_rows(self, synthetic_directory):
        for name in "ab":
            expected = pd.read_parquet(self.directory / "out/synthetic" / name)
            pd.testing.assert_frame_equal(
                shop_logs.sort_rows(pd.read_parquet(synthetic_directory / name)), shop_logs.sort_rows(expected)
            )


@pytest.fixture(scope="session")
def reference_run(spark, tmp_path_factory):
    run = ReferenceRun(tmp_path_factory.mktemp("reference"))
    users = shop_logs.generate_users(360)
    # Make region0 the smallest subgroup, so that the order by size differs from the order by name.
    users = users[(users.region != "region0") | (users.index < 280)]
    shop_logs.generate_visits(users).to_parquet(run.directory / "a.parquet")
    shop_logs.generate_orders(users).to_parquet(run.directory / "b.parquet")
    main(["synthesize", *run.build_arguments(run.directory / "out")])
    return run
