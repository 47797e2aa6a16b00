"""Builds the network's context for a row from the subject's parent, its other logs and its preceding rows."""

from collections.abc import Iterator

import numpy as np

from derec_spark.constraints.plan import GenerationPlan
from derec_spark.constraints.references import ColumnReference, ConditioningTables
from derec_spark.encoding.log import EncodedTable
from derec_spark.synthesizers.joint.features import iter_subject_histograms
from derec_spark.synthesizers.joint.heads.base import DecodingState

POSITION_FEATURE_COUNT = 10
"""The number of leading features in a child's context that describe only the row's position in its sequence."""
EmbeddingsByTable = dict[str, list[np.ndarray]]
"""Level embeddings by table name and sub-column index. The empty name refers to the table being sampled."""


def build_subject_context(
    conditioning: ConditioningTables,
    level_embeddings: EmbeddingsByTable,
    subject_references: list[ColumnReference],
    subject_count: int,
) -> tuple[np.ndarray, list[str]]:
    """Return the features that are constant per subject, and the name of the table that each feature describes.

    They are a constant, the embeddings of `subject_references`, and summaries of the child tables in `conditioning`.
    """
    parts = [("", np.ones((subject_count, 1), np.float32))]
    for reference in subject_references:
        levels = conditioning.get_sub_column(reference).get_levels(conditioning.get_subject_extrema(reference))
        parts.append((reference.table_name, level_embeddings[reference.table_name][reference.sub_column_index][levels]))
    for name, table in conditioning.tables.items():
        if name.endswith("/child"):
            parts += [(name, part) for part in _iter_summary_features(table, level_embeddings[name])]
    return np.hstack([part for _, part in parts]), [name for name, part in parts for _ in part.T]


def _iter_summary_features(table: EncodedTable, level_embeddings: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield, for each sub-column of `table`, each subject's mean level embedding and log2 count of distinct levels."""
    for counts, embeddings in zip(iter_subject_histograms(table), level_embeddings, strict=True):
        yield (counts @ embeddings) / table.row_counts.clip(min=1).astype(np.float32)[:, None]
        yield np.log2(np.diff(counts.indptr).clip(min=0.5), dtype=np.float32)[:, None]


class RowContext:
    """Maintains the context of the next row for a block of subjects."""

    def __init__(
        self,
        plan: GenerationPlan,
        conditioning: ConditioningTables,
        level_embeddings: list[np.ndarray],
        subject_context: np.ndarray,
    ) -> None:
        self._plan = plan
        self._conditioning = conditioning
        self._level_embeddings = level_embeddings
        self._subject_context = subject_context
        self._previous_embeddings = np.zeros(
            (len(subject_context), sum(embeddings.shape[1] for embeddings in level_embeddings)), np.float32
        )
        self._embedding_sums = self._previous_embeddings.copy()
        self._start_times = np.full(len(subject_context), np.nan)

    def build_features(self, state: DecodingState) -> np.ndarray:
        """Return the context of the current row of each active subject in `state`.

        For a child table it consists of position and time features, the embedding of the previous row, the mean
        embedding of all preceding rows, and the subject context.
        """
        subject_count = len(state.remaining_counts)
        if self._plan.is_parent:
            return self._subject_context[:subject_count]
        positions, remaining = np.full(subject_count, state.position), state.remaining_counts
        position_features = [
            np.log1p(positions),
            np.log(remaining),
            np.log(positions + remaining),
            positions / (positions + remaining),
            1 / (positions + 1),
            1 / remaining,
        ]
        position_features += [positions == 0, positions == 1, remaining == 1]
        position_features += (
            [np.zeros(subject_count)]
            if self._plan.time_index is None
            else self._build_time_features(state, self._plan.time_index)
        )
        mean_embeddings = self._embedding_sums[:subject_count] / np.float32(state.position + 0.5)
        return np.hstack(
            [
                np.array(position_features, np.float32).T,
                self._previous_embeddings[:subject_count],
                mean_embeddings,
                self._subject_context[:subject_count],
            ]
        )

    def _build_time_features(self, state: DecodingState, time_index: int) -> list[np.ndarray]:
        """Return features that compare the remaining row count with the remaining time and aligned rows."""
        previous_times, remaining = state.rows.previous_values[:, time_index], state.remaining_counts
        start_times = self._start_times[: len(remaining)] = np.fmin(self._start_times[: len(remaining)], previous_times)
        mean_gaps = (previous_times - start_times + 1) / max(state.position, 1)
        remaining_times = self._conditioning.sub_columns[time_index].upper_bounds[-1] + 1 - previous_times
        log_time_ratio = np.nan_to_num(np.log(remaining_times / (remaining * mean_gaps)))
        features = [np.tanh(log_time_ratio / 2) * np.log(max(state.position, 1))]
        if alignment_index := self._conditioning.alignment_indexes.get(time_index):
            available_counts = alignment_index.count_remaining(
                state.rows.subject_indices,
                alignment_index.find_first_at_or_after(state.rows.subject_indices, previous_times + 0.5),
            )
            features += [
                np.arcsinh(available_counts - remaining),
                available_counts > remaining,
                available_counts < remaining,
                available_counts == 0,
            ]
        return features

    def append_row(self, quantized_values: np.ndarray) -> None:
        sub_columns = enumerate(self._conditioning.sub_columns)
        self._previous_embeddings = np.hstack(
            [
                self._level_embeddings[i].take(sub_column.get_levels(quantized_values[:, i]), axis=0)
                for i, sub_column in sub_columns
            ]
        )
        self._embedding_sums[: len(quantized_values)] += self._previous_embeddings
