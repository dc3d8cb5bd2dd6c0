"""The configurations: the ways to take a case from its model to something that runs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import xfail_sets
from e2e_tests.expectations import XFail, check_names
from e2e_tests.framework import Case, Example, discover
from quantir.runtime.program import Contraction


@dataclass(frozen=True)
class Executable:
    """A compiled case. `call` takes the model's inputs, and is None where there is no device to run on.

    With `flat`, it returns a sequence of arrays and not the model's own nest of tensors. With
    `signless` too, they have the IR's types, in which a signed integer holds any code of its width.
    """

    call: Callable[..., Any] | None
    contractions: Sequence[Contraction]
    flat: bool = False
    signless: bool = False


Compiler = Callable[[Example], Executable]


@dataclass(frozen=True)
class Config:
    """`compile` and `export` name functions as "module:function", so that only their users import them.

    `export` turns an `Example` into another, and `compile` turns one into an `Executable`. The
    configuration has the cases of `package` whose models come from one of `sources`. CI leaves out the
    configurations with `needs_gpu`. A case may take `timeout` seconds.
    """

    name: str
    compile: str
    export: str | None = None
    package: str = "e2e_tests.cases"
    sources: tuple[str, ...] = ("torch", "onnx", "paddle")
    needs_gpu: bool = False
    timeout: float = 300.0

    def exported(self, example: Example) -> Example:
        return _function(self.export)(example) if self.export else example

    def compiled(self, example: Example) -> Executable:
        executable: Executable = _function(self.compile)(example)
        return executable

    def cases(self) -> list[Case]:
        return [case for case in discover(self.package).values() if case.source in self.sources]

    def xfails(self) -> dict[str, XFail]:
        """The set `NAME_XFAILS` of xfail_sets.py, checked against the configuration's cases."""
        xfails: dict[str, XFail] = getattr(xfail_sets, f"{self.name.upper().replace('-', '_')}_XFAILS", {})
        check_names(xfails, [case.name for case in self.cases()])
        return xfails


def _function(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


CONFIGS = {
    config.name: config
    for config in [
        Config("cpu", "e2e_tests.configs.native:compile_for_cpu"),
        Config("avx2", "e2e_tests.configs.native:compile_for_avx2"),
        Config("linalg", "e2e_tests.configs.linalg:compile_with_upstream"),
        Config(
            "onnx",
            "e2e_tests.configs.through_onnx:compile_exported",
            export="e2e_tests.configs.through_onnx:export",
            sources=("torch",),
        ),
        Config(
            "torch-mlir",
            "e2e_tests.configs.through_onnx:compile_exported",
            export="e2e_tests.configs.through_mlir:export",
            sources=("torch",),
        ),
        Config(
            "onnx-node", "e2e_tests.configs.native:compile_for_cpu", package="e2e_tests.outside.onnx_node"
        ),
        Config(
            "opinfo", "e2e_tests.outside.opinfo.samples:compile_samples", package="e2e_tests.outside.opinfo"
        ),
        Config("triton", "e2e_tests.configs.triton:interpreted"),
        Config(
            "triton-onnx-node", "e2e_tests.configs.triton:interpreted", package="e2e_tests.outside.onnx_node"
        ),
        Config(
            "triton-opinfo",
            "e2e_tests.configs.triton:interpreted_samples",
            package="e2e_tests.outside.opinfo",
            timeout=1800.0,
        ),
        Config("triton-compile", "e2e_tests.configs.triton:assembled"),
        Config("triton-gpu", "e2e_tests.configs.triton:on_device", needs_gpu=True),
        Config("vulkan", "e2e_tests.configs.gpu:vulkan"),
        *(
            Config(name, f"e2e_tests.configs.gpu:{name}", needs_gpu=True)
            for name in ("cuda", "rocm", "metal")
        ),
        *(
            Config(f"{name}-compile", f"e2e_tests.configs.gpu:{name}_compile")
            for name in ("cuda", "rocm", "metal")
        ),
    ]
}
