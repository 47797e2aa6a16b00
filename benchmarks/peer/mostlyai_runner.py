# /// script
# requires-python = "==3.13.*"
# dependencies = ["mostlyai-engine==2.7.3"]
# ///
"""Synthesize logs a and b with MOSTLY AI's TabularARGN, at its defaults except for the training time limit.

Three models are trained: a flat one for the columns that are constant within a subject, a sequential one for log a
given those, and a sequential one for log b given those and the subject's rows of log a.

This script has an environment of its own, which `uv sync --script` creates, and imports nothing from the project.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from mostlyai import engine
from mostlyai.engine.domain import ModelEncodingType

SUBJECT_COLUMN = "subject"
MIN_CONSTANT_FRACTION = 0.99
SEQUENCE_PREFIX = "a::"
"""The engine groups sequential context columns into tables by the text before `::`."""


def find_contextual_columns(log: pd.DataFrame) -> list[str]:
    constant_fractions = (log.groupby(SUBJECT_COLUMN).nunique(dropna=False) == 1).mean()
    return [column for column, fraction in constant_fractions.items() if fraction > MIN_CONSTANT_FRACTION]


def get_encoding_type(column: pd.Series) -> ModelEncodingType:
    """Return the engine's default for a scalar column. The engine cannot infer it from a column of lists."""
    if column.dtype.kind in "iuf":
        return ModelEncodingType.tabular_numeric_auto
    return ModelEncodingType.tabular_datetime if column.dtype.kind == "M" else ModelEncodingType.tabular_categorical


def add_sequence_context(parent: pd.DataFrame, child: pd.DataFrame) -> pd.DataFrame:
    """Add each column of `child` to `parent` as one list per subject, which is empty if the subject has no rows."""
    row_indices = child.groupby(SUBJECT_COLUMN).indices
    context = parent.copy()
    for column in child.columns.drop(SUBJECT_COLUMN):
        values = child[column].tolist()
        context[SEQUENCE_PREFIX + column] = [
            [values[index] for index in row_indices.get(subject, [])] for subject in parent[SUBJECT_COLUMN]
        ]
    return context


def fit_and_sample(
    table: pd.DataFrame, max_minutes: float, synthetic_context: pd.DataFrame | None = None, **split_options: object
) -> pd.DataFrame:
    """Sample rows for each subject of `synthetic_context`, or `len(table)` rows if it is None."""
    with tempfile.TemporaryDirectory() as workspace_directory:
        engine.split(table, workspace_dir=workspace_directory, **split_options)
        engine.analyze(workspace_dir=workspace_directory)
        engine.encode(workspace_dir=workspace_directory)
        engine.train(max_training_time=max_minutes, workspace_dir=workspace_directory)
        sample_size = len(table if synthetic_context is None else synthetic_context)
        engine.generate(ctx_data=synthetic_context, sample_size=sample_size, workspace_dir=workspace_directory)
        return pd.read_parquet(Path(workspace_directory) / "SyntheticData")


def synthesize_logs(logs: dict[str, pd.DataFrame], max_minutes: float) -> dict[str, pd.DataFrame]:
    # In the parent table, a column has its log's name as a prefix, because both logs can use one column name.
    parent_names = {
        name: {column: f"{name}_{column}" for column in find_contextual_columns(log)} for name, log in logs.items()
    }
    children = {name: log.drop(columns=list(parent_names[name])) for name, log in logs.items()}
    first_rows = [
        log.drop_duplicates(SUBJECT_COLUMN)[[SUBJECT_COLUMN, *parent_names[name]]].rename(columns=parent_names[name])
        for name, log in logs.items()
    ]
    parent = pd.merge(*first_rows, on=SUBJECT_COLUMN, how="outer")
    keys = {"ctx_primary_key": SUBJECT_COLUMN, "tgt_context_key": SUBJECT_COLUMN}

    synthetic_parent = fit_and_sample(parent, max_minutes, tgt_primary_key=SUBJECT_COLUMN)
    synthetic_a = fit_and_sample(children["a"], max_minutes, synthetic_parent, ctx_data=parent, **keys)
    synthetic_b = fit_and_sample(
        children["b"],
        max_minutes,
        add_sequence_context(synthetic_parent, synthetic_a),
        ctx_data=add_sequence_context(parent, children["a"]),
        ctx_encoding_types={
            SEQUENCE_PREFIX + column: get_encoding_type(values)
            for column, values in children["a"].drop(columns=SUBJECT_COLUMN).items()
        },
        **keys,
    )

    synthetic_logs = {}
    for name, child in {"a": synthetic_a, "b": synthetic_b}.items():
        contextual_values = synthetic_parent.set_index(SUBJECT_COLUMN)[list(parent_names[name].values())]
        contextual_values.columns = list(parent_names[name])
        synthetic_logs[name] = child.join(contextual_values, on=SUBJECT_COLUMN)[logs[name].columns]
    return synthetic_logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset_directory", type=Path, help="holds train_a.parquet and train_b.parquet")
    parser.add_argument("output_directory", type=Path, help="gets the Parquet files a and b")
    parser.add_argument("--minutes", type=float, required=True, help="training time limit per table")
    arguments = parser.parse_args()

    engine.set_random_state(0)
    logs = {
        name: pq.read_table(arguments.dataset_directory / f"train_{name}.parquet").to_pandas(date_as_object=False)
        for name in ("a", "b")
    }
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name, log in synthesize_logs(logs, arguments.minutes).items():
        log.to_parquet(arguments.output_directory / name, index=False)


if __name__ == "__main__":
    main()
