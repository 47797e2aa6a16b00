"""Defines the user's overrides of the inferred properties of a log's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["category", "number", "time", "identifier", "list"]


@dataclass(frozen=True, kw_only=True)
class Hints:
    """The hints for one log. None requests inference, and an empty value declares that there is no such constraint."""

    kinds: Mapping[str, Kind] = field(default_factory=dict)
    time: str | None = None
    """The column that orders a subject's rows."""
    lookups: Mapping[str, str] | None = None
    """Column -> the column that determines it."""
    inequalities: Sequence[tuple[str, str]] | None = None
    """Pairs (low, high) for which low <= high in every row."""
    aligned: Mapping[str, str] | None = None
    """Column -> the column of another log, as "log.column", whose values it repeats for the same subject."""
    entity: str | None = None
    """The column whose repeated values group a subject's rows into entities, or "" for none."""
    references: Mapping[str, str] | None = None
    """Foreign key column -> the column of another log, as "log.column", that it references."""
    derived: Mapping[str, str] | None = None
    """Column -> the formula that computes it, in the notation of `derec detect`."""
    dependencies: Mapping[str, tuple[str, str]] | None = None
    """Column -> the two columns that together determine it."""
    unique: Sequence[Sequence[str]] | None = None
    """Combinations of columns that do not repeat within a subject."""
    null_rules: Sequence[tuple[str, str]] | None = None
    """Pairs (x, y) for which y is null wherever x is."""
    period: str | None = None
    """The fixed interval between a subject's rows, such as "1 month", or "" for none."""
    state_columns: Sequence[str] | None = None
    """The columns that have only the first states, transitions and terminal states of the real data."""
    intervals: Sequence[tuple[str, str]] | None = None
    """Pairs (start, end) of intervals that do not overlap within a subject."""
    calendar_columns: Sequence[str] | None = None
    """The time columns that avoid the hours and weekdays in which the real data has no events."""
