"""The audit's entry points. They use the Spark session of their input DataFrames and do not reconfigure it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import get_args

import pandas as pd

from simpro_spark.data.findings import Utility, Verdict
from simpro_spark.data.logs import SubjectColumns, Tables
from simpro_spark.data.schema import HOLDOUT_SOURCE, REAL_SOURCE, Method
from simpro_spark.errors import InputError
from simpro_spark.execution.inputs import AnyAuditInput, AuditDataset, AuditInput, Grouped
from simpro_spark.fidelity.job import compute_grid
from simpro_spark.privacy.job import build_unevaluated_verdict, evaluate_privacy_checks
from simpro_spark.results import Audit

_HOLDOUT_DISPLAY_NAME = "The holdout"


def audit(
    real: AuditDataset,
    synthetic: Mapping[str, AuditDataset],
    *,
    subject: SubjectColumns,
    holdout: AuditDataset | None = None,
    trained_on: Tables | None = None,
    method: Method = "safe",
    seed: int = 0,
) -> Audit:
    """Evaluate the fidelity of each dataset in `synthetic` and, if `holdout` is given, its privacy.

    `real` excludes the holdout subjects. Pass `trained_on` if the models were trained on only a subset of `real`.
    """
    names = _validate_synthesizer_names(synthetic, method)
    others = (
        _key_by_display_name(synthetic)
        if holdout is None
        else {_HOLDOUT_DISPLAY_NAME: holdout} | _key_by_display_name(synthetic)
    )
    audit_input = AuditInput(real, others, subject)
    evaluate_privacy = partial(_evaluate_all_privacy_measures, names=names, seed=seed)
    sources = names if holdout is None else [HOLDOUT_SOURCE, *names]
    includes_privacy = holdout is not None and trained_on is None

    def run_audit(job_input: AnyAuditInput) -> tuple[dict[str, pd.DataFrame], list[Verdict] | None]:
        # Imported lazily, like the other function-level imports here: scipy.stats and sklearn load slowly.
        from simpro_spark.fidelity.tables import build_fidelity_tables

        with job_input.cache_sample():
            tables = build_fidelity_tables(job_input, method, sources)
            return tables, evaluate_privacy(job_input) if includes_privacy else None

    fidelity, verdicts = audit_input.run_job(run_audit, with_category_texts=True)
    if holdout is not None and trained_on is not None:
        verdicts = AuditInput(trained_on, others, subject).run_job(evaluate_privacy)
    return Audit(tuple(verdicts or map(build_unevaluated_verdict, names)), fidelity, audit_input.schema, method)


def grid(
    real: AuditDataset, synthetic: Mapping[str, AuditDataset], *, subject: SubjectColumns, method: Method = "safe"
) -> pd.DataFrame:
    """Return only the SIMPRO grid: one row per synthesizer, subgroup and ordered column pair."""
    names = _validate_synthesizer_names(synthetic, method)
    return AuditInput(real, _key_by_display_name(synthetic), subject).run_job(
        partial(compute_grid, method=method, names=names)
    )


def gate(
    train: Tables,
    synthetic: Tables,
    *,
    subject: SubjectColumns,
    holdout: Tables | None,
    name: str = "synthetic",
    seed: int = 0,
) -> Verdict:
    """Run only the privacy checks that can block the release of `synthetic`. `train` is the model's training data."""
    if holdout is None:
        return build_unevaluated_verdict(name)
    audit_input = AuditInput(train, {_HOLDOUT_DISPLAY_NAME: holdout} | _key_by_display_name({name: synthetic}), subject)
    return audit_input.run_job(partial(evaluate_privacy_checks, names=[name], seed=seed))[0]


def gate_handback(
    train: Tables, handed: Tables, *, subject: SubjectColumns, holdout: Tables, recipient: str, seed: int = 0
) -> Verdict:
    """Run the privacy gate on `handed`, the synthetic logs that `recipient` receives under its real subject keys.

    `handed` must also cover the subjects in `holdout`.
    """
    name = f"the hand-back to {recipient}"
    if all(len(table.columns) == 1 for table in handed.values()):
        return Verdict(name, reason_not_judged=f"{name} has no column but the subject.")
    audit_input = AuditInput(
        {log: train[log] for log in handed}, {_HOLDOUT_DISPLAY_NAME: holdout, "The hand-back": handed}, subject
    )
    return audit_input.run_job(partial(evaluate_privacy_checks, names=[name], seed=seed, has_real_keys=True))[0]


def handback_utility(
    train: Tables,
    handed: Tables,
    *,
    subject: SubjectColumns,
    holdout: Tables,
    recipient: str,
    target: str,
    seed: int = 0,
) -> Utility:
    """Compare two models of `target` ("b.COLUMN"): one trained on the hand-back, and one on the real join."""
    from simpro_spark.utility.handback import measure_utility

    audit_input = AuditInput(train, {_HOLDOUT_DISPLAY_NAME: holdout, "The hand-back": {**train, **handed}}, subject)
    schema = audit_input.schema
    valid_targets = [name for name in schema.column_names if schema.log_names[schema.locate_column(name)[0]] in handed]
    if target not in valid_targets:
        raise InputError(
            f"The hand-back to {recipient} has no column {target!r}. Set target to one of {', '.join(valid_targets)}."
        )
    return audit_input.run_job(
        lambda job_input: job_input.run_on_sample(partial(measure_utility, schema, recipient, target, seed))
    )


def _evaluate_all_privacy_measures(audit_input: AnyAuditInput, names: list[str], seed: int) -> list[Verdict]:
    """Return a verdict per name in `names`, with the gate's checks and the informational row-level measures."""
    from simpro_spark.privacy.records import compute_record_checks

    record_checks = audit_input.run_on_sample(partial(compute_record_checks, audit_input.schema, seed))
    return [
        replace(v, checks=(*v.checks, *extra_checks))
        for v, extra_checks in zip(evaluate_privacy_checks(audit_input, names, seed), record_checks, strict=True)
    ]


def _validate_synthesizer_names(synthetic: Mapping[str, AuditDataset], method: Method) -> list[str]:
    if method not in get_args(Method):
        raise InputError(f"Unknown method {method!r}. Set method to {' or '.join(get_args(Method))}.")
    if not synthetic or {REAL_SOURCE, HOLDOUT_SOURCE} & set(synthetic):
        raise InputError(
            f"`synthetic` needs at least one entry, and none may be named {REAL_SOURCE!r} or {HOLDOUT_SOURCE!r}."
        )
    if not all(isinstance(dataset, Mapping | Grouped) for dataset in synthetic.values()):
        raise InputError(
            "`synthetic` must map each synthesizer's name to its tables: {'mine': {'a': table, 'b': table}}."
        )
    return list(synthetic)


def _key_by_display_name(synthetic: Mapping[str, AuditDataset]) -> dict[str, AuditDataset]:
    return {f"The synthetic data {name!r}": dataset for name, dataset in synthetic.items()}
