"""The block formats of GGUF, in DequantizePacked and in ONNX Runtime's operators on packed weights.

Each format is a row that says where a block's fields lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from quantir.arithmetic import Scheme, numpy_dtype
from quantir.arithmetic.formats import IQ4
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.casts import bitcast
from quantir.frontend.onnx.ops.experts import ACTIVATIONS
from quantir.frontend.onnx.ops.unsupported import refuse
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value
from quantir.graph.casts import cast, widened
from quantir.graph.contractions import matmul, sum_dtype
from quantir.graph.movement import concatenate, narrow, take
from quantir.graph.quantization import dequantize
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, product

_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALF_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_HALF_UE4M3 = [
    0 if code == 127 else (code % 8 + 8 * bool(code & 120)) * 2.0 ** (max(code >> 3 & 15, 1) - 11)
    for code in range(256)
]
_WITH_CODEBOOKS = ("iq1_m", "iq1_s", "iq2_s", "iq2_xs", "iq2_xxs", "iq3_s", "iq3_xxs")


@dataclass(frozen=True)
class _Blocks:
    """Reads the fields of [blocks, bytes]. Each field is a matrix with a row for each block."""

    g: OnnxBuilder
    data: Value

    def bytes(self, start: int, end: int, dtype: str = "uint8") -> Value:
        return cast(self.g, cast(self.g, narrow(self.g, self.data, 1, start, end - start), dtype), np.int32)

    def number(self, start: int, dtype: str = "float16") -> Value:
        """A little-endian float."""
        bits, width = self.bytes(start, start + 1), numpy_dtype(dtype).itemsize
        for i in range(1, width):
            bits = bits | self.g.map("shift_left", self.bytes(start + i, start + i + 1), 8 * i)
        stored = bitcast(self.g, cast(self.g, bits, f"int{8 * width}"), dtype)
        return cast(self.g, stored, np.float32)

    def digits(self, start: int, end: int, run: int, factors: Sequence[int], function: str) -> Value:
        """Each `run` of bytes, once for each of `factors`."""
        count, runs = self.data.shape[0], (end - start) // run
        spread = self.g.reshape(self.bytes(start, end), [count, runs, 1, run])
        result = self.g.map(function, spread, self.g.constant(np.reshape(factors, (-1, 1)), np.int32))
        return self.g.reshape(result, [count, (end - start) * len(factors)])

    def codes(self, start: int, end: int, bits: int, run: int) -> Value:
        """The lowest `bits` of a `run` of bytes come first, then its next bits, and later the next run."""
        return self.digits(start, end, run, range(0, 8, bits), "shift_right") & (2**bits - 1)

    def looked_up(self, table: Sequence[float], codes: Value) -> Value:
        return take(self.g, self.g.constant(table, np.float32), codes, 0)


class _Format(NamedTuple):
    """`fields` gives the codes, the scale of each group of them, and perhaps the offset of each group.

    A code stands for itself, or for its entry in `table`.
    """

    elements: int
    bytes: int
    fields: Callable[[_Blocks], tuple[Value, ...]]
    table: Sequence[float] = ()


def _real(b: _Blocks, x: Value) -> Value:
    return cast(b.g, x, np.float32)


def _five_bits(b: _Blocks, start: int) -> Value:
    return b.codes(start + 4, start + 20, 4, 16) + b.codes(start, start + 4, 1, 1) * 16


def _q2_k(b: _Blocks) -> tuple[Value, ...]:
    scales, minima = _real(b, b.bytes(0, 16) & 15), _real(b, b.bytes(0, 16) / 16)
    return b.codes(16, 80, 2, 32), b.number(80) * scales, -(b.number(82) * minima)


def _q3_k(b: _Blocks) -> tuple[Value, ...]:
    scales = b.codes(96, 104, 4, 8) + b.codes(104, 108, 2, 4) * 16 - 32
    return b.codes(32, 96, 2, 32) + b.codes(0, 32, 1, 32) * 4 - 4, b.number(108) * _real(b, scales)


def _six_bit_groups(b: _Blocks) -> tuple[Value, Value]:
    """The eight scales and offsets of Q4_K and Q5_K. The last four of each lie in two pieces."""
    shared = b.bytes(12, 16)
    scales, minima = (
        _real(b, concatenate(b.g, [first & 63, low + first / 64 * 16], 1))
        for first, low in ((b.bytes(4, 8), shared & 15), (b.bytes(8, 12), shared / 16))
    )
    return b.number(0) * scales, -(b.number(2) * minima)


def _q6_k(b: _Blocks) -> tuple[Value, ...]:
    codes = b.codes(0, 128, 4, 64) + b.codes(128, 192, 2, 32) * 16 - 32
    return codes, b.number(208) * _real(b, b.bytes(192, 208, "int8"))


def _iq4_xs(b: _Blocks) -> tuple[Value, ...]:
    scales = b.codes(4, 8, 4, 1) + b.codes(2, 4, 2, 1) * 16 - 32
    return b.codes(8, 136, 4, 16), b.number(0) * _real(b, scales)


def _tq1_0(b: _Blocks) -> tuple[Value, ...]:
    """A byte is a fraction of 256 in base 3. Multiplying by a power of 3 brings a digit to the front."""
    runs = [
        b.digits(start, end, end - start, [3**i for i in range(count)], "multiply")
        for start, end, count in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    ]
    return (concatenate(b.g, runs, 1) & 255) * 3 / 256 - 1, b.number(52)


def _fp4(b: _Blocks, groups: int, run: int, scales: Sequence[float]) -> tuple[Value, ...]:
    return b.codes(groups, groups + groups * run, 4, run), b.looked_up(scales, b.bytes(0, groups))


FORMATS = {
    "iq4_nl": _Format(32, 18, lambda b: (b.codes(2, 18, 4, 16), b.number(0)), IQ4),
    "iq4_xs": _Format(256, 136, _iq4_xs, IQ4),
    "mxfp4": _Format(32, 17, lambda b: _fp4(b, 1, 16, _HALF_E8M0), _TWICE_FP4),
    "nvfp4": _Format(64, 36, lambda b: _fp4(b, 4, 8, _HALF_UE4M3), _TWICE_FP4),
    "q1_0": _Format(128, 18, lambda b: (b.codes(2, 18, 1, 1) * 2 - 1, b.number(0))),
    "q2_0": _Format(64, 18, lambda b: (b.codes(2, 18, 2, 1) - 1, b.number(0))),
    "q2_k": _Format(256, 84, _q2_k),
    "q3_k": _Format(256, 110, _q3_k),
    "q4_0": _Format(32, 18, lambda b: (b.codes(2, 18, 4, 16) - 8, b.number(0))),
    "q4_1": _Format(32, 20, lambda b: (b.codes(4, 20, 4, 16), b.number(0), b.number(2))),
    "q4_k": _Format(256, 144, lambda b: (b.codes(16, 144, 4, 32), *_six_bit_groups(b))),
    "q5_0": _Format(32, 22, lambda b: (_five_bits(b, 2) - 16, b.number(0))),
    "q5_1": _Format(32, 24, lambda b: (_five_bits(b, 4), b.number(0), b.number(2))),
    "q5_k": _Format(
        256, 176, lambda b: (b.codes(48, 176, 4, 32) + b.codes(16, 48, 1, 32) * 16, *_six_bit_groups(b))
    ),
    "q6_k": _Format(256, 210, _q6_k),
    "q8_0": _Format(32, 34, lambda b: (b.bytes(2, 34, "int8"), b.number(0))),
    "q8_1": _Format(32, 36, lambda b: (b.bytes(4, 36, "int8"), b.number(0))),
    "q8_k": _Format(256, 292, lambda b: (b.bytes(4, 260, "int8"), b.number(0, "float32"))),
    "tq1_0": _Format(256, 54, _tq1_0),
    "tq2_0": _Format(256, 66, lambda b: (b.codes(0, 64, 2, 32) - 1, b.number(64))),
}


def _dequantized(
    g: OnnxBuilder, data: Value, layout: _Format, shape: Sequence[Extent], dtype: DType
) -> Value:
    """The blocks of `data`, as one `dequantize` of codes that fill a byte each."""
    if shape[-1] % layout.elements != 0:
        raise ShapeError(f"the rows of {show(shape)} do not hold whole blocks of {layout.elements}")
    count = product(list(shape)) // layout.elements
    g.same(data.count, count * layout.bytes, f"its input does not have the bytes of {count} blocks")
    blocks = g.reshape(data, [count, layout.bytes])
    codes, *parameters = layout.fields(_Blocks(g, blocks))
    (size,) = g.integers(g.holding(layout.elements // parameters[0].shape[1]), "groups")
    scale, *offset = (g.reshape(each, [*shape[:-1], shape[-1] // size]) for each in parameters)
    scheme = Scheme("u8" if layout.table else "i8", table=layout.table, offset=bool(offset))
    codes, block = g.reshape(cast(g, codes, scheme.storage.dtype), shape), [*[1] * (len(shape) - 1), size]
    return dequantize(g, codes, scale, offset[0] if offset else None, scheme, block, dtype)


def _dequantize_packed(g: OnnxBuilder, call: Call) -> Value | list[Value]:
    family, _, name = call.need("format").partition(":")
    if family != "gguf" or name not in (*FORMATS, *_WITH_CODEBOOKS):
        raise InvalidModelError(f"{call.need('format')!r} is not a format")
    if name in _WITH_CODEBOOKS:
        return refuse(g, call, f"gguf:{name} is not supported. Quantize to a format without a codebook.")
    layout, shape = FORMATS[name], call.need("shape")
    if not shape or min(shape) < 0 or call[0].rank != 1:
        raise ShapeError(
            f"it takes a vector of bytes and a shape, but has {show(call[0].shape)} and {show(shape)}"
        )
    return _dequantized(g, call[0], layout, shape, dtype_of(call.get("output_dtype", 1)))


_GGML_TYPES = {2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs"}
_GGML_TYPES |= {40: "nvfp4", 42: "q2_0"}
_GGML_FLOATS = {0: "float32", 1: "float16", 30: "bfloat16"}


def _matrix(g: OnnxBuilder, call: Call, data: Value, dtype: DType) -> Value:
    """The matrix whose rows of K elements are the rows of bytes of `data`."""
    if data.rank != 2 or data.dtype != np.uint8:
        raise ShapeError(f"its packed data is {data.dtype.name}{show(data.shape)}, but must be rows of uint8")
    kind, shape = call.need("packed_type"), (data.shape[0], call.need("K"))
    if kind in _GGML_FLOATS:
        stored = numpy_dtype(_GGML_FLOATS[kind])
        numbers = _Blocks(g, g.reshape(data, [product(shape), stored.itemsize])).number(0, stored.name)
        return cast(g, g.reshape(numbers, shape), dtype)
    if kind not in _GGML_TYPES:
        raise UnsupportedError(f"packed_type={kind} is not supported. Use one of {_GGML_TYPES}.")
    return _dequantized(g, data, FORMATS[_GGML_TYPES[kind]], shape, dtype)


def _gather_packed(g: OnnxBuilder, call: Call) -> Value:
    """An index that is out of range takes the first row."""
    data, indices = call[0], cast(g, call[1], np.int64)
    indices = g.where((indices >= 0) & (indices < data.shape[0]), indices, 0)
    rows = take(g, data, g.reshape(indices, [indices.count]), 0)
    values = _matrix(g, call, rows, dtype_of(call.get("output_dtype", TensorProto.BFLOAT16)))
    return g.reshape(values, [*indices.shape, values.shape[1]])


def _matmul_packed(g: OnnxBuilder, call: Call) -> Value:
    x, activation = call[0], call.choice("activation_type", "none", "relu2", "relu_squared", "silu")
    weight = _matrix(g, call, call[1], x.dtype)
    g.same(weight.shape[0], call.need("N"), "its weight does not have N rows")
    result = matmul(g, x, weight, transpose_rhs=True, dtype=sum_dtype(x))
    if (scale := call.optional(2)) is not None:
        result = result * g.reshape(scale, [])
    result = cast(g, result, x.dtype)
    if activation == "none":
        return result
    wide = widened(g, result)
    return cast(g, ACTIVATIONS["silu" if activation == "silu" else "relu2"](g, wide), x.dtype)


OPERATORS: dict[str, Operator] = {"DequantizePacked": _dequantize_packed}
MICROSOFT_OPERATORS: dict[str, Operator] = {"GatherPacked": _gather_packed, "MatMulPacked": _matmul_packed}
