"""Groups of related settings. `commands` combines them, and docs/settings.md explains each key."""

import re
from collections.abc import Collection, Mapping
from itertools import chain, product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from derec_spark.config.csv_options import CsvOptions, OutputFormat
from derec_spark.config.hints import Hints, Kind
from derec_spark.config.registry import Preset, validate_synthesizers
from derec_spark.config.strict_model import StrictModel
from derec_spark.config.suggestions import suggest_name
from simpro_spark.data.schema import Method
from simpro_spark.errors import InputError

MAX_HOLDOUT_PERCENT = 50
RELATIONAL_HINTS = (
    *("entity", "references", "derived", "dependencies", "unique", "null_rules", "period", "state_columns"),
    *("intervals", "calendar_columns", "formulas", "checks"),
)
"""The hints that require the method `safe` and the synthesizer `joint`, unless they are empty."""

PositiveInteger = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(gt=0, le=100)]
TrainingRowCount = Annotated[int, Field(ge=1000)]


class SeedConfig(StrictModel):
    seed: int | None = Field(None, ge=0, lt=2**63)

    def resolve_seed(self, default: int) -> int:
        return default if self.seed is None else self.seed


class InputConfig(StrictModel):
    subject: str | dict[str, str] = {}
    key_matching: Literal["exact", "normalized"] | None = None
    drop: list[str] = []
    method: Method = "safe"


class LogHints(StrictModel):
    """Overrides of what `derec detect` infers about one log. `Hints` documents the keys that models use."""

    display_name = "a table's hints"

    contextual: list[str] = []
    varying: list[str] = []
    kinds: dict[str, Kind] = {}
    time: str | None = None
    lookups: dict[str, str] | None = None
    inequalities: list[tuple[str, str]] | None = None
    aligned: dict[str, str] | None = None
    entity: str | None = None
    references: dict[str, str] | None = None
    derived: dict[str, str] | None = None
    dependencies: dict[str, tuple[str, str]] | None = None
    unique: list[Annotated[list[str], Field(min_length=1)]] | None = None
    null_rules: list[tuple[str, str]] | None = None
    period: str | None = None
    state_columns: list[str] | None = None
    intervals: list[tuple[str, str]] | None = None
    calendar_columns: list[str] | None = None
    formulas: dict[str, str] = {}
    """Column -> the Spark SQL expression over the row's other columns that computes it after sampling."""
    checks: list[str] = []
    """Spark SQL predicates over a row's columns that are false in no row."""

    @property
    def referenced_columns(self) -> list[str]:
        """The columns of this log that the hints name, except inside expressions."""
        groups = [
            *(self.contextual, self.varying, self.kinds, self.aligned, self.references, self.derived, self.formulas),
            *(self.state_columns, self.calendar_columns, filter(None, [self.time, self.entity])),
            *(self.lookups or {}).items(),
            *((column, *keys) for column, keys in (self.dependencies or {}).items()),
            *chain.from_iterable(filter(None, [self.inequalities, self.unique, self.null_rules, self.intervals])),
        ]
        return [column for group in groups for column in group or ()]

    def to_model_hints(self) -> Hints:
        return Hints(**self.model_dump(exclude={"contextual", "varying", "formulas", "checks"}))


class DetectConfig(StrictModel):
    threshold: float = Field(0.95, gt=0, le=1)
    hints: dict[str, LogHints] = {}

    def reject_hints(self, keys: Collection[str], reason: str) -> None:
        """Raise InputError with `reason` if a log has a non-empty hint among `keys`."""
        for (name, hints), key in product(self.hints.items(), keys):
            if getattr(hints, key):
                raise InputError(f"The hint `{key}` of log {name} cannot be honored {reason}, or remove the hint.")


class SplitConfig(StrictModel):
    holdout_percent: int | None = Field(None, ge=1, le=MAX_HOLDOUT_PERCENT)
    training_rows: TrainingRowCount | None = None


class SubgroupConfig(StrictModel):
    subgroup: str | None = None
    largest: PositiveInteger | None = None

    @model_validator(mode="after")
    def _validate_largest_has_subgroup(self) -> Self:
        if self.largest and not self.subgroup:
            raise InputError("--largest selects among subgroups. Name their column with --subgroup NAME.COLUMN.")
        return self


class TrainingConfig(StrictModel):
    synthesizers: list[str] = Field(["joint"], min_length=1)
    preset: Preset | None = None
    steps: PositiveInteger | None = None

    @field_validator("synthesizers")
    @classmethod
    def _validate_synthesizers(cls, names: list[str]) -> list[str]:
        validate_synthesizers(names)
        return list(dict.fromkeys(names))


class SamplingConfig(StrictModel):
    subjects: PositiveInteger | None = None
    temperature: Temperature = 1.0


class DeviceConfig(StrictModel):
    device: Literal["auto", "cpu"] = "auto"
    tasks_per_gpu: PositiveInteger = 1


class HandbackConfig(StrictModel):
    folds: int | None = Field(None, ge=2, le=20)
    target: str | None = None


class SingleTableConfig(StrictModel):
    preset: Preset | None = None
    steps: PositiveInteger | None = None
    training_rows: TrainingRowCount | None = None
    temperature: Temperature = 1.0


class CsvConfig(StrictModel):
    """Options of the CSV reader. Each is one value for all tables, or a value by table name."""

    display_name = "csv"

    delimiter: str | dict[str, str] | None = None
    encoding: str | dict[str, str] | None = None
    decimal: str | dict[str, str] | None = None
    date_order: str | dict[str, str] | None = None
    max_year: int | dict[str, int] | None = None
    header_line: int | dict[str, int] | None = None
    null_text: str | dict[str, str] | None = None
    types: dict[str, str] = {}
    """The Spark type for each NAME.COLUMN."""

    def get_table_options(self, table_name: str) -> CsvOptions:
        options = {key: get_table_value(value, table_name) for key, value in self if key != "types"}
        types = {
            column.partition(".")[2]: data_type
            for column, data_type in self.types.items()
            if column.partition(".")[0] == table_name
        }
        specified = {key: value for key, value in options.items() if value is not None}
        return CsvOptions(table_name=table_name, types=types, **specified)


class ReadConfig(StrictModel):
    tables: dict[str, str] = {}
    """The location of each table, by name."""
    csv: CsvConfig = Field(default_factory=CsvConfig)

    @model_validator(mode="after")
    def _validate_csv_options(self) -> Self:
        table_names = [key for name, value in self.csv if name != "types" and isinstance(value, dict) for key in value]
        for name in [*table_names, *(column.partition(".")[0] for column in self.csv.types)]:
            if name not in self.tables:
                raise InputError(f"A CSV option names the unknown table {name!r}. {suggest_name(name, self.tables)}")
        for name in self.tables:
            self.csv.get_table_options(name)  # Rejects an invalid value before Spark starts.
        return self


class OutputConfig(StrictModel):
    out: str | None = None
    files: str | None = None
    format: OutputFormat = "delta"
    overwrite: bool = False


def get_table_value(option: Any, table_name: str) -> Any:
    """Return the value for `table_name` of an `option` that is either one value or a mapping by table name."""
    return option.get(table_name) if isinstance(option, Mapping) else option


def check_table_names(names: Collection[str]) -> None:
    if len(names) < 2:
        raise InputError("Give two or more tables, each as NAME=LOCATION.")
    for name in names:
        if not re.fullmatch(r"[^\W_]+([_-][^\W_]+)*", name):
            raise InputError(f"{name!r} cannot name a table or a directory. Use letters and digits, joined by _ or -.")
    if len({name.casefold() for name in names}) < len(names):
        raise InputError("Two table names differ only in letter case. Rename one.")
