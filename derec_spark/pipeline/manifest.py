"""Writing and verifying models.json, the manifest of a models directory."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from derec_spark.config.format_version import MODEL_FORMAT_VERSION, check_format_version
from derec_spark.io import storage
from derec_spark.synthesizers.serialization import parse_model_file
from simpro_spark.errors import InputError

MANIFEST_FILE_NAME = "models.json"


def write_manifest(directory: str, content: Mapping[str, Any], file_checksums: Mapping[str, str]) -> None:
    """Write `content` with the format version, the SHA-256 of each model file, and a checksum of all three."""
    manifest = {**content, "format_version": MODEL_FORMAT_VERSION, "file_checksums": file_checksums}
    manifest["checksum"] = _hash_manifest(manifest)
    storage.write_bytes(f"{directory}/{MANIFEST_FILE_NAME}", json.dumps(manifest, indent=1).encode())


def read_manifest(directory: str) -> tuple[int, dict[str, Any], dict[str, str] | None]:
    """Return the manifest's format version, its verified content, and its file checksums (None in format 1)."""
    if not storage.path_exists(location := f"{directory}/{MANIFEST_FILE_NAME}"):
        raise InputError(f"{directory} contains no {MANIFEST_FILE_NAME}. Give the models directory of a finished run.")
    try:
        manifest = json.loads(storage.read_bytes(location))
        check_format_version(manifest["format_version"], MODEL_FORMAT_VERSION, location)
        if manifest["format_version"] > 1 and manifest.pop("checksum") != _hash_manifest(manifest):
            raise build_manifest_error(directory)
    except (ValueError, KeyError, TypeError):
        raise build_manifest_error(directory) from None
    return manifest.pop("format_version"), manifest, manifest.pop("file_checksums", None)


def verify_model_files(directory: str, file_names: Sequence[str], file_checksums: Mapping[str, str] | None) -> None:
    """Raise InputError unless each file exists, matches its checksum, and is a model file of a known format."""
    for file_name in file_names:
        if not storage.path_exists(location := f"{directory}/{file_name}"):
            raise InputError(f"{location} is listed in {MANIFEST_FILE_NAME} and is missing. Copy the whole directory.")
        content = storage.read_bytes(location)
        if file_checksums is not None and file_checksums.get(file_name) != sha256(content).hexdigest():
            raise InputError(
                f"{location} is damaged: it does not match its checksum in {MANIFEST_FILE_NAME}. "
                "Restore it, or train the models again."
            )
        parse_model_file(content, location)


def build_manifest_error(directory: str) -> InputError:
    return InputError(f"{directory}/{MANIFEST_FILE_NAME} is damaged. Restore it, or train the models again.")


def _hash_manifest(manifest: Mapping[str, Any]) -> str:
    return sha256(json.dumps(manifest).encode()).hexdigest()
