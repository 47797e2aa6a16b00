"""Defines the result of a command, and the error that the privacy gate raises."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from simpro_spark.errors import DerecError

if TYPE_CHECKING:
    from derec_spark.io.validation import Tables
    from derec_spark.pipeline.bundle import ModelBundle
    from simpro_spark import Audit


@dataclass(frozen=True, kw_only=True)
class Result:
    record: dict[str, Any]
    """The content of run.json: settings, seed, counts, models and timings."""
    audit: "Audit | None" = None
    """The audit. That of `synthesize` contains only the privacy checks."""
    synthetic: "Tables" = field(default_factory=dict)
    parties: "Mapping[str, Tables]" = field(default_factory=dict)
    """Per party: its own real log, and synthetic rows of the others keyed by its own subjects."""
    models: "ModelBundle | None" = None


class PrivacyError(DerecError):
    """The privacy gate rejected the output. `result` has the audit and the run metadata, but no rows or models."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result
