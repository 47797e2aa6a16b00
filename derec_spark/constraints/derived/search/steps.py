"""Proposes step functions, such as the band of an age or the season of a month.

The model keeps such a dependency between two sampled columns, but cannot once the argument is a derived column.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from derec_spark.constraints.derived.comparison import Target, encode_values
from derec_spark.constraints.derived.formulas import quote_column
from derec_spark.constraints.derived.search.candidates import Candidate, Family, find_simplest_number, format_number
from derec_spark.constraints.derived.values import to_numbers
from derec_spark.constraints.derived.windows import mark_run_starts
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects

MAX_STEPS = 31


def propose_steps(target: Target, probe_target: Target, argument_names: Sequence[str]) -> Iterator[Candidate]:
    """Yield the step functions of the columns `argument_names` that equal `target` in all rows."""
    probe_codes = encode_values(probe_target.column)
    if probe_codes.max(initial=0) > MAX_STEPS:
        return
    for name in argument_names:
        if _find_runs(probe_codes, to_numbers(probe_target.frame.get_column(name))) is None:
            continue
        numbers = to_numbers(target.frame.get_column(name))
        if (runs := _find_runs(encode_values(target.column), numbers)) is None:
            continue
        order, run_indices = runs
        subject_counts = count_distinct_subjects(run_indices, target.frame.subject_indices[order], run_indices[-1] + 1)
        # A run of too few subjects is dropped, and its values get the label of a neighbor.
        kept_rows = order[subject_counts[run_indices] >= MIN_SUBJECTS]
        if not len(kept_rows):
            continue
        starts = np.flatnonzero(mark_run_starts(encode_values(target.column)[kept_rows]))
        labels = target.column.take(kept_rows[starts])
        label_texts = (
            map(repr, labels.to_pylist()) if target.numbers is None else map(format_number, to_numbers(labels))
        )
        bounds = (
            _select_bound(numbers[kept_rows], target.frame.subject_indices[kept_rows], start) for start in starts[1:]
        )
        formula = f"step({quote_column(name)}, [{', '.join(map(format_number, bounds))}], [{', '.join(label_texts)}])"
        yield Candidate(target.name, formula, Family.STEP)


def _find_runs(codes: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the complete rows by ascending `numbers`, and their runs of equal `codes`. None if there are too many."""
    order = np.lexsort([codes, numbers])
    order = order[(codes[order] > 0) & np.isfinite(numbers[order])]
    is_start = mark_run_starts(codes[order])
    return (order, np.cumsum(is_start) - 1) if 2 <= is_start.sum() <= MAX_STEPS else None


def _select_bound(sorted_numbers: np.ndarray, subject_indices: np.ndarray, start: int) -> float:
    """Return a round bound between the rows before and from `start`. It is not the value of only a few subjects."""
    low, high = sorted_numbers[start - 1 : start + 1]
    if len(np.unique(subject_indices[sorted_numbers == high])) >= MIN_SUBJECTS and high - low <= 1 and high % 1 == 0:
        return high
    return find_simplest_number(np.nextafter(low, np.inf), high)
