"""Generates text identifiers from character patterns."""

import math
import string
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from derec_spark.encoding.columns.base import DecodeContext
from derec_spark.encoding.columns.conversions import is_binary_type
from derec_spark.encoding.columns.id_generators.collision_filter import (
    BUCKETS_PER_FREE_BUCKET,
    MIN_CANDIDATES_PER_ID,
    CollisionFilter,
    compute_checksums,
)
from derec_spark.encoding.columns.id_generators.patterns import CharacterPattern, fit_patterns
from derec_spark.encoding.columns.value_counts import ValueCounts

COLLISION_FREE_CAPACITY = 10**17
"""The pattern capacity from which two overlapping patterns are unlikely to generate the same text."""
MAX_SERIAL = 2**62
"""Keeps serial numbers within int64."""
BATCH_SIZE = 1 << 14
MAX_EMPTY_BATCHES = 8
"""The patterns are widened after this many consecutive batches without a usable candidate."""


@dataclass(frozen=True, kw_only=True)
class PatternIdGenerator:
    generator_type: Literal["look"] = "look"
    patterns: list[CharacterPattern]
    collision_filter: CollisionFilter | None
    """None if the patterns allow so many texts that a collision with a real value is negligibly likely."""

    @staticmethod
    def fit(value_counts: ValueCounts) -> "PatternIdGenerator":
        limited_counts = value_counts.limit_rows()
        patterns = [
            _widen_pattern(pattern, 2 * len(limited_counts) + 8 * MIN_CANDIDATES_PER_ID)
            for pattern in fit_patterns(limited_counts)
        ]
        is_collision_free = min(map(_compute_capacity, patterns)) >= COLLISION_FREE_CAPACITY**2
        collision_filter = (
            None
            if is_collision_free
            else CollisionFilter.from_values(compute_checksums(value_counts.distinct_values.to_pylist()))
        )
        return PatternIdGenerator(patterns=patterns, collision_filter=collision_filter)

    def generate_ids(self, count: int, context: DecodeContext, is_unique: bool) -> list[str]:
        """Return `count` texts that are not real values. With `is_unique`, they are distinct across all chunks."""
        patterns, chunk_count = self.patterns, context.chunk_count if is_unique else 1
        if is_unique and chunk_count > 1:
            patterns = [pattern for pattern in patterns if _compute_capacity(pattern) >= COLLISION_FREE_CAPACITY] or [
                max(patterns, key=_compute_capacity)
            ]
        if is_unique:
            patterns = [
                _widen_pattern(pattern, MIN_CANDIDATES_PER_ID * chunk_count * (count + 8)) for pattern in patterns
            ]
        generated_ids: list[str] = []
        seen_ids: set[str] = set()
        empty_batch_count = 0
        while len(generated_ids) < count:
            if empty_batch_count == MAX_EMPTY_BATCHES:
                # The real values of subjects with many rows can exhaust the patterns.
                patterns = [_widen_pattern(pattern, 2 * _compute_capacity(pattern)) for pattern in patterns]
                empty_batch_count = 0
            previous_count = len(generated_ids)
            count_per_pattern = (
                min(BATCH_SIZE, BUCKETS_PER_FREE_BUCKET * (count - len(generated_ids) + 8)) // len(patterns) + 1
            )
            candidates = [
                _sample_from_pattern(
                    pattern, count_per_pattern, context.rng, context.chunk_index % chunk_count, chunk_count
                )
                for pattern in patterns
            ]
            texts = context.rng.permutation(np.concatenate(candidates)).tolist()
            if is_binary_type(context.data_type):
                # A widened pattern can have an odd number of hex digits. The checks below must see whole bytes.
                texts = [text + "0" * (len(text) % 2) for text in texts]
            if self.collision_filter:
                texts = list(compress(texts, self.collision_filter.is_collision_free(compute_checksums(texts))))
            for text in texts:
                if not (is_unique and text in seen_ids):
                    generated_ids.append(text)
                    seen_ids.add(text)
            empty_batch_count = empty_batch_count + 1 if len(generated_ids) == previous_count else 0
        return generated_ids[:count]


def _compute_capacity(pattern: CharacterPattern) -> int:
    """Return the number of texts that `pattern` matches."""
    return math.prod(map(len, pattern))


def _widen_pattern(pattern: CharacterPattern, min_capacity: int) -> CharacterPattern:
    """Return `pattern` with variable positions added until it matches at least `min_capacity` texts.

    They precede the first variable position, so the serial numbers of the existing texts do not change.
    """
    pattern = list(pattern)
    while _compute_capacity(pattern) < min_capacity:
        index = next((i for i, alphabet in enumerate(pattern) if len(alphabet) > 1), len(pattern))
        if index and pattern[index - 1] in string.digits:
            pattern[index - 1] += string.digits.replace(pattern[index - 1], "")
        else:
            pattern.insert(index, pattern[index] if index < len(pattern) else string.digits)
    return pattern


def _sample_from_pattern(
    pattern: CharacterPattern, count: int, rng: np.random.Generator, chunk_index: int, chunk_count: int
) -> np.ndarray:
    """Sample `count` texts from `pattern`.

    The trailing positions are the mixed-radix digits of a serial number that equals `chunk_index` modulo `chunk_count`,
    so different chunks get different texts.
    """
    serial_start_index, serial_count = len(pattern), 1
    while serial_start_index and serial_count * len(pattern[serial_start_index - 1]) <= MAX_SERIAL:
        serial_start_index -= 1
        serial_count *= len(pattern[serial_start_index])
    serial_numbers = rng.integers(serial_count // chunk_count, size=count) * chunk_count + chunk_index
    characters = np.empty((count, len(pattern)), "U1")
    for index in reversed(range(len(pattern))):
        if index >= serial_start_index:
            serial_numbers, character_indices = np.divmod(serial_numbers, len(pattern[index]))
        else:
            character_indices = rng.integers(len(pattern[index]), size=count)
        characters[:, index] = np.array(list(pattern[index]))[character_indices]
    return characters.view(f"U{len(pattern)}")[:, 0]
