"""Reads a model's settings and tokenizer with transformers, which a model in the disk cache does without."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from quantir.errors import InvalidModelError, UsageError
from quantir.extras import require
from quantir.frontend.checkpoint_files import read_config
from quantir.llm.settings import Settings

_GGUF = "quantir.frontend.huggingface.gguf"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def read_configs(model: Any) -> tuple[Any, dict[str, Any]]:
    """The configuration of a model or a checkpoint, and its generation settings."""
    if not isinstance(model, Path):
        generation = getattr(model, "generation_config", None)
        return model.config, generation.to_dict() if generation else {}
    if model.is_file():
        return require(_GGUF).load_config(model), {}
    stored = read_config(model)  # Says best what is wrong with a missing or malformed file.
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # A configuration's faults surface as any type.
        raise InvalidModelError(f"{model}: transformers cannot read config.json: {error}") from error
    name = "generation_config.json"
    return config, read_config(model, name) if (model / name).exists() else stored


def read_settings(model: Any) -> Settings:
    whole, generation = read_configs(model)
    config = whole if whole.is_encoder_decoder else whole.get_text_config()

    def tokens(*keys: str) -> list[int]:
        values = (each for key in keys for each in (generation.get(key), getattr(config, key, None)))
        return [int(token) for each in values if each is not None for token in np.atleast_1d(each)]

    context = next(filter(None, (getattr(config, key, None) for key in _CONTEXT_KEYS)), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if context and rope.get("rope_type") == "dynamic":
        context = int(context * rope["factor"])
    size = getattr(config, "vocab_size", None) or whole.get_text_config(decoder=True).vocab_size
    settings = Settings(size, context, tokens("eos_token_id"))
    if not whole.is_encoder_decoder:
        return settings
    if not (starts := tokens("decoder_start_token_id", "bos_token_id")):
        raise InvalidModelError(
            "The model has an encoder, and its settings name no `decoder_start_token_id`."
        )
    bad_tokens = [words[0] for words in generation.get("bad_words_ids") or () if len(words) == 1]
    return replace(
        settings,
        start_token=starts[0],
        suppressed=[
            token for token in (*(generation.get("suppress_tokens") or ()), *bad_tokens) if token < size
        ],
        suppressed_first=[token for token in generation.get("begin_suppress_tokens") or () if token < size],
        forced_first=generation.get("forced_bos_token_id"),
        forced_last=generation.get("forced_eos_token_id"),
        languages={name.strip("<|>"): token for name, token in (generation.get("lang_to_id") or {}).items()},
        tasks=generation.get("task_to_id") or {},
        no_timestamps=generation.get("no_timestamps_token_id"),
        latest_first_timestamp=generation.get("max_initial_timestamp_index"),
    )


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    if os.fspath(source).lower().endswith(".gguf") and os.path.isfile(source):
        return require(_GGUF).load_tokenizer(Path(source))
    # Given a folder with no tokenizer, transformers makes an empty one.
    if not source or (
        os.path.isdir(source) and not any(Path(source, name).exists() for name in _TOKENIZER_FILES)
    ):
        raise UsageError(
            f"There is no tokenizer with {source or 'this model'}. Name one with the option `tokenizer`."
        )
    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UsageError(f"The tokenizer of {source} cannot be loaded: {error}") from error
