"""The block formats of GGUF, in DequantizePacked and in ONNX Runtime's operators on packed weights.

Each type is a row with its format and the places of a block's fields. The bytes may be given at run time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from quantir.arithmetic import formats, numpy_dtype
from quantir.arithmetic.formats import WeightFormat
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.ggml_layouts import LAYOUTS, Field, Plane, half, signed, unsigned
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
class _Trits(Plane):
    """Each byte is a fraction of 256 in base 3, with `width` digits. `then` has the bytes after these."""

    then: _Trits | None = None


class _Type(NamedTuple):
    """A block holds `elements` weights in `bytes` bytes."""

    elements: int
    bytes: int
    format: WeightFormat
    fields: Mapping[str, Field]


def _common(name: str, elements: int, size: int) -> _Type:
    return _Type(elements, size, formats.FORMATS[name], LAYOUTS[name])


def _plain(elements: int, size: int, codes: Field, scale: Field, table: tuple[float, ...] = ()) -> _Type:
    format_ = WeightFormat(8, "u8" if table else "i8", (1, elements), scale.dtype, table=table)
    return _Type(elements, size, format_, {"codes": codes, "scale": scale})


def _fp4(groups: int, run: int, scales: Sequence[float]) -> _Type:
    """These operators keep ggml's reading, in which no scale is NaN."""
    format_ = WeightFormat(
        4, "u8", (1, 2 * run), WeightFormat(8, "u8", table=tuple(scales)), table=_TWICE_FP4
    )
    fields = {"scale": unsigned(Plane(0, groups)), "codes": unsigned(Plane(groups, groups * run, 4, run))}
    return _Type(2 * groups * run, groups + groups * run, format_, fields)


FORMATS = {
    "iq4_nl": _common("IQ4_NL", 32, 18),
    "iq4_xs": _common("IQ4_XS", 256, 136),
    "mxfp4": _fp4(1, 16, _HALF_E8M0),
    "nvfp4": _fp4(4, 8, _HALF_UE4M3),
    "q1_0": _plain(128, 18, unsigned(Plane(2, 16, 1)), half(0), table=(-1, 1)),
    "q2_0": _plain(64, 18, signed(Plane(2, 16, 2), bias=1), half(0)),
    "q2_k": _common("Q2_K", 256, 84),
    "q3_k": _common("Q3_K", 256, 110),
    "q4_0": _common("Q4_0", 32, 18),
    "q4_1": _common("Q4_1", 32, 20),
    "q4_k": _common("Q4_K", 256, 144),
    "q5_0": _common("Q5_0", 32, 22),
    "q5_1": _common("Q5_1", 32, 24),
    "q5_k": _common("Q5_K", 256, 176),
    "q6_k": _common("Q6_K", 256, 210),
    "q8_0": _common("Q8_0", 32, 34),
    "q8_1": _plain(32, 36, signed(Plane(4, 32)), half(0)),
    "q8_k": _plain(256, 292, signed(Plane(4, 256)), Field((Plane(0, 4),), "float32")),
    "tq1_0": _plain(
        256, 54, signed(_Trits(0, 32, 5, then=_Trits(32, 16, 5, then=_Trits(48, 4, 4))), bias=1), half(52)
    ),
    "tq2_0": _plain(256, 66, signed(Plane(0, 64, 2, 32), bias=1), half(64)),
}


def _plane(g: OnnxBuilder, blocks: Value, plane: Plane) -> Value:
    """Its values in int32, with a row for each block."""

    def digits(function: str, factors: Sequence[int], run: int) -> Value:
        data, count = cast(g, narrow(g, blocks, 1, plane.start, plane.size), np.int32), blocks.shape[0]
        runs = g.reshape(data, [count, plane.size // run, 1, run])
        each = g.map(function, runs, g.constant(np.reshape(factors, (-1, 1)), np.int32))
        return g.reshape(each, [count, plane.size * len(factors)])

    if not isinstance(plane, _Trits):
        return digits("shift_right", plane.shifts, plane.run) & (2**plane.width - 1)
    # Multiplying by a power of 3 brings a digit to the front.
    trits = (digits("multiply", [3**i for i in range(plane.width)], plane.size) & 255) * 3 / 256
    return concatenate(g, [trits, _plane(g, blocks, plane.then)], 1) if plane.then else trits


def _field(g: OnnxBuilder, blocks: Value, field: Field) -> Value:
    def joined(plane: Plane, *higher: Plane) -> Value:
        low = _plane(g, blocks, plane)
        return low | g.map("shift_left", joined(*higher), plane.width) if higher else low

    dtype, planes = numpy_dtype(field.dtype), field.planes
    if dtype.itemsize == 1:
        runs = [joined(*each) for each in (planes, field.then) if each]
        return cast(g, concatenate(g, runs, 1) - field.bias, dtype)
    bits = joined(*(Plane(planes[0].start + byte, 1) for byte in range(dtype.itemsize)))
    number = cast(g, bitcast(g, cast(g, bits, f"int{8 * dtype.itemsize}"), dtype), np.float32)
    return -number if field.negated else number


def _dequantized(g: OnnxBuilder, data: Value, type_: _Type, shape: Sequence[Extent], dtype: DType) -> Value:
    """The blocks of `data`, as a `dequantize` for each level of their format."""
    if shape[-1] % type_.elements != 0:
        raise ShapeError(f"the rows of {show(shape)} do not hold whole blocks of {type_.elements}")
    count = product(list(shape)) // type_.elements
    g.same(data.count, count * type_.bytes, f"its input does not have the bytes of {count} blocks")
    blocks = g.reshape(data, [count, type_.bytes])

    def part(name: str, format_: WeightFormat | str | None) -> Value | None:
        if format_ is None:
            return None
        values = _field(g, blocks, type_.fields[name])
        values = g.reshape(values, [*shape[:-1], shape[-1] // type_.elements * values.shape[1]])
        if isinstance(format_, str):
            return values
        prefix, result = ("", dtype) if name == "codes" else (f"{name}_", np.dtype(np.float32))
        scale, offset = part(f"{prefix}scale", format_.scale), part(f"{prefix}offset", format_.offset)
        block = [*[1] * (len(shape) - 1), format_.block[1]]
        return dequantize(
            g, values, scale or g.constant(1, np.float32), offset, format_.scheme, block, result
        )

    weight = part("codes", type_.format)
    assert weight is not None
    return weight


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
        numbers = _field(
            g,
            g.reshape(data, [product(shape), stored.itemsize]),
            Field((Plane(0, stored.itemsize),), stored.name),
        )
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
