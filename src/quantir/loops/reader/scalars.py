"""Reading arith, math and affine ops. Arithmetic on sizes and positions goes into the index algebra."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.ir.constants import array_of
from quantir.loops.expr import (
    FALSE,
    I64,
    TRUE,
    Const,
    DType,
    Expr,
    Fault,
    IndexValue,
    apply,
    at_least,
    const,
    equal,
    guard,
    index_of,
    is_const,
    value_of,
)
from quantir.loops.index import Index, Var, index, is_nonnegative, product
from quantir.loops.reader.state import OpReader, Reader, scalar_type
from quantir.loops.tensors import Constant, Tensor

INTEGER_DIVISIONS = frozenset(
    f"arith.{name}" for name in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
)

_PREDICATES = {"arith.cmpi": arith.CmpIPredicate, "arith.cmpf": arith.CmpFPredicate}
_COMPARISONS: dict[str, Callable[[Index, Index], Expr]] = {
    "eq": equal,
    "ne": lambda a, b: at_least(a - 1, b) | at_least(b - 1, a),
    "slt": lambda a, b: at_least(b - 1, a),
    "sle": lambda a, b: at_least(b, a),
    "sgt": lambda a, b: at_least(a - 1, b),
    "sge": at_least,
}


def read_affine(expr: ir.AffineExpr, dims: Sequence[Index], symbols: Sequence[Index] = ()) -> Index:
    if isinstance(expr, ir.AffineConstantExpr):
        return index(expr.value)
    if isinstance(expr, ir.AffineDimExpr | ir.AffineSymbolExpr):
        position: int = expr.position
        return (dims if isinstance(expr, ir.AffineDimExpr) else symbols)[position]
    combine: Callable[[Index, Index], Index] = {
        ir.AffineAddExpr: operator.add,
        ir.AffineMulExpr: operator.mul,
        ir.AffineModExpr: operator.mod,
        ir.AffineFloorDivExpr: operator.floordiv,
        ir.AffineCeilDivExpr: Index.ceil_div,
    }[type(expr)]
    return combine(read_affine(expr.lhs, dims, symbols), read_affine(expr.rhs, dims, symbols))


def _affine_apply(reader: Reader, op: ir.OpView) -> Expr:
    affine_map, operands = op.attributes["map"].value, reader.indices(op.operands)
    dims, symbols = operands[: affine_map.n_dims], operands[affine_map.n_dims :]
    return value_of(read_affine(affine_map.results[0], dims, symbols))


def _constant(reader: Reader, op: ir.OpView) -> Expr | Tensor:
    attribute, dtype = op.attributes["value"], scalar_type(op.result.type)
    if not isinstance(op.result.type, ir.RankedTensorType):
        return const(attribute.value, dtype)
    data = array_of(attribute)
    # Other one-element constants stay data, so that layers that differ only in a scale can share their code.
    if data.size and not any(data.strides) and (data.size > 1 or data.flat[0] in (0, 1)):
        return reader.define(data.shape, lambda _: const(data.flat[0], dtype))
    return Constant(data)


def _scalar_op(reader: Reader, op: ir.OpView) -> Expr | Tensor:
    name, dtype, operands = op.operation.name, scalar_type(op.result.type), reader.all(op.operands)
    predicate = str(_PREDICATES[name](op.predicate.value)) if name in _PREDICATES else None
    if isinstance(op.result.type, ir.RankedTensorType):
        return reader.define(
            operands[-1].shape,
            lambda at: _build(
                reader, name, [x[at] if isinstance(x, Tensor) else x for x in operands], dtype, predicate
            ),
        )
    return _build(reader, name, operands, dtype, predicate)


def _build(reader: Reader, name: str, operands: list[Expr], dtype: DType, predicate: str | None) -> Expr:
    if name in ("arith.index_cast", "arith.index_castui"):
        zero_extend = name.endswith("ui") and dtype.itemsize > operands[0].dtype.itemsize
        return operands[0].cast("extui", dtype) if zero_extend else operands[0].to(dtype)
    if name == "arith.select" and _is_broadcast_position(*operands):
        return operands[2]
    on_indices = len(operands) == 2 and all(
        x.dtype == I64 and isinstance(x, IndexValue | Const) for x in operands
    )
    if on_indices and (simple := _on_indices(name, index_of(operands[0]), index_of(operands[1]), predicate)):
        return simple
    result = apply(name, *operands, dtype=dtype, predicate=predicate)
    if name in INTEGER_DIVISIONS:
        fault = Fault(reader.complaint("an integer is divided by zero."), dtype)
        return guard(operands[1].compare("ne", 0), result, fault)
    return result


def _is_broadcast_position(condition: Expr, then: Expr, otherwise: Expr) -> bool:
    """Whether this is `size == 1 ? 0 : i` for an `i` that runs up to that same size, and so is just `i`."""
    var = otherwise.index.atom if isinstance(otherwise, IndexValue) else None
    return isinstance(var, Var) and is_const(then, 0) and condition is equal(var.size, 1)


def _on_indices(name: str, a: Index, b: Index, predicate: str | None) -> Expr | None:
    # Large factors are hashes, not positions, and must wrap as integers do.
    small = all(abs(factor) < 2**31 for _, factor in (*a.terms, *b.terms))
    unsigned = is_nonnegative(a) and is_nonnegative(b)
    positive_divisor = small and b.static is not None and b.static > 0
    match name.removeprefix("arith."):
        case "addi" if small:
            return value_of(a + b)
        case "subi" if small:
            return value_of(a - b)
        case "muli" if small:
            return value_of(product((a, b)))
        case "floordivsi" if positive_divisor:
            return value_of(a // b)
        case "ceildivsi" if positive_divisor:
            return value_of(a.ceil_div(b))
        case "divsi" | "divui" | "floordivsi" if unsigned and (positive_divisor or a // b * b is a):
            return value_of(a // b)
        case "remsi" | "remui" if unsigned and positive_divisor:
            return value_of(a % b)
        case "maxsi" | "minsi" if is_nonnegative(a - b) or is_nonnegative(b - a):
            return value_of(a if is_nonnegative(a - b) == (name == "arith.maxsi") else b)
        case "cmpi" if predicate is not None:
            compare = _COMPARISONS.get(predicate.replace("u", "s") if unsigned else predicate)
            result = compare(a, b) if compare else None
            return result if small or result in (TRUE, FALSE) else None
    return None


def _assert(reader: Reader, op: ir.OpView) -> None:
    """Assertions inside a region guard indices, and every indexed access gets a check of its own anyway."""
    if not reader.nested:
        reader.check(reader.values[op.operands[0]], f"{op.attributes['msg'].value}.")


READERS: dict[str, OpReader] = {
    "arith": _scalar_op,
    "math": _scalar_op,
    "arith.constant": _constant,
    "affine.apply": _affine_apply,
    "cf.assert": _assert,
}
