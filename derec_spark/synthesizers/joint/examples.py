"""Converts real rows to training examples by teacher forcing: the inputs and the target of each output head."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from derec_spark.encoding.log import EncodedTable, get_subject_indices
from derec_spark.synthesizers.joint.decoder import AutoregressiveDecoder
from derec_spark.synthesizers.joint.network import FORBIDDEN_LOGITS, JointNetwork

MAX_EXAMPLE_BYTES = 600_000_000
ROW_WEIGHT_EXPONENT = 0.6
"""A row's weight is its subject's row count ** -ROW_WEIGHT_EXPONENT. 0 weights rows equally, and 1 subjects."""


@dataclass(frozen=True)
class TrainingExamples:
    context: Tensor
    inputs: Tensor
    candidate_features: list[list[Tensor]]
    targets: Tensor
    """The target candidate by head and row, or -1 where the loss ignores the cell."""
    subject_indices: np.ndarray
    positions: np.ndarray
    row_weights: np.ndarray

    @staticmethod
    def from_table(
        decoder: AutoregressiveDecoder,
        table: EncodedTable,
        row_counts: np.ndarray,
        rng: np.random.Generator,
        device: str,
    ) -> "TrainingExamples":
        """Record the first `row_counts` rows of each subject in `table`.

        If they exceed about MAX_EXAMPLE_BYTES, rows are subsampled by weight and reweighted by inverse probability.
        """
        subject_indices = get_subject_indices(row_counts)
        row_weights = row_counts[subject_indices] ** -ROW_WEIGHT_EXPONENT
        row_bytes = sum(head.spec.candidate_count * len(head.spec.feature_priors) for head in decoder.heads)
        row_bytes += 200 * len(decoder.input_embeddings)
        row_bytes += 3 * sum(head.candidate_count for head in decoder.level_heads) * (decoder.regressor is not None)
        keep_probabilities = (row_weights * (MAX_EXAMPLE_BYTES / row_bytes / row_weights.sum())).clip(max=1)
        recorder = _TeacherForcing(rng.random(len(subject_indices)) < keep_probabilities, decoder)
        decoder.decode_table(recorder, row_counts, rng, real_table=table)
        row_indices = np.concatenate(recorder.row_indices)
        input_offsets = np.cumsum([0, *map(len, decoder.input_embeddings)])[:-1]

        def consume_parts(parts: list[np.ndarray]) -> Tensor:
            """Concatenate `parts` into a tensor, and clear the list to release its memory."""
            tensor = torch.from_numpy(np.concatenate(parts)).to(device)
            parts.clear()
            return tensor

        return TrainingExamples(
            consume_parts(recorder.contexts),
            torch.stack(
                [consume_parts(parts) + offset for parts, offset in zip(recorder.inputs, input_offsets, strict=True)]
            ),
            [
                [consume_parts(parts) for parts in candidate_features]
                for candidate_features in recorder.candidate_features
            ],
            torch.stack([consume_parts(parts) for parts in recorder.targets]),
            subject_indices[row_indices],
            row_indices - (np.cumsum(row_counts) - row_counts)[subject_indices[row_indices]],
            (row_weights / keep_probabilities)[row_indices],
        )

    def compute_loss(self, network: JointNetwork, row_indices: Tensor) -> Tensor:
        """Return the cross-entropy of `network`, summed over heads and averaged over `row_indices`."""
        candidate_features = [
            [feature.index_select(0, row_indices) for feature in head] for head in self.candidate_features
        ]
        logits = network(self.context.index_select(0, row_indices), self.inputs[:, row_indices], candidate_features)
        pairs = zip(logits, self.targets[:, row_indices], strict=True)
        return torch.stack(
            [F.cross_entropy(head_logits, targets, ignore_index=-1, reduction="sum") for head_logits, targets in pairs]
        ).sum() / len(row_indices)


class _TeacherForcing:
    """A decoding strategy that selects the real targets, and records the rows in `keep_mask`."""

    block_size = 2048

    def __init__(self, keep_mask: np.ndarray, decoder: AutoregressiveDecoder) -> None:
        self._keep_mask, self._heads = keep_mask, decoder.heads
        self.row_indices: list[np.ndarray] = []
        self.contexts: list[np.ndarray] = []
        self.inputs: list[list[np.ndarray]] = [[] for _ in decoder.input_embeddings]
        self.targets: list[list[np.ndarray]] = [[] for _ in decoder.heads]
        self.candidate_features: list[list[list[np.ndarray]]] = [
            [[] for _ in head.spec.feature_priors] for head in decoder.heads
        ]

    def start_rows(self, row_indices: np.ndarray, context: np.ndarray) -> None:
        self._kept_indices, self._head_index, self._input_index = np.flatnonzero(self._keep_mask[row_indices]), 0, 0
        self.row_indices.append(row_indices[self._kept_indices])
        self.contexts.append(context[self._kept_indices])

    def select_candidates(
        self, candidate_features: list[np.ndarray], targets: np.ndarray | None, loss_mask: np.ndarray
    ) -> np.ndarray:
        assert targets is not None
        # A replaced rare category can violate a constraint. Set its target to -1 so that the loss ignores it.
        spec = self._heads[self._head_index].spec
        codes = candidate_features[0][np.arange(len(targets)), targets.clip(max=spec.candidate_count - 1)]
        is_allowed = (targets < spec.candidate_count) & (codes < len(spec.feature_priors[0]) - len(FORBIDDEN_LOGITS))
        self.targets[self._head_index].append(np.where(is_allowed & loss_mask, targets, -1)[self._kept_indices])
        for parts, feature in zip(self.candidate_features[self._head_index], candidate_features, strict=True):
            parts.append(feature[self._kept_indices])
        self._head_index += 1
        return targets

    def append_input(self, input_indices: np.ndarray) -> None:
        self.inputs[self._input_index].append(input_indices[self._kept_indices])
        self._input_index += 1
