"""Stores a run's intermediate tables and models, and records the duration of each stage."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from uuid import uuid4

from derec_spark.io import storage
from derec_spark.io.locations import escape_glob, resolve_uri

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(frozen=True)
class StagingArea:
    directory: str | None = None
    """A directory shared by the driver and the executors. If None, models are collected to the driver."""
    show_progress: Callable[[str], AbstractContextManager] = nullcontext
    """Takes a stage name, and returns a context manager that displays it while the stage runs."""
    check_input: Callable[[str, "DataFrame"], None] = lambda location, table: None
    """Takes an input's location and its table as read, and raises InputError if the run would replace it."""
    timings: dict[str, float] = field(default_factory=dict)
    """Elapsed seconds by stage name."""

    @property
    def model_directory(self) -> str | None:
        return self.directory and f"{resolve_uri(self.directory)}/models"

    def materialize(self, frame: "DataFrame") -> "DataFrame":
        """Write `frame` to the staging directory and read it back, so that it is computed only once.

        Serverless compute supports neither caching nor checkpoints. Without a directory, `frame` is returned as is.
        """
        if self.directory is None:
            return frame
        storage.create_private_directory(directory := f"{resolve_uri(self.directory)}/tables")
        location = f"{directory}/{uuid4().hex}"
        frame.write.parquet(location)
        return frame.sparkSession.read.schema(frame.schema).parquet(escape_glob(location))

    @contextmanager
    def track_stage(self, name: str) -> Iterator[None]:
        start_time = time.monotonic()
        with self.show_progress(name):
            yield
        self.timings[name] = round(self.timings.get(name, 0) + time.monotonic() - start_time, 1)
