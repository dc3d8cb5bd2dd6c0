"""Channels that are far wider than the rest. A wrong fold leaves nothing of the float model's output."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantir
from test.llm.helpers import read_with_transformers
from test.quantizer.models import GraphBuilder, decibels, language_model, run_onnx, samples_for, token_ids

pytestmark = pytest.mark.usefixtures("seeded_and_without_gradients")

WIDTH = 32
WIDE = torch.ones(WIDTH).index_fill(0, torch.tensor([3, 20]), 60.0)


class Net(nn.Module):
    """`body` leads from `norm` or `first`, which have wide channels, to `last`, which evens them out."""

    def __init__(self, body):
        super().__init__()
        self.body, self.norm, self.gain = body, nn.LayerNorm(WIDTH), nn.Parameter(WIDE - 1)
        self.first, self.other, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.fused = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm.weight.copy_(WIDE)
        self.norm.bias.copy_(WIDE / 2)
        self.first.weight.mul_(WIDE[:, None])
        self.fused.weight[-WIDTH:].mul_(WIDE[:, None])
        self.last.weight.div_(WIDE)

    def forward(self, x):
        return self.body(self, x)


def attend(net, x, attention=F.scaled_dot_product_attention):
    q, k, v = net.fused(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return net.last(attention(q, k, v).transpose(1, 2).flatten(2))


def stash(net, x):
    net.kept = net.norm(x)
    return net.last(net.kept)


def rectify_an_alias(net, x):
    y = net.norm(x)
    view = y.view(y.shape)
    y.relu_()
    return net.last(view)


FOLDED = {
    "a norm": lambda net, x: net.last(net.norm(x)),
    "one plus a gain": lambda net, x: net.last(x * (1 + net.gain)),
    "a rectifier": lambda net, x: net.last(net.first(x).relu()),
    "a gate": lambda net, x: net.last(F.silu(net.other(x)) * net.first(x)),
    "fused attention": attend,
    "attention in pieces": lambda net, x: attend(net, x, lambda q, k, v: (q @ k.mT).softmax(-1) @ v),
}
NOT_FOLDED = {
    "a residual": lambda net, x: net.last(y := net.norm(x)) + y / WIDE,
    "a smooth activation": lambda net, x: net.last(F.gelu(net.first(x))),
    "a square": lambda net, x: net.last((y := net.first(x)) * y / WIDE),
    "a second reader": lambda net, x: net.last(y := net.norm(x)) + net.other(y.relu()) / 60,
    "a gain used twice": lambda net, x: net.last(net.norm(x)) + x * net.norm.weight / WIDE,
    "a stored value": stash,
    "a branch": lambda net, x: net.last(y := net.norm(x)) + (y / WIDE if x.max() > 100 else 0),
}


def errors(model, *shape):
    """Of the default and of the extremes, on data that neither saw."""
    data, unseen = torch.randn(2, 16, *shape)
    fitted, plain = (
        quantir.quantize(model, calibration=data.split(4), method=each) for each in ("fitted", "minmax")
    )
    return fitted, *(decibels(each(unseen), model(unseen)) for each in (fitted, plain))


@pytest.mark.parametrize("name", FOLDED | NOT_FOLDED)
def test_smoothing_is_folded_where_nothing_else_sees_the_channels(name):
    quantized, fitted, plain = errors(Net((FOLDED | NOT_FOLDED)[name]).eval(), 8, WIDTH)
    assert fitted > max(25, plain + 6)
    assert hasattr(quantized.last, "smoothing") == (name in NOT_FOLDED)


def test_no_shift_is_folded_past_a_rectifier_in_place():
    assert errors(Net(rectify_an_alias).eval(), 8, WIDTH)[1] > 30


def test_a_layer_whose_weight_is_read_from_outside_keeps_its_meaning():
    model = Net(lambda net, x: net.last(net.norm(x)) + F.linear(x, net.last.weight)).eval()
    quantized = errors(model, 8, WIDTH)[0]
    assert decibels(quantized.last.weight, model.last.weight) > 40


def test_convolutions_are_equalized_through_a_batch_norm_and_a_pool():
    model = nn.Sequential(
        nn.Conv2d(3, WIDTH, 3, bias=False),
        nn.BatchNorm2d(WIDTH),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
        nn.ReLU(),
        nn.Conv2d(WIDTH, 8, 2, dilation=2, groups=2),
    ).eval()
    model[1].weight.copy_(WIDE)
    model[6].weight.div_(WIDE.view(2, 1, -1, 1, 1).expand(2, 4, -1, 1, 1).flatten(0, 1))
    quantized, fitted, plain = errors(model, 3, 12, 12)
    assert fitted > plain + 10
    assert not any(hasattr(each, "smoothing") for each in quantized)


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_checkpoint_holds_its_folds_and_transformers_reads_them(name, tmp_path):
    """Its query heads share their values, and Gemma adds one to its gains."""
    model, wide = language_model(name, num_hidden_layers=2), WIDE.repeat(2)
    for block in model.model.layers:
        offset, attention = float(name == "gemma3"), block.self_attn
        block.input_layernorm.weight.copy_(wide - offset)
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
            layer.weight.div_(wide)
        attention.v_proj.weight.mul_(WIDE[:, None] * 8)
        attention.o_proj.weight.div_(wide)
    output = quantir.quantize(model, calibration=token_ids(24), output=tmp_path / "out")
    unseen = token_ids(seed=2)
    assert decibels(read_with_transformers(output, type(model))(unseen).logits, model(unseen).logits) > 28


def test_an_unfolded_smoothing_compiles_to_integer_kernels():
    model, x = Net(NOT_FOLDED["a residual"]).eval(), torch.randn(4, 8, WIDTH)
    quantized = errors(model, 8, WIDTH)[0]
    compiled = quantir.compile(quantized, (x,))
    assert [each.integer for each in compiled.report().contractions] == [True]
    assert decibels(compiled(x), quantized(x)) > decibels(quantized(x), model(x)) + 10


def test_the_bias_takes_the_mean_of_the_weights_error():
    layer, x = nn.Linear(64, 8), torch.randn(256, 64) / 100 + torch.randn(64)
    fitted, plain = (quantir.quantize(layer, "int4", calibration=data) for data in ([x[:128]], None))
    assert decibels(fitted(x[128:]), layer(x[128:])) > decibels(plain(x[128:]), layer(x[128:])) + 25


def test_a_range_leaves_out_the_outliers_of_a_channel_that_hardly_counts(tmp_path):
    """A checkpoint cannot smooth its first input, so only the range is chosen."""
    model, (data, unseen) = nn.Sequential(nn.Linear(WIDTH, 8)), torch.randn(2, 512, WIDTH)
    model[0].weight[:, 0] *= 1e-4
    data[::50, 0] *= 20
    fitted, plain = (
        quantir.load_checkpoint(
            quantir.quantize(model, calibration=[data], method=each, output=tmp_path / each), model
        )
        for each in ("fitted", "minmax")
    )
    assert decibels(fitted(unseen), model(unseen)) > decibels(plain(unseen), model(unseen)) + 5


def onnx_block(is_residual):
    g, wide = GraphBuilder(), WIDE.numpy()
    normed = g("LayerNormalization", "x", g.constant(wide), g.constant(wide / 2))
    evening = g.random.standard_normal((2, WIDTH, WIDTH)).astype(np.float32) / wide[:, None] / 6
    values = g("Add", g("MatMul", normed, g.constant(evening[0] * wide)), g.weight(WIDTH))
    heads = g("Transpose", g("Reshape", values, g.constant(np.array([0, 0, 2, -1]))), perm=[0, 2, 1, 3])
    mixed = g("MatMul", g("Softmax", g.weight(1, 2, 8, 8)), heads)
    joined = g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), g.constant(np.array([0, 0, -1])))
    y = g("MatMul", joined, g.constant(evening[1]))
    y = g("Add", y, g("Div", normed, g.constant(wide * 4))) if is_residual else y
    return g.model(["batch", 8, WIDTH], y, ["batch", 8, WIDTH])


@pytest.mark.parametrize("is_residual", [False, True])
def test_onnx_is_folded_by_the_same_rules(is_residual):
    model = onnx_block(is_residual)
    data, unseen = samples_for(model, 16), samples_for(model, 16, seed=2)
    fitted, plain = (
        quantir.quantize(model, calibration=np.split(data, 4), method=each) for each in ("fitted", "minmax")
    )
    closeness = [decibels(run_onnx(each, unseen), run_onnx(model, unseen)) for each in (fitted, plain)]
    assert closeness[0] > max(30, closeness[1] + 10)
    assert sum(node.op_type == "Mul" for node in fitted.graph.node) == is_residual


def optimized_ops(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return {node.op_type for node in onnx.load(path).graph.node}


def test_onnx_runtime_keeps_a_residual_network_in_integers(tmp_path):
    g = GraphBuilder()
    bounds = [g.constant(np.array(each, np.float32)) for each in (0, 1.5)]
    dead = g.random.standard_normal((16, 16, 1, 1)).astype(np.float32) / 4
    dead[5] *= 1e-12  # Its bias would not fit 32 bits at the scale of its weights.
    x = g("Relu", g("Conv", "x", g.weight(16, 3, 3, 3, inputs=27), g.weight(16), pads=[1] * 4))
    x = g("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    y = g("Clip", g("Conv", x, g.weight(16, 1, 3, 3, inputs=9), pads=[1] * 4, group=16), *bounds)
    x = g("Relu", g("Add", x, g("Conv", y, g.constant(dead), g.weight(16, inputs=1))))
    x = g("Flatten", g("GlobalAveragePool", g("Conv", x, g.weight(16, 16, 1, 1, inputs=16))))
    model = g.model(["batch", 3, 8, 8], g("Gemm", x, g.weight(10, 16), g.weight(10), transB=1), ["batch", 10])
    quantized = quantir.quantize(model, calibration=np.split(samples_for(model, 64), 2))
    ops = optimized_ops(quantized, tmp_path / "optimized.onnx")
    assert {"QLinearConv", "QLinearAdd", "QGemm"} <= ops
    assert not {"Conv", "FusedConv", "Add", "Gemm", "Relu", "Clip"} & ops
    unseen = samples_for(model, 8, seed=2)
    assert decibels(run_onnx(quantized, unseen), run_onnx(model, unseen)) > 30


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
@pytest.mark.parametrize("batch", [1, "batch"])
def test_onnx_runtime_keeps_a_biased_product_of_rank_3_in_integers(batch, scheme, tmp_path):
    g = GraphBuilder()
    y = g("Add", g("MatMul", "x", g.weight(64, 64)), g.weight(64))
    model = g.model(
        [batch, 8, 64], g("Add", g("MatMul", g("Tanh", y), g.weight(64, 64)), g.weight(64)), [batch, 8, 64]
    )
    model = onnx.shape_inference.infer_shapes(model)
    quantized = quantir.quantize(model, scheme, calibration=samples_for(model, 4))
    assert not {"MatMul", "MatMulNBits", "Gemm", "FusedGemm"} & optimized_ops(
        quantized, tmp_path / "optimized.onnx"
    )


@pytest.mark.parametrize(("seen", "batch"), [(2, 1), (2, 4), (1, 1)])
def test_near_copies_of_a_few_samples_do_not_vouch_for_a_quiet_channel(seen, batch):
    """Each scene excites its own channels, beside one that is always loud. Its copies come in a row."""

    def scenes(count, copies):
        strength = (torch.rand(count, 1, 1, 128) < 0.2) * 1.0 + 0.01
        strength[..., 0] = 3
        return (strength * torch.rand(count, copies, 32, 128)).flatten(0, 1)

    layer, unseen = nn.Linear(128, 32), scenes(8, 1)
    quantized = quantir.quantize(layer, calibration=scenes(seen, 4).split(batch))
    assert decibels(quantized(unseen), layer(unseen)) > 30


@pytest.mark.parametrize(("op", "opset"), [("MatMul", 17), ("Gemm", 18)])
def test_each_token_of_an_onnx_layer_has_its_own_dynamic_scale(op, opset):
    g = GraphBuilder()
    weight, bias = g.weight(64, 16), g.weight(16)
    y = g("Gemm", "x", weight, bias) if op == "Gemm" else g("Add", g("MatMul", "x", weight), bias)
    model = g.model(["tokens", 64], y, ["tokens", 16], opset)
    x = samples_for(model, 8) * np.float32([1e4, 0, *[1] * 6])[:, None]
    quantized = quantir.quantize(model, "int8-dynamic")
    onnx.checker.check_model(quantized, full_check=True)
    expected, actual = run_onnx(model, x), run_onnx(quantized, x)
    assert min(map(decibels, actual, expected)) > 35
    (layer,) = quantir.compare(model, quantized, x, check_compiled=False).layers
    assert layer.local_db == pytest.approx(decibels(actual, expected), abs=0.5)
