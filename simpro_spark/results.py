"""The result of an audit: its tables, verdicts and report."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from html import escape
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

from simpro_spark.data.findings import Decision, Utility, Verdict
from simpro_spark.report.data import AuditData

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_PRIVACY_TYPES = {"training": float, "holdout": float, "p_value": float, "passed": "boolean"}


@dataclass(frozen=True)
class Audit(AuditData):
    """The results of an audit, exportable as pandas tables, Spark DataFrames or an HTML report."""

    @staticmethod
    def from_verdict(verdict: Verdict) -> "Audit":
        """Return an audit that contains only the privacy `verdict`."""
        return Audit((verdict,))

    def with_findings(
        self, *, decisions: Iterable[Decision] = (), handbacks: Iterable[Verdict] = (), utility: Iterable[Utility] = ()
    ) -> "Audit":
        """Return a copy with `decisions`, `handbacks` and `utility` appended."""
        return replace(
            self,
            decisions=(*self.decisions, *decisions),
            handbacks=(*self.handbacks, *handbacks),
            utility=(*self.utility, *utility),
        )

    @property
    def headline(self) -> str:
        return " ".join(filter(None, [self.fidelity_sentence, self.verdict.message]))

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The report's data, by table name. docs/audit.md describes the columns."""
        checks = [{"synthesizer": v.name, **asdict(c)} for v in (*self.verdicts, *self.handbacks) for c in v.checks]
        privacy = pd.DataFrame(checks, columns=["synthesizer", "measure", "scope", *_PRIVACY_TYPES])
        tables = self.fidelity | {"privacy": privacy.astype(_PRIVACY_TYPES)}
        if self.decisions:
            tables["decisions"] = pd.DataFrame(self.decisions).astype({"kappa": float})
        if self.utility:
            tables["utility"] = pd.DataFrame(self.utility).assign(
                kept=pd.Series([u.kept for u in self.utility], dtype=float)
            )
        return tables

    def frames(self, spark: "SparkSession") -> dict[str, "DataFrame"]:
        from pyspark.sql.pandas.types import from_arrow_schema

        tables = {name: _convert_to_arrow(table) for name, table in self.tables.items()}
        # Spark Connect infers no schema from an empty table.
        return {name: spark.createDataFrame(table, from_arrow_schema(table.schema)) for name, table in tables.items()}

    def html(self) -> str:
        """Render the report as one self-contained HTML page without scripts."""
        from simpro_spark.report.page import render_report

        return render_report(self)

    def _repr_html_(self) -> str:
        # The iframe isolates the report's CSS from the notebook's.
        return f'<iframe sandbox srcdoc="{escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'


def _convert_to_arrow(table: pd.DataFrame) -> pa.Table:
    """Convert `table` to Arrow, keeping the type of string columns that are empty or all null."""
    string_dtypes = {name: "string" for name, dtype in table.dtypes.items() if dtype.kind == "O" or name == "subgroup"}
    return pa.Table.from_pandas(table.astype(string_dtypes), preserve_index=False)
