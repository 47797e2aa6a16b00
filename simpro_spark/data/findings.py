"""The result types of an audit, and the findings that the pipeline adds to its report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    """One privacy measure, computed for training subjects and for holdout subjects."""

    measure: str
    scope: str
    """The name of the evaluated log, or "all logs"."""
    training: float
    holdout: float
    p_value: float | None = None
    passed: bool | None = None
    """None for an informational measure, which does not affect the gate."""


@dataclass(frozen=True)
class Verdict:
    name: str
    """The name of the synthesizer or hand-back."""
    checks: tuple[Check, ...] = ()
    reason_not_judged: str | None = field(default=None, kw_only=True)

    @property
    def judged(self) -> bool:
        return self.reason_not_judged is None

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.passed is False]

    @property
    def passed(self) -> bool:
        """Whether no check failed. Also True if privacy was not evaluated."""
        return not self.failures

    @property
    def message(self) -> str:
        if not self.judged:
            return f"Privacy was not judged: {self.reason_not_judged}"
        if self.passed:
            return f"The privacy gate passed {self.name}: no check found a leak of training subjects."
        # Checks are ordered from the widest scope, so report the first failure of each measure.
        first_failures = {check.measure: check for check in reversed(self.failures)}
        failure_summary = "; ".join(
            f"{c.measure} in {c.scope} ({c.training:.1%} for training subjects, {c.holdout:.1%} for held-out ones)"
            for c in reversed(first_failures.values())
        )
        return (
            f"The privacy gate refused {self.name}. Failed: {failure_summary}. "
            "The model repeats its training data: train it for "
            "fewer steps or on more subjects, raise --temperature, or drop columns that identify a subject."
        )


@dataclass(frozen=True)
class Decision:
    """DEREC's classification of a column as contextual or varying, with its evidence."""

    log: str
    column: str
    contextual: bool
    share: float
    kappa: float | None
    reason: str


@dataclass(frozen=True)
class Utility:
    """How well a model trained on `recipient`'s hand-back predicts `target` for holdout subjects."""

    recipient: str
    target: str
    metric: str
    chance: float
    real: float
    """The score after training on the real join."""
    handed_back: float
    subjects: int
    """The number of holdout subjects that were scored."""

    @property
    def kept(self) -> float | None:
        """The hand-back's gain over `chance` as a fraction of the real join's.

        None if the latter is not significant.
        """
        gain = self.real - self.chance
        is_noise = gain / (1 - self.chance) * self.subjects**0.5 < 2
        return None if is_noise else (self.handed_back - self.chance) / gain

    @property
    def sentence(self) -> str:
        scores = f"{self.metric} {self.handed_back:.2f} against {self.real:.2f}, on {self.subjects:,} held-out subjects"
        if self.kept is None:
            return f"Even the real join lets {self.recipient} predict {self.target} no better than chance ({scores})."
        return (
            f"Predicting {self.target} from its hand-back, {self.recipient} keeps {self.kept:.0%} "
            f"of what the real join gains over chance ({scores})."
        )
