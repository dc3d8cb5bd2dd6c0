"""The CPU back end's pipeline, from linalg on tensors to a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from torch_mlir import ir

from quantir.backends.cpu.codegen.host import ProgramEmitter
from quantir.backends.cpu.codegen.machine_code import FunctionCompiler
from quantir.backends.cpu.codegen.main import Launch, Requests
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.schedule.kernels import Kernel, LoopKernel
from quantir.backends.cpu.schedule.memory import plan_memory
from quantir.backends.cpu.schedule.steps import schedule
from quantir.backends.weights import WeightStore
from quantir.errors import UsageError
from quantir.ir.context import entered
from quantir.loops.expr import Computed, is_float
from quantir.loops.graph import Graph
from quantir.loops.index import extent, product, total
from quantir.loops.node import find
from quantir.loops.reader import read_module
from quantir.loops.tensors import Load
from quantir.runtime import program
from quantir.runtime.cpu import entry_symbol
from quantir.runtime.objects import join_objects, split_objects
from quantir.runtime.signature import Signature
from quantir.runtime.targets import find_targets


class ProgramBuilder:
    """Compiles entry points, one after another, into one program for all the targets. It must be closed."""

    def __init__(self, options: CpuOptions, *, assembly: bool = False) -> None:
        self._weights = WeightStore()
        self._levels = [
            _LevelBuilder(replace(options, target=target.name), self._weights, assembly)
            for target in find_targets(options.target)
        ]
        self._signatures: list[Signature] = []

    def add(self, module: ir.Module, signature: Signature) -> None:
        """Add a module that meets the back ends' contract, as the entry point that `signature` names."""
        with entered(module):
            self.add_graph(read_module(module, signature), signature)

    def add_graph(self, graph: Graph, signature: Signature) -> None:
        """An MLIR context must be current."""
        if any(each.name == signature.name for each in self._signatures):
            raise UsageError(f"The program has an entry point called {signature.name!r} already.")
        for level in self._levels:
            level.add(graph, signature)
        self._signatures.append(signature)

    def finish(self) -> program.Program:
        weights = self._weights.block()  # First, since LLVM may still be at work.
        first, *others = (level.finish() for level in self._levels)
        entry_points = tuple(self._signatures) if len(self._signatures) > 1 else ()
        return program.Program(
            "cpu", weights=weights, entry_points=entry_points, alternatives=tuple(others), **vars(first)
        )

    def close(self) -> None:
        for level in self._levels:
            level.compiler.close()


class _LevelBuilder:
    def __init__(self, options: CpuOptions, weights: WeightStore, assembly: bool) -> None:
        self._options, self._machine = options, options.machine
        self.compiler = FunctionCompiler(self._machine, options.threads, options.kernel_cache, assembly)
        self._emitter = ProgramEmitter(self.compiler, self._machine, weights)
        self._contractions: list[program.Contraction] = []
        self._kernels: list[program.Kernel] = []
        self._memory: list[program.WorkingMemory] = []
        self._slots = 0

    def add(self, graph: Graph, signature: Signature) -> None:
        contractions: list[program.Contraction] = []
        graph = schedule(graph, self._options, contractions.append)
        memory = plan_memory(graph, self._options.isolate_buffers)
        launches, requests = self._emitter.emit(entry_symbol(signature), graph, memory)
        kernels = [
            replace(_describe(each.kernel), tasks=each.kernel.tasks.static or 0, symbol=each.function)
            for each in launches
        ]
        self._contractions += [replace(each, entry_point=signature.name) for each in contractions]
        self._kernels += [replace(each, entry_point=signature.name) for each in kernels]
        self._memory += _fixed_memory(signature.name, memory.slot_count, requests, launches)
        self._slots = max(self._slots, memory.slot_count)

    def finish(self) -> program.Level:
        return program.Level(
            target=self._machine.name,
            code=join_objects(self.compiler.finish()),
            contractions=tuple(self._contractions),
            features=self._machine.features,
            slots=self._slots,
            kernels=tuple(self._kernels),
            faults=tuple(self._emitter.tables.faults),
            memory=tuple(self._memory),
        )


def _fixed_memory(
    entry_point: str, count: int, requests: Requests, launches: Sequence[Launch]
) -> Iterator[program.WorkingMemory]:
    """Nothing, if any size varies."""
    most = [0] * (count + 1)  # Scratch comes last.
    for slot, size in (*requests, *((count, each.scratch_bytes.static) for each in launches)):
        if size is None:
            return
        most[slot] = max(most[slot], size)
    yield program.WorkingMemory(entry_point, tuple(most[:count]), most[count])


def compile_module(module: ir.Module, signature: Signature, options: CpuOptions) -> program.Program:
    """Compile a module that meets the back ends' contract."""
    with closing(ProgramBuilder(options)) as builder:
        builder.add(module, signature)
        return builder.finish()


def emit_assembly(module: ir.Module, signature: Signature, options: CpuOptions) -> str:
    """The code that `compile_module` would make, as text: a listing for each function."""
    with closing(ProgramBuilder(options, assembly=True)) as builder:
        builder.add(module, signature)
        levels = builder.finish().levels
    return b"\n".join(listing for level in levels for listing in split_objects(level.code)).decode()


def _describe(kernel: Kernel) -> program.Kernel:
    # A table that is read at computed positions, such as an embedding, is not read whole.
    tables = {load.tensor for load in find(Load, *kernel.expressions) if find(Computed, load)}
    traffic = total(tensor.bytes for tensor in {*kernel.reads, *kernel.writes} - tables).static or 0
    if isinstance(kernel, LoopKernel):
        sizes = " ".join("x".join(map(str, tensor.shape)) for tensor in kernel.writes)
        work = total(product(matmul.sizes) for matmul in kernel.matmuls)
        return program.Kernel(kernel.node, f"loops {sizes}", False, work.static or 0, traffic)
    lead = kernel.contractions[0]
    work = total(extent([*each.loops, *each.k]) * each.kernel.group for each in kernel.contractions)
    return program.Kernel(
        kernel.node, lead.description, not is_float(lead.kernel.accumulator), work.static or 0, traffic
    )
