"""Models how often a log references each entity of another log.

The counts form a table with one row per referenced entity. It is sampled after the log's parent. If the referencing log
has entities, it counts those, and otherwise its rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from derec_spark.constraints.table_sequence import get_child_name, get_references_name
from derec_spark.derec.batch import ForeignKey
from derec_spark.encoding.log import EncodedTable, get_subject_indices
from derec_spark.encoding.sub_columns import QuantizedColumn, SubColumn, fit_sub_column
from derec_spark.synthesizers.joint.features import compute_level_embeddings
from derec_spark.synthesizers.joint.row_layout import RowLayout
from derec_spark.synthesizers.joint.table_model import FitInputs, SampleInputs, TableModel
from derec_spark.synthesizers.serialization import Weights

MAX_SAMPLING_ATTEMPTS = 8
_EMBEDDINGS_KEY = "levels/0"


@dataclass(frozen=True)
class ReferencedEntities:
    """The entities of the referenced table whose subjects are in the referencing log, by subject and then by time.

    A position is an index into this list. The position after the last stands for no reference.
    """

    entity_indices: np.ndarray
    first_rows: np.ndarray
    counts: np.ndarray
    """The number of these entities per subject."""

    @staticmethod
    def from_table(
        table: EncodedTable, foreign_key: ForeignKey, time_index: int | None, is_present: np.ndarray
    ) -> "ReferencedEntities":
        """List the entities of `table`, for the subjects in the mask `is_present`."""
        source_rows = np.arange(len(table.quantized_values)) if table.source_rows is None else table.source_rows
        row_entities = source_rows if foreign_key.references_rows else table.entity_indices
        entity_indices, first_rows = np.unique(row_entities, return_index=True)
        subject_indices = table.subject_indices[first_rows]
        times = first_rows if time_index is None else table.quantized_values[first_rows, time_index]
        order = np.lexsort([times, subject_indices])
        order = order[is_present[subject_indices[order]]]
        counts = np.bincount(subject_indices[order], minlength=len(is_present))
        return ReferencedEntities(entity_indices[order], first_rows[order], counts)

    def get_positions(self, referenced_entities: np.ndarray) -> np.ndarray:
        positions = np.full(self.entity_indices.max(initial=0) + 2, len(self.entity_indices))
        positions[self.entity_indices] = np.arange(len(self.entity_indices))
        return positions[referenced_entities]

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        return np.append(self.first_rows, -1)[positions]

    def get_entities(self, positions: np.ndarray) -> np.ndarray:
        return np.append(self.entity_indices, -1)[positions]


@dataclass(frozen=True)
class SampledReferences:
    """The references of a log, by subject. Those without a target come last."""

    rows: np.ndarray
    entities: np.ndarray
    counts: np.ndarray
    """The number of references per subject."""


@dataclass(frozen=True)
class ReferenceModel:
    foreign_key: ForeignKey
    time_index: int | None
    """The time sub-column of the referenced table."""
    sub_column: SubColumn
    model: TableModel

    @staticmethod
    def fit(
        log_name: str, foreign_key: ForeignKey, inputs: FitInputs
    ) -> tuple["ReferenceModel", Weights, EncodedTable, np.ndarray]:
        """Return the model, its weights, the log's child sorted by reference, and the row that each row references."""
        name, sequence = get_references_name(log_name), inputs.sequence
        child, referenced_name = sequence.tables[get_child_name(log_name)], get_child_name(foreign_key.referenced_log)
        time_index = sequence.time_indices[referenced_name]
        entities = ReferencedEntities.from_table(
            sequence.tables[referenced_name], foreign_key, time_index, child.row_counts > 0
        )
        positions = entities.get_positions(child.referenced_entities)
        table = _encode_counts(entities, positions[child.entity_start_mask])
        [embeddings] = compute_level_embeddings(table)
        model, weights = TableModel.fit(
            name, inputs.add_table(name, table, [embeddings]), RowLayout(entities.first_rows)
        )
        order = np.lexsort([positions, child.subject_indices])
        return (
            ReferenceModel(foreign_key, time_index, table.sub_columns[0], model),
            weights | {_EMBEDDINGS_KEY: embeddings},
            child.take_rows(order, child.row_counts),
            entities.get_rows(positions[order]),
        )

    def sample(
        self, log_name: str, weights: Weights, free_counts: np.ndarray, inputs: SampleInputs
    ) -> SampledReferences:
        """Sample the references of each subject. `free_counts` is the first sub-column of the log's parent."""
        name, referenced_table = (
            get_references_name(log_name),
            inputs.tables[get_child_name(self.foreign_key.referenced_log)],
        )
        entities = ReferencedEntities.from_table(referenced_table, self.foreign_key, self.time_index, free_counts > 0)
        inputs = replace(inputs, level_embeddings=inputs.level_embeddings | {name: [weights[_EMBEDDINGS_KEY]]})
        subject_indices, unlinked_counts = get_subject_indices(entities.counts), (free_counts - 1).clip(min=0)
        reference_counts, is_pending = np.zeros(len(subject_indices), int), entities.counts > 0
        # A subject that is in the log has a row, so its counts are sampled again while they are all 0.
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            row_mask = is_pending[subject_indices]
            if not row_mask.any():
                break
            layout = RowLayout(entities.first_rows[row_mask])
            table = self.model.sample(name, [self.sub_column], weights, entities.counts * is_pending, inputs, layout)
            reference_counts[row_mask] = self.sub_column.dequantize_values(table.quantized_values[:, 0])
            is_pending &= np.bincount(subject_indices, reference_counts, len(is_pending)) + unlinked_counts == 0
        positions = np.append(
            get_subject_indices(reference_counts), np.full(unlinked_counts.sum(), len(reference_counts))
        )
        subject_indices = np.append(subject_indices.repeat(reference_counts), get_subject_indices(unlinked_counts))
        positions = positions[np.argsort(subject_indices, kind="stable")]
        counts = np.bincount(subject_indices, minlength=len(free_counts))
        return SampledReferences(entities.get_rows(positions), entities.get_entities(positions), counts)


def _encode_counts(entities: ReferencedEntities, positions: np.ndarray) -> EncodedTable:
    """Return the table of the number of `positions` that equal each position of `entities`."""
    counts = np.bincount(positions, minlength=len(entities.first_rows) + 1)[:-1]
    values = QuantizedColumn(counts.astype(float), unit="references")
    sub_column = fit_sub_column("", values, get_subject_indices(entities.counts))
    if not len(sub_column.lower_bounds):
        # No count is releasable, and a count cannot be null.
        sub_column = SubColumn(column_name="", lower_bounds=np.ones(1), upper_bounds=np.ones(1), nullable=False)
    quantized_values, is_replaced = sub_column.encode(values)
    return EncodedTable([sub_column], quantized_values[:, None], is_replaced[:, None], entities.counts)
