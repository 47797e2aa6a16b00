"""Defines MaCoDE's network: a transformer encoder with one token and one softmax head per column."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from derec_spark.synthesizers.baselines.macode.embeddings import (
    BASIS_FUNCTION_COUNT,
    INPUT_INIT_STD,
    LevelEmbedding,
    SmoothLevelEmbedding,
)
from derec_spark.synthesizers.baselines.vocabulary import MISSING_CODE, LevelVocabulary

ALL_COLUMNS = slice(None)
MAX_UNFUSED_TOKENS = 64
"""Up to this token count, explicit matrix products are faster than fused attention and use little memory."""


@dataclass(frozen=True)
class MacodeHyperparameters:
    width: int
    head_count: int
    feedforward_width: int
    uses_smooth_embeddings: bool


class TransformerLayer(nn.Module):
    """A pre-norm encoder layer. Unlike torch's, it can compute the output of a single token, as sampling needs."""

    def __init__(self, hyperparameters: MacodeHyperparameters) -> None:
        super().__init__()
        width, self.head_count = hyperparameters.width, hyperparameters.head_count
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.output_projection = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, hyperparameters.feedforward_width),
            nn.GELU(),
            nn.Linear(hyperparameters.feedforward_width, width),
        )

    def forward(self, tokens: Tensor, column_slice: slice) -> Tensor:
        normalized = self.norm(tokens)
        queries, keys, values = (
            projection.unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for projection in (self.query(normalized[:, column_slice]), self.key(normalized), self.value(normalized))
        )
        if tokens.shape[1] > MAX_UNFUSED_TOKENS:
            attention_output = nn.functional.scaled_dot_product_attention(queries, keys, values)
        else:
            attention_output = (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1) @ values
        tokens = tokens[:, column_slice] + self.output_projection(attention_output.transpose(1, 2).flatten(2))
        return tokens + self.feedforward(tokens)


class MacodeNetwork(nn.Module):
    offsets: Tensor

    def __init__(self, vocabulary: LevelVocabulary, hyperparameters: MacodeHyperparameters) -> None:
        super().__init__()
        code_counts, columns_by_group = vocabulary.code_counts, defaultdict(list)
        for column_index, code_count in enumerate(code_counts):
            ordered_count = vocabulary.ordered_counts[column_index]
            is_smooth = hyperparameters.uses_smooth_embeddings and ordered_count > BASIS_FUNCTION_COUNT
            # The size classes end at 32, 128, 512, ... codes, which bounds the padding within a group.
            size_class = max(code_count - 1, 15).bit_length() // 2
            columns_by_group[is_smooth, size_class].append(column_index)
        self.embedding_groups = [
            (SmoothLevelEmbedding if is_smooth else LevelEmbedding)(
                column_indices, [code_counts[i] for i in column_indices], hyperparameters.width
            )
            for (is_smooth, _), column_indices in columns_by_group.items()
        ]
        self.level_embeddings = nn.ModuleList(self.embedding_groups)
        self.embedding_by_column: dict[int, tuple[LevelEmbedding, slice]] = {}
        offsets, offset = [0] * len(code_counts), 0
        for group, column_indices in zip(self.embedding_groups, columns_by_group.values(), strict=True):
            for i, column_index in enumerate(column_indices):
                self.embedding_by_column[column_index], offsets[column_index] = (group, slice(i, i + 1)), offset
                offset += max(group.code_counts)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        self.column_embeddings = nn.Parameter(INPUT_INIT_STD * torch.randn(len(code_counts), hyperparameters.width))
        self.mask_embedding = nn.Parameter(INPUT_INIT_STD * torch.randn(1, hyperparameters.width))
        self.first_layer = TransformerLayer(hyperparameters)
        self.second_layer = TransformerLayer(hyperparameters)
        self.norm = nn.LayerNorm(hyperparameters.width)

    def initialize_from_marginals(self, vocabulary: LevelVocabulary, codes: np.ndarray) -> None:
        for group in self.embedding_groups:
            group.initialize_from_marginals(codes, vocabulary.ordered_counts)

    def forward(self, codes: Tensor, column_slice: slice) -> Tensor:
        """Return the hidden states of `column_slice`, of shape (columns, rows, width). MISSING_CODE masks a cell."""
        embeddings = torch.cat(
            [*(group.compute_embeddings().flatten(0, 1) for group in self.embedding_groups), self.mask_embedding]
        )
        embedding_indices = torch.where(codes == MISSING_CODE, len(embeddings) - 1, codes + self.offsets)
        tokens = nn.functional.embedding(embedding_indices, embeddings) + self.column_embeddings
        hidden_states = self.second_layer(self.first_layer(tokens, ALL_COLUMNS), column_slice)
        return self.norm(hidden_states).transpose(0, 1)

    def compute_logits(self, codes: Tensor, column_index: int) -> Tensor:
        """Return the logits of column `column_index`, of shape (rows, codes)."""
        group, column_slice = self.embedding_by_column[column_index]
        return group.compute_logits(self(codes, slice(column_index, column_index + 1)), column_slice)[0]

    def compute_loss(self, codes: Tensor) -> Tensor:
        """Mask each row of `codes` at its own random rate and return the loss on the masked, observed cells."""
        is_masked = torch.rand(codes.shape, device=codes.device) < torch.rand(len(codes), 1, device=codes.device)
        hidden_states = self(codes.masked_fill(is_masked, MISSING_CODE), ALL_COLUMNS)
        targets = codes.masked_fill(~is_masked, MISSING_CODE).T
        losses = [
            nn.functional.cross_entropy(
                group.compute_logits(hidden_states.index_select(0, group.column_indices), ALL_COLUMNS).flatten(0, 1),
                targets[group.column_indices].flatten(),
                ignore_index=MISSING_CODE,
                reduction="sum",
            )
            for group in self.embedding_groups
        ]
        return torch.stack(losses).sum() / codes.numel()
