"""Writing `main(call)`, the Python function that checks sizes, allocates, steers and launches kernels.

`runtime/triton/call.py` has the other side of its calls. No name from the model appears in it, except in the
message of a check, as a string literal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from quantir.backends.triton.codegen.dot_kernel import write_dot_kernel
from quantir.backends.triton.codegen.nest_kernel import write_nest_kernel
from quantir.backends.triton.codegen.routine_kernel import MOST_PROGRAMS, write_routine_kernel
from quantir.backends.triton.codegen.source import TABLE, Argument, KernelSource, Source, storage_type
from quantir.backends.triton.schedule.kernels import DotKernel, Kernel, NestKernel, RoutineKernel
from quantir.backends.triton.schedule.scalars import in_python
from quantir.backends.weights import WeightStore
from quantir.errors import UnsupportedError
from quantir.loops import expr as exprs
from quantir.loops.graph import Check, Compound, Graph, Scalar, SizeBinding, Statement
from quantir.loops.index import ONE, ZERO, Index, Quotient, Symbol
from quantir.loops.node import Node
from quantir.loops.regions import Branch, Continue, Loop
from quantir.loops.routines import Variable
from quantir.loops.tensors import Constant, Load, Tensor
from quantir.runtime.triton.code import Array, KernelCode, TritonCode
from quantir.runtime.triton.targets import TritonTarget

_DEEPEST_LOOPS, _DEEPEST = 19, 90
"""Python compiles no function whose blocks nest further."""


def _nesting(graph: Graph, kind: type[Compound]) -> int:
    compounds = (each for each in graph.statements if isinstance(each, Compound))
    return max((isinstance(x, kind) + _nesting(y, kind) for x in compounds for y in x.regions), default=0)


def _is_replayable(graph: Graph) -> bool:
    """Whether every call makes the same launches, and enough of them to gain from a replay."""
    is_static = all(size.static is not None for x in (*graph.inputs, *graph.outputs) for size in x.shape)
    waits = any(isinstance(each, Scalar) and each.reads for each in graph.walk())
    return is_static and not waits and sum(isinstance(each, Kernel) for each in graph.walk()) > 1


class HostWriter:
    def __init__(self, graph: Graph, target: TritonTarget) -> None:
        self.store = WeightStore()
        self.faults: dict[str, int] = {}
        self._graph, self._target, self._source = graph, target, Source()
        self._kernels: dict[KernelCode, int] = {}
        self._weights: dict[Array, int] = {}
        self._names: dict[Argument, str] = {TABLE: "call.table"}
        self._is_replayable = _is_replayable(graph)
        self._indirect = {*graph.inputs, *graph.outputs} if self._is_replayable else set()

    def write(self) -> TritonCode:
        graph, source = self._graph, self._source
        if _nesting(graph, Loop) > _DEEPEST_LOOPS or _nesting(graph, Compound) > _DEEPEST:
            raise UnsupportedError(
                f"The triton back end takes loops nested at most {_DEEPEST_LOOPS} deep, and branches and "
                f"loops together {_DEEPEST}. Flatten the model's control flow, or use the cpu back end."
            )
        for number, tensor in enumerate(graph.inputs):
            self._names[tensor] = f"call.inputs[{number}]"
            for axis, size in enumerate(tensor.shape):
                if isinstance(size.atom, Symbol) and size.atom not in self._names:
                    self._names[size.atom] = source.let(f"call.inputs[{number}].shape[{axis}]", "n")
        if self._is_replayable:
            self._names |= {tensor: f"call.outputs[{number}]" for number, tensor in enumerate(graph.outputs)}
        self._run(graph)
        source.line(f"return [{', '.join(map(self._name, graph.outputs))}]")
        outputs = (
            Array(storage_type(x.dtype), tuple(size.offset for size in x.shape)) for x in graph.outputs
        )
        return TritonCode(
            "\n".join(["def main(call):", *source.lines, ""]),
            tuple(self._kernels),
            tuple(self._weights),
            tuple(outputs) if self._is_replayable else None,
        )

    def _run(self, graph: Graph) -> None:
        """A buffer goes back to torch's allocator after its last use."""
        last_use = {x: n for n, each in enumerate(graph.statements) for x in (*each.writes, *each.reads)}
        own = {tensor for each in graph.statements for tensor in each.writes} - set(graph.outputs)
        for number, statement in enumerate(graph.statements):
            self._statement(statement)
            touched = dict.fromkeys([*statement.reads, *statement.writes])
            self._release(x for x in touched if x in own and last_use[x] == number)

    def _release(self, tensors: Iterable[Tensor]) -> None:
        if names := [self._names[tensor] for tensor in tensors]:
            self._source.line(f"del {', '.join(names)}")

    def _statement(self, statement: Statement) -> None:
        source = self._source
        match statement:
            case Check():
                with source.block(f"if not {self._text(statement.expr)}"):
                    source.line(f"call.fail({statement.message!a})")
            case SizeBinding():
                self._names[statement.symbol] = source.let(self._text(statement.expr), "n")
            case Continue():
                with source.block(f"if not {self._text(statement.expr)}"):
                    source.line("break")
            case Branch():
                self._declare(statement)
                for header, arm in zip(
                    (f"if {self._text(statement.condition)}", "else"), statement.regions, strict=True
                ):
                    with source.block(header):
                        self._assign(statement, arm)
            case Loop():
                self._declare(statement)
                self._assign(statement, statement.regions[0])
                counter = self._names[statement.counter] = source.let("0", "trip")
                with source.block("while True"):
                    self._assign(statement, statement.regions[1], statement.appends)
                    source.line(f"{counter} += 1")
            case _:
                assert isinstance(statement, Kernel)
                self._allocate(statement.writes)
                self._kernel(statement)

    # Branches and loops

    def _declare(self, owner: Compound) -> None:
        self._names |= {tensor: self._source.fresh("t") for tensor in owner.variables}
        self._names |= {symbol: self._source.fresh("n") for symbol in owner.symbols}

    def _assign(self, owner: Compound, region: Graph, appends: Sequence[bool] = ()) -> None:
        """Run a region whose outputs become the variables: all at once, as a new size may be an old one."""
        self._run(region)
        changes: dict[str, str] = {}
        for number, (variable, output) in enumerate(zip(owner.variables, region.outputs, strict=True)):
            name, value, shape = self._name(variable), self._name(output), output.shape
            if appends and appends[number]:
                value = f"call.append({name}, {self._text(variable.size)}, {value})"
                shape = (variable.shape[0] + shape[0], *shape[1:])
            changes[name] = value
            for size, new in zip(variable.shape, shape, strict=True):
                if isinstance(size.atom, Symbol) and size.atom in owner.symbols:
                    changes[self._name(size.atom)] = self._text(new)
        if changes:
            self._source.line(f"{', '.join(changes)} = {', '.join(changes.values())}")
        self._release(region.outputs)

    # Kernels

    def _allocate(self, tensors: Iterable[Tensor], *copies: str) -> None:
        for tensor in tensors:
            if tensor not in self._indirect:
                sizes = [repr(storage_type(tensor.dtype)), *copies, *map(self._text, tensor.shape)]
                self._names[tensor] = self._source.let(f"call.empty({', '.join(sizes)})", "t")

    def _kernel(self, kernel: Kernel) -> None:
        match kernel:
            case NestKernel():
                self._launch(
                    partial(write_nest_kernel, kernel=kernel), ONE, kernel.row.size, kernel.column.size
                )
            case RoutineKernel():
                if kernel.prologue:
                    self._kernel(kernel.prologue)
                programs = exprs.least(kernel.row.size, MOST_PROGRAMS)
                arrays = [tensor for tensor in kernel.scratch if not isinstance(tensor, Variable)]
                self._allocate(arrays, self._text(programs))
                self._launch(partial(write_routine_kernel, kernel=kernel), ONE, programs, ONE)
                self._release(arrays)
            case DotKernel(one_row=NestKernel() as one_row):
                with self._source.block(f"if {self._text(kernel.contractions[0].row.size)} == 1"):
                    self._kernel(one_row)
                with self._source.block("else"):
                    self._launch_dot(kernel)
            case DotKernel():
                self._launch_dot(kernel)

    def _launch_dot(self, kernel: DotKernel) -> None:
        lead, write = kernel.contractions[0], partial(write_dot_kernel, kernel=kernel, target=self._target)
        self._launch(write, ONE if lead.all_batches else lead.batch.size, lead.row.size, lead.column.size)

    def _launch(self, write: Callable[[KernelSource], KernelCode], *extents: Index) -> None:
        if ZERO not in extents:
            number = self._kernels.setdefault(
                write(source := KernelSource(self._indirect)), len(self._kernels)
            )
            arguments = [f"({', '.join(map(self._text, extents))})", *map(self._name, source.arguments)]
            self._source.line(f"call.launch({number}, {', '.join(arguments)})")

    # Values

    def _name(self, argument: Argument) -> str:
        if isinstance(argument, str):
            return str(self.faults.setdefault(argument, len(self.faults)))
        if isinstance(argument, Constant) and argument not in self._names:
            weight = Array(storage_type(argument.dtype), (argument.data.size,), self.store.add(argument.data))
            self._names[argument] = f"call.weights[{self._weights.setdefault(weight, len(self._weights))}]"
        return self._names[argument]

    def _text(self, node: Node) -> str:
        match node:
            case Symbol():
                return self._name(node)
            case Index():
                text = node.text(self._text)
                return text if text.isalnum() else f"({text})"
            case Quotient():  # A zero divisor is the size of an empty tensor.
                divisor = node.divisor.static or f"({self._text(node.divisor)} or 1)"
                return f"({self._text(node.dividend)} // {divisor})"
            case exprs.Computed() | exprs.IndexValue():
                return self._text(node.parts[0])
            case exprs.Const():
                return repr(node.value.item())
            case exprs.NonNegative():
                return f"({self._text(node.index)} >= 0)"
            case exprs.Guard():
                return "({1} if {0} else {2})".format(*map(self._text, node.parts))
            case Load():
                return f"call.read({self._name(node.tensor)})"
        assert isinstance(node, exprs.Op)
        return str(in_python(node)).format(*map(self._text, node.operands))
