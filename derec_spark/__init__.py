"""DEREC, the synthesizers and hand-back. Public names are imported lazily, so that importing the package is fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simpro_spark.errors import DerecError, InputError

if TYPE_CHECKING:
    from derec_spark.api import audit, detect, run, sample, session, synthesize
    from derec_spark.pipeline.results import PrivacyError, Result
    from derec_spark.single_table.api import impute, synthesize_table
    from derec_spark.single_table.pooling import pool

__all__ = [
    "DerecError",
    "InputError",
    "PrivacyError",
    "Result",
    "audit",
    "detect",
    "impute",
    "pool",
    "run",
    "sample",
    "session",
    "synthesize",
    "synthesize_table",
]

_MODULES = {
    "PrivacyError": "pipeline.results",
    "Result": "pipeline.results",
    "impute": "single_table.api",
    "pool": "single_table.pooling",
    "synthesize_table": "single_table.api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)
