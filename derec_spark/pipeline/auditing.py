"""Passing a run's tables to the audit in `simpro_spark`, and enforcing the privacy gate's verdict."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import simpro_spark as simpro
from derec_spark.config.sections import InputConfig
from derec_spark.io.validation import apply_key_matching
from derec_spark.pipeline.context import RunContext
from derec_spark.pipeline.handback import HandbackPlan, HandbackTables, get_released_tables
from derec_spark.pipeline.population import TrainingPopulation
from derec_spark.pipeline.results import PrivacyError, Result
from derec_spark.subjects.splits import derive_seed
from derec_spark.subjects.subgroups import Subgroups
from simpro_spark.data.logs import Tables

_SEED_SALT = "audit"  # Hashed into the seed: any change gives other audit samples.


def check_privacy(population: TrainingPopulation, synthetic: Tables, synthesizer: str) -> "simpro.Audit":
    """Run only the privacy checks on the `synthetic` tables."""
    context = population.context
    with context.staging_area.track_stage("gate"):
        verdict = simpro.gate(
            population.get_training_tables(),
            synthetic,
            subject=context.key_columns,
            holdout=population.get_holdout_tables(),
            name=synthesizer,
            seed=derive_seed(context.splitter.seed, _SEED_SALT),
        )
    return simpro.Audit.from_verdict(verdict).with_findings(decisions=context.decisions)


def audit_synthetic_tables(
    context: RunContext,
    subgroups: Subgroups | None,
    real: Tables,
    synthetic: Mapping[str, Tables],
    holdout: Tables | None,
    training_tables: Tables | None = None,
) -> "simpro.Audit":
    """Measure the fidelity and privacy of each synthesizer's tables. `training_tables` defaults to `real`."""

    def attach_subgroups(tables: Tables) -> "Tables | simpro.Grouped":
        return subgroups.attach_memberships(tables, context.key_columns, context.staging_area) if subgroups else tables

    with context.staging_area.track_stage("audit"):
        return simpro.audit(
            attach_subgroups(real),
            {name: attach_subgroups(tables) for name, tables in synthetic.items()},
            subject=context.key_columns,
            holdout=None if holdout is None else attach_subgroups(holdout),
            trained_on=training_tables,
            method=context.method,
            seed=derive_seed(context.splitter.seed, _SEED_SALT),
        )


def audit_handbacks(
    audit: "simpro.Audit",
    plan: HandbackPlan,
    handbacks: Mapping[str, Mapping[str, HandbackTables]],
    target: str | None,
    input_config: InputConfig,
) -> "simpro.Audit":
    """Return `audit` with a verdict for each recipient in `handbacks`, and the utility of predicting `target`."""
    if not handbacks:
        return audit
    context, (train, holdout) = plan.context, plan.get_train_and_holdout_tables()
    seed = derive_seed(context.splitter.seed, _SEED_SALT)
    options: dict[str, Any] = {"subject": context.key_columns, "holdout": holdout, "seed": seed}
    verdicts, utility = [], []
    with context.staging_area.track_stage("gate hand-back"):
        for recipient, party_tables in handbacks.items():
            audited_tables = {other_party: tables.audited for other_party, tables in party_tables.items()}
            verdicts.append(simpro.gate_handback(train, audited_tables, recipient=recipient, **options))
            if target and target.partition(".")[0] in party_tables:
                released = apply_key_matching(get_released_tables(party_tables), input_config)
                utility.append(simpro.handback_utility(train, released, target=target, recipient=recipient, **options))
    return audit.with_findings(handbacks=verdicts, utility=utility)


def enforce_gate(result: Result, audit: "simpro.Audit") -> Result:
    """Return `result` with `audit`. If a privacy check failed, raise PrivacyError without rows or models."""
    verdict = audit.verdict
    record = result.record | {"gate": {"judged": verdict.judged, "passed": verdict.passed, "message": verdict.message}}
    if not verdict.passed:
        raise PrivacyError(verdict.message, Result(record=record, audit=audit))
    return replace(result, record=record, audit=audit)
