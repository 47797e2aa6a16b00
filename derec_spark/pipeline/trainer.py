"""Running the training tasks of the synthetic logs and of the hand-backs with one set of options."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from pyspark.sql import DataFrame

from derec_spark.config.sections import TrainingConfig
from derec_spark.pipeline.context import RunContext
from derec_spark.runtime.devices import DeviceAllocation
from derec_spark.runtime.training_tasks import TrainingResult, TrainingTask, run_training_tasks
from derec_spark.subjects.splits import derive_seed
from derec_spark.synthesizers.options import TrainingOptions

_SEED_SALT = "train {}"  # Hashed into the seed: any change gives other rows.


@dataclass(frozen=True)
class ModelTrainer:
    context: RunContext
    config: TrainingConfig
    devices: DeviceAllocation
    settings_fingerprint: str
    """A staged model is reused only by a run with the same fingerprint, seed, data and release."""

    def build_options(self, synthesizer: str, salt: str) -> TrainingOptions:
        """Return the options for one model, with a seed that is independent for each `salt`."""
        return TrainingOptions(
            synthesizer=synthesizer,
            seed=derive_seed(self.context.splitter.seed, _SEED_SALT.format(salt)),
            steps=self.config.steps,
            preset=self.config.preset,
            independent_logs=self.context.method == "paper",
            hints=self.context.hints,
        )

    def run_tasks(self, rows: DataFrame, tasks: Sequence[TrainingTask]) -> list[TrainingResult]:
        context = self.context
        data_fingerprint = [
            (log.schema.json(), context.subject_counts.count_rows(name), context.detections[name].digest)
            for name, log in context.logs.items()
        ]
        fingerprint = (
            f"{version('derec-simpro')} {context.splitter.seed} {self.settings_fingerprint} {data_fingerprint}"
        )
        return run_training_tasks(rows, tasks, self.devices, context.staging_area.model_directory, fingerprint)
