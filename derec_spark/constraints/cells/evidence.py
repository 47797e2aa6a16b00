"""Decides whether the real rows support a rule, and reports a hint that they contradict."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.special import pdtr

from derec_spark.constraints.rules import RuleSummary
from derec_spark.encoding.log import EncodedTable
from simpro_spark.data.protection import MIN_SUBJECTS
from simpro_spark.errors import InputError

MAX_P_VALUE = 1e-4
MAX_EXCEPTION_FRACTION = 0.1
"""The maximum fraction of the tested subjects that may violate a rule, however few they are."""
MAX_SUBJECT_EVIDENCE = 2.0
"""The cap on one subject's expected violations. A subject's rows are not independent trials."""


@dataclass(frozen=True)
class Evidence:
    """The outcome of testing a rule over `columns` on the real rows."""

    columns: list[str]
    subject_count: int
    row_count: int
    violating_subject_count: int
    violating_row_count: int

    @staticmethod
    def from_violations(columns: list[str], is_violated: np.ndarray, subject_indices: np.ndarray) -> "Evidence":
        """`is_violated` and `subject_indices` have one entry per tested row."""
        return Evidence(
            columns,
            count_subjects(subject_indices),
            len(subject_indices),
            count_subjects(subject_indices[is_violated]),
            int(is_violated.sum()),
        )

    @property
    def has_few_exceptions(self) -> bool:
        """Whether at least MIN_SUBJECTS subjects test the rule, and fewer violate it."""
        return (
            self.violating_subject_count < MIN_SUBJECTS <= self.subject_count
            and self.violating_subject_count <= MAX_EXCEPTION_FRACTION * self.subject_count
        )

    def is_significant(self, expected_count: float, candidate_count: int = 1) -> bool:
        """Return whether the violations are too few for a coincidence in any of `candidate_count` tested rules.

        `expected_count` is the result of `count_expected_violations` under independence.
        """
        p_value = pdtr(self.violating_subject_count, expected_count)
        return self.has_few_exceptions and bool(p_value * candidate_count < MAX_P_VALUE)

    def validate_hint(self, hint: str) -> None:
        if self.violating_row_count:
            reason = f"{self.violating_row_count} of {self.row_count} tested rows violate it"
            raise build_hint_error(hint, self.columns, reason)


@dataclass(frozen=True, kw_only=True)
class TestedRule(ABC):
    evidence: Annotated[Evidence | None, Field(exclude=True)] = None
    """Model files omit this, because its counts depend on single subjects."""

    @abstractmethod
    def summarize_rule(self, table: EncodedTable) -> RuleSummary: ...

    def build_summary(self, hint: str, value: Any, description: str) -> RuleSummary:
        assert self.evidence is not None
        return RuleSummary(
            hint=hint,
            value=value,
            description=description,
            columns=self.columns,
            subject_count=self.evidence.subject_count,
            fraction=1 - self.evidence.violating_row_count / max(self.evidence.row_count, 1),
        )

    @property
    def columns(self) -> list[str]:
        assert self.evidence is not None
        return self.evidence.columns


def count_subjects(subject_indices: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(subject_indices)))


def count_expected_violations(probabilities: np.ndarray, subject_indices: np.ndarray) -> float:
    """Return the sum of the rows' violation `probabilities`, with at most MAX_SUBJECT_EVIDENCE per subject."""
    return float(np.bincount(subject_indices, probabilities).clip(max=MAX_SUBJECT_EVIDENCE).sum())


def build_hint_error(hint: str, columns: list[str], reason: str) -> InputError:
    subject = f"The hint `{hint}` on {', '.join(columns)}" if columns else f"The hint `{hint}`"
    return InputError(f"{subject} cannot be honored: {reason}. Change `{hint}` in the configuration.")
