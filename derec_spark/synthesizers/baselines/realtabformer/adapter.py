"""Wraps every call into the realtabformer package, and works around its bugs.

Codes are passed as string tokens such as "v7", because the package's own preprocessing alters numbers, dates and
booleans.
"""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from realtabformer import REaLTabFormer
from realtabformer.data_utils import ModelFileName, SpecialTokens, TabularArtefact
from realtabformer.rtf_analyze import SyntheticDataBench
from realtabformer.rtf_trainer import SaveEpochEndCallback
from transformers import EncoderDecoderConfig, GPT2Config, LogitsProcessor, LogitsProcessorList

from derec_spark.synthesizers.networks import build_state_dict, export_weights
from derec_spark.synthesizers.options import Preset, SamplingOptions, TrainingOptions
from derec_spark.synthesizers.serialization import Weights

WINDOW_KEY = "window"
PARENT_MODEL_NAME = "parent"
SAMPLING_ATTRIBUTES = (
    "model_type",
    "columns",
    "column_dtypes",
    "column_has_missing",
    "processed_columns",
    "vocab",
    "col_idx_ids",
    "col_transform_data",
    "in_col_transform_data",
    "tabular_max_length",
    "tabular_col_size",
    "relational_max_length",
    "relational_col_size",
)
"""The attributes of a REaLTabFormer that sampling reads."""
SAMPLING_BATCH_SIZE = 256


@dataclass(frozen=True)
class RealtabformerHyperparameters:
    gpt2_config: dict[str, Any]
    batch_size: int
    accumulation_steps: int
    learning_rate: float
    max_steps: int
    """The limit on optimizer steps per network."""
    max_parent_epochs: int
    max_child_epochs: int
    max_critic_rounds: int
    bootstrap_count: int
    max_window_tokens: int


PRESETS = {
    "published": RealtabformerHyperparameters(
        gpt2_config={"n_layer": 6},
        batch_size=8,
        accumulation_steps=4,
        learning_rate=5e-5,
        max_steps=100_000,
        max_parent_epochs=1000,
        max_child_epochs=100,
        max_critic_rounds=200,
        bootstrap_count=500,
        max_window_tokens=512,
    ),
    "small": RealtabformerHyperparameters(
        gpt2_config={
            "n_layer": 2,
            "n_embd": 64,
            "n_head": 4,
            "activation_function": "gelu_pytorch_tanh",
            # With GPT-2's default of 0.02, a decoder this narrow needs too many steps to attend to the parent.
            "initializer_range": 0.125,
            "resid_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
        batch_size=32,
        accumulation_steps=1,
        learning_rate=4e-3,
        max_steps=200,
        max_parent_epochs=24,
        max_child_epochs=40,
        max_critic_rounds=3,
        bootstrap_count=20,
        max_window_tokens=96,
    ),
}


class _PatchedRealtabformer(REaLTabFormer):
    def _build_tabular_trainer(self, *args: Any, **kwargs: Any) -> Any:
        """Build a trainer without the 500 MB checkpoint per epoch. The critic resumes only from the end of a round."""
        trainer = super()._build_tabular_trainer(*args, **kwargs)
        trainer.remove_callback(SaveEpochEndCallback)
        return trainer


def get_window_size(column_count: int, preset: Preset) -> int:
    """Return the row limit of a window. A row has `column_count` tokens plus 2 delimiters, and the window 2 more."""
    return max(1, (PRESETS[preset].max_window_tokens - 2) // (column_count + 2))


def get_max_examples(options: TrainingOptions) -> int:
    """Return the number of rows or windows that the step budget of `options` can visit once, but at least 100."""
    hyperparameters = PRESETS[options.resolved_preset]
    step_count = options.steps or hyperparameters.max_steps
    return max(100, step_count * hyperparameters.batch_size * hyperparameters.accumulation_steps)


def fit_parent(codes: np.ndarray, directory: Path, options: TrainingOptions, rng: np.random.Generator) -> REaLTabFormer:
    """Train a tabular model on `codes`. The package's overfitting critic selects the epoch to keep."""
    hyperparameters = PRESETS[options.resolved_preset]
    config = GPT2Config(n_positions=codes.shape[1] + 2, **hyperparameters.gpt2_config)
    model = _build_model(
        "tabular", len(codes), hyperparameters.max_parent_epochs, directory, options, rng, tabular_config=config
    )
    try:
        with _disable_critic_fillna():
            model.fit(
                _format_tokens(codes),
                device=options.device,
                num_bootstrap=hyperparameters.bootstrap_count,
                n_critic=max(min(5, model.epochs), math.ceil(model.epochs / hyperparameters.max_critic_rounds)),
                qt_max="compute",
                save_full_every_epoch=0,
                gen_kwargs={"top_k": 0, "gen_batch": min(len(codes), SAMPLING_BATCH_SIZE)},
            )
    except (OSError, ValueError):
        if not _has_only_unscored_checkpoint(model.checkpoints_dir):
            raise
    return model


@contextmanager
def _disable_critic_fillna() -> Iterator[None]:
    """Skip the critic's column-wise fillna, which takes most of its time. Its one-hot columns have no nulls."""
    original = SyntheticDataBench.preprocess_data
    SyntheticDataBench.preprocess_data = staticmethod(partial(original, fillna=False))
    try:
        yield
    finally:
        SyntheticDataBench.preprocess_data = staticmethod(original)


def _has_only_unscored_checkpoint(checkpoint_directory: Path) -> bool:
    """Return whether `checkpoint_directory` has the last epoch's checkpoint but none that the critic scored.

    The package then crashes on loading an empty directory, as in appendix F of the paper. The model still has the
    weights of the last epoch.
    """
    saved_names = {path.parent.name for path in checkpoint_directory.glob("*/model.safetensors")}
    scored_names = {TabularArtefact.best_disc_model, TabularArtefact.not_best_disc_model}
    return TabularArtefact.last_epoch_model in saved_names and not saved_names & scored_names


def fit_child(
    parent_directory: Path,
    parent_codes: np.ndarray,
    child_codes: np.ndarray,
    row_counts: np.ndarray,
    directory: Path,
    options: TrainingOptions,
    rng: np.random.Generator,
) -> REaLTabFormer:
    """Train a relational model whose encoder is the parent model saved in `parent_directory`.

    Training window i consists of row i of `parent_codes` and the next `row_counts[i]` rows of `child_codes`.
    """
    hyperparameters = PRESETS[options.resolved_preset]
    position_count = int(row_counts.max()) * (child_codes.shape[1] + 2) + 4
    decoder_config = GPT2Config(n_positions=position_count, **hyperparameters.gpt2_config).to_dict()
    model = _build_model(
        "relational",
        len(parent_codes),
        hyperparameters.max_child_epochs,
        directory,
        options,
        rng,
        relational_config=EncoderDecoderConfig(encoder=dict(decoder_config), decoder=decoder_config),
        parent_realtabformer_path=parent_directory,
        output_max_length=None,
        save_strategy="no",
    )
    keys = np.arange(len(parent_codes))
    child_frame = _format_tokens(child_codes).assign(**{WINDOW_KEY: keys.repeat(row_counts)})
    parent_frame = _format_tokens(parent_codes).assign(**{WINDOW_KEY: keys})
    model.fit(child_frame, parent_frame, join_on=WINDOW_KEY, device=options.device)
    return model


def sample_parent(model: REaLTabFormer, row_count: int, options: SamplingOptions) -> np.ndarray:
    tokens = model.sample(row_count, gen_batch=min(row_count, SAMPLING_BATCH_SIZE), **_get_sampling_kwargs(options))
    return _parse_tokens(tokens)


def sample_child(
    model: REaLTabFormer, parent_codes: np.ndarray, row_counts: np.ndarray, options: SamplingOptions
) -> np.ndarray:
    """Sample `row_counts[i]` child rows for row i of `parent_codes`.

    Windows of similar row count are sampled in one batch at the largest count, and then truncated.
    """
    child_codes = np.empty((row_counts.sum(), len(model.columns)), np.int64)
    start_indices, order = np.cumsum(row_counts) - row_counts, np.argsort(row_counts, kind="stable")
    for batch_indices in np.array_split(order, math.ceil(len(order) / SAMPLING_BATCH_SIZE)):
        max_row_count = int(row_counts[batch_indices].max())
        sampled_frame = model.sample(
            input_unique_ids=batch_indices,
            input_df=_format_tokens(parent_codes[batch_indices]),
            related_num=max_row_count,
            gen_batch=SAMPLING_BATCH_SIZE,
            constrain_tokens_gen=False,
            logits_processor=LogitsProcessorList([_RowGrammarProcessor(model)]),
            **_get_sampling_kwargs(options),
        )
        is_requested = np.arange(max_row_count) < row_counts[batch_indices, None]
        row_indices = start_indices[batch_indices, None] + np.arange(max_row_count)
        child_codes[row_indices[is_requested]] = _parse_tokens(sampled_frame)[is_requested.ravel()]
    return child_codes


class _RowGrammarProcessor(LogitsProcessor):
    """Masks the tokens that are invalid at a position. The package's own constraint calls Python per sequence."""

    def __init__(self, model: REaLTabFormer) -> None:
        token_ids = model.vocab["decoder"]["token2id"]
        cell_token_ids = [model.col_idx_ids[i] for i in range(model.relational_col_size)]
        self._start_token_ids = [token_ids[SpecialTokens.BOS]]
        self._row_token_ids = [[token_ids[SpecialTokens.BMEM]], *cell_token_ids, [token_ids[SpecialTokens.EMEM]]]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        position = input_ids.shape[1] - 2
        allowed_token_ids = (
            self._start_token_ids if position < 0 else self._row_token_ids[position % len(self._row_token_ids)]
        )
        masked_scores = torch.full_like(scores, -torch.inf)
        masked_scores[:, allowed_token_ids] = scores[:, allowed_token_ids]
        return masked_scores


def export_model(model: REaLTabFormer, name: str) -> Weights:
    """Return the arrays that sampling needs, under the prefix `name`.

    The package's own files are unsuitable: they are pickles, and contain paths and timestamps.
    """
    config_name = "tabular_config" if model.model_type == "tabular" else "relational_config"
    attributes = {key: getattr(model, key) for key in SAMPLING_ATTRIBUTES}
    attributes[config_name] = getattr(model, config_name).to_dict()
    attribute_bytes = np.frombuffer(json.dumps(attributes).encode(), np.uint8)
    network_weights = export_weights(model.model, f"{name}/network/")
    # A child model's encoder is a frozen copy of the parent network, which is exported separately.
    non_encoder_weights = {
        key: value for key, value in network_weights.items() if not key.startswith(f"{name}/network/encoder.")
    }
    return non_encoder_weights | {f"{name}/attributes": attribute_bytes}


def write_model_directory(weights: Weights, name: str, directory: Path) -> Path:
    """Write the exported model `name` to `directory` in the package's file format, and return `directory`."""
    attributes = json.loads(weights[f"{name}/attributes"].tobytes(), object_hook=_remove_remote_code_keys)
    directory.mkdir(parents=True)
    (directory / ModelFileName.rtf_config_json).write_text(json.dumps(attributes))
    state_dict = build_state_dict(weights, f"{name}/network/")
    if name != PARENT_MODEL_NAME:
        parent_state_dict = build_state_dict(weights, f"{PARENT_MODEL_NAME}/network/transformer.")
        state_dict |= {f"encoder.{key}": tensor for key, tensor in parent_state_dict.items()}
    torch.save(state_dict, directory / ModelFileName.rtf_model_pt)
    return directory


def load_model(weights: Weights, name: str, directory: Path) -> REaLTabFormer:
    return REaLTabFormer.load_from_dir(write_model_directory(weights, name, directory))


def _remove_remote_code_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without the keys that can make transformers download and run code."""
    return {key: value for key, value in settings.items() if "implementation" not in key and key != "auto_map"}


def _build_model(
    model_type: str,
    example_count: int,
    max_epochs: int,
    directory: Path,
    options: TrainingOptions,
    rng: np.random.Generator,
    **model_kwargs: Any,
) -> REaLTabFormer:
    hyperparameters, seed = PRESETS[options.resolved_preset], int(rng.integers(1, 2**31))
    # The critic resumes training by epochs, so the step budget is rounded to whole epochs.
    steps_per_epoch = math.ceil(example_count / (hyperparameters.batch_size * hyperparameters.accumulation_steps))
    epoch_budget = max(1, (options.steps or hyperparameters.max_steps) // steps_per_epoch)
    model = _PatchedRealtabformer(
        model_type,
        checkpoints_dir=str(directory),
        epochs=epoch_budget if options.steps else min(max_epochs, epoch_budget),
        batch_size=hyperparameters.batch_size,
        gradient_accumulation_steps=hyperparameters.accumulation_steps,
        learning_rate=hyperparameters.learning_rate,
        random_state=seed,
        seed=seed,
        use_cpu=options.device == "cpu",
        fp16=options.device != "cpu",
        save_steps=sys.maxsize,
        save_total_limit=1,
        report_to="none",
        disable_tqdm=True,
        **model_kwargs,
    )
    del model.training_args_kwargs["overwrite_output_dir"]  # Transformers 5 rejects it.
    return model


def _get_sampling_kwargs(options: SamplingOptions) -> dict[str, Any]:
    """Return the keywords for `REaLTabFormer.sample`. top_k=0 disables the default limit to the top 50 tokens."""
    return {"device": options.device, "temperature": float(options.temperature), "top_k": 0}


def _format_tokens(codes: np.ndarray) -> pd.DataFrame:
    return "v" + pd.DataFrame(codes).add_prefix("c").astype(str)


def _parse_tokens(tokens: pd.DataFrame) -> np.ndarray:
    return np.char.lstrip(tokens.to_numpy(str), "v").astype(np.int64)
