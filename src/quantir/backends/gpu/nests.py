"""One view of both kinds of loop nest: a `linalg.generic`, and `scf.for` loops around an insert."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch_mlir import ir

from quantir.backends.gpu.structured import Structured
from quantir.ir.builders import Size
from quantir.ir.traversal import name_of, producer, walk

FOR_BOUNDS = 3
"""How many operands of an `scf.for` come before the values that it carries."""

_VIEWS = ("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.extract_slice")


def view_chain(value: ir.Value) -> list[ir.Value]:
    """`value`, the tensor of which it is a view, and so on to one that is not a view."""
    chain = [value]
    while (view := producer(chain[-1], *_VIEWS)) is not None:
        chain.append(view.operands[0])
    return chain


def is_tensor_loop(op: ir.OpView) -> bool:
    types = list(op.results.types) if name_of(op) == "scf.for" else []
    return bool(types) and all(isinstance(type_, ir.ShapedType) for type_ in types)


def captured(op: ir.OpView) -> list[ir.Value]:
    """The values from outside `op` that its regions use."""
    ops = walk(op)[:-1]
    blocks = [block for each in (*ops, op) for region in each.regions for block in region]
    inside = {*(x for each in ops for x in each.results), *(x for block in blocks for x in block.arguments)}
    return [value for each in ops for value in each.operands if value not in inside]


@dataclass
class Nest:
    """`counters` gives the loop of each loop index, and `elements` the operand behind each body argument.

    `initial` gives the tensor from which each tensor that an `scf.for` carries started.
    """

    op: ir.OpView
    blocks: list[ir.Block]
    sizes: list[Size]
    counters: dict[ir.Value, int]
    elements: dict[ir.Value, tuple[Structured, int]] = field(default_factory=dict)
    initial: dict[ir.Value, ir.Value] = field(default_factory=dict)

    @staticmethod
    def of(op: ir.OpView) -> Nest | None:
        if (kernel := Structured.of(op)) is not None:
            counters = {index.result: index.attributes["dim"].value for index in walk(op, "linalg.index")}
            elements = {
                argument: (kernel, position) for position, argument in enumerate(kernel.body.arguments)
            }
            return Nest(op, [kernel.body], kernel.sizes(), counters, elements)
        nest, loop = Nest(op, [], [], {}), op
        while name_of(loop) == "scf.for" and len(loop.results) == 1:
            counter, carried = loop.body.arguments
            nest.counters[counter], nest.initial[carried] = len(nest.sizes), op.initArgs[0]
            nest.sizes.append(loop.upperBound)
            nest.blocks.append(loop.body)
            *_, loop, _ = loop.body.operations
        return nest if name_of(loop) == "tensor.insert" else None
