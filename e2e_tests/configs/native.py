"""Configurations that are `quantir.compile`, as a user calls it."""

from __future__ import annotations

import quantir
from e2e_tests.configs import Executable
from e2e_tests.framework import Example


def compile_for(backend: str, example: Example, target: str | None = None) -> Executable:
    arguments = example.compiler_arguments()
    compiled = quantir.compile(example.model, backend=backend, target=target, cache=False, **arguments)
    return Executable(compiled, compiled.report().contractions)


def compile_for_cpu(example: Example) -> Executable:
    return compile_for("cpu", example)


def compile_for_avx2(example: Example) -> Executable:
    return compile_for("cpu", example, "x86-64-v3")
