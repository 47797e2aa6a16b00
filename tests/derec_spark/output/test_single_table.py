import pytest

from derec_spark.io import storage
from derec_spark.output import single_table
from simpro_spark.errors import InputError


@pytest.fixture
def output_path(tmp_path, monkeypatch):
    """An existing CSV file. `publish_table` writes its first argument as the content, without Spark."""
    monkeypatch.setattr(
        single_table, "write_table", lambda table, uri, _: storage.write_bytes(f"{uri}/part-0-a", table)
    )
    (path := tmp_path / "t.csv").write_bytes(b"old")
    return path


def fail_second_move(patch):
    def move_path(location, destination):
        if "/part-" in location:
            raise OSError("move failed")
        original_move_path(location, destination)

    original_move_path = storage.move_path
    patch.setattr(storage, "move_path", move_path)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_failed_move_restores_the_previous_table(output_path, monkeypatch):
    fail_second_move(monkeypatch)
    with pytest.raises(OSError, match="move failed"):
        single_table.publish_table(b"new", str(output_path), "csv")
    assert read_directory(output_path.parent) == {"t.csv": b"old"}


def test_the_next_run_recovers_from_a_kill_between_the_moves(output_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="move failed"):
        fail_second_move(patch)
        patch.setattr(single_table, "_restore_previous_table", lambda *uris: None)
        patch.setattr(storage, "remove_path", lambda uri: None)
        single_table.publish_table(b"new", str(output_path), "csv")
    assert not output_path.exists()

    with pytest.raises(InputError, match="--overwrite"):
        single_table.check_table_destination(None, str(output_path), overwrite=False)
    assert output_path.read_bytes() == b"old"
    single_table.publish_table(b"new", str(output_path), "csv")
    assert read_directory(output_path.parent) == {"t.csv": b"new"}


def test_prefix_directories_belong_to_a_delta_table_only(tmp_path):
    def check_destination():
        single_table.check_table_destination(None, str(tmp_path), overwrite=True)

    storage.write_bytes(f"{tmp_path}/x7/part-00000-a.snappy.parquet", b"")
    with pytest.raises(InputError, match="never replaced"):
        check_destination()
    (tmp_path / "_delta_log").mkdir()
    check_destination()
    (tmp_path / "x7/notes.txt").touch()
    with pytest.raises(InputError, match="never replaced"):
        check_destination()
