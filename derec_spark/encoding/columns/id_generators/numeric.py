"""Detects and generates numeric ids, optionally with a fixed prefix as in "ORD-000123"."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derec_spark.encoding.columns.base import DecodeContext
from derec_spark.encoding.columns.conversions import is_text_type, to_integers, to_mask
from derec_spark.encoding.columns.id_generators.collision_filter import (
    BUCKETS_PER_FREE_BUCKET,
    MIN_CANDIDATES_PER_ID,
    CollisionFilter,
)
from derec_spark.encoding.columns.value_counts import ValueCounts
from derec_spark.encoding.protection import compute_subject_quartiles
from derec_spark.encoding.sub_columns import factorize_sorted, get_null_mask
from simpro_spark.data.protection import MIN_SUBJECTS, count_distinct_subjects
from simpro_spark.data.rows import mix_bits
from simpro_spark.errors import InputError

MIN_ADJACENT_PAIRS = 20
"""The minimum number of consecutive pairs in a sequential id column, and of values in a random id column."""
MAX_SAMPLING_ROUNDS = 100


@dataclass(frozen=True, kw_only=True)
class NumericIdGenerator:
    """Samples unused ids between `low` and `high` if that range is sparse, and otherwise generates sequential ids."""

    generator_type: Literal["numbering"] = "numbering"
    low: int
    high: int
    lower_start: int
    upper_start: int
    """Sequential ids start here or, if the type would overflow, end below `lower_start`.

    Both are round numbers outside the protected range of the real ids.
    """
    collision_filter: CollisionFilter | None
    """None if the real ids are too dense between `low` and `high` for sampling."""
    prefix: str = ""
    padded_width: int = 0
    block_filter: CollisionFilter | None = None
    """Rejects blocks of `block_size` numbers that have a real id beyond `lower_start` or `upper_start`.

    None accepts all blocks.
    """
    block_size: int = 1

    @staticmethod
    def fit(value_counts: ValueCounts) -> "NumericIdGenerator":
        """Fit a generator to the integers in `value_counts`."""
        integers = to_integers(value_counts.distinct_values)
        low, high = (int(number) for number in integers[value_counts.bound_indices])
        subject_count = int(np.count_nonzero(np.bincount(value_counts.subject_indices)))
        spread = high - low
        if subject_count < 3 * MIN_SUBJECTS:
            # The protected range can be as narrow as one subject's id, so it does not give the scale for rounding.
            lower, _, upper = integers[compute_subject_quartiles(value_counts.codes, value_counts.subject_indices)]
            spread = max(spread, int(upper) - int(lower), 100)
        # The margin covers the ids of the subjects outside the protected range, if they have a typical number of ids.
        margin = spread * 2 * MIN_SUBJECTS // min(max(subject_count - 2 * MIN_SUBJECTS, MIN_SUBJECTS), 100) + 1
        start_step, rounding_step = _floor_to_power_of_ten(spread + margin), _floor_to_power_of_ten(spread // 10)
        lower_start = min(0, -((margin - low) // start_step + 1) * start_step)
        upper_start = ((high + margin) // start_step + 1) * start_step
        in_range_counts = value_counts.filter_values((low <= integers) & (integers <= high))
        in_range_id_count = len(in_range_counts.limit_rows())
        block_size = _floor_to_power_of_ten(in_range_id_count // 10)
        is_outlier = (integers < lower_start) | (integers >= upper_start)
        # Derive the secret from the assignment of ids to subjects, which is unpredictable even if the ids are not.
        row_mask = ~is_outlier[value_counts.codes]
        secret = np.sort(
            mix_bits(_wrap_to_uint64(integers))[value_counts.codes[row_mask]]
            ^ value_counts.subject_indices[row_mask].astype(np.uint64)
        )
        low, high = (low // rounding_step + 1) * rounding_step, (high - 1) // rounding_step * rounding_step
        return NumericIdGenerator(
            low=low,
            high=high,
            lower_start=lower_start,
            upper_start=upper_start,
            collision_filter=CollisionFilter.from_values(_wrap_to_uint64(integers))
            if high - low > MIN_CANDIDATES_PER_ID * (in_range_id_count + 16)
            else None,
            block_filter=CollisionFilter.from_outliers(
                np.unique(_wrap_to_uint64(integers[is_outlier].astype(object) // block_size)), secret.tobytes()
            ),
            block_size=block_size,
        )

    @staticmethod
    def fit_from_text(value_counts: ValueCounts) -> "NumericIdGenerator | None":
        """Fit a generator to texts that consist of one shared prefix and a number.

        Return None if fewer than MIN_SUBJECTS subjects have such texts, or at least MIN_SUBJECTS have other texts.
        """
        prefixes, digits = pc.extract_regex(
            value_counts.distinct_values, r"^(?P<prefix>.*\D|)(?P<digits>\d{1,18})$"
        ).flatten()
        has_number = ~get_null_mask(prefixes)
        if value_counts.has_min_subjects(~has_number) or not value_counts.has_min_subjects(has_number):
            return None
        distinct_prefixes, prefix_codes = factorize_sorted(prefixes)
        prefix_code = count_distinct_subjects(
            prefix_codes[value_counts.codes], value_counts.subject_indices, len(distinct_prefixes)
        ).argmax()
        is_match = prefix_codes == prefix_code
        if value_counts.has_min_subjects(~is_match) or not value_counts.has_min_subjects(is_match):
            return None
        value_counts, digits = value_counts.filter_values(is_match), digits.filter(is_match)
        padded_width = 0
        if value_counts.has_min_subjects(to_mask(pc.starts_with(digits, "0"))):
            digit_counts = pc.utf8_length(digits).to_numpy()[value_counts.codes]
            padded_width = int(compute_subject_quartiles(digit_counts, value_counts.subject_indices)[1])
        generator = NumericIdGenerator.fit(value_counts.map_values(digits.cast(pa.int64())))
        return replace(generator, prefix=distinct_prefixes[prefix_code].as_py(), padded_width=padded_width)

    def generate_ids(self, count: int, context: DecodeContext, is_unique: bool) -> list[str]:
        """Return `count` ids that are not real values. They are distinct across chunks, regardless of `is_unique`."""
        numbers = map(str, self._sample_unused_ids(count, context) or self._generate_sequential_ids(count, context))
        return [self.prefix + number.zfill(self.padded_width) for number in numbers]

    def _sample_unused_ids(self, count: int, context: DecodeContext) -> list[int]:
        """Sample `count` unused ids that equal the chunk index modulo the chunk count, or return [] if too few are."""
        chunk_count = context.chunk_count
        first_id = self.low + (context.chunk_index - self.low) % chunk_count
        capacity = (self.high - self.low) // chunk_count
        if not self.collision_filter or capacity < MIN_CANDIDATES_PER_ID * (count + 8):
            return []
        stride, indices = chunk_count * (capacity // 2**62 + 1), np.zeros(0, np.uint64)
        start, step = _wrap_to_uint64(np.array([first_id, stride], object))
        for _ in range(MAX_SAMPLING_ROUNDS):
            if len(indices) >= count:
                return [first_id + index * stride for index in indices[:count].tolist()]
            candidate_count = BUCKETS_PER_FREE_BUCKET * (count - len(indices) + 8)
            candidates = context.rng.integers(capacity * chunk_count // stride, size=candidate_count, dtype=np.uint64)
            indices = pc.unique(
                np.append(indices, candidates[self.collision_filter.is_collision_free(start + candidates * step)])
            ).to_numpy()
        return []

    def _generate_sequential_ids(self, count: int, context: DecodeContext) -> list[int]:
        """Return `count` ascending ids with a stride of the chunk count, from `upper_start` or below `lower_start`."""
        chunk_count, max_integer = context.chunk_count, _get_max_integer(context.data_type)
        for is_above in (True, False):
            candidate_count = count
            max_span = max_integer + (-self.upper_start if is_above else self.lower_start)
            while (span := (candidate_count + 1) * chunk_count) <= max_span:
                start = self.upper_start if is_above else self.lower_start - span
                start += (context.chunk_index - start) % chunk_count
                offsets = self._filter_offsets(start, np.arange(candidate_count) * chunk_count)
                if len(offsets) >= count:
                    return [start + offset for offset in offsets[:count].tolist()]
                candidate_count += candidate_count // 4 + 1
        raise InputError(
            f"Column {context.column_name!r} is an identifier, and its type {context.data_type} has too few unused "
            f"values for {count:,} new ids. Cast it to a wider type, or exclude it with --drop."
        )

    def _filter_offsets(self, start: int, offsets: np.ndarray) -> np.ndarray:
        """Return the `offsets` from `start` whose numbers `block_filter` accepts."""
        if self.block_filter is None:
            return offsets
        first_block, remainder = divmod(start, self.block_size)
        blocks = np.uint64(first_block % 2**64) + ((remainder + offsets) // self.block_size).astype(np.uint64)
        return offsets[self.block_filter.is_collision_free(blocks)]


def count_shared_values(value_counts: ValueCounts) -> int:
    """Return the sum of subjects per value beyond the first, or 0 if fewer than MIN_SUBJECTS subjects share values."""
    return (
        int((value_counts.subject_counts - 1).sum())
        if value_counts.has_min_subjects(value_counts.subject_counts > 1)
        else 0
    )


def is_sequential_id(value_counts: ValueCounts) -> bool:
    """Return whether subjects share almost no integers, although random integers this dense would often collide."""
    value_counts = value_counts.limit_rows()
    # Random integers would have about one collision per two adjacent pairs.
    has_neighbor = np.append(np.diff(to_integers(value_counts.distinct_values)) == 1, False)
    adjacent_pair_count = int(has_neighbor.sum())
    is_dense = adjacent_pair_count >= MIN_ADJACENT_PAIRS and value_counts.has_min_subjects(has_neighbor)
    return is_dense and count_shared_values(value_counts) <= 0.02 * adjacent_pair_count


def is_random_id(value_counts: ValueCounts) -> bool:
    """Return whether the integers in `value_counts` are random ids or account numbers rather than measurements.

    Subjects must share almost none. The integers must also have a fixed length of at least nine digits, or pass a
    Kolmogorov-Smirnov test for uniformity.
    """
    if len(value_counts) < MIN_ADJACENT_PAIRS or not value_counts.has_min_subjects(np.ones(len(value_counts), bool)):
        return False
    value_counts = value_counts.limit_rows()
    if len(value_counts) < MIN_ADJACENT_PAIRS or count_shared_values(value_counts) > 0.02 * len(value_counts):
        return False
    integers = to_integers(value_counts.distinct_values)
    floats = integers.astype(float).clip(*integers[value_counts.bound_indices].astype(float))
    low, high = np.quantile(floats, [0.02, 0.98])
    if low >= 1e8 and len(str(int(low))) == len(str(int(high))) and np.mean(integers % 10 == 0) < 0.3:
        return bool(high - low > 1e-9 * high)
    floats = floats[value_counts.bound_indices[0] : value_counts.bound_indices[1] + 1]
    ks_statistic = np.abs((floats - floats[0]) / (np.ptp(floats) or 1) - np.linspace(0, 1, len(floats))).max()
    has_repeats = value_counts.has_min_subjects(np.bincount(value_counts.codes) > 1)
    is_uniform = ks_statistic < 0.02 + 1.6 / np.sqrt(len(integers)) and not has_repeats
    return bool(is_uniform and len(floats) >= MIN_ADJACENT_PAIRS // 2 and (len(integers) >= 200 or high > 1e9))


def _wrap_to_uint64(numbers: np.ndarray) -> np.ndarray:
    """Return `numbers` modulo 2**64."""
    return (numbers % 2**64 if numbers.dtype == object else numbers).astype(np.uint64)


def _floor_to_power_of_ten(number: int) -> int:
    return 10 ** (len(str(number)) - 1)


def _get_max_integer(data_type: pa.DataType) -> int:
    if is_text_type(data_type):
        return 10**38
    if pa.types.is_floating(data_type):
        return 2**53 if pa.types.is_float64(data_type) else 2**24
    return 10**data_type.precision - 1 if pa.types.is_decimal(data_type) else 2 ** (data_type.bit_width - 1) - 1
