"""The Connect step and its inverse: converts between stacked rows and a SubjectBatch.

Stacked rows put several logs in one table, so that one shuffle sends them all to a task. They have the columns SUBJECT,
LOG_COLUMN and POSITION_COLUMN, followed by the columns of every log, which are null in other logs' rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.derec.batch import NormalizedLog, SubjectBatch
from derec_spark.derec.recreate import find_contextual_columns, recreate_parent
from derec_spark.derec.rule import ContextualRule
from simpro_spark.data.schema import SUBJECT

LOG_COLUMN = "log"
POSITION_COLUMN = "position"
"""The sort key within a subject. For real rows it is the row hash, so the input order has no effect."""
MAX_RECORD_BATCH_ROWS = 20_000


@dataclass(frozen=True)
class StackedLogSchema:
    """The index and columns of one log in the stacked rows, and which columns belong to its parent table."""

    name: str
    index: int
    columns: Sequence[str]
    contextual_columns: Sequence[str] | None = None
    """If None, each task detects them with `rule` from its own rows."""
    rule: ContextualRule = ContextualRule()  # noqa: RUF009

    @property
    def stacked_columns(self) -> list[str]:
        return [f"log{self.index}_c{i}" for i in range(len(self.columns))]


def connect_logs(rows: pa.Table, stacked_schemas: Sequence[StackedLogSchema]) -> tuple[pa.Array, SubjectBatch]:
    """Return the sorted subject keys of the stacked `rows`, and a batch of the logs in `stacked_schemas`."""
    selected_logs = pa.array([stacked_schema.index for stacked_schema in stacked_schemas], rows[LOG_COLUMN].type)
    rows = rows.filter(pc.is_in(rows[LOG_COLUMN], selected_logs))
    keys = pc.unique(rows[SUBJECT]).sort()
    subject_indices = pc.index_in(rows[SUBJECT], keys).to_numpy().astype(np.int64)
    order = np.lexsort((rows[POSITION_COLUMN].to_numpy(), subject_indices))
    log_indices, batch = rows[LOG_COLUMN].to_numpy()[order], {}
    for stacked_schema in stacked_schemas:
        row_indices = order[log_indices == stacked_schema.index]
        table = pa.table(
            {
                name: rows[stacked_name].take(row_indices)
                for name, stacked_name in zip(stacked_schema.columns, stacked_schema.stacked_columns, strict=True)
            }
        )
        batch[stacked_schema.name] = _normalize_log(table, subject_indices[row_indices], len(keys), stacked_schema)
    return keys, batch


def denormalize_log(
    keys: pa.Array, log: NormalizedLog, stacked_schema: StackedLogSchema, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Yield `log` as stacked rows of `schema`, joining each child row to its parent row and its key in `keys`."""
    subject_indices = np.repeat(np.arange(len(keys)), log.row_counts)
    columns = {SUBJECT: keys.take(subject_indices), LOG_COLUMN: pa.repeat(stacked_schema.index, len(subject_indices))}
    columns[POSITION_COLUMN] = pa.array(np.arange(len(subject_indices)))
    for name, stacked_name in zip(stacked_schema.columns, stacked_schema.stacked_columns, strict=True):
        columns[stacked_name] = (
            log.parent[name].take(subject_indices) if name in log.parent.column_names else log.child[name]
        )
    arrays = [
        columns[f.name].cast(f.type) if f.name in columns else pa.nulls(len(subject_indices), f.type) for f in schema
    ]
    yield from pa.Table.from_arrays(arrays, schema=schema).to_batches(MAX_RECORD_BATCH_ROWS)


def _normalize_log(
    table: pa.Table, subject_indices: np.ndarray, subject_count: int, stacked_schema: StackedLogSchema
) -> NormalizedLog:
    contextual_columns = (
        find_contextual_columns(table, subject_indices, stacked_schema.rule)
        if stacked_schema.contextual_columns is None
        else list(stacked_schema.contextual_columns)
    )
    return NormalizedLog(
        parent=recreate_parent(
            table.select(contextual_columns), subject_indices, subject_count, stacked_schema.rule.method
        ),
        row_counts=np.bincount(subject_indices, minlength=subject_count),
        child=table.drop_columns(contextual_columns),
    )
