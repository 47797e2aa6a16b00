"""Identifies values that are certainly not real, without storing the real values."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from zlib import crc32

import numpy as np

from simpro_spark.data.rows import mix_bits

BUCKETS_PER_FREE_BUCKET = 8
MIN_CANDIDATES_PER_ID = 4 * BUCKETS_PER_FREE_BUCKET
"""The minimum number of possible values per requested unique id, so that rejection sampling terminates."""


@dataclass(frozen=True)
class CollisionFilter:
    """A bitmap over hash buckets, in which a set bit marks a free bucket: one that contains no real value.

    All values are unsigned 64-bit integers.
    """

    bitmap: str
    """The packed bits, base64-encoded."""
    salt: int
    """Derived from the real data. Without a salt, generated values would reveal which buckets are free."""

    @staticmethod
    def from_values(real_values: np.ndarray) -> "CollisionFilter":
        """Return a filter that rejects all `real_values`.

        Only one bucket in BUCKETS_PER_FREE_BUCKET is marked as free, so most possible values are rejected too, and a
        rejection does not identify a real value.
        """
        bucket_count = 8 * (len(real_values) // 12 + 16)
        is_free, salt = np.ones(bucket_count, bool), int.from_bytes(sha256(np.sort(real_values).tobytes()).digest()[:6])
        is_free[_hash_to_buckets(real_values, bucket_count, salt)] = False
        free_buckets = np.random.default_rng(0).permutation(np.flatnonzero(is_free))
        is_free[free_buckets[bucket_count // BUCKETS_PER_FREE_BUCKET :]] = False
        return CollisionFilter(b64encode(np.packbits(is_free).tobytes()).decode(), salt)

    @staticmethod
    def from_outliers(outliers: np.ndarray, secret: bytes) -> "CollisionFilter":
        """Return a filter that accepts most values, but none of `outliers`.

        It also rejects one bucket in eight, chosen by `secret`, so that a rejected value does not imply an outlier.
        """
        digest = sha256(secret).digest()
        bucket_count, salt = max(1024, 1 << (16 * len(outliers)).bit_length()), int.from_bytes(digest[:6])
        rng = np.random.default_rng(int.from_bytes(digest[6:]))
        is_free = rng.integers(BUCKETS_PER_FREE_BUCKET, size=bucket_count) > 0
        is_free[_hash_to_buckets(outliers, bucket_count, salt)] = False
        return CollisionFilter(b64encode(np.packbits(is_free).tobytes()).decode(), salt)

    def is_collision_free(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` that hash to a free bucket."""
        is_free = np.unpackbits(np.frombuffer(b64decode(self.bitmap), np.uint8)).astype(bool)
        return is_free[_hash_to_buckets(values, len(is_free), self.salt)]


def compute_checksums(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((crc32(text.encode()) for text in texts), np.uint64)


def _hash_to_buckets(values: np.ndarray, bucket_count: int, salt: int) -> np.ndarray:
    # Without mixing, consecutive integers would fill the buckets too evenly to leave any empty.
    hashes = mix_bits(mix_bits(mix_bits(values) ^ np.uint64(salt)))
    return ((hashes >> np.uint64(32)) % np.uint64(bucket_count)).astype(np.int64)
