"""The CPU back end's pipeline, from linalg on tensors to a program."""

from __future__ import annotations

import sys
from collections.abc import Callable

from torch_mlir import ir

from quantir.backends.cpu.codegen import machine_code
from quantir.backends.cpu.codegen.host import emit_program
from quantir.backends.cpu.contractions.planning import plan_contractions
from quantir.backends.cpu.loops.expr import Computed, Load, is_float
from quantir.backends.cpu.loops.graph import Graph
from quantir.backends.cpu.loops.index import extent, total
from quantir.backends.cpu.loops.node import find
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.reader import read_module
from quantir.backends.cpu.schedule.epilogues import fuse_epilogues
from quantir.backends.cpu.schedule.grouping import form_kernels
from quantir.backends.cpu.schedule.inlining import inline_stages
from quantir.backends.cpu.schedule.kernels import Kernel, LoopKernel, TiledKernel
from quantir.backends.cpu.schedule.layout import assign_layouts
from quantir.backends.cpu.schedule.memory import plan_memory
from quantir.backends.cpu.schedule.merging import merge_products
from quantir.backends.cpu.schedule.reductions import split_whole_reductions
from quantir.ir.context import entered
from quantir.runtime import program
from quantir.runtime.signature import Signature
from quantir.runtime.targets import Target, find_target, host_target

_STACK_FRAMES = 10_000
"""Expressions are walked recursively. Fusion bounds their depth, but not to Python's 1000 frames."""

Backend = Callable[[ir.Module, Target], bytes]


def compile_module(module: ir.Module, signature: Signature, options: CpuOptions) -> program.Program:
    """Compile a module that meets the back ends' contract."""
    with entered(module):
        return compile_graph(read_module(module, signature), options)


def emit_assembly(module: ir.Module, signature: Signature, options: CpuOptions) -> str:
    """The code that `compile_module` would make, as text."""
    with entered(module):
        graph = read_module(module, signature)
        return compile_graph(
            graph, options, lambda *source: machine_code.to_assembly(*source).encode()
        ).code.decode()


def compile_graph(
    graph: Graph, options: CpuOptions, assemble: Backend = machine_code.to_object
) -> program.Program:
    """Compile `graph`, which is rewritten on the way. An MLIR context must be current."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    target = find_target(options.target)
    machine = host_target() if options.emulate else target

    contractions = plan_contractions(graph, target, options)
    split_whole_reductions(graph)
    fuse_epilogues(graph)
    inline_stages(graph)
    merge_products(graph, target, options.threads)
    assign_layouts(graph)
    actions = form_kernels(graph, machine, options.threads)
    memory = plan_memory(actions, set(graph.outputs), options.isolate_buffers)
    module, faults = emit_program(graph, actions, memory, machine)

    return program.Program(
        backend="cpu",
        target=machine.name,
        code=assemble(module, machine),
        weights=memory.weights,
        contractions=tuple(contractions),
        features=machine.features,
        slots=memory.slot_count,
        kernels=tuple(
            _describe(action) for action in actions if isinstance(action, LoopKernel | TiledKernel)
        ),
        faults=tuple(faults),
    )


def _describe(kernel: Kernel) -> program.Kernel:
    # A table that is read at computed positions, such as an embedding, is not read whole.
    roots = [nest.expr for nest in (kernel.nests if isinstance(kernel, LoopKernel) else [kernel.epilogue])]
    tables = {load.tensor for load in find(Load, *roots) if find(Computed, load)}
    traffic = total(tensor.bytes for tensor in {*kernel.reads, *kernel.writes} - tables).static or 0
    if isinstance(kernel, LoopKernel):
        sizes = " ".join("x".join(map(str, tensor.shape)) for tensor in kernel.writes)
        return program.Kernel(kernel.node, f"loops {sizes}", bytes_moved=traffic)
    lead = kernel.products[0]
    work = total(extent([*each.loops, *each.depth]) * each.kernel.group for each in kernel.products)
    return program.Kernel(
        kernel.node, lead.description, not is_float(lead.sums.dtype), work.static or 0, traffic
    )
