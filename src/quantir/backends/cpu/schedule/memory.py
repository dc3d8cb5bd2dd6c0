"""Where each buffer lives, in memory that is reused once the buffer is dead.

Buffers of static size have offsets in slot 0. The others take turns in further slots, which grow as needed.

Unless it is large, a buffer reuses only memory of its own size. Threads divide equal buffers alike, so each
then writes the lines that its own cache already holds, and not ones that it must take from another core.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from quantir.backends.weights import aligned
from quantir.loops.graph import Graph
from quantir.loops.index import Index
from quantir.loops.tensors import Tensor

_LARGE = 4 << 20
"""A buffer of this many bytes leaves a core's caches anyway."""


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


def plan_memory(graph: Graph, isolate: bool) -> MemoryPlan:
    last_use = {tensor: number for number, each in enumerate(graph.statements) for tensor in each.reads}
    plan, outputs = MemoryPlan(), set(graph.outputs)
    dying: dict[int, list[Tensor]] = defaultdict(list)
    free: list[_Block] = []
    held: dict[Tensor, _Block] = {}
    for number, statement in enumerate(graph.statements):
        for tensor in statement.writes:
            if tensor not in outputs:
                block = held[tensor] = _take(free, tensor.bytes) or _add_block(plan, tensor.bytes, isolate)
                (plan.arena_offsets if block.in_arena else plan.slots)[tensor] = block.place
                dying[last_use.get(tensor, number)].append(tensor)
        if not isolate:
            free += [held[tensor] for tensor in dying.pop(number, ())]
    return plan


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
