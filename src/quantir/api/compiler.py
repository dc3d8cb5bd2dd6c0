"""`quantir.compile` and `quantir.lower`: a model in, and native code or IR out."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_mlir import ir

from quantir import pipeline
from quantir.api.cache import Cache, cache_key
from quantir.api.choices import STAGES, check_choice
from quantir.api.compiled import Compiled
from quantir.api.model_files import paths_among
from quantir.api.sources import open_source
from quantir.errors import UsageError
from quantir.frontend.mlir.signatures import record_signature
from quantir.ir import constants
from quantir.ir.reproducer import reproducible
from quantir.passes.options import PipelineOptions
from quantir.runtime.backends import find_backend
from quantir.runtime.targets import host_architecture


def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str = "cpu",
    dynamic_shapes: Any = None,
    threads: int | None = None,
    target: str | None = None,
    precompute_scales: bool = True,
    cache: bool | str | os.PathLike[str] = True,
    progress: Callable[[str], object] = lambda message: None,
) -> Compiled:
    """Compile a model to native code. The model is left as it is, and the result keeps its own weights.

    Args:
        model: An `nn.Module`, `GraphModule`, `ExportedProgram`, `onnx.ModelProto` or MLIR module; or the path
            of a `.pt2`, an `.onnx`, an `.mlir`, a Paddle `.pdmodel` or `.json`, or a folder with one model.
        args: Example inputs by position. For a file they are optional, and fix its symbolic dimensions.
        kwargs: Example inputs by name.
        backend: "cpu", "vulkan", "cuda", "rocm" or "metal".
        dynamic_shapes: The dimensions of a PyTorch model's inputs that may vary, as for `torch.export`.
        threads: The most threads that one call uses. By default, as many as this process may keep busy.
        target: A CPU level such as "x86-64-v3", or a GPU such as "sm_80". By default, the host's.
        precompute_scales: Compute a weight's abs-max, scale and codes once, here, and not on every call.
        cache: Whether to use the disk cache, or a folder to keep it in.
        progress: Called with a short message as each stage begins.
    """
    codegen = find_backend(backend).options(target, threads)
    options = PipelineOptions(precompute_scales=precompute_scales)
    store = Cache.open(cache)

    progress("reading the model")
    source = open_source(model, args, kwargs, dynamic_shapes)
    imported, key = None, ""
    if store:
        digest = source.fingerprint()
        if digest is None:
            imported = source.import_model()
            digest = constants.digest(imported.module) + repr(imported.signature)
        key = cache_key(digest, options, codegen, host_architecture())
        if entry := store.get(key):
            progress("found it in the cache")
            return Compiled(entry.program, entry.signature, threads, paths_among(model))

    imported = imported or source.import_model()
    progress("optimizing")
    module = pipeline.lower(imported, "linalg", options)
    progress("generating code")
    with reproducible(
        module, f"The {backend} back end", f"--backend={backend}", f"--target={codegen.target}"
    ):
        program = find_backend(backend).compile(module, imported.signature, codegen)
    if store:
        store.put(key, program, imported.signature)
    return Compiled(program, imported.signature, threads, paths_among(model))


def lower(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    to: str = "linalg",
    dynamic_shapes: Any = None,
    precompute_scales: bool = True,
) -> ir.Module:
    """The model as an MLIR module, which `str()` prints and `compile` takes. The rest is as for `compile`.

    Args:
        to: "imported" is the frontend's translation, "optimized" follows the quantization passes, and
            "linalg" is what the back ends get, in upstream dialects only.
    """
    check_choice("to", to, STAGES)
    imported = open_source(model, args, kwargs, dynamic_shapes).import_model()
    module = pipeline.lower(imported, to, PipelineOptions(precompute_scales=precompute_scales))
    record_signature(module, imported.signature)
    return module


def emit(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    form: str = "assembly",
    backend: str = "cpu",
    threads: int | None = None,
    target: str | None = None,
    precompute_scales: bool = True,
) -> str:
    """The code that `compile` generates, as text in one of the forms that the back end prints."""
    generator = find_backend(backend)
    codegen = generator.options(target, threads)
    if form not in generator.emitters:
        raise UsageError(f"The {backend} back end prints {', '.join(generator.emitters)}, and not {form}.")
    imported = open_source(model, args, kwargs, None).import_model()
    module = pipeline.lower(imported, "linalg", PipelineOptions(precompute_scales=precompute_scales))
    return generator.emitters[form](module, imported.signature, codegen)
