"""The commands as functions of DataFrames. They never stop or reconfigure the DataFrames' SparkSession.

`subject` names the key column, for all tables or by table name. Further keywords are the function's settings in
docs/settings.md. `staging` is a directory that the driver and the executors share: rows are sampled into it once, and
the returned DataFrames read them from there. Without it, the driver holds the models, and each action samples the same
rows again. Training runs once in both cases.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from derec_spark.config.commands import AuditSettings, DetectSettings, RunSettings, SampleSettings, SynthesizeSettings
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline import workflows
from derec_spark.pipeline.bundle import ModelBundle
from derec_spark.pipeline.inspection import build_inspection_frame
from derec_spark.pipeline.results import Result
from derec_spark.runtime.errors import translate_spark_errors
from derec_spark.runtime.session import SessionRequirements, open_session
from derec_spark.subjects.splits import generate_seed
from simpro_spark.data.logs import SubjectColumns, Tables


def session(*, delta: bool = True, small: bool = False) -> AbstractContextManager[SparkSession]:
    """Return the active or the platform's session unchanged, or else an embedded one that stops after the block.

    `small=True` starts faster and has lower throughput, which suits inputs of up to a few million cells.
    """
    return open_session(SessionRequirements(delta=delta, is_small=small))


@translate_spark_errors()
def detect(tables: Tables, *, subject: SubjectColumns, **settings: Any) -> DataFrame:
    """Return one row per column of `tables`, with everything that is inferred about the column."""
    inspection = workflows.run_detection(tables, DetectSettings.parse({"subject": subject, **settings}), StagingArea())
    return build_inspection_frame(next(iter(tables.values())).sparkSession, inspection)


@translate_spark_errors()
def synthesize(tables: Tables, *, subject: SubjectColumns, staging: str | None = None, **settings: Any) -> Result:
    """Return fully synthetic logs and their models. Raises PrivacyError if the gate rejects them."""
    parsed_settings = SynthesizeSettings.parse({"subject": subject, **settings})
    return workflows.run_synthesis(tables, parsed_settings, StagingArea(staging), generate_seed())


@translate_spark_errors()
def run(tables: Tables, *, subject: SubjectColumns, staging: str | None = None, **settings: Any) -> Result:
    """Return what `synthesize` does, with each party's hand-back and the full audit."""
    parsed_settings = RunSettings.parse({"subject": subject, **settings})
    return workflows.run_pipeline(tables, parsed_settings, StagingArea(staging), generate_seed())


@translate_spark_errors()
def audit(
    tables: Tables,
    *,
    subject: SubjectColumns,
    synthetic: Mapping[str, Tables],
    holdout: Tables | None = None,
    staging: str | None = None,
    **settings: Any,
) -> Result:
    """Evaluate each synthesizer's tables in `synthetic`. Raises PrivacyError if the gate rejects those of the first."""
    parsed_settings = AuditSettings.parse({"subject": subject, **settings})
    return workflows.run_audit(tables, synthetic, holdout, parsed_settings, StagingArea(staging))


@translate_spark_errors()
def sample(spark: SparkSession, models: ModelBundle | str, *, staging: str | None = None, **settings: Any) -> Result:
    """Sample more synthetic logs from `models`: a result's models, or the directory that they were saved in."""
    parsed_settings = SampleSettings.parse(settings)
    bundle = ModelBundle.load(models) if isinstance(models, str) else models
    return workflows.run_sampling(spark, bundle, parsed_settings, StagingArea(staging), generate_seed())
