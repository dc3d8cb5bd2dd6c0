"""The function that code is being emitted into, and how that code reaches tensors, sizes and faults."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from torch_mlir import ir
from torch_mlir.dialects import llvm

from quantir.backends.cpu.builder import Builder
from quantir.loops.expr import I8, I32, I64
from quantir.loops.index import Symbol
from quantir.loops.tensors import Tensor

Argument = Tensor | Symbol | str
"""What a kernel is passed: a tensor's address, a size, or the code that stands for a fault's message."""

SCRATCH = Tensor((), I8, "scratch")
"""The start of the memory that the running thread has to itself."""


class Subroutine(Protocol):
    """Code that kernels share. It is hashable, and equal ones are compiled once."""

    @property
    def parameters(self) -> Sequence[Argument]: ...

    def emit(self, emit: Any) -> None:
        """Write its body with an `Emitter`."""


class Frame:
    """A function that returns an i32: zero, or the code of a fault. It is created at the insertion point."""

    def __init__(self, build: Builder, name: str, parameters: Sequence[ir.Type]) -> None:
        self.build = build
        self.function = declare(name, build.type(I32), parameters)
        self.function.attributes["no_unwind"] = ir.UnitAttr.get()
        self.entry = self.function.body.blocks.append(*parameters)
        self.values: dict[Argument, ir.Value] = {}
        build.start_function(self.entry)
        with ir.InsertionPoint(self.entry):
            self.status = build.allocate(1, I32)
            build.store(build.constant(0, I32), self.status)

    def value(self, argument: Argument) -> ir.Value:
        return self.values[argument]

    def is_read_only(self, tensor: Tensor) -> bool:
        """Whether `tensor` keeps its contents for as long as this function runs."""
        return False

    def fail(self, message: str) -> None:
        self.build.store(
            self.build.op("arith.trunci", self.value(message), result=self.build.type(I32)), self.status
        )

    def call(self, subroutine: Subroutine, *operands: ir.Value) -> None:
        raise NotImplementedError

    def call_library(self, name: str, *operands: ir.Value) -> ir.Value:
        """Call a function of the C library whose result has the type of its first operand."""
        return self._call_symbol(name, operands[0].type, operands)

    def _call_symbol(self, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        module = self.function.operation.parent
        if name not in ir.SymbolTable(module):
            with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
                declare(name, result, [operand.type for operand in operands])
        return self.build.call(name, result, *operands)

    def finish(self) -> None:
        llvm.ReturnOp(arg=self.build.load(self.status, self.build.type(I32)))


class KernelFrame(Frame):
    """`int32_t kernel(const int64_t *arguments, int64_t task, void *scratch)`.

    Whatever the code asks for becomes the next argument. So kernels that differ only in their tensors have
    the same code, and are compiled once. `link` gives the symbol of a subroutine.
    """

    def __init__(
        self, build: Builder, name: str, written: Collection[Tensor], link: Callable[[Subroutine], str]
    ) -> None:
        super().__init__(build, name, [build.pointer, build.type(I64), build.pointer])
        _, self.task, self.values[SCRATCH] = self.entry.arguments
        self.arguments: list[Argument] = []
        self._written, self._link, self._after_constants = written, link, self.status.owner

    def value(self, argument: Argument) -> ir.Value:
        if argument not in self.values:
            with ir.InsertionPoint(self._after_constants):
                slot = self.build.offset(self.entry.arguments[0], len(self.arguments), I64)
                type_ = self.build.pointer if isinstance(argument, Tensor) else self.build.type(I64)
                self.values[argument] = self.build.load(slot, type_)
            self.arguments.append(argument)
            self._after_constants = slot.owner
        return self.values[argument]

    def is_read_only(self, tensor: Tensor) -> bool:
        return tensor in self.arguments and tensor not in self._written

    def call(self, subroutine: Subroutine, *operands: ir.Value) -> None:
        self._call_symbol(self._link(subroutine), self.build.type(I32), operands)


def declare(name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> llvm.LLVMFuncOp:
    signature = ir.Type.parse(f"!llvm.func<{result} ({', '.join(map(str, parameters))})>")
    return llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
