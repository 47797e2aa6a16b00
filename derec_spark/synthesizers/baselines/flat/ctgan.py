"""Trains CT-GAN (Xu et al., 2019) with the ctgan package.

The package serializes only with pickle. The generator and the arrays that decode its output are therefore extracted
after training, and sampling uses only those.
"""

import math
from dataclasses import dataclass

import ctgan
import numpy as np
import pandas as pd
import torch
from ctgan.synthesizers.ctgan import Generator
from torch import Tensor

from derec_spark.encoding.sub_columns import SubColumn
from derec_spark.synthesizers.baselines.flat.column_types import ColumnTypeSplit
from derec_spark.synthesizers.baselines.flat.synthesizer import JoinedTableSynthesizer
from derec_spark.synthesizers.baselines.isolation import isolate_global_state
from derec_spark.synthesizers.networks import export_weights, restore_network, seed_torch
from derec_spark.synthesizers.options import SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights

# Weight keys in stored models. The last two are also the column names that are passed to the package.
GENERATOR_PREFIX, CONDITIONS_KEY = "generator/", "conditions"
NUMERIC_KEY, CATEGORICAL_KEY = "number{}", "category{}"


@dataclass(frozen=True)
class CtganHyperparameters:
    noise_dim: int
    layer_widths: tuple[int, int]
    batch_size: int
    learning_rate: float
    max_epochs: int
    max_steps: int
    max_column_steps: int
    """The limit on step count times column count. The package loops over the columns in each step."""
    max_rows: int
    """The limit on training rows. The package fits a Gaussian mixture to all of them for each numeric column."""


PRESETS = {
    "published": CtganHyperparameters(
        noise_dim=128,
        layer_widths=(256, 256),
        batch_size=500,
        learning_rate=2e-4,
        max_epochs=300,
        max_steps=60_000,
        max_column_steps=10**8,
        max_rows=100_000,
    ),
    "small": CtganHyperparameters(
        noise_dim=32,
        layer_widths=(64, 64),
        batch_size=100,
        learning_rate=2e-3,
        max_epochs=300,
        max_steps=600,
        max_column_steps=15_000,
        max_rows=2000,
    ),
}


class CtganSynthesizer(JoinedTableSynthesizer):
    def fit_codes(
        self, sub_columns: list[SubColumn], codes: np.ndarray, options: TrainingOptions, rng: np.random.Generator
    ) -> Weights:
        type_split, hyperparameters = ColumnTypeSplit.from_vocabulary(self.vocabulary), PRESETS[self.preset]
        max_example_count = (options.steps or hyperparameters.max_steps) * hyperparameters.batch_size
        row_indices = rng.permutation(len(codes))[: min(hyperparameters.max_rows, max_example_count)]
        numeric_codes, categorical_codes = (part[row_indices] for part in type_split.split_codes(codes, rng))
        continuous_columns = {}
        for i, (low, high) in enumerate(self._get_normalized_bin_edges(sub_columns, type_split)):
            continuous_columns[NUMERIC_KEY.format(i)] = rng.uniform(low[numeric_codes[:, i]], high[numeric_codes[:, i]])
        discrete_columns = {CATEGORICAL_KEY.format(i): column for i, column in enumerate(categorical_codes.T)}
        steps_per_epoch = max(len(row_indices) // hyperparameters.batch_size, 1)
        step_count = options.steps or min(
            hyperparameters.max_steps,
            hyperparameters.max_epochs * steps_per_epoch,
            hyperparameters.max_column_steps // codes.shape[1],
        )
        with isolate_global_state(rng, options.device):
            model = ctgan.CTGAN(
                embedding_dim=hyperparameters.noise_dim,
                generator_dim=hyperparameters.layer_widths,
                discriminator_dim=hyperparameters.layer_widths,
                generator_lr=hyperparameters.learning_rate,
                discriminator_lr=hyperparameters.learning_rate,
                batch_size=hyperparameters.batch_size,
                epochs=math.ceil(step_count / steps_per_epoch),
                enable_gpu=options.device != "cpu",
            )
            model.set_device(torch.device(options.device))
            model.fit(pd.DataFrame(continuous_columns | discrete_columns), list(discrete_columns))
        return _extract_weights(model)

    def sample_codes(
        self,
        sub_columns: list[SubColumn],
        weights: Weights,
        row_count: int,
        options: SamplingOptions,
        rng: np.random.Generator,
    ) -> np.ndarray:
        type_split, hyperparameters = ColumnTypeSplit.from_vocabulary(self.vocabulary), PRESETS[self.preset]
        modes = [weights[NUMERIC_KEY.format(i)] for i in range(len(type_split.numeric_indices))]
        codes_by_column = [weights[CATEGORICAL_KEY.format(i)] for i in range(len(type_split.category_counts))]
        # The generator outputs two spans per numeric column (the offset within a mode, then the modes' logits),
        # followed by one span of logits per categorical column.
        span_widths = [width for means, _ in modes for width in (1, len(means))]
        span_widths += [len(category_codes) for category_codes in codes_by_column]
        input_width = hyperparameters.noise_dim + len(weights[CONDITIONS_KEY])
        with seed_torch(rng, options.device), torch.inference_mode():
            generator = Generator(input_width, hyperparameters.layer_widths, sum(span_widths))
            # As in the package, batch normalization uses each batch's own statistics.
            generator = restore_network(generator, weights, options.device, GENERATOR_PREFIX).train()
            batches = [
                _sample_batch(generator, hyperparameters, weights[CONDITIONS_KEY], span_widths, options)
                for _ in range(0, row_count, hyperparameters.batch_size)
            ]
        offsets, sampled_indices = (torch.cat(parts)[:row_count].cpu().numpy() for parts in zip(*batches, strict=True))
        numeric_codes = np.empty((row_count, len(modes)), np.int64)
        bin_edges = self._get_normalized_bin_edges(sub_columns, type_split)
        for i, ((means, scales), (low, high)) in enumerate(zip(modes, bin_edges, strict=True)):
            mode_indices = sampled_indices[:, 2 * i + 1]
            values = means[mode_indices] + scales[mode_indices] * offsets[:, 2 * i]
            numeric_codes[:, i] = np.searchsorted((high[:-1] + low[1:]) / 2, values)
        categorical_codes = sampled_indices[:, 2 * len(modes) :]
        for column, category_codes in zip(categorical_codes.T, codes_by_column, strict=True):
            column[:] = category_codes[column]
        return type_split.merge_codes(numeric_codes, categorical_codes)

    def _get_normalized_bin_edges(
        self, sub_columns: list[SubColumn], type_split: ColumnTypeSplit
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the lower and upper bin edges of each numeric column, with the column's range scaled to [0, 1]."""
        bin_edges = []
        for column_index, bin_count in zip(type_split.numeric_indices, type_split.bin_counts, strict=True):
            i = self.vocabulary.nonconstant_indices[column_index]
            levels = self.vocabulary.levels[i][:bin_count]
            low, high = sub_columns[i].lower_bounds[levels], sub_columns[i].upper_bounds[levels] + 1
            bin_edges.append(((low - low[0]) / (high[-1] - low[0]), (high - low[0]) / (high[-1] - low[0])))
        return bin_edges


def _extract_weights(model: ctgan.CTGAN) -> Weights:
    """Return the arrays of `model` that sampling needs.

    These are the generator's parameters, the probabilities of its conditions, the means and scales of each numeric
    column's mixture modes, and each categorical column's codes in one-hot order.
    """
    condition_probabilities = model._data_sampler._discrete_column_category_prob.ravel()
    weights = export_weights(model._generator, GENERATOR_PREFIX)
    weights[CONDITIONS_KEY] = condition_probabilities[condition_probabilities > 0]
    for transform_info in model._transformer._column_transform_info_list:
        if transform_info.column_type == "discrete":
            weights[transform_info.column_name] = np.array(transform_info.transform.dummies, np.int64)
        else:
            mixture = transform_info.transform._bgm_transformer
            scales = transform_info.transform.STD_MULTIPLIER * np.sqrt(mixture.covariances_.ravel())
            modes = np.stack([mixture.means_.ravel(), scales])
            weights[transform_info.column_name] = modes[:, transform_info.transform.valid_component_indicator]
    return weights


def _sample_batch(
    generator: Generator,
    hyperparameters: CtganHyperparameters,
    condition_probabilities: np.ndarray,
    span_widths: list[int],
    options: SamplingOptions,
) -> tuple[Tensor, Tensor]:
    """Run `generator` on one batch, and return two matrices with a column for each of `span_widths`.

    The first holds the tanh of each span's first output. The second holds an index sampled from the span's softmax by
    the Gumbel-max trick.
    """
    batch_size = hyperparameters.batch_size
    conditions = torch.zeros(batch_size, len(condition_probabilities))
    if len(condition_probabilities):
        condition_indices = torch.multinomial(torch.tensor(condition_probabilities), batch_size, replacement=True)
        conditions.scatter_(1, condition_indices[:, None], 1.0)
    noise = torch.randn(batch_size, hyperparameters.noise_dim)
    outputs = generator(torch.cat([noise, conditions], 1).to(options.device))
    gumbel_logits = outputs / options.temperature - torch.empty_like(outputs).exponential_().log()
    offsets = outputs[:, np.cumsum(span_widths) - span_widths].tanh()
    return offsets, torch.stack([span.argmax(1) for span in gumbel_logits.split(span_widths, 1)], 1)
