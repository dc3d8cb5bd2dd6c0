"""Reading the scf dialect: conditions, loops over scalars, and loops that update one tensor in place."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from quantir.loops.expr import Carried, Expr, guard, value_of
from quantir.loops.index import Index, Var
from quantir.loops.reader.regions import read_branch
from quantir.loops.reader.routines.scatters import scatter
from quantir.loops.reader.state import OpReader, Reader, scalar_type
from quantir.loops.reader.structured import reduction
from quantir.loops.tensors import Tensor


def _if(reader: Reader, op: ir.OpView) -> Sequence[Tensor | Expr]:
    if not reader.nested:
        return read_branch(reader, op)
    with reader.inside():
        sides = [reader.read_block(region.blocks[0]) for region in op.regions if len(region.blocks)]
    return [guard(reader.values[op.operands[0]], *pair) for pair in zip(*sides, strict=True)]


def _counter(reader: Reader, op: ir.OpView) -> tuple[Var, Expr]:
    """A variable that counts the loop's iterations, and the induction variable in terms of it."""
    start, stop, step = reader.indices(list(op.operands)[:3])
    count: Index = (stop - start).ceil_div(step)
    if count.vars:
        raise reader.unsupported("a loop whose length varies from element to element")
    var = Var(reader.size(count))
    return var, value_of(start + step * var).to(scalar_type(op.operands[0].type))


def _for(reader: Reader, op: ir.OpView) -> list[Expr] | Tensor:
    initial = reader.all(list(op.operands)[3:])
    if any(isinstance(value, Tensor) for value in initial):
        return _scatter(reader, op, initial[0])
    var, induction = _counter(reader, op)
    carried = [Carried(value.dtype) for value in initial]
    with reader.inside():
        updates = reader.read_block(op.regions[0].blocks[0], [induction, *carried])
    return reduction([var], carried, initial, updates)


def _scatter(reader: Reader, op: ir.OpView, initial: Tensor) -> Tensor:
    """Read a nest of loops that ends in one `tensor.insert` into the tensor that it carries."""
    result = Tensor(initial.shape, initial.dtype, reader.node)
    loops = []
    with reader.inside():
        while op.operation.name == "scf.for" and len(op.results) == 1:
            var, induction = _counter(reader, op)
            loops.append(var)
            block = op.regions[0].blocks[0]
            reader.values.update(zip(block.arguments, (induction, result), strict=True))
            *scalar_ops, op, _ = block.operations
            for scalar_op in scalar_ops:
                if any(isinstance(result.type, ir.ShapedType) for result in scalar_op.results):
                    raise reader.unsupported("a loop over whole tensors")
                reader.read_op(scalar_op)
    if op.operation.name != "tensor.insert" or reader.values[op.dest] is not result:
        raise reader.unsupported("a loop over whole tensors")
    scatter(reader, initial, loops, result[reader.indices(op.indices)], reader.values[op.scalar])
    return result


READERS: dict[str, OpReader] = {"scf.if": _if, "scf.for": _for}
