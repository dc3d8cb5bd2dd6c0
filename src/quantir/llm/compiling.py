"""Compiles a model's entry points into one program, or finds that in the disk cache.

A checkpoint is looked up by the contents of its files, and what generation needs to know of it is kept with
the program. So a later start loads neither the model nor the compiler.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from quantir.api.cache import Cache, cache_key, find_or_build
from quantir.api.compiled import Compiled
from quantir.api.model_files import checkpoint_digest
from quantir.extras import require
from quantir.llm.decoder import Decoder
from quantir.llm.layout import Layout, Precision
from quantir.llm.settings import Settings
from quantir.runtime.backends import find_backend
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature

CacheSetting = bool | str | os.PathLike[str]
Progress = Callable[[str], object]


@dataclass(frozen=True)
class CompiledModel:
    """`key` identifies the model in the disk cache."""

    decoder: Decoder
    settings: Settings
    key: str


def compile_model(
    model: Any,
    precision: Precision,
    target: str | Sequence[str] | None,
    threads: int | None,
    store: Cache | None,
    progress: Progress,
    before_compiling: Callable[[], object],
) -> CompiledModel:
    """`model` is a transformers model, or the `Path` of a checkpoint's folder or of a GGUF file."""
    codegen = replace(find_backend("cpu").options(target, threads), kernel_cache=store)
    keys: list[str] = []

    def export() -> Any:
        if isinstance(model, Path):
            progress("loading the model")
        settings = require("quantir.llm.loading").read_settings(model)
        before_compiling()
        return require("quantir.llm.tracing.exporting").export(model, settings, precision, progress)

    def key() -> str:
        keys.append(
            cache_key(exported.digest() if exported else checkpoint_digest(model), precision, codegen)
        )
        return keys[-1]

    def build() -> tuple[Program, Signature]:
        steps = exported or export()
        program = require("quantir.api.lowering").build_entry_points(steps.imported(progress), codegen)
        description = {"layout": asdict(steps.layout), "settings": asdict(steps.settings)}
        return replace(program, attachments={"decoder": json.dumps(description).encode()}), steps.signatures[
            0
        ]

    exported = None if isinstance(model, Path) else export()
    program, first = find_or_build(store, key, build, progress, reads_files=exported is None)
    description = json.loads(program.attachments["decoder"])
    sources = [model] if isinstance(model, Path) else ()
    steps = {each.name: Compiled(program, each, threads, sources) for each in program.entry_points or [first]}
    decoder = Decoder(Layout.from_json(description["layout"]), **steps)
    return CompiledModel(decoder, Settings(**description["settings"]), "".join(sorted(set(keys))))
