"""Reports the rules that training would enforce for a batch of subjects, in the format of the hints for them."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from derec_spark.config.hints import Hints
from derec_spark.constraints.alignments import AlignmentIndex
from derec_spark.constraints.cell_summary import summarize_cell_rules
from derec_spark.constraints.entity_plan import extract_entity_table, find_constant_indices
from derec_spark.constraints.plan import GenerationPlan
from derec_spark.constraints.preparation import PreparedBatch, prepare_batch
from derec_spark.constraints.rules import RuleSummary
from derec_spark.constraints.table_sequence import (
    TableSequence,
    build_condition_graph,
    get_child_name,
    get_column_indices,
    get_entities_name,
    get_log_name,
)
from derec_spark.derec.batch import ForeignKey, SubjectBatch
from derec_spark.encoding.columns.selection import fit_column_encoder
from derec_spark.encoding.log import EncodedTable, get_subject_indices

_HINT_TYPES: dict[str, type] = {
    **dict.fromkeys(["entity", "period"], str),
    **dict.fromkeys(["references", "derived", "lookups", "dependencies", "aligned"], dict),
    **dict.fromkeys(["inequalities", "unique", "null_rules", "state_columns", "intervals", "calendar_columns"], list),
}
_INEXACT_HINTS = "references", "derived", "aligned"
"""These can declare a rule that has exceptions in the real data."""


def summarize_constraints(
    batch: SubjectBatch, hints: Mapping[str, Hints], independent_logs: bool = False
) -> dict[str, dict[str, Any]]:
    """Return, for each log in `batch`, the value of each key of `Hints`, and under "rules" each rule's summary."""
    prepared = prepare_batch(batch, hints, discovers_structure=not independent_logs)
    sequence = TableSequence.from_logs(prepared.logs, prepared.hints, 0, discovers_cell_rules=not independent_logs)
    rules: dict[str, list[RuleSummary]] = {name: [] for name in batch}
    for name in prepared.structure.logs:
        rules[name] += prepared.structure.summarize_rules(prepared.indexed_batch, name)
    time_columns: dict[str, str | None] = {}
    for name, condition_names in build_condition_graph(list(prepared.logs), independent_logs).items():
        log_name = get_log_name(name)
        time_columns[log_name] = _get_sampled_columns(prepared, name, sequence.tables).get(sequence.time_indices[name])
        for table_name, plan, tables in _iter_plans(sequence, name, condition_names, prepared):
            rules[log_name] += _iter_plan_rules(plan, table_name, tables, prepared)
            if plan.time_index is not None:
                time_columns[log_name] = _get_sampled_columns(prepared, table_name, tables).get(plan.time_index)
    return {
        name: {
            "kinds": _find_kinds(prepared, name, hints.get(name, Hints())),
            "time": time_columns[name],
            **_merge_hint_values(log_rules),
            "rules": list(map(asdict, log_rules)),
        }
        for name, log_rules in rules.items()
    }


def _iter_plans(
    sequence: TableSequence, name: str, condition_names: list[str], prepared: PreparedBatch
) -> Iterator[tuple[str, GenerationPlan, dict[str, EncodedTable]]]:
    """Yield the name, the plan and the tables of the model of table `name`, after those of its entities' model."""
    log_name, referenced_rows = get_log_name(name), None
    if (foreign_key := prepared.logs[log_name].foreign_key) and name == get_child_name(log_name):
        sequence, referenced_rows = _sort_by_referenced_row(sequence, name, foreign_key)
    if (table := sequence.tables[name]).entity_indices is not None:
        entities_name, indices = get_entities_name(log_name), find_constant_indices(table)
        time_index = sequence.time_indices[name]
        entity_sequence = replace(
            sequence,
            tables=sequence.tables | {entities_name: extract_entity_table(table, indices)},
            time_indices={
                **sequence.time_indices,
                entities_name: indices.index(time_index) if time_index in indices else None,
            },
        )
        entity_rows = None if referenced_rows is None else referenced_rows[table.entity_start_mask]
        yield (
            entities_name,
            entity_sequence.build_table_plan(entities_name, condition_names, entity_rows),
            entity_sequence.tables,
        )
    yield name, sequence.build_table_plan(name, condition_names, referenced_rows), sequence.tables


def _merge_hint_values(rules: list[RuleSummary]) -> dict[str, Any]:
    """Return each hint's value for `rules`. It is None, which requests inference, if the hint would be rejected."""
    values = {hint: value_type() for hint, value_type in _HINT_TYPES.items()}
    for rule in rules:
        if isinstance(rule.value, dict):
            values[rule.hint] |= rule.value
        elif isinstance(rule.value, str):
            values[rule.hint] = rule.value
        else:
            values[rule.hint] += [item for item in rule.value if item not in values[rule.hint]]
    return values | {rule.hint: None for rule in rules if rule.fraction < 1 and rule.hint not in _INEXACT_HINTS}


def _find_kinds(prepared: PreparedBatch, name: str, hints: Hints) -> dict[str, str]:
    """Return the kind of each real column of log `name`, except structs, which take no hint."""
    log, encoder, structure = prepared.indexed_batch[name], prepared.encoders[name], prepared.structure.logs.get(name)
    kinds = {generator.column: "identifier" for generator in structure.key_generators} if structure else {}
    for table_encoder in encoder.parent, encoder.child:
        columns = dict.fromkeys(str(sub_column.column_name) for sub_column in table_encoder.sub_columns)
        for column, column_encoder in zip(columns, table_encoder.column_encoders, strict=True):
            if column in prepared.sampled_columns[name]:
                kinds[column] = column_encoder.kind
    columns = dict.fromkeys([*log.parent.column_names, *log.child.column_names])
    for column in columns.keys() - kinds.keys():
        if column in log.parent.column_names:
            values, subject_indices = log.parent[column].filter(log.row_counts > 0), np.flatnonzero(log.row_counts)
        else:
            values, subject_indices = log.child[column], get_subject_indices(log.row_counts)
        kinds[column] = fit_column_encoder(
            column, values.combine_chunks(), subject_indices, hints.kinds.get(column)
        ).kind
    return {column: kinds[column] for column in columns if kinds[column] != "struct"}


def _sort_by_referenced_row(
    sequence: TableSequence, name: str, foreign_key: ForeignKey
) -> tuple[TableSequence, np.ndarray]:
    """Return `sequence` with table `name` in the order in which it is sampled, and each row's referenced row or -1."""
    table, referenced_table = sequence.tables[name], sequence.tables[get_child_name(foreign_key.referenced_log)]
    entities = referenced_table.source_rows if foreign_key.references_rows else referenced_table.entity_indices
    referenced_rows = np.append(np.unique(entities, return_index=True)[1], -1)[table.referenced_entities]
    order = np.lexsort([referenced_rows, referenced_rows < 0, table.subject_indices])
    tables = sequence.tables | {name: table.take_rows(order, table.row_counts)}
    return replace(sequence, tables=tables), referenced_rows[order]


def _get_sampled_columns(
    prepared: PreparedBatch, table_name: str, tables: Mapping[str, EncodedTable]
) -> dict[int | None, str]:
    """Return, by sub-column index, the real column names by which a hint can refer to sub-columns of a table."""
    sampled_columns = prepared.sampled_columns[get_log_name(table_name)]
    return {i: str(column) for column, i in get_column_indices(tables[table_name]).items() if column in sampled_columns}


def _iter_plan_rules(
    plan: GenerationPlan, name: str, tables: Mapping[str, EncodedTable], prepared: PreparedBatch
) -> Iterator[RuleSummary]:
    """Yield the rules of `plan`, the plan of table `name`, that hints can declare."""
    table, columns = tables[name], _get_sampled_columns(prepared, name, tables)

    def find_tested_rows(*indices: int) -> np.ndarray:
        return np.flatnonzero(~np.isnan(table.quantized_values[:, indices]).any(axis=1))

    def summarize_rule(hint: str, value: Any, description: str, *indices: int) -> RuleSummary:
        return RuleSummary(
            hint=hint,
            value=value,
            description=description,
            columns=[columns[i] for i in indices],
            subject_count=len(np.unique(table.subject_indices[find_tested_rows(*indices)])),
        )

    sampled_columns = prepared.sampled_columns[get_log_name(name)]
    yield from (rule for rule in summarize_cell_rules(plan, table) if sampled_columns.issuperset(rule.columns))
    for step in plan.steps:
        if (i := step.sub_column_index) not in columns:
            continue
        for dependency in step.dependencies:
            if (j := dependency.dependent_index) in columns:
                yield summarize_rule("lookups", {columns[j]: columns[i]}, f"{columns[i]} determines {columns[j]}", j, i)
        for inequality in step.inequalities:
            if inequality.reference.scope == "row" and (j := inequality.reference.sub_column_index) in columns:
                low, high = [j, i][:: inequality.sign]
                pair = [columns[low], columns[high]]
                yield summarize_rule("inequalities", [pair], " <= ".join(pair), low, high)
    for alignment in plan.alignments:
        other_name, j = alignment.other_table_name, alignment.other_index
        other_columns = _get_sampled_columns(prepared, other_name, tables)
        if (i := alignment.sub_column_index) in columns and j in other_columns:
            other_column, rows = f"{get_log_name(other_name)}.{other_columns[j]}", find_tested_rows(i)
            index = AlignmentIndex(tables[other_name], j, table.sub_columns[i])
            cells = table.subject_indices[rows], table.quantized_values[rows, i]
            # An ordered column aligns its row as of its value, and a nominal one needs an equal value.
            is_ordered = table.sub_columns[i].is_ordered
            is_aligned = index.find_last_at_or_before(*cells) >= 0 if is_ordered else index.has_values(*cells)
            description = f"{columns[i]} {'is sampled relative to' if is_ordered else 'repeats'} {other_column}"
            rule = summarize_rule("aligned", {columns[i]: other_column}, description, i)
            yield replace(rule, fraction=float(is_aligned.sum() / max(len(rows), 1)))
