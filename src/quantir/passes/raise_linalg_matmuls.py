"""Turn linalg's named matmuls and convolutions, quantized or not, into quantir ops.

    %zeros = linalg.fill ins(%zero)                          %y = quantir.matmul %a, %b
    %y = linalg.batch_matmul ins(%a, %b) outs(%zeros)   =>

They come from torch-mlir, from TOSA and from the stage `named-linalg`. A product with a transposed matrix
reads that matrix as it is, so that a tied weight is not stored a second time.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import linalg, tensor

from quantir import dialects
from quantir.dialects.emitter import IrBuilder
from quantir.graph import Value
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Matmul, matmul
from quantir.graph.movement import narrow, transpose
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, is_float, tensor_type
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.options import PipelineOptions
from quantir.shape_library import Window
from quantir.shape_library.symbolic import product

_LOOPS = {
    "linalg.dot": [(0,), (0,), ()],
    "linalg.matvec": [(0, 1), (1,), (0,)],
    "linalg.vecmat": [(1,), (1, 0), (0,)],
    "linalg.matmul": [(0, 2), (2, 1), (0, 1)],
    "linalg.batch_matmul": [(0, 1, 3), (0, 3, 2), (0, 1, 2)],
}
"""The loops that index each operand of a named matmul, unless the op overrides them."""

_CONVOLUTIONS = """
conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d_nchw_fchw conv_2d_ngchw_gfchw conv_2d_nhwc_fhwc conv_2d_nhwc_hwcf
conv_2d_nhwgc_gfhwc conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf depthwise_conv_2d_nchw_chw
depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwcm
"""
"""Each name ends in the axes of the input and of the weight. A name with `_q` after it has zero points."""


def _is_widened(op: ir.OpView) -> bool:
    """Whether it sums narrow integers in wide ones."""
    lhs, rhs, *_, init = map(dtype_of, op.operands)
    return lhs.kind == rhs.kind == init.kind == "i" and max(lhs.itemsize, rhs.itemsize) < 4 <= init.itemsize


def _zero_points(g: IrBuilder, op: ir.OpView) -> list[Value]:
    """Constant ones get the type of their codes, if they fit it."""
    lhs, rhs, *given, _ = op.operands
    zeros = []
    for codes, zero in zip((lhs, rhs), given or (None, None), strict=True):
        known = np.zeros((), np.int8) if zero is None else uniform_value(zero)
        if known is None:
            assert zero is not None
            zeros.append(g.wrap(tensor.from_elements(tensor_type([], zero.type), [zero])))
        else:
            zeros.append(g.constant(code if (code := known.astype(dtype_of(codes))) == known else known))
    return zeros


def _onto(g: IrBuilder, total: Value, init: ir.Value) -> list[ir.Value]:
    return [g.unwrap(total if uniform_value(init) == 0 else total + g.wrap(init, shape=total.shape))]


def _quantized_matmul(op: ir.OpView) -> list[ir.Value] | Declined:
    if not _is_widened(op):
        return Declined("its operands are not narrow integers")
    g, (lhs, rhs, *_, init) = IrBuilder(), op.operands
    total = g.apply(IntMatmul(dtype_of(init), True, True), g.wrap(lhs), g.wrap(rhs), *_zero_points(g, op))
    return _onto(g, total, init)


raise_quantized_matmul = replacement("linalg.quantized_matmul", "linalg.quantized_batch_matmul")(
    _quantized_matmul
)


def _arranged(g: IrBuilder, x: Value, axes: str, groups: Sequence[str]) -> Value:
    """`x`, whose axes have those letters, with one axis for each group of letters."""
    order = [[axes.index(letter) for letter in group if letter in axes] for group in groups]
    moved = transpose(g, x, [axis for group in order for axis in group])
    return g.reshape(moved, [product([x.shape[axis] for axis in group]) for group in order])


@replacement(*(f"linalg.{name}{end}" for name in _CONVOLUTIONS.split() for end in ("", "_q")))
def raise_convolution(op: ir.OpView) -> list[ir.Value] | Declined:
    *kind, x_axes, weight_axes = name_of(op).removesuffix("_q").split("_")
    g, (x, weight, *_, init) = IrBuilder(), op.operands
    is_plain = is_float(x) and {dtype_of(x), dtype_of(weight)} == {dtype_of(init)} and len(op.operands) == 3
    if not (is_plain or _is_widened(op)) or not weight.type.has_static_shape:
        return Declined("the op converts its operands, or its weight's sizes are not fixed")
    result_axes = x_axes.replace("c", "f") + "m" * ("m" in weight_axes)
    if kind[0].endswith("depthwise"):  # Each channel is a group.
        x_axes, weight_axes = x_axes.replace("c", "g"), weight_axes.replace("c", "g")
        result_axes = result_axes.replace("f", "g")
    spatial = [letter for letter in "dhw" if letter in x_axes]
    strides, dilations = (
        tuple(map(int, op.attributes[name])) if name in op.attributes else ()
        for name in ("strides", "dilations")
    )
    groups = weight.type.shape[weight_axes.index("g")] if "g" in weight_axes else 1
    window = Window(strides, dilations, groups=groups).completed(len(spatial))
    operands = [
        _arranged(g, g.wrap(x), x_axes, ["n", *spatial, "gc"]),
        _arranged(g, g.wrap(weight), weight_axes, ["gfm", *spatial, "c"]),
    ]
    if is_plain:
        total = g.apply(Conv(dtype_of(init), window), *operands)
    else:
        total = g.apply(IntConv(dtype_of(init), True, True, window), *operands, *_zero_points(g, op))
    for axis, letter in enumerate(spatial, 1):  # The op computes only as many windows as its result has.
        total = narrow(g, total, axis, 0, g.wrap(init).shape[result_axes.index(letter)])
    axes = ["n", *spatial, *(letter for letter in "gfm" if letter in result_axes)]
    channels = [weight.type.shape[weight_axes.index(letter)] for letter in axes[len(spatial) + 1 :]]
    split = g.reshape(total, [*total.shape[:-1], *channels])
    return _onto(g, transpose(g, split, [axes.index(letter) for letter in result_axes]), init)


@replacement(*_LOOPS)
def raise_named_matmul(op: ir.OpView) -> list[ir.Value] | Declined:
    maps = [each.value.results for each in linalg.get_indexing_maps(op.operation)]
    if [tuple(getattr(index, "position", None) for index in each) for each in maps] != _LOOPS[name_of(op)]:
        return Declined("the op has indexing maps of its own")
    lhs, rhs, init = op.operands
    operand, total = dtype_of(lhs), dtype_of(init)
    if _is_widened(op) and ("cast" not in op.attributes or "unsigned" not in str(op.attributes["cast"])):
        return _quantized_matmul(op)
    if uniform_value(init) != 0:
        return Declined("the sum does not start from zero")
    if operand == dtype_of(rhs) and is_float(lhs) and total in (operand, "float32"):
        return [dialects.build(Matmul(total), lhs, rhs)]
    if operand == dtype_of(rhs) == total and operand.kind == "i":
        g = IrBuilder()
        return [g.unwrap(matmul(g, g.wrap(lhs), g.wrap(rhs)))]
    return Declined("the op converts its operands")


@replacement("quantir.matmul")
def absorb_transposed_matrix(op: ir.OpView) -> list[ir.Value] | Declined:
    transpose = producer(op.rhs, "linalg.transpose")
    if transpose is None or list(transpose.permutation) != [1, 0] or op.transpose_rhs:
        return Declined("the right operand is not a transposed matrix")
    return [dialects.build(Matmul(dtype_of(op.output), True, op.why), op.lhs, transpose.input)]


def raise_linalg_matmuls(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(
        module, [raise_named_matmul, raise_quantized_matmul, raise_convolution, absorb_transposed_matrix]
    )
