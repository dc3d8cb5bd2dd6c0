"""The loop that chooses tokens, for one text or for several that are decoded together."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np

from quantir.llm.decoder import Decoder, KeyValueCache, Logits
from quantir.llm.drafting import Drafter
from quantir.llm.request import Request
from quantir.llm.settings import Settings

Finish = Literal["end", "stop", "length", "context"]

_FIRST_GUESSES, _MOST_GUESSES = 2, 7


class Model(Protocol):
    """What writing needs of a `LanguageModel`."""

    decoder: Decoder
    settings: Settings
    vocabulary_size: int
    context_length: int | None
    end_tokens: set[int]

    def quickest_tokenizer(self) -> Any: ...
    def new_drafter(self) -> Drafter | None: ...
    def take_cache(self) -> KeyValueCache: ...
    def return_cache(self, cache: KeyValueCache) -> None: ...


class Writer(ABC):
    """Writes the `tokens` of one text. Between steps, `cache` holds all of `history` but the last token."""

    cache: KeyValueCache | None = None

    def __init__(self, model: Model, request: Request, prompt: list[int], batch: list[Writer] | None) -> None:
        """It joins `batch`, whose texts all go on whenever one of them has to."""
        self.prompt_tokens, self.tokens = prompt, list[int]()
        self.history = list(prompt) if model.settings.start_token is None else [model.settings.start_token]
        self.finish_reason: Finish | None = None if request.max_new_tokens else "length"
        self.reused_tokens = self.guessed_tokens = self.accepted_tokens = 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self._model, self._request, self._batch = model, request, batch
        self._random = np.random.default_rng(request.sampling.seed)
        self._drafter, self._guesses = model.new_drafter(), _FIRST_GUESSES
        if batch is not None:
            batch.append(self)

    @abstractmethod
    def on_token(self, token: int) -> None:
        """This may set `finish_reason`."""

    def close(self) -> None:
        """Hand the cache back to the model. A text that is over has done so."""
        if self.cache is not None:
            self._model.return_cache(self.cache)
        self.cache = self._drafter = None

    __del__ = close

    def step(self) -> None:
        others = (each for each in self._batch or () if each is not self and not each.finish_reason)
        active = [self, *itertools.islice(others, self._model.decoder.layout.rows - 1)]
        if waiting := [each for each in active if each.cache is None]:
            for each in waiting:
                each.read_prompt()
        else:
            self._decode(active)
        for each in active:
            if each.finish_reason:
                each.close()

    def read_prompt(self) -> None:
        start, decoder = time.perf_counter(), self._model.decoder
        cache = decoder.new_cache(self.prompt_tokens) if decoder.encode else self._model.take_cache()
        # The prompt's last token is always run, since the cache keeps no logits.
        self.reused_tokens = cache.rewind_to(self.history[:-1])
        self.write(decoder.advance(cache, self.history[self.reused_tokens :]))
        self.cache = cache
        self.prefill_seconds += time.perf_counter() - start

    def write(self, logits: Logits) -> None:
        """Choose the next token, and see whether the text ends with it."""
        model, token = self._model, self._choose(logits)
        self.tokens.append(token)
        self.history.append(token)
        if token in model.end_tokens:
            self.finish_reason = "end"
        elif len(self.tokens) == self._request.max_new_tokens:
            self.finish_reason = "length"
        elif model.context_length and len(self.history) > model.context_length:
            self.finish_reason = "context"
        self.on_token(token)

    def _choose(self, logits: Logits) -> int:
        settings = self._model.settings
        if len(self.tokens) + 1 == self._request.max_new_tokens and settings.forced_last is not None:
            return settings.forced_last
        if not self.tokens and settings.forced_first is not None:
            return settings.forced_first
        settings.suppress(logits, is_first=not self.tokens)
        return self._request.sampling.choose(logits, self.history, self._random)

    def _decode(self, active: Sequence[Writer]) -> None:
        start = time.perf_counter()
        guesses = self._guess() if len(active) == 1 else []
        caches: Any = [each.cache for each in active] + [self.cache] * len(guesses)
        try:
            tokens = [*(each.history[-1] for each in active), *guesses]
            logits = self._model.decoder.advance_together(caches, tokens)
            for each, row in zip(active, logits, strict=False):
                each.write(row)
        except BaseException:  # An interrupted step may leave a recurrent state that is ahead of its tokens.
            for each in active:
                if self._model.decoder.layout.has("fixed"):
                    each.cache = None
                each.close()
            raise
        if guesses:
            self._check_guesses(guesses, logits[1:], caches[0])
        seconds = time.perf_counter() - start
        for each in active:
            each.decode_seconds += seconds

    def _guess(self) -> list[int]:
        if self._drafter is None:
            return []
        room = [self._guesses, self._request.max_new_tokens - len(self.tokens) - 1]
        for limit in (self._model.context_length, self._model.decoder.layout.switch):
            if limit and limit >= len(self.history):
                room.append(limit - len(self.history))
        return self._drafter.guess(self.history, min(room))

    def _check_guesses(self, guesses: Sequence[int], logits: Logits, cache: KeyValueCache) -> None:
        """The logits after a guess count only if the model has just written that very token."""
        accepted = 0
        while accepted < len(guesses) and not self.finish_reason and self.tokens[-1] == guesses[accepted]:
            self.write(logits[accepted])
            accepted += 1
        del cache.tokens[len(self.history) - 1 :]
        self.guessed_tokens += len(guesses)
        self.accepted_tokens += accepted
        self._guesses = min(accepted + 2, _MOST_GUESSES) if accepted == len(guesses) else max(accepted, 1)
