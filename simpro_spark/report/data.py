"""The audit results that the report renders."""

from dataclasses import dataclass, field

import pandas as pd

from simpro_spark.data.findings import Decision, Utility, Verdict
from simpro_spark.data.schema import AuditSchema, Method
from simpro_spark.report.text import describe_fidelity


@dataclass(frozen=True)
class AuditData:
    verdicts: tuple[Verdict, ...]
    """One per synthesizer. The first one decides the gate, and the others are compared with it."""
    fidelity: dict[str, pd.DataFrame] = field(default_factory=dict)
    layout: AuditSchema = field(default_factory=lambda: AuditSchema([], []))
    method: Method = "safe"
    decisions: tuple[Decision, ...] = ()
    handbacks: tuple[Verdict, ...] = ()
    utility: tuple[Utility, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The gate's decision: the first synthesizer's verdict, or a hand-back's if only a hand-back failed."""
        return next((v for v in (self.verdicts[0], *self.handbacks) if not v.passed), self.verdicts[0])

    @property
    def fidelity_sentence(self) -> str:
        return describe_fidelity(self.fidelity, self.verdicts[0].name) if self.fidelity else ""
