"""Implements Detect's rule, which classifies a column as contextual or varying from its counts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from derec_spark.config.sections import DetectConfig
from simpro_spark.data.schema import Method

MIN_KAPPA = 0.8
CONSTANT_REASON = "constant within subjects"
VARYING_REASON = "changes within too many subjects"


@dataclass(frozen=True)
class VariationCounts:
    row_count_histogram: Mapping[int, int]
    """Row count -> the number of subjects with that row count."""
    varying_subject_count: int
    """The number of subjects with more than one distinct value. Null counts as a value."""
    frequency_histogram: Mapping[int, int]
    """Frequency -> the number of distinct values that occur in that many rows."""

    @property
    def constant_fraction(self) -> float:
        """The fraction of subjects that have exactly one distinct value."""
        subject_count = sum(self.row_count_histogram.values())
        return (subject_count - self.varying_subject_count) / subject_count

    @property
    def kappa(self) -> float | None:
        """1 - observed / expected number of varying subjects, or None if no subject has more than one row.

        The expectation assumes that rows are independent samples from the column's marginal distribution.
        """
        multi_row_histogram = {n: subject_count for n, subject_count in self.row_count_histogram.items() if n > 1}
        if not multi_row_histogram:
            return None
        if not self.varying_subject_count:
            return 1.0
        frequencies, value_counts = np.array(sorted(self.frequency_histogram.items()), float).reshape(-1, 2).T
        probabilities = frequencies / (frequencies @ value_counts)
        expected = sum(
            subject_count * (1 - value_counts @ probabilities**n)
            for n, subject_count in sorted(multi_row_histogram.items())
        )
        # A sample that contains a single value has missed the rare ones, so it gives no usable expectation.
        return float(1 - self.varying_subject_count / expected) if expected > 0 and value_counts.sum() > 1 else 0.0


@dataclass(frozen=True)
class ContextualRule:
    method: Method = "safe"
    threshold: float = 0.95
    overrides: Mapping[str, bool] = field(default_factory=dict)

    @staticmethod
    def from_config(log_name: str, method: Method, config: DetectConfig) -> "ContextualRule":
        hints = config.hints.get(log_name)
        overrides = dict.fromkeys(hints.contextual, True) | dict.fromkeys(hints.varying, False) if hints else {}
        return ContextualRule(method, config.threshold, overrides)

    def classify_column(self, column: str, counts: VariationCounts) -> tuple[bool, str]:
        """Return whether `column` is contextual given its `counts`, and the reason."""
        if column in self.overrides:
            return self.overrides[column], "set in the configuration"
        if counts.constant_fraction < self.threshold:
            return False, VARYING_REASON
        if self.method == "safe":
            if (kappa := counts.kappa) is None:
                return False, "constant only because no subject repeats"
            if kappa < MIN_KAPPA:
                return False, "constant mostly by chance"
        return True, CONSTANT_REASON
