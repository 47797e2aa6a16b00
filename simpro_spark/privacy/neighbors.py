"""Finds each query's two nearest subjects in a reference set, per view: all logs together, then each log."""

from dataclasses import dataclass, fields
from functools import reduce

import numpy as np

_REFERENCE_CHUNK_SIZE = 256


@dataclass(frozen=True)
class SubjectVectors:
    keys: np.ndarray
    vectors: np.ndarray
    """Shape (subjects, logs, dimensions)."""

    def __getitem__(self, selection: np.ndarray | slice) -> "SubjectVectors":
        return SubjectVectors(self.keys[selection], self.vectors[selection])

    @staticmethod
    def from_parts(parts: list["SubjectVectors"]) -> "SubjectVectors":
        subjects = SubjectVectors(np.concatenate([p.keys for p in parts]), np.concatenate([p.vectors for p in parts]))
        return subjects[np.argsort(subjects.keys)]

    @property
    def presence_mask(self) -> np.ndarray:
        """Shape (views, subjects): whether the subject has rows in the view."""
        has_rows = np.asarray(self.vectors.any(axis=2)).T
        return np.vstack([has_rows.any(axis=0), has_rows])[: count_views(len(has_rows))]


@dataclass(frozen=True)
class NearestNeighbors:
    """Arrays of shape (views, queries). A distance is infinite if the reference set has no such subject."""

    first_distances: np.ndarray
    second_distances: np.ndarray
    nearest_keys: np.ndarray
    """The key of the nearest subject."""
    same_key_distances: np.ndarray
    """The distance to the reference subject with the query's key, which the other fields exclude."""

    def merge_neighbors(self, other: "NearestNeighbors") -> "NearestNeighbors":
        is_other_nearer = (other.first_distances < self.first_distances) | (
            (other.first_distances == self.first_distances) & (other.nearest_keys < self.nearest_keys)
        )
        second_distances = np.minimum(
            np.maximum(self.first_distances, other.first_distances),
            np.minimum(self.second_distances, other.second_distances),
        )
        first_distances = np.minimum(self.first_distances, other.first_distances)
        same_key_distances = np.minimum(self.same_key_distances, other.same_key_distances)
        return NearestNeighbors(
            first_distances,
            second_distances,
            np.where(is_other_nearer, other.nearest_keys, self.nearest_keys),
            same_key_distances,
        )


def count_views(log_count: int) -> int:
    return 1 if log_count == 1 else log_count + 1


class Queries:
    """The subjects whose nearest neighbors are searched, sorted by key."""

    def __init__(self, subjects: SubjectVectors) -> None:
        self.subjects = subjects
        vectors = subjects.vectors.transpose(1, 0, 2).astype(np.float32)
        # With two extra dimensions, one matrix product computes |x|^2 / 2 + |y|^2 / 2 - x.y.
        self._augmented_vectors = np.concatenate([-vectors, *_build_norm_columns(vectors)], axis=2)

    def find_nearest(self, reference_set: SubjectVectors, *, has_shared_keys: bool) -> NearestNeighbors:
        """Search `reference_set`. If `has_shared_keys`, equal keys in it and in the queries denote the same subject."""
        chunks = (
            reference_set[start : start + _REFERENCE_CHUNK_SIZE]
            for start in range(0, len(reference_set.keys), _REFERENCE_CHUNK_SIZE)
        )
        return reduce(
            NearestNeighbors.merge_neighbors, (self._find_nearest_in_chunk(chunk, has_shared_keys) for chunk in chunks)
        )

    def _find_nearest_in_chunk(self, reference_set: SubjectVectors, has_shared_keys: bool) -> NearestNeighbors:
        vectors = reference_set.vectors.transpose(1, 0, 2).astype(np.float32)
        augmented_vectors = np.concatenate([vectors, *_build_norm_columns(vectors)[::-1]], axis=2)
        log_distances = list(self._augmented_vectors @ augmented_vectors.transpose(0, 2, 1))
        keys = self.subjects.keys
        _, query_indices, reference_indices = np.intersect1d(
            keys, reference_set.keys if has_shared_keys else reference_set.keys[:0], return_indices=True
        )
        all_indices, view_neighbors = np.arange(len(keys)), []
        for distances, is_present in zip(
            [reduce(np.add, log_distances), *log_distances], reference_set.presence_mask, strict=False
        ):
            distances[:, ~is_present] = np.inf
            same_key_distances = np.full(len(keys), np.inf, np.float32)
            same_key_distances[query_indices] = distances[query_indices, reference_indices]
            distances[query_indices, reference_indices] = np.inf
            nearest_indices = distances.argmin(axis=1)
            first_distances, distances[all_indices, nearest_indices] = distances[all_indices, nearest_indices], np.inf
            second_distances = distances[all_indices, distances.argmin(axis=1)]
            view_neighbors.append(
                NearestNeighbors(
                    _round_distances(first_distances),
                    _round_distances(second_distances),
                    reference_set.keys[nearest_indices],
                    _round_distances(same_key_distances),
                )
            )
        return NearestNeighbors(
            *(np.array([getattr(view, field.name) for view in view_neighbors]) for field in fields(NearestNeighbors))
        )


def _build_norm_columns(vectors: np.ndarray) -> list[np.ndarray]:
    half_squared_norms = (vectors**2).sum(axis=2, keepdims=True) / 2
    return [half_squared_norms, np.ones_like(half_squared_norms)]


def _round_distances(distances: np.ndarray) -> np.ndarray:
    """Round `distances` so that identical subjects tie despite floating-point error."""
    return np.round(distances, 3).clip(0)
