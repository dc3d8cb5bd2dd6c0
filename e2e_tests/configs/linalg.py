"""The back-end contract, proved: `to="linalg"` is compiled by stock MLIR passes, to scalar loops.

The module is first moved to a context that has never heard of the `quantir` dialect. A case that passes
here and fails on a back end has found a fault in that back end.
"""

from __future__ import annotations

import ctypes
import io
from dataclasses import replace
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import linalg
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

import quantir
from quantir.frontend.mlir.signatures import signature_of
from quantir.ir.traversal import entry_function, walk
from quantir.passes.contract import contractions_of
from quantir.runtime.buffers import Buffers
from quantir.runtime.seeds import Seeds
from quantir.runtime.state import write

from ..compare import Array, is_tensor, leaves, to_numpy
from ..framework import Example
from . import Executable

_BUFFERIZE = (
    "convert-elementwise-to-linalg",
    "func.func(linalg-generalize-named-ops)",
    "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map"
    " allow-return-allocs-from-loops copy-before-write}",
    "buffer-deallocation-pipeline",
    "convert-bufferization-to-memref",
)
_TO_LLVM = (
    "convert-linalg-to-loops",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "math-extend-to-supported-types",
    "arith-emulate-unsupported-floats{source-types=bf16 target-type=f32}",
    "arith-expand{include-bf16}",
    "convert-math-to-llvm",
    "convert-math-to-libm",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)


def compile_with_upstream(example: Example, stage: str = "linalg") -> Executable:
    lowered = quantir.lower(example.model, to=stage, **example.compiler_arguments())
    bytecode = io.BytesIO()
    lowered.operation.write_bytecode(bytecode)
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(bytecode.getvalue())
        contractions = contractions_of(module, "loops")
        signature = signature_of(entry_function(module))
        main = Main(module)
    buffers, seeds = Buffers(signature).arrays, Seeds(0)

    names = (
        [value.name for value in example.model.graph.input] if hasattr(example.model, "ir_version") else []
    )

    def call(*args: Any, **kwargs: Any) -> list[Array]:
        named = [kwargs[name] for name in names if name in kwargs] or kwargs
        inputs = [*(value for _, value in leaves([args, named]) if is_tensor(value)), *buffers]
        outputs = dict(enumerate(main([*map(to_numpy, inputs), *[seeds.draw()] * signature.takes_seed])))
        for update in signature.updates:
            write(inputs[update.input], outputs.pop(update.output).view(to_numpy(inputs[update.input]).dtype))
        return list(outputs.values())

    return Executable(call, contractions, flat=True, signless=True)


def compile_named(example: Example) -> Executable:
    """The named ops carry no report, so Quantir reads them back to make one."""
    lowered = quantir.lower(example.model, to="named-linalg", **example.compiler_arguments())
    report = quantir.compile(lowered, cache=False).report()
    return replace(compile_with_upstream(example, "named-linalg"), contractions=report.contractions)


def _run_passes(module: ir.Module, passes: tuple[str, ...]) -> None:
    PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


def _spell_out_copies(module: ir.Module) -> None:
    """A strided `memref.copy` calls MLIR's support library, which the wheel does not ship."""
    for op in walk(module, "memref.copy"):
        with ir.InsertionPoint(op), op.location:
            linalg.copy(op.operands[0], outs=[op.operands[1]])
        op.operation.erase()


def _descriptor(rank: int) -> type[ctypes.Structure]:
    pointers = [("allocated", ctypes.c_void_p), ("aligned", ctypes.c_void_p), ("offset", ctypes.c_int64)]
    extents = [("sizes", ctypes.c_int64 * rank), ("strides", ctypes.c_int64 * rank)]
    return type("Descriptor", (ctypes.Structure,), {"_fields_": pointers + extents})


def _dtype(element: ir.Type) -> np.dtype[Any]:
    name = str(element)
    return np.dtype("bool" if name == "i1" else name.replace("f", "float").replace("i", "int"))


class Main:
    """A module's `@main`, compiled, as a function from arrays to arrays."""

    def __init__(self, module: ir.Module) -> None:
        main = ir.SymbolTable(module.operation)["main"]
        main.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        self._inputs = [(_dtype(t.element_type), t.rank) for t in main.type.inputs]
        self._outputs = [(_dtype(t.element_type), t.rank) for t in main.type.results]
        _run_passes(module, _BUFFERIZE)
        _spell_out_copies(module)
        _run_passes(module, _TO_LLVM)
        self._engine = ExecutionEngine(module, opt_level=0)

    def __call__(self, inputs: list[Array]) -> list[Array]:
        arrays, arguments = [], []
        for array, (dtype, rank) in zip(inputs, self._inputs, strict=True):
            # Codes narrower than a byte are sign-extended; everything else keeps its bits.
            array = array.astype(dtype) if array.dtype.name in ("int2", "int4") else array.view(dtype)
            arrays.append(array := np.array(array, order="C"))
            strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(rank))
            arguments.append(_descriptor(rank)(array.ctypes.data, array.ctypes.data, 0, array.shape, strides))

        fields = [(f"result{index}", _descriptor(rank)) for index, (_, rank) in enumerate(self._outputs)]
        results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        self._engine.invoke("main", *(ctypes.pointer(ctypes.pointer(x)) for x in [results, *arguments]))
        descriptors = [getattr(results, name) for name, _ in fields]
        outputs = [_copy(d, dtype) for d, (dtype, _) in zip(descriptors, self._outputs, strict=True)]
        for address in {descriptor.allocated for descriptor in descriptors}:  # Results may share a buffer.
            ctypes.CDLL(None).free(ctypes.c_void_p(address))
        return outputs


def _copy(descriptor: Any, dtype: np.dtype[Any]) -> Array:
    array = np.empty(tuple(descriptor.sizes), dtype)
    if array.size:
        start = descriptor.aligned + descriptor.offset * dtype.itemsize
        ctypes.memmove(array.ctypes.data, start, array.nbytes)
    return array
