"""The description of a rule that `derec detect` shows."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RuleSummary:
    hint: str
    """The key of the hint that declares this type of rule, such as "derived"."""
    value: Any
    """The hint's value for this rule alone: a string, a list with one item, or a dict with one entry."""
    description: str
    """The rule in words or as a formula. It names columns, and no value of fewer than five subjects."""
    columns: list[str]
    subject_count: int
    """The number of subjects whose rows test the rule."""
    fraction: float = 1.0
    """The fraction of the tested rows in which the rule holds."""
