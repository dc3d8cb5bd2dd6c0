"""`quantir.LanguageModel` and `quantir.generate`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantir.api.cache import Cache, cache_key
from quantir.api.collecting import collecting_seldom
from quantir.api.model_files import checkpoint_digest
from quantir.errors import UnsupportedError, UsageError
from quantir.extras import is_instance, require
from quantir.frontend.checkpoint_files import locate
from quantir.llm.compiling import CacheSetting, Progress, compile_model
from quantir.llm.decoder import KeyValueCache
from quantir.llm.drafting import Drafter, ModelDrafter, NgramDrafter
from quantir.llm.generation import Generation as Generation
from quantir.llm.layout import Precision
from quantir.llm.request import Prompt, Request
from quantir.llm.settings import Settings
from quantir.llm.writing import Writer

if TYPE_CHECKING:
    from quantir.llm.speech import Audio, Transcript

NGRAMS = "ngram"
_TOKENIZER_FILES = (
    "*token*",
    "*vocab*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.jinja",
    "*chat_template*/*.jinja",
)


class LanguageModel:
    """A transformers model that writes text, compiled once for prompts and texts of any length.

    Args:
        model: A name on the Hugging Face Hub, a checkpoint's folder, a GGUF file, or a transformers model.
        tokenizer: A tokenizer, or its name or folder. By default, the one that lies with the model.
        activations: "int8" rounds the inputs of quantized layers in blocks, for integer kernels.
        kv_cache: The type of stored keys and values: "float32", "float16" or "bfloat16".
        draft: For speculative decoding: "ngram", or a smaller model with the same tokenizer.
        threads, target, cache, progress: As for `quantir.compile`.
    """

    settings = Settings()
    draft: LanguageModel | str | None = None
    _thawed: Any = None

    @collecting_seldom()
    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        activations: str = "float",
        kv_cache: str = "float32",
        draft: Any = None,
        threads: int | None = None,
        target: str | Sequence[str] | None = None,
        cache: CacheSetting = True,
        progress: Progress = lambda message: None,
    ) -> None:
        precision, store = Precision(activations, kv_cache), Cache.open(cache)
        if isinstance(model, str | os.PathLike):
            home = model = locate(model)
        elif is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
            home = model.name_or_path
        else:
            raise UsageError(
                f"Expected a transformers model, or its name or folder, not {type(model).__name__}."
            )
        self._tokenizer_source = home if tokenizer is None else tokenizer
        compiled = compile_model(model, precision, target, threads, store, progress, lambda: self.tokenizer)
        self.decoder, self.settings = compiled.decoder, compiled.settings
        if store and isinstance(self._tokenizer_source, Path) and tokenizer is None:
            self._thaw_or_freeze_tokenizer(store, compiled.key)
        self.vocabulary_size = self.settings.vocabulary_size
        self.context_length = self.settings.context_length
        self.end_tokens = {*self.settings.end_tokens, self.quickest_tokenizer().eos_token_id} - {None}
        self._spare_caches: list[KeyValueCache] = []
        if draft is not None:
            self._check_speculation()
            if draft != NGRAMS and not isinstance(draft, LanguageModel):
                options: dict[str, Any] = {
                    "threads": threads,
                    "target": target,
                    "cache": cache,
                    "progress": progress,
                }
                draft = LanguageModel(
                    draft, tokenizer=self.quickest_tokenizer(), kv_cache=kv_cache, **options
                )
            if isinstance(draft, LanguageModel) and draft.decoder.encode:
                raise UsageError("The `draft` has an encoder. Take a decoder-only model.")
            self.draft = draft

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer. A model from the disk cache loads it only if this is read."""
        source = self._tokenizer_source
        is_name = isinstance(source, str | os.PathLike)
        return require("quantir.llm.loading").load_tokenizer(source) if is_name else source

    def quickest_tokenizer(self) -> Any:
        """`tokenizer`, or until that is loaded, one from the disk cache that gives the same results."""
        return self.tokenizer if self._thawed is None or "tokenizer" in vars(self) else self._thawed

    def _thaw_or_freeze_tokenizer(self, store: Cache, model_key: str) -> None:
        home, tokenizing = self._tokenizer_source, require("quantir.llm.tokenizing")
        key = cache_key(model_key, "" if home.is_file() else checkpoint_digest(home, _TOKENIZER_FILES))
        if data := store.get_data(key):
            self._thawed = None if "tokenizer" in vars(self) else tokenizing.thaw(data)
        elif data := tokenizing.freeze(self.tokenizer):
            store.put_data(key, data)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tokenizer": self.tokenizer, "_thawed": None}

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """The answer to `prompt`, or its continuation. The options are those of `quantir.generate`."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Generation:
        """The same as `generate`, in pieces as they are made."""
        return Generation(self, Request.from_options(prompt, options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[str]:
        """What `generate` gives for each prompt. The texts are decoded together, which is faster."""
        return ["".join(each) for each in self.stream_batch(prompts, **options)]

    def stream_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]:
        """A `stream` for each prompt. Taking a piece from one of them moves the others on too."""
        if isinstance(prompts, str):
            raise UsageError("A batch is a list of prompts, and this is one string.")
        batch: list[Writer] = []
        return [Generation(self, Request.from_options(prompt, options), batch) for prompt in prompts]

    def transcribe(
        self, audio: Audio, *, language: str | None = None, task: str = "transcribe"
    ) -> Transcript:
        """What is said in a sound file, or in samples at 16 kHz. The task "translate" gives English."""
        if not self.decoder.layout.source_length:
            raise UsageError("This model takes a prompt, and not sound. Use `generate`, or a Whisper model.")
        listener = require("quantir.llm.speech").Listener(self.decoder, self.settings, self.tokenizer)
        transcript: Transcript = listener.transcribe(audio, language, task)
        return transcript

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the entry points as a .quantir file, for `quantir.export`. It holds no tokenizer."""
        self.decoder.decode.save(path)

    def take_cache(self) -> KeyValueCache:
        """The last text's cache, unless another text has taken it, so that a conversation is read once."""
        try:
            return self._spare_caches.pop()
        except IndexError:
            return self.decoder.new_cache()

    def return_cache(self, cache: KeyValueCache) -> None:
        self._spare_caches = [] if self.decoder.encode else [cache]

    def new_drafter(self) -> Drafter | None:
        if not isinstance(draft := self.draft, LanguageModel):
            return None if draft is None else NgramDrafter()
        return ModelDrafter(
            draft.decoder, min(self.vocabulary_size, draft.vocabulary_size), draft.context_length
        )

    def _check_speculation(self) -> None:
        layout = self.decoder.layout
        if layout.has("fixed") or layout.rows == 1:
            reason = (
                "keeps a state that cannot go back" if layout.has("fixed") else "decodes one token at a time"
            )
            raise UnsupportedError(f"This model {reason}, so it cannot check guesses. Leave out `draft`.")


def generate(
    model: Any,
    prompt: Prompt,
    *,
    tokenizer: Any = None,
    activations: str = "float",
    kv_cache: str = "float32",
    draft: Any = None,
    threads: int | None = None,
    cache: CacheSetting = True,
    **options: Any,
) -> str:
    """Compile a language model, and return its answer to `prompt`, or its continuation.

    The options are `max_new_tokens`, `stop`, `chat`, `system`, `temperature`, `top_k`, `top_p`,
    `repetition_penalty` and `seed`. To stream, or to keep the compiled model, use `LanguageModel`.
    """
    request = Request.from_options(prompt, options)
    compiled = LanguageModel(
        model,
        tokenizer=tokenizer,
        activations=activations,
        kv_cache=kv_cache,
        draft=draft,
        threads=threads,
        cache=cache,
    )
    return "".join(Generation(compiled, request))
