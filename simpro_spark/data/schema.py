"""The metadata that all stages share: log names, columns and dataset sizes."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Literal

import numpy as np

from simpro_spark.errors import InputError

Method = Literal["safe", "paper"]

SUBJECT = "subject"
"""The internal name of every log's subject key column."""

REAL = 0
"""The index of the real dataset. A dataset is one set of logs: real, holdout or synthetic."""
HOLDOUT = 1
"""The index of the holdout dataset, if there is one."""

REAL_SOURCE, HOLDOUT_SOURCE = "real subjects", "held-out subjects"
"""The names of the real and holdout datasets in the audit's tables."""


class ValueType(StrEnum):
    NUMBER = "number"
    TIMESTAMP = "time"
    """Seconds since 1970."""
    CATEGORY = "label"
    """Any unordered type. It is encoded as a hash of its string form."""


@dataclass(frozen=True)
class AuditColumn:
    name: str
    """Qualified by the log name, as in "a.age"."""
    value_type: ValueType

    @property
    def is_ordered(self) -> bool:
        return self.value_type is not ValueType.CATEGORY


@dataclass(frozen=True)
class AuditSchema:
    log_names: list[str]
    columns: list[list[AuditColumn]]
    """Per log, without the subject column."""

    @property
    def column_counts(self) -> np.ndarray:
        return np.array([len(columns) for columns in self.columns])

    @property
    def column_names(self) -> list[str]:
        return [column.name for columns in self.columns for column in columns]

    def locate_column(self, name: str) -> tuple[int, int]:
        """Return (log_index, column_index) of the column `name`."""
        return self._column_indices[name]

    @cached_property
    def _column_indices(self) -> dict[str, tuple[int, int]]:
        return {
            column.name: (i, j) for i, log_columns in enumerate(self.columns) for j, column in enumerate(log_columns)
        }


@dataclass(frozen=True)
class DatasetSizes:
    row_count_histogram: np.ndarray
    """Rows of (dataset_index, log_index, rows_per_subject, subject_count). rows_per_subject can be 0."""
    dataset_count: int
    log_count: int

    @staticmethod
    def from_histogram(histogram: Iterable[tuple[int, ...]], dataset_count: int, schema: AuditSchema) -> "DatasetSizes":
        sizes = DatasetSizes(np.array(sorted(histogram), np.int64).reshape(-1, 4), dataset_count, len(schema.log_names))
        if empty_logs := [
            name for name, row_count in zip(schema.log_names, sizes.row_counts[REAL], strict=True) if not row_count
        ]:
            raise InputError(
                f"Table {empty_logs[0]} has no rows with a subject. Check its location and its subject column."
            )
        return sizes

    @property
    def row_counts(self) -> np.ndarray:
        """Shape (dataset_count, log_count)."""
        dataset_indices, log_indices, rows_per_subject, subject_counts = self.row_count_histogram.T
        return self._sum_by_dataset_and_log(dataset_indices, log_indices, rows_per_subject * subject_counts)

    @property
    def subject_counts(self) -> np.ndarray:
        """Per dataset, the number of subjects with a row in any log."""
        dataset_indices, log_indices, _, subject_counts = self.row_count_histogram.T
        return self._sum_by_dataset_and_log(dataset_indices, log_indices, subject_counts)[:, 0]

    def _sum_by_dataset_and_log(
        self, dataset_indices: np.ndarray, log_indices: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        totals = np.zeros((self.dataset_count, self.log_count), np.int64)
        np.add.at(totals, (dataset_indices, log_indices), amounts)
        return totals
