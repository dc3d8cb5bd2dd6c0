"""`quantir.compile`. It loads MLIR, and a model's framework, only if the disk cache cannot answer without."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from quantir import extras
from quantir.api.cache import Cache, cache_key, find_or_build
from quantir.api.collecting import collecting_seldom
from quantir.api.compiled import Compiled
from quantir.api.model_files import paths_among
from quantir.api.sources import open_source
from quantir.runtime.backends import find_backend
from quantir.runtime.seeds import check_seed


@collecting_seldom()
def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str = "cpu",
    dynamic_shapes: Any = None,
    dims: Mapping[str, int | str] | None = None,
    threads: int | None = None,
    target: str | Sequence[str] | None = None,
    precompute_scales: bool = True,
    fixed_point: bool = False,
    seed: int | None = None,
    cache: bool | str | os.PathLike[str] = True,
    progress: Callable[[str], object] = lambda message: None,
) -> Compiled:
    """Compile a model to native code. The model is left as it is, and the result keeps its own weights.

    Args:
        model: An `nn.Module`, `GraphModule`, `ExportedProgram`, `onnx.ModelProto`; an MLIR module, its text
            or its bytecode; or the path of a `.pt2`, an `.onnx`, a `.tflite`, an `.mlir`, a `.gguf`, a
            Paddle `.pdmodel` or `.json`, or a folder with one model; or the name of a Hugging Face
            checkpoint, such as one of timm's.
        args: Example inputs by position. For a file they are optional, and fix its symbolic dimensions.
        kwargs: Example inputs by name.
        backend: "cpu", "triton", "vulkan", "cuda", "rocm", "metal", or that of a plug-in.
        dynamic_shapes: The dimensions of a PyTorch model's inputs that may vary, as for `torch.export`.
        dims: Makes dimensions of a file's inputs symbolic or fixed: `{"input:0": "batch", "sequence": 128}`.
        threads: The most threads that one call uses. By default, as many as this process may keep busy.
        target: A CPU level such as "x86-64-v3", or a GPU such as "sm_80". By default, the host's. With a
            list of CPU levels, the model holds them all, and each machine runs the best that it can.
        precompute_scales: Compute a weight's abs-max, scale and codes once, here, and not on every call.
        fixed_point: Compute in integers throughout, with the bits of `lower(to="tosa")`. A code may then
            differ by one step from the model's own.
        seed: Makes the model's random numbers repeatable, as `Compiled.seed` does.
        cache: Whether to use the disk cache, or a folder to keep it in.
        progress: Called with a short message as each stage begins.
    """
    codegen = find_backend(backend).options(target, threads)
    check_seed(seed)
    settings = {"precompute_scales": precompute_scales, "fixed_point": fixed_point}
    store = Cache.open(cache)
    progress("reading the model")
    source = open_source(model, args, kwargs, dynamic_shapes, dims)
    built = find_or_build(
        store,
        lambda: cache_key(source.digest(), settings, codegen),
        lambda: extras.require("quantir.api.lowering").build(
            source.import_model(), replace(codegen, kernel_cache=store), progress, **settings
        ),
        progress,
        source.reads_files,
    )
    compiled = Compiled(*built, threads, paths_among(model))
    compiled.seed(seed)
    return compiled
