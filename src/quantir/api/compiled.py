"""A compiled model. Using one, and loading it from a file, needs neither torch nor MLIR."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantir.api.model_files import check_spares
from quantir.api.profile import Profile, measure_profile
from quantir.api.report import Report
from quantir.errors import UnsupportedError, UsageError
from quantir.runtime import archive, nesting, tensors
from quantir.runtime.backends import Executable, find_backend
from quantir.runtime.cpu import CpuExecutable
from quantir.runtime.defaults import with_defaults
from quantir.runtime.examples import example_inputs
from quantir.runtime.interface import Interface
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.state import check_state, with_fresh_state
from quantir.runtime.threads import resolve_threads


class Compiled:
    """Call it as you would the model. It is safe to call from several threads at once, and it pickles.

    It is one entry point of `program`, and `entry_point` gives the others. The code is linked at the first
    call, so a model for another machine can be saved and passed around.
    """

    def __init__(
        self, program: Program, signature: Signature, threads: int | None = None, sources: Sequence[Path] = ()
    ) -> None:
        self.program = program
        self.signature = signature
        self.threads = threads
        self._sources = sources
        self._parameters = nesting.Parameters(signature)
        self._returned = signature.returned
        self._checks = [tensors.check_input] * len(signature.inputs)
        for update in signature.updates:
            self._checks[update.input] = functools.partial(check_state, appends=update.appends)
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
        inputs = self._check_inputs(args, kwargs)
        executable = self._executable or self._link()
        if self._interface:
            self._interface.check([tensor.shape for tensor in inputs])
        outputs = executable.run(inputs, self._threads)
        as_torch = self._returns_torch(inputs)
        results = map(tensors.finish_output, outputs, self._returned, itertools.repeat(as_torch))
        tree = self.signature.results
        return tuple(results) if tree is None else nesting.unflatten(tree, results, may_import=as_torch)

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
        inputs = self._check_inputs(args, kwargs if args or kwargs else self._made_up_arguments())
        executable = self._link()
        assert isinstance(executable, CpuExecutable)
        return measure_profile(executable, self.program, self.signature, inputs, self._threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one file, which appears whole or not at all, and never over its source."""
        check_spares(_check_path(path), self._sources)
        archive.write(path, self.program, self.signature)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.program, self.signature, self._requested_threads)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self.signature.inputs)
        outputs = ", ".join(map(str, self._returned))
        return f"<quantir.Compiled ({inputs}) -> ({outputs}) for {self.program.target}>"

    def _link(self) -> Executable:
        backend = find_backend(self.program.backend)
        if self.signature.updates and not backend.updates_state:
            raise UnsupportedError(f"The {backend.name} back end cannot update state in place.")
        self._interface = None if backend.checks_sizes else Interface(self.signature)
        # Racing threads each link a copy, and all but one are dropped. A lock would not survive a fork.
        self._executable = executable = self._executable or backend.link(self.program, self.signature)
        return executable

    def _check_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tensors.Tensor]:
        values = self._parameters.flatten(args, kwargs)
        if self.signature.defaults:
            values = with_defaults(self.signature, values)
        return list(map(operator.call, self._checks, values, self.signature.inputs))

    def _returns_torch(self, inputs: Sequence[tensors.Tensor]) -> bool:
        if inputs:
            return any(map(tensors.is_torch, inputs))
        return self.signature.arguments is not None and "torch" in sys.modules

    def _made_up_arguments(self) -> dict[str, Any]:
        leaves = iter(with_fresh_state(self.signature, example_inputs(self.signature)))
        trees = zip(self._parameters.names, self._parameters.trees, strict=True)
        return {name: nesting.unflatten(tree, leaves) for name, tree in trees}


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Compiled:
    """Open a saved model. The file holds native code: load only what you would trust as a program."""
    saved = archive.read(_check_path(path))
    compiled = Compiled(saved.program, saved.signature, threads)
    compiled._link()
    return compiled


def _check_path(path: object) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected the path of a file, and got {type(path).__name__}.")
    return path
