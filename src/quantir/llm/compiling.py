"""Compiles prefill and decode for a model or a checkpoint.

Exporting a language model takes about as long as compiling it, so a checkpoint is looked up in the disk cache
by the contents of its files, before it is even loaded.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantir.api.cache import Cache, cache_key
from quantir.api.compiled import Compiled
from quantir.frontend.huggingface import load_checkpoint
from quantir.llm.decoder import Decoder
from quantir.runtime.targets import find_target
from quantir.runtime.threads import resolve_threads

CacheSetting = bool | str | os.PathLike[str]
Progress = Callable[[str], object]


def compile_module(model: Any, threads: int | None, cache: CacheSetting, progress: Progress) -> Decoder:
    # The compiler takes seconds to import, and a checkpoint that is in the cache does not need it.
    from quantir.api.compiler import compile
    from quantir.llm.step import Step
    from quantir.llm.trial import check_step

    step = Step(model)
    check_step(model)
    progress("compiling prefill")
    prefill = compile(step.export_prefill(), threads=threads, cache=cache)
    progress("compiling decode")
    return Decoder(prefill, compile(step.export_decode(), threads=threads, cache=cache))


def compile_checkpoint(folder: Path, threads: int | None, cache: CacheSetting, progress: Progress) -> Decoder:
    store = Cache.open(cache)
    if store is None:
        return compile_module(load_checkpoint(folder), threads, False, progress)
    digest = _checkpoint_digest(folder)
    settings = (resolve_threads(threads), find_target(None), importlib.metadata.version("transformers"))
    keys = [cache_key(digest, half, *settings) for half in ("prefill", "decode")]
    found = [entry for key in keys if (entry := store.get(key))]
    if len(found) == len(keys):
        progress("found the compiled model in the cache")
        return Decoder(*(Compiled(entry.program, entry.signature, threads) for entry in found))
    decoder = compile_module(load_checkpoint(folder), threads, False, progress)
    for key, compiled in zip(keys, (decoder.prefill, decoder.decode), strict=True):
        store.put(key, compiled.program, compiled.signature)
    return decoder


def _checkpoint_digest(folder: Path) -> str:
    digests = []
    for path in (folder / "config.json", *sorted(folder.glob("*.safetensors*"))):
        with path.open("rb") as file:
            digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return repr(digests)
