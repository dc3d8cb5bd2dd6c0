"""The configurations: the ways to take a case from its model to something that runs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import quantir
from quantir.plugins import Registry, expect
from quantir.runtime.backends import BACKENDS
from quantir.runtime.program import Contraction

from ..expectations import XFail, check_names
from ..framework import CASES, Case, Example, SuiteError, discover, matching

_ROOT = __name__.rpartition(".")[0]

ARM_LEVELS = {"armv8": "cortex-a53", "armv8-dotprod": "neoverse-n1", "armv8-i8mm": "max"}
"""With the CPU that qemu plays for each, on which the instructions of a higher level are illegal."""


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
    """`compile` turns an `Example` into an `Executable`. Without it, `name` is a back end's.

    `export` first turns an example into another. `expected` maps the names of cases to their `XFail`. Each of
    the three may be given as "module:name", so that only its users import it.

    The configuration has the cases of `package` whose models come from one of `sources`, and in whose
    "family/name" `filter` occurs. CI leaves out those with `needs_gpu`. A case may take `timeout` seconds.
    """

    name: str
    compile: str | Compiler | None = None
    export: str | Callable[[Example], Example] | None = None
    package: str = CASES
    sources: tuple[str, ...] = ("torch", "onnx", "paddle")
    needs_gpu: bool = False
    timeout: float = 300.0
    filter: str = ""
    expected: str | Mapping[str, XFail] = field(default_factory=dict)

    def exported(self, example: Example) -> Example:
        return _resolved(self.export)(example) if self.export else example

    def compiled(self, example: Example) -> Executable:
        compile_ = _resolved(self.compile) if self.compile else partial(compile_for, self.name)
        executable: Executable = compile_(example)
        return executable

    def cases(self) -> list[Case]:
        cases = matching(discover(self.package).values(), self.filter)
        return [case for case in cases if case.source in self.sources]

    def xfails(self) -> dict[str, XFail]:
        """Checked against the configuration's cases, if all of those can be loaded."""
        xfails, cases = dict(_resolved(self.expected)), self.cases()
        if not any(case.is_stand_in for case in cases):
            check_names(xfails, [case.name for case in cases])
        return xfails


def _resolved(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    module, _, name = given.partition(":")
    try:
        return getattr(importlib.import_module(module, _ROOT), name)
    except (AttributeError, ImportError) as error:
        raise SuiteError(f"{given} cannot be loaded: {error}") from error


def compile_for(backend: str, example: Example, target: str | None = None) -> Executable:
    """`quantir.compile`, as a user calls it."""
    arguments = example.compiler_arguments()
    compiled = quantir.compile(example.model, backend=backend, target=target, cache=False, **arguments)
    return Executable(compiled, compiled.report().contractions)


compile_for_cpu = partial(compile_for, "cpu")


def _compile_only(backend: str, example: Example) -> Executable:
    return replace(compile_for(backend, example), call=None)


def _compile_emulated(target: str, example: Example) -> Executable:
    executable: Executable = _resolved(".configs.emulated:compile_emulated")(example, target)
    return executable


def _own(name: str, compile: str | Compiler | None = None, **fields: Any) -> Config:
    """Its expected failures are the set `NAME_XFAILS` of xfail_sets.py."""
    return Config(
        name,
        compile,
        expected=f"quantir.conformance.xfail_sets:{name.upper().replace('-', '_')}_XFAILS",
        **fields,
    )


_BUILT_IN = [
    _own("cpu"),
    _own("avx2", partial(compile_for, "cpu", target="x86-64-v3")),
    *(_own(name, partial(_compile_emulated, name), timeout=1800.0) for name in ARM_LEVELS),
    _own("linalg", ".configs.linalg:compile_with_upstream"),
    _own("named-linalg", ".configs.linalg:compile_named"),
    _own(
        "onnx",
        ".configs.through_onnx:compile_exported",
        export=".configs.through_onnx:export",
        sources=("torch",),
    ),
    _own(
        "torch-mlir",
        ".configs.through_onnx:compile_exported",
        export=".configs.through_mlir:export",
        sources=("torch",),
    ),
    _own("onnx-node", compile_for_cpu, package=f"{_ROOT}.outside.onnx_node"),
    _own("opinfo", ".outside.opinfo.samples:compile_samples", package=f"{_ROOT}.outside.opinfo"),
    _own("triton", ".configs.triton:interpreted"),
    _own("triton-onnx-node", ".configs.triton:interpreted", package=f"{_ROOT}.outside.onnx_node"),
    _own(
        "triton-opinfo",
        ".outside.opinfo.samples:interpret_samples",
        package=f"{_ROOT}.outside.opinfo",
        timeout=1800.0,
    ),
    _own("triton-compile", ".configs.triton:assembled"),
    _own("triton-gpu", partial(compile_for, "triton"), needs_gpu=True),
    _own("vulkan"),
    *(_own(name, needs_gpu=True) for name in ("cuda", "rocm", "metal")),
    *(_own(f"{name}-compile", partial(_compile_only, name)) for name in ("cuda", "rocm", "metal")),
]

CONFIGS: Registry[str, Config] = Registry(
    "conformance", lambda config: [(expect(config, Config).name, config)], _BUILT_IN
)


def find_config(name: str) -> Config:
    """Every back end has one, with no expected failures unless it brings its own."""
    if name not in CONFIGS and name not in BACKENDS:
        names = ", ".join(dict.fromkeys((*CONFIGS, *BACKENDS)))
        raise SuiteError(f"There is no configuration or back end {name!r}. Choose from: {names}.")
    return CONFIGS.get(name) or Config(name)
