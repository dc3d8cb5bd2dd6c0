"""torch.compile without gradients: whole graphs on integer kernels, with weights that never go stale."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import quantir
from e2e_tests.builders import fq, randn
from e2e_tests.cases.stock_quantizers import pt2e_static_conv_net, torchao_int8_weight_only
from quantir.dynamo import inference
from quantir.dynamo.weights import Snapshot

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Layer(nn.Module):
    """Its scales are powers of two, so eager mode's sums are exact."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 16))

    def forward(self, x):
        return nn.functional.linear(fq(x, 2.0**-5), fq(self.weight, 2.0**-5))


def integer(compiled):
    return [contraction.integer for contraction in compiled.report().contractions]


def test_each_change_to_a_weight_is_compiled_in_once(compile, builds):
    model, x = Layer(), randn(4, 16)
    compiled = compile(model)
    changes = [
        lambda: None,
        lambda: model.weight.mul_(0.5),
        lambda: model.weight.data[-1, -1].add_(1),
        lambda: model.weight.detach().numpy().fill(0.25),
        lambda: setattr(model.weight, "data", randn(8, 16, seed=1)),
        lambda: setattr(model, "weight", nn.Parameter(randn(8, 16, seed=2))),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        for _ in range(2):
            assert_close(compiled(x), model(x), **EXACT)
        assert len(builds) == count and integer(builds[-1]) == [True]
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    compiled(x)
    assert len(builds) == len(changes)


def test_modules_that_share_a_graph_keep_their_own_weights(compile, builds):
    run, x, first, second = compile(lambda model, x: model(x)), randn(4, 16), Layer(), Layer()
    for model in (first, second, first, second):
        assert_close(run(model, x), model(x), **EXACT)
    assert len(builds) == 2

    forgotten = weakref.ref(builds.pop())
    del model, second
    run(Layer(), x)
    gc.collect()
    assert forgotten() is None


def test_a_weight_that_never_rests_becomes_an_input(compile, builds, monkeypatch):
    monkeypatch.setattr(inference, "RESTLESS_CALLS", 2)
    model, x = Layer(), randn(4, 16)
    compiled = compile(model)
    for _ in range(6):
        model.weight.add_(0.1)
        assert_close(compiled(x), model(x), **EXACT)
    assert [len(build.signature.inputs) for build in builds] == [1, 1, 2]


def test_snapshots():
    weight = torch.tensor([[1.0, torch.nan, 0.0], [2.0, 3.0, 4.0]]).t()[::2]
    exact, trusting = (Snapshot(weight, trust_version=trust) for trust in (False, True))
    assert exact.matches(weight)
    weight.data[1, 0] = -0.0
    assert not exact.matches(weight) and trusting.matches(weight)
    weight.add_(1)
    assert not trusting.matches(weight)
    with torch.inference_mode():
        weight = torch.full((2,), torch.nan)
        trusting = Snapshot(weight, trust_version=True)
        assert trusting.matches(weight) and not trusting.matches(weight.fill_(1))


def test_dynamic_sizes_are_compiled_once(compile, builds):
    model = Layer()

    def function(x, y):
        return model(x).flatten(0, 1) + y.sum(0).view(-1, 1), x.shape[0] * 2

    compiled = compile(function, dynamic=True)
    for batch, length in ((3, 5), (7, 2), (2, 33)):
        x, y = randn(batch, length, 16), randn(4, batch * length).round()
        assert_close(compiled(x, y), function(x, y), **EXACT)
    assert [integer(build) for build in builds] == [[True]]


def test_numbers_may_vary(compile):
    def function(x, shift, factor):
        return (fq(x, 0.25) + shift) * factor

    compiled, x = compile(function, dynamic=True), randn(5)
    for shift, factor in ((3, 0.5), (9, 2.0), (-4, 2.0), (2, 0.25)):
        assert_close(compiled(x, shift, factor), function(x, shift, factor), **EXACT)


def test_writes_aliases_and_strides_are_eager_modes(compile, builds):
    class Counting(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, image):
            self.calls += 1
            return (
                super().forward(x.mul_(2)) + self.calls,
                x[0],
                image + 1,
                image.permute(0, 2, 3, 1).view(-1) * 2,
            )

    model = Counting()
    compiled, eager = compile(model), copy.deepcopy(model)
    ours, theirs, image = randn(4, 16), randn(4, 16), randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for _ in range(3):
        results = compiled(ours, image)
        assert_close(results, eager(theirs, image), check_stride=True, **EXACT)
    assert torch.equal(ours, theirs) and results[1].data_ptr() == ours.data_ptr()
    assert model.calls == 3 and len(builds) == 1


@pytest.mark.parametrize(
    ("case", "kinds"), [(pt2e_static_conv_net, [True, True]), (torchao_int8_weight_only, [False])]
)
def test_what_the_stock_quantizers_make(case, kinds, compile, builds):
    example = case.example()
    compiled = compile(example.model, fullgraph=True)
    for _ in range(2):
        assert_close(compiled(*example.args), example.model(*example.args))
    assert [(integer(build), len(build.signature.inputs)) for build in builds] == [(kinds, 1)]


def test_an_unsupported_op_is_an_error_with_its_line(compile):
    with pytest.raises(quantir.UnsupportedError, match=r"(?s)linalg_eig.*test_inference.py"):
        compile(lambda x: torch.linalg.eigh(x)[0])(torch.eye(3))


def test_a_wrong_option_is_an_error(compile):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no option 'thread'"):
        compile(torch.relu, {"thread": 2})(randn(2))
