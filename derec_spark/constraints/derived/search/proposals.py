"""Selects the searches that apply to a column, by its type and by the groups within which it is constant."""

from collections.abc import Iterator
from zlib import crc32

import numpy as np
import pyarrow as pa

from derec_spark.constraints.derived.comparison import Target, encode_values
from derec_spark.constraints.derived.search.arithmetic import propose_arithmetic
from derec_spark.constraints.derived.search.candidates import Candidate, Family
from derec_spark.constraints.derived.search.groups import AggregateSearch
from derec_spark.constraints.derived.search.probe import Probe, is_exact_number, select_best
from derec_spark.constraints.derived.search.sequences import SequenceSearch
from derec_spark.constraints.derived.search.times import TimeSearch
from derec_spark.constraints.derived.values import Values, is_text, is_time, take_values, to_microseconds, to_numbers

MIN_ARITHMETIC_VALUES = 5
"""With fewer distinct values, a column equals some formula by coincidence too easily."""


class FormulaSearch:
    def __init__(self, probe: Probe) -> None:
        self.probe, self.sequences = probe, SequenceSearch(probe)
        self.aggregates = {per: AggregateSearch(probe, per) for per in probe.levels}
        first_term = next(iter(self.sequences.order_terms), None)
        self.time_term = first_term if first_term in probe.time_terms else None
        """The date or timestamp column that orders the rows."""
        self.times = TimeSearch(probe, self.time_term)
        self._cells: dict[str, np.ndarray] = {}

    def propose(self, target: Target) -> Iterator[Candidate]:
        if not target.is_informative.any():
            return
        yield from self._propose_equal_terms(target, self.probe.referenced_terms, Family.REFERENCED_COPY)
        if is_time(target.column):
            yield from self.times.propose_times(target)
        elif is_text(target.column) or pa.types.is_boolean(target.column.type):
            yield from self._propose_equal_terms(target, self.times.list_label_terms(target), Family.TIME)
        elif is_exact_number(target.column):
            yield from self._propose_numbers(target)

    def _propose_numbers(self, target: Target) -> Iterator[Candidate]:
        probe, levels = self.probe, self.probe.list_constant_levels(target)
        has_many_values = encode_values(target.column).max() >= MIN_ARITHMETIC_VALUES
        is_varying = "subject" not in levels
        if is_varying and target.decimals == 0:
            yield from self.sequences.propose_row_numbers(target)
        for per in levels:
            yield from self.aggregates[per].propose(target)
        if probe.time_terms:
            yield from self.times.propose_numbers(target, has_many_values)
        if has_many_values:
            yield from self._propose_copies(target)
            if is_varying:
                yield from self.sequences.propose_running_totals(target)
            operands = self.aggregates[levels[0]].list_operands(target) if levels else probe.number_terms
            yield from propose_arithmetic(probe, target, probe.build_matrix(operands))

    def _propose_copies(self, target: Target) -> Iterator[Candidate]:
        numbers, rows = self.sequences.numbers, self.probe.select_rows(target.is_informative)
        hit_counts = (numbers.values[:, rows] == target.get_numbers()[rows]).sum(axis=1)
        hit_counts[numbers.indices_by_operand.get(target.name, [])] = 0
        terms = [numbers.terms[index] for index in select_best(hit_counts, len(rows), 3)]
        yield from (Candidate(target.name, term, Family.COPY) for term in self.probe.filter_usable(terms, target))

    def _propose_equal_terms(self, target: Target, terms: list[str], family: Family) -> Iterator[Candidate]:
        terms = self.probe.filter_usable(terms, target)
        if not terms:
            return
        mask = target.is_informative
        if family == Family.REFERENCED_COPY and target.name not in self.probe.frame.contextual_names:
            references = self.probe.frame.log.referenced_entities
            mask = mask if references is None else mask & (references >= 0)
        rows = self.probe.select_rows(mask)
        observed = _convert_to_cells(target.column)[rows]
        for term in terms:
            if term not in self._cells:
                self._cells[term] = _convert_to_cells(self.probe.evaluate(term))
        hit_counts = (np.array([self._cells[term][rows] for term in terms]) == observed).sum(axis=1)
        for index in select_best(hit_counts, len(rows), 3):
            yield Candidate(target.name, terms[index], family)


def _convert_to_cells(values: Values) -> np.ndarray:
    """Return floats that are equal where `values` are, whatever the Arrow types of numbers, times or strings."""
    if is_text(values):
        encoded = values.dictionary_encode()
        hashes = np.array([crc32(text.encode()) for text in encoded.dictionary.to_pylist()], float)
        return take_values(hashes, encoded.indices.fill_null(-1).to_numpy())
    if is_time(values):
        return to_microseconds(values, is_local=False)
    return to_numbers(values).astype(np.float32).astype(float)
