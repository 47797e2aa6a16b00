"""Writing a result's tables, models and report, after the gate has evaluated it."""

import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from derec_spark.config.commands import RunCommand, SynthesizeCommand
from derec_spark.config.csv_options import OutputFormat
from derec_spark.config.sections import OutputConfig
from derec_spark.io import storage
from derec_spark.io.catalog import create_empty_table, drop_table, list_table_names
from derec_spark.io.locations import find_table, format_location, is_catalog_name
from derec_spark.io.staging import StagingArea
from derec_spark.io.writing import write_table
from derec_spark.output.directory import REFUSED_DIRECTORY, REPORT_FILE, OutputDirectory
from derec_spark.output.journal import Commit, get_pending_format
from derec_spark.output.overlaps import build_replaced_input_error, is_source_location
from derec_spark.pipeline.results import Result
from derec_spark.runtime.errors import translate_spark_errors
from derec_spark.runtime.session import get_spark_setting
from simpro_spark.errors import DerecError, InputError

MODELS_DIRECTORY = "models"
CATALOG_PREFIXES = ("synthetic__", "parties__", "audit__")
WRITER_THREAD_COUNT = 4
"""A small Delta write is dominated by latency, so several tables are written concurrently."""


@dataclass(frozen=True)
class Publisher:
    spark: SparkSession
    config: OutputConfig
    directory: OutputDirectory
    staging_area: StagingArea

    def check_destination(self) -> None:
        """Raise, before any training, the errors that would otherwise occur only when the result is written."""
        if self.config.format == "delta" and "delta" not in get_spark_setting(self.spark, "spark.sql.extensions"):
            # Databricks has Delta without that setting, so only a test write can detect it.
            write_table(self.spark.range(1), f"{self._pending_uri}-probe", "delta")
        if self._uses_catalog:
            log_names = self.config.tables if isinstance(self.config, RunCommand | SynthesizeCommand) else ()
            self._check_catalog([f"synthetic/{name}" for name in log_names])

    def check_input(self, location: str, table: DataFrame) -> None:
        """Raise InputError if `table`, which was read from `location`, has a file that the commit would remove."""
        if any(is_source_location(output, table) for output in (self.directory.uri, *self._previous_tables)):
            raise build_replaced_input_error(location)

    def publish_result(self, result: Result, *, status: str, with_report: bool) -> dict[str, Any]:
        """Write the complete output, replace the previous one with it, and return the content of run.json."""
        tables = dict(self._list_tables(result, with_report))
        files = [REPORT_FILE] * with_report
        files += [f"{MODELS_DIRECTORY}/{name}" for name in (result.models.list_file_names() if result.models else ())]
        pending_path, table_paths = self.directory.pending_path, {}
        with self.staging_area.track_stage("write"):
            if self._uses_catalog:
                self._write_tables(tables, f"{self._pending_uri}-catalog", get_pending_format(self.config.format))
                table_paths = {self._get_table_name(name): f"{pending_path}-catalog/{name}" for name in tables}
            else:
                self._write_tables(tables, self._pending_uri, self.config.format)
            if result.models:
                result.models.save(f"{self._pending_uri}/{MODELS_DIRECTORY}")
            if with_report and result.audit:
                storage.write_bytes(f"{self._pending_uri}/{REPORT_FILE}", result.audit.html().encode())
        run_metadata = {"status": status, **result.record, "outputs": sorted([*files, *(table_paths or tables)])}
        self.directory.write_run_metadata(run_metadata)
        previous_outputs, new_tables = self.directory.previous_outputs, set(map(str.lower, table_paths))
        commit = Commit(
            pending_path=pending_path,
            obsolete_paths=sorted(
                {path.partition("/")[0] for path in previous_outputs} & storage.list_entries(self.directory.uri).keys()
            ),
            obsolete_tables=[name for name in self._previous_tables if name.lower() not in new_tables],
            table_paths=table_paths,
            table_format=self.config.format,
        )
        if self._uses_catalog:
            self._check_catalog(tables)  # The schema can have changed during training.
        self.directory.apply_commit(commit)
        return run_metadata

    def publish_rejection(self, result: Result) -> str:
        """Write only the audit, beside a finished output if there is one, and return the report's location."""
        root = format_location(self.directory.uri)
        if not self.directory.has_finished_run or result.audit is None:
            self.publish_result(result, status="refused", with_report=True)
            return f"{root}/{REPORT_FILE}"
        refused_uri = f"{self._pending_uri}/{REFUSED_DIRECTORY}"
        self._write_tables(dict(self._list_tables(result, True)), refused_uri, self.config.format)
        storage.write_bytes(f"{refused_uri}/{REPORT_FILE}", result.audit.html().encode())
        self.directory.apply_commit(
            Commit(pending_path=self.directory.pending_path, obsolete_paths=[REFUSED_DIRECTORY])
        )
        return f"{root}/{REFUSED_DIRECTORY}/{REPORT_FILE}"

    @property
    def _uses_catalog(self) -> bool:
        return is_catalog_name(str(self.config.out))

    @property
    def _pending_uri(self) -> str:
        return f"{self.directory.uri}/{self.directory.pending_path}"

    @property
    def _previous_tables(self) -> list[str]:
        return [name for name in self.directory.previous_outputs if self._is_in_output_schema(name)]

    def _check_catalog(self, paths: Collection[str]) -> None:
        """Require that the tables for `paths` can be created, and that this run replaces only the previous one's."""
        if not self.spark.catalog.databaseExists(str(self.config.out)):
            raise InputError(f"There is no schema {self.config.out}. Create it, or choose another --out.")
        existing_names = [name.lower() for name in list_table_names(self.spark, str(self.config.out))]
        for name in existing_names:
            table_name = self._get_table_name(name).lower()
            if name.startswith(CATALOG_PREFIXES) and table_name not in map(str.lower, self.directory.previous_outputs):
                raise InputError(
                    f"The run recorded in {format_location(self.directory.uri)} did not write the table {table_name}, "
                    "so it is never replaced. Drop it, or choose another --out."
                )
        if new_names := {path.replace("/", "__").lower() for path in paths}.difference(existing_names):
            self._probe_table_creation(new_names)

    def _probe_table_creation(self, names: Collection[str]) -> None:
        """Create and drop an empty table with the special characters of `names`. Catalogs differ in what they allow."""
        characters = "".join(sorted(set(re.findall(r"[^a-z0-9_]", "".join(names)))))
        probe_name = self._get_table_name(f"derec_probe_{characters}{self.directory.run_id[:8]}")
        try:
            with translate_spark_errors():
                create_empty_table(self.spark, probe_name, self.config.format)
        except DerecError as error:
            name_advice = f"Rename the logs whose names contain any of {characters!r}. " if characters else ""
            raise InputError(
                f"The new {self.config.format} tables cannot be created in {self.config.out}. {error} {name_advice}"
                "Check that the schema allows the format, and your permissions on it."
            ) from error
        drop_table(self.spark, probe_name)

    def _get_table_name(self, path: str) -> str:
        return find_table(str(self.config.out), path.replace("/", "__"))

    def _is_in_output_schema(self, name: str) -> bool:
        return self._uses_catalog and name.lower().startswith(f"{self.config.out}.".lower()) and is_catalog_name(name)

    def _list_tables(self, result: Result, with_audit: bool) -> Iterator[tuple[str, DataFrame]]:
        yield from ((f"synthetic/{name}", table) for name, table in result.synthetic.items())
        for party, tables in result.parties.items():
            yield from ((f"parties/{party}/{name}", table) for name, table in tables.items())
        if with_audit and result.audit:
            yield from ((f"audit/{name}", table) for name, table in result.audit.frames(self.spark).items())

    def _write_tables(self, tables: Mapping[str, DataFrame], directory_uri: str, table_format: OutputFormat) -> None:
        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as pool:
            list(pool.map(lambda path: write_table(tables[path], f"{directory_uri}/{path}", table_format), tables))
