"""Builds the content of run.json. It contains names and counts, and no data values except subgroup labels."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pyspark.sql import SparkSession

from derec_spark.config.format_version import RUN_FORMAT_VERSION
from derec_spark.config.limits import MAX_ROWS_PER_SUBJECT
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline.context import RunContext
from derec_spark.pipeline.population import TrainingPopulation
from derec_spark.runtime.training_tasks import TrainingMetadata

RunMetadata = dict[str, Any]


def build_run_metadata(
    spark: SparkSession, setting_values: Mapping[str, Any], seed: int, staging_area: StagingArea
) -> RunMetadata:
    versions = {"python": platform.python_version(), "spark": spark.version}
    for package in ("derec-simpro", "delta-spark", "torch", "numpy", "pyarrow"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "format_version": RUN_FORMAT_VERSION,
        "seed": seed,
        "settings": {**setting_values, "seed": seed},
        "versions": versions,
        "timings": staging_area.timings,
        "notes": [],
    }


def build_context_metadata(context: RunContext, setting_values: Mapping[str, Any]) -> RunMetadata:
    counts = context.subject_counts
    logs = {
        name: {
            "rows": counts.count_rows(name),
            "subjects": counts.compute_size([name]).subject_count,
            "rows_without_subject": counts.null_key_counts[name],
        }
        for name in context.logs
    }
    subject_totals = {
        "all": counts.compute_size().subject_count,
        "in_every_log": counts.compute_size(context.logs).subject_count,
    }
    return build_run_metadata(context.spark, setting_values, context.splitter.seed, context.staging_area) | {
        "logs": logs,
        "subjects": subject_totals,
    }


def build_synthesis_metadata(
    population: TrainingPopulation,
    setting_values: Mapping[str, Any],
    synthetic_subject_count: int,
    training_metadata: Sequence[TrainingMetadata],
) -> RunMetadata:
    context, run_metadata = population.context, build_context_metadata(population.context, setting_values)
    for name, detection in context.detections.items():
        run_metadata["logs"][name]["contextual"] = detection.contextual_columns
    total_size = context.subject_counts.compute_size()
    run_metadata["subjects"] |= {
        "held_out": total_size.subject_count - total_size.trainable_count,
        "synthetic": synthetic_subject_count,
    }
    if population.subgroups:
        run_metadata["subgroups"] = {
            label: size.subject_count for label, size in zip(population.labels, population.sizes, strict=True)
        }
    return run_metadata | {
        "models": [asdict(model) for model in training_metadata],
        "notes": list(_format_population_notes(population)),
    }


def _format_population_notes(population: TrainingPopulation) -> Iterator[str]:
    counts, context = population.context.subject_counts, population.context
    unshared_count = counts.compute_size().subject_count - counts.compute_size(context.logs).subject_count
    if unshared_count and context.method == "paper":
        yield f"As in the paper, the synthetic logs exclude the {unshared_count:,} subjects that are not in every log."
    if min(population.sampling_rates) < 1:
        sampled_count = sum(
            size.trainable_count * rate for size, rate in zip(population.sizes, population.sampling_rates, strict=True)
        )
        yield f"The models trained on a sample of about {sampled_count:,.0f} subjects. `training_rows` sets its size."
    if counts.oversized_subject_count:
        yield (
            f"{counts.oversized_subject_count:,} subjects have over {MAX_ROWS_PER_SUBJECT:,} rows in a log. "
            "The models read only that many rows of each."
        )
