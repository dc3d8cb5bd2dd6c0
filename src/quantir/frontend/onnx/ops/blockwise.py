"""ONNX Runtime's operators on weights that are quantized in blocks and packed into bytes."""

from __future__ import annotations

import numpy as np

from quantir.arithmetic import Array, Scheme, numpy_dtype
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import gather, look_up
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import along, narrow, unsqueeze
from quantir.graph.quantization import dequantize
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent


def _fields(x: Array, bits: int, count: int) -> Array:
    """The fields of each row of bytes, lowest bits first."""
    if 8 % bits == 0:
        fields = (x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    else:
        stream = np.unpackbits(x, axis=-1, count=count * bits, bitorder="little")
        fields = np.packbits(stream.reshape(*x.shape[:-1], count, bits), axis=-1, bitorder="little")
    return np.asarray(fields.reshape(*x.shape[:-1], -1)[..., :count])


def _unpack(g: OnnxBuilder, packed: Value, bits: int, count: Extent) -> Value:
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
        return g.deferred(dtype, shape, lambda: _fields(packed.contents(), bits, count).astype(dtype))
    if 8 % bits:
        result = g.unknown(dtype, shape)
        g.refuse([result], f"{bits}-bit codes must be constant")
        return result
    shifted = g.map("shift_right", unsqueeze(g, packed, [-1]), g.constant(range(0, 8, bits), np.uint8))
    row = g.reshape(shifted, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return cast(g, narrow(g, row, -1, 0, count), dtype)


def _rows(g: OnnxBuilder, x: Value, count: int) -> Value:
    return g.reshape(x, [count, x.count // count])


def _matmul_n_bits(g: OnnxBuilder, call: Call) -> Value:
    """B has a row of K codes for each output."""
    call.ignore("accuracy_level")  # It only permits less precision.
    depth, outputs, bits, size = call.need("K"), call.need("N"), call.get("bits", 4), call.need("block_size")
    if min(depth, outputs, size) < 1:
        raise InvalidModelError("K, N and block_size must be positive")
    if call.get("weight_prepacked", 0):
        raise UnsupportedError("its weight is prepacked for a GPU. Quantize it with weight_prepacked=0.")
    blocks = -(-depth // size)
    codes = _unpack(g, _rows(g, call[1], outputs), bits, depth)
    scale, zero_point = g.reshape(call[2], [outputs, blocks]), call.optional(3)
    if zero_point is None:
        zero_point = g.constant(2 ** (bits - 1), codes.dtype)
    elif zero_point.is_float:
        zero_point = g.reshape(zero_point, scale.shape)
    else:
        zero_point = _unpack(g, _rows(g, zero_point, outputs), bits, blocks)
    if (groups := call.optional(4)) is not None:  # GPTQ's activation order: each input names its block.
        groups, size = narrow(g, groups, 0, 0, depth), 1
        scale, zero_point = (look_up(g, p, groups, 1) if p.rank else p for p in (scale, zero_point))
    weight = dequantize(g, codes, scale, zero_point, Scheme(codes.dtype.name), (1, size))
    return add_bias(g, matmul(g, call[0], weight, transpose_rhs=True), call.optional(5))


def _gather_block_quantized(g: OnnxBuilder, call: Call) -> Value:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    codes, indices, scale, zero_point = call[0], call[1], call[2], call.optional(3)
    axis = axis_in(call.get("gather_axis", 0), codes.rank)
    blocked, size = axis_in(call.get("quantize_axis", 1), codes.rank), call.get("block_size", 128)
    bits = call.get("bits", 4)
    if codes.dtype == np.uint8:  # Any other dtype has a width of its own.
        codes = _unpack(g, codes, bits, codes.shape[-1] * 8 // max(bits, 1))
        zero_point = (
            g.constant(2 ** (bits - 1), codes.dtype)
            if zero_point is None
            else _unpack(g, zero_point, bits, scale.shape[-1])
        )
    block = [size if i == blocked else 1 for i in range(codes.rank)]
    table = dequantize(g, codes, scale, zero_point, Scheme(codes.dtype.name), block)

    rows = table.shape[axis]
    inside = g.clip(indices, -rows, rows - 1)
    valid = g.reshape(inside.equals(indices), (*indices.shape, *[1] * (table.rank - axis - 1)))
    return g.where(valid, gather(g, table, inside, axis), 0)


# bitsandbytes' code books: a 4-bit float over its largest value, and quantiles of a normal distribution.
_FP4 = [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip


def _matmul_bnb4(g: OnnxBuilder, call: Call) -> Value:
    """Codes index a table, high nibble first, and blocks run through the flattened weight."""
    depth, outputs, kind = call.need("K"), call.need("N"), call.need("quant_type")
    call.ignore("training_mode")  # It only decides what is kept for a backward pass.
    if kind not in (0, 1):
        raise InvalidModelError(f"quant_type is {kind}, but must be 0 (FP4) or 1 (NF4)")
    pairs = _unpack(g, g.reshape(call[1], [call[1].count, 1]), 4, 2)
    codes = narrow(g, g.reshape(narrow(g, pairs, 1, 1, 2, step=-1), [pairs.count]), 0, 0, outputs * depth)
    values = gather(g, g.constant(_NF4 if kind else _FP4, call[0].dtype), cast(g, codes, np.int32), 0)
    scales = g.broadcast(along(g, call[2], 0, 2), [call[2].count, call.need("block_size")])
    weight = values * narrow(g, g.reshape(scales, [scales.count]), 0, 0, values.count)
    return matmul(g, call[0], g.reshape(weight, [outputs, depth]), bool(call.get("transB", 1)))


MICROSOFT_OPERATORS: dict[str, Operator] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulNBits": _matmul_n_bits,
}
