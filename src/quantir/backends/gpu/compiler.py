"""The GPU back ends' pipeline, from linalg on tensors to a program."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch_mlir import ir

from quantir.backends.gpu import iree_compiler
from quantir.backends.gpu.checks import guard_indices
from quantir.backends.gpu.dequantize import dequantize_in_matmuls
from quantir.backends.gpu.dispatches import (
    dispatch_serial_loops,
    drop_copies,
    inline_uniform_inputs,
    is_wide_reduction,
    isolate_reduced_operands,
    isolate_reductions,
)
from quantir.backends.gpu.empty_kernels import drop_empty_kernels
from quantir.backends.gpu.gathers import gather_blocks, gather_elements, gather_inserts
from quantir.backends.gpu.long_loops import LoopLimit
from quantir.backends.gpu.matmuls import pack_contraction
from quantir.backends.gpu.regions import outline_regions
from quantir.backends.gpu.scalars import make_scalars_exact, refuse_float64
from quantir.backends.gpu.stacks import reserve_stacks
from quantir.backends.gpu.structured import Structured
from quantir.backends.gpu.sums import compensate_sums
from quantir.backends.gpu.targets import SERIAL_REDUCTIONS, GpuTarget, find_target
from quantir.backends.gpu.weights import add_argument, fill_splats, hoist_weights
from quantir.dialects.emitter import finish_function
from quantir.dialects.outlined import inline_calls
from quantir.ir.context import entered, run_upstream
from quantir.ir.locations import node_name
from quantir.ir.traversal import entry_function, terminator, walk
from quantir.ir.types import is_float
from quantir.passes.lowering import CONTRACTION
from quantir.runtime.gpu.code import GpuCode, Weight
from quantir.runtime.program import Contraction, Program


@dataclass(frozen=True)
class Prepared:
    """MLIR text and flags for IREE, and what the runtime needs to know about its function."""

    source: bytes
    flags: list[str]
    layout: list[Weight]
    weights: NDArray[np.uint8]
    contractions: list[Contraction]
    faults: list[str]


def _lower_contractions(function: ir.OpView, target: GpuTarget) -> list[Contraction]:
    report = []
    for kernel in map(Structured, walk(function, "linalg.generic")):
        if CONTRACTION in (op := kernel.op).attributes:
            note, node, integer = op.attributes[CONTRACTION], node_name(op.location), not is_float(op.result)
            shape = "x".join("?" if extent is None else str(extent) for extent in kernel.extents)
            instruction = pack_contraction(kernel, target) or ("integer loops" if integer else "float loops")
            report.append(Contraction(node, note["op"].value, shape, integer, instruction, note["why"].value))
    return report


def _update_signature(function: ir.OpView, extra_results: list[ir.Value]) -> None:
    old = terminator(function)
    with ir.InsertionPoint(old):
        finish_function([*old.operands, *extra_results])
    old.operation.erase()


def prepare(module: ir.Module, target: GpuTarget) -> Prepared:
    """Rewrite `module`, which meets the back ends' contract, into what IREE is given."""
    module.context.allow_unregistered_dialects = True  # For the few ops of IREE's own that are used.
    with entered(module):
        if inline_calls(module):
            run_upstream(module, "canonicalize,cse")
        function = entry_function(module)
        contractions = _lower_contractions(function, target)
        alarms, faults = guard_indices(function)
        if target.spirv:
            dequantize_in_matmuls(function)
        gather_blocks(function)
        gather_inserts(function)
        gather_elements(function)
        fill_splats(function)
        inline_uniform_inputs(function)
        _update_signature(function, alarms)
        run_upstream(module, "canonicalize,cse")
        while drop_empty_kernels(function):
            run_upstream(module, "canonicalize,cse")
        drop_copies(function)
        layout, weights = hoist_weights(function)
        actual = add_argument(function, ir.IntegerType.get_signless(64)) if target.loop_limit else None
        zero = add_argument(function, ir.IntegerType.get_signless(32))
        limit = LoopLimit(target.loop_limit, actual, zero) if target.loop_limit else None
        _update_signature(function, [])
        make_scalars_exact(function, target, zero)
        run_upstream(module, "cse")
        if not target.float64:
            refuse_float64(function, target)
        dispatch_serial_loops(function, limit, zero)
        if target.spirv:
            compensate_sums(function, zero)
            isolate_reductions(function, limit)
        else:
            isolate_reduced_operands(function)
        is_wide = map(is_wide_reduction, map(Structured, walk(function, "linalg.generic")))
        flags = [SERIAL_REDUCTIONS] if target.backend == "cuda" and any(is_wide) else []
        reserve_stacks(function)
        outline_regions(function, zero)
        module.operation.verify()
        source = module.operation.get_asm(binary=True, enable_debug_info=True)
    return Prepared(source, flags, layout, weights, contractions, faults)


def compile_module(module: ir.Module, backend: str, target: str | None = None) -> Program:
    """Compile for a GPU, which need not be present."""
    gpu, version = find_target(backend, target), iree_compiler.version()
    prepared = prepare(module, gpu)
    binary = iree_compiler.compile_source(prepared.source, gpu, *prepared.flags)
    code = GpuCode(binary, tuple(prepared.layout), version, takes_loop_limit=gpu.loop_limit is not None)
    return Program(
        backend,
        gpu.name,
        code.to_bytes(),
        prepared.weights,
        contractions=tuple(prepared.contractions),
        faults=tuple(prepared.faults),
    )


def emit_assembly(module: ir.Module, backend: str, target: str | None = None) -> str:
    """The kernels that `compile_module` would make, as text."""
    gpu = find_target(backend, target)
    prepared = prepare(module, gpu)
    files = iree_compiler.device_code(prepared.source, gpu, *prepared.flags)
    return "\n".join(f"// {name}\n{text}" for name, text in files.items())
