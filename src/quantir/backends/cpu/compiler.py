"""The CPU back end's pipeline, from linalg on tensors to a program."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir

from quantir.backends.cpu.codegen import machine_code
from quantir.backends.cpu.codegen.host import emit_program
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.schedule.kernels import Kernel, LoopKernel, TiledKernel
from quantir.backends.cpu.schedule.memory import plan_memory
from quantir.backends.cpu.schedule.steps import schedule
from quantir.ir.context import entered
from quantir.loops.expr import Computed, is_float
from quantir.loops.graph import Graph
from quantir.loops.index import extent, total
from quantir.loops.node import find
from quantir.loops.reader import read_module
from quantir.loops.tensors import Load
from quantir.runtime import program
from quantir.runtime.signature import Signature
from quantir.runtime.targets import Target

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
    """Compile `graph`. An MLIR context must be current."""
    scheduled = schedule(graph, options)
    actions, machine = scheduled.actions, scheduled.machine
    memory = plan_memory(actions, set(scheduled.outputs), options.isolate_buffers)
    module, faults = emit_program(scheduled, memory)

    return program.Program(
        backend="cpu",
        target=machine.name,
        code=assemble(module, machine),
        weights=memory.weights,
        contractions=scheduled.contractions,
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
    lead = kernel.contractions[0]
    work = total(extent([*each.loops, *each.k]) * each.kernel.group for each in kernel.contractions)
    return program.Kernel(
        kernel.node, lead.description, not is_float(lead.sums.dtype), work.static or 0, traffic
    )
