"""The autoregressive pass that training and sampling share: row by row and cell by cell, vectorized over subjects."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from derec_spark.constraints.cells.domain import CellDomain, SequencePosition
from derec_spark.constraints.cells.enforcement import RuleEnforcer
from derec_spark.constraints.cells.source import Scope
from derec_spark.constraints.plan import GenerationPlan, list_aligned_references
from derec_spark.constraints.references import ColumnReference, ConditioningTables, RowBuffer
from derec_spark.encoding.log import EncodedTable
from derec_spark.synthesizers.joint.context import EmbeddingsByTable, RowContext
from derec_spark.synthesizers.joint.heads.base import DecodingState, HeadSpec
from derec_spark.synthesizers.joint.heads.level_head import LevelHead
from derec_spark.synthesizers.joint.heads.value_head import ValueHead
from derec_spark.synthesizers.joint.history import LevelHistory
from derec_spark.synthesizers.joint.regressor import LevelRegressor
from derec_spark.synthesizers.joint.row_layout import ENTITY_POSITION_EMBEDDINGS, FIRST_ROW, RowLayout


class DecodingStrategy(Protocol):
    """Selects a candidate at each output head: the real one in training, a sampled one in generation."""

    block_size: int
    """The maximum number of subjects decoded together."""

    def start_rows(self, row_indices: np.ndarray, context: np.ndarray) -> None:
        """Begin decoding the rows `row_indices`, whose context features are `context`."""

    def select_candidates(
        self, candidate_features: list[np.ndarray], targets: np.ndarray | None, loss_mask: np.ndarray
    ) -> np.ndarray:
        """Return each row's selected candidate at the next head.

        `targets` holds the real candidates, with -1 where none matches the real value, and is None in sampling.
        `loss_mask` marks the rows whose selection counts in training and calibration.
        """

    def append_input(self, input_indices: np.ndarray) -> None:
        """Condition the later heads on the next input, whose embedding index for each row is in `input_indices`."""


@dataclass(frozen=True)
class OutputHead:
    """One softmax of the network. It is conditioned on the row's first `visible_input_count` inputs."""

    spec: HeadSpec
    candidate_embeddings: np.ndarray
    visible_input_count: int
    is_context_masked: bool
    """Whether other logs' context is hidden. A spurious dependence on it would leak training data to the recipient."""


class AutoregressiveDecoder:
    """Derives the output heads and inputs of a table's network from its generation plan, and decodes the table."""

    def __init__(
        self,
        plan: GenerationPlan,
        conditioning: ConditioningTables,
        level_embeddings: EmbeddingsByTable,
        subject_context: np.ndarray,
        other_log_mask: np.ndarray,
        regressor: LevelRegressor | None,
        layout: RowLayout,
    ) -> None:
        """Build the heads of `plan`. `other_log_mask` marks the columns of `subject_context` from other logs."""
        self.plan, self.layout = plan, layout
        self.conditioning = conditioning
        self.level_embeddings = level_embeddings
        self.subject_context = subject_context
        self.other_log_mask, self.regressor = other_log_mask, regressor
        self.default_row = np.array(
            [
                sub_column.lower_bounds[0] if len(sub_column.lower_bounds) else np.nan
                for sub_column in conditioning.sub_columns
            ]
        )
        self.level_heads = [LevelHead(plan, step, conditioning, regressor is not None) for step in plan.steps]
        self.value_heads = [
            ValueHead(head)
            if head.sub_column.is_binned and (head.step.linear_references or not plan.is_parent)
            else None
            for head in self.level_heads
        ]
        self.heads: list[OutputHead] = []
        self.input_embeddings: list[np.ndarray] = []
        """For each input, the fixed embeddings of its possible values."""
        self.fixed_references = [
            ColumnReference("row", i) for i in (plan.entity.constant_indices if plan.entity else ())
        ]
        """The values that `layout` fixes. They are the first inputs, after the row's position in its entity."""
        if plan.referenced_table:
            self.fixed_references += list_aligned_references(conditioning, plan.referenced_table)
        self.input_embeddings += [ENTITY_POSITION_EMBEDDINGS] * bool(plan.entity)
        self.input_embeddings += [
            level_embeddings[reference.table_name][reference.sub_column_index] for reference in self.fixed_references
        ]
        for level_head, value_head in zip(self.level_heads, self.value_heads, strict=True):
            embeddings = level_embeddings[""][level_head.step.sub_column_index]
            is_context_masked = regressor is not None and not regressor.is_dependent(level_head.step.sub_column_index)
            self.heads.append(
                OutputHead(
                    level_head.spec,
                    embeddings[: level_head.candidate_count],
                    len(self.input_embeddings),
                    is_context_masked,
                )
            )
            self.input_embeddings.append(embeddings)
            if value_head:
                interval_embeddings = np.eye(value_head.spec.candidate_count, 3, dtype=np.float32)
                self.heads.append(
                    OutputHead(value_head.spec, interval_embeddings, len(self.input_embeddings), is_context_masked)
                )
                self.input_embeddings.append(np.eye(value_head.spec.candidate_count + 1, 3, dtype=np.float32))
            self.input_embeddings += [
                level_embeddings[reference.table_name][reference.sub_column_index]
                for reference in self.list_derived_references(level_head)
            ]

    @cached_property
    def entity_rows_left(self) -> np.ndarray:
        """For each row of a table with entities, the number of rows from it to the end of its entity."""
        assert self.layout.entity_positions is not None
        is_first_row = self.layout.entity_positions & FIRST_ROW > 0
        stop_indices = np.append(np.flatnonzero(is_first_row), len(is_first_row))
        return stop_indices[np.cumsum(is_first_row)] - np.arange(len(is_first_row))

    def decode_table(
        self,
        strategy: DecodingStrategy,
        row_counts: np.ndarray,
        rng: np.random.Generator,
        real_table: EncodedTable | None = None,
        min_row_counts: np.ndarray | None = None,
        subject_indices: np.ndarray | None = None,
        max_positions: int | None = None,
    ) -> np.ndarray:
        """Decode `row_counts` rows per subject with `strategy`, and return their quantized values.

        With `real_table`, its values are the targets and the result. `min_row_counts` is a per-subject lower bound on a
        parent's row count sub-column. `subject_indices` and `max_positions` restrict the pass to those subjects and to
        that many rows of each; the other rows of the result are uninitialized.
        """
        quantized_values = np.empty((row_counts.sum(), len(self.conditioning.sub_columns)))
        row_offsets = np.cumsum(row_counts) - row_counts
        if subject_indices is None:
            subject_indices = np.flatnonzero(row_counts)
        for block_subjects in _split_into_blocks(row_counts, subject_indices, strategy.block_size):
            block = _BlockDecoder(self, strategy, rng, block_subjects, self.subject_context[block_subjects])
            for position in range(row_counts[block_subjects[0]])[:max_positions]:
                active_subjects = block_subjects[: np.count_nonzero(row_counts[block_subjects] > position)]
                row_indices = row_offsets[active_subjects] + position
                real_values = None
                if real_table is not None:
                    real_values = real_table.quantized_values[real_table.start_indices[active_subjects] + position]
                quantized_values[row_indices] = block.decode_row(
                    row_indices,
                    position,
                    row_counts[active_subjects] - position,
                    real_values,
                    None if min_row_counts is None else min_row_counts[active_subjects],
                )
        return quantized_values

    def list_derived_references(self, level_head: LevelHead) -> list[ColumnReference]:
        """Return the values that `level_head` determines: its dependents and, for the primary alignment, that row."""
        references = [ColumnReference("row", dependency.dependent_index) for dependency in level_head.step.dependencies]
        alignment = self.plan.primary_alignment
        if alignment and alignment.sub_column_index == level_head.step.sub_column_index:
            references += list_aligned_references(self.conditioning, alignment.other_table_name)
        return references


def _split_into_blocks(row_counts: np.ndarray, subject_indices: np.ndarray, block_size: int) -> Iterator[np.ndarray]:
    """Yield blocks of `subject_indices` by decreasing row count, so that a block's sequences have similar lengths."""
    sorted_subjects = subject_indices[np.argsort(-row_counts[subject_indices], kind="stable")]
    if len(sorted_subjects):
        yield from np.array_split(sorted_subjects, -(-len(sorted_subjects) // block_size))


class _BlockDecoder:
    """The decoding state of one block. Subjects are sorted by decreasing row count: the active ones are a prefix."""

    def __init__(
        self,
        decoder: AutoregressiveDecoder,
        strategy: DecodingStrategy,
        rng: np.random.Generator,
        subject_indices: np.ndarray,
        subject_context: np.ndarray,
    ) -> None:
        self.decoder, self.strategy, self.rng, self.subject_indices = decoder, strategy, rng, subject_indices
        self.context = RowContext(decoder.plan, decoder.conditioning, decoder.level_embeddings[""], subject_context)
        self.histories = [
            LevelHistory(level_head.sub_column, len(subject_indices)) for level_head in decoder.level_heads
        ]
        self.aligned_counts = [level_head.count_aligned_levels(subject_indices) for level_head in decoder.level_heads]
        self.log_lifts = decoder.regressor.predict_log_lifts(subject_indices) if decoder.regressor else None
        self.previous_values = np.full((len(subject_indices), len(decoder.default_row)), np.nan)
        self.time_steps = np.zeros(len(subject_indices), np.int32)
        self.enforcer = RuleEnforcer(decoder.plan.cell_rules, decoder.conditioning)

    def decode_row(
        self,
        row_indices: np.ndarray,
        position: int,
        remaining_counts: np.ndarray,
        real_values: np.ndarray | None,
        min_row_counts: np.ndarray | None,
    ) -> np.ndarray:
        subject_count, plan, conditioning = len(row_indices), self.decoder.plan, self.decoder.conditioning
        rows = RowBuffer(
            self.subject_indices[:subject_count],
            np.tile(self.decoder.default_row[:, None], subject_count).T,
            self.previous_values[:subject_count],
            np.full(subject_count, -1),
        )
        state = DecodingState(rows, position, remaining_counts, self.time_steps[:subject_count])
        self._start_row(state, row_indices)
        for step_index, level_head in enumerate(self.decoder.level_heads):
            i = level_head.step.sub_column_index
            rows.quantized_values[:, i] = self._decode_cell(
                step_index,
                state,
                None if real_values is None else real_values[:, i],
                min_row_counts if i == 0 else None,
            )
            self.enforcer.record_cell(i)
            for dependency in level_head.step.dependencies:
                rows.quantized_values[:, dependency.dependent_index] = dependency(rows.quantized_values[:, i])
            if plan.primary_alignment and plan.primary_alignment.sub_column_index == i:
                rows.aligned_row_indices = conditioning.find_aligned_rows(i, rows)
            if i == plan.time_index:
                is_tied = rows.quantized_values[:, i] == rows.previous_values[:, i]
                state.time_steps += ~is_tied
                state.tied_indices = np.flatnonzero(is_tied)
            self._append_inputs(self.decoder.list_derived_references(level_head), rows)
        if not plan.is_parent and plan.steps:
            for level_head, history in zip(self.decoder.level_heads, self.histories, strict=True):
                quantized_values = rows.quantized_values[:, level_head.step.sub_column_index]
                history.append_row(
                    level_head.sub_column.get_levels(quantized_values), quantized_values, state.time_steps
                )
            self.context.append_row(rows.quantized_values)
        self.enforcer.end_row()
        self.previous_values = rows.quantized_values
        return rows.quantized_values

    def _start_row(self, state: DecodingState, row_indices: np.ndarray) -> None:
        """Fill in what is fixed about the rows `row_indices`, and pass it and their context to the strategy."""
        plan, layout, rows = self.decoder.plan, self.decoder.layout.take_rows(row_indices), state.rows
        positions: dict[Scope, SequencePosition] = {
            "subject": SequencePosition(np.full(len(row_indices), state.position == 0), state.remaining_counts)
        }
        if layout.referenced_rows is not None:
            rows.aligned_row_indices = layout.referenced_rows
        if plan.entity and layout.entity_positions is not None:
            rows.quantized_values[:, plan.entity.constant_indices] = layout.entity_values
            is_first_row = layout.entity_positions & FIRST_ROW > 0
            positions["entity"] = SequencePosition(is_first_row, self.decoder.entity_rows_left[row_indices])
            if plan.time_index is None:
                # The rows of an entity share a time step.
                state.time_steps += is_first_row
                state.tied_indices = np.flatnonzero(~is_first_row)
            elif plan.entity.restarts_time:
                rows.previous_values = rows.previous_values.copy()
                rows.previous_values[is_first_row, plan.time_index] = np.nan
        self.enforcer.start_row(rows, positions)
        self.strategy.start_rows(row_indices, self.context.build_features(state))
        if layout.entity_positions is not None:
            self.strategy.append_input(layout.entity_positions)
        self._append_inputs(self.decoder.fixed_references, rows)

    def _append_inputs(self, references: list[ColumnReference], rows: RowBuffer) -> None:
        conditioning = self.decoder.conditioning
        for reference in references:
            quantized_values = conditioning.get_quantized_values(reference, rows)
            self.strategy.append_input(conditioning.get_sub_column(reference).get_levels(quantized_values))

    def _build_domain(self, level_head: LevelHead, state: DecodingState, min_values: np.ndarray | None) -> CellDomain:
        """Return the values that `min_values`, the inequalities and the cell rules allow for `level_head`."""
        low, high = level_head.compute_bounds(state.rows)
        if min_values is not None:
            low = np.maximum(low, np.ceil(level_head.sub_column.quantize_values(min_values)))
        domain = self.enforcer.build_domain(level_head.step.sub_column_index, low, high)
        if level_head.is_time:
            level_head.reserve_time(domain, state.remaining_counts)
        return domain

    def _decode_cell(
        self, step_index: int, state: DecodingState, real_values: np.ndarray | None, min_values: np.ndarray | None
    ) -> np.ndarray:
        """Return the quantized values of step `step_index`: select a level, an interval in it, and a value in that."""
        level_head = self.decoder.level_heads[step_index]
        value_head = self.decoder.value_heads[step_index]
        history = self.histories[step_index]
        sub_column, predictions = level_head.sub_column, level_head.predict_references(state.rows)
        domain = self._build_domain(level_head, state, min_values)
        log_lifts = None if self.log_lifts is None else self.log_lifts[level_head.step.sub_column_index]
        candidate_features = level_head.build_features(
            state, history, self.aligned_counts[step_index], domain, predictions, log_lifts
        )
        levels = None if real_values is None else sub_column.get_levels(real_values)
        loss_mask = self._get_loss_mask(level_head, state.rows) & ~domain.is_fixed
        levels = self.strategy.select_candidates(candidate_features, levels, loss_mask)
        if real_values is None and domain.is_fixed.any():
            levels = np.where(domain.is_fixed, sub_column.get_levels(domain.fixed_values), levels)
        self.strategy.append_input(levels)
        is_null = levels == sub_column.level_count - 1
        is_free = ~is_null & ~domain.is_fixed
        start = sub_column.lower_bounds.take(levels, mode="clip")
        end = sub_column.upper_bounds.take(levels, mode="clip")
        if value_head:
            has_multiple_values = (start < end) & is_free
            interval_starts, interval_ends, candidate_features = value_head.build_intervals(
                state, history, levels, domain, predictions, self.rng.random(len(levels)), real_values
            )
            targets = None
            if real_values is not None:
                targets = value_head.find_target_candidates(real_values, interval_starts, interval_ends)
            candidates = self.strategy.select_candidates(candidate_features, targets, has_multiple_values & loss_mask)
            self.strategy.append_input(
                np.where(has_multiple_values & (candidates >= 0), candidates, value_head.spec.candidate_count)
            )
            selection = np.arange(len(levels)), candidates
            has_interval = has_multiple_values & (interval_starts[selection] <= interval_ends[selection])
            start = np.where(has_interval, interval_starts[selection], start)
            end = np.where(has_interval, interval_ends[selection], end)
        elif sub_column.is_binned:
            start, end = domain.low.clip(start, end), domain.high.clip(domain.low.clip(start, end), end)
        if real_values is not None:
            return real_values
        values = domain.sample_values(start, end, is_free, self.rng) if sub_column.is_binned else start
        return np.where(domain.is_fixed, domain.fixed_values, np.where(is_null, np.nan, values))

    def _get_loss_mask(self, level_head: LevelHead, rows: RowBuffer) -> np.ndarray:
        """Return the rows to train on. The contextual cells of a subject without rows are null padding, not data."""
        if self.decoder.plan.is_parent and level_head.step.sub_column_index:
            return self.decoder.conditioning.sub_columns[0].dequantize_values(rows.quantized_values[:, 0]) > 0
        return np.ones(len(rows.subject_indices), bool)
