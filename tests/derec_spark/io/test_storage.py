from types import SimpleNamespace

import pytest
from pyarrow import fs

from derec_spark.io import storage


@pytest.mark.parametrize("name", ["my%20out", "my out", "café", "run#1", "run?a=1", "50%"])
def test_a_remote_path_is_literal_as_in_hadoop(monkeypatch, name):
    # Each `mock:` URI opens a new, empty file system, so the test substitutes a shared one.
    filesystem, parse_uri = fs.FileSystem.from_uri("mock:///")[0], fs.FileSystem.from_uri
    monkeypatch.setattr(fs, "FileSystem", SimpleNamespace(from_uri=lambda uri: (filesystem, parse_uri(uri)[1])))

    storage.write_bytes(f"mock:///pending/{name}/file", b"content")
    storage.move_path("mock:///pending", "mock:///out")

    assert storage.list_files("mock:///out") == [f"{name}/file"]
    assert storage.read_bytes(f"mock:///out/{name}/file") == b"content"
