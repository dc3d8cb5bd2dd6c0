"""A row for each operator. It is a function of `n`, which is 1 at a usual size and 10 at ten times that."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from onnx import TensorProto, helper
from torch import Tensor, rand, randint, randn, tensor
from torch.nn import functional as F

from benchmarks.ops.peers import CONTRIB, Case, onnx_op, torch_op, value_info

Rows = dict[str, Callable[[int], Case]]


def tokens(n: int) -> Tensor:
    return randn(1, 256 * n, 768)


def image(n: int) -> Tensor:
    return randn(1, 64, 56 * n, 56)


def audio(n: int, channels: int = 128) -> Tensor:
    return randn(1, channels, 2000 * n)


def codes(*shape: int, low: int = 0) -> Tensor:
    """Weights take 7 bits, so that ONNX Runtime's kernels do not saturate."""
    return randint(low, 64 if low else 256, shape, dtype=torch.int8 if low else torch.uint8)


def distinct(*shape: int) -> Tensor:
    """Floats without ties, so that the indices have one right answer."""
    return torch.randperm(math.prod(shape)).reshape(shape).float()


def _onnx(op: str, data: Callable[[int], Tensor], *weights: Any, **attributes: Any) -> Callable[[int], Case]:
    return lambda n: onnx_op(op, data(n), weights=weights, **attributes)


def _torch(function: Callable[..., Any], *data: Callable[[int], Tensor]) -> Callable[[int], Case]:
    return lambda n: torch_op(function, *(make(n) for make in data))


def _fractions(n: int) -> Tensor:
    return rand(1, 256 * n, 768)


def _conv(x: Sequence[int], weight: Sequence[int], op: str = "Conv", **attributes: Any) -> Case:
    return onnx_op(op, randn(x), weights=[randn(weight) / 16], **attributes)


_transposed = partial(_conv, op="ConvTranspose")


def _quantized_conv(n: int) -> Case:
    scale, zero = tensor(0.02), tensor(128, dtype=torch.uint8)
    weights = [
        scale,
        zero,
        codes(64, 64, 3, 3, low=-64),
        scale / 16,
        tensor(0, dtype=torch.int8),
        scale * 9,
        zero,
    ]
    return replace(onnx_op("QLinearConv", codes(1, 64, 56 * n, 56), weights=weights, pads=[1] * 4), steps=1)


def _recurrent(op: str, gates: int, batch: int, n: int, **attributes: Any) -> Case:
    weights = [*randn(2, 1, gates * 256, 256) / 16, randn(1, gates * 512) / 16]
    x = randn(50 * n, batch, 256)
    return onnx_op(op, x, weights=weights, symbolic=[0, 1], hidden_size=256, **attributes)


def _quantized_lstm(batch: int, n: int) -> Case:
    """Each step quantizes the state, so a last bit may grow to a step."""
    parameters = [[1 / 1024], tensor([0], dtype=torch.int8)] * 2
    weights = [*codes(2, 1, 256, 1024, low=-64), randn(1, 2048) / 16, *[None] * 4, *parameters]
    x, options = randn(50 * n, batch, 256), {"domain": CONTRIB, "hidden_size": 256}
    return replace(
        onnx_op("DynamicQuantizeLSTM", x, weights=weights, symbolic=[0, 1], **options), tolerance=0.05
    )


def _loop(n: int) -> Case:
    state, going, step = randn(1, 256), tensor(True), tensor(0)
    nodes = [
        helper.make_node("Tanh", ["state"], ["bounded"]),
        helper.make_node("Add", ["bounded", "state"], ["next"]),
        helper.make_node("Identity", ["going"], ["still"]),
    ]
    inputs = [value_info("step", step), value_info("going", going), value_info("state", state)]
    body = helper.make_graph(nodes, "body", inputs, [value_info("still", going), value_info("next", state)])
    return onnx_op("Loop", tensor(100 * n), going, state, body=body)


def _suppression(n: int) -> Case:
    corners = rand(1, 1000 * n, 2) * 600
    boxes = torch.cat([corners, corners + 20 + rand(corners.shape) * 80], -1)
    limits = [[100], [0.5], [0.05]]
    return onnx_op("NonMaxSuppression", boxes, distinct(1, 4, 1000 * n) / (4000 * n), weights=limits)


def _random(case: Case) -> Case:
    return replace(case, tolerance=0.02, summary=lambda x: torch.stack([x.mean(), x.std()]))


def _stft(n: int) -> Case:
    """ONNX Runtime's own error is over 1e-4 at a length that is no power of two."""
    case = onnx_op("STFT", randn(1, 16_000 * n, 1), weights=[160, torch.hann_window(400)])
    return replace(case, tolerance=1e-3)


def _bags(n: int) -> Case:
    offsets = F.pad(randint(40, (1024 * n - 1,)), (1, 0)).cumsum(0)
    ids, table = randint(100_000, (40_960 * n,)), randn(100_000, 64)
    return torch_op(partial(F.embedding_bag, mode="sum"), ids, table, offsets)


_ONNX_FUNCTIONS = "Relu Sigmoid Tanh Erf Exp Gelu HardSwish Softplus Mish Cos Tan Atan Sinh Asinh Round"
_TORCH_FUNCTIONS = "sin expm1 log1p log2 asin atanh erfc rsqrt"

ELEMENTWISE: Rows = {
    **{op.lower(): _onnx(op, tokens) for op in _ONNX_FUNCTIONS.split()},
    **{f"torch_{name}": _torch(getattr(torch, name), _fractions) for name in _TORCH_FUNCTIONS.split()},
    "sin": lambda n: onnx_op("Sin", 10 * randn(1, 128, 8000 * n)),
    "elu": lambda n: onnx_op("Elu", randn(1, 64, 24_000 * n)),
    "torch_elu": _torch(F.elu, audio),
    "log": _onnx("Log", _fractions),
    "pow": _onnx("Pow", _fractions, 0.3),
    "torch_pow": _torch(torch.pow, _fractions, tokens),
    "torch_atan2": _torch(torch.atan2, tokens, tokens),
    "add": lambda n: onnx_op("Add", tokens(n), tokens(n)),
    "divide_by_channel": lambda n: onnx_op("Div", image(n), rand(64, 1, 1) + 1),
    "modulo_int64": _onnx("Mod", lambda n: randint(10**6, (200_000 * n,)), 97),
    "where": lambda n: onnx_op("Where", tokens(n) > 0, tokens(n), tokens(n)),
    "cast_to_half": _onnx("Cast", tokens, to=TensorProto.FLOAT16),
    "cast_to_int64": _onnx("Cast", lambda n: tokens(n) * 99, to=TensorProto.INT64),
    "cast_from_uint8": _onnx("Cast", lambda n: codes(3, 224 * n, 224), to=TensorProto.FLOAT),
    "cast_to_bfloat16": _torch(Tensor.bfloat16, tokens),
    "quantize": _onnx("QuantizeLinear", image, 0.02, tensor(128, dtype=torch.uint8)),
    "dequantize": _onnx("DequantizeLinear", lambda n: codes(1, 64, 56 * n, 56), [0.5, 0.1] * 32),
    "dynamic_quantize": _onnx("DynamicQuantizeLinear", tokens, outputs=3),
    "random_normal": lambda n: _random(onnx_op("RandomNormalLike", tokens(n))),
    "random_uniform": lambda n: _random(torch_op(torch.rand_like, tokens(n))),
}

REDUCTIONS: Rows = {
    **{f"sum_axis_{axis}": _onnx("ReduceSum", image, [axis]) for axis in (1, 2, 3)},
    **{f"max_axis_{axis}": _onnx("ReduceMax", image, [axis]) for axis in (1, 3)},
    "sum_symbolic": _onnx("ReduceSum", audio, [2], symbolic=[2]),
    "sum_all": _torch(torch.sum, _fractions),
    "variance": _torch(partial(torch.var, dim=-1), tokens),
    "argmax_last": _onnx("ArgMax", lambda n: randn(4 * n, 50_000), axis=1),
    "argmax_channels": _onnx("ArgMax", image, axis=1),
    "softmax": _onnx("Softmax", lambda n: randn(12, 128 * n, 128)),
    "softmax_symbolic": _onnx("Softmax", lambda n: randn(12, 100 * n, 100), symbolic=[1, 2]),
    "softmax_long": _onnx("Softmax", lambda n: randn(1, 150_000 * n)),
    "softmax_channels": _onnx("Softmax", image, axis=1),
    "log_softmax": _onnx("LogSoftmax", lambda n: randn(8 * n, 32_000)),
    "layer_norm": lambda n: onnx_op("LayerNormalization", tokens(n), weights=[*randn(2, 768)]),
    "instance_norm": lambda n: onnx_op("InstanceNormalization", audio(n), weights=[*randn(2, 128)]),
    "batch_norm": lambda n: onnx_op("BatchNormalization", image(n), weights=[*rand(4, 64) + 1]),
    "group_norm": _torch(partial(F.group_norm, num_groups=8), image),
    "max_pool": _onnx("MaxPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "max_pool_13": _onnx("MaxPool", lambda n: randn(1, 128, 20 * n, 20), kernel_shape=[13, 13], pads=[6] * 4),
    "max_pool_1d": _onnx("MaxPool", audio, kernel_shape=[4], strides=[4]),
    "avg_pool": _onnx("AveragePool", image, kernel_shape=[2, 2], strides=[2, 2]),
    "avg_pool_31": _torch(lambda x: F.avg_pool2d(x, 31, 1, 15), lambda n: randn(1, 4, 128 * n, 128)),
    "avg_pool_1d_101": _onnx("AveragePool", partial(audio, channels=16), kernel_shape=[101], pads=[50, 50]),
    "global_avg_pool": _onnx("GlobalAveragePool", lambda n: randn(n, 2048, 7, 7)),
    "adaptive_avg_pool": _torch(partial(F.adaptive_avg_pool2d, output_size=6), image),
}

MOVEMENT: Rows = {
    "transpose": _onnx("Transpose", lambda n: randn(512 * n, 512)),
    "transpose_heads": _onnx("Transpose", lambda n: randn(1, 256 * n, 12, 64), perm=[0, 2, 1, 3]),
    "transpose_symbolic": _onnx("Transpose", audio, perm=[0, 2, 1], symbolic=[0, 2]),
    "to_channels_last": _onnx("Transpose", image, perm=[0, 2, 3, 1]),
    "depth_to_space": _onnx("DepthToSpace", image, blocksize=2, mode="CRD"),
    "concat_many": lambda n: onnx_op("Concat", *randn(64, 1, 32, 28 * n, 28), axis=1),
    "concat_last": lambda n: onnx_op("Concat", *(randn(2000 * n, size) for size in (4, 1, 80)), axis=1),
    "concat_flat": lambda n: onnx_op("Concat", *(randn(size * n) for size in range(3001, 6000, 70)), axis=0),
    "concat_symbolic": lambda n: onnx_op("Concat", *randn(2, 64 * n, 1000), axis=1, symbolic=[1]),
    "split": _onnx("Split", tokens, axis=2, num_outputs=3, outputs=3),
    "slice_strided": _onnx("Slice", image, [1, 1], [2**31] * 2, [2, 3], [2, 2]),
    "pad": _onnx("Pad", image, [0, 0, 1, 1] * 2),
    "pad_reflect": _onnx("Pad", audio, [0, 0, 3] * 2, mode="reflect"),
    "tile": _onnx("Tile", lambda n: randn(256 * n, 100), [2, 4]),
    "expand": _onnx("Expand", lambda n: randn(1, 256 * n, 64), [12, 1, 1]),
    "roll": _torch(lambda x: x.roll((3, 3), (2, 3)), image),
    "triangle": _onnx("Trilu", lambda n: randn(n, 512, 512)),
    "resize_nearest": _onnx("Resize", image, None, [1.0, 1, 2, 2]),
    "resize_linear": _onnx("Resize", image, None, [1.0, 1, 2, 2], mode="linear"),
    "resize_cubic": _onnx(
        "Resize", lambda n: randn(1, 3, 128 * n, 128), None, [1, 1, 1.5, 1.5], mode="cubic"
    ),
    "grid_sample": lambda n: torch_op(
        partial(F.grid_sample, align_corners=False), randn(1, 32, 64, 64), rand(1, 64 * n, 64, 2) * 2 - 1
    ),
    "gather_rows": lambda n: onnx_op("Gather", randn(30_000, 384), randint(30_000, (512 * n,))),
    "gather_columns": lambda n: onnx_op("Gather", tokens(n), randint(768, (512,)), axis=2),
    "gather_elements": lambda n: onnx_op(
        "GatherElements", tokens(n), randint(768, (1, 256 * n, 256)), axis=2
    ),
    "scatter_rows": lambda n: onnx_op(
        "ScatterND", randn(2000 * n, 128), torch.randperm(2000 * n)[: 500 * n, None], randn(500 * n, 128)
    ),
    "scatter_add": lambda n: torch_op(
        lambda x, at, rows: x.index_add(0, at, rows),
        randn(2000, 64),
        randint(2000, (5000 * n,)),
        randn(5000 * n, 64),
    ),
    "embedding_bag": _bags,
}

CONTRACTIONS: Rows = {
    "matmul": lambda n: onnx_op("MatMul", tokens(n), weights=[randn(768, 768)]),
    "matmul_vector": lambda n: onnx_op("MatMul", randn(1, 1024), weights=[randn(1024, 1024 * n)]),
    "matmul_symbolic_row": lambda n: onnx_op(
        "MatMul", randn(1, 512), weights=[randn(512, 256 * n)], symbolic=[0]
    ),
    "matmul_batched": lambda n: onnx_op("MatMul", randn(12 * n, 128, 64), randn(12 * n, 64, 128)),
    "attention": lambda n: onnx_op(
        "MultiHeadAttention", *randn(3, n, 512, 768), domain=CONTRIB, num_heads=12
    ),
    "attention_causal": lambda n: torch_op(
        partial(F.scaled_dot_product_attention, is_causal=True), *randn(3, n, 4, 1024, 64)
    ),
    "attention_decoding": lambda n: torch_op(
        partial(F.scaled_dot_product_attention, enable_gqa=True),
        randn(1, 16, 1, 64),
        *randn(2, 1, 4, 512 * n, 64),
    ),
    "matmul_integer": lambda n: onnx_op(
        "MatMulInteger", codes(256 * n, 768), weights=[codes(768, 768, low=-64)]
    ),
    "conv1d": lambda n: _conv((1, 128, 2000 * n), (128, 128, 3), pads=[1, 1]),
    "conv1d_symbolic": lambda n: _conv((1, 192, 200 * n), (192, 192, 1), symbolic=[0, 2]),
    "conv1d_dilated": lambda n: _conv((1, 32, 8000 * n), (32, 32, 7), dilations=[12], pads=[36, 36]),
    "conv1d_one_output": lambda n: _conv((1, 32, 8000 * n), (1, 32, 7), pads=[3, 3]),
    "conv1d_filter_bank": lambda n: _conv((1, 1, 16_000 * n), (258, 1, 256), strides=[128]),
    "conv2d": lambda n: _conv((1, 64, 56 * n, 56), (64, 64, 3, 3), pads=[1] * 4),
    "conv2d_stem": lambda n: _conv((1, 3, 224 * n, 224), (64, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    "conv2d_pointwise": lambda n: _conv((1, 64, 56 * n, 56), (256, 64, 1, 1)),
    "conv2d_grouped": lambda n: _conv((1, 256, 28 * n, 28), (256, 8, 3, 3), group=32, pads=[1] * 4),
    "conv2d_dilated": lambda n: _conv((1, 128, 32 * n, 32), (128, 128, 3, 3), dilations=[6, 6], pads=[6] * 4),
    "conv2d_quantized": _quantized_conv,
    "conv3d": lambda n: _conv((1, 32, 8 * n, 24, 24), (32, 32, 3, 3, 3), pads=[1] * 6),
    "depthwise_conv1d": lambda n: _conv((1, 512, 1000 * n), (512, 1, 31), group=512, pads=[15, 15]),
    "depthwise_conv1d_3": lambda n: _conv((1, 192, 1024 * n), (192, 1, 3), group=192, pads=[1, 1]),
    "depthwise_conv1d_symbolic": lambda n: _conv(
        (1, 256, 250 * n), (256, 1, 15), group=256, pads=[7, 7], symbolic=[0, 2]
    ),
    "depthwise_conv2d": lambda n: _conv((1, 144, 56 * n, 56), (144, 1, 3, 3), group=144, pads=[1] * 4),
    "conv_transpose_vocoder": lambda n: _transposed(
        (1, 256, 400 * n), (256, 128, 16), strides=[8], pads=[4, 4]
    ),
    "conv_transpose_2d": lambda n: _transposed(
        (1, 128, 64 * n, 64), (128, 64, 4, 4), strides=[2, 2], pads=[1] * 4
    ),
    "conv_transpose_3x3": lambda n: _transposed(
        (1, 64, 32 * n, 32), (64, 32, 3, 3), strides=[2, 2], pads=[1] * 4
    ),
    "conv_transpose_2x2": lambda n: _transposed((1, 64, 64 * n, 64), (64, 32, 2, 2), strides=[2, 2]),
    "conv_transpose_istft": lambda n: _transposed((1, 1026, 200 * n), (1026, 1, 1024), strides=[256]),
    "conv_transpose_thin": lambda n: _transposed((1, 22, 8000 * n), (22, 1, 20), strides=[5]),
    "conv_transpose_depthwise": lambda n: _transposed((1, 512, 200 * n), (512, 1, 3), strides=[2], group=512),
}

SEQUENTIAL: Rows = {
    "topk": lambda n: onnx_op("TopK", distinct(1, 150_000 * n), weights=[[50]], outputs=2),
    "sort": _torch(partial(torch.sort, descending=True), lambda n: distinct(1, 50_000 * n)),
    "sort_rows": _torch(torch.sort, lambda n: distinct(500 * n, 64)),
    "median": _torch(partial(torch.median, dim=-1), lambda n: distinct(16, 4000 * n + 1)),
    "searchsorted": lambda n: torch_op(
        torch.searchsorted, randn(50_000 * n).sort().values, randn(20_000 * n)
    ),
    "isin": lambda n: torch_op(
        torch.isin, *(randint(150_000 * n, (size * n,)) for size in (100_000, 10_000))
    ),
    "cumsum": _torch(partial(torch.cumsum, dim=-1), lambda n: rand(8, 150_000 * n)),
    "cumsum_channels": _onnx("CumSum", image, 1),
    "nonzero": _onnx("NonZero", lambda n: rand(256 * n, 768) > 0.9),
    "unique": _onnx("Unique", lambda n: randint(5000 * n, (20_000 * n,)), outputs=4),
    "non_max_suppression": _suppression,
    **{f"lstm_batch_{batch}": partial(_recurrent, "LSTM", 4, batch) for batch in (1, 16)},
    **{
        f"gru_batch_{batch}": partial(_recurrent, "GRU", 3, batch, linear_before_reset=1) for batch in (1, 16)
    },
    **{f"quantized_lstm_batch_{batch}": partial(_quantized_lstm, batch) for batch in (1, 16)},
    "loop": _loop,
    "dft": _onnx("DFT", lambda n: randn(100 * n, 1024, 2)),
    "stft": _stft,
    "torch_rfft": _torch(lambda x: torch.view_as_real(torch.fft.rfft(x)), lambda n: randn(100 * n, 512)),
}

CASES: Rows = ELEMENTWISE | REDUCTIONS | MOVEMENT | CONTRACTIONS | SEQUENTIAL
