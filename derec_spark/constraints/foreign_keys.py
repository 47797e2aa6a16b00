"""Finds identifier columns that two logs share, such as the order id of order lines and of payments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.config.hints import Hints
from derec_spark.constraints.keys import KeyCandidate, format_keys
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.protection import has_min_subjects
from simpro_spark.errors import InputError

MIN_MATCH_FRACTION = 0.2
"""Of the keys of one of the two columns, the fraction that the same subject must also have in the other."""
MIN_SAME_SUBJECT_FRACTION = 0.9
"""Of the values in both columns, the fraction that must belong to the same subject. Unrelated serial ids fail this."""
MAX_KEYS_PER_LOG = 20

CandidatesByLog = Mapping[str, Mapping[str, KeyCandidate]]


@dataclass(frozen=True)
class SharedKey:
    """The column `key` of log `log_name` references `referenced_key` of log `referenced_log`."""

    log_name: str
    key: KeyCandidate
    referenced_log: str
    referenced_key: KeyCandidate

    @cached_property
    def referenced_rows(self) -> np.ndarray:
        return find_referenced_rows(self.key, self.referenced_key)

    @property
    def match_fraction(self) -> float:
        """The fraction of the non-null keys that the referenced log has."""
        first_rows = self.key.first_rows[self.key.codes[self.key.first_rows] >= 0]
        return float(np.mean(self.referenced_rows[first_rows] >= 0)) if len(first_rows) else 0.0

    def reverse(self) -> "SharedKey":
        return SharedKey(self.referenced_log, self.referenced_key, self.log_name, self.key)

    def summarize(self) -> RuleSummary:
        referenced_name = f"{self.referenced_log}.{self.referenced_key.name}"
        return RuleSummary(
            hint="references",
            value={self.key.name: referenced_name},
            description=f"{self.key.name} references {referenced_name}",
            columns=[self.key.name],
            subject_count=len(np.unique(self.key.subject_indices[self.referenced_rows >= 0])),
            fraction=self.match_fraction,
        )


def find_referenced_rows(key: KeyCandidate, referenced_key: KeyCandidate) -> np.ndarray:
    """Return, for each row of `key`, the first row of `referenced_key` with the same subject and value, or -1."""
    codes = pc.dictionary_encode(pa.concat_arrays([format_keys(key.values), format_keys(referenced_key.values)]))
    subject_indices = np.concatenate([key.subject_indices, referenced_key.subject_indices])
    pairs = pc.add(codes.indices.cast(pa.int64()), pa.array(subject_indices * len(codes)))
    row_count = len(key.values)
    return pc.index_in(pairs[:row_count], pairs[row_count:], skip_nulls=True).fill_null(-1).to_numpy().astype(np.int64)


def find_shared_keys(candidates: CandidatesByLog, hints: Mapping[str, Hints]) -> list[SharedKey]:
    """Return the declared foreign keys or, if no log sets `references`, the inferred ones by descending matches."""
    is_inferred = all(log_hints.references is None for log_hints in hints.values())
    declared_keys = list(_iter_declared_keys(candidates, hints))
    if not is_inferred:
        return declared_keys
    private_keys = {
        name: [key for key in columns.values() if key.is_private and _may_hold_ids(key)][:MAX_KEYS_PER_LOG]
        for name, columns in candidates.items()
    }
    shared_keys = []
    for first_log, second_log in combinations(candidates, 2):
        for first_key, second_key in product(private_keys[first_log], private_keys[second_log]):
            shared_key = SharedKey(second_log, second_key, first_log, first_key)
            if _is_shared(shared_key) and (first_key.is_identifier or second_key.is_identifier):
                shared_keys.append(max(shared_key, shared_key.reverse(), key=_rank_direction))
    return declared_keys + sorted(
        shared_keys, key=lambda shared_key: -np.count_nonzero(shared_key.referenced_rows >= 0)
    )


def _rank_direction(shared_key: SharedKey) -> float:
    """The log whose keys are more nearly a subset of the other's is the referencing one."""
    return round(shared_key.match_fraction, 2)


def _may_hold_ids(key: KeyCandidate) -> bool:
    data_type = key.values.type
    if pa.types.is_floating(data_type):
        # pandas stores an integer column with nulls as floats.
        values = key.values.filter(pc.is_finite(key.values))
        return bool(pc.all(pc.equal(pc.floor(values), values)).as_py())
    return not (pa.types.is_temporal(data_type) or (pa.types.is_decimal(data_type) and data_type.scale))


def _is_shared(shared_key: SharedKey) -> bool:
    key, is_matched = shared_key.key, shared_key.referenced_rows >= 0
    if not has_min_subjects(is_matched, key.subject_indices):
        return False
    other_values = format_keys(shared_key.referenced_key.values)
    common_count = pc.sum(pc.is_in(format_keys(key.values), other_values, skip_nulls=True)).as_py()
    match_fraction = max(shared_key.match_fraction, shared_key.reverse().match_fraction)
    return is_matched.sum() >= MIN_SAME_SUBJECT_FRACTION * common_count and match_fraction >= MIN_MATCH_FRACTION


def _iter_declared_keys(candidates: CandidatesByLog, hints: Mapping[str, Hints]) -> Iterator[SharedKey]:
    """Yield the pairs of `references`, and those of `aligned` that are identifiers, for the logs of `candidates`."""
    for log_name, log_hints in hints.items():
        references = log_hints.references or {}
        for column, qualified_name in {**(log_hints.aligned or {}), **references}.items():
            other_log, _, other_column = qualified_name.partition(".")
            if log_name not in candidates or other_log not in candidates:
                continue  # A hand-back's model has only two of the logs.
            key, other_key = candidates[log_name].get(column), candidates[other_log].get(other_column)
            if column not in references and not (key and other_key and (key.is_identifier or other_key.is_identifier)):
                continue
            prefix = f"{log_name}.{column} cannot reference {qualified_name}"
            if not (key and other_key and _may_hold_ids(key) and _may_hold_ids(other_key)) or other_log == log_name:
                raise InputError(f"{prefix}: both must be ids of different logs that vary within a subject.")
            shared_key = SharedKey(log_name, key, other_log, other_key)
            if not has_min_subjects(shared_key.referenced_rows >= 0, key.subject_indices):
                unmatched_count = np.count_nonzero((shared_key.referenced_rows < 0) & (key.codes >= 0))
                raise InputError(f"{prefix}: {unmatched_count:,} rows have a key that their subject lacks there.")
            yield shared_key
