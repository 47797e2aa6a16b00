"""Summarizes one synthesizer's fidelity in plain language."""

import pandas as pd

from simpro_spark.data.schema import HOLDOUT_SOURCE

MAX_NAMED_COLUMNS = 3


def describe_fidelity(tables: dict[str, pd.DataFrame], name: str) -> str:
    summary, differences = (select_overall_rows(tables[table], name) for table in ("summary", "differences"))
    [row] = summary.itertuples()
    if row.differing:
        links_text = f", among them {row.differing_links:,} of the {row.links:,} that link the logs" * (row.links > 0)
        count_text = f"In {name}, {row.differing:,} of {row.pairs:,} pairs of columns differ"
        sentences = [
            f"{count_text} from the real data beyond chance{links_text}.",
            _describe_worst_columns(differences),
        ]
    else:
        sentences = [f"In {name}, no pair of columns, out of {row.pairs:,}, differs from the real data beyond chance."]
    if "ceiling" in tables:
        ceiling = tables["ceiling"].set_index("synthesizer")
        sentences.append(
            f"On a scale of 0 to 1, its distance from the real data is {ceiling['mean_distance'][name]:.3f}, "
            f"and that of held-out real subjects is {ceiling['mean_distance'][HOLDOUT_SOURCE]:.3f} "
            f"({ceiling['subjects'][name]:,} subjects each)."
        )
    return " ".join(filter(None, sentences))


def select_overall_rows(table: pd.DataFrame, synthesizer: str | None = None) -> pd.DataFrame:
    """Return the rows of `table` that cover all subgroups, optionally for one `synthesizer`."""
    rows = table[table["subgroup"].isna()]
    return rows if synthesizer is None else rows[rows["synthesizer"] == synthesizer]


def _describe_worst_columns(differences: pd.DataFrame) -> str:
    """Name the columns in most of `differences`, since one wrong marginal affects every pair with that column."""
    column_names: list[str] = []
    remaining = differences
    while len(column_names) < MAX_NAMED_COLUMNS and len(remaining) >= len(differences) / 2:
        column_names.append(pd.concat([remaining["given"], remaining["target"]]).mode()[0])
        remaining = remaining[(remaining["given"] != column_names[-1]) & (remaining["target"] != column_names[-1])]
    return f"Most of them involve {' or '.join(column_names)}." if len(remaining) < len(differences) / 2 else ""
