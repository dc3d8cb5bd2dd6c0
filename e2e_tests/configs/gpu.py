"""The GPU configurations. `NAME` runs on a device and fails without one; `NAME-compile` only compiles."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from e2e_tests.configs import Executable
from e2e_tests.configs.native import compile_for
from e2e_tests.framework import Example


def _compile_only(backend: str, example: Example) -> Executable:
    return replace(compile_for(backend, example), call=None)


vulkan, cuda, rocm, metal = (partial(compile_for, name) for name in ("vulkan", "cuda", "rocm", "metal"))
cuda_compile, rocm_compile, metal_compile = (
    partial(_compile_only, name) for name in ("cuda", "rocm", "metal")
)
