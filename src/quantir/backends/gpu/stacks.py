"""A tensor that a loop only extends gets room to spare, so that an iteration copies just its own rows.

    while (%rows) { yield concat(%rows, %new) }

becomes

    while (%room, %used) {
      %end = %used + len(%new)
      %room = if %end >= len(%room) { a copy of %room with 2 * %end rows } else { %room }
      yield insert(%new into %room at %used), %end
    }

The first iteration always copies, so the tensor that is written in place is the loop's own.
"""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import scf

from quantir.backends.gpu.regions import OWNED
from quantir.backends.gpu.structured import blocks_of, host_ops
from quantir.ir import builders
from quantir.ir.rewriting import replace_results
from quantir.ir.scalars import add, compare, multiply
from quantir.ir.traversal import name_of, producer, users
from quantir.ir.types import element_of


def _stack_at(loop: ir.OpView, position: int) -> int | None:
    """If the loop only extends its operand at `position`, the position of that among its results."""
    test, body = blocks_of(loop)
    concat = producer(body.operations[-1].operands[position], "tensor.concat")
    if concat is None or concat.dim.value or len(concat.operands) != 2 or len(users(concat.result)) != 1:
        return None
    rows, tested, passed = (
        concat.operands[0],
        test.arguments[position],
        list(test.operations[-1].operands)[1:],
    )
    if tested not in passed or rows != body.arguments[passed.index(tested)]:
        return None
    is_alone = len(users(rows)) == len(users(tested)) == 1
    return passed.index(tested) if is_alone and rows.type.is_dynamic_dim(0) else None


def _push(room: ir.Value, used: ir.Value, rows: ir.Value) -> list[ir.Value]:
    count, *others = builders.sizes(rows)
    end = add(used, builders.index(count))
    branch = scf.IfOp(compare("sge", end, builders.size(room, 0)), [room.type], has_else=True)
    branch.attributes[OWNED] = ir.UnitAttr.get()
    with ir.InsertionPoint(branch.then_block):
        larger = builders.empty([multiply(end, 2), *others], element_of(room))
        scf.YieldOp([builders.cast(builders.insert_slice(room, larger, [0] * room.type.rank), room.type)])
    with ir.InsertionPoint(branch.else_block):
        scf.YieldOp([room])
    return [builders.insert_slice(rows, branch.result, [used, *[0] * len(others)]), end]


def _with_counts(loop: ir.OpView, counts: list[ir.Value]) -> ir.Operation:
    """A loop with the regions of `loop`, which also carries `counts`. Its body does not yield them yet."""
    types = [*loop.results.types, *(count.type for count in counts)]
    longer = ir.Operation.create("scf.while", types, [*loop.operands, *counts], regions=2)
    for block, region in zip(blocks_of(loop), longer.regions, strict=True):
        block.append_to(region)
        for count in counts:
            region.blocks[0].add_argument(count.type, loop.location)
    test = longer.regions[0].blocks[0]
    _extend(test.operations[-1], list(test.arguments)[-len(counts) :])
    return longer


def _extend(terminator: ir.OpView, values: list[ir.Value]) -> None:
    ir.Operation.create(
        terminator.name, [], [*terminator.operands, *values], ip=ir.InsertionPoint(terminator)
    )
    terminator.operation.erase()


def _reserve(loop: ir.OpView) -> None:
    stacks = {i: place for i in range(len(loop.operands)) if (place := _stack_at(loop, i)) is not None}
    if not stacks:
        return
    longer = _with_counts(loop, [builders.size(loop.operands[i], 0) for i in stacks])
    body, results, ends = longer.regions[1].blocks[0], list(longer.results), []
    end = body.operations[-1]
    for count, (position, place) in enumerate(stacks.items(), len(loop.results)):
        concat = end.operands[position].owner
        with ir.InsertionPoint(end), concat.location:
            room, used = _push(body.arguments[place], body.arguments[count], concat.operands[1])
            replace_results(concat, [room])
        ends.append(used)
        sizes = [results[count], *builders.sizes(results[place])[1:]]
        results[place] = builders.extract_slice(results[place], [0] * len(sizes), sizes)
    _extend(end, ends)
    replace_results(loop, results[: len(loop.results)])


def reserve_stacks(function: ir.OpView) -> None:
    for op in host_ops(function):
        if name_of(op) == "scf.while":
            with ir.InsertionPoint(op), op.location:
                _reserve(op)
