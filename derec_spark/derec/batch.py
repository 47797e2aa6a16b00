"""In-memory normalized logs without subject keys: the training input and the sampling output of a model."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

ENTITY_SIZE_COLUMN = "(entity size)"
"""A helper column with the row count of each row's entity. Model files store this name."""


@dataclass(frozen=True, kw_only=True)
class ForeignKey:
    """The `column` of a log has the values of `referenced_column` in an earlier log, within each subject."""

    column: str
    referenced_log: str
    referenced_column: str
    references_rows: bool
    """Whether `referenced_column` identifies single rows. Otherwise it is the key of its log's entity."""


@dataclass(frozen=True)
class NormalizedLog:
    """One log of a SubjectBatch, with the user's column names. Either table may have no columns."""

    parent: pa.Table
    """The contextual columns, one row per subject of the batch. Null for a subject that is not in this log."""
    row_counts: np.ndarray
    """The number of child rows per subject. 0 for a subject that is not in this log."""
    child: pa.Table
    """The varying columns, with the rows of the first subject, then those of the second, and so on."""
    entity_indices: np.ndarray | None = None
    """The entity of each child row, such as its order or visit, numbered from 0 across subjects. None if unknown."""
    referenced_entities: np.ndarray | None = None
    """If the log has a foreign key: the other log's entity that each child row references, or -1."""
    foreign_key: ForeignKey | None = None


SubjectBatch = dict[str, NormalizedLog]
"""Logs by name. All have the same subjects in the same order."""
