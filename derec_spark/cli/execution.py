"""The Spark session and the output directory around a command's workflow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

from pyspark.sql import SparkSession

from derec_spark.cli import console
from derec_spark.config.csv_options import OutputFormat
from derec_spark.config.sections import OutputConfig
from derec_spark.io.locations import format_location, needs_delta
from derec_spark.io.sizes import is_small_input
from derec_spark.io.staging import StagingArea
from derec_spark.output.directory import lock_output_directory
from derec_spark.output.overlaps import get_files_directory, reject_overlapping_inputs
from derec_spark.output.publishing import Publisher
from derec_spark.pipeline.results import PrivacyError, Result
from derec_spark.runtime.errors import translate_spark_errors
from derec_spark.runtime.session import SessionRequirements, open_session

MAX_SMALL_OUTPUT_SUBJECTS = 100_000

Workflow = Callable[[SparkSession, StagingArea, int], Result]
"""The last argument is the default seed."""


@contextmanager
def open_command_session(
    inputs: Sequence[str], output_format: OutputFormat | None, *, uses_models: bool, subject_count: int | None = None
) -> Iterator[SparkSession]:
    """Open a session that can read the locations `inputs`, and write `subject_count` subjects in `output_format`."""
    requirements = SessionRequirements(
        delta=output_format == "delta" or any(map(needs_delta, inputs)),
        trains_models=uses_models,
        is_small=is_small_input(inputs) and (subject_count or 0) <= MAX_SMALL_OUTPUT_SUBJECTS,
    )
    with translate_spark_errors(), open_session(requirements) as spark:
        yield spark


def run_and_publish(
    workflow: Workflow,
    inputs: Sequence[str],
    output_config: OutputConfig,
    *,
    write_report: bool,
    uses_models: bool = True,
    subject_count: int | None = None,
) -> None:
    """Lock the output directory, run `workflow` and publish its result, or only the audit if the gate rejects it."""
    reject_overlapping_inputs(output_config, inputs)
    session = open_command_session(inputs, output_config.format, uses_models=uses_models, subject_count=subject_count)
    with ExitStack() as stack:
        # Spark starts on first use, so that an unusable output directory is reported without that delay.
        get_session = cache(lambda: stack.enter_context(session))
        directory = stack.enter_context(
            lock_output_directory(get_files_directory(output_config), get_session, overwrite=output_config.overwrite)
        )

        def enter_stage(name: str) -> AbstractContextManager[None]:
            if name == "train":  # The input is valid from here on.
                directory.remove_stale_staging_entries()
            return console.show_progress(name)

        staging_area = StagingArea(directory.staging_uri, enter_stage, lambda *source: publisher.check_input(*source))
        publisher = Publisher(get_session(), output_config, directory, staging_area)
        publisher.check_destination()
        try:
            result = workflow(get_session(), staging_area, directory.seed)
        except PrivacyError as error:
            gate_error = PrivacyError(f"{error}\nThe report: {publisher.publish_rejection(error.result)}", error.result)
        else:
            run_metadata = publisher.publish_result(result, status="done", with_report=write_report)
            console.show_summary(result, run_metadata, format_location(directory.uri), output_config)
            return
    # Raised after the block, which would otherwise treat the run as failed.
    raise gate_error
