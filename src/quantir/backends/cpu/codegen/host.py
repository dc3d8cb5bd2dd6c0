"""An entry point: each distinct kernel once, and the function that launches them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from quantir.backends.cpu.builder import Builder
from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.fingerprint import Fingerprint
from quantir.backends.cpu.codegen.frame import Argument, Frame, KernelFrame, Subroutine, declare
from quantir.backends.cpu.codegen.loop_kernel import emit_loop_kernel
from quantir.backends.cpu.codegen.machine_code import UNNAMED, FunctionCompiler
from quantir.backends.cpu.codegen.main import Launch, Main, Requests, Tables
from quantir.backends.cpu.codegen.tiled_kernel import emit_tiled_kernel
from quantir.backends.cpu.schedule.kernels import Kernel, LoopKernel
from quantir.backends.cpu.schedule.memory import MemoryPlan
from quantir.backends.weights import WeightStore
from quantir.loops.expr import I32, I64
from quantir.loops.graph import Graph
from quantir.loops.index import Index, Var
from quantir.loops.node import rewrite
from quantir.loops.tensors import Tensor
from quantir.runtime.targets import Target


@dataclass(frozen=True)
class _Function:
    """An emitted kernel. Its `parameters` and scratch size are in the terms of its first user."""

    name: str
    parameters: Sequence[Argument]
    scratch_bytes: Index
    first_user: Fingerprint


class ProgramEmitter:
    """Emits entry points in the current context. They share its `tables`."""

    def __init__(self, compiler: FunctionCompiler, target: Target, weights: WeightStore) -> None:
        self.target = target
        self.tables = Tables(target, weights)
        self._compiler = compiler
        self._subroutines: dict[Subroutine, str] = {}

    def emit(self, symbol: str, graph: Graph, memory: MemoryPlan) -> tuple[list[Launch], Requests]:
        """Gives the launch of each kernel, in the graph's order, and the requests for working memory."""
        build = Builder()
        functions: dict[Hashable, _Function] = {}

        def launch(kernel: Kernel) -> Launch:
            user = Fingerprint(kernel)
            if user.key not in functions:
                functions[user.key] = self._emit_kernel(build, kernel, user)
            function = functions[user.key]
            counterpart: dict[Any, Any] = dict(
                zip(function.first_user.arguments, user.arguments, strict=True)
            )
            arguments = [counterpart[each] for each in function.parameters]
            return Launch(kernel, function.name, arguments, rewrite(function.scratch_bytes, counterpart.get))

        launches = {id(each): launch(each) for each in graph.walk() if isinstance(each, Kernel)}
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            for name in dict.fromkeys(function.name for function in functions.values()):
                declare(name, build.type(I32), [build.pointer, build.type(I64), build.pointer])
            main = Main(build, symbol, self.tables, graph, memory, launches)
        main.run(graph)
        with ir.InsertionPoint(main.block):
            main.finish()
        self._compiler.add(module)
        return [launches[id(each)] for each in graph.walk() if isinstance(each, Kernel)], main.requests

    def _emit_kernel(self, build: Builder, kernel: Kernel, user: Fingerprint) -> _Function:
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            frame = KernelFrame(build, UNNAMED, kernel.writes, self._link)
        emit, task = Emitter(frame, self.target), Var(kernel.tasks)
        with ir.InsertionPoint(frame.entry):
            emit.bind(task, frame.task)
            if isinstance(kernel, LoopKernel):
                emit_loop_kernel(emit, kernel, task)
            else:
                emit_tiled_kernel(emit, kernel, task)
            frame.finish()
        return _Function(self._compiler.add(module), frame.arguments, emit.scratch_bytes, user)

    def _link(self, subroutine: Subroutine) -> str:
        if subroutine not in self._subroutines:
            build, module, parameters = Builder(), ir.Module.create(), subroutine.parameters
            types = [build.pointer if isinstance(each, Tensor) else build.type(I64) for each in parameters]
            with ir.InsertionPoint(module.body):
                frame = Frame(build, UNNAMED, types)
            frame.values.update(zip(parameters, frame.entry.arguments, strict=True))
            with ir.InsertionPoint(frame.entry):
                subroutine.emit(Emitter(frame, self.target))
                frame.finish()
            self._subroutines[subroutine] = self._compiler.add(module)
        return self._subroutines[subroutine]
