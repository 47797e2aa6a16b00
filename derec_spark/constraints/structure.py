"""The relational structure of a batch: entities, foreign keys and derived columns.

A synthesizer samples only what this structure leaves free. `reduce_batch` removes the keys and the derived columns
before encoding, and `restore_batch` generates and computes them after decoding, so joins and formulas hold exactly.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.config.hints import Hints, Kind
from derec_spark.constraints.derived.columns import DerivedColumns
from derec_spark.constraints.entities import Entity, build_entity, find_entity
from derec_spark.constraints.foreign_keys import SharedKey, find_referenced_rows, find_shared_keys
from derec_spark.constraints.keys import KeyCandidate, KeyGenerator, build_key_candidate, cast_keys, list_key_candidates
from derec_spark.constraints.rules import RuleSummary
from derec_spark.derec.batch import ENTITY_SIZE_COLUMN, ForeignKey, NormalizedLog, SubjectBatch
from derec_spark.encoding.columns.conversions import to_mask
from derec_spark.encoding.protection import has_min_subjects
from simpro_spark.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LogStructure:
    parent_columns: list[str]
    child_columns: list[str]
    entity: Entity | None
    foreign_key: ForeignKey | None
    key_generators: list[KeyGenerator]
    derived_columns: DerivedColumns = field(default_factory=DerivedColumns)

    @property
    def helper_kinds(self) -> dict[str, Kind]:
        key_kinds: dict[str, Kind] = {generator.column: "category" for generator in self.key_generators}
        return {**self.derived_columns.helper_kinds, **key_kinds, ENTITY_SIZE_COLUMN: "number"}

    def index_rows(self, log: NormalizedLog, other_logs: SubjectBatch) -> NormalizedLog:
        """Return the real `log` with its entity indices, and its references to the indexed `other_logs`."""
        if self.entity:
            log = replace(log, entity_indices=build_key_candidate(log, self.entity.key).group_indices)
        if foreign_key := self.foreign_key:
            referenced_log = self.get_referenced_log(other_logs)
            assert referenced_log is not None and referenced_log.entity_indices is not None
            referenced_rows = find_referenced_rows(
                build_key_candidate(log, foreign_key.column),
                build_key_candidate(referenced_log, foreign_key.referenced_column),
            )
            referenced_entities = np.append(referenced_log.entity_indices, -1)[referenced_rows]
            if log.entity_indices is not None:
                referenced_entities = referenced_entities[_get_first_rows(log.entity_indices)]
            log = replace(log, foreign_key=foreign_key, referenced_entities=referenced_entities)
        return log

    def get_referenced_log(self, logs: SubjectBatch) -> NormalizedLog | None:
        """Return the referenced log, in which each row is an entity if the foreign key references rows."""
        if self.foreign_key is None:
            return None
        log = logs[self.foreign_key.referenced_log]
        return replace(log, entity_indices=np.arange(log.row_counts.sum())) if self.foreign_key.references_rows else log

    def reduce_log(self, log: NormalizedLog, other_logs: SubjectBatch) -> NormalizedLog:
        """Return the indexed `log` without derived columns, with null flags for its keys, and with its entity sizes."""
        log = self.derived_columns.remove(self._broadcast_entity_columns(log), self.get_referenced_log(other_logs))
        columns = _get_columns(log.child) | {
            key.column: pc.is_valid(log.child[key.column]) for key in self.key_generators
        }
        if log.entity_indices is not None:
            columns[ENTITY_SIZE_COLUMN] = pa.array(np.bincount(log.entity_indices)[log.entity_indices])
        return replace(log, child=pa.table(columns))

    def restore_log(
        self, log: NormalizedLog, other_logs: SubjectBatch, rng: np.random.Generator, chunk_index: int, chunk_count: int
    ) -> NormalizedLog:
        """Invert `reduce_log` for a sampled `log`, given the restored `other_logs`."""
        columns, referenced_log = _get_columns(log.child), self.get_referenced_log(other_logs)
        columns.pop(ENTITY_SIZE_COLUMN, None)
        for generator in self.key_generators:
            key_indices = log.entity_indices
            if generator.is_per_row or key_indices is None:
                key_indices = np.arange(log.row_counts.sum())
            is_present = to_mask(columns[generator.column].combine_chunks())
            keys = generator.generate_keys(int(key_indices.max(initial=-1)) + 1, rng, chunk_index, chunk_count)
            columns[generator.column] = keys.take(pa.array(key_indices, mask=~is_present))
        if self.foreign_key and referenced_log and log.referenced_entities is not None:
            own_keys, is_linked = columns[self.foreign_key.column], log.referenced_entities >= 0
            first_rows = np.append(np.unique(referenced_log.entity_indices, return_index=True)[1], 0)
            referenced_keys = referenced_log.child[self.foreign_key.referenced_column].combine_chunks()
            referenced_keys = referenced_keys.take(pa.array(first_rows[log.referenced_entities], mask=~is_linked))
            columns[self.foreign_key.column] = pc.if_else(
                is_linked, cast_keys(referenced_keys, own_keys.type), own_keys
            )
        log = self._broadcast_entity_columns(replace(log, child=pa.table(columns)))
        log = self.derived_columns.restore(log, referenced_log, rng)
        return replace(log, parent=log.parent.select(self.parent_columns), child=log.child.select(self.child_columns))

    def _broadcast_entity_columns(self, log: NormalizedLog) -> NormalizedLog:
        """Give every row of an entity the first row's values in the entity's columns."""
        if self.entity is None or log.entity_indices is None:
            return log
        first_rows = _get_first_rows(log.entity_indices)
        columns = _get_columns(log.child)
        columns |= {name: columns[name].take(first_rows) for name in self.entity.columns if name in columns}
        return replace(log, child=pa.table(columns))


@dataclass(frozen=True)
class BatchStructure:
    logs: dict[str, LogStructure] = field(default_factory=dict)
    """In sampling order: a referenced log precedes the logs that reference it. Empty means no structure."""

    @staticmethod
    def fit(batch: SubjectBatch, hints: Mapping[str, Hints], condition_names: Collection[str] = ()) -> "BatchStructure":
        """Discover the structure of `batch`. The logs `condition_names` come first, and will never be sampled."""
        candidates = {name: list_key_candidates(log, hints.get(name, Hints()).kinds) for name, log in batch.items()}
        shared_keys = find_shared_keys(candidates, hints)
        log_names = _order_logs(list(batch), shared_keys, condition_names)
        links = _select_links(log_names, shared_keys, hints)
        structures: dict[str, LogStructure] = {}
        indexed_logs: SubjectBatch = {}
        for name in log_names:
            log_hints, link = hints.get(name, Hints()), links.get(name)
            referenced_keys = [other.referenced_key for other in links.values() if other.referenced_log == name]
            entity = _choose_entity(name, candidates[name], log_hints, link, referenced_keys)
            structure = LogStructure(
                parent_columns=batch[name].parent.column_names,
                child_columns=batch[name].child.column_names,
                entity=entity,
                foreign_key=_build_foreign_key(link, structures[link.referenced_log].entity) if link else None,
                key_generators=_fit_key_generators(name, candidates[name], entity, links.values()),
            )
            log = indexed_logs[name] = structure.index_rows(batch[name], indexed_logs)
            if name not in condition_names:
                # A column that another log's hint aligns with must stay in the model, like a key.
                key_columns = [generator.column for generator in structure.key_generators]
                key_columns += _list_aligned_columns(name, hints)
                referenced_log, referenced_name = (
                    structure.get_referenced_log(indexed_logs),
                    link.referenced_log if link else "",
                )
                derived_columns = DerivedColumns.fit(log, referenced_log, referenced_name, key_columns, log_hints)
                structure = replace(structure, derived_columns=derived_columns)
            structures[name] = structure
        return BatchStructure(structures)

    def index_batch(self, batch: SubjectBatch) -> SubjectBatch:
        """Return the real logs of `batch` in sampling order, with their entity indices and references."""
        indexed_logs: SubjectBatch = {}
        for name, structure in self.logs.items():
            if name in batch:
                indexed_logs[name] = structure.index_rows(batch[name], indexed_logs)
        return indexed_logs if self.logs else batch

    def reduce_batch(self, indexed_batch: SubjectBatch) -> SubjectBatch:
        return {
            name: self.logs[name].reduce_log(log, indexed_batch) if self.logs else log
            for name, log in indexed_batch.items()
        }

    def reduce_hints(self, hints: Mapping[str, Hints]) -> dict[str, Hints]:
        """Return `hints` for the reduced batch: with its helper columns' kinds, and without the aligned keys."""
        key_names = {f"{name}.{key.column}" for name, log in self.logs.items() for key in log.key_generators}
        reduced_hints = dict(hints)
        for name, structure in self.logs.items():
            log_hints = hints.get(name, Hints())
            aligned = log_hints.aligned and {
                column: other for column, other in log_hints.aligned.items() if other not in key_names
            }
            reduced_hints[name] = replace(
                log_hints, kinds={**log_hints.kinds, **structure.helper_kinds}, aligned=aligned
            )
        return reduced_hints

    def restore_batch(
        self,
        batch: SubjectBatch,
        condition_batch: SubjectBatch,
        rng: np.random.Generator,
        chunk_index: int,
        chunk_count: int,
    ) -> SubjectBatch:
        """Invert `reduce_batch` for the sampled `batch`, which can reference the indexed `condition_batch`."""
        logs = {**condition_batch, **batch}
        for log_index, (name, structure) in enumerate(self.logs.items()):
            if name in batch:
                # Each log generates keys from its own partition, so that only a reference equals another log's key.
                partition = chunk_index * len(self.logs) + log_index, chunk_count * len(self.logs)
                logs[name] = structure.restore_log(batch[name], logs, rng, *partition)
        return {name: logs[name] for name in batch}

    def summarize_rules(self, indexed_batch: SubjectBatch, name: str) -> list[RuleSummary]:
        structure, log, summaries = self.logs[name], indexed_batch[name], []
        referenced_log = structure.get_referenced_log(indexed_batch)
        if structure.entity:
            summaries.append(structure.entity.summarize(build_key_candidate(log, structure.entity.key)))
        if (foreign_key := structure.foreign_key) and referenced_log:
            key = build_key_candidate(log, foreign_key.column)
            referenced_key = build_key_candidate(referenced_log, foreign_key.referenced_column)
            summaries.append(SharedKey(name, key, foreign_key.referenced_log, referenced_key).summarize())
        return summaries + structure.derived_columns.summarize(log, referenced_log)


def _list_aligned_columns(log_name: str, hints: Mapping[str, Hints]) -> list[str]:
    names = (name.partition(".") for log_hints in hints.values() for name in (log_hints.aligned or {}).values())
    return [column for other_log, _, column in names if other_log == log_name]


def _get_first_rows(entity_indices: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row of its entity."""
    return np.unique(entity_indices, return_index=True)[1][entity_indices]


def _get_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))


def _order_logs(log_names: list[str], shared_keys: list[SharedKey], condition_names: Collection[str]) -> list[str]:
    """Return `log_names` with `condition_names` first, and otherwise each log after those that it references."""
    ordered_names = [name for name in log_names if name in condition_names]
    while remaining_names := [name for name in log_names if name not in ordered_names]:
        blocked_names = {key.log_name for key in shared_keys if key.referenced_log in remaining_names}
        ordered_names.append(next((name for name in remaining_names if name not in blocked_names), remaining_names[0]))
    return ordered_names


def _select_links(
    log_names: list[str], shared_keys: list[SharedKey], hints: Mapping[str, Hints]
) -> dict[str, SharedKey]:
    """Return at most one link for each log, to an earlier log. A link can run against the foreign key's direction."""
    links: dict[str, SharedKey] = {}
    for shared_key in shared_keys:
        is_forward = log_names.index(shared_key.referenced_log) < log_names.index(shared_key.log_name)
        link = shared_key if is_forward else shared_key.reverse()
        # A referenced column that repeats must be the key of its log's entity, and a log has only one.
        has_conflict = link.log_name in links or any(
            other.referenced_log == link.referenced_log
            and other.referenced_key is not link.referenced_key
            and _has_repeats(other.referenced_key)
            and _has_repeats(link.referenced_key)
            for other in links.values()
        )
        if not has_conflict:
            links[link.log_name] = link
        elif shared_key.key.name in (hints.get(shared_key.log_name, Hints()).references or ()):
            raise InputError(
                f"The reference of {shared_key.log_name}.{shared_key.key.name} cannot be kept beside the other ones: a "
                "log can have one foreign key and one entity. Remove one from `references` in the configuration."
            )
    return links


def _choose_entity(
    log_name: str,
    candidates: Mapping[str, KeyCandidate],
    hints: Hints,
    link: SharedKey | None,
    referenced_keys: list[KeyCandidate],
) -> Entity | None:
    """Return the log's entity: by a repeating key that other logs reference, else its own, else by its foreign key.

    The rows of an entity all have one reference, so an entity in which the foreign key varies is unusable.
    """
    entity = find_entity(candidates, hints.entity, log_name)
    required_key = next((key for key in referenced_keys if _has_repeats(key)), None)
    if link and not required_key and not (entity and _is_constant_in(link.key, candidates[entity.key])):
        required_key, entity = link.key if _has_repeats(link.key) else None, None
    elif link and entity and not required_key and len(link.key.first_rows) == len(candidates[entity.key].first_rows):
        required_key = link.key
    entity = build_entity(required_key, candidates) if required_key else entity
    if hints.entity is not None and hints.entity != (entity.key if entity else ""):
        raise InputError(
            f"`entity` of log {log_name} conflicts with a foreign key, which also groups its rows. "
            "Remove the hint, or set `references: {}` in the configuration."
        )
    return entity


def _build_foreign_key(link: SharedKey, referenced_entity: Entity | None) -> ForeignKey:
    return ForeignKey(
        column=link.key.name,
        referenced_log=link.referenced_log,
        referenced_column=link.referenced_key.name,
        references_rows=referenced_entity is None or referenced_entity.key != link.referenced_key.name,
    )


def _fit_key_generators(
    log_name: str, candidates: Mapping[str, KeyCandidate], entity: Entity | None, links: Collection[SharedKey]
) -> list[KeyGenerator]:
    """Return a generator for each linked column of the log, and for each identifier that is unique to an entity."""
    linked_keys = {link.key.name: link.referenced_key for link in links if link.log_name == log_name}
    linked_keys |= {link.referenced_key.name: link.key for link in links if link.referenced_log == log_name}
    entity_columns = [entity.key, *entity.columns] if entity else []
    entity_ids = [
        name
        for name in entity_columns
        if entity and _is_constant_in(candidates[entity.key], candidates[name]) and candidates[name].is_identifier
    ]
    return [
        KeyGenerator.fit(candidates[name], linked_keys.get(name), is_per_row=name not in entity_columns)
        for name in dict.fromkeys([*entity_ids, *linked_keys])
    ]


def _has_repeats(key: KeyCandidate) -> bool:
    return has_min_subjects(key.is_repeat, key.subject_indices)


def _is_constant_in(column: KeyCandidate, key: KeyCandidate) -> bool:
    """Return whether `column` has one value in each group of `key`, in all but fewer than MIN_SUBJECTS subjects."""
    return not has_min_subjects(column.codes != column.codes[key.first_rows[key.group_indices]], key.subject_indices)
