"""Compiles prefill and decode into one program, for a model or a checkpoint.

Exporting a language model takes about as long as compiling it, so a checkpoint is looked up in the disk cache
by the contents of its files, before it is even loaded.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantir import extras
from quantir.api.cache import Cache, cache_key
from quantir.api.compiled import Compiled
from quantir.api.sources import Source, digest_imported, open_source
from quantir.frontend.huggingface import load_checkpoint
from quantir.llm.decoder import Decoder, with_cache_as_state
from quantir.runtime.backends import find_backend
from quantir.runtime.targets import host_architecture

if TYPE_CHECKING:
    from quantir.frontend.imported import Imported

CacheSetting = bool | str | os.PathLike[str]
Progress = Callable[[str], object]


def compile_module(model: Any, threads: int | None, cache: CacheSetting, progress: Progress) -> Decoder:
    store, steps = Cache.open(cache), _export(model, progress)
    digest = repr(list(map(_step_digest, steps.values()))) if store else ""
    return _compile(lambda: steps, digest, threads, store, progress)


def compile_checkpoint(folder: Path, threads: int | None, cache: CacheSetting, progress: Progress) -> Decoder:
    store = Cache.open(cache)
    digest = _checkpoint_digest(folder) + importlib.metadata.version("transformers") if store else ""
    return _compile(lambda: _export(load_checkpoint(folder), progress), digest, threads, store, progress)


def _export(model: Any, progress: Progress) -> dict[str, Source]:
    # The compiler takes seconds to import, and a checkpoint that is in the cache does not need it.
    from quantir.llm.step import Step
    from quantir.llm.trial import check_step

    step = Step(model)
    check_step(model)
    progress("exporting the model")
    exported = {"prefill": step.export_prefill(), "decode": step.export_decode()}
    return {name: open_source(program, (), None, None) for name, program in exported.items()}


def _compile(
    export: Callable[[], dict[str, Source]],
    digest: str,
    threads: int | None,
    store: Cache | None,
    progress: Progress,
) -> Decoder:
    codegen = replace(find_backend("cpu").options(None, threads), kernel_cache=store)
    key = cache_key(digest, codegen, host_architecture()) if store else ""
    if store and (entry := store.get(key)):
        progress("found the compiled model in the cache")
        program = entry.program
    else:
        program = extras.require("quantir.api.lowering").build_entry_points(
            _import(export(), progress), codegen
        )
        if store:
            store.put(key, program, program.entry_points[0])
    return Decoder(**{each.name: Compiled(program, each, threads) for each in program.entry_points})


def _import(steps: dict[str, Source], progress: Progress) -> Iterator[Imported]:
    for name, source in steps.items():
        progress(f"compiling {name}")
        imported = source.import_model()
        yield replace(imported, signature=replace(with_cache_as_state(imported.signature), name=name))


def _step_digest(step: Source) -> str:
    return step.fingerprint() or digest_imported(step.import_model())


def _checkpoint_digest(folder: Path) -> str:
    digests = []
    for path in (folder / "config.json", *sorted(folder.glob("*.safetensors*"))):
        with path.open("rb") as file:
            digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return repr(digests)
