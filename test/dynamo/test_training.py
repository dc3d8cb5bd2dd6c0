"""torch.compile under autograd: Quantir's fake quantization gives eager mode's values and gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close

from e2e_tests.builders import I8, Fn, aten, dq, fq, ints, near_halves, pow2, randn
from quantir.dynamo import kernels

EXACT = {"rtol": 0, "atol": 0}
ZEROS = torch.tensor([0, 1, -3], dtype=torch.int32)


@pytest.fixture
def ran(monkeypatch):
    """The names of the compiled kernels that run."""
    names, run = set(), kernels.run

    def recording(options, function, *rest):
        names.add(function.__name__)
        return run(options, function, *rest)

    monkeypatch.setattr(kernels, "run", recording)
    return names


def values_and_gradients(function, *inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, randn(*result.shape, seed=9).to(result.dtype))


IMAGE = near_halves(0.037).reshape(4, 3, 6, 10)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: fq(x, 0.037, 3, -100, 100).relu_(), IMAGE),
        (lambda x: fq(x, torch.tensor([0.037]), ZEROS[1:2], -100, 100), IMAGE.permute(3, 0, 2, 1)),
        (lambda x: fq(x, 0.037, 3, -100, 100), torch.tensor(1.3)),
        (lambda x: fq(x, 0.037, 3, -100, 100), IMAGE.bfloat16()),
        (
            lambda x: torch.mul(
                *aten.fake_quantize_per_tensor_affine_cachemask.default(x, 0.037, 0, -100, 100)
            ),
            IMAGE,
        ),
        (
            lambda x: torch.fake_quantize_per_channel_affine(
                x, pow2(3, -5), ZEROS, axis=1, quant_min=-8, quant_max=7
            ),
            IMAGE.to(memory_format=torch.channels_last),
        ),
    ],
)
def test_values_and_gradients_are_exact(function, x, ran):
    torch._dynamo.reset()
    ours = values_and_gradients(torch.compile(function, backend="quantir"), x)
    theirs = values_and_gradients(function, x)
    assert_close(ours, theirs, **EXACT)
    assert ours[0].stride() == theirs[0].stride()
    assert ran == {"fake_quantize", "straight_through"}


@pytest.mark.parametrize("axis", [None, 1])
def test_learnable_parameters(axis, compile, ran):
    def function(x, scale, zero_point):
        if axis is None:
            return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, -50, 50, 0.3)
        return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, axis, -50, 50, 0.3)

    count = 1 if axis is None else 3
    inputs = IMAGE, torch.tensor([0.037, 0.25, 0.01])[:count], torch.tensor([3.4, -60.0, 0.5])[:count]
    (value, gradients), (expected, wanted) = (
        values_and_gradients(f, *inputs) for f in (compile(function), function)
    )
    assert_close((value, gradients[0]), (expected, wanted[0]), **EXACT)
    assert_close(gradients[1:], wanted[1:])
    assert ran == {"fake_quantize", "learnable_gradients"}


def test_any_size_runs_on_one_pair_of_kernels(compile, builds):
    def function(x):
        return fq(x, 0.01, 0, -100, 100) * x

    compiled = compile(function)
    for shape in ((3, 4), (1,), (5, 4), (0, 4)):
        assert_close(*(values_and_gradients(f, randn(*shape)) for f in (compiled, function)), **EXACT)
    assert len(builds) == 2

    x = randn(9).requires_grad_()
    first = [torch.autograd.grad(f(x).sum(), x, create_graph=True)[0] for f in (compiled, function)]
    assert_close(*(torch.autograd.grad(gradient.sum(), x) for gradient in first), **EXACT)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("fused", [True, False])
def test_training_with_live_observers_follows_eager_mode(fused, compile, ran, builds):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version=int(fused))
    model = quantization.prepare_qat(model)
    eager = copy.deepcopy(model)
    compiled = compile(model)
    for owner, forward in ((model, compiled), (eager, eager)):
        optimizer = torch.optim.SGD(owner.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            forward(randn(8, 6, seed=step)).square().mean().backward()
            optimizer.step()
    assert_close(dict(model.state_dict()), dict(eager.state_dict()), **EXACT)
    assert ran == {"fake_quantize", "straight_through"}

    for owner in (model, eager):
        owner.eval().apply(quantization.disable_observer)
    with torch.no_grad():
        assert_close(compiled(randn(8, 6)), eager(randn(8, 6)))
    if fused:  # The flags of the other kind break the graph, so no product sees its quantizers.
        assert [contraction.integer for contraction in builds[-1].report().contractions] == [True, True]


def test_a_converted_model_that_needs_gradients_gets_a_warning(compile):
    model, x = Fn(lambda m, x: x @ dq(m.w, 0.5, 0), w=ints(I8, 4, 2)), randn(3, 4).requires_grad_()
    with pytest.warns(UserWarning, match="under torch.no_grad"):
        assert_close(compile(model)(x), model(x))
