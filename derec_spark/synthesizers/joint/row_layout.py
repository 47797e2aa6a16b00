"""What is fixed about a table's rows before they are decoded."""

from dataclasses import dataclass

import numpy as np

ENTITY_POSITION_EMBEDDINGS = np.eye(4, dtype=np.float32)
FIRST_ROW, LAST_ROW = 1, 2
"""The bits of a row's position in its entity."""


@dataclass(frozen=True)
class RowLayout:
    """Each array has one entry per row."""

    referenced_rows: np.ndarray | None = None
    """With a foreign key, the row of the referenced table, or -1."""
    entity_values: np.ndarray | None = None
    """With entities, the quantized values of the plan's `constant_indices`."""
    entity_positions: np.ndarray | None = None
    """With entities, the bits FIRST_ROW and LAST_ROW."""

    def take_rows(self, rows: np.ndarray) -> "RowLayout":
        return RowLayout(*(None if values is None else values[rows] for values in vars(self).values()))


def encode_entity_positions(is_first_row: np.ndarray) -> np.ndarray:
    return FIRST_ROW * is_first_row + LAST_ROW * np.roll(is_first_row, -1)
