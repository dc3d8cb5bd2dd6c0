"""Elementwise ops, casts, reductions, scans, sorts and pools."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.frontend.onnx.emit.emitter import Emit, Emitter, is_unsigned, torch_constant, torch_op
from quantir.frontend.onnx.emit.scalars import FUNCTIONS, function_of
from quantir.frontend.onnx.tensors import DType
from quantir.frontend.onnx.trace import Step
from quantir.ir import builders
from quantir.ir.types import element_type

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal Relu "
    "Round Sigmoid Sin Sinh Sqrt Tan Tanh"
)

# The aten op for each kind of step on floats and booleans, and the arguments that follow its tensors.
_ATEN: dict[str, tuple[object, ...]] = {
    **{kind: (kind.lower(),) for kind in _SAME_NAME.split()},
    "Add": ("add.Tensor", 1),
    "And": ("logical_and",),
    "Div": ("div.Tensor",),
    "Gelu": ("gelu",),
    "Mul": ("mul.Tensor",),
    "Not": ("logical_not",),
    "Or": ("logical_or",),
    "Pow": ("pow.Tensor_Tensor",),
    "Sub": ("sub.Tensor", 1),
    "Where": ("where.self",),
    "Xor": ("logical_xor",),
}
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


def _cast(e: Emitter, step: Step) -> ir.Value:
    source, target = step.operands[0].dtype, step.results[0].dtype
    return builders.elementwise(e.operands(step), element_type(target), lambda x: convert(x, source, target))


def _elementwise(e: Emitter, step: Step) -> ir.Value:
    data, (result,) = step.operands[-1], step.results
    if step.kind in _ATEN and data.dtype.kind not in "iu":
        name, *fixed = _ATEN[step.kind]
        operands = [*map(e.torch, step.operands), *fixed, *step.attributes.values()]
        return torch_op(f"aten.{name}", e.torch_type(result), *operands)
    function, loops = function_of(step.kind, data), builders.loops(result.rank)
    inputs = [builders.broadcast(operand, loops) for operand in e.operands(step)]
    return builders.generic(
        inputs, [(e.empty(result), loops)], lambda *items: function(*items[:-1]), parallel=result.rank
    ).result


def _reduce(e: Emitter, step: Step) -> ir.Value:
    (x,), (result,), axes = step.operands, step.results, step.attributes["axes"]
    combine = function_of(step.attributes["combine"], x)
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


def _running_sum(e: Emitter, step: Step) -> ir.Value:
    (x,), (result,) = step.operands, step.results
    return torch_op("aten.cumsum", e.torch_type(result), e.torch(x), step.attributes["axis"], None)


def _argsort(e: Emitter, step: Step) -> ir.Value:
    (x,), (result,) = step.operands, step.results
    operands = [e.torch(x), *(torch_constant(step.attributes[name]) for name in ("axis", "descending"))]
    return ir.Operation.create("torch.aten.sort", [e.torch_type(x), e.torch_type(result)], operands).results[
        1
    ]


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
    **dict.fromkeys((*_ATEN, *FUNCTIONS), _elementwise),
    "ArgSort": _argsort,
    "Cast": _cast,
    "CumSum": _running_sum,
    "MaxPool": _pool,
    "Reduce": _reduce,
    "SumPool": _pool,
}
