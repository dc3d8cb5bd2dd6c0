"""Edge cases of quantization in ONNX, against onnx.reference."""

import ml_dtypes
import numpy as np

from ..framework import case
from ..onnx_builders import DQ, Q, build, f32, halves, i8, i32, ints, node, pow2, randn, u8


@case(source="onnx")
def onnx_ties_odd_zero_point():
    """Halves round to even before an odd zero point is added."""
    return build([Q("x", "y")], {"x": halves(0.25)}, s=f32(0.25), z=u8(125))


@case(source="onnx")
def onnx_divides_by_scale():
    """Near ties, QuantizeLinear divides by the scale instead of multiplying by its reciprocal."""
    x = halves(0.037)
    return build(
        [Q("x", "y")],
        {"x": np.concatenate([x, np.nextafter(x, x + 1), np.nextafter(x, x - 1)])},
        s=f32(0.037),
        z=i8(0),
    )


@case(source="onnx")
def onnx_saturates():
    """Large finite inputs saturate instead of wrapping."""
    return build([Q("x", "y")], {"x": f32([300, -300, 7e4, -7e4, 1e9, -1e9, 0])}, s=f32(1), z=u8(140))


@case(source="onnx")
def onnx_zero_point_omitted():
    """Without a zero point, codes are uint8 and zero is code 0."""
    return build(
        [node("QuantizeLinear", ["x", "s"], ["q"]), node("DequantizeLinear", ["q", "s"], ["y"])],
        {"x": randn(32) * 5},
        s=f32(2**-5),
    )


@case(source="onnx")
def onnx_negative_axis():
    """A negative axis counts from the end, on a tensor whose sides are all equal."""
    return build(
        [Q("x", "q", axis=-1), DQ("q", "y", axis=-1)], {"x": randn(4, 4, 4)}, s=pow2(4), z=i8([0, 5, -7, 20])
    )


@case(source="onnx")
def onnx_per_axis_unsigned_zero_points():
    """Per-axis uint8 zero points above 127 are unsigned, and the default axis is 1."""
    return build([DQ("x", "y")], {"x": ints(u8, 4, 4)}, s=pow2(4), z=u8([3, 128, 200, 255]))


@case(source="onnx")
def onnx_zero_dim():
    """A 0-d tensor is quantized and dequantized."""
    return build([Q("x", "q"), DQ("q", "y")], {"x": f32(-1.3)}, s=f32(0.25), z=i8(3))


@case(source="onnx")
def onnx_uint16_round_trip():
    """Unsigned 16-bit codes above 32767 saturate and stay unsigned."""
    return build([Q("x", "q"), DQ("q", "y")], {"x": randn(128) * 3}, s=f32(2**-14), z=np.uint16(40000))


@case(source="onnx")
def onnx_int4_odd_transposed():
    """A packed int4 matrix with odd sides has rows that start in the middle of a byte."""
    return build(
        [DQ("w", "d"), node("Transpose", ["d"], ["t"]), node("MatMul", ["x", "t"], ["y"])],
        {"x": ints(i8, 2, 5).astype(f32)},
        w=ints(ml_dtypes.int4, 3, 5),
        s=f32(0.25),
        z=np.array(1, ml_dtypes.int4),
    )


def _fp8(saturate):
    x = f32([1.0625, 1.1875, 2**-9, 440, 448, 464, 500, 1e4, -1e4])
    return build(
        [Q("x", "q", saturate=saturate), DQ("q", "y")],
        {"x": x},
        s=f32(1),
        z=np.array(0, ml_dtypes.float8_e4m3fn),
    )


@case(source="onnx")
def onnx_fp8_saturating():
    """With saturation on, e4m3 overflow becomes 448 with its sign."""
    return _fp8(1)


@case(source="onnx")
def onnx_fp8_not_saturating():
    """With saturation off, e4m3 overflow becomes NaN."""
    return _fp8(0)


@case(source="onnx")
def onnx_dynamic_all_zero():
    """An all-zero input comes back as zeros, whichever scale is chosen."""
    return build(
        [node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]), DQ("q", "y")], {"x": np.zeros(6, f32)}
    )


@case(source="onnx", integer=True)
def onnx_matmul_integer_unsigned_zero_points():
    """MatMulInteger subtracts uint8 zero points above 127 from both operands."""
    return build(
        [node("MatMulInteger", ["a", "b", "za", "zb"], ["y"])],
        {"a": ints(u8, 5, 17), "b": ints(u8, 17, 3, seed=2)},
        za=u8(171),
        zb=u8(130),
    )


@case(source="onnx", integer=True)
def onnx_matmul_integer_u8_s8():
    """Adjacent uint8 by int8 products that exceed int16 when added are not saturated."""
    return build(
        [node("MatMulInteger", ["a", "b"], ["y"])],
        {"a": ints(u8, 8, 64, lo=240)},
        b=np.tile(i8([127, -128, 120, -111]), (64, 4)),
    )


@case(source="onnx", integer=True)
def onnx_qlinear_conv_per_channel_bias():
    """Each int32 bias of QLinearConv is scaled by the input scale times its channel's weight scale."""
    return build(
        [node("QLinearConv", ["x", "sx", "zx", "w", "sw", "zw", "sy", "zy", "b"], ["y"], pads=[1, 1, 1, 1])],
        {"x": ints(u8, 1, 2, 5, 5)},
        sx=f32(0.125),
        zx=u8(171),
        w=ints(i8, 4, 2, 3, 3, lo=-40, hi=40, seed=2),
        sw=pow2(4),
        zw=np.zeros(4, i8),
        sy=f32(1),
        zy=u8(128),
        b=i32([9000, -7001, 30, -2500]),
    )


@case(source="onnx", integer=True)
def onnx_conv_bias_own_scale():
    """A bias whose scale is not input scale times weight scale keeps its own scale."""
    return build(
        [
            DQ("x", "a", "x"),
            DQ("w", "k", "w"),
            DQ("b", "c", "b"),
            node("Conv", ["a", "k", "c"], ["o"]),
            Q("o", "y", "y"),
        ],
        {"x": ints(u8, 1, 2, 5, 5, lo=110, hi=140)},
        sx=f32(0.5),
        zx=u8(128),
        w=ints(i8, 4, 2, 3, 3, lo=-4, hi=4),
        sw=f32(0.25),
        zw=i8(0),
        b=i32([3, -5, 77, -601]),
        sb=f32(2**-6),
        zb=i32(0),
        sy=f32(0.5),
        zy=u8(128),
    )


@case(source="onnx")
def onnx_add_requantize_ties():
    """A sum of differently scaled inputs is rounded once, before an odd zero point is added."""
    return build(
        [DQ("a", "p", "a"), DQ("b", "r", "b"), node("Add", ["p", "r"], ["o"]), Q("o", "y", "y")],
        {"a": ints(u8, 256), "b": ints(u8, 256, seed=2)},
        sa=f32(0.25),
        za=u8(131),
        sb=f32(0.5),
        zb=u8(77),
        sy=f32(1),
        zy=u8(101),
    )


@case(source="onnx")
def onnx_average_pool_padding():
    """Average pooling counts padding as real zero, not as integer code zero."""
    pool = node(
        "AveragePool",
        ["a"],
        ["o"],
        kernel_shape=[2, 2],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
        count_include_pad=1,
    )
    return build([DQ("x", "a"), pool, Q("o", "y")], {"x": ints(u8, 1, 2, 6, 6)}, s=f32(0.25), z=u8(171))


@case(source="onnx")
def onnx_relu_mid_zero_point():
    """A Relu before quantization cannot be dropped when the zero point is above the minimum."""
    return build([node("Relu", ["x"], ["r"]), Q("r", "y")], {"x": randn(32)}, s=f32(2**-5), z=u8(101))


@case(source="onnx")
def onnx_two_round_trips():
    """Two round trips with different parameters both round and both clamp."""
    return build(
        [Q("x", "a", "1"), DQ("a", "b", "1"), Q("b", "c", "2"), DQ("c", "y", "2")],
        {"x": randn(128) * 2},
        s1=f32(0.375),
        z1=u8(128),
        s2=f32(2**-6),
        z2=u8(100),
    )


@case(source="onnx", integer=True)
def onnx_shared_dq_dynamic_batch():
    """One dequantized value with a symbolic batch feeds a product, a rescale and the output."""
    return build(
        [
            Q("x", "q"),
            DQ("q", "d"),
            DQ("w", "k", "w"),
            node("MatMul", ["d", "k"], ["y"]),
            node("Mul", ["d", "four"], ["m"]),
        ],
        {"x": randn(3, 8)},
        ("y", "m", "d"),
        {"x": ["batch", 8]},
        [(randn(1, 8),), (randn(17, 8),)],
        s=f32(2**-5),
        z=u8(120),
        w=ints(i8, 8, 4, lo=-60, hi=60),
        sw=f32(2**-6),
        zw=i8(0),
        four=f32(4),
    )
