"""Samples hand-backs: synthetic rows of each other log, keyed by the recipient's own subjects.

Each pair of logs has one model per fold and direction, trained on the pair's shared subjects in the other folds. A
subject's rows come from the model of its fold, conditioned only on the recipient's data about that subject. The
fraction of the recipient's subjects that get rows equals the real overlap, but a seeded hash selects them, so the
selection does not reveal membership in the other log. docs/privacy.md gives the privacy argument.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from derec_spark.config.registry import MIN_TRAINING_SUBJECTS, SYNTHESIZERS
from derec_spark.derec.connect import POSITION_COLUMN
from derec_spark.derec.stack import build_stacked_spark_schema, unstack_log
from derec_spark.io.key_matching import restore_keys
from derec_spark.io.schemas import drop_columns, get_unreadable_columns
from derec_spark.io.validation import restore_all_column_names
from derec_spark.pipeline.context import DEFAULT_FOLD_COUNT, MIN_FOLD_COUNT, RunContext, filter_logs
from derec_spark.pipeline.enforcement import sample_declared_rows
from derec_spark.pipeline.trainer import ModelTrainer
from derec_spark.runtime.sampling import compute_rows_per_chunk, compute_subjects_per_chunk, sample_conditional_rows
from derec_spark.runtime.training_tasks import TASK_COLUMN, StoredModel, TrainingMetadata, TrainingTask
from derec_spark.subjects.counts import HoldoutPolicy, SubjectCounts, SubjectSetSize, count_rows_per_subject
from derec_spark.subjects.splits import derive_seed
from derec_spark.subjects.subgroups import GROUP_COLUMN
from derec_spark.synthesizers.options import SamplingOptions
from simpro_spark.data.logs import SUBJECT, Tables
from simpro_spark.errors import InputError

HANDBACK_HOLDOUT_POLICY = HoldoutPolicy(default_percent=10, target_subject_count=300)
"""The hand-back gate has only holdout subjects as a baseline, so it needs more than the synthetic logs' gate does."""
RECIPIENT_ROWS_PER_FILE = 500_000
"""A hand-back table has one file per this many rows of the recipient's own log."""

# These strings are hashed into seeds: any change gives other rows.
_TRAINING_SALT = "{other_party} for {recipient}, fold {fold_number}"  # Also the task's name in run.json.
_SAMPLING_SALT = "sample {other_party} for {recipient}"
_RELEASE_SALT = "rows of {other_party} for {recipient}"
_CHUNK_SALT = "chunk"


@dataclass(frozen=True)
class FoldTrainingSet:
    """The subjects that train the models of one pair of logs for one fold."""

    log_pair: tuple[str, str]
    fold_index: int
    size: SubjectSetSize
    sampling_rate: float


@dataclass(frozen=True)
class HandbackTables:
    """The synthetic rows of one other log for one recipient."""

    released: DataFrame
    """The rows for the recipient, with keys in the recipient's original form."""
    audited: DataFrame
    """The same sample for all subjects that the gate compares, including those not selected for release."""


@dataclass(frozen=True)
class HandbackPlan:
    trainer: ModelTrainer
    temperature: float
    subject_counts: SubjectCounts
    """The run's counts, with the hand-back's own holdout."""
    fold_count: int
    synthesizer: str
    training_sets: Sequence[FoldTrainingSet]
    notes: Sequence[str]

    @property
    def context(self) -> RunContext:
        return self.trainer.context

    @staticmethod
    def from_trainer(
        trainer: ModelTrainer, temperature: float, fold_count: int | None, holdout_percent: int | None
    ) -> "HandbackPlan":
        """Choose the folds and their training subjects. None selects a default that depends on the data."""
        context, synthesizers = trainer.context, trainer.config.synthesizers
        subject_counts = context.subject_counts.apply_holdout(HANDBACK_HOLDOUT_POLICY, holdout_percent)
        fold_count = fold_count or _choose_fold_count(subject_counts, context.max_training_rows)
        conditional_synthesizers = [name for name in synthesizers if SYNTHESIZERS[name].is_conditional]
        if not conditional_synthesizers:
            note = f"Nothing is handed back: {', '.join(synthesizers)} cannot sample conditionally, as joint can."
            return HandbackPlan(trainer, temperature, subject_counts, fold_count, "", [], [note])
        training_sets, notes = [], []
        for log_pair in combinations(context.logs, 2):
            sizes = [
                subject_counts.compute_size(log_pair, excluded_fold=(fold_index, fold_count))
                for fold_index in range(fold_count)
            ]
            if min(size.trainable_count for size in sizes) >= MIN_TRAINING_SUBJECTS:
                training_sets += [
                    FoldTrainingSet(log_pair, fold_index, size, size.compute_sampling_rate(context.max_training_rows))
                    for fold_index, size in enumerate(sizes)
                ]
            else:
                shared_subject_count = subject_counts.compute_size(log_pair).subject_count
                notes.append(
                    f"Logs {' and '.join(log_pair)} share {shared_subject_count} subjects, "
                    "too few to protect in a hand-back."
                )
        if not training_sets:
            raise InputError(f"{' '.join(notes)} Give logs that share 50 or more, or use `derec synthesize`.")
        return HandbackPlan(
            trainer, temperature, subject_counts, fold_count, conditional_synthesizers[0], training_sets, notes
        )

    def train_and_sample(self) -> tuple[dict[str, dict[str, HandbackTables]], list[TrainingMetadata]]:
        """Return the hand-backs by recipient and other party, and the metadata of the trained models."""
        if not self.training_sets:
            return {}, []
        tasks = list(self._build_training_tasks())
        with self.context.staging_area.track_stage("train hand-back"):
            results = self.trainer.run_tasks(self._build_training_rows(), tasks)
        models: dict[tuple[str, str], list[StoredModel]] = {}
        for task, result in zip(tasks, results, strict=True):
            models.setdefault((task.stacked_schemas[0].name, task.stacked_schemas[1].name), []).append(result.model)
        handback_tables: dict[str, dict[str, HandbackTables]] = {}
        with self.context.staging_area.track_stage("hand back"):
            for (recipient, other_party), fold_models in models.items():
                tables = self._sample_tables(recipient, other_party, fold_models)
                handback_tables.setdefault(recipient, {})[other_party] = tables
        return handback_tables, [result.metadata for result in results]

    def get_train_and_holdout_tables(self) -> tuple[Tables, Tables]:
        """Return the real tables of the subjects that any model may have trained on, and those of the holdout."""
        splitter, keyed_logs = self.subject_counts.splitter, filter_logs(self.context.logs, f"{SUBJECT} IS NOT NULL")
        training_logs = filter_logs(keyed_logs, self._training_sample_sql)
        holdout_logs = filter_logs(keyed_logs, splitter.is_holdout_sql)
        return restore_all_column_names(training_logs), restore_all_column_names(holdout_logs)

    @property
    def _training_sample_sql(self) -> str:
        splitter = self.subject_counts.splitter
        max_sampling_rate = max(training_set.sampling_rate for training_set in self.training_sets)
        return splitter.build_training_filter_sql(splitter.compute_rank_limit(max_sampling_rate))

    @property
    def _fold_sql(self) -> str:
        return self.subject_counts.splitter.build_fold_sql(self.fold_count)

    def _build_training_tasks(self) -> Iterator[TrainingTask]:
        stacked_schemas = self.context.stacked_schemas
        for index, training_set in enumerate(self.training_sets):
            for recipient, other_party in (training_set.log_pair, training_set.log_pair[::-1]):
                salt = _TRAINING_SALT.format(
                    other_party=other_party, recipient=recipient, fold_number=training_set.fold_index + 1
                )
                # Detect ran on the whole other log, including this fold's subjects, so the task must repeat it.
                other_schema = replace(stacked_schemas[other_party], contextual_columns=None)
                yield TrainingTask(
                    display_name=salt,
                    group_index=index,
                    stacked_schemas=[stacked_schemas[recipient], other_schema],
                    options=replace(self.trainer.build_options(self.synthesizer, salt), is_for_handback=True),
                    sampled_logs=[other_party],
                    subject_count=training_set.size.subject_count,
                    row_count=round(training_set.sampling_rate * training_set.size.row_counts[other_schema.index]),
                )

    def _build_training_rows(self) -> DataFrame:
        """Return the stacked rows, once per training set that contains the subject, with its index as GROUP_COLUMN."""
        splitter, logs = self.subject_counts.splitter, filter_logs(self.context.logs, self._training_sample_sql)
        cases = []
        for index, training_set in enumerate(self.training_sets):
            log_indices = [self.context.stacked_schemas[name].index for name in training_set.log_pair]
            conditions = [
                *(f"n{log_index} > 0" for log_index in log_indices),
                f"{self._fold_sql} != {training_set.fold_index}",
                splitter.build_training_filter_sql(splitter.compute_rank_limit(training_set.sampling_rate)),
            ]
            cases.append(f"if({' AND '.join(conditions)}, {index}, NULL)")
        memberships = count_rows_per_subject(logs).selectExpr(
            SUBJECT, f"explode(array({', '.join(cases)})) AS `{GROUP_COLUMN}`"
        )
        return self.context.stack_logs(logs).join(memberships.dropna(), SUBJECT)

    def _sample_tables(self, recipient: str, other_party: str, models: Sequence[StoredModel]) -> HandbackTables:
        context, splitter, recipient_log = self.context, self.subject_counts.splitter, self.context.logs[recipient]
        stacked_schemas = context.stacked_schemas[recipient], context.stacked_schemas[other_party]
        chunks_per_fold = self._count_chunks_per_fold(recipient, other_party)
        chunk_sql = splitter.build_hash_bucket_sql(_CHUNK_SALT, chunks_per_fold)
        task_index = F.expr(f"int({self._fold_sql} + {len(models)} * {chunk_sql})")
        options = SamplingOptions(
            seed=derive_seed(splitter.seed, _SAMPLING_SALT.format(other_party=other_party, recipient=recipient)),
            temperature=self.temperature,
            chunk_count=len(models) * chunks_per_fold,
        )
        schema = self._build_output_schema(recipient, other_party)
        output_schema = build_stacked_spark_schema(
            recipient_log.rows.schema[SUBJECT].dataType, stacked_schemas[1:], {other_party: schema}
        )
        is_released_sql = self._build_release_filter_sql(recipient, other_party)
        is_audited_sql = f"({self._training_sample_sql} OR {splitter.is_holdout_sql})"
        condition_logs = filter_logs({recipient: recipient_log}, f"{is_released_sql} OR {is_audited_sql}")
        condition_rows = context.stack_logs(condition_logs).withColumn(TASK_COLUMN, task_index)
        devices = self.trainer.devices
        declarations = context.declarations.get(other_party)
        shared_size = self.subject_counts.compute_size([recipient, other_party])
        rows = sample_declared_rows(
            partial(sample_conditional_rows, condition_rows, models, stacked_schemas, output_schema, options, devices),
            [(stacked_schemas[1], declarations)] if declarations else [],
            [[model] for model in models] * chunks_per_fold,
            compute_subjects_per_chunk(shared_size, context.max_column_count),
            context.staging_area,
        )
        # The partitioning and order depend only on the recipient's keys, so they reveal nothing about the other log.
        file_count = -(-self.subject_counts.count_rows(recipient) // RECIPIENT_ROWS_PER_FILE)
        sorted_rows = (
            restore_keys(rows.where(is_released_sql), recipient_log)
            .repartition(file_count, SUBJECT)
            .sortWithinPartitions(SUBJECT, POSITION_COLUMN)
        )
        key = context.logs[other_party].key
        return HandbackTables(
            unstack_log(sorted_rows, stacked_schemas[1], key, schema),
            unstack_log(rows.where(is_audited_sql), stacked_schemas[1], key, schema),
        )

    def _build_release_filter_sql(self, recipient: str, other_party: str) -> str:
        """Return SQL that selects the subjects of `recipient` that get rows of `other_party`.

        A subject's probability is the overlap rate in the other folds, so its own membership cannot affect it.
        """
        subject_counts, probabilities = self.subject_counts, []
        for fold_index in range(self.fold_count):
            excluded_fold = fold_index, self.fold_count
            recipient_size = subject_counts.compute_size([recipient], excluded_fold=excluded_fold)
            shared_size = subject_counts.compute_size([recipient, other_party], excluded_fold=excluded_fold)
            probabilities.append(f"{shared_size.subject_count / recipient_size.subject_count}D")
        salt = _RELEASE_SALT.format(other_party=other_party, recipient=recipient)
        return subject_counts.splitter.build_bernoulli_sql(salt, f"array({', '.join(probabilities)})[{self._fold_sql}]")

    def _count_chunks_per_fold(self, recipient: str, other_party: str) -> int:
        """Return the number of sampling tasks per fold, from the estimated number of condition and output rows."""
        subject_counts, stacked_schemas = self.subject_counts, self.context.stacked_schemas
        recipient_size = subject_counts.compute_size([recipient])
        shared_size = subject_counts.compute_size([recipient, other_party])
        recipient_row_count = recipient_size.row_counts[stacked_schemas[recipient].index]
        condition_row_count = recipient_row_count * shared_size.subject_count // recipient_size.subject_count
        row_count = condition_row_count + shared_size.row_counts[stacked_schemas[other_party].index]
        rows_per_chunk = compute_rows_per_chunk(row_count, shared_size.subject_count, self.context.max_column_count)
        return -(-row_count // (rows_per_chunk * self.fold_count))

    def _build_output_schema(self, recipient: str, other_party: str) -> StructType:
        """Return the schema of `other_party` without metadata, and with the key type of `recipient` for joins."""
        recipient_log, other_log = self.context.logs[recipient], self.context.logs[other_party]
        key_type = recipient_log.schema[recipient_log.key].dataType
        fields = [
            StructField(field.name, key_type if field.name == other_log.key else field.dataType, field.nullable)
            for field in other_log.schema
        ]
        return StructType(fields)


def get_released_tables(party_tables: Mapping[str, HandbackTables]) -> Tables:
    return {name: tables.released for name, tables in party_tables.items()}


def build_party_tables(
    recipient: str, real_table: DataFrame, handback_tables: Mapping[str, HandbackTables]
) -> tuple[Tables, list[str]]:
    """Return the tables of `parties/<recipient>`, and a note for each column of `real_table` that they omit."""
    unreadable_names = get_unreadable_columns(real_table.schema)
    notes = [f"parties/{recipient}/{recipient} lacks {name!r}, which Spark cannot read." for name in unreadable_names]
    readable_table = drop_columns(recipient, real_table, unreadable_names)
    return {recipient: readable_table, **get_released_tables(handback_tables)}, notes


def _choose_fold_count(subject_counts: SubjectCounts, max_training_rows: int) -> int:
    """Return MIN_FOLD_COUNT if half of every pair's subjects already exceed `max_training_rows`.

    In that case another fold would add models without giving any of them more training data.
    """
    half_sizes = (
        subject_counts.compute_size(log_pair, excluded_fold=(0, MIN_FOLD_COUNT))
        for log_pair in combinations(subject_counts.log_names, 2)
    )
    is_subsampled = all(size.compute_sampling_rate(max_training_rows) < 1 for size in half_sizes)
    return MIN_FOLD_COUNT if is_subsampled else DEFAULT_FOLD_COUNT
