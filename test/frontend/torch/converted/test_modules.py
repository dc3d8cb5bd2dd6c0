"""Every quantized module of `torch.ao` gives eager mode's codes, and its contractions run on integers."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import intrinsic as nni
from torch.ao.nn import quantized as nnq
from torch.ao.nn.intrinsic.quantized import dynamic as nniqd
from torch.ao.nn.quantized import dynamic as nnqd
from torch.ao.nn.quantized import reference as nnqr
from torch.ao.nn.sparse import quantized as sparse
from torch.ao.quantization.backend_config import get_onednn_backend_config

import quantir
from test.frontend.torch.converted.models import (
    PER_CHANNEL,
    PER_TENSOR,
    Branches,
    Calling,
    assert_same_codes,
    converted,
    converted_fx,
    integer_contractions,
    reference_fx,
)
from test.frontend.torch.eager import compiled_from

slow = pytest.mark.slow
RANKS = (1, 2, 3)
MODELS = {}


def model(contractions=(), *, marks=slow, **options):
    """Register a function that gives a model and its inputs. `contractions` says which are integer."""

    def register(build):
        MODELS[build.__name__] = pytest.param(
            build, list(contractions), options, marks=marks, id=build.__name__
        )
        return build

    return register


def image(rank=2):
    return torch.randn(2, 8, *[6] * rank)


def trained(layer):
    """With parameters and statistics that are not the identity."""
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return layer


def with_rank(rank, layer):
    """For the input of two spatial axes."""
    return nn.Sequential({1: nn.Flatten(2), 2: nn.Identity(), 3: nn.Unflatten(2, (2, 3))}[rank], layer)


def convolutions(kind="Conv", **options):
    layers = {rank: getattr(nn, f"{kind}{rank}d")(8, 6, 2, **options) for rank in RANKS}
    return {f"{kind}{rank}": with_rank(rank, layer) for rank, layer in layers.items()}


@model(marks=(), share=0)
def activations():
    layers = [nn.LeakyReLU(0.1), nn.ELU(0.7), nn.GELU(), nn.Threshold(0.3, -1.0), nn.Hardswish(), nn.ReLU6()]
    layers.append(nn.MaxPool2d(2))
    x = 2 * torch.randn(2, 8, 8, 8)
    result = converted(Branches(**{type(each).__name__: each for each in layers}, dropout=nn.Dropout()), x)
    result.model.layers.update({"sigmoid": nnq.Sigmoid(0.005, 3), "softmax": nnq.Softmax(1, 1 / 256, 0)})
    return result, x


@model(marks=())
def norms():
    layers = {"layer": trained(nn.LayerNorm([6, 6])), "group": trained(nn.GroupNorm(2, 8))}
    layers["plain"] = nn.InstanceNorm2d(8)
    for rank in RANKS:
        layers[f"instance{rank}"] = with_rank(
            rank, trained(getattr(nn, f"InstanceNorm{rank}d")(8, affine=True))
        )
    for rank in (2, 3):
        norm, fused = getattr(nn, f"BatchNorm{rank}d"), getattr(nni, f"BNReLU{rank}d")
        layers[f"batch{rank}"] = with_rank(rank, trained(norm(8)))
        layers[f"rectified{rank}"] = with_rank(rank, fused(trained(norm(8)), nn.ReLU()))
    return converted(Branches(**layers), x := image()), x


@model([True], marks=())
def functionals():
    def forward(shift, shrink, gate, add, rectified, cat, matmul, x):
        swish = gate.mul(x, shrink.mul_scalar(F.relu6(shift.add_scalar(x, 3.0)), 1 / 6))
        sums = add.add(x, swish), rectified.add_relu(x, shrink.mul_scalar(swish, -0.7))
        return swish, *sums, cat.cat([x, swish], 1), matmul.matmul(x, swish), shift.add_scalar(x, -20.0)

    x = 2 * image()
    return converted(Calling(forward, *(nnq.FloatFunctional() for _ in range(7))), x), x


@model([True] * 11)
def static_layers():
    layers = convolutions(stride=2, padding=1) | {"linear": nn.Linear(6, 16, bias=False)}
    layers["rectified"] = nni.LinearReLU(nn.Linear(6, 16), nn.ReLU())
    for rank in RANKS:
        convolution = getattr(nn, f"Conv{rank}d")
        fused = getattr(nni, f"ConvReLU{rank}d")(convolution(8, 8, 2, groups=2), nn.ReLU())
        layers[f"rectified{rank}"] = with_rank(rank, fused)
    layers["dilated"] = nn.Conv2d(8, 4, (3, 2), (2, 1), (0, 2), (1, 2))
    for rank in (1, 2):
        reflected = getattr(nn, f"Conv{rank}d")(8, 8, 3, padding=1, padding_mode="reflect")
        layers[f"reflected{rank}"] = with_rank(rank, reflected)
    return converted(Branches(**layers), x := image(), qconfig=PER_CHANNEL), x


@model([True] * 4)
def transposed_convolutions():
    """On some CPUs the `x86` engine takes oneDNN's kernel, whose sums are wrong."""
    torch.backends.quantized.engine = "fbgemm"
    layers = convolutions("ConvTranspose", stride=2, output_padding=1)
    layers["grouped"] = nn.ConvTranspose2d(8, 4, 3, padding=1, groups=2)
    return converted(Branches(**layers), x := image()), x


@model([True] * 3, share=0)
def qnnpack_layers():
    """This engine rounds each bias."""
    torch.backends.quantized.engine = "qnnpack"
    layers = Branches(a=nn.Conv2d(8, 8, 1), b=nn.Linear(6, 64), c=with_rank(1, nn.ConvTranspose1d(8, 8, 2)))
    return converted(layers, x := image()), x


class _Fusable(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaky = nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(0.2))
        self.squashed = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.first, self.second, self.relu = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.ReLU()

    def forward(self, x, y):
        return self.leaky(x), self.squashed(x), self.first(x) + y, self.relu(self.second(y) + x)


@model([True] * 4)
def onednn_fusions():
    torch.backends.quantized.engine = "onednn"
    inputs, config = (image(), image()), get_onednn_backend_config()
    return converted_fx(_Fusable(), *inputs, qconfig=PER_TENSOR, backend_config=config), *inputs


def _attention(x, *masks, **options):
    def forward(layer, x, *masks):
        return layer(x, x, x, **dict(zip(("attn_mask", "key_padding_mask"), masks, strict=False)))

    return converted(Calling(forward, nn.MultiheadAttention(16, 2, **options)), x, *masks), x, *masks


@model([True] * 4 + [False, True], marks=())
def attention():
    return _attention(torch.randn(2, 5, 16), batch_first=True)


@model([True] * 4 + [False, True])
def masked_attention_with_extra_keys():
    masks = torch.ones(5, 5).triu(1).bool(), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    return _attention(torch.randn(5, 2, 16), *masks, add_bias_kv=True, add_zero_attn=True)


@model([True] * 3, marks=())
def static_lstm():
    x = torch.randn(6, 4, 8)
    return converted(nn.Sequential(nn.LSTM(8, 16)), x), x


@model([True] * 12)
def static_lstm_of_two_layers_and_directions():
    x = torch.randn(4, 2, 8)
    return converted(nn.Sequential(nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True)), x), x


class _TwoSteps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x[1], self.cell(x[0]))


def _recurrent_layers():
    layers = {"lstm": nn.LSTM(8, 16), "gru": nn.GRU(8, 16)}
    cells = {"lstm": nn.LSTMCell(8, 16), "gru": nn.GRUCell(8, 16), "tanh": nn.RNNCell(8, 16)}
    cells["relu"] = nn.RNNCell(8, 16, nonlinearity="relu")
    return Branches(**layers, **{f"{name}_cell": _TwoSteps(cell) for name, cell in cells.items()})


@model([True] * 2, marks=())
def dynamic_lstm():
    return ao.quantize_dynamic(nn.Sequential(nn.LSTM(8, 16)).eval()), torch.randn(4, 2, 8)


@model([True] * 16)
def dynamic_recurrent_layers():
    return ao.quantize_dynamic(_recurrent_layers().eval()), torch.randn(4, 2, 8)


@model([False] * 16)
def float16_recurrent_layers():
    return ao.quantize_dynamic(_recurrent_layers().eval(), dtype=torch.float16), torch.randn(4, 2, 8)


@model([True, True, False, False])
def dynamic_linear_layers():
    layers = {}
    for name, qconfig in (("int8", ao.per_channel_dynamic_qconfig), ("float16", ao.float16_dynamic_qconfig)):
        plain, fused = nn.Linear(6, 16), nni.LinearReLU(nn.Linear(6, 16), nn.ReLU())
        plain.qconfig = fused.qconfig = fused[0].qconfig = qconfig
        layers |= {name: nnqd.Linear.from_float(plain), f"{name}_relu": nniqd.LinearReLU.from_float(fused)}
    return Branches(**layers), image()


@model([True] * 6)
def dynamic_convolutions():
    torch.backends.quantized.engine = "fbgemm"  # For the transposed ones, as above.
    layers = Branches(**convolutions(), **convolutions("ConvTranspose"))
    mapping = {type(each[1]): getattr(nnqd, type(each[1]).__name__) for each in layers.layers.values()}
    return ao.quantize_dynamic(layers.eval(), set(mapping), mapping=mapping), image()


def _sparse(cls):
    weight = torch.quantize_per_tensor(torch.randn(8, 16) * (torch.rand(8, 1) > 0.5), 0.05, 0, torch.qint8)
    layer = cls(16, 8, 1, 4)
    layer.set_weight_bias(weight, torch.randn(8), 1, 4)
    layer.scale, layer.zero_point = 0.11, 120
    return layer


@model([True])
def sparse_linear():
    torch.backends.quantized.engine = "fbgemm"
    layers = nnq.Quantize(0.06, 60, torch.quint8), _sparse(sparse.Linear), nnq.DeQuantize()
    return nn.Sequential(*layers), torch.randn(32, 16)


@model([True])
def sparse_dynamic_linear():
    torch.backends.quantized.engine = "qnnpack"
    return _sparse(sparse.dynamic.Linear), torch.randn(32, 16)


@model([True] * 2, marks=())
def reference_network():
    layers = nn.Conv2d(8, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 64)
    return reference_fx(nn.Sequential(*layers), x := image()), x


@model([True] * 6)
def reference_convolutions():
    layers = Branches(**convolutions(), **convolutions("ConvTranspose"))
    return reference_fx(layers, x := image(), qconfig=PER_TENSOR), x


@model([True] * 10 + [False] * 6)
def reference_recurrent_layers():
    """These do not quantize their hidden states."""
    x = torch.randn(4, 2, 8)
    return reference_fx(_recurrent_layers(), x, qconfig=ao.default_dynamic_qconfig), x


@model([True])
def reference_dynamic_linear():
    return reference_fx(nn.Sequential(nn.Linear(6, 16)), x := image(), qconfig=ao.default_dynamic_qconfig), x


@model([False])
def reference_float16_linear():
    return reference_fx(nn.Sequential(nn.Linear(6, 16)), x := image(), qconfig=ao.float16_dynamic_qconfig), x


def _tables():
    return Branches(rows=nn.Embedding(20, 16), bags=nn.EmbeddingBag(20, 16, mode="sum"))


@model()
def embeddings():
    rows = torch.randint(20, (3, 4))
    return converted_fx(_tables(), rows, qconfig=ao.float_qparams_weight_only_qconfig), rows


@model()
def reference_embeddings():
    rows = torch.randint(20, (3, 4))
    return reference_fx(_tables(), rows, qconfig=ao.float_qparams_weight_only_qconfig), rows


@model()
def reference_embeddings_of_four_bits():
    rows = torch.randint(20, (3, 4))
    return reference_fx(_tables(), rows, qconfig=ao.float_qparams_weight_only_qconfig_4bit), rows


@pytest.mark.parametrize(("build", "contractions", "options"), MODELS.values())
def test_a_module_gives_eager_codes(build, contractions, options):
    compiled = assert_same_codes(*build(), **options)
    assert sorted(integer_contractions(compiled)) == sorted(contractions)


def test_prelu_applies_each_channels_quantized_slope():
    """The formula is the reference. Eager mode's kernel multiplies positive inputs by a saturated 1."""
    layer = nn.PReLU(8)
    layer.weight.data = torch.linspace(0.05, 0.9, 8)
    model = converted(layer, x := image())
    prelu = model.model
    real = F.prelu(model.quantize(x).dequantize(), prelu.weight.dequantize())
    expected = torch.fake_quantize_per_tensor_affine(real, prelu.scale, prelu.zero_point, 0, 255)
    assert torch.equal(compiled_from(model, x)(x), expected)


@pytest.mark.parametrize("engine", ["fbgemm", "onednn", "qnnpack"])
def test_a_transposed_convolution_whose_weight_pytorch_cannot_unpack(engine):
    """With FBGEMM or oneDNN, eager mode may itself be wrong, so the formula is the reference."""
    torch.backends.quantized.engine = engine
    weight, bias = torch.quantize_per_tensor(torch.randn(8, 16, 2, 2), 2**-5, 0, torch.qint8), torch.ones(16)
    first, layer = nnq.Quantize(2**-4, 60, torch.quint8), nnq.ConvTranspose2d(8, 16, 2, stride=2)
    layer.set_weight_bias(weight, bias)
    layer.scale, layer.zero_point = 2**-3, 128
    torch.backends.quantized.engine = "x86"  # The engine that packed the weight counts, not the current one.
    real = F.conv_transpose2d(first(x := image()).dequantize(), weight.dequantize(), bias, stride=2)
    actual = compiled_from(nn.Sequential(first, layer, nnq.DeQuantize()), x)(x)
    assert torch.equal(actual, torch.fake_quantize_per_tensor_affine(real, 2**-3, 128, 0, 255))


def test_a_weight_that_pytorch_will_not_unpack_is_refused():
    torch.backends.quantized.engine = "qnnpack"
    with pytest.raises(quantir.UnsupportedError, match=r"cannot unpack .* of the quantized Conv3d"):
        compiled_from(converted(nn.Conv3d(8, 8, 1), x := image(3)), x)


NAMESPACES = "quantized quantized.dynamic quantized.reference intrinsic.quantized intrinsic.quantized.dynamic"
NAMESPACES += " sparse.quantized sparse.quantized.dynamic quantizable"


@slow
def test_every_module_of_torch_ao_is_in_a_model():
    engine, seen = torch.backends.quantized.engine, {nnq.PReLU}
    for case in MODELS.values():
        seen |= {cls for module in case.values[0]()[0].modules() for cls in type(module).__mro__}
        torch.backends.quantized.engine = engine
    namespaces = (importlib.import_module(f"torch.ao.nn.{name}") for name in NAMESPACES.split())
    classes = {
        each for namespace in namespaces for each in vars(namespace).values() if isinstance(each, type)
    }
    assert nnqr.GRUCell in classes
    assert classes - seen == {nnq.FloatFunctional, nnq.FXFloatFunctional}  # Conversion replaces these.
