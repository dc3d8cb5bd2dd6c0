"""The operators of ONNX Runtime's com.microsoft domain, against ONNX Runtime."""

import ml_dtypes
import numpy as np

from ..framework import FLOAT_SUMS, Allowance, Example, case
from ..onnx_builders import (
    build,
    f32,
    i8,
    i32,
    i64,
    ints,
    make_model,
    microsoft,
    node,
    pow2,
    randn,
    u8,
)

TRANSCENDENTAL = Allowance(
    "exp, erf and tanh are approximated differently, and sums reordered", relative=1e-5
)


@case(source="onnx", integer=True)
def onnx_int16_sum_beyond_int32():
    """16-bit activations sum exactly, far past what int32 or float32 holds."""
    a, w = ints(np.uint16, 3, 1024, lo=60000), ints(i8, 1024, 5, lo=100)
    nodes = [
        microsoft("DequantizeLinear", ["a", "s", "z"], ["x"]),
        microsoft("DequantizeLinear", ["w", "sw", "zw"], ["k"]),
        node("MatMul", ["x", "k"], ["y"]),
    ]
    model = make_model(nodes, {"a": a}, s=f32(2**-12), z=np.uint16(7), w=w, sw=pow2(5), zw=np.zeros(5, i8))
    return Example(
        model, (a,), reference=lambda a: (((a.astype(i64) - 7) @ w).astype(f32) * f32(2**-12) * pow2(5),)
    )


@case(source="onnx")
def onnx_contrib_quantize_every_width():
    """The contrib QuantizeLinear and DequantizeLinear in 16, 8 and 4 bits, per axis on axis 1 by default."""
    nodes, constants = [], {}
    for dtype in map(np.dtype, (np.int16, np.uint16, i8, u8, ml_dtypes.int4, ml_dtypes.uint4)):
        name, bits = dtype.name, ml_dtypes.iinfo(dtype).bits
        constants |= {f"s{name}": pow2(3, -bits + 1), f"z{name}": ints(dtype, 3)}
        nodes.append(microsoft("QuantizeLinear", ["x", f"s{name}", f"z{name}"], [f"q{name}"]))
        nodes.append(microsoft("DequantizeLinear", [f"q{name}", f"s{name}", f"z{name}"], [name]))
    return build(nodes, {"x": randn(3, 3, 5)}, [n.output[0] for n in nodes[1::2]], **constants)


def _n_bits(bits, depth, inputs=("x", "b", "s", "z"), **constants):
    blocks = -(-depth // 16)
    constants.setdefault("z", ints(u8, 5, -(-blocks * bits // 8), seed=3))
    product = microsoft("MatMulNBits", inputs, K=depth, N=5, bits=bits, block_size=16)
    packed, scales = ints(u8, 5, blocks, 2 * bits), pow2(5 * blocks) * np.sign(randn(5 * blocks))
    x, other = (ints(i8, rows, 3, depth).astype(f32) for rows in (2, 1))
    return build(
        [product], {"x": x}, ("y",), {"x": ["batch", 3, depth]}, [(other,)], b=packed, s=scales, **constants
    )


@case(source="onnx")
def onnx_n_bits_short_last_block():
    """An odd number of packed zero points, negative scales, and a depth that ends inside a block."""
    return _n_bits(4, 41)


@case(source="onnx")
def onnx_n_bits_default_zero_point_and_bias():
    """Without zero points, 4-bit codes are centred on 8."""
    return _n_bits(4, 32, ("x", "b", "s", "", "", "bias"), bias=pow2(5))


@case(source="onnx")
def onnx_n_bits_two():
    """Four 2-bit codes to a byte."""
    return _n_bits(2, 48)


@case(source="onnx")
def onnx_n_bits_float_zero_points_and_groups():
    """HQQ's fractional zero points, with GPTQ's block index for each input."""
    groups = np.random.RandomState(0).permutation(np.arange(32) // 16).astype(i32)
    return _n_bits(
        4, 32, ("x", "b", "s", "z", "groups"), z=ints(u8, 10, hi=31).astype(f32) / 2, groups=groups
    )


@case(source="onnx")
def onnx_gather_packed_bytes():
    """A table of packed nibbles with packed zero points. An index out of range gives zeros."""
    lookup = microsoft("GatherBlockQuantized", ["table", "ids", "s", "z"], block_size=16, bits=4)
    constants = {"table": ints(u8, 7, 24), "s": pow2(21).reshape(7, 3), "z": ints(u8, 7, 2, seed=2)}
    return build([lookup], {"ids": i64([[0, -1, 3], [6, 7, -8]])}, **constants)


@case(source="onnx", integer=True, allowance=FLOAT_SUMS)
def onnx_fused_dynamic_products():
    """The forms into which ONNX Runtime fuses a dynamically quantized product."""
    nodes = [
        microsoft("DynamicQuantizeMatMul", ["x", "w", "sw", "zw", "bias"], ["y"]),
        node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        microsoft("MatMulIntegerToFloat", ["q", "w", "s", "sw", "z", "zw"], ["plain"]),
    ]
    return build(
        nodes,
        {"x": randn(2, 3, 8)},
        ("y", "plain"),
        w=ints(u8, 8, 4),
        sw=pow2(4),
        zw=ints(u8, 4),
        bias=randn(4),
    )


@case(source="onnx", integer=True)
def onnx_qgemm_transposed():
    """QGemm with both operands transposed, per-column parameters, alpha, and a float result."""
    gemm = microsoft("QGemm", ["a", "sa", "za", "b", "sb", "zb", "c"], transA=1, transB=1, alpha=0.5)
    constants = {
        "sa": f32(0.25),
        "za": u8(171),
        "sb": pow2(4),
        "zb": ints(u8, 4, seed=3),
        "c": ints(i32, 4, lo=-999, hi=999),
    }
    return build([gemm], {"a": ints(u8, 6, 3)}, b=ints(u8, 4, 6, seed=2), **constants)


@case(source="onnx", allowance=TRANSCENDENTAL)
def onnx_fused_float_operators():
    """Fused activations, products and normalizations."""
    nodes = [
        microsoft("BiasGelu", ["x", "b"], ["a"]),
        microsoft("FastGelu", ["x", "b"], ["fast"]),
        microsoft("QuickGelu", ["x"], ["quick"]),
        microsoft("FusedMatMul", ["x", "a"], ["scores"], transA=1, transBatchA=1, transBatchB=1, alpha=0.3),
        microsoft("SkipLayerNormalization", ["x", "a", "g", "b", "b"], ["norm", "", "", "sum"], epsilon=1e-5),
        microsoft("SkipSimplifiedLayerNormalization", ["x", "a", "g"], ["rms"], epsilon=1e-5),
        node("SimplifiedLayerNormalization", ["x", "g"], ["simple"]),
        microsoft(
            "FusedGemm", ["m", "m", "b"], ["gemm"], transA=1, activation="LeakyRelu", activation_alpha=0.2
        ),
        microsoft("FusedConv", ["x", "k"], ["conv"], activation="Clip", activation_params=[0.0, 1.5]),
    ]
    outputs = ("fast", "quick", "scores", "norm", "sum", "rms", "simple", "gemm", "conv")
    return build(
        nodes,
        {"x": randn(2, 3, 8), "m": randn(3, 8)},
        outputs,
        g=randn(8, seed=1),
        b=randn(8, seed=2),
        k=randn(4, 3, 3),
    )


@case(source="onnx", allowance=TRANSCENDENTAL)
def onnx_attention_with_past():
    """Causal self-attention over a cache, and cross-attention, each with padding."""
    nodes = [
        microsoft(
            "Attention", ["x", "w", "b", "mask", "past"], ["y", "present"], num_heads=2, unidirectional=1
        ),
        microsoft("MultiHeadAttention", ["x", "memory", "memory", "b", "mask"], ["cross"], num_heads=2),
    ]
    feeds = {
        "x": randn(2, 3, 8),
        "mask": i32([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]]),
        "past": randn(2, 2, 2, 2, 4, seed=1),
        "memory": randn(2, 5, 8, seed=2),
    }
    return build(nodes, feeds, ("y", "present", "cross"), w=randn(8, 24) / 3, b=randn(24))


def _rotary_tables(pairs):
    angles = np.arange(16)[:, None] * 0.3 ** np.arange(pairs)
    return {"cos": np.cos(angles).astype(f32), "sin": np.sin(angles).astype(f32)}


@case(source="onnx", allowance=FLOAT_SUMS)
def onnx_rotary_embedding():
    """Halves and interleaved pairs, of a whole head and of part of one, by position or from an offset."""
    nodes = [
        microsoft("RotaryEmbedding", ["x", "positions", "cos", "sin"], ["y"]),
        microsoft(
            "RotaryEmbedding",
            ["x", "offset", "cos", "sin"],
            ["part"],
            interleaved=1,
            num_heads=2,
            rotary_embedding_dim=4,
        ),
    ]
    feeds = {"x": randn(2, 3, 16), "positions": i64([[0, 1, 2], [7, 5, 9]]), "offset": i64([4])}
    return build(nodes, feeds, ("y", "part"), **_rotary_tables(2))


@case(source="onnx", allowance=TRANSCENDENTAL)
def onnx_group_query_attention():
    """One compilation serves the prompt and each later token, as ONNX Runtime GenAI's models use it."""

    def step(batch, length, past):
        new = [randn(batch, length, 16 * heads, seed=heads + i) for i, heads in enumerate((4, 2, 2))]
        return (
            *new,
            randn(batch, 2, past, 16),
            randn(batch, 2, past, 16, seed=9),
            np.ones((batch, past + length), i32),
        )

    names = ["q", "k", "v", "past_k", "past_v", "mask"]
    nodes = [
        node("ReduceSum", ["mask", "last"], ["count"], keepdims=0),
        node("Sub", ["count", "one"], ["ends"]),
        node("Shape", ["mask"], ["shape"]),
        node("Gather", ["shape", "one"], ["wide"]),
        node("Cast", ["wide"], ["total"], to=6),
        microsoft(
            "GroupQueryAttention",
            [*names[:5], "ends", "total", "cos", "sin"],
            ["y", "keys", "values"],
            num_heads=4,
            kv_num_heads=2,
            do_rotary=1,
            local_window_size=4,
        ),
    ]
    shapes = {"q": ["b", "s", 64], "k": ["b", "s", 32], "v": ["b", "s", 32], "mask": ["b", "total"]}
    shapes |= dict.fromkeys(("past_k", "past_v"), ("b", 2, "past", 16))
    feeds, others = dict(zip(names, step(2, 6, 0), strict=True)), [step(2, 1, 6), step(1, 2, 3)]
    return build(
        nodes, feeds, ("y", "keys", "values"), shapes, others, last=i64([1]), one=i32(1), **_rotary_tables(8)
    )
