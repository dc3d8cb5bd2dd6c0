"""A weight that an index picks from a constant stack at run time is packed and multiplied as any other."""

import numpy as np
import pytest
import torch
from torch import nn

import quantir
from e2e_tests.configs.checked_memory import checked_memory
from quantir.api.lowering import emit
from quantir.arithmetic.formats import FORMATS
from quantir.frontend.huggingface.activations import InputQuantizer
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.huggingface.weights import NarrowWeight
from test.weight_formats import random_weight

SHAPE, LAYERS = (104, 256), 3

INPUTS = {
    "float": None,
    "static": InputQuantizer("int8", scale=0.02, zero_point=-120),
    "per token": InputQuantizer("int8"),
    "groups": InputQuantizer("int8", group_size=32),
}


def trained(seed):
    """Codes that cluster round zero, with a few outliers."""
    generator = torch.Generator().manual_seed(seed)
    codes = (torch.randn(SHAPE, generator=generator) * 30).round().clamp(-127, 127).to(torch.int8)
    return NarrowWeight(codes, torch.rand(SHAPE[0], 1, generator=generator) / 100)


def layer_of(kind, inputs, seed):
    if kind in ("float32", "bfloat16"):
        weight = NarrowWeight(
            torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).to(getattr(torch, kind))
        )
    else:
        weight = trained(seed) if kind == "trained" else random_weight(FORMATS[kind], SHAPE, seed)[0]
    return QuantizedLinear(weight, None, INPUTS[inputs])


def scan(step, x, stacks):
    """The stacked results of `step` on each row. This is the op itself, which needs no Dynamo."""

    def body(count, *operands):
        return [count + 1, step(operands[-1], *operands[:-1])]

    return torch.ops.higher_order.scan(body, [torch.zeros(())], stacks, (x,))[1]


class Stacked(nn.Module):
    """Layers of one kind, as a stack of each of their tensors."""

    def __init__(self, layers, shape=(-1,)):
        super().__init__()
        self.layer, states = [layers[0]], [layer.state_dict() for layer in layers]
        self.names = list(states[0])
        for number, name in enumerate(self.names):
            self.register_buffer(f"stack{number}", torch.stack([x[name] for x in states]).unflatten(0, shape))

    def call(self, rows, x):
        return torch.func.functional_call(self.layer[0], dict(zip(self.names, rows, strict=True)), x)

    def forward(self, x):
        return scan(lambda x, *rows: self.call(rows, x), x, list(self.buffers()))


class Routed(Stacked):
    """The data picks one of each layer's experts."""

    def __init__(self, layers, shape, pick):
        super().__init__(layers, shape)
        self.pick = pick

    def forward(self, x, experts):
        def step(x, chosen, *rows):
            return self.call([self.pick(row, chosen) for row in rows], x)

        return scan(step, x, [experts, *self.buffers()])


def activations(rows):
    return torch.randn(rows, SHAPE[1], generator=torch.Generator().manual_seed(0)).relu()


def kernels(compiled):
    return [each.kernel for each in compiled.report()]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


@pytest.mark.parametrize(
    ("kind", "inputs", "rows"),
    [
        ("Q4_0", "groups", 1),
        ("Q4_K", "float", 1),
        ("trained", "static", 7),
        ("trained", "per token", 1),
        ("bfloat16", "float", 7),
        *(
            pytest.param(kind, inputs, rows, marks=pytest.mark.slow)
            for kind in ("float32", "GPTQ", "Q6_K", "Q8_0", "NF4, nested", "IQ4_XS", "MXFP4", "Block FP8")
            for inputs, rows in (("float", 1), ("groups", 7))
        ),
    ],
)
def test_a_stack_gets_the_kernels_of_a_plain_weight(kind, inputs, rows):
    layers, x = [layer_of(kind, inputs, seed) for seed in range(LAYERS)], activations(rows)
    plain, stacked = (quantir.compile(each, (x,), cache=False) for each in (layers[0], Stacked(layers)))
    assert_close(stacked(x), torch.stack([layer(x) for layer in layers]))
    assert kernels(stacked) == kernels(plain)
    assert stacked.program.weights.size <= 1.05 * LAYERS * plain.program.weights.size


def by_slice(stack, number):
    at = number.item()
    torch._check(at >= 0)
    return stack.narrow(0, at, 1)[0]


def by_gather(stack, number):
    return stack.index_select(0, number[None])[0]


@pytest.mark.parametrize(
    ("inputs", "pick"), [("float", by_gather), ("groups", by_gather), ("groups", by_slice)]
)
def test_the_data_picks_from_the_stack_of_each_layer(inputs, pick):
    layers, x = [layer_of("Q4_0", inputs, seed) for seed in range(6)], activations(1)
    compiled = quantir.compile(Routed(layers, (2, 3), pick), (x, torch.tensor([0, 0])), cache=False)
    for first, second in ((2, 0), (1, 2)):
        wanted = torch.stack([layers[first](x), layers[3 + second](x)])
        assert_close(compiled(x, torch.tensor([first, second])), wanted)
    plain = quantir.compile(layers[0], (x,), cache=False)
    assert kernels(compiled) == kernels(plain)
    assert compiled.program.weights.size <= 1.05 * 6 * plain.program.weights.size
    with pytest.raises(quantir.InputError):
        compiled(x, torch.tensor([0, 3]))


def test_a_function_of_a_row_is_computed_for_the_whole_stack():
    class Decay(nn.Module):
        def __init__(self):
            super().__init__()
            self.logs = nn.Parameter(torch.randn(LAYERS, 40))

        def forward(self, x):
            return scan(lambda x, log: x * -torch.exp(1 + log), x, [self.logs])

    model, x = Decay().requires_grad_(False), torch.randn(40)
    assert "exp" not in emit(model, (x,), form="loops")
    assert_close(quantir.compile(model, (x,), cache=False)(x), model(x))


def test_triton_packs_a_stack(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    layers, x = [layer_of("Q4_0", "float", seed) for seed in range(2)], activations(1)
    compiled = quantir.compile(Stacked(layers), (x,), backend="triton", target="sm_90", cache=False)
    with checked_memory():
        assert_close(compiled(x), torch.stack([layer(x) for layer in layers]))
    assert compiled.program.weights.size < 2 * np.prod(SHAPE) * 0.7
