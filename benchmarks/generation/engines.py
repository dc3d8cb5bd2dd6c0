"""Quantir and llama.cpp behind one small interface, on tokens and logits.

llama.cpp is called through its C functions, as its own benchmark calls it. Neither side samples.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import llama_cpp
import numpy as np

import quantir

ATTENTION_MODES = {
    "flash": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "plain": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}

_SILENT = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENT, None)
llama_cpp.llama_backend_init()


class Texts(Protocol):
    """Some texts of equal length, with their keys and values. Logits are valid until the next call."""

    def read(self, prompt: Sequence[int]) -> np.ndarray:
        """Add `prompt` to each text, and return the logits that follow it."""

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        """Add a token to each text, and return [text, logit]."""

    def rewind(self, length: int) -> None: ...


class QuantirTexts:
    def __init__(self, model: quantir.LanguageModel, count: int = 1) -> None:
        self._decoder = model.decoder
        self._caches = [model.decoder.new_cache() for _ in range(count)]

    def read(self, prompt: Sequence[int]) -> np.ndarray:
        return [self._decoder.advance(cache, prompt) for cache in self._caches][-1]

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        return self._decoder.advance_together(self._caches, tokens)

    def rewind(self, length: int) -> None:
        for cache in self._caches:
            cache.rewind_to(cache.tokens[:length])


class LlamaModel:
    def __init__(self, path: Path, threads: int) -> None:
        self.threads = threads
        self.handle = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not self.handle:
            raise RuntimeError(f"llama.cpp cannot load {path}.")
        weakref.finalize(self, llama_cpp.llama_model_free, self.handle)
        self._vocabulary = llama_cpp.llama_model_get_vocab(self.handle)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(self._vocabulary)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (llama_cpp.llama_token * len(data))()
        count = llama_cpp.llama_tokenize(self._vocabulary, data, len(data), tokens, len(data), False, False)
        return tokens[:count]


class LlamaTexts:
    """A context with room for `capacity` tokens in each text, and otherwise llama.cpp's defaults."""

    def __init__(self, model: LlamaModel, attention: str, capacity: int, count: int = 1) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = capacity * count, count
        options.n_threads = options.n_threads_batch = model.threads
        options.flash_attn_type = ATTENTION_MODES[attention]
        self._model, self._count, self._length = model, count, 0
        self._context = llama_cpp.llama_init_from_model(model.handle, options)
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context.")
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        self._most = llama_cpp.llama_n_batch(self._context)
        self._batch = batch = llama_cpp.llama_batch_init(self._most, 0, 1)
        weakref.finalize(self, llama_cpp.llama_batch_free, batch)

        # Views of the batch's arrays.
        self._tokens, self._positions, counts, self._wanted = (
            np.ctypeslib.as_array(pointer, (self._most,))
            for pointer in (batch.token, batch.pos, batch.n_seq_id, batch.logits)
        )
        counts[:] = 1

    def read(self, prompt: Sequence[int]) -> np.ndarray:
        for text in range(self._count):
            for start in range(0, len(prompt), self._most):
                part = prompt[start : start + self._most]
                self._positions[: len(part)] = np.arange(len(part)) + self._length + start
                logits = self._decode(part, [text] * len(part), outputs=1)
        self._length += len(prompt)
        return logits[0]

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        self._positions[: self._count] = self._length
        self._length += 1
        return self._decode(tokens, range(self._count), outputs=self._count)

    def rewind(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, length, -1)
        self._length = length

    def _decode(self, tokens: Sequence[int], texts: Sequence[int], outputs: int) -> np.ndarray:
        self._batch.n_tokens = size = len(tokens)
        self._tokens[:size] = tokens
        self._wanted[: size - outputs], self._wanted[size - outputs : size] = False, True
        owners = self._batch.seq_id
        for row, text in enumerate(texts):
            owners[row][0] = text
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (outputs, self._model.vocabulary_size))
