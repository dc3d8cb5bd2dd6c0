"""Models that cannot be imported get an error that says why, and no model is changed by trying."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import quantir
from e2e_tests.builders import I8, I32, Fn, dqc, fq, ints, pow2, randn, zeros
from test.frontend.torch.eager import import_torch


def _custom_op(name):
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    op = torch.library.custom_op(f"refusals::{name}", copy, mutates_args=())
    op.register_fake(copy)
    return op


fold, spindle = map(_custom_op, ("fold", "spindle"))


class Unsupported(nn.Module):
    def forward(self, x):
        y = fold(x) + 1
        z = spindle(y[y > 0]).abs()
        return [fold(z).sum(), fold(y), fold(x), fold(-x)], torch.poisson(z)


def test_every_unsupported_op_is_listed_at_once_with_its_count_and_line():
    with pytest.raises(quantir.UnsupportedError) as caught:
        import_torch(Unsupported(), (randn(4),))
    lines, first = str(caught.value).splitlines(), inspect.getsourcelines(Unsupported.forward)[1]
    assert "3 ops" in lines[0] and "      and 2 more" in lines
    for op, count, offset in (
        ("refusals.fold", "5 nodes", 1),
        ("refusals.spindle", "1 node", 2),
        ("aten.poisson", "1 node", 3),
    ):
        (at,) = (i for i, line in enumerate(lines) if line.startswith(f"  {op}.default ({count}): "))
        assert lines[at + 1].endswith(f"{__file__}:{first + offset}")
    assert "aten.add" not in str(caught.value)


def test_an_unsupported_op_that_no_result_needs_is_ignored():
    model = Fn(lambda m, x: (fold(x), x + 1)[1])
    assert "fold" not in str(import_torch(model, (randn(4),)).module)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(ao.FakeQuantize()), r"`0`.*disable_observer"),
        (lambda: ao.FusedMovingAvgObsFakeQuantize(), "disable_observer"),
        (lambda: _LearnableFakeQuantize(ao.MinMaxObserver), "enable_param_learning"),
        (lambda: nn.Sequential(ao.HistogramObserver()), "convert"),
        (lambda: torch.export.export(ao.FusedMovingAvgObsFakeQuantize(), (randn(2, 4),)), "disable_observer"),
        (lambda: Fn(lambda m, x: x if x.sum() > 0 else -x), r"test_refusals\.py:\d+.*torch\.cond"),
    ],
)
def test_what_is_not_supported_says_what_to_do(make, message):
    with pytest.raises(quantir.UnsupportedError, match=message):
        import_torch(make(), (randn(2, 4),))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(5, 2), "cannot trace"),
        (nn.Linear(4, 2, device="meta"), "meta"),
        (Fn(lambda m, x: fq(x, 0.5, 300)), "outside the quantized range"),
        (
            Fn(lambda m, x: x + dqc(m.w, m.s, m.z, 0), w=ints(I8, 2, 4), s=pow2(3), z=zeros(3)),
            "needs 2 scales",
        ),
        (
            Fn(
                lambda m, x: torch.fake_quantize_per_channel_affine(x, m.s, m.z, 5, 0, 9),
                s=pow2(2),
                z=zeros(2).to(I32),
            ),
            "axis",
        ),
    ],
)
def test_a_model_that_eager_mode_refuses_is_invalid(model, message):
    with pytest.raises(quantir.InvalidModelError, match=message):
        import_torch(model, (randn(2, 4),))


def test_a_module_needs_examples():
    with pytest.raises(quantir.UsageError, match="example inputs"):
        import_torch(nn.Linear(2, 2))


def test_a_damaged_file_is_invalid(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"PK not an archive")
    with pytest.raises(quantir.InvalidModelError, match=r"torch\.export\.save"):
        import_torch(tmp_path / "model.pt2")


def _structure(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


def test_the_users_model_and_examples_are_left_alone():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    learnable = _LearnableFakeQuantize(ao.MinMaxObserver, scale=-1.0).enable_param_learning()
    frozen = ao.FakeQuantize().apply(ao.disable_observer)
    model = nn.Sequential(frozen, learnable, nn.Linear(4, 4), Fn(lambda m, x: setattr(m, "seen", x) or x))
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    x, weight, structure = randn(2, 4), model[2].weight, _structure(model)
    state = copy.deepcopy(model[:2].state_dict())

    import_torch(model, (x,))

    assert _structure(model) == structure
    assert model[2].weight is weight
    assert model.training
    assert torch.equal(x, randn(2, 4))
    torch.testing.assert_close(model[:2].state_dict(), state, rtol=0, atol=0)
