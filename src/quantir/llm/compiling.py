"""Compiles prefill and decode into one program, for a model or a checkpoint.

Exporting a language model takes about as long as compiling it, so a checkpoint is looked up in the disk cache
by the contents of its files, before it is even loaded.
"""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantir import extras
from quantir.api.cache import Cache, cache_key, find_or_build
from quantir.api.compiled import Compiled
from quantir.api.model_files import file_digest
from quantir.api.sources import Source, open_source
from quantir.files import gguf_shards
from quantir.frontend.huggingface import load_checkpoint
from quantir.frontend.huggingface.methods import CONFIG_FILES
from quantir.llm.decoder import Decoder, with_cache_as_state
from quantir.runtime.backends import find_backend
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature

if TYPE_CHECKING:
    from quantir.frontend.imported import Imported

CacheSetting = bool | str | os.PathLike[str]
Progress = Callable[[str], object]


def compile_decoder(model: Any, threads: int | None, cache: CacheSetting, progress: Progress) -> Decoder:
    """`model` is a transformers model, or the `Path` of a checkpoint's folder or of a GGUF file."""
    store, is_checkpoint = Cache.open(cache), isinstance(model, Path)
    steps = {} if is_checkpoint else _export(model, progress)
    codegen = replace(find_backend("cpu").options(None, threads), kernel_cache=store)

    def build() -> tuple[Program, Signature]:
        imported = _import(steps or _export(load_checkpoint(model), progress), progress)
        program = extras.require("quantir.api.lowering").build_entry_points(imported, codegen)
        return program, program.entry_points[0]

    program, _ = find_or_build(
        store, lambda: cache_key(_digest(model, steps), codegen), build, progress, is_checkpoint
    )
    compiled = {each.name: Compiled(program, each, threads) for each in program.entry_points}
    return Decoder(compiled["prefill"], compiled["decode"])


def _export(model: Any, progress: Progress) -> dict[str, Source]:
    # The compiler takes seconds to import, and a checkpoint that is in the cache does not need it.
    from quantir.llm.step import Step
    from quantir.llm.trial import check_step

    step = Step(model)
    check_step(model)
    progress("exporting the model")
    exported = {"prefill": step.export_prefill(), "decode": step.export_decode()}
    return {name: open_source(program, (), None, None) for name, program in exported.items()}


def _import(steps: dict[str, Source], progress: Progress) -> Iterator[Imported]:
    for name in list(steps):
        progress(f"compiling {name}")
        imported = steps.pop(name).import_model()  # So that each is freed before the next is compiled.
        yield replace(imported, signature=replace(with_cache_as_state(imported.signature), name=name))


def _digest(model: Any, steps: dict[str, Source]) -> str:
    if steps:
        return repr([step.digest() for step in steps.values()])
    if model.is_file():
        return repr(list(map(file_digest, gguf_shards(model)))) + importlib.metadata.version("transformers")
    paths = [
        path for each in ("config.json", *CONFIG_FILES, "*.safetensors*") for path in sorted(model.glob(each))
    ]
    digests = [(path.name, file_digest(path)) for path in paths]
    return repr(digests) + importlib.metadata.version("transformers")
