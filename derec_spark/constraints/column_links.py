"""Finds the cells that can be copied between two rows of a subject without breaking a rule of a model."""

import ast
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from derec_spark.constraints.derived.formulas import (
    AGGREGATES,
    ORDERED_FUNCTIONS,
    get_column_path,
    get_function_name,
    parse_formula,
)
from derec_spark.constraints.plan import GenerationPlan
from derec_spark.constraints.structure import BatchStructure
from derec_spark.constraints.table_sequence import get_child_name
from derec_spark.encoding.log import LogEncoder

_CROSS_ROW_FUNCTIONS = {*AGGREGATES, *ORDERED_FUNCTIONS, "entity_count", "opening", "referenced"}


@dataclass(frozen=True)
class ColumnLinks:
    """The rules of one log's varying columns. Contextual columns are omitted, because a subject's rows share them."""

    columns: set[str]
    fixed_columns: set[str]
    """The columns in rules that span rows or logs, such as keys, the time, and the operands of a total."""
    groups: list[set[str]]
    """The columns of each rule within a row, such as a lookup."""

    def find_copied_columns(self, columns: Collection[str]) -> tuple[set[str], set[str]]:
        """Return the columns to copy to replace those of `columns` that are not fixed, and those that must be equal.

        The result contains all columns of each rule that a copied column is in, so a row gets a valid combination.
        """
        free_columns = self.columns - self.fixed_columns
        linked_columns = free_columns & set(columns)
        while (
            new_columns := set().union(*(g for g in self.groups if g & linked_columns & free_columns)) - linked_columns
        ):
            linked_columns |= new_columns
        return linked_columns & free_columns, linked_columns & self.fixed_columns


def find_column_links(
    log_name: str, structure: BatchStructure, encoders: Mapping[str, LogEncoder], plans: Mapping[str, GenerationPlan]
) -> ColumnLinks:
    """Return the links of log `log_name` in a model that has `structure`, `encoders` and, by table name, `plans`."""
    child_name, log_structure = get_child_name(log_name), structure.logs[log_name]
    sub_columns = encoders[log_name].child.sub_columns
    # The unit "rank" marks an identifier, whose copy would not be unique.
    fixed_indices = {i for i, sub_column in enumerate(sub_columns) if sub_column.unit == "rank"}
    fixed_indices.update(_iter_fixed_indices(child_name, plans))
    fixed_columns = {str(sub_columns[i].column_name) for i in fixed_indices}
    fixed_columns.update(generator.column for generator in log_structure.key_generators)
    if entity := log_structure.entity:
        fixed_columns.update([entity.key, *entity.columns])
    groups = [{str(sub_columns[i].column_name) for i in indices} for indices in _iter_row_rules(plans[child_name])]
    groups += [
        {column.name, name} for column in log_structure.derived_columns.columns for name in column.bounded_columns
    ]
    for name, other_structure in structure.logs.items():
        for column in other_structure.derived_columns.columns:
            nodes = list(ast.walk(parse_formula(column.formula)))
            paths = [path for node in nodes if (path := get_column_path(node))]
            is_cross_row = any(len(path) > 1 for path in paths) or any(
                get_function_name(node) in _CROSS_ROW_FUNCTIONS for node in nodes
            )
            if name == log_name and is_cross_row:
                fixed_columns.update([column.name, *column.operands])
            elif name == log_name:
                groups.append({column.name, *column.operands})
            elif is_cross_row and other_structure.derived_columns.referenced_name == log_name:
                fixed_columns.update(path[-1] for path in paths)
    columns = {*log_structure.child_columns}
    return ColumnLinks(columns, fixed_columns & columns, [group & columns for group in groups])


def _iter_fixed_indices(table_name: str, plans: Mapping[str, GenerationPlan]) -> Iterator[int]:
    """Yield the sub-columns of table `table_name` that a rule in `plans` relates to another row."""
    plan = plans[table_name]
    rules = plan.cell_rules
    yield from [rules.period.index] if rules.period else ()
    yield from (rule.index for rule in rules.state_machines)
    yield from (i for rule in rules.intervals for i in (rule.start_index, rule.end_index))
    yield from (i for rule in rules.unique_combinations for i in rule.indices)
    yield from () if plan.time_index is None else [plan.time_index]
    yield from plan.entity.constant_indices if plan.entity else ()
    yield from (alignment.sub_column_index for alignment in plan.alignments)
    for step in plan.steps:
        if any(inequality.reference.scope in ("previous", "aligned") for inequality in step.inequalities):
            yield step.sub_column_index
    for other_plan in plans.values():
        yield from (
            alignment.other_index for alignment in other_plan.alignments if alignment.other_table_name == table_name
        )
        references = (inequality.reference for step in other_plan.steps for inequality in step.inequalities)
        yield from (reference.sub_column_index for reference in references if reference.table_name == table_name)


def _iter_row_rules(plan: GenerationPlan) -> Iterator[tuple[int, ...]]:
    """Yield the sub-columns of each rule in `plan` that relates cells of one row."""
    conditions = [(rule.index, [rule.condition]) for rule in plan.cell_rules.null_rules]
    conditions += [(rule.index, list(rule.keys)) for rule in plan.cell_rules.pair_dependencies]
    for step in plan.steps:
        yield from ((dependency.key_index, dependency.dependent_index) for dependency in step.dependencies)
        conditions += [(step.sub_column_index, [rule.reference]) for rule in step.inequalities]
        conditions += [(step.sub_column_index, [rule.condition]) for rule in step.exclusions]
    for index, references in conditions:
        yield index, *(reference.sub_column_index for reference in references if reference.scope == "row")
