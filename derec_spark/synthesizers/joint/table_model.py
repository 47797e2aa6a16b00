"""The model of one table, conditioned on earlier tables of the sequence."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from derec_spark.constraints.plan import GenerationPlan, apply_dependencies
from derec_spark.constraints.references import ColumnReference, ConditioningTables
from derec_spark.constraints.table_sequence import TableSequence, get_log_name
from derec_spark.encoding.log import EncodedTable
from derec_spark.encoding.protection import get_row_limit
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.joint.calibration import calibrate_network
from derec_spark.synthesizers.joint.context import EmbeddingsByTable, build_subject_context
from derec_spark.synthesizers.joint.decoder import AutoregressiveDecoder
from derec_spark.synthesizers.joint.examples import TrainingExamples
from derec_spark.synthesizers.joint.network import JointNetwork
from derec_spark.synthesizers.joint.regressor import LevelRegressor, RegressorInputs, build_class_matrices
from derec_spark.synthesizers.joint.row_layout import RowLayout
from derec_spark.synthesizers.joint.sampler import Sampler
from derec_spark.synthesizers.joint.training import train_network
from derec_spark.synthesizers.networks import export_weights, restore_network, seed_torch
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights, select_by_prefix

_NETWORK_PREFIX, _REGRESSOR_PREFIX = "network/", "regressor/"


@dataclass(frozen=True)
class FitInputs:
    """What the models of one log's tables are trained on."""

    sequence: TableSequence
    condition_names: list[str]
    level_embeddings: EmbeddingsByTable
    options: TrainingOptions
    rng: np.random.Generator

    def add_table(
        self, name: str, table: EncodedTable, embeddings: list[np.ndarray], time_index: int | None = None
    ) -> "FitInputs":
        """Return these inputs with `table` added or replaced."""
        tables, time_indices = self.sequence.tables | {name: table}, self.sequence.time_indices | {name: time_index}
        sequence = replace(self.sequence, tables=tables, time_indices=time_indices)
        return replace(self, sequence=sequence, level_embeddings=self.level_embeddings | {name: embeddings})


@dataclass(frozen=True)
class SampleInputs:
    """The tables that are already sampled or known, and what sampling another one needs."""

    tables: dict[str, EncodedTable]
    level_embeddings: EmbeddingsByTable
    options: SamplingOptions
    rng: np.random.Generator


@dataclass(frozen=True)
class TableModel:
    plan: GenerationPlan
    condition_names: list[str]
    subject_references: list[ColumnReference]

    @staticmethod
    def fit(name: str, inputs: FitInputs, layout: RowLayout) -> tuple["TableModel", Weights]:
        """Infer the constraints of table `name`, train and calibrate its network, and return the model and weights."""
        sequence, level_embeddings, options, rng = inputs.sequence, inputs.level_embeddings, inputs.options, inputs.rng
        model = TableModel(
            sequence.build_table_plan(name, inputs.condition_names, layout.referenced_rows),
            inputs.condition_names,
            sequence.list_subject_references(inputs.condition_names),
        )
        table = apply_dependencies(sequence.tables[name], model.plan)
        if not model.plan.steps:
            return model, {}
        regressor_inputs = model._get_regressor_inputs(name, sequence.tables, level_embeddings)
        regressor = (
            LevelRegressor.fit(regressor_inputs, table, level_embeddings[name], rng)
            if options.is_for_handback and regressor_inputs
            else None
        )
        # Sampling produces no longer sequences, and each position of the longest one costs a decoding step.
        row_counts = table.row_counts.clip(max=get_row_limit(table.row_counts))
        positions = np.arange(len(table.quantized_values)) - table.start_indices[table.subject_indices]
        layout = layout.take_rows(positions < row_counts[table.subject_indices])
        decoder = model._build_decoder(
            name, table.sub_columns, sequence.tables, level_embeddings, len(row_counts), regressor, layout
        )
        examples = TrainingExamples.from_table(decoder, table, row_counts, rng, options.device)
        with seed_torch(rng, options.device):
            network = JointNetwork(examples.context.shape[1], decoder).to(options.device)
            train_network(network, examples, row_counts, options.steps, rng)
            decoder.regressor = regressor and regressor.enable_variance_correction()
            calibrate_network(network, decoder, examples, row_counts, rng)
        regressor_weights = (
            {_REGRESSOR_PREFIX + key: value for key, value in regressor.weights.items()} if regressor else {}
        )
        return model, export_weights(network, _NETWORK_PREFIX) | regressor_weights

    def sample(
        self,
        name: str,
        sub_columns: list[SubColumn],
        weights: Weights,
        row_counts: np.ndarray,
        inputs: SampleInputs,
        layout: RowLayout,
        min_row_counts: np.ndarray | None = None,
    ) -> EncodedTable:
        """Sample `row_counts` rows per subject of table `name`.

        For a parent, `min_row_counts` is a per-subject lower bound on the sampled number of child rows.
        """
        tables, level_embeddings, options, rng = inputs.tables, inputs.level_embeddings, inputs.options, inputs.rng
        regressor = None
        if regressor_weights := select_by_prefix(weights, _REGRESSOR_PREFIX):
            class_matrices = build_class_matrices(sub_columns, level_embeddings[name])
            regressor = LevelRegressor(
                self._get_regressor_inputs(name, tables, level_embeddings), class_matrices, regressor_weights
            )
        decoder = self._build_decoder(name, sub_columns, tables, level_embeddings, len(row_counts), regressor, layout)
        if decoder.heads:
            with seed_torch(rng, options.device), torch.inference_mode():
                network = JointNetwork(len(weights[_NETWORK_PREFIX + "context_mean"]), decoder)
                sampler = Sampler(
                    restore_network(network, weights, options.device, _NETWORK_PREFIX), rng, options.temperature
                )
                quantized_values = decoder.decode_table(sampler, row_counts, rng, min_row_counts=min_row_counts)
        else:
            quantized_values = np.tile(decoder.default_row, (row_counts.sum(), 1))
            if self.plan.entity:
                quantized_values[:, self.plan.entity.constant_indices] = layout.entity_values
        return EncodedTable(sub_columns, quantized_values, np.zeros(quantized_values.shape, bool), row_counts)

    def _get_regressor_inputs(
        self, name: str, tables: dict[str, EncodedTable], level_embeddings: EmbeddingsByTable
    ) -> RegressorInputs:
        return [
            (tables[other_name], level_embeddings[other_name])
            for other_name in self.condition_names
            if get_log_name(other_name) != get_log_name(name)
        ]

    def _build_decoder(
        self,
        name: str,
        sub_columns: list[SubColumn],
        tables: dict[str, EncodedTable],
        level_embeddings: EmbeddingsByTable,
        subject_count: int,
        regressor: LevelRegressor | None,
        layout: RowLayout,
    ) -> AutoregressiveDecoder:
        conditioning = ConditioningTables(
            sub_columns, {other_name: tables[other_name] for other_name in self.condition_names}, self.plan.alignments
        )
        context_features, feature_table_names = build_subject_context(
            conditioning, level_embeddings, self.subject_references, subject_count
        )
        other_log_mask = np.array(
            [get_log_name(table_name) not in ("", get_log_name(name)) for table_name in feature_table_names]
        )
        return AutoregressiveDecoder(
            self.plan,
            conditioning,
            level_embeddings | {"": level_embeddings[name]},
            context_features,
            other_log_mask,
            regressor,
            layout,
        )
