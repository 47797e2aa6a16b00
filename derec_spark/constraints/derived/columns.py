"""The derived columns of a log: the transform that removes them before encoding and restores them after decoding."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from derec_spark.config.hints import Hints, Kind
from derec_spark.constraints.derived.bounds import find_bounded_columns, resample_beyond_limits
from derec_spark.constraints.derived.column import DerivedColumn
from derec_spark.constraints.derived.declarations import fit_declared_columns, list_hinted_columns
from derec_spark.constraints.derived.discovery import discover_columns
from derec_spark.constraints.derived.frame import Frame
from derec_spark.constraints.derived.signs import find_subtrahend, reduce_subtrahend
from derec_spark.constraints.derived.values import take_values
from derec_spark.constraints.rules import RuleSummary
from derec_spark.derec.batch import NormalizedLog


@dataclass(frozen=True)
class DerivedColumns:
    columns: list[DerivedColumn] = field(default_factory=list)
    """Each column follows the derived columns that its formula reads."""
    referenced_name: str = ""

    @staticmethod
    def fit(
        log: NormalizedLog,
        referenced_log: NormalizedLog | None,
        referenced_name: str,
        key_columns: Collection[str],
        hints: Hints,
    ) -> "DerivedColumns":
        """Discover the formulas of `log`, or validate those in `hints`. No formula reads or computes `key_columns`.

        `referenced_log` is the log `referenced_name` that a foreign key of `log` references, with its derived columns.
        """
        frame = Frame(log, referenced_log, referenced_name)
        if hints.derived is None:
            columns = discover_columns(frame, key_columns, {*list_hinted_columns(hints), *hints.kinds}, hints.time)
        else:
            columns = fit_declared_columns(frame, key_columns, hints)
        fixed_columns = {*key_columns, *list_hinted_columns(hints), *(column.name for column in columns)}
        columns = [replace(column, subtrahend=find_subtrahend(frame, column, fixed_columns)) for column in columns]
        if hints.inequalities is None:
            fixed_columns |= {name for column in columns for name in column.operands}
            for index, column in enumerate(columns):
                columns[index] = replace(column, bounded_columns=find_bounded_columns(frame, column, fixed_columns))
        return DerivedColumns(columns, referenced_name) if columns else DerivedColumns()

    @property
    def helper_kinds(self) -> Mapping[str, Kind]:
        return {name: "number" for column in self.columns for name in column.numeric_helpers}

    def remove(self, log: NormalizedLog, referenced_log: NormalizedLog | None) -> NormalizedLog:
        """Replace the derived columns of `log` with their helper columns."""
        frame = Frame(log, referenced_log, self.referenced_name)
        parent_columns: dict[str, pa.Array] = {}
        child_columns: dict[str, pa.Array] = {}
        for column in self.columns:
            for role, values in column.extract_helpers(frame).items():
                (parent_columns if column.is_helper_contextual(role) else child_columns)[column.helpers[role]] = values
        removed_names = {column.name for column in self.columns if not column.is_sampled}
        return _replace_columns(log, removed_names, parent_columns, child_columns) if self.columns else log

    def restore(
        self, log: NormalizedLog, referenced_log: NormalizedLog | None, rng: np.random.Generator
    ) -> NormalizedLog:
        """Compute the derived columns of `log`, and remove their helper columns."""
        frame = Frame(log, referenced_log, self.referenced_name)
        parent_columns: dict[str, pa.Array] = {}
        child_columns: dict[str, pa.Array] = {}
        # A reduced subtrahend can be an operand of an earlier column, so a second pass computes all columns again.
        for is_final_pass in (False, True) if any(column.subtrahend for column in self.columns) else (True,):
            for column in self.columns:
                if (name := column.subtrahend) and not is_final_pass:
                    child_columns[name] = reduce_subtrahend(frame, column, name, rng)
                    frame = frame.replace_column(name, child_columns[name])
                values = column.compute(frame, rng)
                frame = frame.replace_column(column.name, values)
                (parent_columns if column.is_contextual else child_columns)[column.name] = values
        for column in self.columns:
            for name, sign in column.bounded_columns.items():
                child_columns[name] = resample_beyond_limits(frame, name, frame.get_column(column.name), sign, rng)
                frame = frame.replace_column(name, child_columns[name])
        helper_names = {name for column in self.columns for name in column.helpers.values()}
        return _replace_columns(log, helper_names, parent_columns, child_columns) if self.columns else log

    def summarize(self, log: NormalizedLog, referenced_log: NormalizedLog | None) -> list[RuleSummary]:
        """Describe each formula with its support in `log`, which has the real derived columns."""
        frame, summaries = Frame(log, referenced_log, self.referenced_name), []
        for column in self.columns:
            comparison, has_exceptions = column.compare(frame), "exception" in column.helpers
            # The hint must also allow the exceptions that discovery ignores, because too few subjects have them.
            hint_formula = f"mostly({column.formula})" if comparison.is_violation.any() else column.formula
            inequalities = [
                f"{name} {'<=' if sign > 0 else '>='} {column.name}" for name, sign in column.bounded_columns.items()
            ]
            summaries.append(
                RuleSummary(
                    hint="derived",
                    value={column.name: hint_formula},
                    description=", ".join([f"{column.name} = {column.formula}", *inequalities]),
                    columns=list(dict.fromkeys([column.name, *column.operands])),
                    subject_count=len(np.unique(frame.subject_indices[comparison.is_tested])),
                    fraction=comparison.match_fraction if has_exceptions else 1.0,
                )
            )
        return summaries


def _replace_columns(
    log: NormalizedLog,
    removed_names: Collection[str],
    parent_columns: Mapping[str, pa.Array],
    child_columns: Mapping[str, pa.Array],
) -> NormalizedLog:
    """`parent_columns` have one value per child row, of which each subject's first is used."""
    first_rows = np.where(log.row_counts > 0, np.cumsum(log.row_counts) - log.row_counts, -1)
    parent_columns = {name: take_values(values, first_rows) for name, values in parent_columns.items()}
    tables = []
    for table, added_columns in (log.parent, parent_columns), (log.child, child_columns):
        fields = [item for item in table.schema if item.name not in removed_names and item.name not in added_columns]
        arrays = [*(table[item.name] for item in fields), *added_columns.values()]
        fields += [pa.field(name, values.type) for name, values in added_columns.items()]
        tables.append(pa.Table.from_arrays(arrays, schema=pa.schema(fields)))
    return replace(log, parent=tables[0], child=tables[1])
