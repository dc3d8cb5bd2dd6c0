"""Linking a CPU program into this process, and calling it."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir import extras
from quantir.errors import InputError, OutOfMemoryError, UnavailableError
from quantir.runtime import _native, targets
from quantir.runtime.interface import Interface
from quantir.runtime.linker import LinkedCode
from quantir.runtime.native_tables import native_tables
from quantir.runtime.objects import architecture_of
from quantir.runtime.program import ALIGNMENT, Program, aligned_weights
from quantir.runtime.signature import Signature
from quantir.runtime.state import GrowingTensor
from quantir.runtime.tensors import Tensor, numpy_dtype, to_numpy

_REFUSALS = {
    _native.QUANTIR_BAD_BUFFER: "An input is misaligned, or has less memory than its shape needs.",
    _native.QUANTIR_STATE_FULL: "The state has no room for the call's new rows. Reserve them first.",
    _native.QUANTIR_STATE_MISFIT: "For inputs of these sizes, the state and its update differ in shape.",
}


class Guard(enum.IntEnum):
    """For tests: which end of each buffer touches a page that faults. Guarded memory also starts as NaNs."""

    NONE = _native.GUARD_NONE
    AFTER = _native.GUARD_AFTER
    BEFORE = _native.GUARD_BEFORE


def entry_symbol(signature: Signature) -> str:
    return f"quantir_{signature.name}"


def why_not_here(program: Program) -> str | None:
    """Why the program's target would meet an illegal instruction on this CPU, or None if it would not."""
    architecture, host = architecture_of(program.code), targets.host_architecture()
    if architecture not in (None, host):
        return f"is for {architecture} CPUs, and this one is {host}"
    missing = [feature for feature in program.features if feature not in targets.host_features()]
    return f"needs CPU features that this machine lacks: {', '.join(missing)}" if missing else None


class CpuExecutable:
    """An entry point that is ready to call, from any number of threads."""

    def __init__(self, program: Program, signature: Signature, guard: Guard = Guard.NONE) -> None:
        if problem := why_not_here(program):
            raise UnavailableError(
                f"The model was compiled for the target {program.target}, which {problem}. "
                f"To run it here, compile it for the target {targets.host_target().name}."
            )
        self._guard, self._faults, self._updates = guard, program.faults, signature.updates
        self._dtypes = [_container(spec.dtype) for spec in signature.returned]
        self._interface = Interface(signature)
        self._code, entry = _link(program, entry_symbol(signature))
        self._runner = _native.Runner(
            entry,
            _guarded_weights(program.weights, guard) if guard else aligned_weights(program.weights),
            program.slots,
            native_tables(self._interface),
            guard,
        )

    def run(self, inputs: Sequence[Tensor], threads: int, *timings: NDArray[np.int64]) -> list[NDArray[Any]]:
        """Check sizes, and run. Given an array of `timings`, add each kernel's nanoseconds to it."""
        if self._guard:
            state = {update.input for update in self._updates}
            inputs = [x if at in state else _guarded_copy(x, self._guard) for at, x in enumerate(inputs)]
        sources = []  # For a few tensors, a plain loop is quicker than a comprehension or `map`.
        for tensor in inputs:
            sources.append(tensor if type(tensor) is np.ndarray else _memory_and_shape(tensor))
        outcome = self._runner.run(sources, threads, *timings)
        if isinstance(outcome, int):
            if outcome == _native.QUANTIR_NO_MEMORY:
                raise OutOfMemoryError(
                    "There is not enough memory to run the model on inputs of these sizes."
                )
            if outcome == _native.QUANTIR_BAD_SIZE:
                self._interface.check([tensor.shape for tensor in inputs])
            raise InputError(_REFUSALS.get(outcome) or self._faults[outcome - 1])
        if self._updates:
            for update in self._updates:
                if update.appends:
                    inputs[update.input].length = outcome[update.output][0]
                outcome[update.output] = None
            outcome = list(filter(None, outcome))
        for at, (shape, block) in enumerate(outcome):
            outcome[at] = np.ndarray(shape, self._dtypes[at], block)
        return outcome


def _link(program: Program, symbol: str) -> tuple[LinkedCode, int]:
    """The code, and the address of `symbol` in it."""
    code = LinkedCode(program.code)
    functions = {name.decode(errors="replace"): place for name, place in code.functions.items()}
    if symbol not in functions:
        raise UnavailableError(f"The model's code cannot be linked: it has no function {symbol!r}.")
    if os.environ.get("QUANTIR_PERF_MAP", "0") not in ("", "0"):
        extras.require("quantir.runtime.perf_map").record(functions, program.kernels)
    return code, functions[symbol][0]


def _container(name: str) -> np.dtype[Any]:
    """The dtype to wrap an output in: its own if NumPy has it, else unsigned bits."""
    dtype = numpy_dtype(name)
    return dtype if dtype.isbuiltin == 1 else np.dtype(f"uint{8 * dtype.itemsize}")


def _memory_and_shape(tensor: Tensor) -> tuple[Any, tuple[int, ...]]:
    if isinstance(tensor, GrowingTensor):
        return tensor.storage, tensor.shape
    if not tensor.is_cpu:
        raise InputError(
            f"An input is on {tensor.device}, but the model runs on the CPU. Pass `tensor.cpu()`."
        )
    return tensor.data_ptr(), tensor.shape


def _guarded_weights(weights: NDArray[np.uint8], guard: Guard) -> NDArray[np.uint8]:
    return _guarded_copy(np.pad(weights, (0, -weights.size % ALIGNMENT)), guard)[: weights.size]


def _guarded_copy(tensor: Tensor, guard: Guard) -> NDArray[Any]:
    array = to_numpy(tensor)
    copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, _native.Block(array.nbytes, guard))
    copy[...] = array
    return copy
