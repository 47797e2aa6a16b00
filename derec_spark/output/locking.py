"""An exclusive lock on a local output directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from derec_spark.io.locations import format_location
from simpro_spark.errors import InputError


@contextmanager
def hold_file_lock(uri: str) -> Iterator[None]:
    """Create and `flock` a local directory. The kernel releases the lock however the process ends."""
    if not uri.startswith("file:"):
        yield
        return
    path = format_location(uri)
    is_new = not os.path.exists(path)
    try:
        os.makedirs(path, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"{path} cannot be the output directory: {error.strerror}. Choose another --out.") from None
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        _acquire_lock(descriptor, path)
        if is_new:
            stack.callback(_remove_empty_directory, path)
        yield


def _remove_empty_directory(path: str) -> None:
    with suppress(OSError):
        os.rmdir(path)


def _acquire_lock(descriptor: int, path: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    except OSError:
        pass  # A mounted object store has no locks. There, claim.json detects a concurrent run.
