"""From a prompt to tokens, and from a stream of tokens back to a stream of text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from quantir.errors import UsageError
from quantir.llm.request import Request

_UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def encode(tokenizer: Any, request: Request) -> list[int]:
    """The tokens of the prompt, through the chat template if there is one and it is not turned off."""
    chat = request.needs_template or (bool(tokenizer.chat_template) if request.chat is None else request.chat)
    if not chat:
        tokens: list[int] = tokenizer.encode(request.prompt, verbose=False)
        if not tokens and tokenizer.bos_token_id is None:
            raise UsageError("The prompt is empty, and this model has no token that begins a text.")
        return tokens or [tokenizer.bos_token_id]
    if not tokenizer.chat_template:
        raise UsageError("This model has no chat template. Give it plain text to continue.")
    try:
        text = tokenizer.apply_chat_template(request.messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template is a program, and raises what it likes to refuse a conversation.
        raise UsageError(f"The model's chat template refuses this conversation: {error}") from error
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of tokens with which both begin."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class Detokenizer:
    """The text that tokens add to `prompt`, in pieces that never split a character.

    A token's text depends on its neighbours: it may hold part of a character, or a space that is dropped at
    the start of a text. So each piece is the difference that new tokens make to those just before them. Those
    begin where a character does: at the start of the prompt, and then at the start of the last piece.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer, self._shown, self._pending = tokenizer, list(prompt), list[int]()
        self._before = self._text_of(self._shown)
        self.rest = ""
        """What the last tokens give if no more follow."""

    def add(self, token: int) -> str:
        pending = self._pending = [*self._pending, token]
        after, before = self._text_of(self._shown + pending), self._before
        # To some tokenizers one bad byte spoils the whole run of bytes, and the characters shown with it.
        piece = self.rest = after[len(before) :] if after.startswith(before) else self._text_of(pending)
        if not piece or piece.endswith(_UNFINISHED_CHARACTER):
            return ""
        self._shown, self._before, self._pending, self.rest = pending, self._text_of(pending), [], ""
        return piece

    def _text_of(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )


class Stopper:
    """Ends a text just before the first of `stops`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def add(self, piece: str, *, is_last: bool = False) -> str:
        """What can be shown now. Text that may turn out to begin a stop is held back until that is known."""
        held = self._held + piece
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            self.stopped = True
            return held[: min(found)]
        safe = next((at for at in range(len(held)) if self._may_begin_stop(held[at:])), len(held))
        self._held = held[safe:]
        return held if is_last else held[:safe]

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
