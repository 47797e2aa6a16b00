"""Isolates the process's global state from third-party training and sampling code."""

import io
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import joblib
import numpy as np

from derec_spark.synthesizers.networks import seed_torch


@contextmanager
def isolate_global_state(rng: np.random.Generator, device: str) -> Iterator[None]:
    """Seed the global Python, NumPy and torch generators from `rng`, and restore their states on exit.

    Inside the block, joblib starts no worker processes, and stdout, stderr, warnings and log records up to WARNING are
    discarded.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    disabled_log_level = logging.root.manager.disable
    seed = int(rng.integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    logging.disable(logging.WARNING)
    try:
        with (
            seed_torch(rng, device),
            joblib.parallel_config(backend="sequential"),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        logging.disable(disabled_log_level)
