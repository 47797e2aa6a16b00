"""The network that scores each head's candidates, given the row's context and the cells decoded so far."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from derec_spark.synthesizers.joint.decoder import AutoregressiveDecoder, OutputHead
from derec_spark.synthesizers.joint.features import LEVEL_EMBEDDING_SIZE

HIDDEN_SIZE = 96
EMBEDDING_SIZE = 16
QUERY_SIZE = 48
CANDIDATE_GAIN, CODE_GAIN, CODE_KEY_GAIN = 2.0, 6.0, 2.0
CONTEXT_NOISE_STD, HIDDEN_NOISE_STD = 0.33, 0.5
FORBIDDEN_LOGITS = (-40.0, -1e4, -2e4)
"""The logits of cluster-excluded, excluded and out-of-bounds candidates.

They are finite, so that the lowest-priority constraint is violated if every candidate is forbidden.
"""


class JointNetwork(nn.Module):
    """Computes one query per head, and scores it against a key for each candidate and each feature code.

    A candidate's logit is its own score plus the scores of its feature codes. The names of the parameters and the
    persistent buffers are weight keys in model files.
    """

    def __init__(self, context_size: int, decoder: AutoregressiveDecoder) -> None:
        super().__init__()
        input_embeddings, heads = decoder.input_embeddings, decoder.heads
        self.candidate_counts = [head.spec.candidate_count for head in heads]
        self.head_sizes = [head.spec.candidate_count + sum(map(len, head.spec.feature_priors)) for head in heads]
        self.feature_offsets = [
            np.cumsum([head.spec.candidate_count, *map(len, head.spec.feature_priors)])[:-1].tolist() for head in heads
        ]
        self.input_offsets = np.cumsum([0, *map(len, input_embeddings)])[:-1].tolist()
        self.context_mean, self.context_std = nn.Buffer(torch.zeros(context_size)), nn.Buffer(torch.ones(context_size))
        self.fixed_embeddings = nn.Buffer(
            torch.cat(
                [_pad_embeddings(embeddings, len(embeddings), LEVEL_EMBEDDING_SIZE) for embeddings in input_embeddings]
            ),
            persistent=False,
        )
        keys = [
            _pad_embeddings(head.candidate_embeddings, size, QUERY_SIZE)
            for head, size in zip(heads, self.head_sizes, strict=True)
        ]
        self.fixed_keys = nn.Buffer(torch.cat(keys), persistent=False)
        visible_input_counts = torch.tensor([head.visible_input_count for head in heads])
        self.causal_mask = nn.Buffer(
            (torch.arange(len(input_embeddings)) < visible_input_counts[:, None]).float(), persistent=False
        )
        self.is_context_masked = [head.is_context_masked for head in heads]
        other_log_mask = np.pad(decoder.other_log_mask, (context_size - len(decoder.other_log_mask), 0))
        self.other_log_mask = nn.Buffer(torch.from_numpy(other_log_mask), persistent=False)
        self.forbidden_logits = nn.Buffer(
            torch.cat([_build_forbidden_logits(head, size) for head, size in zip(heads, self.head_sizes, strict=True)]),
            persistent=False,
        )

        self._noise_cache: dict[float, Tensor] = {}

        self.context_projection = nn.Linear(context_size, HIDDEN_SIZE)
        self.residual_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.embedding = nn.Parameter(0.1 * torch.randn(len(self.fixed_embeddings), EMBEDDING_SIZE))
        self.input_projection = nn.Parameter(
            0.15 * torch.randn(len(input_embeddings), LEVEL_EMBEDDING_SIZE + EMBEDDING_SIZE, HIDDEN_SIZE)
        )
        self.head_bias = nn.Parameter(0.1 * torch.randn(len(heads), 1, HIDDEN_SIZE))
        self.head_projection = nn.Parameter(torch.randn(len(heads), HIDDEN_SIZE, HIDDEN_SIZE) * HIDDEN_SIZE**-0.5)
        self.query_projection = nn.Parameter(0.01 * torch.randn(len(heads), HIDDEN_SIZE, QUERY_SIZE))
        self.keys = nn.Parameter(0.1 * torch.randn(sum(self.head_sizes), QUERY_SIZE))
        priors = [part for head in heads for part in (np.zeros(head.spec.candidate_count), *head.spec.feature_priors)]
        self.logit_offset = nn.Buffer(torch.from_numpy(np.concatenate(priors)).float())
        self.bias = nn.Parameter(torch.zeros(sum(self.head_sizes)))
        is_code = torch.cat(
            [
                torch.arange(size) >= candidate_count
                for size, candidate_count in zip(self.head_sizes, self.candidate_counts, strict=True)
            ]
        )
        self.bias_gain = nn.Buffer(torch.where(is_code, CODE_GAIN, CANDIDATE_GAIN), persistent=False)
        self.key_gain = nn.Buffer(torch.where(is_code, CODE_KEY_GAIN, 1.0)[:, None], persistent=False)

    def forward(self, context: Tensor, inputs: Tensor, candidate_features: list[list[Tensor]]) -> list[Tensor]:
        """Return the logits of all heads for teacher-forced rows.

        `inputs` has shape (input count, row count), and holds embedding indices shifted by `input_offsets`.
        """
        projected_inputs = torch.bmm(F.embedding(inputs, self._concat_embeddings()), self.input_projection)
        visible_inputs = (self.causal_mask @ projected_inputs.flatten(1)).view(
            len(self.head_sizes), len(context), HIDDEN_SIZE
        )
        initial_states = self.encode_context(context)
        if any(self.is_context_masked):
            masked_state = self.encode_masked_context(context)
            initial_states = torch.stack(
                [masked_state if is_masked else initial_states for is_masked in self.is_context_masked]
            )
        queries = self._compute_queries(visible_inputs + initial_states, slice(None))
        keys, biases = self.build_output_weights()
        return [
            self._score_candidates(i, query, keys[i], biases[i], candidate_features[i])
            for i, query in enumerate(queries.unbind())
        ]

    def encode_context(self, context: Tensor) -> Tensor:
        """Return the hidden state of rows with `context`, before any cell is decoded."""
        state = self.context_projection(
            self._apply_gaussian_dropout((context - self.context_mean) / self.context_std, CONTEXT_NOISE_STD)
        )
        return state + self.residual_layer(F.hardswish(state))

    def encode_masked_context(self, context: Tensor) -> Tensor:
        """Return `encode_context(context)` with the features of other logs replaced by their means."""
        return self.encode_context(torch.where(self.other_log_mask, self.context_mean, context))

    def build_input_tables(self) -> list[Tensor]:
        """Return, for each input, the vector that each of its values adds to the hidden state."""
        embeddings = self._concat_embeddings().tensor_split(self.input_offsets[1:])
        return [part @ projection for part, projection in zip(embeddings, self.input_projection, strict=True)]

    def build_output_weights(self, temperature: float = 1.0) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return the keys and biases of each head, divided by `temperature` except for the forbidden logits."""
        keys = (self.keys * self.key_gain + self.fixed_keys) / temperature
        biases = (self.logit_offset + self.bias * self.bias_gain) / temperature + self.forbidden_logits
        return keys.split(self.head_sizes), biases.split(self.head_sizes)

    def compute_logits(
        self, head_index: int, state: Tensor, keys: Tensor, bias: Tensor, candidate_features: list[Tensor]
    ) -> Tensor:
        """Return the logits of head `head_index` for the hidden `state`, in sampling."""
        query = self._compute_queries(state[None], slice(head_index, head_index + 1))[0]
        return self._score_candidates(head_index, query, keys, bias, candidate_features)

    def _concat_embeddings(self) -> Tensor:
        return torch.cat([self.fixed_embeddings, self.embedding], 1)

    def _compute_queries(self, state: Tensor, head_slice: slice) -> Tensor:
        # Hardswish approximates SiLU at a fifth of the cost.
        hidden = F.hardswish(state + self.head_bias[head_slice], inplace=not self.training)
        mixed = F.hardswish(torch.bmm(hidden, self.head_projection[head_slice]), inplace=not self.training).add_(hidden)
        return torch.bmm(self._apply_gaussian_dropout(mixed, HIDDEN_NOISE_STD), self.query_projection[head_slice])

    def _apply_gaussian_dropout(self, values: Tensor, std: float) -> Tensor:
        """Multiply `values` by noise from N(1, `std`**2) in training.

        The noise is a random slice of a cached tensor, because generating it would cost as much as the layer.
        """
        if not self.training:
            return values
        size = values.numel()
        if len(self._noise_cache.get(std, ())) < 2 * size:
            self._noise_cache[std] = 1 + std * torch.randn(2 * size, device=values.device)
        start = int(torch.randint(size, ()))
        return values * self._noise_cache[std][start : start + size].view_as(values)

    def _score_candidates(
        self, head_index: int, query: Tensor, keys: Tensor, bias: Tensor, candidate_features: list[Tensor]
    ) -> Tensor:
        offsets = self.feature_offsets[head_index]
        logits, *feature_logits = F.linear(query, keys, bias).tensor_split(offsets, 1)
        for code_logits, feature in zip(feature_logits, candidate_features, strict=True):
            if feature.is_floating_point():
                logits = torch.addcmul(logits, code_logits, feature)
            else:
                logits = code_logits.gather(1, feature.long()).add_(logits)
        return logits


def _pad_embeddings(embeddings: np.ndarray, row_count: int, width: int) -> Tensor:
    return F.pad(torch.from_numpy(embeddings), (0, width - embeddings.shape[1], 0, row_count - len(embeddings)))


def _build_forbidden_logits(head: OutputHead, size: int) -> Tensor:
    logits, end = torch.zeros(size), head.spec.candidate_count + len(head.spec.feature_priors[0])
    logits[end - len(FORBIDDEN_LOGITS) : end] = torch.tensor(FORBIDDEN_LOGITS)
    return logits
