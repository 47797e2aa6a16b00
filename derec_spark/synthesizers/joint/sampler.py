"""The decoding strategy that samples candidates from a network's logits."""

import numpy as np
import torch

from derec_spark.synthesizers.joint.network import JointNetwork

CPU_BLOCK_SIZE, GPU_BLOCK_SIZE = 2048, 32_768
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Sampler:
    def __init__(self, network: JointNetwork, rng: np.random.Generator, temperature: float) -> None:
        self._network, self._rng, self._device = network, rng, network.bias.device
        self.block_size = GPU_BLOCK_SIZE if network.bias.is_cuda else CPU_BLOCK_SIZE
        self._input_tables = network.build_input_tables()
        self._keys, self._biases = network.build_output_weights(temperature)

    def start_rows(self, row_indices: np.ndarray, context: np.ndarray) -> None:
        network, context_tensor = self._network, self._to_tensor(context)
        self._hidden_state = network.encode_context(context_tensor)
        if any(network.is_context_masked):
            self._masked_state_offset = network.encode_masked_context(context_tensor) - self._hidden_state
        self._head_index = self._input_index = 0

    def select_candidates(
        self, candidate_features: list[np.ndarray], targets: np.ndarray | None, loss_mask: np.ndarray
    ) -> np.ndarray:
        head_index, self._head_index = self._head_index, self._head_index + 1
        hidden_state = (
            self._hidden_state + self._masked_state_offset
            if self._network.is_context_masked[head_index]
            else self._hidden_state
        )
        logits = self._network.compute_logits(
            head_index,
            hidden_state,
            self._keys[head_index],
            self._biases[head_index],
            [*map(self._to_tensor, candidate_features)],
        )
        cumulative = logits.softmax(1).cumsum_(1)
        uniforms = self._to_tensor(self._sample_stratified_uniforms(cumulative.sum(1).cpu().numpy()))
        return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])[:, 0].cpu().numpy()

    def append_input(self, input_indices: np.ndarray) -> None:
        self._hidden_state += self._input_tables[self._input_index].index_select(0, self._to_tensor(input_indices))
        self._input_index += 1

    def _sample_stratified_uniforms(self, sort_keys: np.ndarray) -> np.ndarray:
        """Return one uniform variate per row, from a randomly shifted golden-ratio sequence in `sort_keys` order.

        Each variate is marginally uniform, but rows with similar distributions get evenly spread variates, which
        reduces the variance of the sampled frequencies.
        """
        uniforms = np.empty(len(sort_keys), np.float32)
        order = np.argsort(sort_keys + 1e-3 * self._rng.random(len(sort_keys)))
        points = self._rng.random() + GOLDEN_RATIO * np.arange(len(order))
        uniforms[order] = np.maximum(points - np.floor(points), 1e-7)
        return uniforms

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)
