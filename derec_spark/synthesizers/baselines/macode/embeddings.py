"""Maps the codes of a group of columns to embeddings, and hidden states to logits over those codes.

Columns with similar code counts are padded to one size, so that their output heads are one batched matrix product.
"""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn

from derec_spark.synthesizers.baselines.vocabulary import compute_cdf

BASIS_FUNCTION_COUNT = 10
GAUSSIAN_HEAD_SCALE = 0.25
INPUT_INIT_STD, OUTPUT_INIT_STD = 0.5, 0.02


class LevelEmbedding(nn.Module):
    """An independent embedding for each code, as in the MaCoDE paper."""

    column_indices: Tensor
    padding_mask: Tensor

    def __init__(
        self, column_indices: list[int], code_counts: list[int], width: int, embedding_count: int | None = None
    ) -> None:
        super().__init__()
        self.code_counts, max_code_count = code_counts, max(code_counts)
        self.register_buffer("column_indices", torch.tensor(column_indices), persistent=False)
        padding_mask = torch.arange(max_code_count) >= torch.tensor(code_counts)[:, None]
        self.register_buffer("padding_mask", padding_mask, persistent=False)
        embedding_count = embedding_count or max_code_count
        self.input_embeddings = nn.Parameter(INPUT_INIT_STD * torch.randn(len(code_counts), embedding_count, width))
        self.output_weights = nn.Parameter(OUTPUT_INIT_STD * torch.randn(len(code_counts), width, embedding_count))
        self.bias = nn.Parameter(torch.zeros(len(code_counts), max_code_count))

    @torch.no_grad()
    def initialize_from_marginals(self, codes: np.ndarray, ordered_counts: list[int]) -> None:
        """Set the bias to the log marginal probabilities. `codes` and `ordered_counts` cover all table columns."""
        column_indices = self.column_indices.tolist()
        for i, (column_index, code_count) in enumerate(zip(column_indices, self.code_counts, strict=True)):
            self.bias[i, :code_count] = torch.tensor(np.log(np.diff(compute_cdf(codes[:, column_index], code_count))))

    def compute_embeddings(self) -> Tensor:
        """Return the embeddings, of shape (columns, codes, width)."""
        return self.input_embeddings

    def compute_logits(self, hidden_states: Tensor, column_slice: slice) -> Tensor:
        """Map `hidden_states` of shape (columns, rows, width) to logits of shape (columns, rows, codes)."""
        return torch.baddbmm(self._get_marginal_logits(column_slice), hidden_states, self.output_weights[column_slice])

    def _get_marginal_logits(self, column_slice: slice) -> Tensor:
        return self.bias.masked_fill(self.padding_mask, -torch.inf)[column_slice, None]


class SmoothLevelEmbedding(LevelEmbedding):
    """Embeds ordered codes through smooth basis functions, so that adjacent bins share parameters."""

    basis: Tensor
    score_powers: Tensor

    def __init__(self, column_indices: list[int], code_counts: list[int], width: int) -> None:
        # The additional embedding is for null.
        super().__init__(column_indices, code_counts, width, embedding_count=BASIS_FUNCTION_COUNT + 1)
        self.register_buffer("basis", torch.zeros(len(code_counts), max(code_counts), BASIS_FUNCTION_COUNT + 1))
        self.register_buffer("score_powers", torch.zeros(len(code_counts), max(code_counts), 3))
        self.gaussian_weights = nn.Parameter(torch.zeros(len(code_counts), width, 2))

    @torch.no_grad()
    def initialize_from_marginals(self, codes: np.ndarray, ordered_counts: list[int]) -> None:
        super().initialize_from_marginals(codes, ordered_counts)
        for i, column_index in enumerate(self.column_indices.tolist()):
            basis = torch.tensor(_compute_basis(compute_cdf(codes[:, column_index], ordered_counts[column_index])))
            self.basis[i, : len(basis), :BASIS_FUNCTION_COUNT] = basis
            self.basis[i, len(basis) :, BASIS_FUNCTION_COUNT] = 1
            self.score_powers[i, : len(basis)] = basis[:, :1] ** torch.arange(3)

    def compute_embeddings(self) -> Tensor:
        return self.basis @ self.input_embeddings

    def compute_logits(self, hidden_states: Tensor, column_slice: slice) -> Tensor:
        # The mean and precision of a Gaussian converge much faster than a peak in unconstrained logits. The log ratio
        # of its density to the standard normal marginal is a quadratic polynomial in the bins' normal scores.
        mean, log_inverse_std = (GAUSSIAN_HEAD_SCALE * hidden_states @ self.gaussian_weights[column_slice]).split(1, -1)
        precision = (2 * log_inverse_std).clamp(max=8).exp()
        gaussian_coefficients = [-(mean**2) * precision / 2, mean * precision, (1 - precision) / 2]
        coefficients = torch.cat([hidden_states @ self.output_weights[column_slice], *gaussian_coefficients], -1)
        return torch.baddbmm(
            self._get_marginal_logits(column_slice),
            coefficients,
            torch.cat([self.basis[column_slice], self.score_powers[column_slice]], -1).mT,
        )


def _compute_basis(cdf: np.ndarray) -> np.ndarray:
    """Return the basis functions at the middle quantile of each bin of `cdf`, one column per function.

    The first two are linear and quadratic in the normal score, so they span the Gaussian log densities. The others are
    cosines whose amplitude decreases with their frequency.
    """
    mid_quantiles = (cdf[:-1] + cdf[1:]) / 2
    normal_scores, frequencies = ndtri(mid_quantiles), np.arange(1, BASIS_FUNCTION_COUNT - 1)
    cosines = np.cos(np.pi * mid_quantiles[:, None] * frequencies) / (3 * frequencies)
    return np.column_stack([normal_scores, (normal_scores**2 - 1) / 2, cosines])
