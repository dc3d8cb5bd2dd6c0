"""The function of an entry point, which checks sizes, hands out buffers, steers and launches kernels.

`runtime/` has the other side of its calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir
from torch_mlir.dialects import llvm

from quantir.backends.cpu.builder import Builder
from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.frame import Argument, Frame
from quantir.backends.cpu.schedule.kernels import Kernel
from quantir.backends.cpu.schedule.memory import MemoryPlan
from quantir.backends.weights import WeightStore
from quantir.loops.expr import BOOL, I32, I64, TRUE, Expr, Fault, at_least, guard, select, value_of
from quantir.loops.graph import Check, Compound, Graph, Move, SizeBinding
from quantir.loops.index import Index, Indexable, Symbol, index
from quantir.loops.node import find
from quantir.loops.regions import Branch, Continue, Loop
from quantir.loops.tensors import Constant, Tensor
from quantir.runtime.targets import Target

_LAUNCH, _RESERVE, _OUTPUT, _GROW, _POLL = range(5)
"""The order of the function pointers in `quantir_call`."""

_NO_MEMORY = -1

Requests = list[tuple[int, int | None]]
"""Each slot that the code asks for, with the bytes: None if they vary from call to call."""


@dataclass
class Tables:
    """What the entry points of a program share."""

    target: Target
    weights: WeightStore
    faults: dict[str, int] = field(default_factory=dict)
    launches: int = 0


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    function: str
    arguments: Sequence[Argument]
    scratch_bytes: Index


class Main(Frame):
    """`int32_t symbol(quantir_call *, void **inputs, const int64_t *dims, const void *weights)`.

    `launches` has an entry for the id of each kernel.
    """

    def __init__(
        self,
        build: Builder,
        symbol: str,
        tables: Tables,
        graph: Graph,
        memory: MemoryPlan,
        launches: Mapping[int, Launch],
    ) -> None:
        super().__init__(build, symbol, [build.pointer] * 4)
        # This function is long, and does little: optimizing it would take more than linear time.
        self.function.attributes["optimize_none"] = self.function.attributes["no_inline"] = ir.UnitAttr.get()
        self.block = self.entry
        self._call, inputs, dims, self._weights = self.entry.arguments
        self._tables, self._memory, self._launches = tables, memory, launches
        self._weight_offset = functools.cache(lambda constant: tables.weights.add(constant.data))
        self._cells: dict[Argument, ir.Value] = {}  # The variables, and their sizes.
        self._exits: list[ir.Block] = []
        self.requests: Requests = []
        self._providers: dict[Tensor, Callable[[], ir.Value]] = {
            output: functools.partial(self._output, number, output)
            for number, output in enumerate(graph.outputs)
        }
        counts = [len(each.arguments) for each in launches.values()] + [len(x.shape) for x in graph.outputs]
        with ir.InsertionPoint(self.entry):
            words = build.allocate(max([1, *counts]), I64)
            self._words = [build.offset(words, number, I64) for number in range(max([1, *counts]))]
            for number, tensor in enumerate(graph.inputs):
                self.values[tensor] = build.load(build.offset(inputs, number, I64), build.pointer)
            for number, size in enumerate(size for tensor in graph.inputs for size in tensor.shape):
                if isinstance(size.atom, Symbol):
                    self.values[size.atom] = build.load(build.offset(dims, number, I64), build.type(I64))
        self._arena = self._allocate(_RESERVE, 0, memory.arena_bytes)

    def value(self, argument: Argument) -> ir.Value:
        build = self.build
        if isinstance(argument, str):
            faults = self._tables.faults
            return build.constant(faults.setdefault(argument, len(faults) + 1))
        if isinstance(argument, Constant):
            return build.offset(self._weights, self._weight_offset(argument))
        if argument in self._memory.homes:
            return self.value(self._memory.homes[argument])
        if argument in self._memory.arena_offsets:
            return build.offset(self._arena, self._memory.arena_offsets[argument])
        if argument in self._cells:
            type_ = build.pointer if isinstance(argument, Tensor) else build.type(I64)
            return build.load(self._cells[argument], type_)
        return self.values[argument]

    def run(self, graph: Graph) -> None:
        for statement in graph.statements:
            match statement:
                case Check():
                    self._checked(guard(statement.expr, TRUE, Fault(statement.message, BOOL)))
                case SizeBinding():
                    self.values[statement.symbol] = self._checked(statement.expr)
                case Continue():
                    holds, rest = self._checked(statement.expr), self._new_block()
                    self._jump(holds, rest, self._exits[-1])
                    self.block = rest
                case Branch():
                    self._branch(statement)
                case Loop():
                    self._loop(statement)
                case Move():
                    pass  # Both tensors have the same home.
                case _:
                    self._launch(self._launches[id(statement)])

    # Branches and loops. A region writes its outputs straight into the slots of the variables.

    def _branch(self, branch: Branch) -> None:
        self._add_cells(*branch.variables, *branch.symbols)
        *blocks, rest = (self._new_block() for _ in range(3))
        self._jump(self._checked(at_least(branch.condition, 1)), *blocks)
        for self.block, arm in zip(blocks, branch.regions, strict=True):
            self._assign(branch, arm)
            self._go_to(rest)
        self.block = rest

    def _loop(self, loop: Loop) -> None:
        self._add_cells(*(x for x in loop.variables if x not in loop.in_place), *loop.symbols, loop.counter)
        (setup, body), head, rest = loop.regions, self._new_block(), self._new_block()
        self._assign(loop, setup)
        self._update({loop.counter: index(0)})
        self._go_to(head)
        self.block = head
        changes: dict[Argument, Tensor | Index] = {loop.counter: index(loop.counter) + 1}
        for variable, output, appends in zip(loop.variables, body.outputs, loop.appends, strict=True):
            if appends:
                self._providers[output] = functools.partial(self._rows_behind, variable, output)
                changes |= _sizes_of(loop, variable, (variable.shape[0] + output.shape[0], *output.shape[1:]))
            elif variable not in loop.in_place:
                slots = self._memory.variables[variable]
                self._providers[output] = functools.partial(
                    self._take_turns, slots, loop.counter, output.bytes
                )
                changes |= {variable: output, **_sizes_of(loop, variable, output.shape)}
        self._exits.append(rest)
        self.run(body)
        self._exits.pop()
        self._update(changes)
        with ir.InsertionPoint(self.block):
            status = self._ask(_POLL, self.build.type(I32))
        self._return_unless_zero(status)
        self._go_to(head)
        self.block = rest

    def _assign(self, owner: Compound, region: Graph) -> None:
        """Run a region whose outputs become the variables of `owner`."""
        changes: dict[Argument, Tensor | Index] = {}
        for variable, output in zip(owner.variables, region.outputs, strict=True):
            if variable not in self._memory.variables:  # It is updated in place, and so never moves.
                continue
            slot = self._memory.variables[variable][0]
            self._providers[output] = functools.partial(self._allocate, _RESERVE, slot, output.bytes)
            changes |= {variable: output, **_sizes_of(owner, variable, output.shape)}
        self.run(region)
        self._update(changes)

    def _rows_behind(self, variable: Tensor, rows: Tensor) -> ir.Value:
        start = self._allocate(_GROW, self._memory.variables[variable][0], variable.bytes + rows.bytes)
        with ir.InsertionPoint(self.block):
            self.build.store(start, self._cells[variable])
            return self.build.offset(start, self._word(variable.bytes))

    def _add_cells(self, *arguments: Argument) -> None:
        with ir.InsertionPoint(self.status.owner):
            self._cells.update({argument: self.build.allocate(1, I64) for argument in arguments})

    def _update(self, changes: Mapping[Argument, Tensor | Index]) -> None:
        """All at once, since one new size may be another's old one."""
        with ir.InsertionPoint(self.block):
            words = [
                self.value(new) if isinstance(new, Tensor) else self._word(new) for new in changes.values()
            ]
            for argument, word in zip(changes, words, strict=True):
                self.build.store(word, self._cells[argument])

    # Calls of the runtime.

    def _launch(self, launch: Launch) -> None:
        for tensor in (self._memory.homes.get(each, each) for each in launch.kernel.writes):
            if tensor in self.values:
                continue
            if tensor in self._providers:
                self.values[tensor] = self._providers[tensor]()
            elif tensor in self._memory.slots:
                self.values[tensor] = self._allocate(_RESERVE, self._memory.slots[tensor], tensor.bytes)
        with ir.InsertionPoint(self.block):
            function = llvm.AddressOfOp(self.build.pointer, launch.function).result
            arguments = self._array([self.value(argument) for argument in launch.arguments])
            counts = map(
                self._word, (launch.kernel.tasks, launch.scratch_bytes, index(self._tables.launches))
            )
            status = self._ask(_LAUNCH, self.build.type(I32), function, arguments, *counts)
        self._tables.launches += 1
        self._return_unless_zero(status)

    def _output(self, number: int, output: Tensor) -> ir.Value:
        with ir.InsertionPoint(self.block):
            dims = self._array(list(map(self._word, output.shape)))
            pointer = self._ask(_OUTPUT, self.build.pointer, self._word(number), dims)
        return self._unless_null(pointer)

    def _allocate(self, service: int, slot: int, size: Indexable) -> ir.Value:
        self.requests.append((slot, index(size).static))
        return self._request(service, slot, size)

    def _take_turns(self, slots: Sequence[int], counter: Symbol, size: Index) -> ir.Value:
        """The first of two slots in odd iterations, and the second in even ones."""
        self.requests += [(slot, size.static) for slot in slots]
        return self._request(_RESERVE, select(at_least(index(counter) % 2, 1), *map(value_of, slots)), size)

    def _request(self, service: int, slot: Expr | int, size: Indexable) -> ir.Value:
        with ir.InsertionPoint(self.block):
            pointer = self._ask(service, self.build.pointer, self._word(slot), self._word(size))
        return self._unless_null(pointer)

    def _unless_null(self, pointer: ir.Value) -> ir.Value:
        build = self.build
        with ir.InsertionPoint(self.block):
            missing = build.compare("eq", build.op("llvm.ptrtoint", pointer, result=build.type(I64)), 0)
            status = build.op(
                "arith.select", missing, build.constant(_NO_MEMORY, I32), build.constant(0, I32)
            )
        self._return_unless_zero(status)
        return pointer

    def _array(self, words: Sequence[ir.Value]) -> ir.Value:
        for word, place in zip(words, self._words, strict=False):
            self.build.store(word, place)
        return self._words[0]

    def _ask(self, service: int, result: ir.Type, *operands: ir.Value) -> ir.Value:
        function = self.build.load(self.build.offset(self._call, service, I64), self.build.pointer)
        return self.build.call(function, result, self._call, *operands)

    # Scalars and blocks.

    def _word(self, value: Expr | Indexable) -> ir.Value:
        return Emitter(self, self._tables.target).value(value if isinstance(value, Expr) else index(value))

    def _checked(self, expr: Expr) -> ir.Value:
        """The value of `expr`, after a return if computing it was a fault."""
        with ir.InsertionPoint(self.block):
            value = self._word(expr)
        if find(Fault, expr):
            with ir.InsertionPoint(self.block):
                status = self.build.load(self.status, self.build.type(I32))
            self._return_unless_zero(status)
        return value

    def _return_unless_zero(self, status: ir.Value) -> None:
        failed, rest = self._new_block(), self._new_block()
        with ir.InsertionPoint(failed):
            llvm.ReturnOp(arg=status)
        with ir.InsertionPoint(self.block):
            is_failure = self.build.compare("ne", status, 0, I32)
        self._jump(is_failure, failed, rest)
        self.block = rest

    def _new_block(self) -> ir.Block:
        return self.function.body.blocks.append()

    def _jump(self, condition: ir.Value, then: ir.Block, otherwise: ir.Block) -> None:
        with ir.InsertionPoint(self.block):
            llvm.CondBrOp(condition, [], [], then, otherwise)

    def _go_to(self, block: ir.Block) -> None:
        with ir.InsertionPoint(self.block):
            llvm.BrOp([], block)


def _sizes_of(owner: Compound, variable: Tensor, shape: Sequence[Index]) -> dict[Argument, Index]:
    """The values that `owner`'s symbols have if `variable` is of this shape."""
    pairs = zip(variable.shape, shape, strict=True)
    return {
        size.atom: new for size, new in pairs if isinstance(size.atom, Symbol) and size.atom in owner.symbols
    }
