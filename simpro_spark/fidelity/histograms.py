"""Builds the report's histograms. Subjects have equal weight, and fractions of too few subjects are null."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from simpro_spark.data.identifiers import is_renumbered
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects
from simpro_spark.data.rows import NumericRows, SubjectSample
from simpro_spark.data.schema import REAL, AuditSchema, DatasetSizes
from simpro_spark.fidelity.axes import IDENTIFIER_AXIS, HistogramAxis, build_axis

MAX_MARGINAL_LEVELS = 9
MAX_PAIR_LEVELS = 5
MAX_CANDIDATE_CATEGORIES = 40
"""A pair's table shows the categories that differ most among this many of the most frequent ones."""

MARGINAL_COLUMNS = ["source", "column", "position", "level", "share"]
PAIR_COLUMNS = ["source", "given", "target", "given_position", "given_level", "position", "level", "share"]


def build_histogram_tables(
    schema: AuditSchema, sources: list[str], primary_index: int, pairs: list[tuple[str, str]], sample: SubjectSample
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return all datasets' marginal histograms, and those of `pairs` for the real and `primary_index` datasets."""
    builder = _HistogramBuilder(schema, sources, sample)
    marginal_rows = [row for name in schema.column_names for row in builder.iter_marginal_rows(name)]
    pair_rows = [row for given, target in pairs for row in builder.iter_pair_rows(given, target, primary_index)]
    return pd.DataFrame(marginal_rows, columns=MARGINAL_COLUMNS), pd.DataFrame(pair_rows, columns=PAIR_COLUMNS)


def build_row_count_histograms(schema: AuditSchema, sources: list[str], sizes: DatasetSizes) -> pd.DataFrame:
    """Return histograms of rows per subject in power-of-two bins. The outer bins are open to hide the real extremes."""
    rows = []
    for log_index, name in enumerate(schema.log_names):
        is_in_log = sizes.row_count_histogram[:, 1] == log_index
        dataset_indices, _, row_counts, subject_counts = sizes.row_count_histogram[is_in_log].T
        edges = np.append(1, 2 ** np.arange(48) + 1)
        cumulative_counts = np.array(
            [subject_counts[(dataset_indices == REAL) & (row_counts < edge)].sum() for edge in edges]
        )
        edges = edges[
            (cumulative_counts >= MIN_SUBJECTS) & (sizes.subject_counts[REAL] - cumulative_counts >= MIN_SUBJECTS)
        ]
        counts = np.zeros((len(sources), len(edges) + 1))
        np.add.at(counts, (dataset_indices, np.searchsorted(edges, row_counts, side="right")), subject_counts)
        level_names = [str(low) if high == low + 1 else f"{low} to {high - 1}" for low, high in pairwise([0, *edges])]
        level_names.append(f"from {edges[-1]}" if len(edges) else "(any number)")
        for source, fractions in zip(sources, _compute_protected_fractions(counts, counts), strict=True):
            rows += [
                (source, name, position, *cell)
                for position, cell in enumerate(zip(level_names, fractions, strict=True))
            ]
    return pd.DataFrame(rows, columns=MARGINAL_COLUMNS).rename(columns={"column": "log"})


class _HistogramBuilder:
    def __init__(self, schema: AuditSchema, sources: list[str], sample: SubjectSample) -> None:
        self._schema, self._sources, self._sample = schema, sources, sample
        self._subject_indices = [[rows.compute_subject_indices() for rows in dataset] for dataset in sample]

    def iter_marginal_rows(self, name: str) -> Iterator[tuple]:
        axis = self._build_axis(name, MAX_MARGINAL_LEVELS, MAX_MARGINAL_LEVELS)
        log_index, _ = self._schema.locate_column(name)
        level_count = axis.discretizer.level_count
        dataset_counts = [
            self._count_codes(dataset_index, log_index, self._encode_column(dataset_index, name, axis), level_count)
            for dataset_index in range(len(self._sources))
        ]
        weights, subject_counts = np.stack(dataset_counts, 1)
        displayed_levels = [level for level in axis.display_order if subject_counts[:, level].any()]
        for source, fractions in zip(self._sources, _compute_protected_fractions(weights, subject_counts), strict=True):
            yield from (
                (source, name, position, axis.level_names[level], fractions[level])
                for position, level in enumerate(displayed_levels)
            )

    def iter_pair_rows(self, given: str, target: str, primary_index: int) -> Iterator[tuple]:
        def count_pair(condition_axis: HistogramAxis, target_axis: HistogramAxis) -> np.ndarray:
            return np.stack(
                [
                    self._count_joint(dataset_index, given, condition_axis, target, target_axis)
                    for dataset_index in (REAL, primary_index)
                ],
                1,
            )

        condition_axis, target_axis = (
            self._build_axis(name, MAX_PAIR_LEVELS, MAX_CANDIDATE_CATEGORIES) for name in (given, target)
        )
        weights, subject_counts = count_pair(condition_axis, target_axis)
        real, synthetic = np.nan_to_num(_compute_protected_fractions(weights, subject_counts))
        differences = np.abs(real - synthetic) * weights[REAL].sum(axis=1, keepdims=True)
        condition_axis = condition_axis.select_top_categories(differences.sum(axis=1), MAX_PAIR_LEVELS)
        target_axis = target_axis.select_top_categories(differences.sum(axis=0), MAX_PAIR_LEVELS)
        weights, subject_counts = count_pair(condition_axis, target_axis)
        conditions = [level for level in condition_axis.display_order if subject_counts[:, level].max() >= MIN_SUBJECTS]
        displayed_levels = [
            level for level in target_axis.display_order if subject_counts[:, :, level].max() >= MIN_SUBJECTS
        ]
        for source, fractions in zip(
            (self._sources[REAL], self._sources[primary_index]),
            _compute_protected_fractions(weights, subject_counts),
            strict=True,
        ):
            for condition_position, condition in enumerate(conditions):
                for position, level in enumerate(displayed_levels):
                    level_fields = (
                        condition_position,
                        condition_axis.level_names[condition],
                        position,
                        target_axis.level_names[level],
                    )
                    yield source, given, target, *level_fields, fractions[condition, level]

    def _build_axis(self, name: str, max_numeric_levels: int, max_category_levels: int) -> HistogramAxis:
        log_index, column_index = self._schema.locate_column(name)
        columns, rows, category_texts = self._schema.columns[log_index], self._sample[REAL][log_index], None
        if is_renumbered(columns[column_index], column_index, [dataset[log_index] for dataset in self._sample]):
            return IDENTIFIER_AXIS
        if not columns[column_index].is_ordered:
            assert rows.category_texts is not None
            category_column_counts = np.cumsum([not column.is_ordered for column in columns])
            category_texts = rows.category_texts.take(
                np.arange(
                    category_column_counts[column_index] - 1, len(rows.category_texts), category_column_counts[-1]
                )
            )
        max_level_count = max_numeric_levels if category_texts is None else max_category_levels
        return build_axis(
            columns[column_index].value_type,
            rows.values[:, column_index],
            self._subject_indices[REAL][log_index],
            category_texts,
            max_level_count,
        )

    def _encode_column(self, dataset_index: int, name: str, axis: HistogramAxis) -> np.ndarray:
        log_index, column_index = self._schema.locate_column(name)
        return axis.discretizer.encode(self._sample[dataset_index][log_index].values[:, column_index])

    def _count_codes(self, dataset_index: int, log_index: int, codes: np.ndarray, level_count: int) -> np.ndarray:
        """Return two rows: the total weight of each code, and its number of distinct subjects."""
        subject_indices = self._subject_indices[dataset_index][log_index]
        return np.array(
            [
                np.bincount(codes, 1 / np.bincount(subject_indices)[subject_indices], level_count),
                count_distinct_subjects(codes, subject_indices, level_count),
            ]
        )

    def _count_joint(
        self, dataset_index: int, given: str, condition_axis: HistogramAxis, target: str, target_axis: HistogramAxis
    ) -> np.ndarray:
        log_indices = [self._schema.locate_column(name)[0] for name in (given, target)]
        codes = (
            self._encode_column(dataset_index, given, condition_axis),
            self._encode_column(dataset_index, target, target_axis),
        )
        shape = condition_axis.discretizer.level_count, target_axis.discretizer.level_count
        if log_indices[0] == log_indices[1]:
            return self._count_codes(
                dataset_index, log_indices[0], codes[0] * shape[1] + codes[1], shape[0] * shape[1]
            ).reshape(2, *shape)
        tables = [self._sample[dataset_index][log_index] for log_index in log_indices]
        shared_keys = np.intersect1d(tables[0].keys, tables[1].keys)
        first, second = (
            compute_subject_fractions(*parts, shared_keys) for parts in zip(tables, codes, shape, strict=True)
        )
        return np.array([first.T @ second, np.sign(first.T) @ np.sign(second)])


def compute_subject_fractions(
    rows: NumericRows, codes: np.ndarray, level_count: int, subject_keys: np.ndarray
) -> np.ndarray:
    """Return, for each of the sorted `subject_keys`, the fraction of its `rows` with each code."""
    row_mask = np.isin(rows.keys, subject_keys)
    cell_indices = np.searchsorted(subject_keys, rows.keys[row_mask]) * level_count + codes[row_mask]
    counts = np.bincount(cell_indices, minlength=len(subject_keys) * level_count).reshape(-1, level_count)
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _compute_protected_fractions(weights: np.ndarray, subject_counts: np.ndarray) -> np.ndarray:
    """Normalize `weights` along the last axis, with NaN where `subject_counts` is positive but below MIN_SUBJECTS.

    Synthetic fractions are suppressed too, since synthetic subjects can be copies of real ones.
    """
    totals = weights.sum(axis=-1, keepdims=True)
    return np.where(
        (subject_counts > 0) & (subject_counts < MIN_SUBJECTS), np.nan, weights / np.where(totals > 0, totals, 1)
    )
