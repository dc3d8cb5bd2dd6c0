"""Linking a CPU program into this process, and calling it."""

from __future__ import annotations

import enum
import functools
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from quantir.errors import InputError, OutOfMemoryError, UnavailableError
from quantir.runtime import _native, targets
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import Tensor, numpy_dtype, to_numpy

ENTRY = "quantir_main"

_ELF_MAGIC = b"\x7fELF"
_ELF_MACHINES = {21: "powerpc64le", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


class Guard(enum.IntEnum):
    """For tests: which end of each buffer touches a page that faults. Guarded memory also starts as NaNs."""

    NONE = _native.GUARD_NONE
    AFTER = _native.GUARD_AFTER
    BEFORE = _native.GUARD_BEFORE


def why_not_here(program: Program) -> str | None:
    """Why the program's target would meet an illegal instruction on this CPU, or None if it would not."""
    architecture, host = _architecture(program.code), targets.host_architecture()
    if architecture not in (None, host):
        return f"is for {architecture} CPUs, and this one is {host}"
    missing = [feature for feature in program.features if feature not in targets.host_features()]
    return f"needs CPU features that this machine lacks: {', '.join(missing)}" if missing else None


class CpuExecutable:
    """A program that is ready to call, from any number of threads."""

    def __init__(self, program: Program, signature: Signature, guard: Guard = Guard.NONE) -> None:
        if problem := why_not_here(program):
            raise UnavailableError(
                f"The model was compiled for the target {program.target}, which {problem}. "
                f"To run it here, compile it for the target {targets.host_target().name}."
            )
        self._guard = guard
        self._faults = program.faults
        self._dtypes = [_container(spec.dtype) for spec in signature.outputs]
        self._pack_dims = struct.Struct(f"{sum(len(spec.shape) for spec in signature.inputs)}q").pack
        output_types = [(len(spec.shape), numpy_dtype(spec.dtype).itemsize) for spec in signature.outputs]
        self._runner = _native.Runner(
            self._link(program.code),
            _place_weights(program.weights, guard),
            program.slots,
            np.array(output_types, np.int64),
            guard,
        )

    def run(self, inputs: Sequence[Tensor], threads: int, *timings: NDArray[np.int64]) -> list[NDArray[Any]]:
        """Run on checked inputs. Given an array of `timings`, add each kernel's nanoseconds to it."""
        sources = [tensor if type(tensor) is np.ndarray else _address(tensor) for tensor in inputs]
        if self._guard:
            sources = [_guarded_copy(tensor, self._guard) for tensor in inputs]
        dims = self._pack_dims(*[size for tensor in inputs for size in tensor.shape])
        outcome = self._runner.run(sources, dims, threads, *timings)
        if isinstance(outcome, int):
            if outcome == _native.QUANTIR_NO_MEMORY:
                raise OutOfMemoryError(
                    "There is not enough memory to run the model on inputs of these sizes."
                )
            raise InputError(self._faults[outcome - 1])
        return list(map(_as_array, outcome, self._dtypes))

    def _link(self, code: bytes) -> int:
        """The entry point's address. Each model has its own JIT: a shared one grows with every library."""
        _initialize_llvm()
        # JITLink keeps an object's sections together. The default linker maps each wherever there is room,
        # and aborts the process if they land more than 2 GiB apart.
        jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
        try:
            library = builder.link(jit, "model")
        except RuntimeError as error:
            raise UnavailableError(f"The model's code cannot be linked on this system: {error}") from error
        # Not at exit, when a daemon thread may still be inside the code.
        weakref.finalize(self, _unlink, library, jit).atexit = False
        address: int = library[ENTRY]
        return address


@functools.cache
def _initialize_llvm() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _unlink(library: Any, jit: Any) -> None:
    library.close()
    jit.close()


def _architecture(code: bytes) -> str | None:
    return _ELF_MACHINES.get(int.from_bytes(code[18:20], "little")) if code.startswith(_ELF_MAGIC) else None


def _container(name: str) -> np.dtype[Any]:
    """The dtype to wrap an output in: its own if NumPy has it, else unsigned bits."""
    dtype = numpy_dtype(name)
    return dtype if dtype.isbuiltin == 1 else np.dtype(f"uint{8 * dtype.itemsize}")


def _as_array(result: tuple[tuple[int, ...], Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    shape, block = result
    return np.ndarray(shape, dtype, block)


def _address(tensor: Tensor) -> int:
    if not tensor.is_cpu:
        raise InputError(
            f"An input is on {tensor.device}, but the model runs on the CPU. Pass `tensor.cpu()`."
        )
    address: int = tensor.data_ptr()
    return address


def _guarded_copy(tensor: Tensor, guard: Guard) -> NDArray[Any]:
    array = to_numpy(tensor)
    copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, _native.Block(array.nbytes, guard))
    copy[...] = array
    return copy


def _place_weights(weights: NDArray[np.uint8], guard: Guard) -> NDArray[np.uint8]:
    alignment = _native.QUANTIR_ALIGNMENT
    if not guard and weights.ctypes.data % alignment == 0:
        return weights
    placed = np.frombuffer(_native.Block(weights.size + -weights.size % alignment, guard), np.uint8)
    placed[: weights.size] = weights
    return placed
