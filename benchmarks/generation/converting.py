"""The two models, and writing one as a GGUF file of 16-bit floats."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    merges: list[str]
    special: set[int]
    pre_tokenizer: str


@dataclass(frozen=True)
class Llama:
    """A model of the Llama architecture whose head is its embedding. `weight` takes a name and a shape."""

    config: Any
    vocabulary: Vocabulary
    weight: Callable[[str, torch.Size], torch.Tensor]


def _smollm_folder() -> Path:
    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def _smollm_vocabulary() -> Vocabulary:
    described = json.loads((_smollm_folder() / "tokenizer.json").read_text())
    ids, merges = described["model"]["vocab"], described["model"]["merges"]
    return Vocabulary(
        sorted(ids, key=ids.get),
        [each if isinstance(each, str) else " ".join(each) for each in merges],
        {token["id"] for token in described["added_tokens"]},
        "smollm",
    )


def _smollm() -> Llama:
    weights = load_file(_smollm_folder() / "model.safetensors")
    config = transformers.AutoConfig.from_pretrained(_smollm_folder())
    return Llama(config, _smollm_vocabulary(), lambda name, _: weights[name])


def _grown(base: Vocabulary, size: int) -> Vocabulary:
    """Adds tokens made of two others. As in Llama 3, every way to cut a token in two is a merge."""
    draw, tokens = random.Random(0), dict.fromkeys(base.tokens)
    common = [token for index, token in enumerate(base.tokens[:4000]) if index not in base.special]
    endings = [token for token in common if token.isascii() and token.isalpha()]
    while len(tokens) < size:
        tokens[draw.choice(common) + draw.choice(endings)] = None
    cuts = [(token[:at], token[at:]) for token in tokens for at in range(1, len(token))]
    merges = [f"{left} {right}" for left, right in cuts if left in tokens and right in tokens]
    return Vocabulary(list(tokens), merges, base.special, "llama-bpe")


def _one_billion() -> Llama:
    """The shape of Llama 3.2 1B, with seeded random weights."""
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        tie_word_embeddings=True,
    )
    seeded = torch.Generator().manual_seed(0)

    def weight(_: str, shape: torch.Size) -> torch.Tensor:
        return torch.empty(shape).normal_(len(shape) == 1, config.initializer_range, generator=seeded)

    return Llama(config, _grown(_smollm_vocabulary(), config.vocab_size), weight)


MODELS = {"smol": _smollm, "1b": _one_billion}


def _add_metadata(writer: gguf.GGUFWriter, config: Any, vocabulary: Vocabulary) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)

    chat = json.loads((_smollm_folder() / "tokenizer_config.json").read_text())
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([kinds[index in vocabulary.special] for index in range(config.vocab_size)])
    writer.add_token_merges(vocabulary.merges)
    writer.add_bos_token_id(vocabulary.tokens.index(chat["bos_token"]))
    writer.add_eos_token_id(vocabulary.tokens.index(chat["eos_token"]))
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])


def _tensors(model: Llama) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(model.config).named_parameters()
    for name, parameter in parameters:
        weight = model.weight(name, parameter.shape)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # ggml rotates neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        narrowed = weight.half() if weight.dim() == 2 else weight.float()
        yield names.get_name(name, try_suffixes=(".weight",)), narrowed.numpy()


def write(name: str, path: Path) -> None:
    model, writer = MODELS[name](), gguf.GGUFWriter(path, "llama")
    _add_metadata(writer, model.config, model.vocabulary)
    for tensor in _tensors(model):
        writer.add_tensor(*tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
