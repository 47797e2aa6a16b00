"""Generates made-up logs with the schema and size of DIGIX 2022, and with known dependencies between them.

A user's latent preference determines the app class of most of its ads and the category of most of its news, age
predicts the phone's price, one activity level scales the row counts of both logs, and both logs contain the user's
refresh count and life cycle.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import sha1
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

SUBJECT_COLUMNS = {"ads": "user_id", "feeds": "u_userId"}
FULL_USER_COUNT = 180_123
USERS_PER_BLOCK = 4_000
PREFERENCE_COUNT = 5
CLICK_RATE = 0.0155


@dataclass(frozen=True, kw_only=True)
class DemoDataConfig:
    """The size of the logs. The defaults give about 7.7 million ad rows and 3.2 million feed rows."""

    user_count: int = FULL_USER_COUNT
    ads_user_fraction: float = 0.3625
    """The fraction of users who have ad rows. Every user has feed rows."""
    ads_per_user: float = 117.5
    feeds_per_user: float = 17.9
    ad_task_count: int = 10_000
    seed: int = 0


def generate_demo_logs(spark: "SparkSession", config: DemoDataConfig) -> dict[str, "DataFrame"]:
    """Return the logs `ads` and `feeds`, which the executors generate again for each action."""
    from pyspark.sql.pandas.types import from_arrow_schema

    block_count = -(-config.user_count // USERS_PER_BLOCK)
    return {
        log_name: spark.range(0, block_count, 1, block_count).mapInArrow(
            partial(_generate_blocks, log_name, config),
            from_arrow_schema(generate_demo_block(log_name, DemoDataConfig(user_count=10)).schema),
        )
        for log_name in SUBJECT_COLUMNS
    }


def generate_demo_block(log_name: str, config: DemoDataConfig, block_index: int = 0) -> pa.Table:
    """Return the rows of the log `log_name` for the at most USERS_PER_BLOCK users of block `block_index`."""
    users = _generate_users(config, block_index)
    rng = np.random.default_rng([config.seed, block_index, 1 + list(SUBJECT_COLUMNS).index(log_name)])
    rows_per_user = config.ads_per_user if log_name == "ads" else config.feeds_per_user
    row_counts = 1 + rng.poisson((rows_per_user - 1) * users["activity"])
    if log_name == "ads":
        row_counts *= users["has_ads"]
    rows = {attribute: np.repeat(values, row_counts) for attribute, values in users.items()}
    return pa.table(_generate_ads(rows, config, block_index, rng) if log_name == "ads" else _generate_feeds(rows, rng))


def _generate_blocks(
    log_name: str, config: DemoDataConfig, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for block_index in batch["id"].to_pylist():
            yield from generate_demo_block(log_name, config, block_index).to_batches(max_chunksize=20_000)


def _generate_users(config: DemoDataConfig, block_index: int) -> dict[str, np.ndarray]:
    """Return the latent attributes of the users of block `block_index`, which both logs share."""
    rng = np.random.default_rng([config.seed, block_index, 0])
    user_count = min(USERS_PER_BLOCK, config.user_count - block_index * USERS_PER_BLOCK)
    activity = rng.lognormal(-0.405, 0.9, user_count)
    return {
        "id": 100_000 + block_index * USERS_PER_BLOCK + np.arange(user_count),
        "has_ads": rng.random(user_count) < config.ads_user_fraction,
        "activity": activity,
        "preference": rng.integers(PREFERENCE_COUNT, size=user_count),
        "age": 2 + rng.binomial(7, 0.45, user_count),
        "gender": 2 + _sample_zipf(3, user_count, rng),
        "city": _sample_zipf(340, user_count, rng),
        "device": _sample_zipf(250, user_count, rng),
        "network": _sample_zipf(6, user_count, rng),
        "refreshes": np.minimum(9, rng.poisson(3 * activity)),
        "life_cycle": 17 - _sample_zipf(8, user_count, rng),
        "random_bits": rng.integers(1 << 30, size=user_count),
    }


def _generate_ads(
    user: dict[str, np.ndarray], config: DemoDataConfig, block_index: int, rng: np.random.Generator
) -> dict[str, object]:
    row_count = len(user["id"])
    task = _sample_by_preference(user["preference"], config.ad_task_count, rng)
    advertiser = task % 500
    app = advertiser % 100
    lists = {
        f"ad_{action}_list_v00{i + 1}": _generate_item_lists(user["preference"], cardinality, max_length, rng)
        for action, max_length in (("click", 5), ("close", 2))
        for i, cardinality in enumerate((2000, 200, 50))
    }
    return {
        "log_id": block_index * 10_000_000 + rng.permutation(row_count),
        "label": (rng.random(row_count) < CLICK_RATE * (0.5 + user["refreshes"] / 9.4)).astype(np.int64),
        "user_id": user["id"],
        "age": user["age"],
        "gender": user["gender"],
        "residence": 11 + user["city"] % 35,
        "city": 101 + user["city"],
        "city_rank": 2 + user["city"] % 4,
        "series_dev": 11 + user["device"] % 28,
        "series_group": 2 + user["device"] % 7,
        "emui_dev": 11 + user["random_bits"] % 12,
        "device_name": 101 + user["device"],
        "device_size": 1001 + 3 * user["device"] + (rng.random(row_count) < 0.02),
        "net_type": 2 + np.where(rng.random(row_count) < 0.8, user["network"], _sample_zipf(6, row_count, rng)),
        "task_id": 10_001 + task,
        "adv_id": 20_001 + task * 7 % 12_007,
        "creat_type_cd": 2 + task % 9,
        "adv_prim_id": 1001 + advertiser,
        "inter_type_cd": 3 + task % 4,
        "slot_id": 12 + _sample_zipf(60, row_count, rng),
        "site_id": np.ones(row_count, np.int64),
        "spread_app_id": 101 + app,
        "hispace_app_tags": 12 + app % 40,
        "app_second_class": 11 + app % 20,
        "app_score": np.where(app % 7, 10.0, app % 10 / 2),
        **lists,
        "pt_d": _generate_timestamps(row_count, rng),
        "u_newsCatInterestsST": _generate_item_lists(user["preference"], 220, 5, rng),
        "u_refreshTimes": user["refreshes"],
        "u_feedLifeCycle": user["life_cycle"],
    }


def _generate_feeds(user: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, object]:
    row_count = len(user["id"])
    document = _sample_by_preference(user["preference"], 22_000, rng)
    is_read = rng.random(row_count) < np.where(document % PREFERENCE_COUNT == user["preference"], 0.2, 0.04)
    return {
        "u_userId": user["id"],
        "u_phonePrice": 10 + np.clip(user["age"] - 3 + user["random_bits"] // 12 % 3, 0, 6),
        "u_browserLifeCycle": 10 + (user["life_cycle"] + user["random_bits"] // 36 % 2) % 8,
        "u_browserMode": 10 + user["random_bits"] // 72 % 5,
        "u_feedLifeCycle": user["life_cycle"],
        "u_refreshTimes": user["refreshes"],
        "u_newsCatInterests": _generate_item_lists(user["preference"], 220, 5, rng),
        "u_newsCatDislike": _generate_item_lists((user["preference"] + 1) % PREFERENCE_COUNT, 220, 2, rng),
        "u_newsCatInterestsST": _generate_item_lists(user["preference"], 220, 5, rng),
        "u_click_ca2_news": _generate_item_lists(user["preference"], 220, 5, rng),
        "i_docId": _hash_ids(document),
        "i_s_sourceId": _hash_ids(100_000 + document % 1100),
        "i_regionEntity": np.where(document % 3, 0, document % 370),
        "i_cat": document % 220,
        "i_entities": _generate_item_lists(document % PREFERENCE_COUNT, 5000, 5, rng),
        "i_dislikeTimes": np.minimum(9, rng.poisson(0.5 + document % 4)),
        "i_upTimes": np.minimum(9, rng.poisson(1 + document % 8)),
        "i_dtype": 10 + document % 4,
        "e_ch": 1 + _sample_zipf(19, row_count, rng),
        "e_m": 14 + _sample_zipf(260, row_count, rng),
        "e_po": 1 + _sample_zipf(27, row_count, rng),
        "e_pl": _sample_zipf(3000, row_count, rng),
        "e_rn": rng.geometric(0.3, row_count),
        "e_section": rng.integers(2, size=row_count),
        "e_et": _generate_timestamps(row_count, rng),
        "label": np.where(is_read, 1, -1),
        "cillabel": np.where(is_read & (rng.random(row_count) < 0.01), 1, -1),
        "pro": is_read * 20 * rng.integers(6, size=row_count),
    }


def _sample_zipf(cardinality: int, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `row_count` integers in [0, cardinality), with a probability of about 1 / rank, up to a factor."""
    return ((cardinality + 1.0) ** rng.random(row_count)).astype(np.int64) - 1


def _sample_by_preference(preferences: np.ndarray, cardinality: int, rng: np.random.Generator) -> np.ndarray:
    """Sample one item per row. An item modulo PREFERENCE_COUNT usually equals the row's entry in `preferences`."""
    row_count = len(preferences)
    item_classes = np.where(rng.random(row_count) < 0.75, preferences, rng.integers(PREFERENCE_COUNT, size=row_count))
    return PREFERENCE_COUNT * _sample_zipf(cardinality // PREFERENCE_COUNT, row_count, rng) + item_classes


def _generate_item_lists(
    preferences: np.ndarray, cardinality: int, max_length: int, rng: np.random.Generator
) -> pa.Array:
    lengths = rng.integers(1, max_length + 1, len(preferences))
    items = pa.array(_sample_by_preference(np.repeat(preferences, lengths), cardinality, rng)).cast(pa.string())
    return pc.binary_join(pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), items), "^")


def _hash_ids(ids: np.ndarray) -> pa.Array:
    unique_ids, codes = np.unique(ids, return_inverse=True)
    digests = [sha1(str(value).encode()).hexdigest() for value in unique_ids]
    return pa.array(digests, pa.string()).take(codes)


def _generate_timestamps(row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Generate `row_count` times in one week of June 2022, as yyyymmddHHMM integers."""
    return (
        202206030000
        + 10_000 * rng.integers(7, size=row_count)
        + 100 * rng.binomial(23, 0.6, row_count)
        + rng.integers(60, size=row_count)
    )
