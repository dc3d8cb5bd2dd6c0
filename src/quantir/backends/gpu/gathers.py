"""Accesses that IREE cannot tile or gets wrong, rewritten as gathers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from torch_mlir import ir
from torch_mlir.dialects import affine, arith, scf, tensor

from quantir.backends.gpu.nests import view_chain
from quantir.backends.gpu.structured import Structured, host_ops
from quantir.ir import builders
from quantir.ir.rewriting import replace_op
from quantir.ir.scalars import compare, convert, multiply, select, subtract
from quantir.ir.slices import kept_axes, slice_bounds
from quantir.ir.traversal import data_users, name_of, producer, walk
from quantir.ir.types import element_of, shape_of, tensor_type

_MOST_SCALARS = 8
"""For one kernel to take as arguments. Vulkan promises it only 128 bytes of them."""


def _is_rising_sum(index: ir.AffineExpr) -> bool:
    """Whether an index adds up constants and positive multiples of loops."""
    if isinstance(index, ir.AffineAddExpr):
        return _is_rising_sum(index.lhs) and _is_rising_sum(index.rhs)
    if isinstance(index, ir.AffineMulExpr):
        return _is_rising_sum(index.lhs) and index.rhs.value > 0
    return not isinstance(index, ir.AffineBinaryExpr)


def _has_lone_window(kernel: Structured, position: int) -> bool:
    """Whether, without the unit loops, an index is just a loop that is shorter than its axis."""
    zero = ir.AffineConstantExpr.get(0)
    loops = [zero if n == 1 else ir.AffineDimExpr.get(loop) for loop, n in enumerate(kernel.extents)]
    indices = (index.compose(ir.AffineMap.get(len(loops), 0, loops)) for index in kernel.indices[position])
    return any(
        index == loop and 1 < (extent or 0) < (shape_of(kernel.operands[position])[axis] or 0)
        for axis, index in enumerate(indices)
        for loop, extent in zip(loops, kernel.extents, strict=True)
    )


def _gathered(kernel: Structured, position: int, loops: list[int]) -> ir.Value:
    """An operand's elements, with an axis for each of `loops`."""
    operand, sizes = kernel.operands[position], kernel.sizes()

    def element(*indices: ir.Value) -> ir.Value:
        at = [
            indices[loops.index(loop)] if loop in loops else builders.index(0) for loop in range(len(sizes))
        ]
        maps = [ir.AffineMap.get(len(at), 0, [index]) for index in kernel.indices[position]]
        return builders.extract(operand, [affine.apply(each, at) for each in maps])

    return builders.tabulate([sizes[loop] for loop in loops], element_of(operand), element)


def gather_blocks(function: ir.OpView) -> None:
    """Read blockwise or reversed operands by a gather, since tiling assumes linear, rising indices.

    So too a window that leaves the end of its axis unread, of which IREE makes invalid IR.
    """
    for kernel in map(Structured, walk(function, "linalg.generic")):
        for position, indices in enumerate(kernel.indices):
            if not all(map(_is_rising_sum, indices)) or _has_lone_window(kernel, position):
                loops = sorted(kernel.loops_of(position))
                with ir.InsertionPoint(kernel.op), kernel.op.location:
                    gathered = _gathered(kernel, position, loops)
                kernel.set_access(position, gathered, [*map(ir.AffineDimExpr.get, loops)])


def _inserted(op: ir.OpView) -> list[ir.Value]:
    """The result of a `tensor.insert_slice`, with each element read from the source or the destination."""
    offsets, sizes, strides = ([*map(builders.index, each)] for each in slice_bounds(op))

    def element(*at: ir.Value) -> ir.Value:
        distances = [*map(subtract, at, offsets)]
        steps = [*map(arith.divui, distances, strides)]
        conditions = [
            arith.andi(compare("ult", step, size), compare("eq", multiply(step, stride), distance))
            for distance, step, size, stride in zip(distances, steps, sizes, strides, strict=True)
        ]
        inside = reduce(arith.andi, conditions)
        position = [select(inside, steps[axis], 0) for axis in kept_axes(op, op.source)]
        if all(shape_of(op.source)):
            return select(inside, builders.extract(op.source, position), builders.extract(op.dest, at))
        # The source may be empty, and then has no element 0 to read and discard.
        branch = scf.IfOp(inside, [element_of(op.dest)], has_else=True)
        for block, read in ((branch.then_block, (op.source, position)), (branch.else_block, (op.dest, at))):
            with ir.InsertionPoint(block):
                scf.YieldOp([builders.extract(*read)])
        return branch.result

    return [builders.tabulate(builders.sizes(op.dest), element_of(op.dest), element)]


def _stored(op: ir.OpView) -> list[ir.Value]:
    """The result of a `tensor.insert`."""

    def element(*at: ir.Value) -> ir.Value:
        here = map(partial(compare, "eq"), at, op.indices)
        return reduce(lambda value, on: select(on, value, builders.extract(op.dest, at)), here, op.scalar)

    return [builders.tabulate(builders.sizes(op.dest), element_of(op.dest), element)]


def _is_read_elsewhere(value: ir.Value) -> bool:
    """Whether the buffer behind `value` has a second user. IREE gives each user of a fill its own."""
    chain = view_chain(value)
    if producer(chain[-1], "tensor.empty", "linalg.fill"):
        return False
    return any(len(data_users(each)) > 1 for each in chain)


def gather_inserts(function: ir.OpView) -> None:
    """Replace the inserts that IREE gets wrong.

    It miscompiles one with strides, as in a transposed convolution. It computes a slice straight into its
    destination, even from the elements that this overwrites. And outside a loop it cannot insert a bool.
    """
    for op in host_ops(function):
        if name_of(op) == "tensor.insert":
            replace_op(op, _stored)
    for op in walk(function, "tensor.insert_slice"):
        if any(stride != 1 for stride in op.static_strides) or _is_read_elsewhere(op.dest):
            replace_op(op, _inserted)


def _through_bytes(op: ir.OpView) -> list[ir.Value]:
    type_ = tensor_type(shape_of(op.result), "int8")
    wide = tensor.from_elements(type_, [convert(each, type_.element_type) for each in op.operands])
    return [builders.elementwise([wide], element_of(op.result), lambda each: compare("ne", each, 0))]


def _listed(scalars: Sequence[ir.Value]) -> ir.Value:
    def element(at: ir.Value) -> ir.Value:
        value = scalars[0]
        for position, scalar in enumerate(scalars[1:], 1):
            value = select(compare("eq", at, position), scalar, value)
        return value

    return builders.tabulate([len(scalars)], scalars[0].type, element)


def _selected(op: ir.OpView) -> list[ir.Value]:
    scalars = list(op.operands)
    parts = [_listed(scalars[i : i + _MOST_SCALARS]) for i in range(0, len(scalars), _MOST_SCALARS)]
    flat = tensor.concat(tensor_type([len(scalars)], element_of(op.result)), 0, parts)
    return [builders.expand(flat, [op.result.type.shape])]


def gather_elements(function: ir.OpView) -> None:
    """Replace each `tensor.from_elements` that IREE gets wrong.

    It stores booleans as bytes, but leaves the operands as they are. And with two or more axes, which a
    reshape may give the op later, its store of one element overwrites those that follow.
    """
    for op in walk(function, "tensor.from_elements"):
        if element_of(op.result) == ir.IntegerType.get_signless(1):
            replace_op(op, _through_bytes)
    for op in walk(function, "tensor.from_elements"):
        if len(op.operands) > 1 and not all(producer(scalar, "arith.constant") for scalar in op.operands):
            replace_op(op, _selected)
