"""The joint synthesizer: a sequence of table models, each conditioned on earlier tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal
from zlib import crc32

import numpy as np

from derec_spark.constraints.table_sequence import (
    TableSequence,
    build_condition_graph,
    flatten_logs,
    get_child_name,
    get_entities_name,
    get_log_name,
    get_parent_name,
    get_references_name,
)
from derec_spark.derec.batch import ForeignKey
from derec_spark.encoding.log import EncodedLog, EncodedTable, LogEncoder
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.joint.attributes import append_attributes, drop_attributes, find_subject_attributes
from derec_spark.synthesizers.joint.entity_model import EntityModel
from derec_spark.synthesizers.joint.features import compute_level_embeddings
from derec_spark.synthesizers.joint.reference_model import ReferenceModel
from derec_spark.synthesizers.joint.row_layout import RowLayout
from derec_spark.synthesizers.joint.table_model import FitInputs, SampleInputs, TableModel
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights, select_by_prefix


@dataclass(frozen=True)
class JointSynthesizer:
    table_models: dict[str, TableModel]
    table_order: list[str]
    attribute_sub_columns: dict[str, list[SubColumn]]
    """By log name, the subject attributes that are appended to the parent's sub-columns."""
    kind: Literal["joint"] = "joint"
    reference_models: dict[str, ReferenceModel] = field(default_factory=dict)
    """By the name of each log that has a foreign key."""
    entity_models: dict[str, EntityModel] = field(default_factory=dict)
    """By the name of each log that has entities."""

    @property
    def notes(self) -> list[str]:
        """Messages for the run summary. This synthesizer has none."""
        return []

    @property
    def training_row_count(self) -> None:
        """None, because this synthesizer samples subjects and not independent rows."""
        return None

    @staticmethod
    def fit(
        logs: Mapping[str, EncodedLog], sampled_logs: Sequence[str], options: TrainingOptions
    ) -> tuple["JointSynthesizer", Weights]:
        """Fit the parent and child models of `sampled_logs`. The other `logs` serve only as conditions."""
        sequence = TableSequence.from_logs(logs, options.hints, options.seed, not options.independent_logs)
        level_embeddings = {name: compute_level_embeddings(table) for name, table in sequence.tables.items()}
        condition_graph = build_condition_graph(list(logs), options.independent_logs)
        log_sequences = {}
        attribute_sub_columns = {}
        for log_name in sampled_logs:
            child_name = get_child_name(log_name)
            attributes = find_subject_attributes(
                sequence,
                log_name,
                condition_graph[child_name],
                level_embeddings[child_name],
                _create_rng(options, log_name),
            )
            log_sequences[log_name] = append_attributes(sequence, log_name, attributes)
            attribute_sub_columns[log_name] = [attribute.sub_column for attribute in attributes]
            level_embeddings[get_parent_name(log_name)] += [attribute.level_embeddings for attribute in attributes]
        weights = {
            f"{name}/levels/{i}": embedding
            for name, embeddings in level_embeddings.items()
            for i, embedding in enumerate(embeddings)
        }
        synthesizer = JointSynthesizer({}, list(condition_graph), attribute_sub_columns)
        for name, condition_names in condition_graph.items():
            if (log_name := get_log_name(name)) in sampled_logs:
                inputs = FitInputs(
                    log_sequences[log_name], condition_names, level_embeddings, options, _create_rng(options, name)
                )
                weights |= synthesizer._fit_table(name, logs[log_name].foreign_key, inputs)
        return synthesizer, weights

    def _fit_table(self, name: str, foreign_key: ForeignKey | None, inputs: FitInputs) -> Weights:
        """Add the model of table `name` and, for a child, those of its references and entities. Return the weights."""
        log_name, layout, weights = get_log_name(name), RowLayout(), {}
        if foreign_key and name == get_child_name(log_name):
            self.reference_models[log_name], weights[get_references_name(log_name)], child, referenced_rows = (
                ReferenceModel.fit(log_name, foreign_key, inputs)
            )
            inputs, layout = inputs.add_table(name, child, inputs.level_embeddings[name]), RowLayout(referenced_rows)
        if inputs.sequence.tables[name].entity_indices is not None:
            self.entity_models[log_name], weights[get_entities_name(log_name)], layout = EntityModel.fit(
                log_name, inputs, layout
            )
        self.table_models[name], weights[name] = TableModel.fit(name, inputs, layout)
        return {
            f"{prefix}/{key}": value
            for prefix, table_weights in weights.items()
            for key, value in table_weights.items()
        }

    def merge(self, other: "JointSynthesizer") -> "JointSynthesizer":
        """Combine these table models with those of `other`, which was fitted to other logs of the same batch."""
        table_models = self.table_models | other.table_models
        return JointSynthesizer(
            {name: table_models[name] for name in self.table_order if name in table_models},
            self.table_order,
            self.attribute_sub_columns | other.attribute_sub_columns,
            reference_models=self.reference_models | other.reference_models,
            entity_models=self.entity_models | other.entity_models,
        )

    def sample(
        self,
        encoders: Mapping[str, LogEncoder],
        weights: Weights,
        condition_logs: Mapping[str, EncodedLog],
        subject_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> dict[str, EncodedLog]:
        """Sample the logs of `encoders` that are not in `condition_logs`, for `subject_count` subjects."""
        sub_columns = {}
        for log_name, encoder in encoders.items():
            attribute_sub_columns = self.attribute_sub_columns.get(log_name, [])
            sub_columns[get_parent_name(log_name)] = encoder.parent_sub_columns + attribute_sub_columns
            sub_columns[get_child_name(log_name)] = encoder.child.sub_columns
        level_embeddings = {
            name: [weights[f"{name}/levels/{i}"] for i in range(len(table_sub_columns))]
            for name, table_sub_columns in sub_columns.items()
        }
        tables = flatten_logs(condition_logs)
        log_row_counts = {name: log.child.row_counts for name, log in condition_logs.items()}
        parents_with_attributes: dict[str, dict[str, EncodedTable]] = {log_name: {} for log_name in encoders}
        for name, model in self.table_models.items():
            if (log_name := get_log_name(name)) in condition_logs:
                continue
            inputs = SampleInputs(tables | parents_with_attributes[log_name], level_embeddings, options, rng)
            if not model.plan.is_parent:
                tables[name] = self._sample_child(
                    log_name, sub_columns[name], weights, log_row_counts[log_name], inputs
                )
                log_row_counts[log_name] = tables[name].row_counts
                continue
            min_row_counts = None
            if len(log_row_counts) == len(encoders) - 1:
                # Every subject needs a row, so the last log must have one for each subject without rows in the others.
                has_no_rows = sum(log_row_counts.values(), np.zeros(subject_count)) == 0
                min_row_counts = has_no_rows * (2.0 if log_name in self.reference_models else 1.0)
            table_weights, row_counts = select_by_prefix(weights, f"{name}/"), np.ones(subject_count, int)
            table = model.sample(
                name, sub_columns[name], table_weights, row_counts, inputs, RowLayout(), min_row_counts
            )
            log_row_counts[log_name] = table.sub_columns[0].dequantize_values(table.quantized_values[:, 0]).astype(int)
            table.quantized_values[log_row_counts[log_name] == 0, 1:] = np.nan
            # Only the same log's child is conditioned on the attributes, so that logs can be trained separately.
            parents_with_attributes[log_name][name] = table
            tables[name] = drop_attributes(table, len(encoders[log_name].parent_sub_columns))
        return {
            log_name: EncodedLog(tables[get_parent_name(log_name)], tables[get_child_name(log_name)])
            for log_name in encoders
            if log_name not in condition_logs
        }

    def _sample_child(
        self, log_name: str, sub_columns: list[SubColumn], weights: Weights, counts: np.ndarray, inputs: SampleInputs
    ) -> EncodedTable:
        """Sample a log's references, then its entities, then its rows. `counts` is its parent's first sub-column."""
        name, layout, referenced_entities, entity_indices = get_child_name(log_name), RowLayout(), None, None
        if reference_model := self.reference_models.get(log_name):
            reference_weights = select_by_prefix(weights, f"{get_references_name(log_name)}/")
            references = reference_model.sample(log_name, reference_weights, counts, inputs)
            layout, referenced_entities, counts = RowLayout(references.rows), references.entities, references.counts
        if entity_model := self.entity_models.get(log_name):
            entity_weights = select_by_prefix(weights, f"{get_entities_name(log_name)}/")
            layout, counts, entity_indices = entity_model.sample(
                log_name, sub_columns, entity_weights, counts, inputs, layout
            )
            referenced_entities = None if referenced_entities is None else referenced_entities[entity_indices]
        table = self.table_models[name].sample(
            name, sub_columns, select_by_prefix(weights, f"{name}/"), counts, inputs, layout
        )
        return replace(table, entity_indices=entity_indices, referenced_entities=referenced_entities)


def _create_rng(options: TrainingOptions, name: str) -> np.random.Generator:
    """Return a generator seeded by `options.seed` and a log's or table's `name`. Changing a name changes the rows."""
    return np.random.default_rng([options.seed, crc32(name.encode())])
