"""Builds the template context from an audit's tables. The templates escape every name and value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from simpro_spark.data.protection import MIN_SUBJECTS
from simpro_spark.data.schema import HOLDOUT_SOURCE, REAL_SOURCE
from simpro_spark.fidelity.comparison import P_VALUE_THRESHOLD
from simpro_spark.report.data import AuditData
from simpro_spark.report.text import select_overall_rows

MAX_HEAT_MAP_COLUMNS = 72
MAX_CURVE_SUBGROUPS = 16
MAX_COLOR_DISTANCE = 0.3
MIN_HIGHLIGHT_DIFFERENCE = 0.1
_PALETTE = ["#2563c9", "#d9720b", "#8a4fc7", "#c2356b", "#0e8fa3", "#8a7400", "#6b4a35"]
_REAL_COLORS = {REAL_SOURCE: "#39414d", HOLDOUT_SOURCE: "#7fb08a"}


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    block_ends: list[int]
    """The exclusive end index of each log's columns."""
    cells: list[dict[str, Any]]


def render_report(audit: AuditData) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _format_number, "percent": _format_percent}
    environment.tests["missing"] = pd.isna
    names = [verdict.name for verdict in audit.verdicts]
    colors = {name: _PALETTE[i % len(_PALETTE)] for i, name in enumerate(names)} | _REAL_COLORS
    context = {"audit": audit, "primary_name": names[0], "colors": colors, "min_subjects": MIN_SUBJECTS}
    return environment.get_template("page.html.j2").render(
        context | (_build_fidelity_context(audit) if audit.fidelity else {})
    )


def _build_fidelity_context(audit: AuditData) -> dict[str, Any]:
    tables, primary_name = audit.fidelity, audit.verdicts[0].name
    grid, differences = (select_overall_rows(tables[name], primary_name) for name in ("grid", "differences"))
    grid = grid.merge(differences[["given", "target", "q_value"]], how="left")
    summary = tables["summary"].merge(tables["sizes"], left_on="synthesizer", right_on="source")
    summary = summary.sort_values("source", key=lambda sources: sources == HOLDOUT_SOURCE, kind="stable")
    pair_scores = grid.set_index(["given", "target"])
    curves = tables["p_value_curves"]
    return {
        "sizes": tables["sizes"].to_dict("records"),
        "summary": select_overall_rows(summary).to_dict("records"),
        "subgroups": summary[summary["subgroup"].notna()].to_dict("records"),
        "ceiling": tables["ceiling"].to_dict("records") if "ceiling" in tables else [],
        "heat_map": _build_heat_map(audit, grid),
        "max_color_distance": MAX_COLOR_DISTANCE,
        "min_highlight_difference": MIN_HIGHLIGHT_DIFFERENCE,
        "pairs": [
            {
                "given": given,
                "target": target,
                **pair_scores.loc[(given, target)],
                "matrices": _build_pair_matrices(cells),
            }
            for (given, target), cells in tables["worst_pairs"].groupby(["given", "target"], sort=False)
        ],
        "shapes": _build_histograms(tables["shapes"], "column", primary_name),
        "marginals": grid[grid["given"] == grid["target"]].set_index("given").to_dict("index"),
        "lengths": _build_histograms(tables["lengths"], "log", primary_name),
        "curves": _build_curve_plots(select_overall_rows(curves)),
        "subgroup_curves": {
            name: _build_curve_plots(part) for name, part in list(curves.groupby("subgroup"))[:MAX_CURVE_SUBGROUPS]
        },
        "comparisons": {
            against: rows.to_dict("records")
            for against, rows in tables["comparison"]
            .query("synthesizer == @primary_name")
            .groupby("against", sort=False)
        },
        "threshold": P_VALUE_THRESHOLD,
    }


def _build_heat_map(audit: AuditData, grid: pd.DataFrame) -> HeatMap:
    """Return the heat map of `grid`, limited to the MAX_HEAT_MAP_COLUMNS worst-scoring target columns."""
    intensity = grid["distance"] / MAX_COLOR_DISTANCE if audit.method == "safe" else 1 - grid["p_value"]
    worst_columns = set(intensity.groupby(grid["target"]).mean().nlargest(MAX_HEAT_MAP_COLUMNS).index)
    per_log = [[column.name for column in columns if column.name in worst_columns] for columns in audit.layout.columns]
    column_indices = {name: index for index, name in enumerate(name for names in per_log for name in names)}
    cells = grid.assign(
        intensity=intensity.clip(0, 1), x=grid["target"].map(column_indices), y=grid["given"].map(column_indices)
    )
    block_ends = np.cumsum([len(names) for names in per_log]).tolist()
    return HeatMap(
        list(column_indices),
        block_ends,
        cells.dropna(subset=["x", "y"]).astype({"x": int, "y": int}).to_dict("records"),
    )


def _build_pair_matrices(cells: pd.DataFrame) -> dict[str, list[list[dict[str, Any]]]]:
    """Return each source's matrix of `cells`, highlighting differences of at least MIN_HIGHLIGHT_DIFFERENCE."""
    fractions = cells["share"].fillna(0).groupby([cells["given_position"], cells["position"]])
    cells = cells.assign(
        is_highlighted=fractions.transform("max") - fractions.transform("min") >= MIN_HIGHLIGHT_DIFFERENCE
    )
    return {
        source: [row.to_dict("records") for _, row in source_cells.groupby("given_position")]
        for source, source_cells in cells.groupby("source", sort=False)
    }


def _build_histograms(table: pd.DataFrame, group_column: str, primary_name: str) -> dict[str, dict[str, Any]]:
    """Return, per value of `group_column`, each level's real and synthetic fraction, and the largest fraction."""
    real, synthetic = (table[table["source"] == source] for source in (REAL_SOURCE, primary_name))
    combined = real.assign(synthetic_fraction=synthetic["share"].to_numpy())
    return {
        name: {
            "levels": rows.to_dict("records"),
            "axis_max": rows[["share", "synthetic_fraction"]].fillna(0).to_numpy().max() or 1,
        }
        for name, rows in combined.groupby(group_column, sort=False)
    }


def _build_curve_plots(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return four plots of `table`: the density and the CDF of p-values, for single columns and for pairs."""
    plots = []
    for kind, part in sorted(table.groupby("kind"), key=lambda group: group[0], reverse=True):
        for measure in ("density", "cumulative"):
            y_max = math.ceil(round(part[measure].max(), 6))
            lines = {
                name: list(zip(points["p_value"], points[measure] / y_max, strict=True))
                for name, points in part.groupby("synthesizer", sort=False)
            }
            plots.append({"kind": kind, "measure": measure, "axis_max": y_max, "lines": lines})
    return plots


def _format_number(number: float | None) -> str:
    if number is None or pd.isna(number):
        return ""
    return f"{number:.3f}" if number == 0 or 0.001 <= abs(number) < 100 else f"{number:.2g}"


def _format_percent(fraction: float, decimals: int = 1) -> str:
    return "few" if pd.isna(fraction) else f"{fraction:.{decimals}%}"
