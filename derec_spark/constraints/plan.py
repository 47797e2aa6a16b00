"""Builds a table's generation plan: the sampling order of its sub-columns, and the constraints on each."""

from dataclasses import dataclass, field, replace

import numpy as np

from derec_spark.config.hints import Hints
from derec_spark.constraints.alignments import ColumnAlignment
from derec_spark.constraints.cells.rule_set import CellRules, find_cell_rules, list_declared_columns
from derec_spark.constraints.cells.source import RuleSource
from derec_spark.constraints.combinations import CombinationCounter, ForbiddenCombinations, find_cluster_exclusions
from derec_spark.constraints.dependencies import FunctionalDependency, find_dependencies, is_autocorrelated
from derec_spark.constraints.entity_plan import EntityPlan, build_entity_plan
from derec_spark.constraints.inequalities import Inequality, LinearReference, find_inequalities, find_linear_references
from derec_spark.constraints.ordering import find_min_time_gap
from derec_spark.constraints.references import CLUSTER_UNIT, ColumnReference, ConditioningTables, RowBuffer
from derec_spark.encoding.log import EncodedTable

MAX_REFERENCE_SAMPLE_ROWS = 3000


@dataclass(frozen=True)
class ColumnStep:
    """One sampled sub-column, its constraints, and the dependencies that it is the key of."""

    sub_column_index: int
    linear_references: list[LinearReference]
    inequalities: list[Inequality]
    exclusions: list[ForbiddenCombinations]
    dependencies: list[FunctionalDependency]
    cluster_exclusions: list[ForbiddenCombinations]
    """Levels absent from the subject's cluster. These are soft constraints: all others take priority."""


@dataclass(frozen=True)
class GenerationPlan:
    steps: list[ColumnStep]
    time_index: int | None
    min_time_gap: float
    alignments: list[ColumnAlignment]
    is_parent: bool
    entity: EntityPlan | None = None
    referenced_table: str | None = None
    """The table whose rows this table's foreign key references. The referenced row is then the aligned row."""
    cell_rules: CellRules = field(default_factory=CellRules)

    @property
    def primary_alignment(self) -> ColumnAlignment | None:
        """The alignment that selects the aligned row of the other log."""
        return self.alignments[0] if self.alignments else None


@dataclass(frozen=True)
class DeclaredConstraints:
    """The hints for one table, by sub-column index. None means that the constraints of that type are inferred."""

    dependencies: dict[int, int] | None = None
    """Dependent index -> key index."""
    inequalities: list[tuple[int, int]] | None = None
    """Pairs (low, high) with low <= high in every row."""
    hints: Hints = field(default_factory=Hints)
    """All hints of the table's log, by column name."""
    discovers_cell_rules: bool = True


@dataclass(frozen=True)
class TableLink:
    table_name: str
    referenced_rows: np.ndarray
    """For each row, the row of `table_name` that it references, or -1."""


def build_plan(
    table: EncodedTable,
    time_index: int | None,
    condition_tables: dict[str, EncodedTable],
    subject_references: list[ColumnReference],
    declared: DeclaredConstraints,
    alignments: list[ColumnAlignment],
    is_parent: bool,
    link: TableLink | None = None,
) -> GenerationPlan:
    """Return the generation plan of `table`, whose rows must be sorted by `time_index` within each subject.

    `subject_references` are the per-subject values that `condition_tables` provide. An inferred dependency whose
    dependent is also subject to an inequality is dropped, and the plan is rebuilt.
    """
    first_index = 0 if is_parent else time_index
    non_dependent_indices = set() if first_index is None else {first_index}
    if entity := build_entity_plan(table, time_index):
        non_dependent_indices |= set(entity.constant_indices)
    declared_names = list_declared_columns(declared.hints)
    non_dependent_indices |= {
        i for i, sub_column in enumerate(table.sub_columns) if sub_column.column_name in declared_names
    }
    while True:
        dependencies = find_dependencies(table, declared.dependencies, non_dependent_indices)
        if entity:
            # The entity table enforces those among its own sub-columns. Forbidden combinations enforce the others.
            dependencies = [
                dependency
                for dependency in dependencies
                if {dependency.key_index, dependency.dependent_index}.isdisjoint(entity.constant_indices)
            ]
        plan, conflicts = _build_candidate_plan(
            table,
            time_index,
            condition_tables,
            subject_references,
            declared,
            is_parent,
            dependencies,
            alignments,
            entity,
            link,
        )
        if not conflicts or declared.dependencies is not None:
            return plan
        non_dependent_indices |= conflicts


def apply_dependencies(table: EncodedTable, plan: GenerationPlan) -> EncodedTable:
    """Recompute the dependents in `table`, so that they agree with the keys that value protection replaced."""
    quantized_values = table.quantized_values.copy()
    for dependency in (dependency for step in plan.steps for dependency in step.dependencies):
        quantized_values[:, dependency.dependent_index] = dependency(quantized_values[:, dependency.key_index])
    return replace(table, quantized_values=quantized_values)


def _build_candidate_plan(
    table: EncodedTable,
    time_index: int | None,
    condition_tables: dict[str, EncodedTable],
    subject_references: list[ColumnReference],
    declared: DeclaredConstraints,
    is_parent: bool,
    dependencies: list[FunctionalDependency],
    alignments: list[ColumnAlignment],
    entity: EntityPlan | None,
    link: TableLink | None,
) -> tuple[GenerationPlan, set[int]]:
    """Return the plan for `dependencies`, and the indices of the dependents that conflict with an inequality.

    A dependent is computed from its key, so the sampler cannot enforce an inequality on it.
    """
    # An aligned or autocorrelated dependent is sampled before its key, to restrict the key's levels. The key then
    # overwrites it.
    leading_indices = {alignment.sub_column_index for alignment in alignments}
    dependent_indices = {dependency.dependent_index for dependency in dependencies}
    leading_indices |= {i for i in dependent_indices if is_autocorrelated(table, i)}
    constant_indices = entity.constant_indices if entity else []
    is_time_in_entity = time_index in constant_indices
    time_index = None if is_time_in_entity else time_index
    unsampled_indices = (dependent_indices - leading_indices) | set(constant_indices)
    # Constant sub-columns are not sampled either.
    unsampled_indices |= {
        i
        for i, sub_column in enumerate(table.sub_columns)
        if sub_column.level_count + sub_column.nullable <= 2 and not sub_column.is_binned
    }
    alignments = [alignment for alignment in alignments if alignment.sub_column_index not in unsampled_indices]
    conditioning = ConditioningTables(table.sub_columns, condition_tables, alignments)
    rows = _build_row_buffer(table, conditioning, alignments)
    combination_counter = CombinationCounter(table, tolerates_exceptions=declared.discovers_cell_rules)
    if entity and entity.restarts_time and time_index is not None:
        rows.previous_values[table.entity_start_mask, time_index] = np.nan
    steps, conflicts = [], set()
    earlier_indices = list(constant_indices)
    external_references = list(subject_references)
    if link:
        rows.aligned_row_indices = link.referenced_rows
        external_references += list_aligned_references(conditioning, link.table_name)
    source = RuleSource(
        table=table,
        time_index=time_index,
        is_time_in_entity=is_time_in_entity,
        entity=entity,
        is_parent=is_parent,
        parent_tables={name: other for name, other in condition_tables.items() if name.endswith("/parent")},
        unsampled_indices=unsampled_indices | dependent_indices,
    )
    default_order = _order_sub_columns(table, time_index, alignments, dependencies, unsampled_indices, is_parent)
    cell_rules, order = find_cell_rules(
        source, declared.hints, declared.discovers_cell_rules, *default_order, dependencies
    )
    if declared.hints.time is None and not (entity and entity.restarts_time):
        # Disjoint intervals have the same order by start and by end, and the start is sampled first.
        time_index = next(
            (rule.start_index for rule in cell_rules.intervals if rule.end_index == time_index), time_index
        )
    for i in order:
        references = [*(ColumnReference("row", j) for j in earlier_indices), *external_references]
        step_dependencies = [dependency for dependency in dependencies if dependency.key_index == i]
        inequalities = _resolve_inequalities(table, conditioning, rows, i, references, declared)
        if i == time_index:
            inequalities += _build_time_inequality(table, rows, i)
        previous_indices = [i, *(rule.end_index for rule in cell_rules.intervals if rule.start_index == i)]
        previous_references = [] if is_parent else [ColumnReference("previous", j) for j in previous_indices]
        linear_references = _fit_linear_references(table, conditioning, rows, i, [*previous_references, *references])
        cluster_exclusions = [
            find_cluster_exclusions(table, i, reference, conditioning)
            for reference in subject_references
            if conditioning.get_sub_column(reference).unit == CLUSTER_UNIT
        ]
        steps.append(
            ColumnStep(
                i,
                linear_references,
                inequalities,
                combination_counter.find_exclusions(i, earlier_indices),
                step_dependencies,
                [exclusion for exclusion in cluster_exclusions if exclusion.cell_indices],
            )
        )
        conflicts |= {
            dependency.dependent_index
            for dependency in step_dependencies
            if _resolve_inequalities(table, conditioning, rows, dependency.dependent_index, references, declared)
        }
        earlier_indices = list(
            dict.fromkeys([*earlier_indices, i, *(dependency.dependent_index for dependency in step_dependencies)])
        )
        if alignments and i == alignments[0].sub_column_index:
            external_references += list_aligned_references(conditioning, alignments[0].other_table_name)
    min_time_gap = 0.0 if time_index is None else find_min_time_gap(table, time_index)
    referenced_table = link.table_name if link else None
    plan = GenerationPlan(steps, time_index, min_time_gap, alignments, is_parent, entity, referenced_table, cell_rules)
    return plan, conflicts


def list_aligned_references(conditioning: ConditioningTables, table_name: str) -> list[ColumnReference]:
    return [ColumnReference("aligned", i, table_name) for i in range(len(conditioning.tables[table_name].sub_columns))]


def _order_sub_columns(
    table: EncodedTable,
    time_index: int | None,
    alignments: list[ColumnAlignment],
    dependencies: list[FunctionalDependency],
    unsampled_indices: set[int],
    is_parent: bool,
) -> tuple[list[int], list[int]]:
    """Return the leading and the other sub-column indices in sampling order, without `unsampled_indices`.

    A parent's row count, aligned sub-columns, dependencies and the time come first, because the others depend on them.
    The others follow, nominal before ordered, in order of increasing level count.
    """
    key_indices = [dependency.key_index for dependency in dependencies]
    aligned_indices = [alignment.sub_column_index for alignment in alignments]
    leading_indices = [0] * is_parent + [i for i in aligned_indices if i not in key_indices]
    leading_indices += [dependency.dependent_index for dependency in dependencies]
    leading_indices += [*aligned_indices, *key_indices, *([] if time_index is None else [time_index])]
    remaining_indices = sorted(
        range(len(table.sub_columns)), key=lambda i: (table.sub_columns[i].is_ordered, table.sub_columns[i].level_count)
    )
    leading_indices = [i for i in dict.fromkeys(leading_indices) if i not in unsampled_indices]
    skipped_indices = {*leading_indices, *unsampled_indices}
    return leading_indices, [i for i in remaining_indices if i not in skipped_indices]


def _build_row_buffer(
    table: EncodedTable, conditioning: ConditioningTables, alignments: list[ColumnAlignment]
) -> RowBuffer:
    previous_values = np.roll(table.quantized_values, 1, axis=0)
    previous_values[table.start_indices[table.row_counts > 0]] = np.nan
    rows = RowBuffer(table.subject_indices, table.quantized_values, previous_values, np.full(len(previous_values), -1))
    if alignments:
        rows.aligned_row_indices = conditioning.find_aligned_rows(alignments[0].sub_column_index, rows)
    return rows


def _build_time_inequality(table: EncodedTable, rows: RowBuffer, time_index: int) -> list[Inequality]:
    """Return the constraint that time never decreases. It is strict if the unreplaced rows have no ties."""
    is_replaced = table.is_replaced[:, time_index] | np.roll(table.is_replaced[:, time_index], 1)
    is_tied = (rows.quantized_values[:, time_index] == rows.previous_values[:, time_index]) & ~is_replaced
    return [Inequality(ColumnReference("previous", time_index), 1, is_strict=not is_tied.any())]


def _resolve_inequalities(
    table: EncodedTable,
    conditioning: ConditioningTables,
    rows: RowBuffer,
    index: int,
    references: list[ColumnReference],
    declared: DeclaredConstraints,
) -> list[Inequality]:
    """Return the inequalities between sub-column `index` and `references`, from `declared` or else inferred."""
    sub_column = table.sub_columns[index]
    if declared.inequalities is not None:
        signs = {(index, low): 1 for low, high in declared.inequalities if high == index}
        signs |= {(index, high): -1 for low, high in declared.inequalities if low == index}
        return [
            Inequality(reference, signs[index, reference.sub_column_index])
            for reference in references
            if reference.scope == "row" and (index, reference.sub_column_index) in signs
        ]
    if not sub_column.is_ordered:
        return []
    values = np.where(
        table.is_replaced[:, index], np.nan, sub_column.dequantize_values(table.quantized_values[:, index])
    )
    inequalities = []
    for reference in references:
        if conditioning.get_sub_column(reference).unit == sub_column.unit:
            is_replaced = _get_replaced_mask(table, conditioning, rows, reference)
            other_values = np.where(is_replaced, np.nan, conditioning.get_values(reference, rows))
            inequalities += find_inequalities(reference, values, other_values)
    return inequalities


def _get_replaced_mask(
    table: EncodedTable, conditioning: ConditioningTables, rows: RowBuffer, reference: ColumnReference
) -> np.ndarray:
    """Return the rows where value protection changed `reference`. They can violate a constraint of the real data."""
    if not reference.table_name:
        return table.is_replaced[:, reference.sub_column_index]
    other_table = conditioning.tables[reference.table_name]
    is_replaced = other_table.is_replaced[:, reference.sub_column_index]
    replaced_counts = np.bincount(other_table.subject_indices, is_replaced, len(other_table.row_counts))
    return replaced_counts[rows.subject_indices] > 0


def _fit_linear_references(
    table: EncodedTable,
    conditioning: ConditioningTables,
    rows: RowBuffer,
    index: int,
    references: list[ColumnReference],
) -> list[LinearReference]:
    sub_column = table.sub_columns[index]
    if not sub_column.is_ordered or sub_column.level_count <= 2:
        return []
    sample_indices = np.random.default_rng(0).permutation(len(table.quantized_values))[:MAX_REFERENCE_SAMPLE_ROWS]
    sample_indices = sample_indices[~np.isnan(table.quantized_values[sample_indices, index])]
    if not len(sample_indices):
        return []
    sample = RowBuffer(
        rows.subject_indices[sample_indices],
        rows.quantized_values[sample_indices],
        rows.previous_values[sample_indices],
        rows.aligned_row_indices[sample_indices],
    )
    candidates = {
        reference: (conditioning.get_sub_column(reference), conditioning.get_values(reference, sample))
        for reference in references
        if conditioning.get_sub_column(reference).is_ordered
    }
    return find_linear_references(
        sub_column,
        sample.quantized_values[:, index],
        sample.subject_indices,
        table.row_counts[sample.subject_indices] ** -0.5,
        candidates,
    )
