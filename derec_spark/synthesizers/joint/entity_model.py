"""Models a log's entities as a table of their own, which is sampled before the child and gives it its row counts."""

from dataclasses import dataclass, replace

import numpy as np

from derec_spark.constraints.entity_plan import extract_entity_table, find_constant_indices
from derec_spark.constraints.table_sequence import get_child_name, get_entities_name
from derec_spark.derec.batch import ENTITY_SIZE_COLUMN
from derec_spark.encoding.log import get_subject_indices
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.joint.row_layout import RowLayout, encode_entity_positions
from derec_spark.synthesizers.joint.table_model import FitInputs, SampleInputs, TableModel
from derec_spark.synthesizers.serialization import Weights


@dataclass(frozen=True)
class EntityModel:
    constant_indices: list[int]
    """The child's sub-columns that form the entity table."""
    model: TableModel

    @staticmethod
    def fit(log_name: str, inputs: FitInputs, layout: RowLayout) -> tuple["EntityModel", Weights, RowLayout]:
        """Return the model, its weights, and the child's `layout` with the entities added."""
        name, child_name = get_entities_name(log_name), get_child_name(log_name)
        child = inputs.sequence.tables[child_name]
        indices, is_first_row = find_constant_indices(child), child.entity_start_mask
        embeddings = [inputs.level_embeddings[child_name][i] for i in indices]
        time_index = inputs.sequence.time_indices[child_name]
        entity_inputs = inputs.add_table(
            name,
            extract_entity_table(child, indices),
            embeddings,
            indices.index(time_index) if time_index in indices else None,
        )
        model, weights = TableModel.fit(name, entity_inputs, layout.take_rows(is_first_row))
        layout = replace(
            layout,
            entity_values=child.quantized_values[:, indices],
            entity_positions=encode_entity_positions(is_first_row),
        )
        return EntityModel(indices, model), weights, layout

    def sample(
        self,
        log_name: str,
        child_sub_columns: list[SubColumn],
        weights: Weights,
        entity_counts: np.ndarray,
        inputs: SampleInputs,
        layout: RowLayout,
    ) -> tuple[RowLayout, np.ndarray, np.ndarray]:
        """Sample `entity_counts` entities per subject, for which `layout` has one entry each.

        Return the child's layout, each subject's row count, and each row's entity index.
        """
        name, sub_columns = get_entities_name(log_name), [child_sub_columns[i] for i in self.constant_indices]
        embeddings = [inputs.level_embeddings[get_child_name(log_name)][i] for i in self.constant_indices]
        inputs = replace(inputs, level_embeddings=inputs.level_embeddings | {name: embeddings})
        values = self.model.sample(name, sub_columns, weights, entity_counts, inputs, layout).quantized_values
        size_index = [sub_column.column_name for sub_column in sub_columns].index(ENTITY_SIZE_COLUMN)
        sizes = np.nan_to_num(sub_columns[size_index].dequantize_values(values[:, size_index]), nan=1).astype(int)
        entity_indices = get_subject_indices(sizes)
        positions = encode_entity_positions(np.diff(entity_indices, prepend=-1) > 0)
        layout = replace(
            layout.take_rows(entity_indices), entity_values=values[entity_indices], entity_positions=positions
        )
        row_counts = np.bincount(get_subject_indices(entity_counts), sizes, len(entity_counts)).astype(int)
        return layout, row_counts, entity_indices
