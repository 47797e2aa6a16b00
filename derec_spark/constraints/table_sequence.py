"""Orders the parent and child tables of the logs, so that each table is conditioned on earlier ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from derec_spark.config.hints import Hints
from derec_spark.constraints.alignments import ColumnAlignment, find_alignments
from derec_spark.constraints.dependencies import find_dependencies, has_value_list
from derec_spark.constraints.ordering import find_time_index, sort_rows
from derec_spark.constraints.plan import DeclaredConstraints, GenerationPlan, TableLink, build_plan
from derec_spark.constraints.references import ColumnReference
from derec_spark.encoding.log import EncodedLog, EncodedTable
from simpro_spark.errors import InputError


# Table names are hashed into seeds and stored in model files, so the suffixes must not change.
def get_parent_name(log_name: str) -> str:
    return f"{log_name}/parent"


def get_child_name(log_name: str) -> str:
    return f"{log_name}/child"


def get_references_name(log_name: str) -> str:
    return f"{log_name}/references"


def get_entities_name(log_name: str) -> str:
    return f"{log_name}/entities"


def get_log_name(table_name: str) -> str:
    return table_name.rpartition("/")[0]


def flatten_logs(logs: Mapping[str, EncodedLog]) -> dict[str, EncodedTable]:
    tables: dict[str, EncodedTable] = {}
    for name, log in logs.items():
        tables |= {get_parent_name(name): log.parent, get_child_name(name): log.child}
    return tables


def build_condition_graph(log_names: list[str], independent_logs: bool) -> dict[str, list[str]]:
    """Map each table name, in sampling order, to the names of the tables on which it is conditioned.

    A table is conditioned on all earlier tables or, with `independent_logs`, on the earlier parents only.
    """
    if independent_logs:
        parent_names = [get_parent_name(log_name) for log_name in log_names]
        parent_conditions = {name: parent_names[:i] for i, name in enumerate(parent_names)}
        return parent_conditions | {get_child_name(log_name): parent_names for log_name in log_names}
    table_names = [name for log_name in log_names for name in (get_parent_name(log_name), get_child_name(log_name))]
    return {name: table_names[:i] for i, name in enumerate(table_names)}


@dataclass(frozen=True)
class TableSequence:
    """The encoded tables of a batch of subjects, with each subject's rows sorted by time."""

    tables: dict[str, EncodedTable]
    time_indices: dict[str, int | None]
    hints: Mapping[str, Hints]
    discovers_cell_rules: bool = True
    referenced_names: Mapping[str, str] = field(default_factory=dict)
    """For each table whose rows reference those of another, the name of that table."""

    @staticmethod
    def from_logs(
        logs: Mapping[str, EncodedLog], hints: Mapping[str, Hints], seed: int, discovers_cell_rules: bool = True
    ) -> "TableSequence":
        tables, rng = flatten_logs(logs), np.random.default_rng(seed)
        time_indices = {
            name: _resolve_time_index(name, table, hints.get(get_log_name(name), Hints()))
            for name, table in tables.items()
        }
        referenced_names = {
            get_name(name): get_child_name(log.foreign_key.referenced_log)
            for name, log in logs.items()
            if log.foreign_key
            for get_name in (get_references_name, get_entities_name, get_child_name)
        }
        sorted_tables = {name: sort_rows(table, time_indices[name], rng) for name, table in tables.items()}
        return TableSequence(sorted_tables, time_indices, hints, discovers_cell_rules, referenced_names)

    def list_subject_references(self, condition_names: list[str]) -> list[ColumnReference]:
        """Return references to each parent sub-column, and each child's first and last time, in `condition_names`."""
        references = []
        for name in condition_names:
            if name.endswith("/parent"):
                references += [ColumnReference("least", i, name) for i in range(len(self.tables[name].sub_columns))]
            elif (time_index := self.time_indices[name]) is not None:
                references += [
                    ColumnReference("least", time_index, name),
                    ColumnReference("greatest", time_index, name),
                ]
        return references

    def build_table_plan(
        self, name: str, condition_names: list[str], referenced_rows: np.ndarray | None = None
    ) -> GenerationPlan:
        """Return the plan of table `name`. If it references another table, `referenced_rows` has each row's target."""
        condition_tables = {other_name: self.tables[other_name] for other_name in condition_names}
        declared, alignments = self._get_declared_constraints(name), self.resolve_alignments(name, condition_names)
        is_linked = referenced_rows is not None
        plan = build_plan(
            self.tables[name],
            # Rows with a foreign key are in the order of the referenced rows, and not in time order.
            None if is_linked else self.time_indices[name],
            condition_tables,
            self.list_subject_references(condition_names),
            declared,
            alignments,
            name.endswith("/parent"),
            None if referenced_rows is None else TableLink(self.referenced_names[name], referenced_rows),
        )
        _validate_plan(name, self.tables[name], plan, declared)
        return plan

    def resolve_alignments(self, name: str, condition_names: list[str]) -> list[ColumnAlignment]:
        """Return the alignments of table `name`: the declared ones if any log sets `aligned`, else inferred ones."""
        if name in self.referenced_names:
            if self._get_declared_alignments(name, condition_names):
                raise InputError(
                    f"`aligned` cannot be honored for log {get_log_name(name)}, whose foreign key already selects "
                    "the aligned row. Remove the hint, or set `references: {}` in the configuration."
                )
            return []  # The foreign key selects the aligned row.
        if any(hints.aligned is not None for hints in self.hints.values()):
            return self._get_declared_alignments(name, condition_names)
        child_tables = {
            other_name: self.tables[other_name]
            for other_name in condition_names
            if other_name.endswith("/child") and not name.endswith("/parent")
        }
        return find_alignments(self.tables[name], self.time_indices[name], child_tables)

    def _get_declared_constraints(self, name: str) -> DeclaredConstraints:
        """Return the hints for table `name`. `prepare_batch` has rejected those that span a parent and its child."""
        if name.endswith("/references"):
            return DeclaredConstraints(discovers_cell_rules=False)
        hints, table = self.hints.get(get_log_name(name), Hints()), self.tables[name]
        column_indices = get_column_indices(table)
        dependencies = inequalities = None
        if hints.lookups is not None:
            dependencies = {
                column_indices[dependent]: column_indices[key]
                for dependent, key in hints.lookups.items()
                if dependent in column_indices and key in column_indices
            }
            if any(
                key_index in dependencies or not has_value_list(table.sub_columns[i])
                for dependent_index, key_index in dependencies.items()
                for i in (dependent_index, key_index)
            ):
                raise InputError(
                    f"`lookups` of log {get_log_name(name)} is invalid: both columns of an entry must hold categories "
                    "or discrete values, and a key column must not depend on another column. "
                    "Change `lookups` in the configuration."
                )
            for dependency in find_dependencies(table, dependencies, set()):
                indices = dependency.dependent_index, dependency.key_index
                actual, expected = (
                    table.quantized_values[:, indices[0]],
                    dependency(table.quantized_values[:, indices[1]]),
                )
                is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
                _reject_violations(name, "lookups", table, indices, ~is_equal)
        if hints.inequalities is not None:
            inequalities = [
                (column_indices[low], column_indices[high])
                for low, high in hints.inequalities
                if low in column_indices and high in column_indices
            ]
            if any(not table.sub_columns[i].is_ordered for pair in inequalities for i in pair):
                raise InputError(
                    f"`inequalities` of log {get_log_name(name)} is invalid: both columns of a pair must hold numbers "
                    "or times. Change `inequalities` in the configuration."
                )
            for indices in inequalities:
                low, high = (table.sub_columns[i].dequantize_values(table.quantized_values[:, i]) for i in indices)
                # Sub-columns with different scales can round equal values apart.
                scales = {table.sub_columns[i].scale for i in indices}
                _reject_violations(name, "inequalities", table, indices, low - high > (len(scales) - 1) / min(scales))
        return DeclaredConstraints(dependencies, inequalities, hints, self.discovers_cell_rules)

    def _get_declared_alignments(self, name: str, condition_names: list[str]) -> list[ColumnAlignment]:
        """Return the declared alignments of table `name`. Each is symmetric, and applies to the log sampled later."""
        pairs = [
            {log_name: column, other_name.partition(".")[0]: other_name.partition(".")[2]}
            for log_name, hints in self.hints.items()
            for column, other_name in (hints.aligned or {}).items()
        ]
        column_indices, alignments = get_column_indices(self.tables[name]), {}
        child_names = [other_name for other_name in condition_names if other_name.endswith("/child")]
        for pair, other_name in product(pairs, child_names):
            i = column_indices.get(pair.get(get_log_name(name)))
            j = get_column_indices(self.tables[other_name]).get(pair.get(get_log_name(other_name)))
            if i is not None and j is not None:
                if self.tables[name].sub_columns[i].is_ordered != self.tables[other_name].sub_columns[j].is_ordered:
                    raise InputError(
                        f"`aligned` pairs the columns {' and '.join(pair.values())}, but only one of them holds "
                        "numbers or times. Change `aligned` or `kinds` in the configuration."
                    )
                alignments[i] = ColumnAlignment(i, other_name, j)
        return list(alignments.values())


def _reject_violations(
    name: str, hint: str, table: EncodedTable, indices: tuple[int, int], is_violation: np.ndarray
) -> None:
    """Raise InputError if `is_violation` marks a row in which value protection replaced neither of `indices`."""
    if row_count := np.count_nonzero(is_violation & ~table.is_replaced[:, indices].any(axis=1)):
        columns = " and ".join(str(table.sub_columns[i].column_name) for i in indices)
        raise InputError(
            f"{row_count:,} {'subjects' if name.endswith('/parent') else 'rows'} of the training sample violate the "
            f"entry for {columns} in `{hint}` of log {get_log_name(name)}. Correct the data, or remove the entry."
        )


def _validate_plan(name: str, table: EncodedTable, plan: GenerationPlan, declared: DeclaredConstraints) -> None:
    """Raise InputError for a declared lookup or inequality that the sampling order of `plan` cannot enforce."""

    def build_error(hint: str, indices: tuple[int, int], reason: str) -> InputError:
        columns = " and ".join(str(table.sub_columns[i].column_name) for i in indices)
        return InputError(
            f"The entry for {columns} in `{hint}` of log {get_log_name(name)} cannot be honored: {reason}. "
            "Change `lookups` in the configuration."
        )

    positions = dict.fromkeys(plan.entity.constant_indices if plan.entity else (), -1)
    for indices in (declared.dependencies or {}).items():
        if len(positions.keys() & indices) == 1:
            raise build_error("lookups", indices, "only one of them is constant within an entity")
    positions |= {step.sub_column_index: position for position, step in enumerate(plan.steps)}
    keys = {dependency.dependent_index: dependency.key_index for step in plan.steps for dependency in step.dependencies}
    for indices in declared.inequalities or ():
        sampled_indices = {keys.get(i, i) for i in indices} & positions.keys()
        if len(sampled_indices) == 2 and max(sampled_indices, key=positions.__getitem__) not in indices:
            raise build_error("inequalities", indices, "a lookup sets one of them after the other is sampled")


def _resolve_time_index(name: str, table: EncodedTable, hints: Hints) -> int | None:
    if name.endswith("/parent") or hints.time == "":
        return None
    if hints.time is None:
        return find_time_index(table)
    time_index = get_column_indices(table).get(hints.time)
    if time_index is None or not table.sub_columns[time_index].is_ordered:
        raise InputError(
            f"{get_log_name(name)}.{hints.time} cannot order the rows: the time column must hold numbers or times "
            "that vary within a subject. Set `time` to such a column in the configuration."
        )
    return time_index


def get_column_indices(table: EncodedTable) -> dict[str | None, int]:
    """Map each column name in `table` to the index of its first sub-column."""
    return {sub_column.column_name: i for i, sub_column in reversed(list(enumerate(table.sub_columns)))}
