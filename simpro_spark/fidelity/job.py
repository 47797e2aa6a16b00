"""Runs the stages that compute the SIMPRO grid."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from simpro_spark.data.levels import Codebook, fit_paper_codebook, fit_safe_codebook
from simpro_spark.data.limits import check_grid_size
from simpro_spark.data.rows import SubjectSample
from simpro_spark.data.schema import Method
from simpro_spark.execution.inputs import AnyAuditInput
from simpro_spark.fidelity import stages, tiles


class Subsample(NamedTuple):
    """A random `fraction` of one dataset's subjects."""

    dataset_index: int
    fraction: float


def compute_grid(
    audit_input: AnyAuditInput, method: Method, names: list[str], subsample: Subsample | None = None
) -> pd.DataFrame:
    """Return one row per non-real dataset, subgroup and ordered column pair. `names` names those datasets.

    `subsample` adds one more dataset at the end.
    """
    schema, subgroups = audit_input.schema, audit_input.subgroups
    check_grid_size(len(schema.column_names), len(subgroups), len(names))
    codebook, subsample_filter = audit_input.run_on_sample(
        partial(_fit_codebook_and_filter, _create_codebook_fitter(audit_input, method), subsample)
    )
    plan = tiles.plan_tiles(
        codebook, method, audit_input.sizes, audit_input.bucket_count, len(subgroups), subsample_filter
    )
    routed = audit_input.start_pipeline(partial(stages.route_blocks, schema, plan), by_subgroup=True)
    if plan.shard_count == 1:
        scored = routed.add_stage(
            lambda records: stages.score_tiles(plan, stages.count_tiles(plan, records)), plan.task_count
        )
    else:
        counted = routed.add_stage(partial(stages.count_tiles, plan), plan.task_count)
        scored = counted.add_stage(partial(stages.score_tiles, plan), min(plan.task_count, len(plan.tiles)))
    scores = np.vstack(scored.collect_contents())
    scores = scores[np.lexsort(scores[:, :4].T[::-1])]
    dataset_indices, subgroup_indices, condition_indices, target_indices = scores[:, :4].T.astype(int)
    column_names = np.array(schema.column_names, object)
    return pd.DataFrame(
        {
            "synthesizer": np.array(names, object)[dataset_indices - 1],
            "subgroup": np.array([*subgroups, None], object)[subgroup_indices],
            "given": column_names[condition_indices],
            "target": column_names[target_indices],
            "p_value": scores[:, 4],
            "p_pair": scores[:, 5],
            "distance": scores[:, 6],
        }
    )


def _fit_codebook_and_filter(
    fit_codebook: Callable[[SubjectSample], Codebook], subsample: Subsample | None, sample: SubjectSample
) -> tuple[Codebook, tiles.SubsampleFilter | None]:
    if subsample is None:
        return fit_codebook(sample), None
    keys = np.unique(np.concatenate([rows.keys for rows in sample[subsample.dataset_index]]))
    max_key = keys[max(round(subsample.fraction * len(keys)), 1) - 1]
    return fit_codebook(sample), tiles.SubsampleFilter(subsample.dataset_index, max_key)


def _create_codebook_fitter(audit_input: AnyAuditInput, method: Method) -> Callable[[SubjectSample], Codebook]:
    if method == "safe":
        return partial(fit_safe_codebook, audit_input.schema)
    distinct = None
    if not audit_input.is_fully_sampled:
        pipeline = audit_input.start_pipeline(partial(stages.collect_distinct_values, audit_input.schema))
        (distinct,) = pipeline.add_stage(stages.merge_distinct_values, 1).collect_contents()
    return partial(fit_paper_codebook, audit_input.schema, distinct)
