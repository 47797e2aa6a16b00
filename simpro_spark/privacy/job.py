"""Runs the privacy search, and evaluates the checks for each synthetic dataset."""

from functools import partial, reduce
from math import ceil

from simpro_spark.data.findings import Verdict
from simpro_spark.data.schema import HOLDOUT
from simpro_spark.errors import InputError
from simpro_spark.execution.inputs import AnyAuditInput
from simpro_spark.privacy import search as stages
from simpro_spark.privacy.checks import PrivacyEvaluator
from simpro_spark.privacy.embeddings import fit_encoders
from simpro_spark.privacy.search import TRAINING, SearchPlan, SearchResult

SUBJECTS_PER_SHARD = 20_000
MAX_SHARDS = 64


def build_unevaluated_verdict(name: str) -> Verdict:
    reason = "no real subjects were held out of training to compare with. `derec audit` takes them as --holdout."
    return Verdict(name, reason_not_judged=reason)


def evaluate_privacy_checks(
    audit_input: AnyAuditInput, names: list[str], seed: int, *, has_real_keys: bool = False
) -> list[Verdict]:
    """Return a verdict for each of `names`.

    `audit_input` holds the training data, the holdout and a dataset per name.
    """
    subject_counts = audit_input.sizes.subject_counts
    if not subject_counts[HOLDOUT]:
        return [build_unevaluated_verdict(name) for name in names]
    encoders = audit_input.run_on_sample(
        partial(fit_encoders, audit_input.schema, HOLDOUT + 1), dataset_indices=[TRAINING, HOLDOUT + 1]
    )
    shard_count = min(ceil(subject_counts.sum() / SUBJECTS_PER_SHARD), MAX_SHARDS)
    plan = SearchPlan(
        audit_input.schema,
        encoders,
        audit_input.sizes,
        max(audit_input.bucket_count, shard_count),
        shard_count,
        seed,
        has_real_keys,
    )
    routed = audit_input.start_pipeline(partial(stages.route_blocks, plan))
    embedded = routed.add_stage(partial(stages.embed_subjects, plan), plan.bucket_count)
    compared = embedded.add_stage(partial(stages.compare_subjects, plan), shard_count)
    result = reduce(SearchResult.add_result, compared.collect_contents())
    if any(
        counts.holdout_overlap > 2 + min(counts.training, counts.holdout) / 10
        for counts in result.exact_matches.values()
    ):
        raise InputError(
            "Many held-out subjects are in the real tables too, so the holdout cannot serve as a control. "
            "Pass only the training subjects as the real tables, and only the others as --holdout."
        )
    return [
        Verdict(
            name,
            tuple(PrivacyEvaluator(plan, result, dataset_index).run_checks()) if subject_counts[dataset_index] else (),
        )
        for dataset_index, name in enumerate(names, HOLDOUT + 1)
    ]
