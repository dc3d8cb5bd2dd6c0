"""`quantir.LanguageModel` and `quantir.generate`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import transformers

from quantir.errors import InputError, InvalidModelError, UsageError
from quantir.extras import require
from quantir.frontend.huggingface.checkpoint import locate, read_config
from quantir.llm import text
from quantir.llm.compiling import CacheSetting, Progress, compile_decoder
from quantir.llm.decoder import KeyValueCache
from quantir.llm.longrope import switch_of
from quantir.llm.request import Prompt, Request

_GGUF = "quantir.frontend.huggingface.gguf"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class LanguageModel:
    """A decoder-only transformers model, compiled once for prompts and texts of any length.

    Args:
        model: A name on the Hugging Face Hub, a checkpoint's folder, a GGUF file, or a transformers model.
        tokenizer: A tokenizer, or its name or folder. By default, the one that lies with the model.
        threads, cache, progress: As for `quantir.compile`.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        threads: int | None = None,
        cache: CacheSetting = True,
        progress: Progress = lambda message: None,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            home = model = locate(model)
            config, end = _read_settings(model)
        elif isinstance(model, transformers.PreTrainedModel):
            home, config = model.name_or_path, model.config
            end = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        else:
            raise UsageError(
                f"Expected a transformers model, or its name or folder, not {type(model).__name__}."
            )
        self.tokenizer = _load_tokenizer(home if tokenizer is None else tokenizer)
        self.decoder = replace(compile_decoder(model, threads, cache, progress), switch=switch_of(config))
        config = config.get_text_config()
        self.vocabulary_size: int = config.vocab_size
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        ends = (end, getattr(config, "eos_token_id", None), self.tokenizer.eos_token_id)
        self.end_tokens = {int(token) for each in ends if each is not None for token in np.atleast_1d(each)}
        self._spare_caches: list[KeyValueCache] = []

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """The answer to `prompt`, or its continuation. The options are those of `quantir.generate`."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Generation:
        """The same as `generate`, in pieces as they are made."""
        return Generation(self, Request.from_options(prompt, options))

    def take_cache(self) -> KeyValueCache:
        """The last text's cache, unless another text has taken it, so that a conversation is read once."""
        try:
            return self._spare_caches.pop()
        except IndexError:
            return self.decoder.new_cache()

    def return_cache(self, cache: KeyValueCache) -> None:
        self._spare_caches = [cache]


class Generation(Iterator[str]):
    """An iterator over pieces of text. The work is done as they are taken, and the attributes follow along.

    `finish_reason` is None until the text is over: the model wrote its "end" token, a "stop" text came up,
    the "length" asked for was reached, or the model's "context" is full.
    """

    def __init__(self, model: LanguageModel, request: Request) -> None:
        self.prompt_tokens = text.encode(model.tokenizer, request)
        self.reused_tokens = 0
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: Literal["end", "stop", "length", "context"] | None = None
        self.prefill_seconds = self.decode_seconds = 0.0
        if model.context_length and len(self.prompt_tokens) > model.context_length:
            raise InputError(
                f"The prompt has {len(self.prompt_tokens)} tokens, "
                f"and the model's context holds {model.context_length}."
            )
        if max(self.prompt_tokens) >= model.vocabulary_size:
            raise InputError(
                f"The prompt has token {max(self.prompt_tokens)}, and the model knows "
                f"{model.vocabulary_size} tokens. Use the model's own tokenizer."
            )
        self._pieces = self._run(model, request)

    def __next__(self) -> str:
        return next(self._pieces)

    def _run(self, model: LanguageModel, request: Request) -> Iterator[str]:
        cache = model.take_cache()
        try:
            pieces = text.decode(
                model.tokenizer, self.prompt_tokens, self._choose_tokens(model, request, cache)
            )
            stopper = text.Stopper(request.stop_texts)
            for piece in stopper.cut(pieces):
                self.text += piece
                yield piece
            if stopper.stopped:
                self.finish_reason = "stop"
        finally:
            model.return_cache(cache)

    def _choose_tokens(self, model: LanguageModel, request: Request, cache: KeyValueCache) -> Iterator[int]:
        random = np.random.default_rng(request.sampling.seed)
        # The prompt's last token is always run, since the cache keeps no logits.
        self.reused_tokens = cache.rewind_to(self.prompt_tokens[:-1])
        unread = self.prompt_tokens[self.reused_tokens :]
        while len(self.tokens) < request.max_new_tokens:
            if len(cache.tokens) == model.context_length:
                self.finish_reason = "context"
                return
            start = time.perf_counter()
            token = request.sampling.choose(model.decoder.advance(cache, unread), cache.tokens, random)
            if self.tokens:
                self.decode_seconds += time.perf_counter() - start
            else:
                self.prefill_seconds = time.perf_counter() - start
            self.tokens.append(token)
            if token in model.end_tokens:
                self.finish_reason = "end"
                return
            yield token
            unread = [token]
        self.finish_reason = "length"

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of decoding. The first token comes from prefill, and does not count."""
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else None

    def to_dict(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"tokens_per_second": self.tokens_per_second}

    def summary(self) -> str:
        rate = f" at {self.tokens_per_second:.1f} tokens/s" if self.tokens_per_second else ""
        return (
            f"read {len(self.prompt_tokens)} tokens in {self.prefill_seconds:.2f} s, "
            f"wrote {len(self.tokens)}{rate} (finished by: {self.finish_reason})"
        )


def generate(
    model: Any,
    prompt: Prompt,
    *,
    tokenizer: Any = None,
    threads: int | None = None,
    cache: CacheSetting = True,
    **options: Any,
) -> str:
    """Compile a language model, and return its answer to `prompt`, or its continuation.

    The options are `max_new_tokens`, `stop`, `chat`, `system`, `temperature`, `top_k`, `top_p`,
    `repetition_penalty` and `seed`. To stream, or to keep the compiled model, use `LanguageModel`.
    """
    request = Request.from_options(prompt, options)
    return "".join(
        Generation(LanguageModel(model, tokenizer=tokenizer, threads=threads, cache=cache), request)
    )


def _read_settings(folder: Path) -> tuple[Any, Any]:
    """A checkpoint's configuration, and the end tokens of its generation settings."""
    if folder.is_file():
        return require(_GGUF).load_config(folder), None
    read_config(folder)  # Says best what is wrong with a missing or malformed file.
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # A configuration's faults surface as any type.
        raise InvalidModelError(f"{folder}: transformers cannot read config.json: {error}") from error
    name = "generation_config.json"
    return config, read_config(folder, name).get("eos_token_id") if (folder / name).exists() else None


def _load_tokenizer(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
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
