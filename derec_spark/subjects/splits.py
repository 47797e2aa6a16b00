"""Assigns subjects to the holdout, folds and samples by a seeded hash of the key, independently of row order."""

import secrets
from dataclasses import dataclass
from hashlib import sha256

from simpro_spark.data.logs import SUBJECT

_RANK_COUNT = 10**12
_RANK_SALT, _FOLD_SALT = "place", "fold"
"""Hashed with the seed. Changing either text changes the holdout or the folds that a given seed produces."""


@dataclass(frozen=True)
class HashSplitter:
    """Builds SQL expressions that split subjects by hashing the column SUBJECT.

    Each subject has a uniform hash rank in [0, _RANK_COUNT). The lowest `holdout_percent` of that range is held out. A
    model that cannot train on all other subjects takes those with the next lowest ranks.
    """

    seed: int
    holdout_percent: int = 0

    @property
    def hash_rank_sql(self) -> str:
        return self.build_hash_bucket_sql(_RANK_SALT, _RANK_COUNT)

    @property
    def percentile_sql(self) -> str:
        return f"({self.hash_rank_sql} div {_RANK_COUNT // 100})"

    @property
    def is_holdout_sql(self) -> str:
        return f"({self.hash_rank_sql} < {self.compute_rank_limit(0)})"

    def compute_rank_limit(self, sampling_rate: float) -> int:
        """Return the exclusive rank limit that covers the holdout and `sampling_rate` of the other subjects."""
        holdout_limit = _RANK_COUNT // 100 * self.holdout_percent
        return holdout_limit + round(min(sampling_rate, 1) * (_RANK_COUNT - holdout_limit))

    def build_training_filter_sql(self, rank_limit: int | str) -> str:
        return f"({self.hash_rank_sql} BETWEEN {self.compute_rank_limit(0)} AND {rank_limit} - 1)"

    def build_fold_sql(self, fold_count: int) -> str:
        return self.build_hash_bucket_sql(_FOLD_SALT, fold_count)

    def build_bernoulli_sql(self, salt: str, probability_sql: str) -> str:
        return f"({self.build_hash_bucket_sql(salt, _RANK_COUNT)} < {probability_sql} * {_RANK_COUNT}D)"

    def build_hash_bucket_sql(self, salt: str, bucket_count: int) -> str:
        """Return SQL that hashes the subject key to [0, bucket_count), independently for each `salt`."""
        return f"pmod(xxhash64({_hash_seed(self.seed, salt, 7)}L, string({SUBJECT})), {bucket_count}L)"


def generate_seed() -> int:
    """Return a secret random seed. It determines the holdout and the folds, so it must be unpredictable."""
    return secrets.randbits(48)


def derive_seed(seed: int, salt: str) -> int:
    """Return a seed derived from `seed` and `salt`. It has 31 bits, which every library's generator accepts."""
    return _hash_seed(seed, salt, 4) >> 1


def _hash_seed(seed: int, salt: str, byte_count: int) -> int:
    return int.from_bytes(sha256(f"{seed} {salt}".encode()).digest()[:byte_count])
