"""Finds subjects and rows that are exactly equal, by their fingerprints."""

from operator import add
from typing import NamedTuple

import numpy as np

from simpro_spark.data.rows import mix_bits


class Fingerprints(NamedTuple):
    """The fingerprints of one dataset's subjects or rows, with their subject keys."""

    hashes: np.ndarray
    keys: np.ndarray

    @staticmethod
    def from_parts(parts: list["Fingerprints"]) -> "Fingerprints":
        return Fingerprints(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def keyed_hashes(self) -> np.ndarray:
        """A hash of each (fingerprint, key) pair."""
        return mix_bits(self.hashes) ^ self.keys.view(np.uint64)

    def select_entries(self, selection: np.ndarray) -> "Fingerprints":
        return Fingerprints(self.hashes[selection], self.keys[selection])

    def exclude_same_key_matches(self, *real: "Fingerprints") -> "Fingerprints":
        """Return the entries whose (fingerprint, key) pair is in none of `real`."""
        return self.select_entries(~np.isin(self.keyed_hashes, Fingerprints.from_parts(list(real)).keyed_hashes))


class ExactMatchCounts(NamedTuple):
    """Counts of subjects with identical rows. A real subject is unique if no other real subject equals it."""

    training: int
    holdout: int
    synthetic: int
    unique_training: int
    unique_holdout: int
    copied_training: int
    """Unique training subjects that equal a synthetic subject."""
    copied_holdout: int
    real_duplicates: int
    synthetic_duplicates: int
    """Fingerprints that repeat in the synthetic dataset and belong to no unique real subject."""
    holdout_overlap: int
    """Subjects with the same key and rows in both the holdout and the training dataset."""

    @staticmethod
    def from_fingerprints(training: Fingerprints, holdout: Fingerprints, synthetic: Fingerprints) -> "ExactMatchCounts":
        real_hashes, subject_counts = np.unique(np.concatenate([training.hashes, holdout.hashes]), return_counts=True)
        synthetic_hashes, synthetic_counts = np.unique(synthetic.hashes, return_counts=True)
        unique_hashes = [
            real.hashes[subject_counts[np.searchsorted(real_hashes, real.hashes)] == 1] for real in (training, holdout)
        ]
        duplicated_holdout = holdout.select_entries(subject_counts[np.searchsorted(real_hashes, holdout.hashes)] == 2)
        counts = (
            *(len(dataset.hashes) for dataset in (training, holdout, synthetic)),
            *map(len, unique_hashes),
            *(int(np.isin(real, synthetic_hashes).sum()) for real in unique_hashes),
            int((subject_counts == 2).sum()),
            int((~np.isin(synthetic_hashes[synthetic_counts > 1], real_hashes[subject_counts == 1])).sum()),
            int(np.isin(duplicated_holdout.keyed_hashes, training.keyed_hashes).sum()),
        )
        return ExactMatchCounts(*counts)

    def add_counts(self, other: "ExactMatchCounts") -> "ExactMatchCounts":
        return ExactMatchCounts(*map(add, self, other))


def compute_copied_row_fractions(
    training: Fingerprints, holdout: Fingerprints, synthetic: Fingerprints
) -> list[np.ndarray]:
    """Return, per subject of `training` and of `holdout`, the fraction of its unique rows that are in `synthetic`.

    A row is unique if exactly one real subject has it.
    """
    datasets = [
        dataset.select_entries(np.unique(dataset.keyed_hashes, return_index=True)[1]) for dataset in (training, holdout)
    ]
    row_hashes, subject_counts = np.unique(Fingerprints.from_parts(datasets).hashes, return_counts=True)
    fractions = []
    for dataset in datasets:
        unique_rows = dataset.select_entries(subject_counts[np.searchsorted(row_hashes, dataset.hashes)] == 1)
        subject_indices = np.unique(unique_rows.keys, return_inverse=True)[1]
        fractions.append(
            np.bincount(subject_indices, np.isin(unique_rows.hashes, synthetic.hashes)) / np.bincount(subject_indices)
        )
    return fractions
