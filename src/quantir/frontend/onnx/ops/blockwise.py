"""ONNX Runtime's operators on weights that are quantized in blocks and packed into bytes."""

from __future__ import annotations

import numpy as np

from quantir.arithmetic import Scheme, numpy_dtype
from quantir.arithmetic.formats import FP4, NF4
from quantir.arithmetic.storage import unpack_bits
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.casts import bitcast
from quantir.frontend.onnx.ops.indexing import gather, look_up
from quantir.frontend.onnx.ops.quantization import block_size
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import narrow, reverse, take, unsqueeze
from quantir.graph.quantization import dequantize, quantize
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent


def unpack(g: OnnxBuilder, packed: Value, bits: int, count: Extent) -> Value:
    """The first `count` unsigned fields of each row of bytes, in the narrowest dtype that holds them."""
    if not 2 <= bits <= 8:
        raise InvalidModelError(f"bits is {bits}, but must be from 2 to 8")
    if packed.dtype != np.uint8:
        raise ShapeError(f"its packed data is {packed.dtype.name}, but must be uint8")
    g.require_at_most(
        count * bits, packed.shape[-1] * 8, f"{show(packed.shape)} bytes cannot hold rows of {count} codes"
    )
    if bits == 8:
        return narrow(g, packed, -1, 0, count)
    dtype = numpy_dtype("uint2" if bits == 2 else "uint4" if bits <= 4 else "uint8")
    shape = (*packed.shape[:-1], count)
    if packed.read is not None and isinstance(count, int):
        return g.deferred(dtype, shape, lambda: unpack_bits(packed.contents(), bits, count).astype(dtype))
    if 8 % bits:
        result = g.unknown(dtype, shape)
        g.refuse([result], f"{bits}-bit codes must be constant")
        return result
    shifted = g.map("shift_right", unsqueeze(g, packed, [-1]), g.constant(range(0, 8, bits), np.uint8))
    row = g.reshape(shifted, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return cast(g, narrow(g, row, -1, 0, count), dtype)


def _rows(g: OnnxBuilder, x: Value, count: Extent) -> Value:
    return g.reshape(x, [count, x.count // count])


def _by_block(g: OnnxBuilder, groups: Value, size: int) -> Value | None:
    """The order of inputs that makes blocks contiguous, so that scales stay small, if all blocks are full."""
    if groups.read is None:
        return None
    order = np.argsort(groups.read(), kind="stable")
    return g.constant(order) if np.array_equal(groups.read()[order], np.arange(len(order)) // size) else None


def _matmul_n_bits(g: OnnxBuilder, call: Call) -> Value:
    """B has a row of K codes for each output."""
    call.ignore("accuracy_level")  # It only permits less precision.
    depth, outputs, bits, size = call.need("K"), call.need("N"), call.get("bits", 4), call.need("block_size")
    if min(depth, outputs, size) < 1:
        raise InvalidModelError("K, N and block_size must be positive")
    if call.get("weight_prepacked", 0):
        raise UnsupportedError("its weight is prepacked for a GPU. Quantize it with weight_prepacked=0.")
    blocks = -(-depth // size)
    codes = unpack(g, _rows(g, call[1], outputs), bits, depth)
    scale, zero_point = g.reshape(call[2], [outputs, blocks]), call.optional(3)
    if zero_point is None:
        zero_point = g.constant(2 ** (bits - 1), codes.dtype)
    elif zero_point.is_float:
        zero_point = g.reshape(zero_point, scale.shape)
    else:
        zero_point = unpack(g, _rows(g, zero_point, outputs), bits, blocks)
    x, groups = call[0], call.optional(4)  # GPTQ's activation order: each input names its block.
    if groups is not None and (order := _by_block(g, groups := narrow(g, groups, 0, 0, depth), size)):
        g.same(x.shape[-1], depth, "its input does not have K columns")
        x, codes = take(g, x, order, x.rank - 1), take(g, codes, order, 1)
    elif groups is not None:
        scale, zero_point = (look_up(g, p, groups, 1) if p.rank else p for p in (scale, zero_point))
        size = 1
    weight = dequantize(g, codes, scale, zero_point, Scheme(codes.dtype.name), (1, size))
    return add_bias(g, matmul(g, x, weight, transpose_rhs=True), call.optional(5))


def _gather_block_quantized(g: OnnxBuilder, call: Call) -> Value:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    codes, indices, scale, zero_point = call[0], call[1], call[2], call.optional(3)
    axis = axis_in(call.get("gather_axis", 0), codes.rank)
    blocked, size = axis_in(call.get("quantize_axis", 1), codes.rank), call.get("block_size", 128)
    bits = call.get("bits", 4)
    if codes.dtype == np.uint8:  # Any other dtype has a width of its own.
        codes = unpack(g, codes, bits, codes.shape[-1] * 8 // max(bits, 1))
        zero_point = (
            g.constant(2 ** (bits - 1), codes.dtype)
            if zero_point is None
            else unpack(g, zero_point, bits, scale.shape[-1])
        )
    block = [size if i == blocked else 1 for i in range(codes.rank)]
    table = dequantize(g, codes, scale, zero_point, Scheme(codes.dtype.name), block)

    rows = table.shape[axis]
    inside = g.clip(indices, -rows, rows - 1)
    valid = g.reshape(inside.equals(indices), (*indices.shape, *[1] * (table.rank - axis - 1)))
    return g.where(valid, gather(g, table, inside, axis), 0)


def _matmul_bnb4(g: OnnxBuilder, call: Call) -> Value:
    """Codes index a table, high nibble first, and blocks run through the flattened weight."""
    depth, outputs, size = call.need("K"), call.need("N"), call.need("block_size")
    call.ignore("training_mode")  # It only decides what is kept for a backward pass.
    if (kind := call.need("quant_type")) not in (0, 1):
        raise InvalidModelError(f"quant_type is {kind}, but must be 0 (FP4) or 1 (NF4)")
    if min(depth, outputs, size) < 1:
        raise InvalidModelError("K, N and block_size must be positive")
    pairs = reverse(g, unpack(g, _rows(g, call[1], call[1].count), 4, 2), [1])
    rows, columns = (1, outputs * depth) if depth % size else (outputs, depth)
    codes, scale = _leading(g, pairs, rows, columns), _leading(g, call[2], rows, -(-columns // size))
    weight = dequantize(g, codes, scale, None, Scheme("u4", table=NF4 if kind else FP4), (1, size))
    return matmul(g, call[0], g.reshape(weight, [outputs, depth]), bool(call.get("transB", 1)))


def _leading(g: OnnxBuilder, x: Value, rows: int, columns: int) -> Value:
    """The first elements of `x`, as a matrix."""
    g.require_at_most(
        rows * columns, x.count, f"it needs {rows * columns} codes or scales, but has {x.count}"
    )
    return g.reshape(narrow(g, g.reshape(x, [x.count]), 0, 0, rows * columns), [rows, columns])


def _matmul_fp8_weight(g: OnnxBuilder, call: Call) -> Value:
    x, scheme = call[0], Scheme("e4m3fn")
    if (scale := call.optional(3)) is not None:
        parameters = g.reshape(scale, []), None, scheme
        x = dequantize(g, quantize(g, x, *parameters), *parameters, dtype=x.dtype)
    weight = dequantize(g, call[1], call[2], None, scheme, (1, block_size(call, 128)), x.dtype)
    return add_bias(g, matmul(g, x, weight, transpose_rhs=True), call.optional(4))


def fp4_codes(g: OnnxBuilder, packed: Value) -> Value:
    """Two to a byte, low nibble first."""
    return bitcast(g, unpack(g, packed, 4, 2 * packed.shape[-1]), "float4_e2m1fn")


def _matmul_fp4_weight(g: OnnxBuilder, call: Call) -> Value:
    call.ignore(4)  # The activations' scale, which the operator is defined not to use.
    scale = dequantize(
        g, bitcast(g, call[2], "float8_e4m3fn"), g.reshape(call[3], []), None, Scheme("e4m3fn")
    )
    block = 1, block_size(call, 16)
    weight = dequantize(g, fp4_codes(g, call[1]), scale, None, Scheme("e2m1"), block, call[0].dtype)
    return add_bias(g, matmul(g, call[0], weight, transpose_rhs=True), call.optional(5))


MICROSOFT_OPERATORS: dict[str, Operator] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulBlockQuantizedFp4Weight": _matmul_fp4_weight,
    "MatMulBlockQuantizedFp8Weight": _matmul_fp8_weight,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulNBits": _matmul_n_bits,
}
