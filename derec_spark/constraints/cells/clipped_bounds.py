"""Keeps a parent's nearly unique times, such as birth dates, from repeating at the ends of their range.

Value protection clips the most extreme subjects to one value at each end, which then gets a level of its own.
"""

from dataclasses import dataclass

import numpy as np

from derec_spark.constraints.cells.domain import CellContext, CellDomain
from derec_spark.constraints.cells.source import RuleSource

MIN_DISTINCT_FRACTION = 0.9
MIN_LEVEL_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class ClippedBounds:
    index: int
    levels: list[int]
    """The outermost levels that consist of a clipping bound alone. They are not sampled."""

    def restrict_cell(self, domain: CellDomain, context: CellContext) -> None:
        domain.level_masks.append(~np.isin(np.arange(domain.sub_column.level_count), self.levels))


def find_clipped_bounds(source: RuleSource) -> list[ClippedBounds]:
    rules = []
    for column in source.sampled_columns if source.is_parent else []:
        sub_column = column.sub_column
        if sub_column.unit != "time" or sub_column.support is not None or sub_column.level_count < MIN_LEVEL_COUNT:
            continue
        times = column.values[~np.isnan(column.values)]
        levels = [
            level
            for level in (0, sub_column.level_count - 2)
            if sub_column.lower_bounds[level] == sub_column.upper_bounds[level]
            and column.is_replaced[column.quantized_values == sub_column.lower_bounds[level]].mean() > 0.5
        ]
        if levels and len(np.unique(times)) >= MIN_DISTINCT_FRACTION * len(times):
            rules.append(ClippedBounds(index=column.index, levels=levels))
    return rules
