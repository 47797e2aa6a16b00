"""Implements the paper's DEREC-REaLTabFormer, and its control without DEREC.

The parent table contains each log's row count, so value protection bounds a synthetic subject's row count.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from derec_spark.constraints.table_sequence import TableSequence, get_child_name
from derec_spark.encoding.log import EncodedLog, LogEncoder
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.flat.join import (
    build_encoded_log,
    ensure_nonempty_subjects,
    get_joined_sub_columns,
    get_protected_row_counts,
    sample_join,
)
from derec_spark.synthesizers.baselines.flat.synthesizer import MAX_JOINED_ROWS
from derec_spark.synthesizers.baselines.realtabformer.relational_models import ParentTrainingTable, RelationalModels
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights


@dataclass(frozen=True)
class RelationalSynthesizer:
    """Samples logs from RelationalModels. The subclasses differ in the parent table that they train on."""

    models: RelationalModels

    def sample(
        self,
        encoders: Mapping[str, LogEncoder],
        weights: Weights,
        condition_logs: Mapping[str, EncodedLog],
        subject_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> dict[str, EncodedLog]:
        sub_columns_by_log = {name: self._get_parent_sub_columns(name, encoder) for name, encoder in encoders.items()}
        all_sub_columns = [sub_column for sub_columns in sub_columns_by_log.values() for sub_column in sub_columns]
        quantized_values, parent_codes = self.models.sample_parent(
            all_sub_columns, weights, subject_count, options, rng
        )
        column_counts = [len(sub_columns) for sub_columns in sub_columns_by_log.values()]
        blocks = np.split(quantized_values, np.cumsum(column_counts)[:-1], axis=1)
        sampled_row_counts = [
            sub_columns[0].dequantize_values(block[:, 0])
            for sub_columns, block in zip(sub_columns_by_log.values(), blocks, strict=True)
        ]
        row_counts_by_log = ensure_nonempty_subjects(np.column_stack(sampled_row_counts).astype(np.int64))
        encoded_logs = {}
        for (name, encoder), block, row_counts in zip(encoders.items(), blocks, row_counts_by_log.T, strict=True):
            parent_values, child_values = np.split(block, [len(encoder.parent_sub_columns)], axis=1)
            if name in self.models.children:
                child_values = self.models.sample_child(
                    name, encoder.child.sub_columns, weights, parent_codes, row_counts, options, rng
                )
            else:
                child_values = child_values[row_counts > 0]
            encoded_logs[name] = build_encoded_log(encoder, parent_values, child_values, row_counts)
        return encoded_logs

    def _get_parent_sub_columns(self, name: str, encoder: LogEncoder) -> list[SubColumn]:
        """Return the sub-columns of log `name` in the parent table: all of them if the log has no child model."""
        return encoder.parent_sub_columns if name in self.models.children else get_joined_sub_columns({name: encoder})


@dataclass(frozen=True)
class RealtabformerSynthesizer(RelationalSynthesizer):
    """A tabular model of DEREC's parent table, and a relational model of each child table."""

    @property
    def notes(self) -> list[str]:
        return self.models.notes

    @property
    def training_row_count(self) -> None:
        return None

    @classmethod
    def fit(
        cls, logs: Mapping[str, EncodedLog], sampled_logs: Sequence[str], options: TrainingOptions
    ) -> tuple[Self, Weights]:
        subject_indices = np.arange(len(next(iter(logs.values())).parent.quantized_values))
        models, weights = _fit_relational_models(_build_parent_table(logs, subject_indices), logs, options)
        return cls(models), weights


@dataclass(frozen=True)
class ControlSynthesizer(RelationalSynthesizer):
    """Uses the first log as the parent, although subjects repeat in it. A row links to its subject's child rows."""

    training_row_count: int

    @property
    def notes(self) -> list[str]:
        return ["Each synthetic row of the parent log is a subject of its own.", *self.models.notes]

    @classmethod
    def fit(
        cls, logs: Mapping[str, EncodedLog], sampled_logs: Sequence[str], options: TrainingOptions
    ) -> tuple[Self, Weights]:
        (first_name, first_log), *other_logs = logs.items()
        rng = np.random.default_rng(options.seed)
        first_table = sample_join({first_name: first_log}, MAX_JOINED_ROWS[options.resolved_preset], rng)
        other_parents = _build_parent_table(dict(other_logs), first_table.subject_indices)
        parent = ParentTrainingTable(
            first_table.sub_columns + other_parents.sub_columns,
            np.hstack([first_table.quantized_values, other_parents.quantized_values]),
            np.hstack([first_table.is_missing, other_parents.is_missing]),
            first_table.subject_indices,
        )
        models, weights = _fit_relational_models(parent, dict(other_logs), options)
        return cls(models, len(parent.quantized_values)), weights


def _build_parent_table(logs: Mapping[str, EncodedLog], subject_indices: np.ndarray) -> ParentTrainingTable:
    """Return each log's row count and contextual sub-columns for `subject_indices`.

    The contextual cells of a log in which the subject does not occur are marked as missing.
    """
    quantized_values = np.hstack([log.parent.quantized_values for log in logs.values()])
    is_missing = np.hstack(
        [np.outer(log.child.row_counts == 0, np.arange(len(log.parent.sub_columns)) > 0) for log in logs.values()]
    )
    sub_columns = [sub_column for log in logs.values() for sub_column in log.parent.sub_columns]
    return ParentTrainingTable(
        sub_columns, quantized_values[subject_indices], is_missing[subject_indices], subject_indices
    )


def _fit_relational_models(
    parent: ParentTrainingTable, child_logs: Mapping[str, EncodedLog], options: TrainingOptions
) -> tuple[RelationalModels, Weights]:
    time_ordered_tables = TableSequence.from_logs(child_logs, options.hints, options.seed).tables
    row_counts = {name: get_protected_row_counts(log) for name, log in child_logs.items()}
    children = {name: time_ordered_tables[get_child_name(name)] for name in child_logs}
    return RelationalModels.fit(parent, children, row_counts, options)
