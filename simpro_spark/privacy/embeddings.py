"""Represents each subject's rows in a log by an embedding, for distances, and by a fingerprint, for equality."""

from dataclasses import dataclass

import numpy as np

from simpro_spark.data.identifiers import is_replaced
from simpro_spark.data.levels import Discretizer, fit_quantile_bins
from simpro_spark.data.rows import NumericRows, SubjectSample, mix_bits
from simpro_spark.data.schema import REAL, AuditColumn, AuditSchema
from simpro_spark.execution.blocks import SubjectBlock, compute_level_offsets

DIMENSION_COUNT = 192
HASH_BUCKET_COUNT = 127
_KERNEL_BANDWIDTH = 0.08
"""Bins this far apart in rank have a similarity of about 0.4, so slightly shifted numbers remain close."""
_ROW_COUNT_LEVELS = 96
_MAX_HISTOGRAM_CELLS = 1_000_000


@dataclass(frozen=True)
class HashingEncoder:
    """Encodes categories by hash bucket, which keeps rare, identifying categories distinct."""

    level_count: int = HASH_BUCKET_COUNT + 1

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), HASH_BUCKET_COUNT, np.nan_to_num(values).astype(np.int64) % HASH_BUCKET_COUNT)


@dataclass(frozen=True)
class IgnoredColumnEncoder:
    """Encodes a column as a constant. A column whose values were all replaced would mask copies of the others."""

    level_count: int = 1

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(len(values), int)


SearchEncoder = Discretizer | HashingEncoder | IgnoredColumnEncoder


def fit_encoders(schema: AuditSchema, synthetic_index: int, sample: SubjectSample) -> list[list[SearchEncoder]]:
    """Fit encoders to the real dataset in `sample`, ignoring the columns that dataset `synthetic_index` replaced."""
    return [
        _fit_log_encoders(*log_arguments)
        for log_arguments in zip(schema.columns, sample[REAL], sample[synthetic_index], strict=True)
    ]


def _fit_log_encoders(columns: list[AuditColumn], real: NumericRows, synthetic: NumericRows) -> list[SearchEncoder]:
    weights = real.compute_row_weights()
    replaced_mask = [
        is_replaced(*arguments) for arguments in zip(columns, real.values.T, synthetic.values.T, strict=True)
    ]
    encoders: list[SearchEncoder] = []
    for column, values, is_column_replaced in zip(columns, real.values.T, replaced_mask, strict=True):
        if is_column_replaced and not all(replaced_mask):
            encoders.append(IgnoredColumnEncoder())
        else:
            encoders.append(fit_quantile_bins(values, weights) if column.is_ordered else HashingEncoder())
    return encoders


class SubjectEmbedder:
    """Embeds a subject as a random projection of the square roots of its histograms.

    Half the squared distance between two embeddings approximates the number of columns in which they differ.
    """

    def __init__(self, encoders: list[SearchEncoder], seed: list[int]) -> None:
        rng = np.random.default_rng(seed)
        self._level_offsets = compute_level_offsets(encoders)
        self._level_embeddings = np.vstack(
            [
                np.empty((0, DIMENSION_COUNT), np.float32),
                *(_sample_level_embeddings(encoder, rng) for encoder in encoders),
            ]
        )
        self._row_count_embeddings = _sample_fourier_features(np.arange(_ROW_COUNT_LEVELS) / _ROW_COUNT_LEVELS / 2, rng)

    def embed_block(self, block: SubjectBlock) -> np.ndarray:
        """Return one embedding per subject of `block`, which is zero for a subject without rows."""
        vectors = self._row_count_embeddings[
            np.minimum(4 * np.log2(block.row_counts + 1), _ROW_COUNT_LEVELS - 1).astype(int)
        ]
        for subject_slice, chunk in block.iter_chunks(max(1, _MAX_HISTOGRAM_CELLS // max(self._level_offsets[-1], 1))):
            counts = chunk.compute_histograms(self._level_offsets, np.float32).toarray()
            vectors[subject_slice] += (
                np.sqrt(counts) @ self._level_embeddings / np.sqrt(np.maximum(chunk.row_counts, 1))[:, None]
            )
        return (vectors * (block.row_counts > 0)[:, None]).astype(np.float16)


def compute_fingerprints(log_blocks: list[SubjectBlock]) -> list[np.ndarray]:
    """Return each subject's fingerprint over all `log_blocks`, then one per log.

    A fingerprint is independent of row order, and zero for a subject without rows.
    """
    combined, per_log = np.zeros(len(log_blocks[0].subject_keys), np.uint64), []
    for block in log_blocks:
        assert block.digests is not None
        sums = np.append(np.uint64(0), np.cumsum(mix_bits(block.digests)))
        per_log.append(np.diff(sums[np.append(0, np.cumsum(block.row_counts))]))
        combined = mix_bits(combined) + per_log[-1]
    return [combined, *per_log]


def _sample_level_embeddings(encoder: SearchEncoder, rng: np.random.Generator) -> np.ndarray:
    """Return a unit vector per level of `encoder`.

    An ordered level's is half random, half shared with nearby levels.
    """
    embeddings = _normalize_rows(rng.standard_normal((encoder.level_count, DIMENSION_COUNT), np.float32))
    if isinstance(encoder, Discretizer) and encoder.positions is not None:
        embeddings[:-1] = _normalize_rows(embeddings[:-1] + _sample_fourier_features(encoder.positions, rng))
    return embeddings


def _sample_fourier_features(positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return random Fourier features of `positions`, whose dot products decay with distance."""
    frequencies = rng.standard_cauchy(DIMENSION_COUNT) / _KERNEL_BANDWIDTH
    phases = rng.uniform(0, 2 * np.pi, DIMENSION_COUNT)
    return _normalize_rows(np.cos(positions[:, None] * frequencies + phases).astype(np.float32))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
