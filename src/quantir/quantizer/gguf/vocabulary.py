"""From a model's tokenizer to the keys from which llama.cpp builds its own.

A file names its pre-tokenizer and does not spell it out. The name is found by trying the reader's on a text.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from gguf import TokenType

from quantir.errors import UnsupportedError, UsageError
from quantir.frontend.checkpoint_files import read_config
from quantir.frontend.huggingface.gguf.pre_tokenizers import PRE_TOKENIZERS
from quantir.frontend.huggingface.gguf.tokenizer import end_tokens, read_tokenizer

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# No two of the reader's pre-tokenizers cut this alike, and of the normalizers only NFC leaves it unchanged.
_PROBE = (
    "Hello, world! It's what they'LL say: camelCase HTTPServer (x+y)=`z`; a/b./\n/c $5 ...\n\n"
    "    if n >= 1234567:\r\n\treturn  3.14 or   42nd\n \n caf\u00e9 \ufb01n x\u00b2 \u041c\u0438\u0440 "
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\u3002ok\ud55c\uae00 \U0001f999 end  "
)


def tokenizer_metadata(folder: Path | None, config: Any) -> dict[str, Any]:
    """In the types of the reader's `Contents`."""
    if folder is None or not any((folder / name).exists() for name in _FILES):
        raise UsageError("It has no tokenizer. Put the tokenizer's files in the model's folder.")
    tokenizer, rules = _load(folder)
    model = json.loads(rules.to_str())["model"]
    if model["type"] != "BPE":
        raise UnsupportedError(f"Its tokenizer is {model['type']}, and the supported kind is BPE.")
    tokens, types = _tokens(tokenizer, model, config.vocab_size)
    keys = _sentence_piece(rules, model, tokens) if model["byte_fallback"] else _byte_pairs(rules, model)
    keys |= {"tokens": tokens, "token_type": np.array(types, np.int32), **_special_tokens(tokenizer, tokens)}
    metadata = {_PREFIX + key: value for key, value in keys.items()} | _chat_templates(tokenizer)
    metadata |= _other_ends(folder, config, metadata)
    # llama.cpp lets special tokens swallow the white space after them only in a model of this name.
    greedy = {token.content for token in tokenizer.added_tokens_decoder.values() if token.rstrip}
    if "<|end|>" in greedy and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(tokens):
        metadata["general.name"] = "Phi-3"

    wanted = rules.encode(_PROBE, add_special_tokens=False).ids
    if read_tokenizer(metadata).encode(_PROBE, add_special_tokens=False) != wanted:
        raise UnsupportedError(
            "llama.cpp would cut a trial text into other tokens than its tokenizer does, "
            f"which has the normalizer {rules.normalizer!s:.200}."
        )
    return metadata


def _load(folder: Path) -> tuple[Any, Any]:
    """transformers' tokenizer, and the rules in tokenizer.json, some of which its classes replace."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        path = folder / "tokenizer.json"
        rules = tokenizers.Tokenizer.from_file(str(path)) if path.exists() else tokenizer.backend_tokenizer
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UsageError(f"Its tokenizer cannot be loaded: {error}") from error
    rules.no_padding()
    rules.no_truncation()
    return tokenizer, rules


def _tokens(tokenizer: Any, model: Mapping[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """One for each row of the embedding. An added token that has no row is left out."""
    if (count := max(model["vocab"].values(), default=0) + 1) > size:
        raise UnsupportedError(f"Its tokenizer has {count} tokens, and its embedding only {size}.")
    entries = {index: (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)}
    for text, index in model["vocab"].items():
        entries[index] = text, TokenType.NORMAL
    for index, token in tokenizer.added_tokens_decoder.items():
        kind = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        # llama.cpp prints a user-defined token as it is spelled, which is wrong for Gemma's runs of spaces.
        is_spaces = model["byte_fallback"] and not token.content.strip(_SPACE)
        entries[index] = token.content, TokenType.NORMAL if is_spaces else kind
    for index, (text, _) in entries.items() if model["byte_fallback"] else ():
        if _BYTE_TOKEN.fullmatch(text) or text == model["unk_token"]:
            entries[index] = text, TokenType.UNKNOWN if text == model["unk_token"] else TokenType.BYTE
    return [entries[index][0] for index in range(size)], [entries[index][1] for index in range(size)]


def _sentence_piece(rules: Any, model: Mapping[str, Any], tokens: list[str]) -> dict[str, Any]:
    """A token's score falls with the rank of the first merge that makes it."""
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(map("".join, model["merges"])))}
    return {
        "model": "llama",
        "scores": np.array([-ranks.get(token, len(ranks)) for token in tokens], np.float32),
        "add_space_prefix": rules.encode("a", add_special_tokens=False).tokens != ["a"],
    }


def _byte_pairs(rules: Any, model: Mapping[str, Any]) -> dict[str, Any]:
    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    for name, row in PRE_TOKENIZERS.items():
        if row.whole_words == model["ignore_merges"] and words(row.words()) == words(rules.pre_tokenizer):
            return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}
    raise UnsupportedError(
        f"Quantir has no name in llama.cpp for its pre-tokenizer, {rules.pre_tokenizer!s:.300}."
    )


def _special_tokens(tokenizer: Any, tokens: list[str]) -> dict[str, Any]:
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
    }
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    before = [tokenizer.bos_token_id] * (framed[:1] != bare[:1])
    after = [tokenizer.eos_token_id] * (framed[-1:] != bare[-1:])
    if framed != [*before, *bare, *after]:
        raise UnsupportedError(
            f"Its tokenizer writes 'a' as {tokenizer.convert_ids_to_tokens(framed)}, "
            "and llama.cpp can add only the beginning and the end token."
        )
    named = {key: index for key, index in ids.items() if index is not None and index < len(tokens)}
    return named | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _other_ends(folder: Path, config: Any, metadata: Mapping[str, Any]) -> dict[str, int]:
    """The tokens that end generation and that llama.cpp would not know, under the keys that are free."""
    name = "generation_config.json"
    generation = read_config(folder, name) if (folder / name).exists() else {}
    ends = generation.get("eos_token_id", config.eos_token_id)
    listed, known = [ends] if isinstance(ends, int) else ends or [], end_tokens(metadata)
    missing = [
        index for index in dict.fromkeys(listed) if index not in known and 0 <= index < config.vocab_size
    ]
    free = [key for role in ("eos", "eot", "eom") if (key := f"{_PREFIX}{role}_token_id") not in metadata]
    if len(missing) > len(free):
        raise UnsupportedError(f"Its `eos_token_id` is {listed}, and GGUF has keys for three end tokens.")
    return dict(zip(free, missing, strict=False))


def _chat_templates(tokenizer: Any) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()}
    others = [name for name in named if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})
