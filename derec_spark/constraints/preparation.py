"""The steps from a real batch to encoded logs, which training and `derec detect` share."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from derec_spark.config.hints import Hints
from derec_spark.constraints.structure import BatchStructure
from derec_spark.derec.batch import SubjectBatch
from derec_spark.encoding.batch import encode_batch
from derec_spark.encoding.log import EncodedLog, LogEncoder
from simpro_spark.errors import InputError


@dataclass(frozen=True)
class PreparedBatch:
    structure: BatchStructure
    indexed_batch: SubjectBatch
    """The real logs in sampling order, with all their columns."""
    sampled_columns: dict[str, set[str]]
    """By log name, the real columns whose values the synthesizer samples: not the keys and the derived columns."""
    hints: dict[str, Hints]
    encoders: dict[str, LogEncoder]
    logs: dict[str, EncodedLog]
    """These three describe the reduced batch, which has helper columns."""


def prepare_batch(
    batch: SubjectBatch, hints: Mapping[str, Hints], *, discovers_structure: bool, condition_names: Collection[str] = ()
) -> PreparedBatch:
    """Discover the structure of `batch`, and encode the rest. The logs `condition_names` will never be sampled."""
    structure = BatchStructure.fit(batch, hints, condition_names) if discovers_structure else BatchStructure()
    indexed_batch, reduced_hints = structure.index_batch(batch), structure.reduce_hints(hints)
    reduced_batch, sampled_columns = structure.reduce_batch(indexed_batch), {}
    for name, log in reduced_batch.items():
        keys = {generator.column for generator in structure.logs[name].key_generators} if structure.logs else set()
        real_columns = {*batch[name].parent.column_names, *batch[name].child.column_names}
        sampled_columns[name] = real_columns & {*log.parent.column_names, *log.child.column_names} - keys
    for name in batch:
        _validate_column_pairs(name, reduced_hints.get(name, Hints()), batch, sampled_columns)
    return PreparedBatch(
        structure, indexed_batch, sampled_columns, reduced_hints, *encode_batch(reduced_batch, reduced_hints)
    )


def _validate_column_pairs(
    log_name: str, hints: Hints, batch: SubjectBatch, sampled_columns: Mapping[str, set[str]]
) -> None:
    """Raise InputError unless each pair of columns in `hints` is sampled, in tables that can enforce the hint."""
    for hint, pair in _iter_column_pairs(log_name, hints):
        if any(name not in batch for name, _ in pair):
            continue  # A hand-back's model has only two of the logs.
        columns = " and ".join(f"{name}.{column}" for name, column in pair)
        prefix = f"The entry for {columns} in `{hint}` cannot be honored"
        for name, column in pair:
            if column not in sampled_columns[name]:
                raise InputError(
                    f"{prefix}: {name}.{column} is a key or a derived column, so it is not sampled. Remove the entry, "
                    "or change `entity`, `references` or `derived` in the configuration."
                )
        contextual_names = [f"{name}.{column}" for name, column in pair if column in batch[name].parent.column_names]
        if (len(contextual_names) == 1 and hint != "null_rules") or (contextual_names and hint == "aligned"):
            raise InputError(
                f"{prefix}: {contextual_names[0]} is contextual. Remove the entry, or list the column under `varying` "
                "in the configuration."
            )


def _iter_column_pairs(log_name: str, hints: Hints) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yield the key of each hint that relates two columns, with the log name and the column name of both."""
    pairs_by_hint = {
        "lookups": (hints.lookups or {}).items(),
        "inequalities": hints.inequalities,
        "null_rules": hints.null_rules,
    }
    for hint, pairs in pairs_by_hint.items():
        yield from ((hint, [(log_name, column) for column in pair]) for pair in pairs or ())
    for column, qualified_name in (hints.aligned or {}).items():
        other_name, _, other_column = qualified_name.partition(".")
        yield "aligned", [(log_name, column), (other_name, other_column)]
