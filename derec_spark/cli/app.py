"""Defines the `derec` command. Spark is imported only after the options are validated."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from derec_spark.cli import options as opt
from derec_spark.cli.options import add_options, parse_command
from derec_spark.pipeline.results import PrivacyError
from simpro_spark.errors import DerecError, InputError

EXIT_FAILURE, EXIT_BAD_INPUT, EXIT_GATE_REJECTED, EXIT_INTERRUPTED = 1, 2, 3, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="derec-simpro")
def derec() -> None:
    """Generate synthetic versions of logs that share subjects, with an audit of fidelity and privacy.

    A table is NAME=LOCATION: a CSV, Parquet or JSON Lines file, directory or glob, a Delta path or a catalog table.
    Exit status: 0 success, 1 failure, 2 invalid input or settings, 3 rejected by the privacy gate, 130 interrupted.
    """


@derec.command()
@add_options(*opt.OUTPUT)
def demo(**options: Any) -> None:
    """Run the whole pipeline on made-up logs.

    The output directory is ./derec-demo unless --out is given.
    """
    from derec_spark.cli.demo import execute_demo

    execute_demo(options)


@derec.command()
@add_options(*opt.INPUT, *opt.OUTPUT, *opt.DETECT, *opt.SUBGROUPS, *opt.TRAINING, *opt.SAMPLING, opt.TARGET, *opt.CSV)
def run(**options: Any) -> None:
    """Run the whole pipeline: DEREC, synthesis, audit and hand-back."""
    from derec_spark.config.commands import RunCommand

    command = parse_command(RunCommand, options)
    _import_commands().execute_run(command)


@derec.command()
@add_options(*opt.INPUT, *opt.DETECT, click.option("--json", "as_json", is_flag=True, help="Print JSON."), *opt.CSV)
def detect(as_json: bool, **options: Any) -> None:
    """Show the contextual columns and the other inferred properties."""
    from derec_spark.config.commands import DetectCommand

    command = parse_command(DetectCommand, options)
    _import_commands().execute_detect(command, as_json=as_json)


@derec.command()
@add_options(*opt.INPUT, *opt.OUTPUT, *opt.DETECT, *opt.SUBGROUPS, *opt.TRAINING, *opt.SAMPLING, *opt.CSV)
def synthesize(**options: Any) -> None:
    """Run only DEREC, synthesis and the privacy gate."""
    from derec_spark.config.commands import SynthesizeCommand

    command = parse_command(SynthesizeCommand, options)
    _import_commands().execute_synthesize(command)


@derec.command()
@add_options(
    *opt.INPUT,
    *opt.AUDIT_INPUT,
    *opt.OUTPUT,
    *opt.SUBGROUPS,
    click.option("--seed", type=int, help="The random seed.  [default: 0]"),
    *opt.CSV,
)
def audit(**options: Any) -> None:
    """Evaluate any synthesizer's tables against the real tables."""
    from derec_spark.config.commands import AuditCommand

    command = parse_command(AuditCommand, options)
    _import_commands().execute_audit(command)


@derec.command()
@add_options(click.argument("models", metavar="RUN_DIR"), opt.CONFIG, *opt.OUTPUT, *opt.SAMPLING)
def sample(**options: Any) -> None:
    """Sample more synthetic logs from the models of a finished run."""
    from derec_spark.config.commands import SampleCommand

    command = parse_command(SampleCommand, options)
    _import_commands().execute_sample(command)


@derec.command()
@add_options(*opt.IMPUTE, opt.CONFIG, *opt.TRAINING_BUDGET, *opt.CSV)
def impute(location: str, draws: int, **options: Any) -> None:
    """Impute one table's missing cells with MaCoDE.

    In options that take a NAME, the table's name is `table`.
    """
    from derec_spark.config.commands import ImputeCommand

    command = parse_command(ImputeCommand, options | {"tables": [f"table={location}"]})
    _import_commands().execute_impute(command, draws)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, and exit with a nonzero status if it fails.

    On success, return instead of raising SystemExit(0), which a Databricks task treats as a failure.
    """
    try:
        derec.main(arguments, prog_name="derec", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(EXIT_BAD_INPUT)
    except click.Abort:
        click.echo("Interrupted. Repeat the command to resume with the finished models.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    except Exception as error:
        if os.environ.get("DEREC_DEBUG"):
            raise
        sys.exit(_report_error(error))


def _report_error(error: Exception) -> int:
    """Print `error` to stderr, and return the exit status for it."""
    if isinstance(error, InputError | PrivacyError):
        click.echo(f"derec: {error}", err=True)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_GATE_REJECTED
    from derec_spark.runtime.errors import format_error

    cause = format_error(error) if isinstance(error, DerecError) else f"The run failed with {format_error(error)}"
    click.echo(f"derec: {cause} DEREC_DEBUG=1 shows the stack trace, which may contain real data.", err=True)
    return EXIT_FAILURE


def _import_commands() -> Any:
    from derec_spark.cli import commands

    return commands
