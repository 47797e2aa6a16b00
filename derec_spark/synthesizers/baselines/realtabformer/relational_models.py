"""Fits and samples the REaLTabFormer models of a parent table and its child tables.

A subject's rows that exceed the token limit are split into windows, so that no subject is dropped.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from derec_spark.encoding.log import EncodedTable, get_subject_indices
from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.isolation import isolate_global_state
from derec_spark.synthesizers.baselines.realtabformer import adapter
from derec_spark.synthesizers.baselines.vocabulary import LevelVocabulary, impute_hot_deck
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights


@dataclass(frozen=True)
class ParentTrainingTable:
    sub_columns: list[SubColumn]
    quantized_values: np.ndarray
    is_missing: np.ndarray
    subject_indices: np.ndarray
    """The subject index of each row, which links the row to that subject's child rows."""


@dataclass(frozen=True)
class RowWindows:
    """Ranges of consecutive child rows, each within the rows of one parent row."""

    parent_indices: np.ndarray
    offsets: np.ndarray
    row_counts: np.ndarray

    @staticmethod
    def from_row_counts(row_counts: np.ndarray, max_rows: int) -> "RowWindows":
        """Split the `row_counts[i]` child rows of each parent row i into windows of at most `max_rows`."""
        window_counts = -(-row_counts // max_rows)
        parent_indices, offsets = get_subject_indices(window_counts), _get_offsets_within_runs(window_counts) * max_rows
        return RowWindows(parent_indices, offsets, np.minimum(row_counts[parent_indices] - offsets, max_rows))

    def select_windows(self, indices: np.ndarray) -> "RowWindows":
        return RowWindows(self.parent_indices[indices], self.offsets[indices], self.row_counts[indices])

    def get_row_indices(self, start_indices: np.ndarray) -> np.ndarray:
        """Return the child row indices of all windows. `start_indices` has each parent row's first child index."""
        window_start_indices = start_indices[self.parent_indices] + self.offsets
        return np.repeat(window_start_indices, self.row_counts) + _get_offsets_within_runs(self.row_counts)


@dataclass(frozen=True)
class ChildModelMetadata:
    vocabulary: LevelVocabulary
    window_size: int
    """The largest row count of a training window, or 0 if the child has no rows or no varying column to model."""
    is_windowed: bool
    """Whether any subject has more than `window_size` rows."""


@dataclass(frozen=True)
class RelationalModels:
    parent_vocabulary: LevelVocabulary
    children: dict[str, ChildModelMetadata]

    @staticmethod
    def fit(
        parent: ParentTrainingTable,
        children: Mapping[str, EncodedTable],
        row_counts: Mapping[str, np.ndarray],
        options: TrainingOptions,
    ) -> tuple["RelationalModels", Weights]:
        """Fit a model of `parent` and one of each of `children`. `row_counts` limits each subject's training rows."""
        rng = np.random.default_rng(options.seed)
        vocabulary = LevelVocabulary.fit(parent.sub_columns, parent.quantized_values, parent.is_missing)
        parent_codes = vocabulary.encode(parent.sub_columns, parent.quantized_values, parent.is_missing)
        parent_codes = _ensure_one_column(impute_hot_deck(parent_codes, rng))
        with TemporaryDirectory(prefix="derec-") as temp_directory, isolate_global_state(rng, options.device):
            directory, child_metadata = Path(temp_directory), {}
            example_indices = _subsample_examples(len(parent_codes), options, rng)
            model = adapter.fit_parent(parent_codes[example_indices], directory / "fit", options, rng)
            weights = adapter.export_model(model, adapter.PARENT_MODEL_NAME)
            parent_directory = adapter.write_model_directory(weights, adapter.PARENT_MODEL_NAME, directory / "parent")
            for i, (name, table) in enumerate(children.items()):
                child_vocabulary, child_codes = _fit_and_encode(table)
                child_row_counts = np.minimum(row_counts[name], table.row_counts)[parent.subject_indices]
                max_window_size = adapter.get_window_size(child_codes.shape[1], options.resolved_preset)
                windows = RowWindows.from_row_counts(child_row_counts, max_window_size)
                windows = windows.select_windows(_subsample_examples(len(windows.parent_indices), options, rng))
                window_size = int(windows.row_counts.max(initial=0)) if child_codes.size else 0
                child_metadata[name] = ChildModelMetadata(
                    child_vocabulary, window_size, is_windowed=bool(0 < window_size < child_row_counts.max())
                )
                if window_size:
                    child_codes = child_codes[windows.get_row_indices(table.start_indices[parent.subject_indices])]
                    model = adapter.fit_child(
                        parent_directory,
                        parent_codes[windows.parent_indices],
                        child_codes,
                        windows.row_counts,
                        directory / str(i),
                        options,
                        rng,
                    )
                    weights |= adapter.export_model(model, f"child/{name}")
        return RelationalModels(vocabulary, child_metadata), weights

    @property
    def notes(self) -> list[str]:
        return [
            f"Each subject's rows in {name} were split into windows of at most {child.window_size} rows, "
            "each sampled conditional on the parent only."
            for name, child in self.children.items()
            if child.is_windowed
        ]

    def sample_parent(
        self,
        sub_columns: list[SubColumn],
        weights: Weights,
        row_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample `row_count` parent rows, and return their quantized values and their codes for `sample_child`."""
        column_count = len(self.parent_vocabulary.code_counts)
        codes = _ensure_one_column(np.zeros((row_count, column_count), np.int64))
        if row_count and column_count:
            with TemporaryDirectory(prefix="derec-") as temp_directory, isolate_global_state(rng, options.device):
                model = adapter.load_model(weights, adapter.PARENT_MODEL_NAME, Path(temp_directory, "model"))
                codes = adapter.sample_parent(model, row_count, options)
        return self.parent_vocabulary.decode(sub_columns, codes[:, :column_count], rng), codes

    def sample_child(
        self,
        name: str,
        sub_columns: list[SubColumn],
        weights: Weights,
        parent_codes: np.ndarray,
        row_counts: np.ndarray,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Sample the quantized values of child `name`, with `row_counts[i]` rows for row i of `parent_codes`."""
        child = self.children[name]
        codes = np.zeros((row_counts.sum(), len(child.vocabulary.code_counts)), np.int64)
        if child.window_size and codes.size:
            windows = RowWindows.from_row_counts(row_counts, child.window_size)
            with TemporaryDirectory(prefix="derec-") as temp_directory, isolate_global_state(rng, options.device):
                model = adapter.load_model(weights, f"child/{name}", Path(temp_directory, "model"))
                codes = adapter.sample_child(model, parent_codes[windows.parent_indices], windows.row_counts, options)
        return child.vocabulary.decode(sub_columns, codes, rng)


def _fit_and_encode(table: EncodedTable) -> tuple[LevelVocabulary, np.ndarray]:
    is_missing = np.zeros(table.quantized_values.shape, bool)
    vocabulary = LevelVocabulary.fit(table.sub_columns, table.quantized_values, is_missing)
    return vocabulary, vocabulary.encode(table.sub_columns, table.quantized_values, is_missing)


def _ensure_one_column(codes: np.ndarray) -> np.ndarray:
    """Return `codes`, or one constant column if it has none, because the child models' encoder requires a column."""
    return codes if codes.shape[1] else np.zeros((len(codes), 1), np.int64)


def _subsample_examples(example_count: int, options: TrainingOptions, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(example_count, min(example_count, adapter.get_max_examples(options)), replace=False))


def _get_offsets_within_runs(run_lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of range(n) for each n in `run_lengths`."""
    return np.arange(run_lengths.sum()) - np.repeat(np.cumsum(run_lengths) - run_lengths, run_lengths)
