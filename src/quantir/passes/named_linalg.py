"""Write integer contractions as linalg's named quantized ops, which other back ends match. No bit changes.

    %sum = quantir.int_matmul %a, %b, %za, %zb    =>    %sum = linalg.quantized_matmul ins(%a, %b, %za, %zb)

Those ops read signed codes, so unsigned ones and their zero point are taken less half of their range. They
have one zero point for each operand, and no padding. A contraction with more zero points, or with groups in
three dimensions, is left to `lower-quantir`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import linalg

from quantir.dialects import definition_of
from quantir.dialects.emitter import IrBuilder
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.contractions import IntConv, IntMatmul
from quantir.graph.movement import extend, move_axis, squeeze, transpose, unsqueeze
from quantir.ir import builders
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import walk
from quantir.ir.types import element_type
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.fold_constants import fold_constants
from quantir.passes.lowering.contractions import expand_transposed
from quantir.passes.options import PipelineOptions
from quantir.shape_library.symbolic import Extent, product


def _signed(g: IrBuilder, codes: ir.Value, zero_point: ir.Value, signed: bool) -> tuple[Value, Value] | None:
    """The codes, and their one zero point as an int32."""
    x, known = g.wrap(codes), uniform_value(zero_point)
    zero = g.wrap(zero_point) if known is None else g.constant(known)
    if zero.count != 1 or max(x.dtype.itemsize, zero.dtype.itemsize) > 4 or x.dtype.kind != "i":
        return None
    zero, least = g.reshape(zero, []), np.iinfo(x.dtype).min
    if signed:
        return x, cast(g, zero, np.int32)
    is_code = zero.dtype == x.dtype
    return g.map("xor", x, least), cast(g, g.map("xor", zero, least) if is_code else zero + least, np.int32)


def _named(
    g: IrBuilder, name: str, operands: Sequence[Value], shape: Sequence[Extent], dtype: Any, **fields: Any
) -> Value:
    inputs = [*map(g.unwrap, operands[:2]), *(builders.extract(g.unwrap(zero)) for zero in operands[2:])]
    zeros = builders.filled(g.emitter.sizes(shape), builders.scalar(0, element_type(dtype)))
    return g.wrap(getattr(linalg, name)(*inputs, outs=[zeros], **fields), shape=shape)


def _matmul(g: IrBuilder, op: IntMatmul, lhs: Value, rhs: Value, *zeros: Value) -> Value:
    vectors = [axis for axis, x in ((-2, lhs), (-1, rhs)) if x.rank == 1]
    lhs = unsqueeze(g, lhs, [0]) if lhs.rank == 1 else lhs
    rhs = unsqueeze(g, rhs, [1]) if rhs.rank == 1 else move_axis(g, rhs, -1, -2) if op.transpose_rhs else rhs
    batch, (rows, depth), columns = (
        g.common_shape(lhs.shape[:-2], rhs.shape[:-2]),
        lhs.shape[-2:],
        rhs.shape[-1],
    )
    if rhs.rank == 2:
        flat = g.reshape(lhs, [product(lhs.shape[:-1]), depth])
        total = _named(g, "quantized_matmul", [flat, rhs, *zeros], [flat.shape[0], columns], op.dtype)
    else:
        pair = [
            g.reshape(g.broadcast(x, batch + x.shape[-2:]), [product(batch), *x.shape[-2:]])
            for x in (lhs, rhs)
        ]
        total = _named(
            g, "quantized_batch_matmul", [*pair, *zeros], [product(batch), rows, columns], op.dtype
        )
    return squeeze(g, g.reshape(total, [*batch, rows, columns]), vectors)


def _conv(g: IrBuilder, op: IntConv, x: Value, weight: Value, *zeros: Value) -> Value | None:
    window, (outputs, *kernel, depth), groups = op.window, weight.shape, op.window.groups
    if len(kernel) > 3 or (len(kernel) == 3 and groups > 1) or min((*window.pad_low, *window.pad_high)) < 0:
        return None
    extents: list[Any] = [window.extent(axis, taps) for axis, taps in enumerate(kernel)]  # type: ignore[arg-type]
    pixels = [
        (size + offset) // stride for size, (_, offset, stride) in zip(x.shape[1:-1], extents, strict=True)
    ]
    shape = [x.shape[0], *pixels, outputs]
    x = extend(g, x, [0, *window.pad_low, 0], [0, *window.pad_high, 0], cast(g, zeros[0], x.dtype))
    unit = [1] * (len(kernel) == 1)
    x, weight, kernel = unsqueeze(g, x, unit), unsqueeze(g, weight, unit), [*unit, *kernel]
    channels = [outputs]
    if len(kernel) == 3:
        name, weight = "conv_3d_ndhwc_dhwcf_q", move_axis(g, weight, 0, -1)
    elif groups == 1:
        name = "conv_2d_nhwc_fhwc_q"
    elif (outputs, depth) == (groups, 1):
        name, weight = "depthwise_conv_2d_nhwc_hwc_q", transpose(g, squeeze(g, weight, [-1]), [1, 2, 0])
    else:
        name, channels = "conv_2d_nhwgc_gfhwc_q", [groups, outputs // groups]
        x, weight = (
            g.reshape(x, [*x.shape[:-1], groups, depth]),
            g.reshape(weight, [*channels, *kernel, depth]),
        )
    steps = {"strides": [*unit, *window.strides], "dilations": [*unit, *window.dilations]}
    total = _named(g, name, [x, weight, *zeros], [shape[0], *unit, *pixels, *channels], op.dtype, **steps)
    return g.reshape(total, shape)


def _name(op: ir.OpView) -> list[ir.Value] | None:
    record: Any = definition_of(op)
    g, is_matmul = IrBuilder(), isinstance(record, IntMatmul)
    signs = (
        (record.lhs_signed, record.rhs_signed) if is_matmul else (record.input_signed, record.weight_signed)
    )
    lhs, rhs = (_signed(g, op.operands[i], op.operands[i + 2], signed) for i, signed in enumerate(signs))
    if lhs is None or rhs is None:
        return None
    total = (_matmul if is_matmul else _conv)(g, record, lhs[0], rhs[0], lhs[1], rhs[1])
    return None if total is None else [g.unwrap(total)]


def name_quantized_contractions(module: ir.Module, options: PipelineOptions) -> None:
    for op in walk(module, "quantir.int_conv"):
        replace_op(op, expand_transposed)
    for op in walk(module, "quantir.int_conv", "quantir.int_matmul"):
        replace_op(op, _name)
    fold_constants(module, options)
