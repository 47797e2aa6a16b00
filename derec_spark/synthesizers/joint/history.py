"""Tracks the levels of one sub-column in each subject's preceding rows."""

import numpy as np

from derec_spark.encoding.sub_columns import SubColumn

COUNT_EDGES = [1, 2, 3, 5, 9, 17]
_COUNT_CODES = np.searchsorted(COUNT_EDGES, np.arange(256), side="right").astype(np.uint8)


class LevelHistory:
    """Arrays by subject and level. Subjects are sorted by decreasing row count, so the active ones are a prefix."""

    def __init__(self, sub_column: SubColumn, subject_count: int) -> None:
        shape = subject_count, sub_column.level_count
        self.counts = np.zeros(shape, np.uint8)
        self.count_codes = np.zeros(shape, np.uint8)
        """The bucket of each count: the number of COUNT_EDGES that it has reached."""
        self.time_steps = np.full(shape, -1, np.int32)
        """The latest time step at which each level occurred. Rows with equal times share a time step."""
        self.latest_values = np.full(shape, np.nan) if sub_column.is_binned else None
        """The latest quantized value in each level."""
        self.previous_levels = np.zeros(0, int)
        """The level in each subject's previous row."""

    def append_row(self, levels: np.ndarray, quantized_values: np.ndarray, time_steps: np.ndarray) -> None:
        cell_indices = np.arange(len(levels)) * self.counts.shape[1] + levels
        counts = np.minimum(self.counts.take(cell_indices), 254) + 1
        self.counts.put(cell_indices, counts)
        self.count_codes.put(cell_indices, _COUNT_CODES.take(counts))
        self.time_steps.put(cell_indices, time_steps)
        self.previous_levels = levels
        if self.latest_values is not None:
            self.latest_values.put(cell_indices, quantized_values)
