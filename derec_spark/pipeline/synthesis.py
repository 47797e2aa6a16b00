"""Trains the models of the fully synthetic logs."""

from collections.abc import Iterator
from dataclasses import replace

from derec_spark.config.registry import SYNTHESIZERS
from derec_spark.config.sections import SamplingConfig
from derec_spark.pipeline.bundle import LogSchema, ModelBundle, SubgroupModel
from derec_spark.pipeline.population import TrainingPopulation
from derec_spark.pipeline.trainer import ModelTrainer
from derec_spark.runtime.sampling import compute_subjects_per_chunk
from derec_spark.runtime.training_tasks import TrainingMetadata, TrainingTask
from derec_spark.subjects.keys import find_unused_keys

_SEED_SALT = "subgroup {}"  # Hashed into the seed, also with the label None: any change gives other rows.


def train_models(
    population: TrainingPopulation, trainer: ModelTrainer, synthesizers: list[str], sampling_config: SamplingConfig
) -> tuple[dict[str, ModelBundle], list[TrainingMetadata]]:
    """Train each of `synthesizers` on each subgroup of `population`, in one Spark job."""
    context = population.context
    requested_count = sampling_config.subjects or sum(size.subject_count for size in population.sizes)
    key_range = find_unused_keys(context.logs, context.subject_counts.top_key_digit_counts, requested_count)
    tasks = [task for name in synthesizers for task in _build_training_tasks(population, trainer, name)]
    with context.staging_area.track_stage("train"):
        results = trainer.run_tasks(population.build_training_rows(), tasks)
    log_schemas = {name: LogSchema(log.key, log.schema.jsonValue()) for name, log in context.logs.items()}
    for name, declarations in context.declarations.items():
        log_schemas[name] = replace(log_schemas[name], formulas=declarations.formulas, checks=declarations.checks)
    bundles = {}
    for name in synthesizers:
        subgroup_models = []
        for subgroup_index, (label, size) in enumerate(zip(population.labels, population.sizes, strict=True)):
            subgroup_results = [
                result
                for task, result in zip(tasks, results, strict=True)
                if (task.options.synthesizer, task.group_index) == (name, subgroup_index)
            ]
            # The paper's tests depend on row counts, so with that method a sample must match the real row count.
            subject_count = (
                subgroup_results[0].metadata.subjects_like if context.method == "paper" else size.subject_count
            )
            subgroup_models.append(
                SubgroupModel(
                    label,
                    subject_count,
                    compute_subjects_per_chunk(size, context.max_column_count),
                    [result.model for result in subgroup_results],
                )
            )
        bundles[name] = ModelBundle(log_schemas, key_range, sampling_config.temperature, subgroup_models)
    return bundles, [result.metadata for result in results]


def _build_training_tasks(
    population: TrainingPopulation, trainer: ModelTrainer, synthesizer: str
) -> Iterator[TrainingTask]:
    context, spec = population.context, SYNTHESIZERS[synthesizer]
    stacked_schemas = list(context.stacked_schemas.values())
    if not spec.uses_derec:
        stacked_schemas.sort(key=lambda stacked_schema: -len(stacked_schema.contextual_columns or ()))
        stacked_schemas = [replace(stacked_schema, contextual_columns=[]) for stacked_schema in stacked_schemas]
    for subgroup_index, (label, size, sampling_rate) in enumerate(
        zip(population.labels, population.sizes, population.sampling_rates, strict=True)
    ):
        task = TrainingTask(
            display_name=synthesizer if label is None else f"{synthesizer} on subgroup {label}",
            group_index=subgroup_index,
            stacked_schemas=stacked_schemas,
            options=trainer.build_options(synthesizer, _SEED_SALT.format(label)),
            subject_count=size.subject_count,
            row_count=round(sampling_rate * sum(size.row_counts)),
        )
        if population.subgroups or not spec.is_conditional:
            yield task
            continue
        # The logs' networks train independently, so one task per log uses cores that a single task would leave idle.
        for stacked_schema in stacked_schemas:
            row_count = round(sampling_rate * size.row_counts[stacked_schema.index])
            yield replace(
                task,
                display_name=f"{synthesizer} on {stacked_schema.name}",
                sampled_logs=[stacked_schema.name],
                row_count=row_count,
            )
