"""Turning a kernel's source into something to launch on a GPU, with its tile tuned there."""

from __future__ import annotations

import gc
import linecache
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from quantir.runtime.triton.code import KernelCode, Tile
from quantir.runtime.triton.targets import TritonTarget

Extents = tuple[int, int, int]
"""The batch, rows and columns of a kernel's result. One program computes a tile of one batch."""

Launcher = Callable[[Extents, Sequence[Any]], None]

_UNSPECIALIZED = ("bucket", "fault", "word")
"""The parameters for whose values Triton need not compile a kernel again."""


def define(code: KernelCode, jit: Callable[..., Any], **names: Any) -> Any:
    """Run a kernel's source. Triton reads it back by its file's name, which holds a digest of it."""
    file = f"<quantir {code.name}>"
    linecache.cache[file] = (len(code.source), None, code.source.splitlines(keepends=True), file)
    scope = {"__name__": "quantir_kernel", "jit": jit, "tl": tl, "libdevice": libdevice, **names}
    exec(compile(code.source, file, "exec", dont_inherit=True), scope)
    return scope[code.name]


def define_for_gpu(code: KernelCode) -> Any:
    def jit(function: Any) -> Any:
        plain = [name for name in function.__code__.co_varnames if name.startswith(_UNSPECIALIZED)]
        return triton.JITFunction(function, do_not_specialize=plain)

    return define(code, jit)


def compiler_options(target: TritonTarget) -> dict[str, bool]:
    """Each op is rounded by itself, and libdevice keeps subnormals."""
    return {"enable_fp_fusion": False, **({"enable_reflect_ftz": False} if target.is_nvidia else {})}


@contextmanager
def compiling_threads() -> Iterator[ThreadPoolExecutor]:
    """Python 3.11's parser can fail if a garbage collection lets another thread enter it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            yield pool
    finally:
        if was_enabled:
            gc.enable()


def grid(extents: Extents, blocks: Mapping[str, int]) -> tuple[int]:
    batch, rows, columns = extents
    return (batch * -(-rows // blocks["ROWS"]) * -(-columns // blocks["COLUMNS"]),)


def _config(tile: Tile) -> Any:
    return triton.Config(tile.blocks, num_warps=tile.warps, num_stages=tile.stages)


class TunedKernel:
    """Sizes within a factor of two of each other share a tile. Triton keeps the timings on disk."""

    def __init__(self, code: KernelCode, target: TritonTarget) -> None:
        tune = triton.autotune(list(map(_config, code.tiles)), key=["bucket"], cache_results=True)
        self._kernel, self._options = tune(define_for_gpu(code)), compiler_options(target)
        self._is_compiled = len(code.tiles) == 1

    def __call__(self, extents: Extents, arguments: Sequence[Any]) -> None:
        bucket = sum(size.bit_length() << 6 * axis for axis, size in enumerate(extents))
        if not self._is_compiled:  # The tuner would compile its tiles one after another.
            with compiling_threads() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                self._kernel.warmup(*arguments, bucket, grid=(1,), **self._options)
            self._is_compiled = True
        self._kernel[partial(grid, extents)](*arguments, bucket, **self._options)
