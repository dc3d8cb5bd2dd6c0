"""Steps that move data. They work on builtin tensors, and so on the codes of any storage type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import arith, cf, linalg, tensor

from quantir.errors import UnsupportedError
from quantir.frontend.onnx.emit.emitter import Emit, Emitter, is_unsigned
from quantir.frontend.onnx.emit.scalars import function_of
from quantir.frontend.onnx.trace import Step, Value
from quantir.ir import builders
from quantir.ir.serial_loops import update_in_order
from quantir.ir.types import element_type, tensor_type
from quantir.shape_library.movement import may_stretch, reshape_groups
from quantir.shape_library.symbolic import at_most, product


def _tabulate(
    e: Emitter, result: Value, inputs: Sequence[builders.Access], body: Callable[..., ir.Value]
) -> ir.Value:
    """`result`, with `body(position, *input elements)` at each position."""

    def element(*items: ir.Value) -> ir.Value:
        return body([linalg.IndexOp(axis).result for axis in range(result.rank)], *items[:-1])

    output = (e.empty(result), builders.loops(result.rank))
    return builders.generic(inputs, [output], element, parallel=result.rank).result


def _reshape(e: Emitter, step: Step) -> ir.Value:
    """Merge each run of input axes that the symbols tie to a run of output axes, and split it again."""
    (x,), (result,) = step.operands, step.results
    if x.count == 0:
        return e.empty(result)
    groups = reshape_groups(x.shape or (1,), result.shape or (1,))
    value = (
        builders.collapse(e.builtin(x), [axes for axes, _ in groups])
        if x.rank
        else builders.expand(e.builtin(x), [[1]])
    )
    value = builders.cast(
        value,
        tensor_type([product([(result.shape or (1,))[i] for i in axes]) for _, axes in groups], x.dtype),
    )
    if not result.rank:
        return builders.collapse(value, [])
    return builders.expand(value, [e.sizes([result.shape[i] for i in axes]) for _, axes in groups])


def _expand(e: Emitter, step: Step) -> ir.Value:
    (x,), (result,) = step.operands, step.results
    source, first = e.builtin(x), result.rank - x.rank
    pairs = list(zip(x.shape, result.shape[first:], strict=True))
    if not any(may_stretch(size, target) for size, target in pairs):
        source = builders.cast(
            source, tensor_type([1 if size == 1 else target for size, target in pairs], x.dtype)
        )
        if not first and all(size != 1 or target == 1 for size, target in pairs):
            return source
        return _tabulate(
            e, result, [builders.broadcast(source, builders.loops(result.rank))], lambda _, item: item
        )
    last = [builders.index(size) for size in e.sizes([size - 1 for size in x.shape])]
    return _tabulate(
        e, result, [], lambda at: tensor.extract(source, list(map(arith.minsi, at[first:], last)))
    )


def _slice(e: Emitter, step: Step) -> ir.Value:
    (x,), (source,), (result,) = step.operands, e.operands(step), step.results
    axis, stride, start = step.attributes["axis"], step.attributes["stride"], e.size(step.attributes["start"])
    if isinstance(start, int) and at_most(x.shape[axis], start):
        return e.empty(result)
    if stride == 1:
        offsets = [start if i == axis else 0 for i in range(result.rank)]
        return builders.extract_slice(source, offsets, e.sizes(result.shape))

    def element(at: list[ir.Value]) -> ir.Value:
        at[axis] = arith.addi(builders.index(start), arith.muli(at[axis], builders.index(stride)))
        return tensor.extract(source, at)

    return _tabulate(e, result, [], element)


def _concat(e: Emitter, step: Step) -> ir.Value:
    (result,), axis = step.results, step.attributes["axis"]
    parts = [
        builders.cast(
            e.builtin(x),
            tensor_type((*result.shape[:axis], x.shape[axis], *result.shape[axis + 1 :]), x.dtype),
        )
        for x in step.operands
    ]
    return tensor.concat(tensor_type(result.shape, result.dtype), axis, parts)


def _pad(e: Emitter, step: Step) -> ir.Value:
    (source, filler), (result,) = e.operands(step), step.results
    low, high, filler = (
        e.sizes(step.attributes["low"]),
        e.sizes(step.attributes["high"]),
        tensor.extract(filler, []),
    )
    if all(isinstance(amount, int) for amount in (*low, *high)):
        return builders.pad(source, low, high, filler)
    return builders.insert_slice(source, builders.filled(e.sizes(result.shape), filler), low)


def _from_front(index: ir.Value, size: builders.Size, unsigned: bool = False) -> ir.Value:
    """An index that may count from the end. The back end checks that it is within bounds."""
    index = (arith.index_castui if unsigned else arith.index_cast)(ir.IndexType.get(), index)
    negative = arith.cmpi(arith.CmpIPredicate.slt, index, builders.index(0))
    return arith.select(negative, arith.addi(index, builders.index(size)), index)


def _gather(e: Emitter, step: Step) -> ir.Value:
    (x, indices), (result,), axis = step.operands, step.results, step.attributes["axis"]
    source, size = e.builtin(x), e.size(x.shape[axis])
    after = axis + (indices.rank if step.kind == "Gather" else 1)
    loops = builders.loops(result.rank)

    def element(at: list[ir.Value], index: ir.Value) -> ir.Value:
        return tensor.extract(
            source, [*at[:axis], _from_front(index, size, is_unsigned(indices.dtype)), *at[after:]]
        )

    return _tabulate(
        e, result, [(e.builtin(indices), loops[axis:after] if step.kind == "Gather" else loops)], element
    )


def _gather_nd(e: Emitter, step: Step) -> ir.Value:
    (x, indices), (result,), batch = step.operands, step.results, step.attributes["batch"]
    source, sizes, leading = e.builtin(x), e.sizes(x.shape[batch:]), indices.rank - 1
    loops = builders.loops(result.rank)[:leading]

    def element(at: list[ir.Value], *coordinates: ir.Value) -> ir.Value:
        return tensor.extract(source, [*at[:batch], *map(_from_front, coordinates, sizes), *at[leading:]])

    return _tabulate(
        e,
        result,
        [(e.builtin(indices), [*loops, i]) for i in range(x.rank - batch - (result.rank - leading))],
        element,
    )


def _scatter(e: Emitter, step: Step) -> ir.Value:
    """ScatterND's indices are a matrix, with a row for each leading index of the updates."""
    (x, _, updates), (target, places, values) = step.operands, e.operands(step)
    sizes, combine = e.sizes(x.shape), step.attributes["combine"]

    def update(carried: ir.Value, position: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        if step.kind == "ScatterND":
            row, *at = position
            named = range(x.rank - len(at))
            at[:0] = [_from_front(builders.extract(places, [row, i]), sizes[i]) for i in named]
        else:
            at, axis = list(position), step.attributes["axis"]
            at[axis] = _from_front(tensor.extract(places, position), sizes[axis])
        value = tensor.extract(values, position)
        return (function_of(combine, x)(tensor.extract(carried, at), value) if combine else value), at

    return update_in_order(target, e.sizes(updates.shape), update)


def _unpack(e: Emitter, step: Step) -> ir.Value:
    """Packed weights are unpacked at import. This serves those that are inputs of the model."""
    (source,), bits, i8 = e.operands(step), step.attributes["bits"], element_type("int8")
    if 8 % bits:
        raise UnsupportedError(f"{bits}-bit codes must be constant")

    def element(at: list[ir.Value]) -> ir.Value:
        each = builders.index(8 // bits)
        byte = tensor.extract(source, [*at[:-1], arith.divsi(at[-1], each)])
        shift = arith.muli(arith.index_cast(i8, arith.remsi(at[-1], each)), builders.scalar(bits, i8))
        return arith.andi(arith.shrui(byte, shift), builders.scalar(2**bits - 1, i8))

    return _tabulate(e, step.results[0], [], element)


def _require(e: Emitter, step: Step) -> list[ir.Value]:
    relation = getattr(arith.CmpIPredicate, step.attributes["relation"])
    holds = arith.cmpi(relation, e.size(step.attributes["size"]), builders.index(0))
    cf.AssertOp(holds, step.attributes["problem"])
    return []


EMITTERS: dict[str, Emit] = {
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather,
    "GatherND": _gather_nd,
    "Iota": lambda e, step: _tabulate(
        e, step.results[0], [], lambda at: arith.index_cast(element_type("int64"), *at)
    ),
    "Pad": _pad,
    "Require": _require,
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Transpose": lambda e, step: builders.transpose(
        e.builtin(step.operands[0]), step.attributes["permutation"]
    ),
    "Unpack": _unpack,
}
