"""`torch.ops.quantized` and `torch.ops.sparse`, but for the activations.

A row takes the op's arguments in the order of its schema. An op whose name adds `_relu` shares a row.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.frontend.torch.converted import packed, tables
from quantir.frontend.torch.converted.packed import Packed
from quantir.frontend.torch.converted.tables import Table
from quantir.frontend.torch.converted.tensors import Quantized, as_channels_last, quantize, real, requantize

Row = Callable[..., Any]
_RANKS = (1, 2, 3)
_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in _RANKS]


def _batch_norm(x: Quantized, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return as_channels_last(F.batch_norm(x.value, mean, variance, weight, bias, eps=eps))


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return F.group_norm(x, x.shape[1], weight, bias, eps)


def _on_values(function: Callable[..., Tensor]) -> Row:
    return lambda *operands: function(*real(operands))


def _rounded(function: Row, rounding: Callable[..., Quantized] = requantize) -> Row:
    """The op whose last arguments are its result's parameters, given the real result of the others."""

    def row(x: Quantized, *rest: Any) -> Quantized:
        *operands, scale, zero_point = rest
        return rounding(function(x, *operands), scale, zero_point, x.dtype)

    return row


def _leaky_linear(x: Quantized, weight: Packed, scale: float, zero_point: int, slope: float) -> Quantized:
    return requantize(F.leaky_relu(packed.linear(x, weight), slope), scale, zero_point, x.dtype)


def concatenate(pieces: list[Quantized], dim: int, scale: Any = None, zero_point: Any = None) -> Quantized:
    """Eager mode joins in float and quantizes the result, unless it joins channels that are last."""
    first, value = pieces[0], torch.cat(real(pieces), dim)
    is_vectorized = dim % value.ndim == 1 and all(each.ndim == 4 and each.channels_last for each in pieces)
    parameters = (
        (first.scale if scale is None else scale),
        (first.zero_point if zero_point is None else zero_point),
    )
    return (requantize if is_vectorized else quantize)(value, *parameters, first.dtype)


def _bags_of_rows(bits: int, rows: Tensor, *rest: Any) -> Tensor:
    return tables.bags(Table.of_rows(rows, bits), *rest)


def rectified(result: Quantized | Tensor) -> Quantized | Tensor:
    return result.holding(result.value.relu()) if isinstance(result, Quantized) else result.relu()


OPERATORS: dict[str, Row] = {
    # Without weights.
    "add": _rounded(_on_values(torch.add)),
    "mul": _rounded(_on_values(torch.mul)),
    "matmul": _rounded(_on_values(torch.matmul), quantize),
    "softmax": _rounded(_on_values(torch.softmax), quantize),
    "prelu": _rounded(_on_values(F.prelu)),
    "cat": concatenate,
    "dropout": lambda x, *_: x,  # As in eager mode, even in training.
    "max_pool1d": lambda x, *window: x.holding(torch.max_pool1d(x.value, *window)),
    "max_pool2d": lambda x, *window: x.holding(torch.max_pool2d(x.value, *window)),
    # Norms.
    "layer_norm": _rounded(_on_values(F.layer_norm)),
    "group_norm": _rounded(_on_values(F.group_norm)),
    "instance_norm": _rounded(_on_values(_instance_norm)),
    **{f"batch_norm{rank}": _rounded(_batch_norm) for rank in ("", "1d", "2d", "3d")},
    # Static layers.
    **dict.fromkeys(["linear", "qlinear"], _rounded(packed.linear)),
    "linear_leaky_relu": _leaky_linear,
    "linear_tanh": _rounded(lambda x, weight: packed.linear(x, weight).tanh()),
    **dict.fromkeys(_CONVOLUTIONS, _rounded(packed.convolve)),
    "conv2d_add": _rounded(lambda x, other, weight: packed.convolve(x, weight) + other.value),
    # Dynamic layers.
    **dict.fromkeys(["linear_dynamic", "linear_dynamic_fp16", "qlinear_dynamic"], packed.dynamic_linear),
    "linear_dynamic_fp16_unpacked_weight": lambda x, *weights: packed.dynamic_linear(
        x, packed.pack_half(*weights)
    ),
    **{f"{name}_dynamic": packed.dynamic_convolution for name in _CONVOLUTIONS},
    **{
        f"quantized_{kind}_cell_dynamic": partial(packed.dynamic_cell, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
    # Embeddings.
    **dict.fromkeys(["embedding_byte", "embedding_4bit"], lambda table, indices, _: table.rows(indices)),
    **dict.fromkeys(["embedding_bag_byte", "embedding_bag_4bit"], tables.bags),
    **{
        f"embedding_bag_{name}_rowwise_offsets": partial(_bags_of_rows, bits)
        for name, bits in (("byte", 8), ("4bit", 4), ("2bit", 2))
    },
    # Packing, as the functional layers do in each call.
    "linear_prepack": Packed,
    "linear_prepack_fp16": packed.pack_half,
    **{f"{name}_prepack": packed.pack_convolution for name in _CONVOLUTIONS},
    **dict.fromkeys(["linear_unpack", "linear_unpack_fp16"], Packed.unpack),
}
