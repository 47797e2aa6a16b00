"""One function per command, from DataFrames to a result. The Python API and the command line both call these.

`default_seed` is used if the settings have no seed. It must be secret, because it determines the holdout and the folds.
Commands that release no rows default to the seed 0.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace

from pyspark.sql import SparkSession

from derec_spark.config.commands import AuditSettings, DetectSettings, RunSettings, SampleSettings, SynthesizeSettings
from derec_spark.io.staging import StagingArea
from derec_spark.io.validation import apply_key_matching, find_column, remove_dropped_columns
from derec_spark.pipeline import metadata
from derec_spark.pipeline.auditing import audit_handbacks, audit_synthetic_tables, check_privacy, enforce_gate
from derec_spark.pipeline.bundle import ModelBundle
from derec_spark.pipeline.context import RunContext
from derec_spark.pipeline.handback import HandbackPlan, build_party_tables
from derec_spark.pipeline.inspection import Inspection, inspect_logs
from derec_spark.pipeline.population import TrainingPopulation
from derec_spark.pipeline.results import Result
from derec_spark.pipeline.synthesis import train_models
from derec_spark.pipeline.trainer import ModelTrainer
from derec_spark.runtime.devices import DeviceAllocation
from derec_spark.subjects.counts import count_rows_per_subject
from derec_spark.subjects.subgroups import Subgroups
from simpro_spark.data.limits import check_grid_size
from simpro_spark.data.logs import Tables
from simpro_spark.errors import InputError

MIN_GATED_SUBJECTS = 2000


def run_detection(tables: Tables, settings: DetectSettings, staging_area: StagingArea) -> Inspection:
    return inspect_logs(build_context(tables, settings, staging_area, default_seed=0))


def run_synthesis(tables: Tables, settings: SynthesizeSettings, staging_area: StagingArea, default_seed: int) -> Result:
    context = build_context(tables, settings, staging_area, default_seed)
    synthesizer, *skipped = settings.synthesizers
    population = TrainingPopulation.from_context(context, subgroup_config=settings)
    result, _ = _train_and_sample(population, _build_trainer(context, settings), [synthesizer], settings)
    if skipped:
        result.record["notes"].append(f"Only `derec run` compares synthesizers, so {', '.join(skipped)} did not run.")
    return enforce_gate(result, check_privacy(population, result.synthetic, synthesizer))


def run_pipeline(tables: Tables, settings: RunSettings, staging_area: StagingArea, default_seed: int) -> Result:
    """Synthesize and audit the logs and then, if the gate passes them, do the same for the hand-backs."""
    context = build_context(tables, settings, staging_area, default_seed)
    if settings.target:
        find_column(settings.target, context.logs)
    population, plan = TrainingPopulation.from_context(context, settings), plan_handback(context, settings)
    subgroup_count = len(population.sizes) if population.subgroups else 0
    check_grid_size(context.column_count, subgroup_count, len(settings.synthesizers) + 1)

    result, synthetic = _train_and_sample(population, plan.trainer, settings.synthesizers, settings)
    audit = audit_synthetic_tables(
        context,
        population.subgroups,
        population.get_trainable_tables(),
        synthetic,
        population.get_holdout_tables(),
        population.get_training_tables() if min(population.sampling_rates) < 1 else None,
    ).with_findings(decisions=context.decisions)
    enforce_gate(result, audit)

    handbacks, training_metadata = plan.train_and_sample()
    result.record["models"] += map(asdict, training_metadata)
    result.record["notes"] += plan.notes
    parties = {}
    for recipient, handback_tables in handbacks.items():
        parties[recipient], notes = build_party_tables(recipient, tables[recipient], handback_tables)
        result.record["notes"] += notes
    audit = audit_handbacks(audit, plan, handbacks, settings.target, input_config=settings)
    return enforce_gate(replace(result, parties=parties), audit)


def run_audit(
    tables: Tables,
    synthetic: Mapping[str, Tables],
    holdout: Tables | None,
    settings: AuditSettings,
    staging_area: StagingArea,
) -> Result:
    context = RunContext.from_tables(tables, staging_area, settings.resolve_seed(0), input_config=settings)
    subgroups = None
    if settings.subgroup:
        subjects, total_size = count_rows_per_subject(context.logs), context.subject_counts.compute_size()
        subgroups = Subgroups.from_logs(context.logs, subjects, total_size, settings, context.method, context.splitter)
    real = apply_key_matching(remove_dropped_columns(tables, settings.drop), settings)
    holdout = holdout and apply_key_matching(holdout, settings)
    audit = audit_synthetic_tables(context, subgroups, real, synthetic, holdout)
    return enforce_gate(
        Result(record=metadata.build_context_metadata(context, settings.model_dump(mode="json"))), audit
    )


def run_sampling(
    spark: SparkSession, bundle: ModelBundle, settings: SampleSettings, staging_area: StagingArea, default_seed: int
) -> Result:
    seed, subject_count = settings.resolve_seed(default_seed), settings.subjects or bundle.subject_count
    temperature = settings.temperature or bundle.temperature
    if temperature < bundle.temperature:
        raise InputError(
            f"These models passed the privacy gate at temperature {bundle.temperature:g}. Temperature {temperature:g} "
            "samples rows closer to the real ones: run `derec synthesize` with it, so that the gate evaluates them."
        )
    setting_values = settings.model_dump(mode="json") | {"temperature": temperature}
    record = metadata.build_run_metadata(spark, setting_values, seed, staging_area)
    devices = DeviceAllocation.from_session(spark, settings)
    synthetic = bundle.sample_logs(spark, subject_count, temperature, seed, devices, staging_area)
    return Result(record=record | {"subjects": {"synthetic": subject_count}}, synthetic=synthetic)


def build_context(tables: Tables, settings: DetectSettings, staging_area: StagingArea, default_seed: int) -> RunContext:
    return RunContext.from_tables(
        tables,
        staging_area,
        settings.resolve_seed(default_seed),
        input_config=settings,
        detect_config=settings,
        split_config=settings,
        fold_count=settings.folds if isinstance(settings, RunSettings) else None,
    )


def plan_handback(context: RunContext, settings: RunSettings) -> HandbackPlan:
    trainer = _build_trainer(context, settings)
    return HandbackPlan.from_trainer(trainer, settings.temperature, settings.folds, settings.holdout_percent)


def _build_trainer(context: RunContext, settings: SynthesizeSettings) -> ModelTrainer:
    devices = DeviceAllocation.from_session(context.spark, settings)
    return ModelTrainer(context, settings, devices, settings.dump_training_settings())


def _train_and_sample(
    population: TrainingPopulation, trainer: ModelTrainer, synthesizers: list[str], settings: SynthesizeSettings
) -> tuple[Result, Mapping[str, Tables]]:
    """Return the result of the first of `synthesizers`, and the synthetic tables of each."""
    context, primary = population.context, synthesizers[0]

    def sample_logs(bundle: ModelBundle, subject_count: int) -> Tables:
        return bundle.sample_logs(
            context.spark,
            subject_count,
            settings.temperature,
            context.splitter.seed,
            trainer.devices,
            context.staging_area,
        )

    bundles, training_metadata = train_models(population, trainer, synthesizers, sampling_config=settings)
    synthetic = {
        name: sample_logs(bundle, settings.subjects or bundle.subject_count) for name, bundle in bundles.items()
    }
    subject_count = settings.subjects or bundles[primary].subject_count
    record = metadata.build_synthesis_metadata(
        population, settings.model_dump(mode="json"), subject_count, training_metadata
    )
    result = Result(record=record, synthetic=synthetic[primary], models=bundles[primary])
    # A small sample would pass the gate even if the models leak, and `derec sample` relies on the gate's verdict.
    min_subject_count = min(bundles[primary].subject_count, MIN_GATED_SUBJECTS)
    if subject_count < min_subject_count:
        enforce_gate(result, check_privacy(population, sample_logs(bundles[primary], min_subject_count), primary))
    return result, synthetic
