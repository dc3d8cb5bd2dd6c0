"""The registry of back ends. Whatever differs from one to the next is a field of its `Backend`.

A row imports its code generator only to compile, and its runtime only to link. So a saved model loads with no
compiler, and with no other back end's packages.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Protocol

from quantir import extras
from quantir.errors import UnsupportedError, UsageError
from quantir.plugins import Registry, expect
from quantir.runtime import gpu, state, targets
from quantir.runtime.objects import architecture_of
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import Tensor, finish_output
from quantir.runtime.threads import resolve_threads


class Executable(Protocol):
    def run(self, inputs: Sequence[Tensor], threads: int, /) -> Sequence[Any]:
        """Run on the results of `tensors.check_input`. Their sizes are right, unless it `checks_sizes`.

        Each output is fresh: a NumPy array whose elements have the right width, or a device tensor with
        `__dlpack__`. Calls may come from several threads at once.
        """


@dataclass(frozen=True)
class _CopyingUpdates:
    """Copies outputs into the state that they replace."""

    executable: Executable
    signature: Signature

    def run(self, inputs: Sequence[Tensor], threads: int, /) -> Sequence[Any]:
        outputs, signature = dict(enumerate(self.executable.run(inputs, threads))), self.signature
        for update in signature.updates:
            output = finish_output(outputs.pop(update.output), signature.outputs[update.output], False)
            state.write(inputs[update.input], output)
        return list(outputs.values())


class KernelCache(Protocol):
    """Compiled kernels, by a digest of all that decides their code besides the compiler's version."""

    def get_kernel(self, digest: str) -> bytes | None: ...
    def put_kernels(self, kernels: Mapping[str, bytes]) -> None: ...


@dataclass(frozen=True)
class CodegenOptions:
    """Everything besides the module that decides what a back end generates. It is part of the cache key.

    `kernel_cache` only saves time, and is not.
    """

    backend: str
    target: str
    threads: int
    kernel_cache: KernelCache | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Backend:
    """One way to turn a module into a `Program`, and to run that. Only `compile` and `link` are required.

    Attributes:
        name: What `backend=` takes, and what its programs hold in `Program.backend`.
        stage: The stage of the module that it takes.
        resolve_target: The full name of a target, or of the default for None. Raises `UsageError`.
        compile: Generates the program. The device need not be present.
        emitters: The forms in which it prints its code, under the names that `--emit` takes.
        link: Puts a program on its device, or raises `UnavailableError` if this machine cannot run it.
        devices: Describes each device of this machine, or raises `UnavailableError` with what is missing.
        why_not_here: Why a program cannot run on this machine, if that can be told without loading it.
        uses_threads: Whether the number of threads changes the code.
        times_kernels: Whether its executables can time each kernel, for `Compiled.profile`.
        checks_sizes: Whether its executables check the sizes of their inputs themselves.
        updates_state: Whether its executables carry out a signature's `updates` themselves.
    """

    name: str
    _: KW_ONLY
    compile: Callable[[Any, Signature, CodegenOptions], Program]
    link: Callable[[Program, Signature], Executable]
    stage: str = "linalg"
    resolve_target: Callable[[str | None], str] = lambda target: target or "default"
    emitters: Mapping[str, Callable[[Any, Signature, CodegenOptions], str]] = field(default_factory=dict)
    devices: Callable[[], Sequence[str]] = tuple
    why_not_here: Callable[[Program], str | None] | None = None
    uses_threads: bool = False
    times_kernels: bool = False
    checks_sizes: bool = False
    updates_state: bool = False

    def executable(self, program: Program, signature: Signature) -> Executable:
        """`link`, with the signature's updates carried out by copying if the back end does not do them."""
        if self.updates_state or not signature.updates:
            return self.link(program, signature)
        for update in signature.updates:
            if update.appends:
                name = signature.inputs[update.input].name
                raise UnsupportedError(f"The {self.name} back end cannot append rows to the state `{name}`.")
        return _CopyingUpdates(self.link(program, signature), signature)

    def best_here(self, program: Program) -> Program:
        """`program` at the best of its levels that this machine runs, or else at the nearest."""
        programs = [program.at(level) for level in program.levels]
        usable = [each for each in programs if self.why_not_here and not self.why_not_here(each)]
        native = [each for each in programs if architecture_of(each.code) == targets.host_architecture()]
        return usable[-1] if usable else (native or programs)[0]

    def emitter(self, form: str) -> Callable[[Any, Signature, CodegenOptions], str]:
        if form not in self.emitters:
            forms = ", ".join(self.emitters) or "no code"
            raise UsageError(f"The {self.name} back end prints {forms}, and not {form}.")
        return self.emitters[form]

    def options(self, target: str | Sequence[str] | None, threads: int | None) -> CodegenOptions:
        """Check what the caller asked for, and fill in this machine's defaults."""
        if isinstance(target, list | tuple) and target and all(isinstance(each, str) for each in target):
            target = ",".join(target)
        if not isinstance(target, str | None):
            raise UsageError(
                f"`target` is {target!r}. It must be the name of a CPU level or GPU architecture, "
                "or a list of CPU levels."
            )
        threads = resolve_threads(threads)
        return CodegenOptions(self.name, self.resolve_target(target), threads if self.uses_threads else 1)


def _deferred(module: str, name: str) -> Callable[..., Any]:
    """A function whose module is imported when it is called."""
    return lambda *arguments: getattr(extras.require(module), name)(*arguments)


def _call_cpu(function: str, module: Any, signature: Signature, options: CodegenOptions) -> Any:
    compiler = extras.require("quantir.backends.cpu")
    return getattr(compiler, function)(module, signature, compiler.CpuOptions.of(options))


def _call_iree(function: str, module: Any, signature: Signature, options: CodegenOptions) -> Any:
    compiler = extras.require("quantir.backends.gpu.compiler")
    return getattr(compiler, function)(module, options.backend, options.target)


_CPU: Backend = Backend(
    "cpu",
    resolve_target=lambda names: ",".join(target.name for target in targets.find_targets(names)),
    compile=partial(_call_cpu, "compile_module"),
    emitters={"assembly": partial(_call_cpu, "emit_assembly"), "loops": partial(_call_cpu, "emit_loops")},
    link=_deferred("quantir.runtime.cpu", "CpuExecutable"),
    devices=lambda: [f"{_CPU.resolve_target(None)}, {resolve_threads(None)} threads"],
    why_not_here=_deferred("quantir.runtime.cpu", "why_not_here"),
    uses_threads=True,
    times_kernels=True,
    checks_sizes=True,
    updates_state=True,
)


def _through_iree(name: str) -> Backend:
    return Backend(
        name,
        resolve_target=lambda target: (
            extras.require("quantir.backends.gpu.targets").find_target(name, target).name
        ),
        compile=partial(_call_iree, "compile_module"),
        emitters={"assembly": partial(_call_iree, "emit_assembly")},
        link=_deferred("quantir.runtime.gpu.executable", "GpuExecutable"),
        devices=lambda: [device.name for device in gpu.find_devices(name)],
    )


_TRITON_COMPILER, _TRITON_DEVICES = "quantir.backends.triton.compiler", "quantir.runtime.triton.devices"
_TRITON = Backend(
    "triton",
    resolve_target=lambda target: _deferred(_TRITON_DEVICES, "resolve_target")(target).name,
    compile=_deferred(_TRITON_COMPILER, "compile_module"),
    emitters={form: _deferred(_TRITON_COMPILER, f"emit_{form}") for form in ("assembly", "loops", "source")},
    link=_deferred("quantir.runtime.triton.executable", "TritonExecutable"),
    devices=_deferred(_TRITON_DEVICES, "describe_devices"),
)

BACKENDS: Registry[str, Backend] = Registry(
    "backends",
    lambda backend: [(expect(backend, Backend).name, backend)],
    (_CPU, *map(_through_iree, gpu.DRIVERS), _TRITON),
)


def find_backend(name: object) -> Backend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise UsageError(f"`backend` is {name!r}. Choose from: {', '.join(BACKENDS)}.")
    return BACKENDS[name]
