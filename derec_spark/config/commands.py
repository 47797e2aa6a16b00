"""The settings that each command accepts.

A `...Settings` class has the keywords of a Python function. A `...Command` class adds the input and output locations
that the command line needs. Only `api`, `cli` and `pipeline.workflows` use these classes. Other code takes one section.
"""

from typing import Self

from pydantic import model_validator

from derec_spark.config.csv_options import OutputFormat
from derec_spark.config.sections import (
    RELATIONAL_HINTS,
    DetectConfig,
    DeviceConfig,
    HandbackConfig,
    InputConfig,
    OutputConfig,
    PositiveInteger,
    ReadConfig,
    SamplingConfig,
    SeedConfig,
    SingleTableConfig,
    SplitConfig,
    SubgroupConfig,
    Temperature,
    TrainingConfig,
)


class DetectSettings(SeedConfig, SplitConfig, DetectConfig, InputConfig):
    display_name = "`detect`"

    @model_validator(mode="after")
    def _validate_hints_for_method(self) -> Self:
        if self.method == "paper":
            self.reject_hints(["aligned", *RELATIONAL_HINTS], "with --method paper. Use --method safe")
        return self


class AuditSettings(SeedConfig, SubgroupConfig, InputConfig):
    display_name = "`audit`"


class SynthesizeSettings(DeviceConfig, SamplingConfig, TrainingConfig, SubgroupConfig, DetectSettings):
    display_name = "`synthesize`"

    @model_validator(mode="after")
    def _validate_hints_for_synthesizers(self) -> Self:
        for index, name in enumerate(self.synthesizers):
            if name != "joint":
                # Only the first synthesizer's rows are released, so `run` can compare others with a constrained joint.
                released_hints = ["lookups", "inequalities", "aligned"] if index == 0 else []
                self.reject_hints([*released_hints, *RELATIONAL_HINTS], f"by the synthesizer {name}. Use joint")
        return self

    def dump_training_settings(self) -> str:
        """Return, as JSON, the settings that must be unchanged for a rerun to reuse staged models."""
        sections = InputConfig, DetectConfig, SplitConfig, SubgroupConfig
        keys = {"preset", "steps", "device", "folds"}.union(*(section.model_fields for section in sections))
        return self.model_dump_json(include=keys, exclude_none=True)


class RunSettings(HandbackConfig, SynthesizeSettings):
    display_name = "`run`"


class SampleSettings(SeedConfig, DeviceConfig):
    display_name = "`sample`"

    subjects: PositiveInteger | None = None
    temperature: Temperature | None = None
    """Defaults to the temperature at which the models passed the gate."""


class SingleTableSettings(SeedConfig, DeviceConfig, SingleTableConfig):
    display_name = "a single table"


class DetectCommand(DetectSettings, ReadConfig):
    pass


class AuditCommand(AuditSettings, OutputConfig, ReadConfig):
    synthetic: dict[str, str] = {}
    """The directory of each synthesizer's tables, by the synthesizer's name."""
    holdout: str | None = None


class SynthesizeCommand(SynthesizeSettings, OutputConfig, ReadConfig):
    pass


class RunCommand(RunSettings, OutputConfig, ReadConfig):
    pass


class SampleCommand(SampleSettings, OutputConfig):
    models: str


class ImputeCommand(SingleTableSettings, ReadConfig):
    drop: list[str] = []
    out: str
    format: OutputFormat | None = None
    """Defaults to the format that the extension of `out` denotes, or else to Delta."""
    overwrite: bool = False


CONFIG_FILE_KEYS = frozenset().union(
    *(command.model_fields for command in (AuditCommand, RunCommand, SampleCommand, ImputeCommand))
)
"""The keys of all commands, which may share one configuration file."""
