"""Where each buffer lives, in memory that is reused once the buffer is dead.

Buffers of static size have offsets in slot 0. The others take turns in further slots, which grow as needed.

Unless it is large, a buffer reuses only memory of its own size. Threads divide equal buffers alike, so each
then writes the lines that its own cache already holds, and not ones that it must take from another core.

An elementwise kernel that is the last to read a buffer writes over it, and a move passes its memory on.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from quantir.backends.weights import aligned
from quantir.loops.graph import Compound, Graph, Move, Statement
from quantir.loops.index import Index, Symbol, index
from quantir.loops.nests import LoopKernel, Nest
from quantir.loops.node import find
from quantir.loops.regions import Loop
from quantir.loops.tensors import Load, Tensor

_LARGE = 4 << 20
"""A buffer of this many bytes leaves a core's caches anyway."""

_ANY = index(Symbol("any"))
"""The size of a variable's slot, which other variables may take over whatever their sizes."""


@dataclass(frozen=True)
class _Block:
    """Memory that buffers take turns in. `place` is an offset in the arena, or else a slot."""

    size: Index
    place: int
    in_arena: bool


@dataclass
class MemoryPlan:
    """The buffers of one entry point."""

    arena_bytes: int = 0
    arena_offsets: dict[Tensor, int] = field(default_factory=dict)
    slot_count: int = 1
    slots: dict[Tensor, int] = field(default_factory=dict)
    variables: dict[Tensor, list[int]] = field(default_factory=dict)
    """The slots of each variable. One that a loop replaces has two: for its value, and for the next."""
    homes: dict[Tensor, Tensor] = field(default_factory=dict)
    """For each buffer that is written over, the last one to take its place, or the state that it updates.

    Only that one has memory.
    """


def plan_memory(graph: Graph, isolate: bool) -> MemoryPlan:
    planner = _Planner(isolate)
    homes = planner.plan.homes
    _find_homes(graph, homes, overwrite=not isolate)
    state = {homes[tensor]: tensor for tensor in graph.inputs if tensor in homes}
    homes |= {tensor: state[home] for tensor, home in homes.items() if home in state} | state
    planner.plan.homes = {tensor: home for tensor, home in homes.items() if home is not tensor}
    planner.place(graph)
    return planner.plan


class _Planner:
    def __init__(self, isolate: bool) -> None:
        self.plan, self._isolate = MemoryPlan(), isolate
        self._free: list[_Block] = []
        self._placed: set[Tensor] = set()

    def place(self, graph: Graph) -> None:
        """A graph's inputs and outputs belong to the caller, or to the statement that holds it."""
        homes = self.plan.homes
        last_use = {
            homes.get(tensor, tensor): number
            for number, each in enumerate(graph.statements)
            for tensor in (*each.reads, *each.writes)
        }
        self._placed.update(graph.inputs, graph.outputs)
        dying: dict[int, list[_Block]] = defaultdict(list)
        for number, statement in enumerate(graph.statements):
            buffers = _buffers(statement)
            for tensor in (homes.get(each, each) for each in buffers):
                if tensor not in self._placed:
                    self._placed.add(tensor)
                    dying[last_use[tensor]].append(self._place_buffer(tensor))
            if isinstance(statement, Compound):
                for position, tensor in enumerate(statement.variables):
                    if tensor not in buffers:
                        count = 2 if isinstance(statement, Loop) and not statement.appends[position] else 1
                        dying[last_use[tensor]] += self._place_variable(tensor, count)
                for region in statement.regions:
                    self.place(region)
            if not self._isolate:
                self._free += dying.pop(number, ())

    def _place_buffer(self, tensor: Tensor) -> _Block:
        block = _take(self._free, tensor.bytes) or _add_block(self.plan, tensor.bytes, self._isolate)
        (self.plan.arena_offsets if block.in_arena else self.plan.slots)[tensor] = block.place
        return block

    def _place_variable(self, tensor: Tensor, count: int) -> list[_Block]:
        blocks = [_take(self._free, _ANY) or _add_block(self.plan, _ANY, True) for _ in range(count)]
        self.plan.variables[tensor] = [block.place for block in blocks]
        return blocks


def _buffers(statement: Statement) -> list[Tensor]:
    """What it writes, but for the variables that have slots."""
    if isinstance(statement, Loop):
        return [variable for variable in statement.variables if variable in statement.in_place]
    return [] if isinstance(statement, Compound) else statement.writes


def _find_homes(graph: Graph, homes: dict[Tensor, Tensor], overwrite: bool) -> None:
    last_use = {tensor: number for number, each in enumerate(graph.statements) for tensor in each.reads}
    outputs = set(graph.outputs)
    temporaries = {tensor for each in graph.statements for tensor in _buffers(each)} - outputs
    for number, statement in reversed(list(enumerate(graph.statements))):
        if isinstance(statement, Move):
            homes[statement.source] = homes.get(statement.result, statement.result)
        elif isinstance(statement, Compound):
            for region in statement.regions:
                for variable, output in zip(statement.variables, region.outputs, strict=True):
                    if variable in _buffers(statement):
                        homes[output] = homes.get(variable, variable)
                _find_homes(region, homes, overwrite)
        elif overwrite:
            dying = [x for x in _read_in_place(statement) if x in temporaries and last_use[x] == number]
            if dying and ((result := statement.writes[0]) in last_use or result in outputs):
                homes[dying[0]] = homes.get(result, result)


def _read_in_place(statement: Statement) -> list[Tensor]:
    """The tensors like its result of which a kernel reads only the element that it is about to write."""
    match statement:
        case LoopKernel(body=(Nest(place=place, expr=expr, unrolled=()),)):
            elsewhere = {load.tensor for load in find(Load, expr) if load.indices != place.indices}
            like = place.tensor.shape, place.dtype
            return [x for x in statement.reads if (x.shape, x.dtype) == like and x not in elsewhere]
    return []


def _take(free: list[_Block], size: Index) -> _Block | None:
    """The most recently freed block of this size, or for a large buffer the smallest block that holds it."""
    fitting = [block for block in reversed(free) if block.size is size]
    if size.static is not None and size.static >= _LARGE:
        fitting += [block for block in free if (block.size.static or 0) > size.static]
    block = min(fitting, key=lambda block: block.size.estimate(), default=None)
    if block:
        free.remove(block)
    return block


def _add_block(plan: MemoryPlan, size: Index, isolate: bool) -> _Block:
    if size.static is None or isolate:
        plan.slot_count += 1
        return _Block(size, plan.slot_count - 1, in_arena=False)
    block = _Block(size, plan.arena_bytes, in_arena=True)
    plan.arena_bytes += aligned(max(size.static, 1))
    return block
