"""The privacy stages: embed every subject, then compare a sample of query subjects with all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, product

import numpy as np
import pyarrow as pa

from simpro_spark.data.rows import read_batches
from simpro_spark.data.schema import HOLDOUT, REAL, AuditSchema, DatasetSizes
from simpro_spark.execution import blocks
from simpro_spark.execution.blocks import ShuffleRecord, SubjectBlock
from simpro_spark.privacy.embeddings import SearchEncoder, SubjectEmbedder, compute_fingerprints
from simpro_spark.privacy.equality import ExactMatchCounts, Fingerprints, compute_copied_row_fractions
from simpro_spark.privacy.neighbors import NearestNeighbors, Queries, SubjectVectors, count_views

TRAINING = REAL
"""The index of the training dataset. The holdout follows, then the synthetic datasets."""
TARGET_QUERY_COUNT = 2000
"""Per dataset."""
TARGET_ROW_QUERY_COUNT = 200_000
"""Per log. Rows are sampled by the hash of their values, so equal rows are selected in all datasets."""

_QUERIES, _REFERENCE_SET, _SUBJECT_FINGERPRINTS, _ROW_FINGERPRINTS = range(4)


@dataclass(frozen=True)
class SearchPlan:
    schema: AuditSchema
    encoders: list[list[SearchEncoder]]
    sizes: DatasetSizes
    bucket_count: int
    shard_count: int
    """The number of tasks that the reference set is partitioned across."""
    seed: int
    has_real_keys: bool
    """Whether synthetic subjects have real subjects' keys, as in a hand-back."""

    def compute_reference_fraction(self, dataset_index: int) -> float:
        """Return the fraction of dataset `dataset_index` to search for its own duplicates.

        The duplicate rate grows with the reference set, so its size is capped at the real subject count.
        """
        subject_counts = self.sizes.subject_counts
        return min(1, subject_counts[[TRAINING, HOLDOUT]].sum() / subject_counts[dataset_index])


@dataclass
class SearchResult:
    """The output of the search tasks: distances and counts, but no embeddings."""

    presence_masks: dict[int, np.ndarray] = field(default_factory=dict)
    """Per dataset, an array of shape (views, queries)."""
    neighbors: dict[tuple[int, int], NearestNeighbors] = field(default_factory=dict)
    """Keyed by (query dataset index, reference dataset index)."""
    exact_matches: dict[tuple[int, int], ExactMatchCounts] = field(default_factory=dict)
    """Keyed by (synthetic dataset index, view index)."""
    copied_row_fractions: dict[tuple[int, int], list[np.ndarray]] = field(default_factory=dict)
    """Keyed by (synthetic dataset index, log index)."""

    def add_result(self, other: "SearchResult") -> "SearchResult":
        self.presence_masks |= other.presence_masks
        self.copied_row_fractions |= other.copied_row_fractions
        self.neighbors |= {
            k: n.merge_neighbors(self.neighbors[k]) if k in self.neighbors else n for k, n in other.neighbors.items()
        }
        self.exact_matches |= {
            k: e.add_counts(self.exact_matches[k]) if k in self.exact_matches else e
            for k, e in other.exact_matches.items()
        }
        return self


def route_blocks(plan: SearchPlan, batches: Iterable[pa.RecordBatch]) -> Iterator[ShuffleRecord]:
    for block_key, block in blocks.encode_blocks(
        read_batches(batches, plan.schema), plan.encoders, plan.bucket_count, with_digests=True
    ):
        yield ShuffleRecord(
            block_key.bucket_index, (block_key.dataset_index, block_key.bucket_index), (block_key.log_index, block)
        )


def embed_subjects(plan: SearchPlan, records: Iterable[ShuffleRecord]) -> Iterator[ShuffleRecord]:
    """Embed the subjects in `records`.

    Broadcast the queries to all shards, and send each bucket's embeddings to one.
    """
    embedders = [SubjectEmbedder(encoders, [plan.seed, log_index]) for log_index, encoders in enumerate(plan.encoders)]
    for (dataset_index, bucket_index), group in groupby(records, lambda record: record.address):
        log_blocks = blocks.merge_bucket_blocks((record.content for record in group), plan.schema.column_counts)
        vectors = np.stack(
            [embedder.embed_block(block) for embedder, block in zip(embedders, log_blocks, strict=True)], axis=1
        )
        subjects = SubjectVectors(log_blocks[0].subject_keys, vectors)
        ranks = np.random.default_rng([plan.seed, dataset_index, bucket_index]).permutation(len(vectors)) / len(vectors)
        queries = subjects[ranks < TARGET_QUERY_COUNT / plan.sizes.subject_counts[dataset_index]]
        surplus_mask = ranks >= plan.compute_reference_fraction(dataset_index)
        yield from (
            ShuffleRecord(shard_index, (_QUERIES, dataset_index), queries) for shard_index in range(plan.shard_count)
        )
        for is_surplus in np.unique(surplus_mask).tolist():
            yield ShuffleRecord(
                bucket_index % plan.shard_count,
                (_REFERENCE_SET, dataset_index, is_surplus),
                subjects[surplus_mask == is_surplus],
            )
        yield from _route_fingerprints(plan, dataset_index, log_blocks)


def compare_subjects(plan: SearchPlan, records: Iterable[ShuffleRecord]) -> Iterator[ShuffleRecord]:
    result, queries = SearchResult(), {}
    fingerprints: dict[tuple[int, int], dict[int, Fingerprints]] = defaultdict(dict)
    for (record_type, dataset_index, *address_suffix), group in groupby(records, lambda record: record.address):
        contents = (record.content for record in group)
        if record_type == _QUERIES:
            queries[dataset_index] = Queries(SubjectVectors.from_parts(list(contents)))
            result.presence_masks[dataset_index] = queries[dataset_index].subjects.presence_mask
        elif record_type == _REFERENCE_SET:
            for reference_set in contents:
                result.add_result(
                    _search_reference_set(
                        plan, queries, reference_set, dataset_index, is_surplus=bool(address_suffix[0])
                    )
                )
        else:
            fingerprints[record_type, address_suffix[0]][dataset_index] = Fingerprints.from_parts(list(contents))
    synthetic_indices = [dataset_index for dataset_index in queries if dataset_index > HOLDOUT]
    for ((record_type, scope_index), by_dataset), dataset_index in product(fingerprints.items(), synthetic_indices):
        real = by_dataset[TRAINING], by_dataset[HOLDOUT]
        # A subject's own record can follow from the recipient's data. The OWN_RECORD check covers that case.
        synthetic = (
            by_dataset[dataset_index].exclude_same_key_matches(*real)
            if plan.has_real_keys
            else by_dataset[dataset_index]
        )
        if record_type == _SUBJECT_FINGERPRINTS:
            result.exact_matches[dataset_index, scope_index] = ExactMatchCounts.from_fingerprints(*real, synthetic)
        else:
            result.copied_row_fractions[dataset_index, scope_index] = compute_copied_row_fractions(*real, synthetic)
    yield ShuffleRecord(0, (), result)


def _route_fingerprints(
    plan: SearchPlan, dataset_index: int, log_blocks: list[SubjectBlock]
) -> Iterator[ShuffleRecord]:
    """Yield the fingerprints of `log_blocks`, partitioned so that equal ones go to the same shard."""
    for view_index, hashes in enumerate(compute_fingerprints(log_blocks)[: count_views(len(log_blocks))]):
        present = Fingerprints(hashes, log_blocks[0].subject_keys).select_entries(hashes != 0)
        for shard_index in range(plan.shard_count):
            yield ShuffleRecord(
                shard_index,
                (_SUBJECT_FINGERPRINTS, dataset_index, view_index),
                present.select_entries(present.hashes % plan.shard_count == shard_index),
            )
    for log_index, (block, max_row_count) in enumerate(
        zip(log_blocks, plan.sizes.row_counts.max(axis=0).tolist(), strict=True)
    ):
        assert block.digests is not None
        rows = Fingerprints(block.digests, np.repeat(block.subject_keys, block.row_counts))
        queries = rows.select_entries(rows.hashes % (1 + max_row_count // TARGET_ROW_QUERY_COUNT) == 0)
        yield ShuffleRecord(log_index % plan.shard_count, (_ROW_FINGERPRINTS, dataset_index, log_index), queries)


def _search_reference_set(
    plan: SearchPlan,
    queries: dict[int, Queries],
    reference_set: SubjectVectors,
    dataset_index: int,
    *,
    is_surplus: bool,
) -> SearchResult:
    """Search `reference_set` for `queries`, skipping pairs of different synthetic datasets."""
    result = SearchResult()
    for query_dataset_index, dataset_queries in queries.items():
        if min(query_dataset_index, dataset_index) <= HOLDOUT or (
            query_dataset_index == dataset_index and not is_surplus
        ):
            result.neighbors[query_dataset_index, dataset_index] = dataset_queries.find_nearest(
                reference_set, has_shared_keys=query_dataset_index == dataset_index or plan.has_real_keys
            )
    return result
