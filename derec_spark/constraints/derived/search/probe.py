"""A small sample of whole subjects on which candidate formulas are screened, and the operands that it offers."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.constraints.derived.comparison import Target
from derec_spark.constraints.derived.formulas import (
    Evaluator,
    is_contextual,
    list_operands,
    parse_formula,
    quote_column,
)
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.time_functions import TIME_FUNCTIONS
from derec_spark.constraints.derived.values import (
    MAX_EXACT_INTEGER,
    Values,
    get_valid_mask,
    is_number_type,
    is_text,
    is_time,
    take_values,
    to_microseconds,
    to_numbers,
    to_sort_keys,
)
from derec_spark.encoding.columns.conversions import is_temporal_type, is_text_type

PROBE_ROW_COUNT = 3000
MIN_PROBE_SUBJECTS = 20
SCREEN_ROW_COUNT = 16
MIN_SCREEN_FRACTION = 0.4
"""A candidate must fit this fraction of the screened rows. One that holds in 70% of all rows does in 99% of cases."""
MIN_CONSTANT_FRACTION = 0.95
TIME_PATTERNS = "%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%SZ"
UNIX_TIME_RANGE = 946_684_800, 2_208_988_800  # The years 2000 to 2040.


@dataclass(frozen=True)
class TermMatrix:
    """Expressions, and their values as a matrix of terms by rows. Times are microseconds in their time zone."""

    terms: list[str]
    values: np.ndarray

    @cached_property
    def ranks(self) -> np.ndarray:
        ranks = [np.unique(row, return_inverse=True)[1] for row in np.nan_to_num(self.values)]
        return np.array(ranks, np.float32).reshape(self.values.shape)

    @cached_property
    def indices_by_operand(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, term in enumerate(self.terms):
            for operand in list_operands(parse_formula(term)):
                indices.setdefault(operand, []).append(index)
        return indices

    def compute_correlations(self, target: Target, rows: np.ndarray) -> np.ndarray:
        """Return each term's absolute rank correlation with `target` in `rows`, or -1 if the term reads `target`."""
        ranks, target_ranks = self.ranks[:, rows], np.unique(target.get_numbers()[rows], return_inverse=True)[1]
        ranks, target_ranks = ranks - ranks.mean(axis=1, keepdims=True), target_ranks - target_ranks.mean()
        norms = np.linalg.norm(ranks, axis=1) * np.linalg.norm(target_ranks)
        correlations = np.nan_to_num(np.abs(ranks @ target_ranks) / norms)
        correlations[self.indices_by_operand.get(target.name, [])] = -1
        return correlations


class Probe:
    """The rows have a canonical order, so that no result depends on the order of a subject's rows in the input."""

    def __init__(self, frame: Frame, key_columns: Collection[str], time_name: str | None) -> None:
        order = np.random.default_rng(0).permutation(np.flatnonzero(frame.log.row_counts))
        subject_count = np.searchsorted(np.cumsum(frame.log.row_counts[order]), PROBE_ROW_COUNT)
        subjects = order[: max(subject_count, MIN_PROBE_SUBJECTS)]
        log, referenced_log = _sample_frame(frame, subjects, key_columns), None
        if frame.referenced_log is not None and frame.referenced_log.entity_indices is not None:
            referenced_log = _sample_frame(frame.referenced_frame, subjects, ()).log
        self.frame, self.time_name = Frame(log.log, referenced_log, frame.referenced_name), time_name
        self.levels = ["subject", *(["entity"] if _has_repeats(self.frame.log.entity_indices) else [])]
        self._values: dict[str, Values] = {}
        self._matrices: dict[tuple[str, ...], TermMatrix] = {}
        self._constancy: dict[tuple[str, str], bool] = {}
        self._positions = {quote_column(name): index for index, name in enumerate(self.frame.column_names)}
        self.own_terms = [term for term in self._positions if self.is_varying(term)]
        self.referenced_terms = [term for term in self._list_referenced_terms() if self.is_varying(term)]
        terms = [*self.own_terms, *self.referenced_terms]
        self.times_by_term = {term: time for term in terms if (time := self._find_time_expression(term))}
        """The expression that is the time in each column of dates, timestamps, Unix times or formatted times."""
        self.time_terms = list(self.times_by_term.values())
        self.number_terms = [term for term in terms if is_exact_number(self.evaluate(term))]

    def evaluate(self, term: str) -> Values:
        if term not in self._values:
            self._values[term] = Evaluator(self.frame).evaluate(parse_formula(term))
        return self._values[term]

    def build_matrix(self, terms: Iterable[str]) -> TermMatrix:
        if (key := tuple(terms)) not in self._matrices:
            rows = [
                to_microseconds(values, is_local=True) if is_time(values) else to_numbers(values)
                for values in map(self.evaluate, key)
            ]
            self._matrices[key] = TermMatrix(list(key), np.reshape(rows, (len(key), len(self.frame))))
        return self._matrices[key]

    def select_rows(self, mask: np.ndarray, count: int = SCREEN_ROW_COUNT) -> np.ndarray:
        """Return up to `count` of the rows in `mask`, from as many subjects as possible."""
        rows = np.flatnonzero(mask)
        subjects = self.frame.subject_indices[rows]
        return rows[np.argsort(np.arange(len(rows)) - np.searchsorted(subjects, subjects), kind="stable")[:count]]

    def get_distances(self, terms: Sequence[str], name: str) -> np.ndarray:
        """Return how many columns lie between each of `terms` and the column `name`. It is 0 for other terms."""
        position = self._positions[quote_column(name)]
        return np.array([abs(self._positions.get(term, position) - position) for term in terms], int)

    def is_constant(self, term: str, per: str) -> bool:
        if (term, per) not in self._constancy:
            self._constancy[term, per] = _is_constant(self.evaluate(term), self.frame.get_groups(per))
        return self._constancy[term, per]

    def list_constant_levels(self, target: Target) -> list[str]:
        return [per for per in self.levels if self.is_constant(quote_column(target.name), per)]

    def filter_usable(self, terms: Iterable[str], target: Target) -> list[str]:
        """Return the `terms` that can be operands of `target`, which are the contextual ones if it is contextual."""
        if target.name not in self.frame.contextual_names:
            return list(terms)
        return [term for term in terms if self._is_contextual(term)]

    def _is_contextual(self, term: str) -> bool:
        if (term, "context") not in self._constancy:
            self._constancy[term, "context"] = is_contextual(parse_formula(term), self.frame)
        return self._constancy[term, "context"]

    def is_varying(self, term: str) -> bool:
        values = self.evaluate(term)
        return pc.count_distinct(pa.array(values, from_pandas=True), mode="all").as_py() > 1

    def _find_time_expression(self, term: str) -> str | None:
        if is_time(values := self.evaluate(term)):
            return term
        sample = take_values(values, self.select_rows(get_valid_mask(values)))
        if is_text(sample):
            for pattern in TIME_PATTERNS:
                if TIME_FUNCTIONS["parse_time"](sample, pattern).null_count < 0.1 * len(sample):
                    return f"parse_time({term}, {pattern!r})"
        elif isinstance(sample, pa.Array) and pa.types.is_integer(sample.type) and len(sample):
            low, high = np.quantile(to_numbers(sample), [0.1, 0.9])
            for divisor in 1, 10**3, 10**6:
                if UNIX_TIME_RANGE[0] < low / divisor and high / divisor < UNIX_TIME_RANGE[1]:
                    return f"unix_time({term}{'' if divisor == 1 else f' / {divisor}'})"
        return None

    def _list_referenced_terms(self) -> list[str]:
        """List the columns that are constant within a referenced entity, and the totals of the other numbers."""
        if self.frame.referenced_log is None:
            return []
        frame, terms = self.frame.referenced_frame, []
        totals = ["referenced(count(per='entity'))"]
        for name in frame.column_names:
            if _is_constant(frame.get_column(name), frame.get_groups("entity")):
                terms.append(quote_column(name, self.frame.referenced_name))
            elif is_number_type(frame.get_column(name).type):
                totals.append(f"referenced(sum({quote_column(name)}, per='entity'))")
        return [*terms, *totals]


def is_exact_number(values: Values) -> bool:
    """Return whether `values` are numbers that float64 represents without losing integer digits."""
    if isinstance(values, pa.Array) and not is_number_type(values.type):
        return False
    return bool(np.mean(np.abs(to_numbers(values)) >= MAX_EXACT_INTEGER) < 0.01)


def select_best(hit_counts: np.ndarray, row_count: int, count: int) -> np.ndarray:
    """Return the flat indices of up to `count` of the highest `hit_counts` that pass the screen of `row_count` rows."""
    indices = np.flatnonzero(hit_counts >= max(MIN_SCREEN_FRACTION * row_count, 3))
    return indices[np.argsort(-hit_counts.ravel()[indices], kind="stable")[:count]]


def get_screen_tolerances(target: Target, rows: np.ndarray) -> np.ndarray:
    """Return the largest error of any type of rounding."""
    return 0.999 * target.step + target.float_tolerances[rows]


def _has_repeats(groups: np.ndarray | None) -> bool:
    return groups is not None and bool(np.bincount(groups).max(initial=0) > 1)


def _is_constant(values: Values, groups: np.ndarray) -> bool:
    order = np.argsort(groups, kind="stable")
    keys, is_same_group = np.nan_to_num(to_sort_keys(values), nan=np.inf)[order], np.diff(groups[order]) == 0
    return bool(np.sum((keys[1:] == keys[:-1]) & is_same_group) >= MIN_CONSTANT_FRACTION * is_same_group.sum())


def _sample_frame(frame: Frame, subjects: np.ndarray, key_columns: Collection[str]) -> Frame:
    """Return the rows of `subjects` in the order of their hashes, with the columns that formulas support."""
    names = {
        field.name
        for field in (*frame.log.parent.schema, *frame.log.child.schema)
        if field.name not in key_columns
        and any(check(field.type) for check in (is_number_type, is_temporal_type, is_text_type, pa.types.is_boolean))
    }
    sample = Frame(frame.take_rows(np.flatnonzero(np.isin(frame.subject_indices, subjects)), names))
    hashes = np.zeros(len(sample), np.uint64)
    for name in sample.log.child.column_names:
        hashes = (hashes ^ np.nan_to_num(to_sort_keys(sample.get_column(name))).view(np.uint64)) * 0x9E3779B97F4A7C15
        hashes ^= hashes >> 29
    return Frame(sample.take_rows(np.lexsort([hashes, sample.subject_indices]), names))
