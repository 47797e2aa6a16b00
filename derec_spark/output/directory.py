"""One run's exclusive use of its output directory.

A run writes only below the staging directory until its output is complete, and then commits it (see `journal`).
claim.json in the staging directory names the owning run and its seed.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from pyspark.sql import SparkSession

from derec_spark.config.format_version import RUN_FORMAT_VERSION, check_format_version
from derec_spark.io import storage
from derec_spark.io.locations import format_location, resolve_uri
from derec_spark.output.journal import (
    JOURNAL_FILE,
    RUN_METADATA_FILE,
    STAGING_DIRECTORY,
    Commit,
    IncompleteOutputError,
    apply_journal,
    list_pending_files,
    write_journal,
)
from derec_spark.output.locking import hold_file_lock
from derec_spark.output.table_files import find_non_table_files
from derec_spark.runtime.errors import format_error, translate_spark_errors
from derec_spark.subjects.splits import generate_seed
from simpro_spark.errors import DerecError, InputError

REFUSED_DIRECTORY = "refused"
REPORT_FILE = "report.html"
_CLAIM_FILE = f"{STAGING_DIRECTORY}/claim.json"
_TABLES_DIRECTORY = f"{STAGING_DIRECTORY}/tables"
_TOOL_NAME = "derec-simpro"


@dataclass(frozen=True, kw_only=True)
class OutputDirectory:
    uri: str
    get_session: Callable[[], SparkSession]
    previous_outputs: list[str]
    """The paths and catalog tables that the previous run wrote. Nothing else may be replaced."""
    has_finished_run: bool
    seed: int
    """The default seed. It is that of an interrupted run if there is one, so that its models can be reused."""
    stale_staging_entries: Collection[str]
    """The names of the intermediate tables and pending outputs that an interrupted run left."""
    run_id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def staging_uri(self) -> str:
        return f"{self.uri}/{STAGING_DIRECTORY}"

    @property
    def pending_path(self) -> str:
        """The directory, relative to `uri`, in which the new output is written."""
        return f"{_TABLES_DIRECTORY}/{self.run_id}"

    def write_run_metadata(self, run_metadata: dict[str, Any]) -> None:
        content = json.dumps({"tool": _TOOL_NAME, "run_id": self.run_id, **run_metadata}, indent=2, ensure_ascii=False)
        storage.write_bytes(f"{self.uri}/{self.pending_path}/{RUN_METADATA_FILE}", content.encode())

    def apply_commit(self, commit: Commit) -> None:
        # A run that takes over removes pending files, so this list is complete only if it precedes the ownership check.
        commit = replace(commit, pending_files=list_pending_files(self.uri, commit))
        self.check_ownership()
        _reject_unknown_files(self.uri, self.previous_outputs)
        pending_uri = f"{self.uri}/{commit.pending_path}"
        for name in storage.list_entries(pending_uri):
            storage.restrict_to_owner(f"{pending_uri}/{name}")
        write_journal(self.uri, commit)
        _finish_commit(self.uri, self.get_session)

    def remove_stale_staging_entries(self) -> None:
        if storage.path_exists(f"{self.uri}/{JOURNAL_FILE}"):
            return  # On storage without locks, the run that staged them is committing them.
        for name in self.stale_staging_entries:
            storage.remove_path(f"{self.uri}/{_TABLES_DIRECTORY}/{name}")

    def check_ownership(self) -> None:
        """Raise InputError if a later run owns the directory, which is possible on storage without locks."""
        if _read_json_object(f"{self.uri}/{_CLAIM_FILE}").get("run_id") != self.run_id:
            raise InputError(
                f"Another run has taken over {format_location(self.uri)}, so this one stopped. Give each its own --out."
            )


@contextmanager
def lock_output_directory(
    location: str, get_session: Callable[[], SparkSession], *, overwrite: bool
) -> Iterator[OutputDirectory]:
    """Reserve the directory at `location` for one run.

    After an interrupt, the staging directory stays for the next run. After an error, it is as it was before the call.
    """
    uri = resolve_uri(location)
    with hold_file_lock(uri):
        _finish_commit(uri, get_session)
        directory, previous_claim = _inspect_directory(uri, get_session, overwrite)
        storage.create_private_directory(directory.staging_uri)
        _write_claim(uri, {"run_id": directory.run_id, "seed": directory.seed})
        try:
            yield directory
        except Exception:
            directory.check_ownership()
            if not storage.path_exists(f"{uri}/{JOURNAL_FILE}"):
                _restore_staging(directory, previous_claim)
            raise
        storage.remove_path(directory.staging_uri)


def _finish_commit(uri: str, get_session: Callable[[], SparkSession]) -> None:
    try:
        with translate_spark_errors():
            apply_journal(uri, get_session)
    except IncompleteOutputError:
        raise
    except (DerecError, OSError) as error:
        raise DerecError(
            f"The new output is complete in {format_location(uri)}/{STAGING_DIRECTORY}, but committing it "
            f"failed. {format_error(error)} Fix the cause and repeat the command, which first completes the commit."
        ) from error


def _inspect_directory(
    uri: str, get_session: Callable[[], SparkSession], overwrite: bool
) -> tuple[OutputDirectory, dict[str, Any]]:
    """Validate the directory's content. Also return the claim of an interrupted run, or an empty one."""
    run_metadata, claim = _read_json_object(f"{uri}/{RUN_METADATA_FILE}"), _read_json_object(f"{uri}/{_CLAIM_FILE}")
    if run_metadata.get("tool") != _TOOL_NAME:
        run_metadata = {}
    check_format_version(
        run_metadata.get("format_version", 0), RUN_FORMAT_VERSION, f"{format_location(uri)}/{RUN_METADATA_FILE}"
    )
    outputs = [*run_metadata.get("outputs", ()), RUN_METADATA_FILE, *_list_refused_outputs(uri)] if run_metadata else []
    _reject_unknown_files(uri, outputs)
    has_finished_run = run_metadata.get("status") == "done"
    if has_finished_run and run_metadata["run_id"] == claim.get("run_id"):
        # That run ended between its commit and its clean-up.
        storage.remove_path(f"{uri}/{STAGING_DIRECTORY}")
        claim = {}
    if has_finished_run and not overwrite:
        raise InputError(
            f"{format_location(uri)} contains a finished run. Choose another --out, or replace it with --overwrite."
        )
    directory = OutputDirectory(
        uri=uri,
        get_session=get_session,
        previous_outputs=outputs,
        has_finished_run=has_finished_run,
        seed=claim.get("seed") or generate_seed(),
        stale_staging_entries=storage.list_entries(f"{uri}/{_TABLES_DIRECTORY}").keys(),
    )
    return directory, claim


def _list_refused_outputs(uri: str) -> list[str]:
    """Return the paths of the report and the audit tables that a rejected result has beside a finished output."""
    audit_path = f"{REFUSED_DIRECTORY}/audit"
    entries = storage.list_entries(f"{uri}/{audit_path}")
    table_paths = [f"{audit_path}/{name}" for name, is_directory in entries.items() if is_directory]
    return [f"{REFUSED_DIRECTORY}/{REPORT_FILE}", *table_paths]


def _restore_staging(directory: OutputDirectory, previous_claim: dict[str, Any]) -> None:
    """Remove what this run staged, but keep the seed and the models of an interrupted run."""
    if not previous_claim:
        storage.remove_path(directory.staging_uri)
        return
    tables_uri = f"{directory.uri}/{_TABLES_DIRECTORY}"
    for name in storage.list_entries(tables_uri).keys() - directory.stale_staging_entries:
        storage.remove_path(f"{tables_uri}/{name}")
    _write_claim(directory.uri, previous_claim)


def _write_claim(uri: str, claim: dict[str, Any]) -> None:
    storage.write_bytes(f"{uri}/{_CLAIM_FILE}", json.dumps(claim).encode())


def _reject_unknown_files(uri: str, outputs: Collection[str]) -> None:
    if unknown_file := next(_find_unknown_files(uri, "", set(outputs)), None):
        raise InputError(
            f"{format_location(uri)} contains {unknown_file}, which no run of derec wrote, so it is never replaced. "
            "Choose a new or empty directory as --out."
        )


def _find_unknown_files(uri: str, prefix: str, known_paths: Collection[str]) -> Iterator[str]:
    for name, is_directory in sorted(storage.list_entries(f"{uri}/{prefix}").items()):
        path = prefix + name
        if path == STAGING_DIRECTORY or name == ".DS_Store" or (name.startswith(".") and name.endswith(".partial")):
            continue
        if path in known_paths:
            if is_directory:
                yield from (f"{path}/{file}" for file in find_non_table_files(f"{uri}/{path}"))
        elif is_directory and any(known_path.startswith(f"{path}/") for known_path in known_paths):
            yield from _find_unknown_files(uri, f"{path}/", known_paths)
        else:
            yield path


def _read_json_object(location: str) -> dict[str, Any]:
    """Return an empty dict if the file is missing or is not a JSON object."""
    with suppress(ValueError, FileNotFoundError, IsADirectoryError):
        if isinstance(content := json.loads(storage.read_bytes(location)), dict):
            return content
    return {}
