"""Float8, float4 and table formats, in TensorRT's and ONNX Runtime's operators. The oracle is ml_dtypes."""

import functools

import numpy as np
import pytest
from ml_dtypes import finfo, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu, int4
from onnx import TensorProto

import quantir
from e2e_tests.onnx_builders import (
    Dynamic,
    Fixed,
    f16,
    f32,
    i8,
    ints,
    make_model,
    node,
    pow2,
    randn,
    runtime,
    side_by_side,
    u8,
    use,
)
from test.frontend.onnx.oracles import (
    assert_gives,
    assert_like,
    assert_refused,
    float_contractions,
    saved_bytes,
)

trt, contrib = (functools.partial(use, domain=name) for name in ("trt", "com.microsoft"))
X = randn(4, 72) * f32([[0.001], [1], [0], [300]])


def rounded(x, dtype):
    return x.clip(-float(finfo(dtype).max), float(finfo(dtype).max)).astype(dtype)


def maxima(x, size):
    return np.maximum.reduceat(abs(x), np.arange(0, x.shape[1], size), 1)


def spread(scale, size, like=X):
    return f32(scale).repeat(size, 1)[:, : like.shape[1]]


def test_tensorrt_operators_with_given_scales():
    scale, rows, powers = f32(0.004), pow2(4), ints(u8, 4, 3, lo=120, hi=130)
    fp8, steps = rounded(X / scale, float8_e4m3fn), spread(powers.view(float8_e8m0fnu), 32)
    small, blocks = np.rint(X / rows[:, None]).clip(-8, 7).astype(int4), {"axis": -1, "block_size": 32}
    assert_gives(
        [
            (trt("TRT_FP8QuantizeLinear", X, Fixed(scale)), fp8),
            (trt("TRT_FP8DequantizeLinear", fp8, Fixed(scale)), f32(fp8) * scale),
            (trt("TRT_FP8DequantizeLinear", Fixed(fp8.view(u8)), Fixed(f16(0.5))), f16(fp8) / 2),
            (trt("TRT_INT4QuantizeLinear", X, Fixed(rows), axis=0), small),
            (trt("TRT_INT4DequantizeLinear", small, rows, axis=0), f32(small) * rows[:, None]),
            (trt("DequantizeLinear", small, Fixed(scale)), f32(small) * scale),
            (trt("TRT_MXFP8QuantizeLinear", X, powers, **blocks), rounded(X / steps, float8_e4m3fn)),
            (
                trt(
                    "TRT_MXFP8DequantizeLinear",
                    fp8,
                    Fixed(powers),
                    output_dtype=TensorProto.FLOAT16,
                    **blocks,
                ),
                f16(f32(fp8) * steps),
            ),
        ]
    )


def test_tensorrt_operators_that_find_their_scales():
    powers = f32(2 ** np.ceil(np.log2(np.maximum(maxima(X, 32) / 448, 2.0**-127))))
    overall = f32(0.2)
    scales = rounded(maxima(X, 16) / 6 / overall, float8_e4m3fn)
    steps = spread(scales, 16) * overall
    assert_gives(
        [
            (
                trt("TRT_MXFP8DynamicQuantize", Dynamic(X, (0,)), outputs=2, axis=-1, block_size=32),
                rounded(X / spread(powers, 32), float8_e4m3fn),
                powers.astype(float8_e8m0fnu),
            ),
            (
                trt("TRT_FP4DynamicQuantize", Dynamic(X), Fixed(overall), outputs=2, block_size=16),
                rounded(X / np.where(steps == 0, 1, steps), float4_e2m1fn),
                scales,
            ),
        ]
    )


def test_an_nvfp4_layer_as_model_optimizer_writes_it_in_an_opset_without_float4():
    x, overall, blocks = randn(4, 32), f32(0.01), {"axis": -1, "block_size": 16}
    weight, scales = randn(8, 32, seed=1).astype(float4_e2m1fn), abs(50 * randn(8, 2)).astype(float8_e4m3fn)
    nodes = [node("TRT_FP4DynamicQuantize", ["x", "overall"], ["a", "a_scales"], domain="trt", **blocks)]
    for name in "ab":
        nodes.append(node("DequantizeLinear", [f"{name}_scales", "overall"], [f"{name}_steps"]))
        nodes.append(node("DequantizeLinear", [name, f"{name}_steps"], [f"{name}_real"], **blocks))
    nodes.append(node("Gemm", ["a_real", "b_real"], ["y"], transB=1))
    model = make_model(nodes, {"x": x}, opset=20, overall=overall, b=weight, b_scales=scales)
    steps = spread(rounded(maxima(x, 16) / 6 / overall, float8_e4m3fn), 16) * overall
    expected = f32(rounded(x / steps, float4_e2m1fn)) * steps @ (f32(weight) * spread(scales, 16) * overall).T
    np.testing.assert_allclose(quantir.compile(model)(x)[0], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "one", [trt("TRT_FP4QDQ", Fixed(X), block_size=16), trt("TRT_MXFP8DequantizeLinear", Fixed(X), f32(1))]
)
def test_the_marks_of_an_unfinished_export_are_refused(one):
    assert_refused(one, quantir.UnsupportedError, "yet to be quantized")


def test_float8e8m0_scales_may_be_computed_given_or_stored():
    x, blocks = X[[0, 1, 3], :64], {"axis": 1, "block_size": 32}
    scale = f32(2 ** np.ceil(np.log2(maxima(x, 32) / 448)))
    nodes = [
        node("Cast", ["ratio"], ["computed"], to=TensorProto.FLOAT8E8M0, round_mode="up"),
        node("Transpose", ["turned"], ["moved"]),
    ]
    for name in (kinds := ("computed", "given", "stored", "moved")):
        codes = {"output_dtype": TensorProto.FLOAT8E4M3FN, "precision": TensorProto.FLOAT}
        nodes.append(node("QuantizeLinear", ["x", name], [f"q_{name}"], **codes, **blocks))
        nodes.append(node("DequantizeLinear", [f"q_{name}", name], [f"y_{name}"], output_dtype=1, **blocks))
    stored = scale.astype(float8_e8m0fnu)
    feeds = {"x": x, "ratio": maxima(x, 32) / 448, "given": stored}
    model = make_model(
        nodes, feeds, [f"y_{name}" for name in kinds], opset=24, stored=stored, turned=stored.T
    )
    steps = spread(scale, 32, x)
    for result in quantir.compile(model)(**feeds):
        np.testing.assert_array_equal(result, f32(rounded(x / steps, float8_e4m3fn)) * steps, strict=True)


def test_int8_blocks_with_stored_powers_of_two_give_an_integer_matmul():
    a, b, blocks = ints(i8, 3, 64), ints(i8, 8, 64, seed=2), {"axis": 1, "block_size": 32, "output_dtype": 1}
    scales = {
        f"s{name}": ints(u8, rows, 2, lo=120, hi=124).view(float8_e8m0fnu)
        for name, rows in zip("ab", (3, 8), strict=True)
    }
    nodes = [node("DequantizeLinear", [name, f"s{name}"], [f"r{name}"], **blocks) for name in "ab"]
    nodes.append(node("Gemm", ["ra", "rb"], ["y"], transB=1))
    compiled = quantir.compile(make_model(nodes, {"a": a}, opset=24, b=b, **scales))
    expected = (a * spread(scales["sa"], 32)) @ (b * spread(scales["sb"], 32)).T
    np.testing.assert_allclose(compiled(a)[0], expected, rtol=1e-6, strict=True)
    assert not float_contractions(compiled)


def test_matmuls_of_block_scaled_floats():
    x, bias, overall = f16(randn(3, 48)), f16(randn(5)), f32(0.3)
    fp8, scales = randn(5, 48, seed=1).astype(float8_e4m3fn), abs(randn(5, 3, seed=2)).astype(float8_e4m3fn)
    packed, steps = ints(u8, 5, 24), spread(scales, 16, x)
    fp4 = f32(np.stack([packed & 15, packed >> 4], -1).reshape(5, 48).view(float4_e2m1fn))

    def layer(x, weight):
        return f16(f32(x) @ f32(f16(weight)).T) + bias

    weights = Fixed(fp8), Fixed(f32(scales))
    assert_gives(
        [
            (
                contrib("MatMulBlockQuantizedFp8Weight", x, *weights, overall, bias, block_size=16),
                layer(f16(f32(rounded(x / overall, float8_e4m3fn)) * overall), f32(fp8) * steps),
            ),
            (
                contrib(
                    "MatMulBlockQuantizedFp4Weight",
                    x,
                    *map(Fixed, (packed, scales.view(u8), overall)),
                    None,
                    bias,
                ),
                layer(x, fp4 * (steps * overall)),
            ),
        ],
        rtol=2e-3,
        atol=2e-3,
    )


def bnb4(depth, outputs, kind, size=64, given=Fixed):
    packed, scales = ints(u8, (depth * outputs + 1) // 2), abs(randn(-(-depth * outputs // size))) / 8
    sizes = {"K": depth, "N": outputs, "block_size": size, "quant_type": kind}
    return contrib("MatMulBnb4", randn(3, depth), given(packed), given(scales), **sizes)


def test_bitsandbytes_blocks_may_run_across_rows():
    assert_like(runtime, bnb4(64, 5, 0), bnb4(37, 5, 1, 16), bnb4(32, 4, 1, given=np.asarray))


@pytest.mark.parametrize(("depth", "most"), [(1024, 0.7), (1000, 1.25)])
def test_bitsandbytes_weights_stay_narrow(depth, most, tmp_path):
    """Where blocks cross rows, a scale is stored for each 8 weights."""
    compiled = quantir.compile(side_by_side([bnb4(depth, 512, 1)])[0])
    assert saved_bytes(compiled, tmp_path) < most * depth * 512


def reordered_groups(groups):
    packed, scales = ints(u8, 512, 16, 32), pow2(512 * 16)
    sizes = {"K": 1024, "N": 512, "bits": 4, "block_size": 64}
    return contrib(
        "MatMulNBits",
        ints(i8, 3, 1024, lo=-3, hi=3).astype(f32),
        Fixed(packed),
        Fixed(scales),
        None,
        Fixed(groups),
        **sizes,
    )


def test_blocks_in_activation_order_keep_one_scale_each(tmp_path):
    shuffled = np.random.default_rng(0).permutation(np.arange(1024, dtype=np.int32) // 64)
    assert_like(runtime, reordered_groups(shuffled), reordered_groups(shuffled // 2))
    compiled = quantir.compile(side_by_side([reordered_groups(shuffled)])[0])
    assert saved_bytes(compiled, tmp_path) < 0.7 * 1024 * 512
