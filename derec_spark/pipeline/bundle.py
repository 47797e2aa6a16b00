"""Saves, loads and samples one synthesizer's trained models. Sampling needs no real data."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import LongType, StructType

from derec_spark.derec.connect import StackedLogSchema
from derec_spark.derec.stack import build_stacked_spark_schema, unstack_log
from derec_spark.io import storage
from derec_spark.io.locations import resolve_uri
from derec_spark.io.staging import StagingArea
from derec_spark.pipeline.declarations import RowDeclarations
from derec_spark.pipeline.enforcement import sample_declared_rows
from derec_spark.pipeline.manifest import (
    MANIFEST_FILE_NAME,
    build_manifest_error,
    read_manifest,
    verify_model_files,
    write_manifest,
)
from derec_spark.runtime.devices import DeviceAllocation
from derec_spark.runtime.sampling import SamplingChunk, sample_new_subjects
from derec_spark.runtime.training_tasks import StoredModel, read_model_bytes
from derec_spark.subjects.keys import UnusedKeyRange
from derec_spark.subjects.splits import derive_seed
from derec_spark.synthesizers.options import SamplingOptions
from derec_spark.synthesizers.serialization import load_stored_content

_SEED_SALT = "sample"  # Hashed into the seed: any change gives other rows.


@dataclass(frozen=True)
class LogSchema:
    key: str
    spark_schema: dict[str, Any]
    formulas: dict[str, str] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)
    """These two are the log's hints of the same names."""

    def parse_declarations(self, spark: SparkSession, log_name: str) -> RowDeclarations:
        fields = [column for column in StructType.fromJson(self.spark_schema) if column.name != self.key]
        return RowDeclarations.parse(spark, log_name, fields, self.formulas, self.checks)


@dataclass(frozen=True)
class SubgroupModel:
    """The model of one subgroup, or of all subjects if `subgroup` is None."""

    subgroup: str | None
    subject_count: PositiveInt
    subjects_per_chunk: PositiveInt
    files: Annotated[list[StoredModel], Field(min_length=1)]


@dataclass(frozen=True)
class ModelBundle:
    logs: Annotated[dict[str, LogSchema], Field(min_length=1)]
    key_range: UnusedKeyRange
    temperature: PositiveFloat
    """The temperature of the sample that the privacy gate evaluated."""
    subgroup_models: Annotated[list[SubgroupModel], Field(min_length=1)]

    @property
    def subject_count(self) -> int:
        return sum(model.subject_count for model in self.subgroup_models)

    def sample_logs(
        self,
        spark: SparkSession,
        subject_count: int,
        temperature: float,
        seed: int,
        devices: DeviceAllocation,
        staging_area: StagingArea,
    ) -> dict[str, DataFrame]:
        schemas = {name: StructType.fromJson(log_schema.spark_schema) for name, log_schema in self.logs.items()}
        stacked_schemas = [
            StackedLogSchema(name, index, [column for column in schemas[name].names if column != log_schema.key])
            for index, (name, log_schema) in enumerate(self.logs.items())
        ]
        chunks = list(self._plan_chunks(subject_count))
        options = SamplingOptions(seed=derive_seed(seed, _SEED_SALT), temperature=temperature)
        schema = build_stacked_spark_schema(LongType(), stacked_schemas, schemas)
        declared_logs = [
            (stacked_log, log_schema.parse_declarations(spark, stacked_log.name))
            for stacked_log, log_schema in zip(stacked_schemas, self.logs.values(), strict=True)
            if log_schema.formulas or log_schema.checks
        ]
        with staging_area.track_stage("sample"):
            rows = sample_declared_rows(
                partial(sample_new_subjects, spark, chunks, stacked_schemas, schema, options, devices),
                declared_logs,
                [chunk.model_parts for chunk in chunks],
                min(model.subjects_per_chunk for model in self.subgroup_models),
                staging_area,
            )
        return {
            stacked_log.name: unstack_log(rows, stacked_log, self.logs[stacked_log.name].key, schemas[stacked_log.name])
            for stacked_log in stacked_schemas
        }

    def list_file_names(self) -> list[str]:
        return [
            MANIFEST_FILE_NAME,
            *(name for model in self._assign_file_names().subgroup_models for name in map(str, model.files)),
        ]

    def save(self, directory: str) -> None:
        """Write the safetensors files and models.json, with checksums, to `directory`."""
        named_bundle, checksums = self._assign_file_names(), {}
        for model, named_model in zip(self.subgroup_models, named_bundle.subgroup_models, strict=True):
            for stored_model, file_name in zip(model.files, named_model.files, strict=True):
                storage.write_bytes(f"{directory}/{file_name!s}", content := read_model_bytes(stored_model))
                checksums[str(file_name)] = sha256(content).hexdigest()
        write_manifest(directory, TypeAdapter(ModelBundle).dump_python(named_bundle, mode="json"), checksums)

    @staticmethod
    def load(directory: str) -> "ModelBundle":
        """Read and verify the models in `directory`. Raises InputError that names any damaged file."""
        version, content, checksums = read_manifest(directory)
        try:
            bundle, _ = load_stored_content(version, content, ModelBundle, {})
            for log in bundle.logs.values():
                StructType.fromJson(log.spark_schema)[log.key]
        except (ValueError, KeyError, TypeError):
            raise build_manifest_error(directory) from None
        for model in bundle.subgroup_models:
            verify_model_files(directory, list(map(str, model.files)), checksums)
        uri = resolve_uri(directory)
        return replace(
            bundle,
            subgroup_models=[
                replace(model, files=[f"{uri}/{name!s}" for name in model.files]) for model in bundle.subgroup_models
            ],
        )

    def _assign_file_names(self) -> "ModelBundle":
        subgroup_models = [
            replace(model, files=[f"{subgroup_index}-{i}.safetensors" for i in range(len(model.files))])
            for subgroup_index, model in enumerate(self.subgroup_models)
        ]
        return replace(self, subgroup_models=subgroup_models)

    def _plan_chunks(self, subject_count: int) -> Iterator[SamplingChunk]:
        """Yield chunks for `subject_count` new keys, divided among the subgroups in their real proportions."""
        self.key_range.check_capacity(subject_count)
        total_count, start = self.subject_count, self.key_range.start
        cumulative_counts = accumulate(model.subject_count for model in self.subgroup_models)
        for model, cumulative_count in zip(self.subgroup_models, cumulative_counts, strict=True):
            end = self.key_range.start + subject_count * cumulative_count // total_count
            display_name = "the synthetic logs" if model.subgroup is None else f"subgroup {model.subgroup}"
            chunk_count = -(-(end - start) // model.subjects_per_chunk)
            boundaries = (start + (end - start) * i // max(chunk_count, 1) for i in range(chunk_count + 1))
            for chunk_start, chunk_end in pairwise(boundaries):
                yield SamplingChunk(display_name, model.files, range(chunk_start, chunk_end))
            start = end
