"""Matmuls, convolutions and pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.arithmetic.functions import identity_of, with_sign
from quantir.errors import UnsupportedError
from quantir.graph import DType
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Matmul
from quantir.graph.pooling import Pool
from quantir.ir.constants import value_of
from quantir.ir.types import dtype_of, element_type
from quantir.passes.analysis.movement import sole_element
from quantir.passes.tosa import builders as tosa
from quantir.passes.tosa.builders import INT8, INT32, Tensor, shape_of
from quantir.passes.tosa.tensors import Converter, Held, Tensors, narrowed
from quantir.shape_library import Window

ZeroPoints = tuple[float, float]


def _matmul(lhs: Tensor, rhs: Tensor, zeros: ZeroPoints, transpose_rhs: bool, dtype: DType) -> Tensor:
    """TOSA's has one batch axis. The result here has a row axis and a column axis even for vectors."""
    lhs, rank = tosa.at_rank(lhs, max(len(shape_of(lhs)), 2)), len(shape_of(rhs))
    if rank == 1:
        rhs = tosa.reshape(rhs, [-1, 1])
    elif transpose_rhs:
        rhs = tosa.transpose(rhs, [*range(rank - 2), rank - 1, rank - 2])
    (*left, rows, depth), (*right, _, columns) = shape_of(lhs), shape_of(rhs)
    batch = np.broadcast_shapes(tuple(left), tuple(right))
    if math.prod(right) == 1:
        pair = [tosa.reshape(lhs, [1, -1, depth]), tosa.reshape(rhs, [1, depth, columns])]
    else:
        pair = [
            tosa.reshape(tosa.broadcast(x, batch + shape_of(x)[-2:]), [-1, *shape_of(x)[-2:]])
            for x in (lhs, rhs)
        ]
    operands = [*pair, *(tosa.one(zero, tosa.dtype_of(lhs)) for zero in zeros)]
    return tosa.reshape(
        tosa.op("matmul", operands, [*shape_of(pair[0])[:2], columns], dtype), [*batch, rows, columns]
    )


def _fitted(x: Tensor, kernel: Sequence[int], window: Window) -> tuple[Tensor, list[int], list[int]]:
    """TOSA wants the last window to end where the padded input does. Gives the pads and the new sizes."""
    pads, sizes = [], []
    for axis, taps in enumerate(kernel):
        size, (_, offset, stride) = shape_of(x)[axis + 1], window.extent(axis, taps)
        count, unread = divmod(size + offset, stride)
        x = tosa.narrow(x, axis + 1, 0, size - max(unread - window.pad_high[axis], 0))
        pads += [window.pad_low[axis], max(window.pad_high[axis] - unread, 0)]
        sizes.append(count)
    return x, pads, sizes


def _transposed(x: Tensor, weight: Tensor, zeros: ZeroPoints, window: Window, dtype: DType) -> Tensor:
    """TOSA's has no dilation, so the kernel gets the gaps. Its padding is cut off afterwards."""
    for axis, dilation in enumerate(window.dilations, 1):
        weight = tosa.spread(weight, axis, dilation, zeros[1])
    (batch, *sizes, _), (outputs, *kernel, _) = shape_of(x), shape_of(weight)
    rows = zip(sizes, window.strides, kernel, window.output_padding, strict=True)
    whole = [(size - 1) * stride + taps + added for size, stride, taps, added in rows]
    pads = [amount for added in window.output_padding for amount in (0, added)]
    result = _layer(
        "transpose_conv2d",
        x,
        weight,
        zeros,
        [batch, *whole, outputs],
        dtype,
        out_pad=pads,
        stride=window.strides,
    )
    for axis, (size, low, high) in enumerate(zip(whole, window.pad_low, window.pad_high, strict=True), 1):
        result = tosa.narrow(result, axis, low, size - low - high)
    return result


def _layer(
    name: str, x: Tensor, weight: Tensor, zeros: ZeroPoints, shape: Sequence[int], dtype: DType, **fields: Any
) -> Tensor:
    operands = [x, weight, np.zeros(shape[-1], dtype), *(tosa.one(zero, tosa.dtype_of(x)) for zero in zeros)]
    accumulator = ir.TypeAttr.get(element_type(dtype if dtype == INT32 else np.float32))
    return tosa.op(name, operands, shape, dtype, acc_type=accumulator, **fields)


def _convolve(x: Tensor, weight: Tensor, zeros: ZeroPoints, window: Window, dtype: DType) -> Tensor:
    (outputs, *kernel, depth), groups = shape_of(weight), window.groups
    if len(kernel) == 1:
        unit = vars(Window().completed(1))
        rows: Any = {key: unit[key] + own for key, own in vars(window).items() if isinstance(own, tuple)}
        x, weight = (tosa.reshape(each, [shape_of(each)[0], 1, *shape_of(each)[1:]]) for each in (x, weight))
        return tosa.reshape(
            _convolve(x, weight, zeros, replace(window, **rows), dtype), [shape_of(x)[0], -1, outputs]
        )
    if len(kernel) > 3 - window.transposed:
        raise UnsupportedError("TOSA's convolutions have at most three spatial axes, and two if transposed")
    name, last = f"conv{len(kernel)}d", len(kernel) + 1
    if groups > 1 and (len(kernel), depth) == (2, 1) and not window.transposed:
        name = "depthwise_conv2d"
        weight = tosa.transpose(tosa.reshape(weight, [groups, -1, *kernel]), [2, 3, 0, 1])
    elif groups > 1:
        each, single = outputs // groups, replace(window, groups=1)
        pairs = (
            (tosa.narrow(x, last, i * depth, depth), tosa.narrow(weight, 0, i * each, each))
            for i in range(groups)
        )
        return tosa.concatenate([_convolve(*pair, zeros, single, dtype) for pair in pairs], last)
    if window.transposed:
        return _transposed(x, weight, zeros, window, dtype)
    x, pads, sizes = _fitted(x, kernel, window)
    shape = [shape_of(x)[0], *sizes, outputs]
    return _layer(
        name, x, weight, zeros, shape, dtype, pad=pads, stride=window.strides, dilation=window.dilations
    )


def _on_codes(
    t: Tensors,
    operands: Sequence[ir.Value],
    signs: tuple[bool, bool],
    contract: Callable[[Tensor, Tensor, ZeroPoints], Tensor],
    on_result: Callable[[Array], Array | None],
) -> Tensor:
    """TOSA has one zero point for a weight. Those of single outputs multiply the input's sums instead."""
    if any(dtype_of(x) != INT8 for x in operands[:2]):
        raise UnsupportedError(
            "its operands have more than 8 bits, and TOSA is written for 8-bit layers only"
        )
    x, weight = (t.get(codes, not signed) for codes, signed in zip(operands, signs, strict=False))
    zeros = []
    for zero, signed in zip(map(value_of, operands[2:]), signs, strict=True):
        if zero is None:
            raise UnsupportedError("a zero point is computed at run time")
        zero = zero.view(with_sign(zero.dtype, not signed and zero.itemsize == 1)).astype(INT32)
        zeros.append(np.asarray(zero - 128 * (not signed)))
    first, second = (
        None if each is None or each != each.astype(INT8) else int(each) for each in map(sole_element, zeros)
    )
    if first is not None and second is not None:
        return contract(x, weight, (first, second))
    if first is None or (offsets := on_result(zeros[1])) is None:
        raise UnsupportedError(
            "its input needs one zero point that is a code, and its weight one for each output"
        )
    sums = contract(x, np.ones(shape_of(weight), INT8), (first, 0))
    return tosa.apply("sub", contract(x, weight, (first, 0)), tosa.apply("mul", sums, offsets))


def _int_matmul(t: Tensors, op: IntMatmul, result: ir.Value, *operands: ir.Value) -> Tensor:
    def on_result(zero: Array) -> Array | None:
        zero = zero.reshape((1,) * (operands[1].type.rank - zero.ndim) + zero.shape)
        zero = zero.reshape(-1, 1) if zero.ndim < 2 else zero.mT if op.transpose_rhs else zero
        return zero if zero.shape[-2] == 1 else None

    contract = functools.partial(_matmul, transpose_rhs=op.transpose_rhs, dtype=INT32)
    return tosa.reshape(
        _on_codes(t, operands, (op.lhs_signed, op.rhs_signed), contract, on_result), result.type.shape
    )


def _int_conv(t: Tensors, op: IntConv, result: ir.Value, *operands: ir.Value) -> Tensor:
    def on_result(zero: Array) -> Array | None:
        return zero.reshape(-1) if zero.size == 1 or zero.shape[0] == zero.size else None

    contract = functools.partial(_convolve, window=op.window, dtype=INT32)
    return _on_codes(t, operands, (op.input_signed, op.weight_signed), contract, on_result)


def _float_matmul(t: Tensors, op: Matmul, result: ir.Value, lhs: ir.Value, rhs: ir.Value) -> Tensor:
    return tosa.reshape(
        _matmul(t.get(lhs), t.get(rhs), (0, 0), op.transpose_rhs, op.dtype), result.type.shape
    )


def _pool(t: Tensors, op: Pool, result: ir.Value, x: ir.Value) -> Tensor | Held:
    """Bytes in the layout of a convolution take one op. Any others take one for each tap of each axis."""
    rows = list(zip(op.kernel, op.strides, op.dilations, op.pad_low, op.pad_high, strict=True))
    if len(rows) == 4 and rows[0] == rows[3] == (1, 1, 1, 0, 0):
        kernel, strides, dilations, low, high = zip(*rows[1:3], strict=True)
        window, channels = Window(strides, dilations, low, high), x.type.shape[3]
        if op.function == "add" and (codes := t.codes(x)):
            ones = np.ones((channels, *kernel, 1), INT8)
            return _convolve(codes[0], ones, (codes[1], 0), replace(window, groups=channels), INT32)
        is_plain = all(dilation == 1 and max(low, high) < taps for taps, _, dilation, low, high in rows)
        if op.function == "maximum" and is_plain and dtype_of(x) == INT8:
            source, pads, _ = _fitted(t.get(x, op.unsigned), kernel, window)
            pooled = tosa.op(
                "max_pool2d",
                [source],
                result.type.shape,
                INT8,
                kernel=kernel,
                stride=window.strides,
                pad=pads,
            )
            return Held(pooled, op.unsigned)
    if op.function == "multiply":
        raise UnsupportedError("TOSA has no pool that multiplies")
    wide = t.wide(x, op.unsigned)
    wide = tosa.pad(wide, op.pad_low, op.pad_high, identity_of(op.function, tosa.dtype_of(wide)))
    for axis, (taps, stride, dilation, _, _) in enumerate(rows):
        parts = [
            tosa.narrow(wide, axis, tap * dilation, result.type.shape[axis], stride) for tap in range(taps)
        ]
        wide = functools.reduce(functools.partial(tosa.apply, op.function), parts)
    return tosa.cast(wide, narrowed(dtype_of(result)))


CONVERTERS: dict[type, Converter] = {
    Conv: lambda t, op, result, x, weight: _convolve(t.get(x), t.get(weight), (0, 0), op.window, op.dtype),
    IntConv: _int_conv,
    IntMatmul: _int_matmul,
    Matmul: _float_matmul,
    Pool: _pool,
}
