"""Maps file name extensions to formats and compression codecs."""

_COMPRESSION_EXTENSIONS = {"gz": "gzip", "bz2": "bz2"}
_FORMATS_BY_EXTENSION = {
    "parquet": "parquet",
    "pq": "parquet",
    "csv": "csv",
    "tsv": "csv",
    "tab": "csv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
}
UNSUPPORTED_EXTENSIONS = ("avro", "feather", "ods", "orc", "xls", "xlsx", "zip")
KNOWN_EXTENSIONS = {*_FORMATS_BY_EXTENSION, *_COMPRESSION_EXTENSIONS, *UNSUPPORTED_EXTENSIONS, "delta", "txt"}


def get_extension(path: str) -> str:
    """Return the last extension of `path` that is not a compression's, in lower case: "csv" for a.CSV.gz."""
    suffixes = path.rstrip("/").rpartition("/")[2].lower().split(".")[1:]
    return next((suffix for suffix in reversed(suffixes) if suffix not in _COMPRESSION_EXTENSIONS), "")


def get_compression(path: str) -> str | None:
    """Return Arrow's name for the codec that the last extension of `path` denotes, in any letter case."""
    return _COMPRESSION_EXTENSIONS.get(path.rpartition(".")[2].lower())


def infer_format_from_extension(path: str) -> str | None:
    return _FORMATS_BY_EXTENSION.get(get_extension(path))
