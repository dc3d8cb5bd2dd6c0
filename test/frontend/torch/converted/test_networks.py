"""Whole converted models, and what `quantir.compile` offers for any model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import quantizable
from torch.ao.nn import quantized as nnq
from torch.export import Dim

import quantir
from test.frontend.torch.converted.models import (
    PER_TENSOR,
    Calling,
    assert_same_codes,
    converted,
    converted_fx,
    integer_contractions,
    reference_fx,
)
from test.frontend.torch.eager import compiled_from

slow = pytest.mark.slow


class Functional(nn.Module):
    """`convert_fx` packs these weights into attributes of the graph, and calls the ops itself."""

    def __init__(self):
        super().__init__()
        shapes = {"filter": (8, 4, 3, 3), "matrix": (16, 8), "bias": (16,), "gain": (16,), "shift": (16,)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(0.3 * torch.randn(shape)))

    def forward(self, x):
        x = F.hardswish(F.relu(F.conv2d(x, self.filter, None, (1, 1), (1, 1), (1, 1), 1)) * 0.5 + 1.0)
        x = F.instance_norm(F.avg_pool2d(F.elu(x), 2)).flatten(2).transpose(1, 2)
        x = F.layer_norm(F.leaky_relu(F.linear(x, self.matrix, self.bias)), [16], self.gain, self.shift)
        x = torch.matmul(x, x.transpose(1, 2)).view(x.size(0), -1)
        return torch.cat([x, F.dropout(x, 0.1, self.training)], 1)


@slow
@pytest.mark.parametrize("convert", [converted_fx, reference_fx])
def test_a_graph_of_functional_layers(convert):
    x = torch.randn(2, 4, 8, 8)
    assert (
        integer_contractions(assert_same_codes(convert(Functional(), x, qconfig=PER_TENSOR), x)) == [True] * 3
    )


@slow
@pytest.mark.parametrize("convert", [converted_fx, reference_fx])
def test_the_parameters_of_a_single_channel_stay_tensors(convert):
    class Score(nn.Linear):
        pass  # A class of the user's own is traced into functions.

    x = torch.randn(64, 8)
    assert integer_contractions(assert_same_codes(convert(Score(8, 1), x), x)) == [True]


@slow
@pytest.mark.parametrize("qconfig", [ao.default_dynamic_qconfig, ao.float16_dynamic_qconfig])
def test_a_dynamically_quantized_graph(qconfig):
    class Head(Functional):
        def forward(self, x):
            return F.relu(F.linear(x, self.matrix, self.bias))

    x = torch.randn(4, 8)
    assert_same_codes(converted_fx(Head(), x, qconfig=qconfig), x)


def test_dynamic_parameters_are_chosen_as_in_eager_mode():
    """For a symmetric range the zero point is a tie, and a tiny range has a scale of its own."""
    model = ao.quantize_dynamic(nn.Sequential(nn.Linear(256, 8, bias=False)).eval())
    compiled, halves = compiled_from(model, torch.zeros(1, 256)), torch.arange(-63, 193.0)[None] / 2
    inputs = [
        *torch.randn(20, 1, 256),
        torch.randn(1, 256).clamp(-1, 1),
        F.hardtanh(9 * torch.randn(1, 256), -6, 6),
    ]
    for x in (*inputs, halves.clamp(-31, 96), halves.clamp(-30, 97), 1e-4 * halves / 96, 0 * halves):
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-5, atol=1e-8)


@slow
@pytest.mark.parametrize("convert", [converted, converted_fx])
def test_the_batch_and_the_image_may_have_any_size(convert):
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(2),
        nn.Hardswish(),
        nn.Upsample(scale_factor=2),
    )
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8))
    model = convert(net, x := torch.randn(2, 3, 12, 12), qconfig=PER_TENSOR)
    sizes = dict.fromkeys([0, 2, 3], Dim.DYNAMIC)
    shapes = {"x" if convert is converted else "input": sizes}
    compiled = compiled_from(model, x, dynamic_shapes=shapes)
    for each in (x, torch.randn(5, 3, 9, 16)):
        assert_same_codes(model, each, compiled=compiled)


@slow
@pytest.mark.parametrize("split_gates", [False, True])
def test_a_static_lstm_takes_states_and_any_number_of_steps(split_gates):
    def forward(layer, stub, x, states):
        return layer(x, stub(states).unbind())

    layer = nn.LSTM(8, 16)
    layer.qconfig = PER_TENSOR
    layer = quantizable.LSTM.from_float(layer, split_gates=split_gates)
    model = converted(
        Calling(forward, layer, ao.QuantStub()), x := torch.randn(6, 4, 8), states := torch.randn(2, 1, 4, 16)
    )
    compiled = compiled_from(model, x, states, dynamic_shapes=({0: Dim.DYNAMIC}, (None,)))
    for steps in (1, 2, 20):
        assert_same_codes(model, torch.randn(steps, 4, 8), states, compiled=compiled)
    assert all(integer_contractions(compiled))


@slow
def test_a_dynamic_layer_in_a_branch():
    def forward(layer, x):
        return torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: 2 * x, (x,))

    model, x = ao.quantize_dynamic(Calling(forward, nn.Linear(8, 8)).eval()), torch.rand(4, 8)
    compiled = compiled_from(model, x)
    torch.testing.assert_close((compiled(x), compiled(-x)), (model.layers[0](x), -2 * x))


def test_the_model_is_not_changed_and_the_cache_tells_weights_apart():
    x = torch.randn(4, 8)
    for _ in range(2):
        model = converted(nn.Linear(8, 8), x)
        model.model.scale, model.model.zero_point = 0.02, 128
        expected = model(x)
        assert_same_codes(model, x, compiled=quantir.compile(model, (x,)))
        assert torch.equal(model(x), expected)


def test_a_subclass_and_a_hook_take_part():
    class Doubled(nnq.Quantize):
        def forward(self, x):
            return super().forward(2 * x)

    model = nn.Sequential(Doubled(0.05, 100, torch.quint8), nnq.DeQuantize())
    model[0].register_forward_hook(lambda _module, _inputs, result: result.relu())
    assert_same_codes(model, torch.randn(64), share=0)
