"""Reproduces the paper's Table 2 and Figures 7 to 9 from a run that compared synthesizers with --format parquet.

python -m benchmarks.paper_report RUN_DIR [--plot FILE]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure


def format_outcome_counts(comparison: pd.DataFrame, metric: str) -> pd.Series:
    """Return the mean "better / unchanged / worse" counts of `metric` against each other synthesizer."""
    columns = [f"{metric}_{outcome}" for outcome in ("better", "unchanged", "worse")]
    means = comparison.groupby("against", sort=False)[columns].mean()
    return means.apply(lambda row: " / ".join(f"{count:.0f}" for count in row), axis=1)


def plot_comparison(comparison: pd.DataFrame, curves: pd.DataFrame, synthesizer_names: list[str]) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    bar_axis, *axes = figure.subplots(1, 3)
    net_improvement = comparison.assign(net=comparison.p_value_better - comparison.p_value_worse)
    net_improvement = net_improvement.pivot(index="subgroup", columns="against", values="net")
    positions, width = np.arange(len(net_improvement)), 1 / len(synthesizer_names)
    for i, name in enumerate(synthesizer_names[1:], 1):
        bar_axis.bar(positions + i * width - 0.5, net_improvement[name], width, color=f"C{i}")
    bar_axis.set_xticks(positions, net_improvement.index, fontsize="small")
    bar_axis.set(title=f"{synthesizer_names[0]}: pairs improved minus worsened", xlabel="subgroup")
    for axis, distribution_type in zip(axes, ["marginal", "conditional"], strict=True):
        for i, name in enumerate(synthesizer_names):
            synthesizer_curve = curves[(curves.synthesizer == name) & (curves.kind == distribution_type)]
            axis.plot(synthesizer_curve.groupby("p_value").cumulative.mean(), f"C{i}", label=name)
        axis.set(
            title=f"{distribution_type} distributions: lower is better", xlabel="p-value", ylabel="cumulative fraction"
        )
    axes[-1].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    run_metadata = json.loads((args.run_directory / "run.json").read_text())
    synthesizer_names = run_metadata["settings"]["synthesizers"]
    comparison, curves, summary = (
        pd.read_parquet(args.run_directory / "audit" / name) for name in ("comparison", "p_value_curves", "summary")
    )
    comparison = comparison[comparison.synthesizer == synthesizer_names[0]]
    overall, by_subgroup = comparison[comparison.subgroup.isna()], comparison.dropna(subset="subgroup")
    table = {
        "p-value, overall": format_outcome_counts(overall, "p_value"),
        "p-value, mean of subgroups": format_outcome_counts(by_subgroup, "p_value"),
        "distance, overall": format_outcome_counts(overall, "distance"),
    }
    print(f"{synthesizer_names[0]}, better / unchanged / worse")
    print(pd.DataFrame(table).T.to_string(), end="\n\n")
    mean_scores = summary[summary.subgroup.isna()].set_index("synthesizer")[["mean_p_value", "mean_distance"]]
    seconds = pd.DataFrame(run_metadata["models"]).groupby("synthesizer").seconds.sum()
    print(mean_scores.assign(training_seconds=seconds).round(3).to_string())
    if args.plot:
        plot_comparison(by_subgroup, curves.dropna(subset="subgroup"), synthesizer_names).savefig(args.plot, dpi=80)


if __name__ == "__main__":
    main()
