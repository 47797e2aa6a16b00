"""Translates task and Spark failures to DerecError, omitting third-party messages because they can quote data."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from simpro_spark.errors import DerecError, InputError

_ERRORS_BY_PATTERN = {
    r"OutOfMemory|exited unexpectedly": DerecError(
        "Spark ran out of memory, or a worker was killed. Increase its memory, or lower `training_rows`."
    ),
    r"No space left": DerecError("A disk is full. Free some space under --out and SPARK_LOCAL_DIRS."),
    r"No module named '(derec|simpro)_spark": InputError("Install derec-simpro on every executor."),
    r"DATA_SOURCE_NOT_FOUND|DELTA_CONFIGURE_SPARK_SESSION": InputError(
        "This Spark session has no Delta Lake. Pass spark-submit the package and the two settings in conf/spark.conf "
        "(--properties-file conf/spark.conf), or use --format parquet."
    ),
    r"FAILED_READ_FILE": InputError("An input file is corrupt, or changed during the run. Export it again."),
    r"Permission denied|AccessDenied|PERMISSION_DENIED": InputError(
        "Spark was denied access. Check the permissions of the inputs and of --out."
    ),
}


@contextmanager
def wrap_task_errors(operation: str) -> Iterator[None]:
    """In a task, re-raise any exception with `operation` in its message.

    Spark passes only an exception's text to the driver, so the message is wrapped in tags that name the error class.
    `translate_spark_errors` parses them.
    """
    try:
        yield
    except Exception as error:
        error_type = InputError if isinstance(error, InputError) else DerecError
        raise DerecError(
            f"<{error_type.__name__}>{operation} failed. {format_error(error)}</{error_type.__name__}>"
        ) from None


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """On the driver, re-raise a Spark exception as InputError or DerecError."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        message = str(error)
        if tagged_error := re.search(r"<(InputError|DerecError)>(.*?)</\1>", message, re.DOTALL):
            raise (InputError if tagged_error[1] == "InputError" else DerecError)(tagged_error[2]) from None
        for pattern, template_error in _ERRORS_BY_PATTERN.items():
            if re.search(pattern, message):
                raise type(template_error)(*template_error.args) from error
        condition = re.search(r"\[([A-Z_.]{8,})\]", message)
        raise DerecError(f"Spark failed with {condition[1] if condition else type(error).__name__}.") from error


def format_error(error: BaseException) -> str:
    """Return the message of a DerecError, or only the type and innermost stack frames of any other `error`."""
    if isinstance(error, DerecError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    locations = ", from ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    reason = f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
    return f"{type(error).__name__}{reason} in {locations}."
