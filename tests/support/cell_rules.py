"""Discovers the cell rules of one made-up log, and samples it with a barely trained model."""

import numpy as np
import pandas as pd

from derec_spark.config.hints import Hints
from derec_spark.constraints.cell_summary import summarize_cell_rules
from derec_spark.constraints.table_sequence import TableSequence, build_condition_graph
from derec_spark.encoding.batch import encode_batch
from derec_spark.synthesizers.model import TrainedModel, train_model
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from tests.support.joint_batches import build_batch, convert_to_frames

PARENT_COLUMNS = ("tier", "born_on")
HIGH_TEMPERATURE = 20.0


def generate_rows(rng, subject_count=200, max_row_count=6, min_row_count=1):
    """Return `subject_id` and each row's `position` in its subject."""
    subjects = np.repeat(np.arange(subject_count), rng.integers(min_row_count, max_row_count + 1, subject_count))
    return pd.DataFrame({"subject_id": subjects, "position": pd.Series(subjects).groupby(subjects).cumcount()})


def generate_times(rng, rows, max_gap_seconds=10**6):
    """Return times that increase within each subject of `rows`."""
    seconds = pd.Series(rng.integers(1, max_gap_seconds, len(rows))).groupby(rows.subject_id).cumsum()
    return pd.Timestamp("2023-01-01") + pd.to_timedelta(seconds, "s")


def find_rules(log, is_discovery_enabled=True, **hints):
    """Return the hint values of the rules in `log`, by hint."""
    log_hints = {"log": Hints(**hints)}
    _, logs = encode_batch(_build_log_batch(log), log_hints)
    sequence, rules = TableSequence.from_logs(logs, log_hints, 0, is_discovery_enabled), {}
    for name, condition_names in build_condition_graph(["log"], independent_logs=False).items():
        for summary in summarize_cell_rules(sequence.build_table_plan(name, condition_names), sequence.tables[name]):
            assert summary.columns[0] in summary.description and summary.subject_count >= 5
            rules.setdefault(summary.hint, []).append(summary.value)
    return rules


def fit_model(log, **hints):
    model = train_model(_build_log_batch(log), TrainingOptions(steps=2, hints={"log": Hints(**hints)}))
    return TrainedModel.from_bytes(model.to_bytes())


def sample_log(log, **hints):
    """Return rows that are nearly uniform among those that the rules allow."""
    batch = fit_model(log, **hints).sample(400, SamplingOptions(temperature=HIGH_TEMPERATURE))
    return convert_to_frames(batch)["log"]


def pair_consecutive_rows(log, time_column, key="subject_id"):
    """Return the previous and the current row of each consecutive pair."""
    log = log.sort_values([key, time_column], kind="stable")
    has_previous = log.duplicated(key)
    assert has_previous.sum() > 100
    return log.shift()[has_previous], log[has_previous]


def _build_log_batch(log):
    return build_batch({"log": log.drop(columns="position", errors="ignore")}, PARENT_COLUMNS)
