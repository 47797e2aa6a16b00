"""Calibrates a trained network's logit offsets to correct exposure bias.

The network is trained on real histories but samples from its own, so small errors accumulate along a sequence.
Calibration samples sequences for the training subjects, and shifts the logit of each candidate and each feature code by
the log ratio of its real frequency to its sampled frequency.
"""

import numpy as np
import torch

from derec_spark.encoding.log import get_subject_indices
from derec_spark.synthesizers.joint.decoder import AutoregressiveDecoder
from derec_spark.synthesizers.joint.examples import ROW_WEIGHT_EXPONENT, TrainingExamples
from derec_spark.synthesizers.joint.heads.base import HeadSpec
from derec_spark.synthesizers.joint.network import JointNetwork
from derec_spark.synthesizers.joint.sampler import Sampler

STEP_SIZES = (0.7, 0.7, 0.5, 0.4)
"""The fraction of the error corrected in each iteration.

It is below 1 because the shifts of a candidate and of its codes add up.
"""
MAX_POSITIONS = 64
TARGET_CELL_COUNT = 250_000
MAX_SUBJECTS = 6000
PSEUDOCOUNT = 3.0
"""Added to the real and the sampled weighted counts, so that the logits of rare selections change little."""


@torch.no_grad()
def calibrate_network(
    network: JointNetwork,
    decoder: AutoregressiveDecoder,
    examples: TrainingExamples,
    row_counts: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Update `network.logit_offset` in place, so that sampled selection frequencies match those in `examples`."""
    row_weights = examples.row_weights * (examples.positions < MAX_POSITIONS)
    head_counts = []
    for head, features, targets in zip(
        decoder.heads, examples.candidate_features, examples.targets.cpu().numpy(), strict=True
    ):
        feature_arrays = [feature.cpu().numpy() for feature in features]
        head_counts.append(_count_selections(head.spec, feature_arrays, targets, row_weights * (targets >= 0)))
    real_counts = np.concatenate(head_counts)
    nonempty_subjects = np.flatnonzero(row_counts)
    target_row_count = TARGET_CELL_COUNT / max(10, len(decoder.level_heads))
    sampling_ratio = min(target_row_count / row_counts.clip(max=MAX_POSITIONS).sum(), 8)
    subject_count = min(int(len(nonempty_subjects) * sampling_ratio), MAX_SUBJECTS)
    for step_size in STEP_SIZES:
        sampler = _CountingSampler(network, rng, decoder, row_counts)
        decoder.decode_table(
            sampler,
            row_counts,
            rng,
            subject_indices=np.resize(rng.permutation(nonempty_subjects), subject_count),
            max_positions=MAX_POSITIONS,
        )
        sampled_counts = np.concatenate(sampler.selection_counts) * (row_weights.sum() / sampler.total_weight)
        log_ratios = np.log((real_counts + PSEUDOCOUNT) / (sampled_counts + PSEUDOCOUNT))
        network.logit_offset.add_(torch.from_numpy(step_size * log_ratios).to(network.logit_offset))


def _count_selections(
    spec: HeadSpec, candidate_features: list[np.ndarray], selected: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Return the sums of `row_weights` by `selected` candidate, followed by the sums by code of each feature."""
    cell_indices = np.arange(len(selected)), selected
    code_counts = (
        np.zeros(1) if feature.dtype.kind == "f" else np.bincount(feature[cell_indices], row_weights, len(prior))
        for feature, prior in zip(candidate_features, spec.feature_priors, strict=True)
    )
    return np.concatenate([np.bincount(selected.clip(min=0), row_weights, spec.candidate_count), *code_counts])


class _CountingSampler(Sampler):
    """A sampler that accumulates the weighted counts of its selections for each head."""

    def __init__(
        self, network: JointNetwork, rng: np.random.Generator, decoder: AutoregressiveDecoder, row_counts: np.ndarray
    ) -> None:
        super().__init__(network, rng, temperature=1.0)
        self._head_specs = [head.spec for head in decoder.heads]
        self._row_weights = row_counts[get_subject_indices(row_counts)] ** -ROW_WEIGHT_EXPONENT
        self.selection_counts = [np.zeros(size) for size in network.head_sizes]
        self.total_weight = 0.0

    def start_rows(self, row_indices: np.ndarray, context: np.ndarray) -> None:
        super().start_rows(row_indices, context)
        self._current_weights = self._row_weights[row_indices]
        self.total_weight += self._current_weights.sum()

    def select_candidates(
        self, candidate_features: list[np.ndarray], targets: np.ndarray | None, loss_mask: np.ndarray
    ) -> np.ndarray:
        head_index, selected = self._head_index, super().select_candidates(candidate_features, targets, loss_mask)
        self.selection_counts[head_index] += _count_selections(
            self._head_specs[head_index], candidate_features, selected, self._current_weights * loss_mask
        )
        return selected
