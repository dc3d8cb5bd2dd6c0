"""Operators on scalars, and on empty tensors of fixed and of symbolic size, against onnx.reference."""

import functools

from ...framework import Case
from ...onnx_builders import Dynamic, Fixed, f32, i8, i32, i64, randn, reference, u8, use
from .sweeps import ROUNDING, example

_UNARY = "Abs Acosh Elu Erf Exp Gelu HardSwish Identity IsNaN Relu Round Shape Shrink Sign Size Softplus"
_REDUCTIONS = "L1 L2 LogSum Max Min Prod Sum"


def _any_rank(array, given):
    x, codes = given(array), given(array.astype(i8))
    yield from (use(op, x) for op in _UNARY.split())
    yield from (use(op, x, f32(2)) for op in ("Add", "Less", "Max", "Pow", "PRelu"))
    yield from (use(f"Reduce{kind}", x, keepdims=0) for kind in _REDUCTIONS.split())
    yield use("Mod", codes, i8(3))
    yield use("BitShift", given(array.astype(u8)), u8(1), direction="LEFT")
    yield use("Cast", x, to=7)
    yield use("Clip", x, f32(0), f32(1))
    yield use("Where", given(array > 0), f32(1), f32(2))
    yield use("Transpose", x)
    yield use("Unsqueeze", x, Fixed(i64([-1])))
    yield use("Reshape", x, Fixed(i64([-1])))
    yield use("Tile", x, Fixed(i64([2] * array.ndim)))
    yield use("Einsum", x, equation="...->...")
    yield use("Gather", randn(3, 2), given(array.astype(i64)))
    yield use("OneHot", given(array.astype(i64)), Fixed(i64(3)), f32([0, 1]))
    yield use("QuantizeLinear", x, Fixed(f32(0.5)), Fixed(i8(1)))
    yield use("DequantizeLinear", codes, Fixed(f32(0.5)), Fixed(i8(1)))


def _empty_batches(given):
    rows, images, one = given(randn(0, 3)), given(randn(0, 2, 4, 4)), Fixed(i64([1]))
    yield from (use(op, rows, axis=1) for op in ("ArgMax", "Hardmax", "LogSoftmax", "LpNormalization"))
    yield from (use(op, rows) for op in ("EyeLike", "NonZero", "Trilu"))
    yield from (use("CumSum", rows, Fixed(i64(axis)), reverse=1) for axis in (0, 1))
    yield use("TopK", rows, one, outputs=2)
    yield use("Concat", rows, randn(2, 3), axis=0)
    yield use("Expand", rows, Fixed(i64([2, 1, 1])))
    yield use("Pad", rows, Fixed(i64([1, 0, 0, 1])))
    yield use("ScatterElements", randn(2, 3), given(i64([]).reshape(0, 3)), rows)
    yield use("GatherND", randn(2, 3), given(i64([]).reshape(0, 1)))
    yield use("LayerNormalization", rows, randn(3))
    yield use("MatMul", rows, Fixed(randn(3, 2)))
    yield use("Gemm", rows, rows, randn(3), transA=1)
    yield use("MatMulInteger", given(u8([]).reshape(0, 2)), Fixed(i8([[1], [2]])), u8(3))
    yield use("Range", i32(3), i32(3), i32(1))
    yield from (use(op, images, kernel_shape=[2, 2]) for op in ("AveragePool", "MaxPool"))
    yield use("GlobalMaxPool", images)
    yield use("Conv", images, Fixed(randn(3, 2, 2, 2)))


def _fixed(array):
    return array


def _symbolic(array):
    return Dynamic(array, (0,))


_USES = {
    "scalars": functools.partial(_any_rank, f32(1.75), _fixed),
    "empty": functools.partial(_any_rank, randn(0, 2), _fixed),
    "empty_symbolic": functools.partial(_any_rank, randn(0, 2), _symbolic),
    "empty_batches": functools.partial(_empty_batches, _fixed),
    "empty_symbolic_batches": functools.partial(_empty_batches, _symbolic),
}

CASES = [
    Case(name, "extents", lambda uses=uses: example(uses(), reference), "onnx", allowance=ROUNDING)
    for name, uses in _USES.items()
]
