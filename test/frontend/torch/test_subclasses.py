"""torchao's block-scaled floats and optimum-quanto, against the libraries' own results."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantir

slow = pytest.mark.slow
E4M3, E5M2, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def compiled_from(model, x, **options):
    return quantir.compile(model, (x,), cache=False, **options)


def bits_per_weight(compiled, count):
    return 8 * compiled.program.weights.nbytes / count


def layer_with(weight, bias=True):
    layer = nn.Linear(*reversed(weight.shape), bias=bias, dtype=weight.dtype)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def spread_out(*shape):
    """Blocks of very different sizes, with ties, powers of two and zeros among them."""
    x = torch.randn(shape) * 4.0 ** torch.randint(-6, 6, (*shape[:-1], 1))
    x[0], x[1, :32] = torch.arange(shape[-1]) / 8 - 6, 0
    x[2, :32], x[2, 32:64] = 448 * torch.linspace(-1, 1, 32), 6 * torch.linspace(-1, 1, 32)
    return x


def mx_weight(weight, element, mode=None, **options):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs

    inputs = mode and QuantizeTensorToMXKwargs(element, scaling_mode=ScaleCalculationMode[mode])
    return MXTensor.to_mx(weight, element, act_quant_kwargs=inputs, **options)


@pytest.mark.parametrize(("element", "bits"), [(E4M3, 8.25), (FP4, 4.25)])
def test_an_mx_layer_matches_eager_and_stays_narrow(element, bits):
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.quantization import quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    model, x = nn.Sequential(nn.Linear(512, 256)).bfloat16(), torch.randn(2, 3, 512).bfloat16()
    quantize_(model, MXDynamicActivationMXWeightConfig(32, element, element, KernelPreference.EMULATED))
    weight = model[0].weight
    compiled = compiled_from(model, x, dynamic_shapes=({1: torch.export.Dim("tokens")},))
    x = torch.randn(2, 5, 512).bfloat16()
    torch.testing.assert_close(compiled(x), model(x), rtol=2**-7, atol=1e-4)
    assert bits_per_weight(compiled, 512 * 256) < bits + 1
    assert "which is widened to floats" in compiled.report()
    assert model[0].weight is weight and type(model[0]) is nn.Linear


@slow
@pytest.mark.parametrize("mode", ["FLOOR", "RCEIL", "CEIL", "EVEN"])
@pytest.mark.parametrize("element", [E4M3, E5M2, FP4, "fp6_e2m3", "fp6_e3m2"], ids=str)
def test_mx_activations_get_torchaos_codes(element, mode):
    """An identity matrix shows them."""
    model, x = layer_with(mx_weight(torch.eye(64), element, mode), bias=False), spread_out(64, 64)
    torch.testing.assert_close(compiled_from(model, x)(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "element", ["fp6_e2m3", *(pytest.param(e, marks=slow) for e in (E5M2, FP4, "fp6_e3m2"))], ids=str
)
def test_mx_weights_alone_have_torchaos_values(element):
    weight = mx_weight(spread_out(40, 64), element, is_swizzled_scales=True)
    actual = compiled_from(layer_with(weight, bias=False), torch.eye(64))(torch.eye(64))
    torch.testing.assert_close(actual, weight.dequantize().T, rtol=0, atol=0)


class Using(nn.Module):
    def __init__(self, function, weight):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return self.function(x, self.weight)


def test_a_transposed_weight_still_quantizes_the_input():
    model, x = (
        Using(lambda x, w: x @ w.t(), mx_weight(torch.randn(32, 64), E4M3, "FLOOR")),
        torch.randn(4, 64),
    )
    torch.testing.assert_close(compiled_from(model, x)(x), model(x), rtol=0, atol=1e-5)


def test_a_use_that_would_skip_quantizing_the_input_is_refused():
    model = Using(lambda x, w: F.linear(x, w[:16]), mx_weight(torch.randn(32, 64), E4M3, "FLOOR"))
    with pytest.raises(quantir.UnsupportedError, match="`__getitem__` is called on a weight that quantizes"):
        compiled_from(model, torch.randn(4, 64))


def test_an_exported_program_is_refused_with_advice():
    program = torch.export.export(
        layer_with(mx_weight(torch.randn(32, 64), E4M3, "FLOOR")), (torch.ones(4, 64),)
    )
    with pytest.raises(quantir.UnsupportedError, match=r"`weight` has the type MXTensor.*Pass the module"):
        quantir.compile(program)


@pytest.mark.parametrize("has_tensor_scale", [True, pytest.param(False, marks=slow)])
def test_nvfp4_weights_match_eager_and_stay_narrow(has_tensor_scale):
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
    from torchao.quantization import quantize_

    model, x = nn.Sequential(nn.Linear(512, 256)).bfloat16(), torch.randn(4, 512).bfloat16()
    quantize_(model, NVFP4WeightOnlyConfig(has_tensor_scale))
    compiled = compiled_from(model, x)
    torch.testing.assert_close(compiled(x), model(x), rtol=2**-7, atol=1e-4)
    assert bits_per_weight(compiled, 512 * 256) < 5


@pytest.mark.parametrize("scales", ["dynamic", *(pytest.param(s, marks=slow) for s in ("static", "none"))])
def test_nvfp4_activations_get_torchaos_codes(scales):
    """Eager mode has this matmul only on a GPU, so the oracle multiplies what torchao dequantizes."""
    from torchao.prototype.mx_formats import nvfp4_tensor as nv

    def scale_of(x):
        return None if scales == "none" else nv.per_tensor_amax_to_scale(x.abs().max())

    weight, x = torch.randn(32, 64), spread_out(16, 64)
    inputs = nv.QuantizeTensorToNVFP4Kwargs(use_dynamic_per_tensor_scale=scales == "dynamic")
    fixed = scale_of(x / 3) if scales == "static" else None
    weight = nv.NVFP4Tensor.to_nvfp4(weight, 16, scale_of(weight), fixed, True, act_quant_kwargs=inputs)
    model = layer_with(weight)
    rounded = nv.NVFP4Tensor.to_nvfp4(x, 16, scale_of(x) if fixed is None else fixed).dequantize()
    expected = F.linear(rounded, weight.dequantize(), model.bias)
    errors = (compiled_from(model, x)(x) - expected).abs()
    assert (errors <= 1e-5 * expected.abs().amax(1, keepdim=True)).all()


def by_quanto(model, x, weights, activations=None, frozen=True, streamline=False):
    from optimum import quanto
    from optimum.quanto.library.extensions.cpp import ext

    # With its kernel in Python, quanto does not spend a minute on building one in C++.
    in_python = partial(torch.ops.quanto.unpack.default._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    ext._lib = SimpleNamespace(unpack=in_python)

    quanto.quantize(model.eval(), weights=weights, activations=activations)
    if activations:
        with torch.no_grad(), quanto.Calibration(streamline=streamline):
            model(x)
    if frozen:
        quanto.freeze(model)
    return model


@pytest.mark.parametrize(
    ("weights", "bits", "dtype"),
    [
        ("qint8", 8, torch.float32),
        ("qint4", 4.5, torch.float32),
        *(
            pytest.param(weights, bits, dtype, marks=slow)
            for weights, bits in (
                ("qint8", 8),
                ("qint4", 4.5),
                ("qint2", 2.5),
                ("qfloat8", 8),
                ("qfloat8_e5m2", 8),
            )
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
        ),
    ],
    ids=str,
)
def test_quanto_weights_match_eager_and_stay_narrow(weights, bits, dtype):
    x = torch.randn(4, 512).to(dtype)
    model = by_quanto(nn.Sequential(nn.Linear(512, 256, bias=dtype == torch.float32)).to(dtype), x, weights)
    compiled = compiled_from(model, x)
    torch.testing.assert_close(compiled(x), model(x), rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert bits_per_weight(compiled, 512 * 256) < bits + 1


def convolutional():
    layers = nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 3), nn.MaxPool2d(2), nn.Flatten()
    tail = nn.Linear(32, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 16)
    return nn.Sequential(*layers, *tail), torch.randn(4, 8, 8, 8)


class Attention(nn.Module):
    """Between its layers, some functions keep a quanto tensor quantized and others do not."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.joined, self.gate, self.out = (nn.Linear(32, 32) for _ in range(5))

    def forward(self, x):
        query, key = (f(x).view(4, 8, 2, 16).transpose(1, 2) for f in (self.query, self.key))
        mixed = (query @ key.mT / 4).softmax(-1) @ key
        y = self.joined(mixed.transpose(1, 2).reshape(4, 8, 32))
        y = self.gate(0.5 * (y / 0.1).softmax(-1)[:, 1:])
        return self.out(F.gelu(y) + y)


def attention():
    return Attention(), torch.randn(4, 8, 32)


@pytest.mark.parametrize("weights", ["qint4", pytest.param("qint8", marks=slow)])
def test_a_quanto_model_need_not_be_frozen(weights):
    model, x = convolutional()
    model = by_quanto(model, x, weights, frozen=False)
    compiled = compiled_from(model, x)
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "weights", "activations", "options"),
    [
        (convolutional, "qint8", "qint8", {}),
        (attention, "qint8", "qint8", {}),
        pytest.param(attention, "qint8", "qint8", {"streamline": True}, marks=slow),
        pytest.param(convolutional, "qint8", "qint8", {"streamline": True, "frozen": False}, marks=slow),
        pytest.param(convolutional, "qint4", "qint8", {}, marks=slow),
        pytest.param(convolutional, "qfloat8", "qfloat8", {}, marks=slow),
        pytest.param(attention, "qint8", "qfloat8", {}, marks=slow),
    ],
)
def test_quanto_activations_get_eagers_codes(network, weights, activations, options):
    model, x = network()
    model = by_quanto(model, x, weights, activations, **options)
    with torch.no_grad():
        expected = model(x).dequantize()
        compiled = compiled_from(model, x)
        assert torch.equal(model(x).dequantize(), expected)
    torch.testing.assert_close(compiled(x), expected, rtol=0, atol=1e-5)
    if network is convolutional and weights == activations == "qint8" and not options:
        assert [each.why for each in compiled.report() if not each.integer] == ["the input is not quantized"]


def test_a_write_that_quanto_would_lose_is_refused():
    x = torch.randn(4, 8)
    model = by_quanto(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)), x, "qint8", "qint8")
    assert model(x).dequantize().min() < 0
    with pytest.raises(quantir.UnsupportedError, match="`relu` writes to a quantized activation"):
        compiled_from(model, x)
