import fcntl
import itertools
import json

import pytest

from derec_spark.io import storage
from derec_spark.output import directory as directory_module
from derec_spark.output.directory import lock_output_directory
from derec_spark.output.journal import STAGING_DIRECTORY, Commit
from simpro_spark.errors import DerecError, InputError


def lock_directory(path, overwrite=False):
    return lock_output_directory(str(path), None, overwrite=overwrite)


def write_output(path, content, *, overwrite=False, error=None):
    """Run a command that writes two tables, each with a file named after `content`, or raises `error` in between."""
    with lock_directory(path, overwrite) as directory:
        outputs = ["audit/grid", "synthetic/a"]
        for output in outputs:
            storage.write_bytes(f"{directory.uri}/{directory.pending_path}/{output}/part-0-{content}", b"")
            if error:
                raise error
        directory.write_run_metadata({"status": "done", "outputs": outputs})
        directory.apply_commit(
            Commit(pending_path=directory.pending_path, obsolete_paths=["audit", "run.json", "synthetic"])
        )


def list_files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())


def list_output_files(content):
    return [f"audit/grid/part-0-{content}", "run.json", f"synthetic/a/part-0-{content}"]


def test_a_finished_run_is_replaced_only_with_overwrite(tmp_path):
    write_output(tmp_path, "old")
    with pytest.raises(InputError, match="--overwrite"):
        write_output(tmp_path, "new")
    assert list_files(tmp_path) == list_output_files("old")
    write_output(tmp_path, "new", overwrite=True)
    assert list_files(tmp_path) == list_output_files("new")


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    "unknown_file",
    ["notes.txt", "synthetic/notes.txt", "synthetic/a/notes.txt", "refused/notes.txt", "refused/audit/grid/notes.txt"],
)
def test_a_directory_with_an_unknown_file_is_never_replaced(tmp_path, is_finished, unknown_file):
    if is_finished:
        write_output(tmp_path, "old")
    (tmp_path / unknown_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / unknown_file).touch()
    expected_files = list_files(tmp_path)
    with pytest.raises(InputError, match="never replaced"):
        write_output(tmp_path, "new", overwrite=True)
    assert list_files(tmp_path) == expected_files


def test_the_run_json_of_another_program_is_an_unknown_file(tmp_path):
    (tmp_path / "run.json").write_text('{"status": "done", "outputs": []}')
    with pytest.raises(InputError, match="never replaced"):
        write_output(tmp_path, "new", overwrite=True)


def test_a_failed_write_keeps_the_previous_output(tmp_path):
    write_output(tmp_path, "old")
    with pytest.raises(OSError, match="disk full"):
        write_output(tmp_path, "new", overwrite=True, error=OSError("disk full"))
    assert list_files(tmp_path) == list_output_files("old")


def test_a_failed_first_write_leaves_no_directory(tmp_path):
    with pytest.raises(OSError, match="disk full"):
        write_output(tmp_path / "out", "new", error=OSError("disk full"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_one_complete_output_survives_a_crash_at_any_file_operation(tmp_path, monkeypatch, error_type):
    def inject_failure(crash_index, counter, operation):
        def run_operation(*arguments):
            if next(counter) == crash_index:
                raise error_type
            return operation(*arguments)

        return run_operation

    remaining_contents = []
    for crash_index in itertools.count():
        write_output(path := tmp_path / str(crash_index), "old")
        counter = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("write_bytes", "move_path", "remove_path"):
                patch.setattr(storage, name, inject_failure(crash_index, counter, getattr(storage, name)))
            try:
                write_output(path, "new", overwrite=True)
                break
            except (error_type, DerecError):
                pass
        visible_files = [file for file in list_files(path) if not file.startswith(STAGING_DIRECTORY)]
        assert "run.json" not in visible_files or visible_files in (list_output_files("old"), list_output_files("new"))
        with pytest.raises(InputError, match="finished run"):
            write_output(path, "third")
        remaining_contents.append(next((path / "synthetic/a").iterdir()).name.removeprefix("part-0-"))
        assert [file for file in list_files(path) if not file.startswith(STAGING_DIRECTORY)] == list_output_files(
            remaining_contents[-1]
        )
    assert [content for content, _ in itertools.groupby(remaining_contents)] == ["old", "new"]


def test_bad_input_after_an_interrupt_changes_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path, "partial", error=KeyboardInterrupt())
    storage.write_bytes(f"{tmp_path}/{STAGING_DIRECTORY}/models/finished.safetensors", b"weights")
    expected_contents = {file: (tmp_path / file).read_bytes() for file in list_files(tmp_path)}

    with pytest.raises(InputError, match="mistyped"):
        write_output(tmp_path, "other", error=InputError("mistyped"))

    assert {file: (tmp_path / file).read_bytes() for file in list_files(tmp_path)} == expected_contents
    with lock_directory(tmp_path) as directory:
        assert directory.seed == json.loads(expected_contents[f"{STAGING_DIRECTORY}/claim.json"])["seed"]
        directory.remove_stale_staging_entries()
        assert not list(tmp_path.rglob("part-0-partial"))


def test_a_concurrent_run_is_rejected(tmp_path):
    with lock_directory(tmp_path) as first:
        with pytest.raises(InputError, match="Another run is writing"):
            write_output(tmp_path, "second", overwrite=True)
        first.check_ownership()


def test_without_locks_the_earlier_run_stops(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda descriptor, operation: None)
    with pytest.raises(InputError, match="taken over"), lock_directory(tmp_path) as first:
        write_output(tmp_path, "second")
        first.apply_commit(Commit(pending_path=first.pending_path, obsolete_paths=["synthetic"]))
    assert list_files(tmp_path) == list_output_files("second")


@pytest.mark.parametrize("removed_path", ["", "synthetic/a/part-0-new"])
def test_an_incomplete_pending_output_replaces_nothing(tmp_path, monkeypatch, removed_path):
    def write_journal(uri, commit):
        original_write_journal(uri, commit)
        storage.remove_path(f"{uri}/{commit.pending_path}/{removed_path}")

    write_output(tmp_path, "old")
    original_write_journal = directory_module.write_journal
    monkeypatch.setattr(directory_module, "write_journal", write_journal)
    with pytest.raises(DerecError, match="missing"):
        write_output(tmp_path, "new", overwrite=True)
    assert list_files(tmp_path) == list_output_files("old")


def test_pending_files_stay_while_a_journal_exists(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path, "earlier", error=KeyboardInterrupt())
    with lock_directory(tmp_path) as directory:
        directory_module.write_journal(directory.uri, Commit(pending_path="earlier", obsolete_paths=[]))
        directory.remove_stale_staging_entries()
        assert list(tmp_path.rglob("part-0-earlier"))


def test_the_run_that_loses_the_lock_keeps_the_directory(tmp_path, monkeypatch):
    def raise_blocking_error(descriptor, operation):
        raise BlockingIOError

    monkeypatch.setattr(fcntl, "flock", raise_blocking_error)
    with pytest.raises(InputError, match="Another run is writing"):
        write_output(tmp_path / "out", "second")
    assert (tmp_path / "out").is_dir()


def test_a_rejected_result_beside_a_finished_run_is_replaceable(tmp_path):
    write_output(tmp_path, "old")
    for path in ("report.html", "audit/grid/part-0-a"):
        storage.write_bytes(f"{tmp_path}/refused/{path}", b"")
    with lock_directory(tmp_path, overwrite=True) as directory:
        assert {"refused/report.html", "refused/audit/grid"} < set(directory.previous_outputs)


def test_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"tool": "derec-simpro", "format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        write_output(tmp_path, "new", overwrite=True)
