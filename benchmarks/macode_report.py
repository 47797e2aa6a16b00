"""Prints tables and saves a plot of the trials that benchmarks.macode wrote."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.macode_missingness import MECHANISMS

UTILITY_METRICS = ["smape", "f1", "auc", "feature_selection"]
PRIVACY_METRICS = ["k_anonymity", "closest_record", "attribute_disclosure"]
IMPUTATION_METRICS = ["bias", "coverage", "width"]
LINE_STYLES = {"small": "-", "published": "--"}


def format_table(trials: pd.DataFrame, group_columns: list[str], metrics: list[str]) -> str:
    groups = trials.groupby(group_columns)
    return groups[metrics].mean().assign(seeds=groups.size()).round(3).to_string()


def plot_trials(complete_data_trials: pd.DataFrame, missing_data_trials: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 6), layout="constrained")
    top, bottom = figure.subfigures(2)
    _plot_tradeoff(top.subplots(1, 3), complete_data_trials)
    axes = bottom.subplots(1, 5)
    for axis, metric in zip(axes, ["smape", "f1", *IMPUTATION_METRICS], strict=True):
        for (preset, mechanism), trials in missing_data_trials.groupby(["preset", "mechanism"]):
            style = f"C{list(MECHANISMS).index(mechanism)}{LINE_STYLES[preset]}"
            axis.plot(trials.groupby("rate")[metric].mean(), style, label=f"{mechanism}, {preset}")
        axis.set(xlabel="missing rate", title=metric, xticks=missing_data_trials.rate.unique())
    bottom.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, fontsize="small")
    return figure


def _plot_tradeoff(axes: list, complete_data_trials: pd.DataFrame) -> None:
    is_real = complete_data_trials.method == "real half"
    for axis, metric in zip(axes, ["smape", "f1", "feature_selection"], strict=True):
        for preset, trials in complete_data_trials[~is_real].groupby("preset"):
            means = trials.groupby("method")[["closest_record", metric]].mean()
            axis.plot(*means.T.to_numpy(), f"o{LINE_STYLES[preset]}", label=preset)
            for method, point in means.iterrows():
                axis.annotate(method, tuple(point), (4, 4), textcoords="offset points", fontsize="x-small")
        axis.plot(
            *complete_data_trials.loc[is_real, ["closest_record", metric]].mean(),
            "k*",
            markersize=10,
            label="real half",
        )
        axis.set(xlabel="distance to closest record", title=metric.replace("_", " "))
        axis.margins(0.1)
    axes[0].legend(fontsize="small")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    trials = pd.read_json(args.trials, lines=True)
    complete_data_trials, missing_data_trials = trials[trials.mechanism.isna()], trials[trials.method == "MaCoDE"]
    primary_trials = trials[(trials.mechanism == "MAR") & (trials.rate.round(1) == 0.3)]
    tables = [
        format_table(complete_data_trials, ["preset", "method"], [*UTILITY_METRICS, *PRIVACY_METRICS, "seconds"]),
        format_table(missing_data_trials, ["preset", "mechanism", "rate"], [*UTILITY_METRICS, *IMPUTATION_METRICS]),
        format_table(
            primary_trials, ["preset", "method"], [*IMPUTATION_METRICS, "rmse", "negative_fraction", "seconds"]
        ),
    ]
    print(*tables, sep="\n\n")
    if args.plot:
        plot_trials(complete_data_trials, missing_data_trials).savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
