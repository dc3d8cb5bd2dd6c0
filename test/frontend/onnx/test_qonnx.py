"""QONNX's quantizers, against their definitions in NumPy and against Brevitas."""

import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, i8, ints, make_model, node, randn, reference, use
from test.frontend.onnx.oracles import assert_gives, assert_refused, float_contractions, saved_bytes

DOMAIN = "qonnx.custom_op.general"
qonnx = functools.partial(use, domain=DOMAIN)
QUARTERS = f32(np.arange(-80, 80) / 16).reshape(4, 40)
"""In steps of 0.25, these are codes, ties, and the points between."""

ROUNDINGS = {
    "ROUND": np.rint,
    "half_even": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "UP": lambda x: np.sign(x) * np.ceil(abs(x)),
    "DOWN": np.trunc,
    "HALF_UP": lambda x: np.sign(x) * np.floor(abs(x) + 0.5),
    "HALF_DOWN": lambda x: np.sign(x) * np.ceil(abs(x) - 0.5),
    "ROUND_TO_ZERO": np.trunc,
    "DPU": lambda x: np.where((x < 0) & (x % 1 == 0.5), np.ceil(x), np.rint(x)),
}


def fixed(*numbers):
    return [Fixed(f32(each)) for each in numbers]


def quant(
    x, scale, zero_point, bits, signed=1, narrow=0, mode="ROUND", given=Fixed, op="Quant", domain=DOMAIN
):
    """The node and its result."""
    scale, zero_point, bits = parameters = f32(scale), f32(zero_point), f32(bits)
    low, high = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)
    steps = x / scale + zero_point
    codes = np.where(
        (bits == 1) & bool(signed), np.where(steps >= 0, 1, -1), ROUNDINGS[mode](steps.clip(low, high))
    )
    attributes = {"signed": signed, "narrow": narrow, "rounding_mode": mode, "domain": domain}
    return use(op, Dynamic(x, (1,)), *map(given, parameters), **attributes), (f32(codes) - zero_point) * scale


def test_quant_in_every_rounding_mode():
    assert_gives([quant(QUARTERS, 0.25, 3, 5, mode=mode) for mode in ROUNDINGS])


def test_quant_with_every_kind_of_range_and_parameter():
    rows = f32([[0.25], [0.1], [0.0173], [1]])
    assert_gives(
        [
            *(quant(QUARTERS, 0.25, 0, 3, signed, narrow) for signed in (0, 1) for narrow in (0, 1)),
            *(quant(QUARTERS, 0.25, 0, 1, signed) for signed in (0, 1)),
            *(quant(QUARTERS, 1e-9, 0, 32, signed) for signed in (0, 1)),
            quant(QUARTERS, 1e-4, 0, 16, op="IntQuant", domain="onnx.brevitas"),
            quant(QUARTERS, rows, [[1], [-200], [0], [7]], 4, domain="finn.custom_op.general"),
            quant(QUARTERS, [0.25], 0.3, 4),
            quant(QUARTERS, 0.25, 0, [[1], [2], [5], [3]]),
            quant(QUARTERS, rows, 3, 4, given=np.asarray),
            quant(QUARTERS, rows, 0, 1, given=np.asarray),
            (qonnx("BipolarQuant", QUARTERS, Fixed(rows)), np.where(QUARTERS >= 0, rows, -rows)),
        ]
    )


def test_trunc_in_both_versions():
    codes = np.rint(QUARTERS / 0.25 + 4)
    assert_gives(
        [
            (qonnx("Trunc", QUARTERS, *fixed(0.25, 4, 6, 4)), (np.floor(codes / 4) - 4) * 0.25),
            (
                qonnx("Trunc", QUARTERS, *fixed(0.25, 4, 6, 1, 3), rounding_mode="ROUND", narrow=1),
                np.rint(codes / 4).clip(-3, 3) - 1,
            ),
            (
                qonnx("Trunc", QUARTERS, *fixed(0.25, 4, 6, 0.5, 3), signed=0),
                ((codes // 2).clip(0, 7) - 2) / 2,
            ),
        ]
    )


def test_float_quant_rounds_as_the_small_floats_do():
    x, cases = np.append(np.ldexp(QUARTERS, [[-12], [-3], [0], [14]]), randn(50)), []
    for name in (
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e3m4",
        "float6_e2m3fn",
        "float4_e2m1fn",
    ):
        info = ml_dtypes.finfo(dtype := getattr(ml_dtypes, name))
        expected = f32((x * 2).clip(-float(info.max), float(info.max)).astype(dtype)) / 2
        cases.append(
            (qonnx("FloatQuant", x, *fixed(0.5, info.nexp, info.nmant, 1 - info.minexp, info.max)), expected)
        )
    fp4, few = fixed(1, 2, 1, 1, 6), f32([0.7, -0.2, 2.9, -5, 7.5])
    cases += [
        (qonnx("FloatQuant", few, *fp4, rounding_mode="FLOOR"), f32([0.5, -0.5, 2, -6, 6])),
        (qonnx("FloatQuant", few, *fp4, saturation=0, has_inf=1), f32([0.5, 0, 3, -4, np.inf])),
        (qonnx("FloatQuant", few, *fp4, saturation=0, has_nan=1), f32([0.5, 0, 3, -4, np.nan])),
    ]
    assert_gives(cases)


def test_multi_threshold_counts_along_the_channels():
    x, thresholds = f32(ints(i8, 2, 3, 4, 3, lo=-4, hi=4)), f32(np.sort(ints(i8, 3, 5, lo=-4, hi=4)))
    last, first = (
        f32((x[..., None] >= thresholds).sum(-1)),
        f32((x[..., None] >= thresholds[:, None, None]).sum(-1)),
    )
    count = functools.partial(qonnx, "MultiThreshold", x, Fixed(thresholds), out_dtype="INT4")
    assert_gives(
        [
            (count(), first),
            (count(data_layout="NHWC", out_scale=2.0, out_bias=-5.0), 2 * last - 5),
            (count(data_layout="NHWC", out_scale=0.5), last / 2),
        ]
    )


def test_channels_last_convolution_has_its_weight_so_too():
    x, weight = randn(1, 3, 5, 5), randn(4, 3, 2, 2, seed=1)
    (y,) = reference(make_model([node("Conv", ["x", "w"], ["y"])], {"x": x}, w=weight))(x)
    x, weight, y = (np.moveaxis(each, 1, -1).copy() for each in (x, weight, y))
    assert_gives([(use("Conv", x, Fixed(weight), domain="qonnx.custom_op.channels_last"), y)], atol=1e-5)


@pytest.mark.parametrize(("mode", "bits"), [("ROUND", 3), ("FLOOR", 1), ("HALF_UP", 4)])
def test_quantized_operands_give_an_integer_matmul_with_narrow_weights(mode, bits, tmp_path):
    x, weight, steps = np.tile(QUARTERS, 8), randn(320, 256), f32(ints(i8, 1, 256, lo=30, hi=90)) / 100
    common = {"domain": DOMAIN, "rounding_mode": mode}
    nodes = [
        node("Quant", ["x", "step", "seven", "five"], ["a"], signed=0, narrow=0, **common),
        node("Quant", ["weight", "steps", "zero", "bits"], ["b"], signed=1, narrow=1, **common),
        node("MatMul", ["a", "b"], ["y"]),
    ]
    numbers = {"step": f32(0.25), "seven": f32(7), "five": f32(5), "zero": f32(0), "bits": f32(bits)}
    compiled = quantir.compile(make_model(nodes, {"x": x}, weight=weight, steps=steps, **numbers))
    expected = quant(x, 0.25, 7, 5, 0, 0, mode)[1] @ quant(weight, steps, 0, bits, 1, 1, mode)[1]
    np.testing.assert_allclose(compiled(x)[0], expected, rtol=1e-5, atol=1e-3)
    assert not float_contractions(compiled)
    assert saved_bytes(compiled, tmp_path) < weight.nbytes * 0.6


@pytest.mark.parametrize(
    ("one", "error", "cause"),
    [
        (qonnx("Quant", QUARTERS, *fixed(1, 0, 0)), quantir.InvalidModelError, "bit width is 0"),
        (qonnx("Quant", QUARTERS, *fixed([1, 2, 3], 0, 4)), quantir.ShapeError, "broadcast"),
        (qonnx("Quant", i8([1]), *fixed(1, 0, 4)), quantir.ShapeError, "must be a float"),
        (
            qonnx("Quant", QUARTERS, *fixed(1, 0, 4), rounding_mode="STOCHASTIC_ROUND"),
            quantir.UnsupportedError,
            "STOCHASTIC_ROUND",
        ),
    ],
)
def test_bad_quantizers_are_refused(one, error, cause):
    assert_refused(one, error, cause)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_network_that_brevitas_exported_runs_on_integers(dynamo, tmp_path, monkeypatch):
    import torch
    from brevitas import nn, quant
    from brevitas.export import export_qonnx

    # Brevitas forgets onnx unless it finds onnxoptimizer, which only tidies the constants.
    monkeypatch.setattr("brevitas.export.onnx.manager.onnx", onnx)
    monkeypatch.setattr("brevitas.export.onnx.manager.opt", SimpleNamespace(optimize=lambda model, _: model))
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        nn.QuantIdentity(return_quant_tensor=True),
        nn.QuantConv2d(3, 8, 3, padding=1, weight_bit_width=4, bias_quant=quant.Int32Bias),
        nn.QuantReLU(bit_width=4),
        torch.nn.MaxPool2d(2),
        nn.QuantConv2d(8, 8, 1, weight_quant=quant.SignedBinaryWeightPerTensorConst),
        nn.QuantReLU(bit_width=6, return_quant_tensor=True),
        nn.TruncAvgPool2d(2, 2, bit_width=6),
        torch.nn.Flatten(),
        nn.QuantLinear(32, 10, weight_quant=quant.ShiftedUint8WeightPerChannelFloat),
    )
    x = torch.randn(2, 3, 8, 8)
    model(x)  # A training step calibrates the activations.
    export_qonnx(model.eval(), x, str(tmp_path / "model.onnx"), dynamo=dynamo)
    compiled = quantir.compile(tmp_path / "model.onnx")
    np.testing.assert_allclose(compiled(x.numpy())[0], model(x).detach(), rtol=0, atol=1e-5)
    assert not float_contractions(compiled)
