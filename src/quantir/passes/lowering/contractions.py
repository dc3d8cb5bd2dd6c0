"""Each matmul and convolution as one `linalg.generic`, and `rescale` as another.

A contraction's body is `acc + f(lhs) * g(rhs)`, where f and g widen and subtract a zero point. Expanding that
product is left to the back end, which knows what its instructions take. The generic is marked with
`quantir.contraction`, which tells the back end's report what it was and why it is float.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_mlir import ir
from torch_mlir.dialects import cf

from quantir.dialects import definition_of
from quantir.dialects.attributes import encode
from quantir.dialects.emitter import IrBuilder
from quantir.errors import UnsupportedError
from quantir.graph.contractions import Conv, IntConv
from quantir.graph.transposed_convolution import convolve_transposed
from quantir.ir import builders
from quantir.ir.builders import Access, Index, Size
from quantir.ir.constants import is_zero
from quantir.ir.locations import describe
from quantir.ir.scalars import add, clamp, compare, convert, multiply, subtract
from quantir.ir.traversal import name_of
from quantir.ir.types import element_of, is_float, shape_of
from quantir.shape_library import Window

CONTRACTION = "quantir.contraction"


@dataclass(frozen=True)
class _Side:
    """One operand of a contraction. It has no zero point if that is known to be zero."""

    tensor: ir.Value
    zero_point: ir.Value | None = None
    signed: bool = True

    def widened(self, element: ir.Value, type_: ir.Type) -> ir.Value:
        """An element of the tensor or of its zero point, as `type_`."""
        return convert(element, type_, signed=self.signed or element.type != element_of(self.tensor))


def _sides(op: ir.OpView) -> tuple[_Side, _Side]:
    if is_float(op.output):
        return _Side(op.operands[0]), _Side(op.operands[1])
    is_matmul = name_of(op) == "quantir.int_matmul"
    signs = (op.lhs_signed, op.rhs_signed) if is_matmul else (op.input_signed, op.weight_signed)
    lhs_zero, rhs_zero = (None if is_zero(zero) else zero for zero in list(op.operands)[2:])
    return _Side(op.operands[0], lhs_zero, signs[0]), _Side(op.operands[1], rhs_zero, signs[1])


def _contract(
    op: ir.OpView, operands: Sequence[tuple[_Side, Sequence[Index]]], shape: Sequence[Size], reductions: int
) -> ir.Value:
    """Sum over the last `reductions` loops into a tensor of `shape`, which the first loops index."""
    element = element_of(op.output)
    accumulator = ir.F32Type.get() if is_float(element) and element.width < 32 else element
    inputs: list[Access] = [(side.tensor, indices) for side, indices in operands]
    inputs += [
        builders.broadcast(side.zero_point, at) for side, at in operands if side.zero_point is not None
    ]

    def body(lhs: ir.Value, rhs: ir.Value, *rest: ir.Value) -> ir.Value:
        zero_points, factors = iter(rest), []
        for (side, _), value in zip(operands, (lhs, rhs), strict=True):
            value = side.widened(value, accumulator)
            if side.zero_point is not None:
                value = subtract(value, side.widened(next(zero_points), accumulator))
            factors.append(value)
        return add(rest[-1], multiply(*factors))

    total = builders.reduced(inputs, shape, builders.scalar(0, accumulator), body, reductions)
    kind = "matmul" if name_of(op).endswith("matmul") else "conv"
    total.owner.attributes[CONTRACTION] = encode({"op": kind, "why": op.why if is_float(element) else ""})
    if accumulator == element:
        return total
    return builders.elementwise([total], element, lambda x: convert(x, element))


def lower_matmul(op: ir.OpView) -> list[ir.Value]:
    lhs, rhs = _sides(op)
    *outer, k = builders.loops(op.output.type.rank + 1)
    lhs_sizes, rhs_sizes = builders.sizes(lhs.tensor), builders.sizes(rhs.tensor)
    if op.transpose_rhs and len(rhs_sizes) > 1:
        rhs_sizes[-2:] = rhs_sizes[:-3:-1]
    n = [outer.pop()] if len(rhs_sizes) > 1 else []
    m = [outer.pop()] if len(lhs_sizes) > 1 else []
    builders.require_equal(lhs_sizes[-1], rhs_sizes[-1 - len(n)], "the operands of a matmul differ in depth")

    batch: list[Size] = [1] * len(outer)
    accesses: list[list[Index]] = []
    for sizes in (lhs_sizes[:-2], rhs_sizes[:-2]):
        accesses.append([])
        for axis, size in enumerate(sizes, len(outer) - len(sizes)):
            if size != 1 and batch[axis] != 1:
                builders.require_equal(batch[axis], size, "the operands of a matmul differ in batch size")
            if size != 1 and (batch[axis] == 1 or isinstance(size, int)):
                batch[axis] = size
            accesses[-1].append(0 if size == 1 else outer[axis])

    shape = [*batch, *lhs_sizes[-2:-1], *(rhs_sizes[-1:] if n else [])]
    rhs_matrix = [*n, k] if op.transpose_rhs else [k, *n]
    return [_contract(op, [(lhs, [*accesses[0], *m, k]), (rhs, [*accesses[1], *rhs_matrix])], shape, 1)]


def _split_outputs(weight: _Side, groups: int) -> _Side:
    """[outputs, ...] as [groups, outputs / groups, ...], in the weight and in its zero point."""

    def split(value: ir.Value | None) -> ir.Value | None:
        if value is None or value.type.rank < weight.tensor.type.rank:
            return value
        outputs, *rest = builders.sizes(value)
        first = [1, 1] if outputs == 1 else [groups, builders.affine_size(outputs, divisor=groups)]
        return builders.expand(value, [first, *([size] for size in rest)])

    return _Side(split(weight.tensor), split(weight.zero_point), weight.signed)


def _output_sizes(x: ir.Value, window: Window, kernel: Sequence[int]) -> list[Size]:
    """The batch and spatial sizes of the result."""
    batch, *spatial, _ = builders.sizes(x)
    result = [
        builders.affine_size(size, *window.extent(axis, kernel[axis])) for axis, size in enumerate(spatial)
    ]
    for size in result:
        if not isinstance(size, int):
            cf.AssertOp(compare("sgt", size, 0), "a convolution's kernel is larger than its padded input")
    return [batch, *result]


def _kernel(op: ir.OpView) -> list[int]:
    kernel = [taps for taps in shape_of(op.weight)[1:-1] if taps is not None]
    if len(kernel) != len(op.window.strides):
        raise UnsupportedError(f"{describe(op.location)}: a convolution's kernel size must be fixed.")
    return kernel


def expand_transposed(op: ir.OpView) -> list[ir.Value] | None:
    """Build a transposed convolution from a plain one."""
    if not op.window.transposed:
        return None
    _output_sizes(op.input, op.window, _kernel(op))  # For its checks.
    conv, g = definition_of(op), IrBuilder()
    assert isinstance(conv, Conv | IntConv)
    return [g.unwrap(convolve_transposed(g, conv, *map(g.wrap, op.operands)))]


def lower_conv(op: ir.OpView) -> list[ir.Value]:
    (x, weight), window, kernel = _sides(op), op.window, _kernel(op)
    rank, groups = len(kernel), window.groups
    outputs, depth = builders.size(weight.tensor, 0), builders.size(weight.tensor, rank + 1)
    channels = builders.size(x.tensor, rank + 1)
    builders.require_equal(
        channels, builders.affine_size(depth, groups), "a convolution's input has the wrong channel count"
    )
    shape = _output_sizes(x.tensor, window, kernel)

    element = element_of(x.tensor)
    zero = builders.scalar(0, element) if x.zero_point is None else builders.extract(x.zero_point)
    filler = convert(zero, element)
    x = replace(x, tensor=builders.pad(x.tensor, [0, *window.pad_low, 0], [0, *window.pad_high, 0], filler))

    depthwise = groups > 1 and (outputs, depth) == (groups, 1)
    grouped = groups > 1 and not depthwise
    shape += [groups, builders.affine_size(outputs, divisor=groups)] if grouped else [outputs]
    loops = builders.loops(len(shape) + rank + (not depthwise))
    n, pixel, channel = loops[0], loops[1 : rank + 1], loops[rank + 1 : len(shape)]
    taps, c = loops[len(shape) : len(shape) + rank], loops[-1]
    at = [p * s + t * d for p, s, t, d in zip(pixel, window.strides, taps, window.dilations, strict=True)]
    if grouped and not isinstance(depth, int):
        raise UnsupportedError(
            f"{describe(op.location)}: a grouped convolution's channel count must be fixed."
        )
    x_access = [n, *at, channel[0] if depthwise else channel[0] * depth + c if grouped else c]
    weight_access = [*channel, *taps, 0 if depthwise else c]
    weight = _split_outputs(weight, groups) if grouped else weight
    result = _contract(op, [(x, x_access), (weight, weight_access)], shape, len(loops) - len(shape))
    return [builders.collapse(result, [*([axis] for axis in range(rank + 1)), range(rank + 1, len(shape))])]


def lower_rescale(op: ir.OpView) -> list[ir.Value]:
    f32, element = ir.F32Type.get(), element_of(op.output)
    scales = (op.scale is not None) + (op.second_scale is not None)

    def body(*operands: ir.Value) -> ir.Value:
        value, *terms = (convert(operand, f32) for operand in operands)
        for position, term in enumerate(terms):
            value = multiply(value, term) if position < scales else add(value, term)
        return convert(clamp(value, op.low, op.high), element)

    return [builders.elementwise(list(op.operands), element, body)]
