"""Analyzes the grid: flags the pairs that differ, and computes SIMPRO's three aspects for pairs of synthesizers."""

from itertools import permutations

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, ks_2samp, norm

from simpro_spark.data.schema import AuditSchema, Method

FALSE_DISCOVERY_RATE = 0.05
P_VALUE_THRESHOLD = 0.333
"""The paper's T: a pair whose p-value changes by no more than this counts as unchanged."""

CURVE_POINT_COUNT = 41
BANDWIDTH = 0.06
WORST_PAIR_COUNT = 6

OUTCOMES = ["better", "unchanged", "worse"]
_COMPARISON_TYPES = {
    **dict.fromkeys(["synthesizer", "against", "subgroup"], object),
    **dict.fromkeys(["similarity_statistic", "similarity_p_value"], float),
    **{f"p_value_{outcome}": int for outcome in OUTCOMES},
    "distance_threshold": float,
    **{f"distance_{outcome}": int for outcome in OUTCOMES},
}


def flag_differences(grid: pd.DataFrame) -> pd.DataFrame:
    """Return `grid` with `q_value` (Benjamini-Hochberg within each synthesizer and subgroup) and `differs`."""
    q_values = grid.groupby(["synthesizer", "subgroup"], dropna=False)["p_pair"].transform(false_discovery_control)
    return grid.assign(q_value=q_values, differs=q_values <= FALSE_DISCOVERY_RATE)


def summarize_grid(grid: pd.DataFrame, schema: AuditSchema) -> pd.DataFrame:
    """Aggregate `grid` by synthesizer and subgroup. A link is a pair of columns from different logs."""
    log_indices = {name: schema.locate_column(name)[0] for name in schema.column_names}
    is_link = grid["given"].map(log_indices) != grid["target"].map(log_indices)
    annotated = grid.assign(link=is_link, differing_link=is_link & grid["differs"])
    summary = annotated.groupby(["synthesizer", "subgroup"], dropna=False, sort=False).agg(
        pairs=("differs", "size"),
        differing=("differs", "sum"),
        links=("link", "sum"),
        differing_links=("differing_link", "sum"),
        mean_p_value=("p_value", "mean"),
        mean_distance=("distance", "mean"),
    )
    return summary.reset_index()


def compare_synthesizers(grid: pd.DataFrame) -> pd.DataFrame:
    """Return a row per subgroup and ordered pair of synthesizers in `grid`.

    "better" refers to the first of the pair.
    """
    rows = []
    for subgroup, subgroup_grid in grid.groupby("subgroup", dropna=False, sort=False):
        for (name, first), (against, second) in permutations(subgroup_grid.groupby("synthesizer", sort=False), 2):
            rows.append([name, against, subgroup, *_compute_aspects(first, second)])
    return pd.DataFrame(rows, columns=list(_COMPARISON_TYPES)).astype(_COMPARISON_TYPES)


def _compute_aspects(first: pd.DataFrame, second: pd.DataFrame) -> list[float]:
    """Return SIMPRO's three aspects for the grids `first` and `second`, which list the same pairs in order."""
    similarity = ks_2samp(first["p_value"], second["p_value"], method="asymp" if len(first) > 1 else "exact")
    p_gain = first["p_value"].to_numpy() - second["p_value"].to_numpy()
    distance_gain = np.round(second["distance"].to_numpy() - first["distance"].to_numpy(), 12)
    threshold = float(np.median(np.abs(distance_gain)))
    return [
        similarity.statistic,
        similarity.pvalue,
        *_count_outcomes(p_gain, P_VALUE_THRESHOLD),
        threshold,
        *_count_outcomes(distance_gain, threshold),
    ]


def _count_outcomes(gains: np.ndarray, threshold: float) -> list[int]:
    better_count, worse_count = int((gains > threshold).sum()), int((gains < -threshold).sum())
    return [better_count, len(gains) - better_count - worse_count, worse_count]


def compute_p_value_curves(grid: pd.DataFrame) -> pd.DataFrame:
    """Return the density and the CDF of the p-values in `grid`, separately for marginals and conditionals."""
    points = np.linspace(0, 1, CURVE_POINT_COUNT)
    bin_centers = np.linspace(0, 1, 201)
    # A Gaussian kernel, reflected at both ends so that no mass leaves the unit interval.
    kernel = sum(
        norm.pdf(points[:, None], centers, BANDWIDTH) for centers in (bin_centers, -bin_centers, 2 - bin_centers)
    )
    annotated = grid.assign(kind=np.where(grid["given"] == grid["target"], "marginal", "conditional"))
    curves = []
    groups = annotated.groupby(["synthesizer", "subgroup", "kind"], dropna=False, sort=False)
    for group_key, p_values in groups["p_value"]:
        density = kernel @ np.bincount(np.rint(p_values * 200).astype(int), minlength=len(bin_centers)) / len(p_values)
        cumulative = np.searchsorted(np.sort(p_values), points, side="right") / len(p_values)
        curves += [(*group_key, *point) for point in zip(points, density, cumulative, strict=True)]
    return pd.DataFrame(curves, columns=["synthesizer", "subgroup", "kind", "p_value", "density", "cumulative"])


def select_worst_pairs(grid: pd.DataFrame, method: Method) -> list[tuple[str, str]]:
    """Return the worst pairs in `grid`, one synthesizer's overall rows. Each column appears in at most two.

    The distance is weighted by 1 - p_value, since sampling noise inflates it for high-cardinality columns. With
    `method` "paper", distances have units and only break ties.
    """
    severity = (1 - grid["p_value"]) * (grid["distance"] if method == "safe" else 1)
    ranked = grid.assign(severity=severity).sort_values(["differs", "severity", "distance"], ascending=False)
    selected_pairs: list[tuple[str, str]] = []
    for given, target in zip(ranked["given"], ranked["target"], strict=True):
        occurrence_count = max(sum(name in pair for pair in selected_pairs) for name in (given, target))
        if given != target and occurrence_count < 2 and (target, given) not in selected_pairs:
            selected_pairs.append((given, target))
        if len(selected_pairs) == WORST_PAIR_COUNT:
            break
    return selected_pairs
