"""From text to the tokens of a GGUF file and back, as llama.cpp does it.

A cached model's tokenizer is made of this too, so it imports neither transformers nor the `gguf` package.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, models

from quantir.errors import InputError

# The file's token types.
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 2, 3, 4, 5, 6
_HIDDEN = (_CONTROL, _UNKNOWN)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte that is a visible character of Latin-1 is written as that, and the others in order from U+0100.
_INVISIBLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF_LETTER = {
    chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): bytes([byte]) for byte in range(256)
}


def _merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """From its characters, join the neighbours of the lowest rank, leftmost first, while any have a rank."""
    pieces = ["", *word, ""]
    before, after = list(range(-1, len(pieces) - 1)), list(range(1, len(pieces) + 1))
    queue: list[tuple[float, int, str, str]] = []

    def offer(left: int) -> None:
        pair = pieces[left], pieces[after[left]]
        if all(pair) and (found := rank(*pair)) is not None:
            heapq.heappush(queue, (found, left, *pair))

    for left in range(1, len(word)):
        offer(left)
    while queue:
        _, left, first, second = heapq.heappop(queue)
        if (pieces[left], pieces[right := after[left]]) == (first, second):
            pieces[left], pieces[right] = first + second, ""
            after[left], before[after[right]] = after[right], left
            offer(before[left])
            offer(left)
    return list(filter(None, pieces))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@dataclass(frozen=True)
class SentencePiece:
    """Pieces join if they make a token, by its score. A character that has no token is spelled in bytes."""

    ranks: dict[str, float]
    space_prefix: bool

    def split(self, text: str) -> Iterator[str]:
        spelled = (" " * self.space_prefix + text).replace(" ", _SPACE)
        for piece in _merge(spelled, lambda left, right: self.ranks.get(left + right)):
            yield from [piece] if piece in self.ranks else (f"<0x{byte:02X}>" for byte in _utf8(piece))

    def spell(self, token: str) -> bytes:
        return _utf8(token.replace(_SPACE, " "))


@dataclass(frozen=True)
class BytePairs:
    """Each byte is written as a letter. A merge is two pieces with a space between them."""

    ranks: dict[str, int]
    words: Any
    whole_words: frozenset[str]
    space_prefix = False

    def split(self, text: str) -> Iterator[str]:
        for word, _ in self.words.pre_tokenize_str(text):
            is_whole = word in self.whole_words
            yield from (
                [word] if is_whole else _merge(word, lambda left, right: self.ranks.get(f"{left} {right}"))
            )

    def spell(self, token: str) -> bytes:
        return b"".join(_BYTE_OF_LETTER.get(letter) or _utf8(letter) for letter in token)


class Vocabulary:
    """Control and user-defined tokens are found first, the longest first, and `rule` splits what is between.

    Those that are `greedy` swallow the white space after them.
    """

    def __init__(
        self,
        tokens: Sequence[str],
        types: Sequence[int],
        rule: SentencePiece | BytePairs,
        greedy: Callable[[str], bool],
    ) -> None:
        self._tokens, self._types, self._rule = tokens, types, rule
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        kinds = (*_HIDDEN, _USER_DEFINED)
        whole = [token for token, kind in zip(tokens, types, strict=True) if kind in kinds and token]
        self._whole = {token: greedy(token) for token in sorted(whole, key=lambda each: -len(_utf8(each)))}

    def described(self) -> dict[str, Any]:
        """What `from_description` takes, in the types of JSON."""
        greedy = [token for token, is_greedy in self._whole.items() if is_greedy]
        common = {"tokens": self._tokens, "types": self._types, "greedy": greedy, "ranks": self._rule.ranks}
        if isinstance(self._rule, SentencePiece):
            return common | {"space_prefix": self._rule.space_prefix}
        carrier = Tokenizer(models.BPE())  # A pre-tokenizer cannot be saved alone.
        carrier.pre_tokenizer = self._rule.words
        return common | {"words": carrier.to_str(), "whole_words": bool(self._rule.whole_words)}

    @staticmethod
    def from_description(fields: Mapping[str, Any]) -> Vocabulary:
        tokens, ranks = fields["tokens"], fields["ranks"]
        rule: SentencePiece | BytePairs
        if "words" in fields:
            words = Tokenizer.from_str(fields["words"]).pre_tokenizer
            rule = BytePairs(ranks, words, frozenset(tokens if fields["whole_words"] else ()))
        else:
            rule = SentencePiece(ranks, fields["space_prefix"])
        return Vocabulary(tokens, fields["types"], rule, set(fields["greedy"]).__contains__)

    def tokenize(self, text: str, **_: Any) -> list[str]:
        parts = [text]  # Text and whole tokens alternate.
        for token in (token for token in self._whole if token in text):
            parts = [
                each
                for place, part in enumerate(parts)
                for each in ([part] if place % 2 else self._cut(part, token))
            ]
        return [
            token
            for place, part in enumerate(parts)
            if part
            for token in ([part] if place % 2 else self._rule.split(part))
        ]

    def _cut(self, text: str, token: str) -> list[str]:
        return re.split(f"({re.escape(token)})" + r"\s*" * self._whole[token], text, flags=re.ASCII)

    def id_of(self, token: str, unknown: str | None) -> int:
        if token in self._ids:
            return self._ids[token]
        if unknown is None:
            raise InputError(f"The model's vocabulary has no token for {token!r}.")
        return self._ids[str(unknown)]

    def text_of(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """An embedding may have more rows than there are tokens. Those have no text."""
        shown = [
            index
            for index in ids
            if index < len(self._tokens) and not (skip_special_tokens and self._types[index] in _HIDDEN)
        ]
        text = b"".join(map(self._spell, shown)).decode(errors="replace")
        return text.removeprefix(" " * self._rule.space_prefix)

    def _spell(self, index: int) -> bytes:
        token, kind = self._tokens[index], self._types[index]
        if kind == _BYTE and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if token in self._whole:
            return _utf8(token)
        return b"" if kind == _UNUSED else self._rule.spell(token)
