"""Defines TabDDPM's network, with Gaussian diffusion for numeric and multinomial diffusion for categorical columns."""

import math

import torch
from torch import Tensor, nn

MAX_NORMAL_SCORE = 4.0
MAX_LOGIT = 30.0


class DiffusionNetwork(nn.Module):
    """An MLP denoiser. Categorical columns are concatenated one-hot blocks, so no operation loops over columns."""

    alpha: Tensor
    alpha_bar: Tensor
    first_indices: Tensor
    last_indices: Tensor
    block_membership: Tensor
    uniform_probabilities: Tensor

    def __init__(self, numeric_count: int, category_counts: list[int], width: int, timestep_count: int) -> None:
        super().__init__()
        self.numeric_count, self.timestep_count, self.width = numeric_count, timestep_count, width
        input_width = numeric_count + sum(category_counts)
        self.input_projection = nn.Linear(input_width, width)
        self.time_embedding = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        hidden_layers = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.layers = nn.Sequential(*hidden_layers, nn.Linear(width, input_width))

        block_sizes = torch.tensor(category_counts, dtype=torch.long)
        # The cosine noise schedule. The offset 0.008 keeps the noise of the first steps from vanishing.
        time_fractions = torch.linspace(0, 1, timestep_count + 1).double()
        cosine_schedule = torch.cos((time_fractions + 0.008) / 1.008 * math.pi / 2) ** 2
        alpha = (cosine_schedule[1:] / cosine_schedule[:-1]).clamp(min=0.001)
        buffers = {
            "alpha": alpha.float(),
            # alpha_bar[t] is the fraction of the signal that remains before step t.
            "alpha_bar": torch.cat([torch.ones(1), alpha.cumprod(0).float()]),
            "first_indices": block_sizes.cumsum(0) - block_sizes,
            "last_indices": block_sizes.cumsum(0) - 1,
            "block_membership": torch.eye(len(block_sizes)).repeat_interleave(block_sizes, 0),
            "uniform_probabilities": (1 / block_sizes).repeat_interleave(block_sizes),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def compute_loss(self, numeric_values: Tensor, categories: Tensor) -> Tensor:
        """Return the mean loss of a batch, with each row noised at a random timestep.

        The loss is the squared error of the noise predicted for `numeric_values`, plus the KL divergence between the
        true and the predicted posterior of `categories`. Each term is averaged over its columns.
        """
        timestep = torch.randint(self.timestep_count, (len(numeric_values), 1), device=numeric_values.device)
        alpha_bar, noise = self.alpha_bar[timestep + 1], torch.randn_like(numeric_values)
        clean = self._encode_one_hot(categories + self.first_indices)
        noisy = self._sample_one_hot(self._mix_with_uniform(clean, alpha_bar))
        noisy_numeric_values = alpha_bar.sqrt() * numeric_values + (1 - alpha_bar).sqrt() * noise
        predicted_noise, predicted_clean = self(noisy_numeric_values, noisy, timestep)
        true_posterior = self._compute_posterior(clean, noisy, timestep)
        predicted_posterior = self._compute_posterior(predicted_clean, noisy, timestep)
        log_ratios = true_posterior.clamp(min=1e-30).log() - predicted_posterior.clamp(min=1e-30).log()
        categorical_loss = (true_posterior * log_ratios).sum() / max(len(self.first_indices), 1)
        numeric_loss = (predicted_noise - noise).square().sum() / max(self.numeric_count, 1)
        return (numeric_loss + categorical_loss) / len(numeric_values)

    def sample(self, row_count: int, temperature: float) -> tuple[Tensor, Tensor]:
        """Run the reverse process, and return the normal scores and the category indices of `row_count` rows."""
        numeric_values = torch.randn(row_count, self.numeric_count, device=self.alpha.device)
        categories = self._sample_one_hot(self.uniform_probabilities.expand(row_count, -1))
        for timestep in torch.arange(self.timestep_count, device=self.alpha.device).flip(0).view(-1, 1, 1):
            noise, clean = self(numeric_values, categories, timestep, temperature)
            numeric_values = self._denoise_numeric(numeric_values, noise, timestep)
            categories = self._sample_one_hot(self._compute_posterior(clean, categories, timestep))
        return numeric_values, categories.nonzero()[:, 1].view(row_count, len(self.first_indices)) - self.first_indices

    def forward(
        self, numeric_values: Tensor, categories: Tensor, timestep: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Predict the noise in `numeric_values`, and the probabilities of the clean values of `categories`."""
        angles = timestep * torch.logspace(0, -4, self.width // 2, device=timestep.device)
        time_embedding = self.time_embedding(torch.cat([angles.cos(), angles.sin()], 1))
        outputs = self.layers(self.input_projection(torch.cat([numeric_values, categories], 1)) + time_embedding)
        logits = (outputs[:, self.numeric_count :] / temperature).clamp(-MAX_LOGIT, MAX_LOGIT)
        return outputs[:, : self.numeric_count], self._normalize_blocks(logits.exp())

    def _denoise_numeric(self, noisy: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        """Sample the values before `timestep` from their Gaussian posterior, given `noisy` and predicted `noise`."""
        alpha = self.alpha[timestep]
        previous_alpha_bar, alpha_bar = self.alpha_bar[timestep], self.alpha_bar[timestep + 1]
        clean = ((noisy - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()).clamp(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
        clean_weight = previous_alpha_bar.sqrt() * (1 - alpha)
        noisy_weight = alpha.sqrt() * (1 - previous_alpha_bar)
        mean = (clean_weight * clean + noisy_weight * noisy) / (1 - alpha_bar)
        variance = (1 - alpha) * (1 - previous_alpha_bar) / (1 - alpha_bar)
        return mean + variance.sqrt() * torch.randn_like(noisy)

    def _compute_posterior(self, clean: Tensor, noisy: Tensor, timestep: Tensor) -> Tensor:
        """Return the category probabilities before `timestep`, given the `clean` and the `noisy` categories."""
        return self._normalize_blocks(
            self._mix_with_uniform(noisy, self.alpha[timestep])
            * self._mix_with_uniform(clean, self.alpha_bar[timestep])
        )

    def _mix_with_uniform(self, probabilities: Tensor, signal_fraction: Tensor) -> Tensor:
        return torch.lerp(self.uniform_probabilities, probabilities, signal_fraction)

    def _normalize_blocks(self, masses: Tensor) -> Tensor:
        return masses / (masses @ self.block_membership @ self.block_membership.T)

    def _sample_one_hot(self, probabilities: Tensor) -> Tensor:
        """Sample one category per block of `probabilities`, and return the one-hot encoding.

        Each block sums to 1, so block c covers the interval from c to c + 1 of a row's cumulative sum.
        """
        block_count, device = len(self.first_indices), probabilities.device
        uniform_samples = torch.rand(len(probabilities), block_count, device=device)
        thresholds = torch.arange(block_count, device=device) + uniform_samples
        indices = torch.searchsorted(probabilities.cumsum(1), thresholds)
        return self._encode_one_hot(indices.clamp(self.first_indices, self.last_indices))

    def _encode_one_hot(self, indices: Tensor) -> Tensor:
        one_hot = self.uniform_probabilities.new_zeros(len(indices), len(self.uniform_probabilities))
        return one_hot.scatter_(1, indices, 1.0)
