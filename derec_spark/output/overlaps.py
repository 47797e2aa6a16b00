"""Rejecting an output location that would replace an input, or become part of one."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pyspark.sql import DataFrame

from derec_spark.config.sections import OutputConfig
from derec_spark.io.locations import get_mounted_path, is_catalog_name, resolve_uri, split_uri
from simpro_spark.errors import InputError

_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3", "abfss": "abfs", "wasbs": "wasb"}


@dataclass(frozen=True)
class _CanonicalLocation:
    """A location without symbolic links, scheme aliases and port."""

    scheme: str
    host: str
    """Empty for the scheme's default host, which can be any host."""
    components: tuple[str, ...]

    @staticmethod
    def from_location(location: str) -> "_CanonicalLocation":
        uri = resolve_uri(location)
        mounted_path = get_mounted_path(uri)
        scheme, authority, path = ("file", "", os.path.realpath(mounted_path)) if mounted_path else split_uri(uri)
        return _CanonicalLocation(
            _SCHEME_ALIASES.get(scheme.lower(), scheme.lower()),
            re.sub(r":\d+$", "", authority).lower(),
            tuple(filter(None, path.split("/"))),
        )

    def contains_location(self, other: "_CanonicalLocation", *, as_glob: bool = False) -> bool:
        """Return whether `other` is at or below this location or, with `as_glob`, a path that it matches."""
        return (
            self.scheme == other.scheme
            and (self.host == other.host or not (self.host and other.host))
            and len(self.components) <= len(other.components)
            and all(
                name == pattern or (as_glob and fnmatchcase(name, pattern.replace("[^", "[!")))
                for pattern, name in zip(self.components, other.components, strict=False)
            )
        )


def get_files_directory(config: OutputConfig) -> str:
    """Return the directory for run.json, the report and the models."""
    if not config.out:
        raise InputError("Name the output directory with --out DIR.")
    if not is_catalog_name(config.out):
        if config.files:
            raise InputError("--files requires a catalog schema as --out. An output directory also receives the files.")
        return config.out
    if not config.files:
        raise InputError(
            f"--out {config.out} is read as a catalog schema, which cannot contain files. Give a directory or Volume "
            f"for the report with --files DIR, or write ./{config.out} for a directory."
        )
    return config.files


def reject_overlapping_inputs(config: OutputConfig, inputs: Sequence[str]) -> None:
    """Reject the overlaps that the locations alone show. `is_source_location` finds the others after reading."""
    reject_inputs_inside_output(config, inputs)
    for location in inputs:
        if _is_inside_input(get_files_directory(config), location):
            raise InputError(f"--out is inside the input {location}, and would be read as part of it. Choose another.")


def reject_inputs_inside_output(config: OutputConfig, inputs: Sequence[str]) -> None:
    output_directory = get_files_directory(config)
    for location in inputs:
        if _is_inside_output(location, output_directory):
            raise build_replaced_input_error(location)


def build_replaced_input_error(location: str) -> InputError:
    return InputError(f"The input {location} is part of the output that the run would replace. Choose another --out.")


def has_overlap(input_location: str, output_location: str) -> bool:
    """Return whether one location contains the other. `input_location` may be a glob."""
    return _is_inside_output(input_location, output_location) or _is_inside_input(output_location, input_location)


def is_source_location(location: str, table: DataFrame) -> bool:
    """Return whether `table` reads a file of the directory, file or catalog table at `location`.

    The files are compared, so neither a glob, a view, another name nor `fs.defaultFS` hides the overlap.
    """
    if not is_catalog_name(location):
        return any(map(_CanonicalLocation.from_location(location).contains_location, _list_input_files(table)))
    spark = table.sparkSession
    return spark.catalog.tableExists(location) and not _list_input_files(table).isdisjoint(
        _list_input_files(spark.table(location))
    )


def _list_input_files(table: DataFrame) -> set[_CanonicalLocation]:
    uris = (unquote(uri).replace("file:///", "file:/", 1) for uri in table.inputFiles())
    return set(map(_CanonicalLocation.from_location, uris))


def _is_inside_output(input_location: str, output_location: str) -> bool:
    output = _CanonicalLocation.from_location(output_location)
    return output.contains_location(_CanonicalLocation.from_location(input_location))


def _is_inside_input(output_location: str, input_location: str) -> bool:
    output = _CanonicalLocation.from_location(output_location)
    patterns = {input_location, *_expand_braces(input_location)}
    return any(_CanonicalLocation.from_location(path).contains_location(output, as_glob=True) for path in patterns)


def _expand_braces(pattern: str) -> Iterator[str]:
    """Yield one glob for each combination of the alternatives `{a,b}` in `pattern`."""
    if not (match := re.search(r"\{([^{}]*)\}", pattern)):
        yield pattern
        return
    for alternative in match[1].split(","):
        yield from _expand_braces(pattern[: match.start()] + alternative + pattern[match.end() :])
