"""Finds the time sub-column of a table and sorts each subject's rows by it."""

import numpy as np

from derec_spark.derec.batch import ENTITY_SIZE_COLUMN
from derec_spark.encoding.log import EncodedTable

MIN_COUNTER_VALUES = 24


def find_time_index(table: EncodedTable) -> int | None:
    """Return the index of the sub-column that orders the rows of `table`, or None.

    The candidates are dates, timestamps and integers that could count days or minutes. Dates and timestamps rank first,
    then sub-columns with under 5% nulls, then those with the most distinct values.
    """
    if table.row_counts.max(initial=0) < 2:
        return None
    candidates = []
    for i, sub_column in enumerate(table.sub_columns):
        quantized_values = table.quantized_values[:, i]
        distinct_count = len(np.unique(quantized_values))
        is_counter = sub_column.unit == "number" and sub_column.scale <= 1 and distinct_count >= MIN_COUNTER_VALUES
        is_counter &= sub_column.column_name != ENTITY_SIZE_COLUMN
        if sub_column.level_count > 2 and (sub_column.unit == "time" or is_counter):
            candidates.append((sub_column.unit == "time", np.isnan(quantized_values).mean() < 0.05, distinct_count, -i))
    return -max(candidates)[-1] if candidates else None


def find_min_time_gap(table: EncodedTable, time_index: int) -> float:
    """Return the minimum time per later row, in quantized units, between any row and the maximum time.

    The result is rounded down to a power of sqrt(2). Sampling reserves this much time for each remaining row, so that
    rows do not accumulate at the maximum. Subjects whose times value protection clipped to the maximum are ignored,
    because their rows do accumulate there.
    """
    subject_indices, max_time = table.subject_indices, table.sub_columns[time_index].upper_bounds[-1]
    later_row_counts = np.cumsum(table.row_counts)[subject_indices] - np.arange(len(subject_indices)) - 1
    times = table.quantized_values[:, time_index]
    is_clipped = table.is_replaced[:, time_index] & (times == max_time)
    is_untruncated = np.bincount(subject_indices, is_clipped)[subject_indices] == 0
    time_gaps = ((max_time - times) / later_row_counts.clip(min=1))[is_untruncated & (later_row_counts > 0)]
    min_gap = np.fmin.reduce(time_gaps, initial=np.inf)
    return float(2 ** (np.floor(2 * np.log2(min_gap)) / 2)) if 0 < min_gap < np.inf else 0.0


def sort_rows(table: EncodedTable, time_index: int | None, rng: np.random.Generator) -> EncodedTable:
    """Sort each subject's rows by `time_index`, nulls first. Shuffle ties, whose input order is arbitrary.

    The rows of an entity stay together, in the order of the entities' earliest times.
    """
    times = (
        np.nan_to_num(table.quantized_values[:, time_index], nan=-np.inf)
        if time_index is not None
        else np.zeros(len(table.quantized_values))
    )
    sort_keys = [rng.random(len(times)), times]
    if (entity_indices := table.entity_indices) is not None:
        start_times = np.full(entity_indices.max(initial=0) + 1, np.inf)
        np.minimum.at(start_times, entity_indices, times)
        sort_keys += [rng.random(len(start_times))[entity_indices], start_times[entity_indices]]
    return table.take_rows(np.lexsort([*sort_keys, table.subject_indices]), table.row_counts)
