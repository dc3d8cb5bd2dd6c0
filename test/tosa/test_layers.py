"""Between two sets of codes, fixed point is within a step of eager PyTorch, and Arm's model has its bits."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import quantir
from e2e_tests.builders import I8, U8, Fn, dq, ints, q, randn
from e2e_tests.tosa_tools import in_iree, in_reference_model
from quantir.ir.traversal import walk
from quantir.ir.types import dtype_of
from test.tosa.tools import assert_same_bits, flat, op_counts, run_everywhere

WIDTH = 48


def sums(m, x):
    """The unquantized result of a linear layer, of about unit size, whose proven bound is 20 times that."""
    return F.linear(dq(x, 0.0173, 121), dq(m.w, 1 / 74 / WIDTH**0.5, 0), m.bias)


def heads(x):
    return x.unflatten(-1, (4, -1)).transpose(1, 2)


def attention(m, y, mask=None, **options):
    return F.scaled_dot_product_attention(
        heads(y * 2), heads(y.flip(1)), heads(y.roll(1, 2)), mask, **options
    )


def masked(m, y, mask, fill):
    scores = heads(y) @ heads(y).mT
    return (scores + (1 - mask[:, None, None].float()) * fill).softmax(-1) @ heads(y)


FUNCTIONS = {
    "identity": lambda m, y, mask: y,
    "relu6": lambda m, y, mask: F.relu6(y * 3),
    "negative scales": lambda m, y, mask: y * m.bias - 0.3,
    "scales along two axes": lambda m, y, mask: y * m.places,
    "gelu": lambda m, y, mask: F.gelu(y),
    "gelu in pieces": lambda m, y, mask: (
        0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
    ),
    "silu": lambda m, y, mask: y * torch.sigmoid(y),
    "mish": lambda m, y, mask: F.mish(y),
    "hardswish": lambda m, y, mask: F.hardswish(y * 2),
    "leaky relu": lambda m, y, mask: F.leaky_relu(y, 0.1),
    "prelu": lambda m, y, mask: torch.where(y > 0, y, y * m.bias),
    "elu": lambda m, y, mask: F.elu(y),
    "exp": lambda m, y, mask: torch.exp(y / 4),
    "gated": lambda m, y, mask: F.silu(y) * y.flip(-1),
    "quotient": lambda m, y, mask: y / (y.flip(-1).abs() + 0.5),
    "signed quotient": lambda m, y, mask: (y / y.flip(-1)).clamp(-3, 3),
    "extremes": lambda m, y, mask: torch.maximum(y, y.flip(1) * 0.5) + y.amin(-1, keepdim=True),
    "mean and sum": lambda m, y, mask: y.mean(1, keepdim=True) + y.sum(-1, keepdim=True) / 7,
    "joined and padded": lambda m, y, mask: (
        F.pad(torch.cat([y, y[..., ::3] * 0.3], -1), (1, 2), value=0.7) + 1
    ),
    "pools": lambda m, y, mask: F.avg_pool1d(y, 3, 2, 1) + F.max_pool1d(y * m.places, 3, 2, 1),
    "softmax": lambda m, y, mask: (y * 3).softmax(-1),
    "softmax of another axis": lambda m, y, mask: y.softmax(1),
    "log softmax": lambda m, y, mask: (y * 2).log_softmax(-1),
    "layer norm": lambda m, y, mask: F.layer_norm(y, [WIDTH], m.bias + 1, m.bias),
    "layer norm far from zero": lambda m, y, mask: F.layer_norm(y / 10 + 100, [WIDTH]),
    "layer norm with a large epsilon": lambda m, y, mask: F.layer_norm(y, [WIDTH], eps=3.0),
    "layer norm of tiny numbers": lambda m, y, mask: F.layer_norm(y * 1e-4, [WIDTH], eps=1e-12),
    "rms norm": lambda m, y, mask: F.rms_norm(y, [WIDTH], eps=1e-6),
    "group norm": lambda m, y, mask: F.group_norm(y, 2),
    "attention": lambda m, y, mask: attention(m, y),
    "causal attention": lambda m, y, mask: attention(m, y, is_causal=True),
    "attention with a boolean mask": lambda m, y, mask: attention(m, y, mask[:, None, None] != 0),
    "attention with the least float as mask": lambda m, y, mask: masked(m, y, mask, torch.finfo().min),
    "attention with a mask of -10000": lambda m, y, mask: masked(m, y, mask, -10000.0),
    "every key hidden": lambda m, y, mask: masked(
        m, y, mask - mask.amax(1, keepdim=True) * mask, torch.finfo().min
    ),
    "a bias beside a mask": lambda m, y, mask: (
        y.mT + (1 - mask[:, None].float()) * -1e30 + m.places.T
    ).softmax(-1),
    "a mask in another spelling": lambda m, y, mask: (
        y.mT + m.places.T + (mask[:, None] * 1e9 - 1e9)
    ).softmax(-1),
    "masked scores": lambda m, y, mask: y.mT.masked_fill(mask[:, None] == 0, -math.inf).softmax(-1),
    "masked by a product": lambda m, y, mask: y * mask[..., None],
    "a layer left in floats": lambda m, y, mask: F.linear(y, m.places),
    "a convolution left in floats": lambda m, y, mask: F.conv1d(y, m.places[None, :, :3], padding=1),
}


def layer(function, source=sums):
    """The model with a quantizer that covers most of its result, and its inputs."""
    weights = {
        "w": ints(I8, WIDTH, WIDTH),
        "bias": randn(WIDTH, seed=1) / 2,
        "places": randn(10, WIDTH, seed=2),
    }
    args = ints(U8, 3, 10, WIDTH), (torch.arange(10) < torch.tensor([[10], [4], [7]])).long()
    real = Fn(lambda m, x, mask: function(m, source(m, x), mask), **weights)(*args)
    low, high = min(real.quantile(0.01).item(), 0), max(real.quantile(0.99).item(), 0)
    step, zero_point = (high - low) / 255, round(-low / (high - low) * 255)
    return Fn(lambda m, x, mask: q(function(m, source(m, x), mask), step, zero_point, U8), **weights), args


def differences(model, args, **options):
    (codes,), module = run_everywhere(model, args, **options)
    assert not [op for op in walk(module) if op.results and "f32" in str(op.results[0].type)]
    return np.abs(codes.astype(int) - model(*args).numpy()), module


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_code_differs_by_at_most_one_step_and_seldom(name):
    gaps, _ = differences(*layer(FUNCTIONS[name]))
    assert gaps.max() <= 1 and gaps.mean() < 0.03


@pytest.mark.parametrize("name", ["gelu in pieces", "hardswish", "mish", "exp", "reciprocal"])
def test_a_function_of_one_code_is_an_exact_table(name):
    function = FUNCTIONS.get(name, lambda m, y, mask: (1 / y).clamp(-4, 4).abs().sqrt())
    gaps, module = differences(*layer(function, lambda m, x: dq(x, 0.0173, 121)))
    assert not gaps.any()
    assert op_counts(module)["table"] == 1 and "rescale" not in op_counts(module)


def test_a_convolution_with_its_bias_and_clamp_is_three_ops():
    def fn(m, x):
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(m.w, m.scales, None, 0, -128, 127, I8)
        return q(F.conv2d(dq(x, 0.02, -3), weight, m.bias, 2, 1).clamp(0, 2), 0.031, -20, I8)

    model = Fn(fn, w=ints(I8, 300, 8, 3, 3), scales=torch.linspace(1e-3, 2e-3, 300), bias=randn(300))
    gaps, module = differences(model, (ints(I8, 2, 8, 10, 10),), tools=(in_reference_model, in_iree))
    counts = op_counts(module)
    assert gaps.max() <= 1 and gaps.mean() < 0.005
    assert [counts[name] for name in ("conv2d", "rescale", "clamp")] == [1, 1, 1] and "add" not in counts


def test_a_bias_beyond_32_bits_of_a_dead_channel_is_kept():
    def fn(m, x):
        weight = torch.ops.quantized_decomposed.dequantize_per_channel(m.w, m.scales, None, 0, -128, 127, I8)
        return q(F.linear(dq(x, 0.02, 3), weight, m.bias), 0.05, 0, I8)

    model = Fn(
        fn, w=ints(I8, 3, 16), scales=torch.tensor([2e-3, 1e-12, 2e-3]), bias=torch.tensor([0.1, 2.52, -1])
    )
    gaps, _ = differences(model, (ints(I8, 20, 16),))
    assert gaps.max() <= 1 and not gaps[:, 1].any()


def test_an_unquantized_input_joins_with_a_warning(caplog):
    def fn(m, x):
        return q(F.layer_norm(x + sums(m, q(x, 0.0173, 121, U8)), [WIDTH]), 0.02, 0, I8)

    model, args = Fn(fn, w=ints(I8, WIDTH, WIDTH), bias=randn(WIDTH)), (randn(5, WIDTH) * 30,)
    (codes,), _ = run_everywhere(model, args)
    assert np.abs(codes.astype(int) - model(*args).numpy()).max() <= 1
    assert "reads floats that are not quantized. In fixed point they saturate at" in caplog.text


def test_what_follows_the_last_layer_may_stay_in_floats():
    def fn(m, x, mask):
        pooled = (sums(m, x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return F.normalize(pooled), pooled.argmax(-1)

    mask = (torch.arange(300) < torch.tensor([[300], [170]])).long()
    model, args = Fn(fn, w=ints(I8, WIDTH, WIDTH), bias=randn(WIDTH)), (ints(U8, 2, 300, WIDTH), mask)
    module = quantir.lower(model, args, to="tosa")
    for results in (
        in_reference_model(module, args),
        flat(quantir.compile(model, args, fixed_point=True)(*args)),
    ):
        for ours, theirs in zip(results, flat(model(*args)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("name", ["attention with the least float as mask", "layer norm", "pools"])
def test_iree_and_the_cpu_read_the_tosa_to_the_same_bits(name):
    model, args = layer(FUNCTIONS[name])
    results, module = run_everywhere(model, args, tools=(in_iree,))
    compiled = quantir.compile(str(module), cache=False)
    assert_same_bits(compiled(args[0].numpy(), args[1].int().numpy()), results)
    assert all(row.integer for row in compiled.report()) and len(compiled.report()) > 0
    again = quantir.compile(quantir.lower(model, args, to="optimized", fixed_point=True), fixed_point=True)
    assert_same_bits(again(*flat(args)), results)


def test_the_reference_model_notices_an_overflow():
    """So the other tests show that none happens."""
    module = quantir.lower(Fn(lambda m, x: x + x), (torch.ones(2, dtype=torch.int32),), to="tosa")
    assert in_reference_model(module, [np.int32([1, 2])])[0].tolist() == [2, 4]
    with pytest.raises(AssertionError, match="tosa_reference_model"):
        in_reference_model(module, [np.int32([1, 2**30])])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, y, mask: y.sort(-1)[0], r"`sort.*cannot be computed in integers: it has no integer form"),
        (lambda m, y, mask: (y * 1000).sin(), r"`sin.*too wide for a table"),
        (lambda m, y, mask: (y * 1e6 + y.flip(1)) - y * 1e6, "32 bits resolve it only to"),
    ],
)
def test_what_integers_cannot_do_between_layers_is_refused_by_name(function, message):
    with pytest.raises(quantir.UnsupportedError, match=message):
        quantir.lower(*layer(function), to="tosa")


def test_models_that_are_not_static_int8_are_refused():
    model, args = layer(FUNCTIONS["identity"])
    batch = {0: torch.export.Dim("batch")}
    with pytest.raises(quantir.UnsupportedError, match="needs fixed sizes"):
        quantir.lower(model, args, dynamic_shapes=((batch, batch),), to="tosa")
    with pytest.raises(quantir.UnsupportedError, match="lowered to linalg already"):
        quantir.compile(quantir.lower(model, args), fixed_point=True)
    linear, x = torch.nn.Linear(8, 8), randn(2, 8)
    with pytest.raises(
        quantir.UnsupportedError, match="No matmul or convolution of the model runs on integers"
    ):
        quantir.lower(linear, (x,), to="tosa")
    with pytest.raises(quantir.UnsupportedError, match="computed at run time"):
        quantir.lower(quantir.quantize(torch.nn.Sequential(linear), "int8-dynamic"), (x,), to="tosa")


def test_fixed_point_must_be_asked_for():
    model, args = layer(FUNCTIONS["identity"])
    for setting in (False, True):
        module = quantir.lower(model, args, to="optimized", fixed_point=setting)
        assert bool(walk(module, "quantir.requantize")) == setting
        assert setting == all(dtype_of(op.results[0]).kind != "f" for op in walk(module) if op.results)


def test_positions_from_a_running_count_index_a_table():
    """As in RoBERTa. The importer guards the index with a constant of 64 bits."""

    def fn(m, ids):
        kept = (ids != 1).int()
        positions = (kept.cumsum(1).int() * kept).long() + 1
        return q(m.table.gather(0, positions[:, :6].T) + m.table[ids].sum((1, 2)), 0.1, 0, I8)

    model, ids = Fn(fn, table=randn(12, 2)), torch.tensor([[5, 3, 9, 2, 7, 1, 1], [4, 4, 8, 6, 0, 2, 3]])
    gaps, _ = differences(model, (ids,))
    assert gaps.max() <= 1


def test_a_first_layer_that_is_not_quantized_stays_in_floats_with_a_warning(caplog):
    model = Fn(
        lambda m, x: sums(m, q(x @ m.first, 0.0173, 121, U8)),
        w=ints(I8, 8, 8),
        bias=randn(8),
        first=randn(4, 8),
    )
    module = quantir.lower(model, (randn(2, 4),), to="tosa")
    assert op_counts(module)["matmul"] == 2
    assert "not quantized, and stay in floats: `matmul`" in caplog.text


def test_triton_runs_the_same_integers(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    model, args = layer(FUNCTIONS["layer norm"])
    cpu, gpu = (quantir.compile(model, args, fixed_point=True, backend=name) for name in ("cpu", "triton"))
    assert torch.equal(gpu(*args), cpu(*args))


def test_codes_of_32_bits_keep_their_whole_range():
    model, x = Fn(lambda m, x: q(dq(x, 1e-7, 0), 1.7, 0, I8)), ints(torch.int32, 500)
    gaps, _ = differences(model, (x,))
    assert gaps.max() <= 1
