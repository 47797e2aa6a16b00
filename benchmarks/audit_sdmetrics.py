"""Times SDMetrics' multi-table quality report. audit_speed.py runs it with a Python that has sdmetrics and pyarrow.

    audit_sdmetrics.py REAL SYNTHETIC LOG=KEY [LOG=KEY ...]

SDMetrics requires a parent table, so each dataset gets a table of its subject keys. SDMetrics then compares no columns
across logs, and each pair within a log in one direction only.
"""

import sys
import time
from pathlib import Path

import pandas as pd
import sdmetrics
from sdmetrics.reports.multi_table import QualityReport


def read_with_parent_table(directory: str, keys: dict[str, str]) -> dict[str, pd.DataFrame]:
    logs = {log: pd.read_parquet(Path(directory, log)).rename(columns={key: "subject"}) for log, key in keys.items()}
    return {"subjects": pd.concat([log[["subject"]] for log in logs.values()]).drop_duplicates(), **logs}


def build_metadata(tables: dict[str, pd.DataFrame]) -> dict:
    def infer_sdtype(column: pd.Series) -> str:
        return "id" if column.name == "subject" else "numerical" if column.dtype.kind in "iuf" else "categorical"

    table_metadata = {
        log: {"columns": {c: {"sdtype": infer_sdtype(table[c])} for c in table}} for log, table in tables.items()
    }
    table_metadata["subjects"] |= {"primary_key": "subject"}
    relationship = {"parent_table_name": "subjects", "parent_primary_key": "subject", "child_foreign_key": "subject"}
    relationships = [relationship | {"child_table_name": log} for log in tables if log != "subjects"]
    return {"tables": table_metadata, "relationships": relationships}


if __name__ == "__main__":
    real, synthetic = (
        read_with_parent_table(directory, dict(pair.split("=") for pair in sys.argv[3:])) for directory in sys.argv[1:3]
    )
    start, report = time.perf_counter(), QualityReport()
    report.generate(real, synthetic, build_metadata(real), verbose=False)
    seconds, pair_count = time.perf_counter() - start, len(report.get_details("Column Pair Trends"))
    print(f"SDMetrics {sdmetrics.__version__}: {seconds:.1f} s for {pair_count:,} pairs, once the tables are in memory")
