"""One text as it is written: from a request to pieces of text."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from quantir.errors import InputError, UsageError
from quantir.llm import text
from quantir.llm.request import Request
from quantir.llm.writing import Model, Writer

_REPORTED = (
    *(
        "prompt_tokens",
        "reused_tokens",
        "tokens",
        "text",
        "finish_reason",
        "guessed_tokens",
        "accepted_tokens",
    ),
    *("prefill_seconds", "decode_seconds", "tokens_per_second"),
)


class Generation(Writer, Iterator[str]):
    """An iterator over pieces of text. The work is done as they are taken, and the attributes follow along.

    `finish_reason` is None until the text is over: the model wrote its "end" token, a "stop" text came up,
    the "length" asked for was reached, or the model's "context" is full. Of the `guessed_tokens` that a draft
    gave, the model took `accepted_tokens`.
    """

    def __init__(self, model: Model, request: Request, batch: list[Writer] | None = None) -> None:
        if model.decoder.layout.source_length:
            raise UsageError("This model takes sound, and not a prompt. Use `transcribe`.")
        tokenizer = model.quickest_tokenizer()
        _check_prompt(model, prompt := text.encode(tokenizer, request))
        super().__init__(model, request, prompt, batch)
        self.text, self._pieces = "", deque[str]()
        self._detokenizer = text.Detokenizer(tokenizer, self.history)
        self._stopper = text.Stopper(request.stop_texts)

    def __next__(self) -> str:
        while not self._pieces:
            if self.finish_reason:
                raise StopIteration
            self.step()
        return self._pieces.popleft()

    def on_token(self, token: int) -> None:
        piece = "" if self.finish_reason == "end" else self._detokenizer.add(token)
        if self.finish_reason:
            piece += self._detokenizer.rest
        if piece := self._stopper.add(piece, is_last=bool(self.finish_reason)):
            self._pieces.append(piece)
            self.text += piece
        if self._stopper.stopped:
            self.finish_reason = "stop"

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of decoding. The first token comes from prefill, and does not count."""
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else None

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _REPORTED}

    def summary(self) -> str:
        rate = f" at {self.tokens_per_second:.1f} tokens/s" if self.tokens_per_second else ""
        guesses = f", took {self.accepted_tokens} of {self.guessed_tokens} guesses" * bool(
            self.guessed_tokens
        )
        return (
            f"read {len(self.prompt_tokens) - self.reused_tokens} tokens in {self.prefill_seconds:.2f} s, "
            f"wrote {len(self.tokens)}{rate}{guesses} (finished by: {self.finish_reason})"
        )


def _check_prompt(model: Model, tokens: Sequence[int]) -> None:
    if model.context_length and len(tokens) > model.context_length:
        raise InputError(
            f"The prompt has {len(tokens)} tokens, and the model's context holds {model.context_length}."
        )
    if max(tokens) >= model.vocabulary_size:
        raise InputError(
            f"The prompt has token {max(tokens)}, and the model knows {model.vocabulary_size} tokens. "
            "Use the model's own tokenizer."
        )
