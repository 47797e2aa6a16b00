"""Serializes a model as a safetensors file with JSON metadata in the tensor "description". Loading runs no code."""

import json
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, TypeAdapter

from derec_spark.config.format_version import MODEL_FORMAT_VERSION, check_format_version
from derec_spark.synthesizers.format_upgrade import upgrade_format_1
from simpro_spark.errors import InputError

Weights = dict[str, np.ndarray]


def select_by_prefix(weights: Weights, prefix: str) -> Weights:
    """Return the `weights` whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def serialize_model(metadata: object, metadata_type: Any, weights: Weights) -> bytes:
    metadata_json = TypeAdapter(metadata_type).dump_json(metadata)
    header: Weights = {
        "description": np.frombuffer(metadata_json, np.uint8),
        "format_version": np.array([MODEL_FORMAT_VERSION]),
    }
    tensors = {key: np.asarray(value, order="C") for key, value in weights.items()} | header
    return safetensors.numpy.save(tensors | {"checksum": np.frombuffer(_hash_tensors(tensors), np.uint8)})


def deserialize_model(data: bytes, get_metadata_type: Callable[[dict], Any]) -> tuple[Any, Weights]:
    """Return the metadata and the weights in `data`. `get_metadata_type` maps the JSON metadata to its dataclass."""
    version, metadata, weights = parse_model_file(data)
    try:
        return load_stored_content(version, metadata, get_metadata_type(metadata), weights)
    except (KeyError, ValueError):
        raise _build_damage_error("This file") from None


def load_stored_content(
    version: int, content: dict[str, Any], content_type: Any, weights: Weights
) -> tuple[Any, Weights]:
    """Upgrade `content` and `weights` from the format `version`, and validate `content` as `content_type`.

    An unknown key raises ValueError. Ignoring it would give a renamed field its default value.
    """
    if version == 1:
        content, weights = upgrade_format_1(content, content_type, weights)
    # Pydantic accepts no configuration for a dataclass itself, but applies that of a container to all nested ones.
    [instance] = TypeAdapter(list[content_type], config=ConfigDict(extra="forbid")).validate_python([content])
    return instance, weights


def parse_model_file(data: bytes, display_name: str = "This file") -> tuple[int, dict[str, Any], Weights]:
    """Verify the checksum of `data`, and return its format version, its JSON metadata and its weights."""
    try:
        tensors = safetensors.numpy.load(bytes(data))
        version = tensors["format_version"].item()
        check_format_version(version, MODEL_FORMAT_VERSION, display_name)
        checksum = tensors.pop("checksum", None)
        if version > 1 and (checksum is None or checksum.tobytes() != _hash_tensors(tensors)):
            raise _build_damage_error(display_name)
        del tensors["format_version"]
        return version, json.loads(tensors.pop("description").tobytes()), tensors
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise _build_damage_error(display_name) from None


def _hash_tensors(tensors: Weights) -> bytes:
    digest = sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.tobytes())
    return digest.digest()


def _build_damage_error(display_name: str) -> InputError:
    return InputError(f"{display_name} is not a derec model, or it is damaged. Restore it, or train the model again.")
