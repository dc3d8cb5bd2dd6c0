"""An entry point: each distinct kernel once, and the function that checks, allocates and launches.

`runtime/` has the other side of these calls.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import llvm

from quantir.backends.cpu.builder import Builder
from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.fingerprint import Fingerprint
from quantir.backends.cpu.codegen.frame import Argument, Frame, KernelFrame, declare
from quantir.backends.cpu.codegen.loop_kernel import emit_loop_kernel
from quantir.backends.cpu.codegen.machine_code import UNNAMED, FunctionCompiler
from quantir.backends.cpu.codegen.tiled_kernel import emit_tiled_kernel
from quantir.backends.cpu.schedule.kernels import Kernel, LoopKernel
from quantir.backends.cpu.schedule.memory import MemoryPlan
from quantir.backends.weights import WeightStore
from quantir.loops.expr import I32, I64
from quantir.loops.graph import Check, Graph, SizeBinding, Statement
from quantir.loops.index import Index, Indexable, Symbol, Var, index
from quantir.loops.node import rewrite
from quantir.loops.tensors import Constant, Tensor
from quantir.runtime.targets import Target

_LAUNCH, _RESERVE, _OUTPUT = range(3)
"""The order of the function pointers in `quantir_call`."""

_NO_MEMORY = -1


@dataclass(frozen=True)
class _Function:
    """An emitted kernel. Its `parameters` and scratch size are in the terms of its first user."""

    name: str
    parameters: Sequence[Argument]
    scratch_bytes: Index
    first_user: Fingerprint


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel
    function: str
    arguments: Sequence[Argument]
    scratch_bytes: Index


class ProgramEmitter:
    """Emits entry points in the current context. They share `weights`, `faults` and the count of launches."""

    def __init__(self, compiler: FunctionCompiler, target: Target) -> None:
        self.target = target
        self.weights = WeightStore()
        self.faults: dict[str, int] = {}
        self.launches = 0
        self._compiler = compiler

    def emit(self, symbol: str, graph: Graph, memory: MemoryPlan) -> None:
        build = Builder()
        functions: dict[Hashable, _Function] = {}

        def launch(kernel: Statement) -> _Launch:
            assert isinstance(kernel, Kernel)
            user = Fingerprint(kernel)
            if user.key not in functions:
                functions[user.key] = self._emit_kernel(build, kernel, user)
            function = functions[user.key]
            counterpart: dict[Any, Any] = dict(
                zip(function.first_user.arguments, user.arguments, strict=True)
            )
            arguments = [counterpart[each] for each in function.parameters]
            return _Launch(kernel, function.name, arguments, rewrite(function.scratch_bytes, counterpart.get))

        steps = [each if isinstance(each, Check | SizeBinding) else launch(each) for each in graph.statements]
        words = [len(step.arguments) for step in steps if isinstance(step, _Launch)]
        words += [len(output.shape) for output in graph.outputs]
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            for name in dict.fromkeys(function.name for function in functions.values()):
                declare(name, build.type(I32), [build.pointer, build.type(I64), build.pointer])
            main = _Main(build, symbol, self, graph, memory, max([1, *words]))
        for step in steps:
            main.run(step)
        with ir.InsertionPoint(main.block):
            main.finish()
        self._compiler.add(module)

    def _emit_kernel(self, build: Builder, kernel: Kernel, user: Fingerprint) -> _Function:
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            frame = KernelFrame(build, UNNAMED, kernel.writes)
        emit, task = Emitter(frame, self.target), Var(kernel.tasks)
        with ir.InsertionPoint(frame.entry):
            emit.bind(task, frame.task)
            if isinstance(kernel, LoopKernel):
                emit_loop_kernel(emit, kernel, task)
            else:
                emit_tiled_kernel(emit, kernel, task)
            frame.finish()
        return _Function(self._compiler.add(module), frame.arguments, emit.scratch_bytes, user)


class _Main(Frame):
    """`int32_t symbol(quantir_call *, void **inputs, const int64_t *dims, const void *weights)`."""

    def __init__(
        self,
        build: Builder,
        symbol: str,
        program: ProgramEmitter,
        graph: Graph,
        memory: MemoryPlan,
        most_words: int,
    ) -> None:
        super().__init__(build, symbol, [build.pointer] * 4)
        # This function runs once in a call, and is long: optimizing it would take more than linear time.
        self.function.attributes["optimize_none"] = self.function.attributes["no_inline"] = ir.UnitAttr.get()
        self.block = self.entry
        self._call, inputs, dims, self._weights = self.entry.arguments
        self._program, self._memory, self._target = program, memory, program.target
        self._weight_offset = functools.cache(lambda constant: program.weights.add(constant.data))
        self._outputs = {output: number for number, output in enumerate(graph.outputs)}
        with ir.InsertionPoint(self.entry):
            words = build.allocate(most_words, I64)
            self._words = [build.offset(words, number, I64) for number in range(most_words)]
            for number, tensor in enumerate(graph.inputs):
                self.values[tensor] = build.load(build.offset(inputs, number, I64), build.pointer)
            for number, size in enumerate(size for tensor in graph.inputs for size in tensor.shape):
                if isinstance(size.atom, Symbol):
                    self.values[size.atom] = build.load(build.offset(dims, number, I64), build.type(I64))
        self._arena = self._allocate(_RESERVE, 0, index(memory.arena_bytes))

    def value(self, argument: Argument) -> ir.Value:
        if isinstance(argument, str):
            faults = self._program.faults
            return self.build.constant(faults.setdefault(argument, len(faults) + 1))
        if isinstance(argument, Constant):
            return self.build.offset(self._weights, self._weight_offset(argument))
        if argument in self._memory.arena_offsets:
            return self.build.offset(self._arena, self._memory.arena_offsets[argument])
        return self.values[argument]

    def run(self, step: Check | SizeBinding | _Launch) -> None:
        if isinstance(step, _Launch):
            for tensor in step.kernel.writes:
                self._provide(tensor)
            self._launch(step)
            return
        with ir.InsertionPoint(self.block):
            value = Emitter(self, self._target).value(step.expr)
            if isinstance(step, SizeBinding):
                self.values[step.symbol] = value
            else:
                with self.build.when(self.build.compare("eq", value, 0, step.expr.dtype)):
                    self.fail(step.message)
            status = self.build.load(self.status, self.build.type(I32))
        self._return_unless_zero(status)

    def _provide(self, tensor: Tensor) -> None:
        if tensor in self._outputs:
            self.values[tensor] = self._allocate(_OUTPUT, self._outputs[tensor], *tensor.shape)
        elif tensor in self._memory.slots:
            self.values[tensor] = self._allocate(_RESERVE, self._memory.slots[tensor], tensor.bytes)

    def _allocate(self, service: int, number: int, *sizes: Index) -> ir.Value:
        build = self.build
        with ir.InsertionPoint(self.block):
            words = [self._index(size) for size in sizes]
            request = words[0] if service == _RESERVE else self._array(words)
            pointer = self._ask(service, build.pointer, build.constant(number), request)
            missing = build.compare("eq", build.op("llvm.ptrtoint", pointer, result=build.type(I64)), 0)
            status = build.op(
                "arith.select", missing, build.constant(_NO_MEMORY, I32), build.constant(0, I32)
            )
        self._return_unless_zero(status)
        return pointer

    def _launch(self, launch: _Launch) -> None:
        with ir.InsertionPoint(self.block):
            function = llvm.AddressOfOp(self.build.pointer, launch.function).result
            arguments = self._array([self.value(argument) for argument in launch.arguments])
            counts = map(
                self._index, (launch.kernel.tasks, launch.scratch_bytes, index(self._program.launches))
            )
            status = self._ask(_LAUNCH, self.build.type(I32), function, arguments, *counts)
        self._program.launches += 1
        self._return_unless_zero(status)

    def _index(self, value: Indexable) -> ir.Value:
        return Emitter(self, self._target).value(index(value))

    def _array(self, words: Sequence[ir.Value]) -> ir.Value:
        for word, place in zip(words, self._words, strict=False):
            self.build.store(word, place)
        return self._words[0]

    def _ask(self, service: int, result: ir.Type, *operands: ir.Value) -> ir.Value:
        function = self.build.load(self.build.offset(self._call, service, I64), self.build.pointer)
        return self.build.call(function, result, self._call, *operands)

    def _return_unless_zero(self, status: ir.Value) -> None:
        failed, rest = self.function.body.blocks.append(), self.function.body.blocks.append()
        with ir.InsertionPoint(failed):
            llvm.ReturnOp(arg=status)
        with ir.InsertionPoint(self.block):
            llvm.CondBrOp(self.build.compare("ne", status, 0, I32), [], [], failed, rest)
        self.block = rest
