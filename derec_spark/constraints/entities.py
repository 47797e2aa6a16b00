"""Finds a log's entities: groups of a subject's rows with one key, such as the lines of an order."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.constraints.keys import KeyCandidate
from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.protection import has_min_subjects
from simpro_spark.errors import InputError

MAX_SCREENED_ROWS = 3000
MIN_REPEAT_FRACTION = 0.02
"""A key that is not an identifier must repeat in this fraction of the rows."""
MIN_EXPECTED_VIOLATIONS = 20
"""A column is an entity's only if, among a subject's other rows, at least this many would have differed."""
MAX_RUNS_PER_ENTITY = 1.1
"""Sorted by time, the rows of an entity without columns of its own must be about contiguous."""


@dataclass(frozen=True)
class Entity:
    key: str
    columns: list[str]
    """The other columns that are constant within an entity."""

    def summarize(self, key: KeyCandidate) -> RuleSummary:
        shared_columns = f", and share {', '.join(self.columns)}" if self.columns else ""
        return RuleSummary(
            hint="entity",
            value=self.key,
            description=f"rows with the same {self.key} form an entity{shared_columns}",
            columns=[self.key, *self.columns],
            subject_count=len(np.unique(key.subject_indices[key.is_repeat])),
        )


def find_entity(candidates: Mapping[str, KeyCandidate], declared_key: str | None, log_name: str) -> Entity | None:
    """Return the entity with the key `declared_key` or, if that is None, the one that has the most columns."""
    if declared_key is not None:
        if declared_key and declared_key not in candidates:
            raise InputError(
                f"{log_name}.{declared_key} cannot be the key of an entity: it must be a scalar column that varies "
                "within a subject. Change `entity` in the configuration."
            )
        return build_entity(candidates[declared_key], candidates) if declared_key else None
    scored_entities = []
    for key in _screen_keys(candidates):
        entity = build_entity(key, candidates)
        if _is_entity_key(key, entity, candidates):
            scored_entities.append(((len(entity.columns), key.is_identifier, len(key.first_rows)), entity))
    return max(scored_entities, key=lambda entry: entry[0])[1] if scored_entities else None


def build_entity(key: KeyCandidate, candidates: Mapping[str, KeyCandidate]) -> Entity:
    """Return the entity of `key`. A column may vary within the entities of fewer than MIN_SUBJECTS subjects."""
    first_rows, other_rows = key.first_rows[key.group_indices], _find_rows_of_other_entities(key)
    columns = []
    for name, column in candidates.items():
        if name == key.name or has_min_subjects(column.codes != column.codes[first_rows], key.subject_indices):
            continue
        would_differ = key.is_repeat & (column.codes != column.codes[other_rows])
        if would_differ.sum() >= MIN_EXPECTED_VIOLATIONS and has_min_subjects(would_differ, key.subject_indices):
            columns.append(name)
    return Entity(key.name, columns)


def _find_rows_of_other_entities(key: KeyCandidate) -> np.ndarray:
    """Return, for each row, a row of the subject's next entity, or of its own entity if the subject has no other."""
    entity_subjects = key.subject_indices[key.first_rows]
    next_entities = np.roll(np.arange(len(entity_subjects)), -1)
    is_last = entity_subjects[next_entities] != entity_subjects
    next_entities[is_last] = np.searchsorted(entity_subjects, entity_subjects[is_last])
    return key.first_rows[next_entities][key.group_indices]


def _screen_keys(candidates: Mapping[str, KeyCandidate]) -> list[KeyCandidate]:
    """Return the columns that repeat within subjects and are private, or are times or counters that determine another.

    The second test compares the first rows only, with one vectorized comparison per column.
    """
    keys = []
    codes = np.array([column.codes[:MAX_SCREENED_ROWS] for column in candidates.values()], np.int32).T
    for key in candidates.values():
        if key.codes.max(initial=0) < 1:
            continue
        if not key.is_private:
            prefix = KeyCandidate(
                key.name, key.values[:MAX_SCREENED_ROWS], key.subject_indices[:MAX_SCREENED_ROWS], None
            )
            if not (_is_counter(prefix) or _may_hold_times(key)):
                continue
            repeat_rows = np.flatnonzero(prefix.is_repeat)[:200]
            is_equal = codes[repeat_rows] == codes[prefix.first_rows[prefix.group_indices[repeat_rows]]]
            if not len(repeat_rows) or (is_equal.mean(0) > 0.95).sum() < 2:
                continue
        is_later_entity = np.diff(key.subject_indices[key.first_rows], prepend=-1) == 0
        if has_min_subjects(key.is_repeat, key.subject_indices) and has_min_subjects(
            is_later_entity, key.subject_indices[key.first_rows]
        ):
            keys.append(key)
    return keys


def _is_entity_key(key: KeyCandidate, entity: Entity, candidates: Mapping[str, KeyCandidate]) -> bool:
    if key.is_identifier:
        # An identifier without columns of its own that recurs over time, such as a device's, is not an entity.
        return bool(entity.columns) or _is_contiguous(key, candidates)
    if key.is_repeat.mean() < MIN_REPEAT_FRACTION or not (key.kind == "time" or _is_counter(key)):
        return False
    # A shared time determines its week for every subject. That is a lookup, and no evidence of an entity.
    return key.is_private or any(_varies_between_subjects(key, candidates[name]) for name in entity.columns)


def _varies_between_subjects(key: KeyCandidate, column: KeyCandidate) -> bool:
    """Return whether many entities with equal values of `key` differ in `column`."""
    key_codes, column_codes = key.codes[key.first_rows], column.codes[key.first_rows]
    code_by_key = np.zeros(key_codes.max() + 2, int)
    code_by_key[key_codes] = column_codes
    return has_min_subjects(
        (code_by_key[key_codes] != column_codes) & (key_codes >= 0), key.subject_indices[key.first_rows]
    )


def _is_counter(key: KeyCandidate) -> bool:
    """Return whether `key` numbers each subject's groups consecutively, as a visit number does."""
    if not pa.types.is_integer(key.values.type) or key.values.null_count:
        return False
    values, subject_indices = key.values.to_numpy()[key.first_rows], key.subject_indices[key.first_rows]
    start_indices = np.flatnonzero(np.diff(subject_indices, prepend=-1))
    group_counts = np.diff(start_indices, append=len(values))
    is_consecutive = np.maximum.reduceat(values, start_indices) - values.min() + 1 == group_counts
    return bool((group_counts > 2).any() and is_consecutive[group_counts > 1].mean() > 0.95)


def _may_hold_times(key: KeyCandidate) -> bool:
    """Return False for a column whose type or first value rules out dates and times, without fitting an encoder."""
    if pa.types.is_temporal(key.values.type) or key.kind_hint == "time":
        return True
    first_value = str(key.values[int(np.argmax(key.codes >= 0))].as_py())
    return sum(map(str.isdigit, first_value)) >= 5 and not pa.types.is_floating(key.values.type)


def _is_contiguous(key: KeyCandidate, candidates: Mapping[str, KeyCandidate]) -> bool:
    """Return whether the log has no time, or one in whose order few entities of `key` are interrupted by another."""
    times = [
        column.values
        for column in candidates.values()
        if column is not key and _may_hold_times(column) and column.kind == "time"
    ]
    for values in times:
        order = np.lexsort([key.group_indices, pc.rank(values, tiebreaker="dense").to_numpy(), key.subject_indices])
        if np.count_nonzero(np.diff(key.group_indices[order])) <= MAX_RUNS_PER_ENTITY * len(key.first_rows):
            return True
    return not times
