"""Audits synthetic logs for fidelity, privacy and utility.

Public names are imported lazily, so that the Spark-free modules can be imported without pyspark.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simpro_spark.api import audit, gate, gate_handback, grid, handback_utility
    from simpro_spark.data.findings import Decision, Utility, Verdict
    from simpro_spark.execution.inputs import Grouped
    from simpro_spark.results import Audit

# PySpark emits this for every Arrow UDF. Both packages are tested on pandas 3, so it is not actionable for users.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)

__all__ = [
    "Audit",
    "Decision",
    "Grouped",
    "Utility",
    "Verdict",
    "audit",
    "gate",
    "gate_handback",
    "grid",
    "handback_utility",
]

_MODULES = {
    "Audit": "results",
    "Decision": "data.findings",
    "Grouped": "execution.inputs",
    "Utility": "data.findings",
    "Verdict": "data.findings",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)
