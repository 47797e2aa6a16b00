"""Defines the format versions of run.json and of stored models."""

from simpro_spark.errors import InputError

MODEL_FORMAT_VERSION = 2
"""The version of models.json and the model files. Format 1 has no checksums, and uses other field names."""
RUN_FORMAT_VERSION = 1
"""The version of run.json."""


def check_format_version(version: int, max_version: int, location: str) -> None:
    if version > max_version:
        raise InputError(
            f"{location} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade derec-simpro."
        )
