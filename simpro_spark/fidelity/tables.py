"""Builds all of the audit's fidelity tables."""

from functools import partial

import pandas as pd

from simpro_spark.data.schema import HOLDOUT, HOLDOUT_SOURCE, REAL_SOURCE, Method
from simpro_spark.execution.inputs import AnyAuditInput
from simpro_spark.fidelity import comparison
from simpro_spark.fidelity.histograms import build_histogram_tables, build_row_count_histograms
from simpro_spark.fidelity.job import Subsample, compute_grid

_SUBSAMPLE_SOURCE = REAL_SOURCE
"""The subsample's name in the grid. No synthesizer can have it."""


def build_fidelity_tables(audit_input: AnyAuditInput, method: Method, names: list[str]) -> dict[str, pd.DataFrame]:
    """Return the fidelity tables by name. `names` lists the holdout, if any, then the synthesizers, primary first."""
    schema, sizes, sources = audit_input.schema, audit_input.sizes, [REAL_SOURCE, *names]
    primary_index = 1 + (HOLDOUT_SOURCE in names)
    # Sampling noise inflates the distances of small datasets, so compare with the holdout at equal size.
    smaller_index, larger_index = sorted(
        [HOLDOUT, primary_index], key=lambda dataset_index: sizes.subject_counts[dataset_index]
    )
    has_ceiling = method == "safe" and HOLDOUT_SOURCE in names and sizes.subject_counts[smaller_index] > 0
    subsample = (
        Subsample(larger_index, sizes.subject_counts[smaller_index] / sizes.subject_counts[larger_index])
        if has_ceiling
        else None
    )
    full_grid = comparison.flag_differences(compute_grid(audit_input, method, [*names, _SUBSAMPLE_SOURCE], subsample))
    summary = comparison.summarize_grid(full_grid, schema)
    flagged = full_grid[full_grid["synthesizer"] != _SUBSAMPLE_SOURCE]
    grid, is_holdout = flagged.drop(columns=["q_value", "differs"]), flagged["synthesizer"] == HOLDOUT_SOURCE
    pairs = comparison.select_worst_pairs(
        flagged[(grid["synthesizer"] == sources[primary_index]) & grid["subgroup"].isna()], method
    )
    marginal_histograms, pair_histograms = audit_input.run_on_sample(
        partial(build_histogram_tables, schema, sources, primary_index, pairs), with_category_texts=True
    )
    tables = {
        "grid": grid[~is_holdout],
        "differences": flagged[flagged["differs"]].drop(columns="differs"),
        "summary": summary[summary["synthesizer"] != _SUBSAMPLE_SOURCE],
        "comparison": comparison.compare_synthesizers(grid[~is_holdout]),
        "p_value_curves": comparison.compute_p_value_curves(grid),
        "worst_pairs": pair_histograms,
        "shapes": marginal_histograms,
        "lengths": build_row_count_histograms(schema, sources, sizes),
        "sizes": pd.DataFrame(
            {"source": sources, "subjects": sizes.subject_counts, "rows": sizes.row_counts.sum(axis=1)}
        ),
    }
    if HOLDOUT_SOURCE in names:
        tables["holdout_grid"] = grid[is_holdout]
    if has_ceiling:
        ceiling = summary[
            summary["synthesizer"].isin([sources[smaller_index], _SUBSAMPLE_SOURCE]) & summary["subgroup"].isna()
        ]
        ceiling = ceiling.assign(
            synthesizer=[sources[smaller_index], sources[larger_index]], subjects=sizes.subject_counts[smaller_index]
        )
        tables["ceiling"] = ceiling.drop(columns="subgroup")
    return {name: table.reset_index(drop=True) for name, table in tables.items()}
