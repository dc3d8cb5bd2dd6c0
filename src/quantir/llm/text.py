"""From a prompt to tokens, and from a stream of tokens back to a stream of text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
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


def decode(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to `prompt`, in pieces that never split a character.

    A token's text depends on its neighbours: it may hold part of a character, or a space that is dropped at
    the start of a text. So each piece is the difference that new tokens make to those just before them. Those
    begin where a character does: at the start of the prompt, and then at the start of the last piece.
    """

    def text_of(part: list[int]) -> str:
        return str(tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    shown, before, piece = list(prompt), text_of(list(prompt)), ""
    pending: list[int] = []
    for token in tokens:
        pending.append(token)
        after = text_of(shown + pending)
        # To some tokenizers one bad byte spoils the whole run of bytes, and the characters shown with it.
        piece = after[len(before) :] if after.startswith(before) else text_of(pending)
        if piece and not piece.endswith(_UNFINISHED_CHARACTER):
            yield piece
            shown, before, pending, piece = pending, text_of(pending), [], ""
    if piece:
        yield piece


class Stopper:
    """Ends a text just before the first of `stops`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.stopped = False

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Text that may turn out to begin a stop is held back until that is known."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                held, self.stopped = held[: min(found)], True
                break
            safe = next((at for at in range(len(held)) if self._may_begin_stop(held[at:])), len(held))
            if safe:
                yield held[:safe]
                held = held[safe:]
        if held:
            yield held

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
