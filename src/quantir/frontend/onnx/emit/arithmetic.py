"""Elementwise ops, casts, reductions and pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.errors import UnsupportedError
from quantir.frontend.onnx.emit.emitter import Emit, Emitter, is_unsigned, torch_op
from quantir.frontend.onnx.tensors import DType
from quantir.frontend.onnx.trace import Step, Value
from quantir.ir import bridge, builders
from quantir.ir.types import element_type

T = TypeVar("T")

_SAME_NAME = (
    "Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu Round "
    "Sigmoid Sin Sinh Sqrt Tan Tanh"
)

# The aten op for each kind of step, and the arguments that follow its tensors.
_ATEN: dict[str, tuple[object, ...]] = {
    **{kind: (kind.lower(),) for kind in _SAME_NAME.split()},
    "Add": ("add.Tensor", 1),
    "And": ("logical_and",),
    "BitwiseAnd": ("bitwise_and.Tensor",),
    "BitwiseNot": ("bitwise_not",),
    "BitwiseOr": ("bitwise_or.Tensor",),
    "BitwiseXor": ("bitwise_xor.Tensor",),
    "Div": ("div.Tensor",),
    "FMod": ("fmod.Tensor",),
    "Gelu": ("gelu",),
    "Max": ("maximum",),
    "Min": ("minimum",),
    "Mod": ("remainder.Tensor",),
    "Mul": ("mul.Tensor",),
    "Not": ("logical_not",),
    "Or": ("logical_or",),
    "Pow": ("pow.Tensor_Tensor",),
    "Sub": ("sub.Tensor", 1),
    "Where": ("where.self",),
    "Xor": ("logical_xor",),
}
_READS_SIGN = ("Abs", "Div", "Max", "Min", "Mod", "Relu")
_SUB_BYTE_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}


def _wrapped(x: ir.Value, target: DType) -> ir.Value:
    spare = builders.scalar(x.type.width - _SUB_BYTE_BITS[target.name], x.type)
    return (arith.shrui if is_unsigned(target) else arith.shrsi)(arith.shli(x, spare), spare)


def convert(x: ir.Value, source: DType, target: DType) -> ir.Value:
    """Convert a scalar as NumPy's `astype` does: floats are truncated, and integers wrap."""
    type_, from_float = element_type(target), isinstance(x.type, ir.FloatType)
    if target.kind == "b":
        zero = builders.scalar(0, x.type)
        return (
            arith.cmpf(arith.CmpFPredicate.UNE, x, zero)
            if from_float
            else arith.cmpi(arith.CmpIPredicate.ne, x, zero)
        )
    if isinstance(type_, ir.FloatType):
        if not from_float:
            return (arith.uitofp if is_unsigned(source) else arith.sitofp)(type_, x)
        if x.type.width == type_.width:  # float16 and bfloat16 meet in float32.
            x = arith.extf(ir.F32Type.get(), x)
        return (arith.extf if x.type.width < type_.width else arith.truncf)(type_, x)
    if from_float:
        wide = ir.IntegerType.get_signless(64 if target == np.uint32 else max(type_.width, 32))
        x = (arith.fptoui if target == np.uint64 else arith.fptosi)(wide, x)
        if target.name in _SUB_BYTE_BITS:  # Out of range, ml_dtypes gives 0, and so do folded constants.
            fits = arith.cmpi(arith.CmpIPredicate.eq, x, _wrapped(x, target))
            x = arith.select(fits, x, builders.scalar(0, wide))
    if x.type.width != type_.width:
        widen = arith.extui if is_unsigned(source) else arith.extsi
        x = (widen if x.type.width < type_.width else arith.trunci)(type_, x)
    return _wrapped(x, target) if target.name in _SUB_BYTE_BITS else x


def _converted(x: ir.Value, source: DType, target: DType) -> ir.Value:
    return builders.elementwise([x], element_type(target), lambda item: convert(item, source, target))


def _aten(e: Emitter, step: Step) -> ir.Value:
    """torch-mlir mishandles narrow and unsigned integers, so those are computed in a wider signed type."""
    dtype, result = step.operands[-1].dtype, step.results[0]
    name, *fixed = _ATEN[step.kind]
    arguments = [*fixed, *step.attributes.values()]
    if step.kind == "Div" and dtype.kind in "iu":
        name, arguments = "div.Tensor_mode", ["trunc"]
    if dtype == np.uint64 and step.kind in _READS_SIGN:
        raise UnsupportedError("it is not supported on uint64")
    if dtype.kind not in "iu" or dtype.name in ("int32", "int64", "uint64"):
        return torch_op(f"aten.{name}", e.torch_type(result), *map(e.torch, step.operands), *arguments)
    wide = np.dtype(np.int64 if dtype == np.uint32 else np.int32)
    operands = [
        bridge.from_builtin(_converted(e.builtin(value), dtype, wide))
        if value.dtype == dtype
        else e.torch(value)
        for value in step.operands
    ]
    computed = torch_op(f"aten.{name}", bridge.torch_type(result.shape, wide), *operands, *arguments)
    return _converted(bridge.to_builtin(computed), wide, dtype)


def _by_type(x: Value, choices: Sequence[T]) -> T:
    """Choose among what serves floats, signed integers and unsigned integers."""
    return choices[0 if x.is_float else 1 + is_unsigned(x.dtype)]


_PREDICATES = {
    "Equal": ("OEQ", "eq", "eq"),
    "Less": ("OLT", "slt", "ult"),
    "LessOrEqual": ("OLE", "sle", "ule"),
}


def _compare(e: Emitter, step: Step) -> ir.Value:
    """Not an aten op, because torch-mlir folds `x == x` to true, and that is how exporters test for NaN."""
    x, (result,) = step.operands[0], step.results
    compare, predicates = (
        (arith.cmpf, arith.CmpFPredicate) if x.is_float else (arith.cmpi, arith.CmpIPredicate)
    )
    predicate, loops = getattr(predicates, _by_type(x, _PREDICATES[step.kind])), builders.loops(result.rank)
    inputs = [builders.broadcast(operand, loops) for operand in e.operands(step)]
    return builders.generic(
        inputs, [(e.empty(result), loops)], lambda a, b, _: compare(predicate, a, b), parallel=result.rank
    ).result


_COMBINERS: dict[str, tuple[Callable[..., ir.Value], ...]] = {
    "Add": (arith.addf, arith.addi, arith.addi),
    "Max": (arith.maximumf, arith.maxsi, arith.maxui),
    "Min": (arith.minimumf, arith.minsi, arith.minui),
    "Mul": (arith.mulf, arith.muli, arith.muli),
}


def _reduce(e: Emitter, step: Step) -> ir.Value:
    (x,), (result,), axes = step.operands, step.results, step.attributes["axes"]
    combine = _by_type(x, _COMBINERS[step.attributes["combine"]])
    initial = -1 if step.attributes["initial"] == 2**64 - 1 else step.attributes["initial"]
    init = builders.filled(e.sizes(result.shape), builders.scalar(initial, element_type(x.dtype)))
    loops = builders.loops(x.rank)
    kept, reduced = iter(loops[: result.rank]), iter(loops[result.rank :])
    indices = [next(reduced if axis in axes else kept) for axis in range(x.rank)]
    return builders.generic(
        [(e.builtin(x), indices)],
        [(init, loops[: result.rank])],
        combine,
        parallel=result.rank,
        reductions=len(axes),
    ).result


def _pool(e: Emitter, step: Step) -> ir.Value:
    kernel, window = step.attributes["kernel"], step.attributes["window"]
    type_, common = (
        e.torch_type(step.results[0]),
        (e.torch(step.operands[0]), kernel, window.strides, window.pad_low),
    )
    if step.kind == "MaxPool":
        return torch_op(f"aten.max_pool{len(kernel)}d", type_, *common, window.dilations, False)
    return torch_op(f"aten.avg_pool{len(kernel)}d", type_, *common, False, True, 1)  # With a divisor of 1.


EMITTERS: dict[str, Emit] = {
    **dict.fromkeys(_ATEN, _aten),
    **dict.fromkeys(_PREDICATES, _compare),
    "Cast": lambda e, step: _converted(
        e.builtin(step.operands[0]), step.operands[0].dtype, step.results[0].dtype
    ),
    "MaxPool": _pool,
    "Reduce": _reduce,
    "SumPool": _pool,
}
