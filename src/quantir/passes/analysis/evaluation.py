"""Running single tensor, linalg and quantir ops on NumPy arrays."""

from __future__ import annotations

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array
from quantir.ir import scalar_ops
from quantir.ir.traversal import has_uses, name_of, producer
from quantir.ir.types import dtype_of
from quantir.passes.analysis.movement import RESHAPES, Pad, as_movement, mixed_sizes
from quantir.passes.analysis.structured import Structured, data_users, predicate_of

Known = Mapping[ir.Value, Array]


class FailsAtRunTime(Exception):
    """The op asserts or indexes out of bounds on these operands, which the compiled model has to report."""


_BODY_OPS = ("arith.constant", "cf.assert", "linalg.index", "tensor.extract")
_COMBINERS = {
    *(f"arith.{name}" for name in ("addf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf")),
    *(
        f"arith.{name}"
        for name in ("addi", "muli", "andi", "ori", "xori", "maxsi", "minsi", "maxui", "minui")
    ),
}
_AFFINE_OPS: dict[type, Callable[[Any, Any], Any]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda a, b: -(-a // b),
}


def can_evaluate(op: ir.OpView) -> bool:
    """Whether `evaluate` knows the op, and its results have static shapes."""
    if any(isinstance(r.type, ir.ShapedType) and not r.type.has_static_shape for r in op.results):
        return False
    if any("complex" in str(value.type) for value in (*op.operands, *op.results)):
        return False
    name = name_of(op)
    if name == "tensor.pad":
        return isinstance(as_movement(op), Pad)
    if name in _EVALUATORS or scalar_ops.can_evaluate(name):
        return True
    structured = Structured.of(op)
    return structured is not None and _can_evaluate_structured(structured)


def evaluate(op: ir.OpView, known: Known) -> list[Array]:
    """The op's results, given its operands and what its body captures. They may be views of those."""
    name = name_of(op)
    if name in _EVALUATORS:
        return [np.asarray(_EVALUATORS[name](op, known)).view(dtype_of(op.result))]
    if scalar_ops.can_evaluate(name):
        operands = [known[operand] for operand in op.operands]
        return [scalar_ops.evaluate(name, operands, dtype_of(op.result), predicate_of(op))]
    structured = Structured.of(op)
    assert structured is not None
    return _evaluate_structured(structured, known)


def _can_evaluate_structured(structured: Structured) -> bool:
    names = {name_of(statement) for statement in structured.statements}
    if None in structured.extents or not all(n in _BODY_OPS or scalar_ops.can_evaluate(n) for n in names):
        return False
    first_init = len(structured.inputs)
    if any(structured.axes(first_init + i) is None for i in range(len(structured.inits))):
        return False
    if not structured.reductions:
        return True
    # An unused result, such as the index that comes with a maximum, may be computed in any way.
    used = [i for i, result in enumerate(structured.op.results) if has_uses(result)]
    accumulators = set(list(structured.body.arguments)[first_init:])
    for statement in structured.statements:
        if accumulators.intersection(statement.operands):
            accumulators.update(statement.results)
    terms = [_reduced_term(structured, i) for i in used]
    return all(term is not None and term not in accumulators for term in terms)


def _reduced_term(structured: Structured, result: int) -> ir.Value | None:
    """The `term` of a result that is yielded as `combine(accumulator, term)`."""
    combine = producer(structured.yielded[result], *_COMBINERS)
    accumulator = structured.body.arguments[len(structured.inputs) + result]
    others = [] if combine is None else [operand for operand in combine.operands if operand != accumulator]
    return others[0] if len(others) == 1 else None


def _evaluate_structured(structured: Structured, known: Known) -> list[Array]:
    """Run the body once, on arrays that have an axis for each loop."""
    extents: Any = structured.extents
    counters = np.indices(extents, sparse=True)
    scalars: dict[ir.Value, Array] = {}
    scope = ChainMap(scalars, known)  # type: ignore[arg-type]
    for position, argument in enumerate(structured.body.arguments):
        if structured.reads(position):
            scalars[argument] = _read(structured, position, known[structured.operands[position]], counters)

    results = list(structured.op.results)
    wanted = structured.yielded
    if structured.reductions:
        wanted = [
            _reduced_term(structured, i) if has_uses(result) else None for i, result in enumerate(results)
        ]
    for statement in _needed_for(wanted, structured.statements):
        name = name_of(statement)
        if name == "cf.assert":
            if not scope[statement.operands[0]].all():
                raise FailsAtRunTime
        elif name == "linalg.index":
            scalars[statement.result] = counters[statement.attributes["dim"].value]
        else:
            (scalars[statement.result],) = evaluate(statement, scope)
        for operand in statement.operands:
            if operand in scalars and operand not in wanted and len(data_users(operand)) == 1:
                del scalars[operand]

    arrays = []
    for i, (scalar, init) in enumerate(zip(wanted, structured.inits, strict=True)):
        position = len(structured.inputs) + i
        if scalar is None:
            arrays.append(known[init])
            continue
        array = np.broadcast_to(scope[scalar], extents)
        if structured.reductions:
            combiner = name_of(structured.yielded[i].owner)
            array = _reduce(
                combiner, array, structured.reductions, scalars[structured.body.arguments[position]]
            )
        written = [loop for loop in structured.axes(position) or () if loop is not None]
        arrays.append(array.transpose(written + structured.reductions).reshape(init.type.shape))
    return arrays


def _needed_for(values: list[ir.Value], statements: list[ir.OpView]) -> list[ir.OpView]:
    live, needed = set(values), []
    for statement in reversed(statements):
        if not statement.results or live.intersection(statement.results):
            live.update(statement.operands)
            needed.append(statement)
    return needed[::-1]


def _read(structured: Structured, position: int, array: Array, counters: Sequence[Array]) -> Array:
    """An operand with an axis for each loop. Unless its indices involve arithmetic, that is a view."""
    axes = structured.axes(position)
    if axes is None:
        return np.asarray(
            array[tuple(affine_value(index, counters) for index in structured.indices[position])]
        )
    order = sorted(range(len(axes)), key=lambda axis: axes[axis] or 0)
    shape = [array.shape[axes.index(loop)] if loop in axes else 1 for loop in range(structured.loop_count)]
    return array.transpose(order).reshape(shape)


def affine_value(index: ir.AffineExpr, counters: Sequence[Array]) -> Any:
    if isinstance(index, ir.AffineDimExpr):
        return counters[index.position]
    if isinstance(index, ir.AffineConstantExpr):
        return index.value
    return _AFFINE_OPS[type(index)](affine_value(index.lhs, counters), affine_value(index.rhs, counters))


def _reduce(combiner: str, terms: Array, loops: list[int], initial: Array) -> Array:
    """Combine halves until each reduced axis has one element. For a float sum that is pairwise summation."""
    if terms.size == 0:
        return np.broadcast_to(initial, [1 if loop in loops else n for loop, n in enumerate(terms.shape)])
    for loop in loops:
        while (length := terms.shape[loop]) > 1:
            first, second, odd = np.split(terms, [length // 2, length // 2 * 2], loop)
            terms = scalar_ops.evaluate(combiner, [first, second], terms.dtype)
            if odd.size:
                terms = np.concatenate([terms, odd], loop)
    return scalar_ops.evaluate(combiner, [initial, terms], terms.dtype)


def _sizes(op: ir.OpView, name: str, known: Known) -> list[int]:
    return [size if isinstance(size, int) else int(known[size]) for size in mixed_sizes(op, name)]


def _box(op: ir.OpView, array: Array, known: Known) -> Array:
    """The view of `array` that a slice op names."""
    offsets, sizes, strides = (_sizes(op, name, known) for name in ("offsets", "sizes", "strides"))
    if min(offsets, default=0) < 0 or min(strides, default=1) < 1:
        raise FailsAtRunTime
    bounds = zip(offsets, sizes, strides, strict=True)
    window: Any = (*(slice(start, start + size * step, step) for start, size, step in bounds), ...)
    box: Array = array[window]
    if list(box.shape) != sizes:
        raise FailsAtRunTime
    return box


def _insert_slice(op: ir.OpView, known: Known) -> Array:
    result = known[op.dest].copy()
    box = _box(op, result, known)
    box[...] = known[op.source].reshape(box.shape)
    return result


def _extract(op: ir.OpView, known: Known) -> Array:
    array, *indices = (known[operand] for operand in op.operands)
    if any(((index < 0) | (index >= size)).any() for index, size in zip(indices, array.shape, strict=True)):
        raise FailsAtRunTime
    return np.asarray(array[tuple(indices)])


def _reshape(op: ir.OpView, known: Known) -> Array:
    array = known[op.operands[0]]
    if array.size != math.prod(op.result.type.shape):
        raise FailsAtRunTime
    return array.reshape(op.result.type.shape)


def _pad(op: ir.OpView, known: Known) -> Array:
    pad, low, source = as_movement(op), _sizes(op, "low", known), known[op.source]
    assert isinstance(pad, Pad)
    if min(*low, *_sizes(op, "high", known), 0) < 0:
        raise FailsAtRunTime
    result = np.full(op.result.type.shape, pad.filler, source.dtype)
    result[tuple(slice(start, start + size) for start, size in zip(low, source.shape, strict=True))] = source
    return result


def _matmul(op: ir.OpView, known: Known) -> Array:
    lhs, rhs = (known[operand].astype(np.float64) for operand in op.operands)
    with np.errstate(all="ignore"):
        product = lhs @ (rhs.mT if op.transpose_rhs and rhs.ndim > 1 else rhs)
        return np.asarray(product).astype(dtype_of(op.result))


def _under_scheme(function: Callable[..., Array]) -> Callable[[ir.OpView, Known], Array]:
    return lambda op, known: function(*(known[operand] for operand in op.operands), op.scheme, op.block)


def _dequantize(op: ir.OpView, known: Known) -> Array:
    codes, scale, zero_point = (known[operand] for operand in op.operands)
    return arithmetic.dequantize(codes, scale, zero_point, op.scheme, op.block, dtype_of(op.result))


_EVALUATORS: dict[str, Callable[[ir.OpView, Known], Array]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "arith.constant": lambda op, _: np.asarray(op.attributes["value"].value).astype(dtype_of(op.result)),
    "tensor.concat": lambda op, known: np.concatenate(
        [known[x] for x in op.operands], op.attributes["dim"].value
    ),
    "tensor.empty": lambda op, _: np.broadcast_to(np.zeros((), dtype_of(op.result)), op.result.type.shape),
    "tensor.extract": _extract,
    "tensor.extract_slice": lambda op, known: _box(op, known[op.source], known).reshape(op.result.type.shape),
    "tensor.from_elements": lambda op, known: np.array(
        [known[element] for element in op.operands], dtype_of(op.result)
    ).reshape(op.result.type.shape),
    "tensor.insert_slice": _insert_slice,
    "tensor.pad": _pad,
    "tensor.splat": lambda op, known: np.broadcast_to(known[op.operands[0]], op.result.type.shape),
    "quantir.dequantize": _dequantize,
    "quantir.fake_quantize": _under_scheme(arithmetic.fake_quantize),
    "quantir.matmul": _matmul,
    "quantir.quantize": _under_scheme(arithmetic.quantize),
}
