"""The tokenizer in a GGUF file, as a transformers tokenizer that gives llama.cpp's tokens.

transformers' own conversion does not: it knows few of the pre-tokenizers, and it turns the scores of a
SentencePiece vocabulary into ranked merges, which break ties in another way.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers
from gguf import TokenType

from quantir.errors import UnsupportedError
from quantir.frontend.ggml_vocabulary import BytePairs, SentencePiece, Vocabulary
from quantir.frontend.huggingface.gguf.metadata import Metadata
from quantir.frontend.huggingface.gguf.pre_tokenizers import PRE_TOKENIZERS

# Many files name only one of their end tokens, so llama.cpp also knows them by their text.
_END_TEXTS = {
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# By `tokenizer.ggml.model`, the tokens of a file that names none.
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {}}


# Older pickles have the rules under these names.
_SentencePiece, _BytePairs = SentencePiece, BytePairs


class GgufTokenizer(Vocabulary, transformers.PreTrainedTokenizer):
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(
        self,
        tokens: Sequence[str],
        types: Sequence[int],
        rule: SentencePiece | BytePairs,
        greedy: Callable[[str], bool],
        **options: Any,
    ) -> None:
        Vocabulary.__init__(self, tokens, types, rule, greedy)
        transformers.PreTrainedTokenizer.__init__(self, token_type_ids_pattern="all_zeros", **options)

    @property
    def vocab_size(self) -> int:
        return len(self._tokens)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def _convert_token_to_id(self, token: str) -> int:
        return self.id_of(token, self.unk_token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._tokens[index]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.text_of([self._ids[token] for token in tokens])

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        return self.text_of([token_ids] if isinstance(token_ids, int) else token_ids, skip_special_tokens)


def read_tokenizer(metadata: Mapping[str, Any]) -> GgufTokenizer:
    advice = "Name another tokenizer with the option `tokenizer`."
    with Metadata(metadata, "tokenizer.ggml", advice) as keys:
        model = keys.scalar("model", str)
        if model not in _DEFAULT_IDS:
            raise UnsupportedError(f"Its tokenizer is of the kind {model!r:.80}, not llama or gpt2. {advice}")
        tokens = keys.texts("tokens")
        types = keys.numbers("token_type", len(tokens), TokenType.NORMAL)
        types = [
            TokenType.CONTROL if t in _END_TEXTS else kind for t, kind in zip(tokens, types, strict=True)
        ]
        rule, adds_bos = (
            _sentence_piece(keys, tokens) if model == "llama" else _byte_pairs(keys, tokens, advice)
        )

        roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        ids = {option: _token_id(keys, role, len(tokens)) for role, option in roles.items()}
        named = {option: tokens[index] for option, index in ids.items() if index is not None}
        added = [
            role
            for role, default in (("bos", adds_bos), ("eos", False))
            if keys.scalar(f"add_{role}_token", bool, default) and f"{role}_token" in named
        ]
        for key in ("remove_extra_whitespaces", "normalizer.nfc", "normalizer.lowercase"):
            keys.only(key, False)
        for role in ("sep", "unknown", "padding", "mask"):
            keys.only(f"add_{role}_token", False)
        keys.ignore("clean_spaces", "token_type_count")  # Text is given as the model wrote it.
        keys.skip(*(key for key in keys if key.endswith(("_token_id", "_token_ids"))))

    # No key says that Phi-3's special tokens swallow white space. llama.cpp goes by the model's name.
    is_phi3 = re.search("phi-?3", Metadata(metadata, "general").scalar("name", str, ""), re.IGNORECASE)
    return GgufTokenizer(
        tokens,
        types,
        rule,
        lambda token: bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>"),
        special_tokens_pattern="_".join(added) or None,
        chat_template=Metadata(metadata, "tokenizer").scalar("chat_template", str, "") or None,
        **named,
    )


def _sentence_piece(keys: Metadata, tokens: Sequence[str]) -> tuple[SentencePiece, bool]:
    keys.ignore("pre", "merges")  # The scores say the same.
    scores = keys.numbers("scores", len(tokens))
    ranks = {token: -score for token, score in zip(tokens, scores, strict=True)}
    return SentencePiece(ranks, keys.scalar("add_space_prefix", bool, True)), True


def _byte_pairs(keys: Metadata, tokens: Sequence[str], advice: str) -> tuple[BytePairs, bool]:
    keys.ignore("scores", "add_space_prefix")  # llama.cpp applies them only to SentencePiece.
    if (name := keys.scalar("pre", str, "") or "default") not in PRE_TOKENIZERS:
        raise UnsupportedError(f"Quantir does not know its pre-tokenizer, {name!r:.80}. {advice}")
    row = PRE_TOKENIZERS[name]
    ranks = {merge: rank for rank, merge in reversed(list(enumerate(keys.texts("merges"))))}
    return BytePairs(ranks, row.words(), frozenset(tokens if row.whole_words else ())), row.adds_bos


def _token_id(keys: Metadata, role: str, count: int) -> int | None:
    """Converters write an id past the vocabulary for a token that the model lacks."""
    default = _DEFAULT_IDS.get(keys.scalar("model", str, ""), {}).get(role, count)
    index = keys.scalar(f"{role}_token_id", int, default)
    return index if index < count else None


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end a text or a turn, even if the rest of the tokenizer cannot be read."""
    keys = Metadata(metadata, "tokenizer.ggml")
    tokens = keys.texts("tokens") if keys.has("tokens") else []
    named = (_token_id(keys, role, len(tokens)) for role in _END_ROLES)
    listed = [int(index) for index in keys.numbers("eos_token_ids") if 0 <= index < len(tokens)]
    known = (index for index, token in enumerate(tokens) if token in _END_TEXTS)
    return list(dict.fromkeys(index for index in (*named, *listed, *known) if index is not None))
