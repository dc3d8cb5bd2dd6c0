"""A compiled model. Using one, and loading it from a file, needs neither torch nor MLIR.

Imports are most of a small model's time to its first answer, so those that only saving needs wait until then.
"""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from quantir import extras
from quantir.api.report import Report
from quantir.errors import UnavailableError, UnsupportedError, UsageError
from quantir.runtime import archive, nesting, state, tensors
from quantir.runtime.backends import BACKENDS, Executable, find_backend
from quantir.runtime.buffers import Buffers
from quantir.runtime.defaults import with_defaults
from quantir.runtime.examples import example_inputs
from quantir.runtime.interface import Interface
from quantir.runtime.program import Program
from quantir.runtime.seeds import Seeds
from quantir.runtime.signature import Signature
from quantir.runtime.threads import resolve_threads

if TYPE_CHECKING:
    from pathlib import Path

    from quantir.api.profile import Profile


class Compiled:
    """Call it as you would the model. It is safe to call from several threads at once, and it pickles.

    It is one entry point of `program`, and `entry_point` gives the others. The code is linked at the first
    call, so a model for another machine can be saved and passed around. Of several CPU levels, `program` is
    at the best that runs here.

    A model that writes to its buffers keeps them here from call to call, and its calls take turns.
    """

    def __init__(
        self, program: Program, signature: Signature, threads: int | None = None, sources: Sequence[Path] = ()
    ) -> None:
        self.program = find_backend(program.backend).best_here(program) if program.alternatives else program
        self.signature = signature
        self.threads = threads
        self._sources = sources
        self._parameters = nesting.Parameters(signature)
        self._returned = signature.returned
        given = range(len(signature.given))
        updates = [update for update in signature.updates if update.input in given]
        checks = {
            each.input: state.check_growing if each.appends else state.check_written for each in updates
        }
        self._checks: list[Callable[..., Any]] = [checks.get(at, tensors.check_input) for at in given]
        self._written = [update.input for update in updates if not update.appends]
        self._buffers = Buffers(signature) if signature.buffers else None
        self._seeds = Seeds()
        self._interface: Interface | None = None
        self._executable: Executable | None = None

    @property
    def threads(self) -> int:
        """The most threads that one call uses. Set it to None for this machine's default."""
        return self._threads

    @threads.setter
    def threads(self, threads: int | None) -> None:
        self._threads, self._requested_threads = resolve_threads(threads), threads

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._flatten(args, kwargs)
        inputs = self._check_inputs(values)
        if self._buffers is None:
            outputs = self._run(inputs)
        else:
            with self._buffers.lock:
                outputs = self._run([*inputs, *self._buffers.arrays])
        for at in self._written:
            state.write(values[at], inputs[at])
        as_torch = self._returns_torch(inputs)
        results = []
        for at, output in enumerate(outputs):
            results.append(tensors.finish_output(output, self._returned[at], as_torch))
        tree = self.signature.results
        return tuple(results) if tree is None else nesting.unflatten(tree, iter(results), as_torch)

    def seed(self, seed: int | None) -> None:
        """Start the model's random numbers afresh. The same seed gives the same numbers, call for call.

        With None, as at first, they cannot be predicted.
        """
        self._seeds = Seeds(seed)

    def buffers(self) -> dict[str, NDArray[Any]]:
        """A copy of each buffer that the model writes to, by name."""
        return self._buffers.copies() if self._buffers else {}

    def reset(self) -> None:
        """Give the buffers the contents that they had when the model was compiled."""
        if self._buffers:
            self._buffers.reset()

    def entry_point(self, name: str) -> Compiled:
        """Another entry point of the same program, which shares its weights."""
        signatures = {each.name: each for each in (*self.program.entry_points, self.signature)}
        if name not in signatures:
            raise UsageError(f"The model has no entry point {name!r}. It has: {', '.join(signatures)}.")
        return Compiled(self.program, signatures[name], self._requested_threads, self._sources)

    def report(self) -> Report:
        """For each matmul and convolution: integer or float, its kernel, and if float, why."""
        return Report(tuple(c for c in self.program.contractions if c.entry_point == self.signature.name))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel on these inputs, or on made-up ones if none are given."""
        if not find_backend(self.program.backend).times_kernels:
            raise UnsupportedError(
                f"Only CPU models can be profiled. This one is for {self.program.backend}."
            )
        values = self._flatten(args, kwargs if args or kwargs else self._made_up_arguments())
        inputs = [*self._check_inputs(values), *self.buffers().values()]
        inputs += [Seeds().draw()] * self.signature.takes_seed
        measure = extras.require("quantir.api.profile").measure_profile  # It needs the CPU's runtime.
        profile: Profile = measure(self._link(), self.program, self.signature, inputs, self._threads)
        return profile

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one file, which appears whole or not at all, and never over its source."""
        extras.require("quantir.api.model_files").check_spares(_check_path(path), self._sources)
        archive.write(path, self.program, self.current_signature())

    def current_signature(self) -> Signature:
        """`signature`, with the contents that the buffers have now."""
        return self._buffers.saved_in(self.signature) if self._buffers else self.signature

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.program, self.current_signature(), self._requested_threads
        return Compiled, arguments, {"_seeds": copy.copy(self._seeds)}

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.signature.given)
        outputs = ", ".join(map(str, self._returned))
        return f"<quantir.Compiled ({inputs}) -> ({outputs}) for {self.program.target}>"

    def _run(self, inputs: list[tensors.Tensor]) -> Sequence[Any]:
        executable = self._executable or self._link()
        if self.signature.takes_seed:
            inputs = [*inputs, self._seeds.draw()]
        if self._interface:
            self._interface.check([tensor.shape for tensor in inputs])
        return executable.run(inputs, self._threads)

    def _link(self) -> Executable:
        if (backend := BACKENDS.get(self.program.backend)) is None:
            raise UnavailableError(
                f"The model was compiled for the back end {self.program.backend!r}, which is not installed. "
                "Install the plug-in that provides it."
            )
        self._interface = None if backend.checks_sizes else Interface(self.signature)
        # Racing threads each link a copy, and all but one are dropped. A lock would not survive a fork.
        self._executable = executable = self._executable or backend.executable(self.program, self.signature)
        return executable

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        values = self._parameters.flatten(args, kwargs)
        return with_defaults(self.signature, values) if self.signature.defaults else values

    def _check_inputs(self, values: Sequence[Any]) -> list[tensors.Tensor]:
        inputs = []
        for at, value in enumerate(values):
            inputs.append(self._checks[at](value, self.signature.inputs[at]))
        if self._written:
            state.check_unshared(values, self.signature.inputs, self._written)
        return inputs

    def _returns_torch(self, inputs: Sequence[tensors.Tensor]) -> bool:
        if inputs:
            return any(map(tensors.is_torch, inputs))
        return self.signature.arguments is not None and "torch" in sys.modules

    def _made_up_arguments(self) -> dict[str, Any]:
        leaves = iter(state.with_fresh_state(self.signature, example_inputs(self.signature)))
        trees = zip(self._parameters.names, self._parameters.trees, strict=True)
        return {name: nesting.unflatten(tree, leaves) for name, tree in trees}


def load(path: str | os.PathLike[str], *, threads: int | None = None, seed: int | None = None) -> Compiled:
    """Open a saved model. The file holds native code: load only what you would trust as a program."""
    saved = archive.read(_check_path(path))
    compiled = Compiled(saved.program, saved.signature, threads)
    compiled.seed(seed)
    compiled._link()
    return compiled


def _check_path(path: object) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected the path of a file, and got {type(path).__name__}.")
    return path
