"""Matmuls, convolutions and attention. A half layer adds its bias to the float32 sum, and rounds once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import compute_dtype, to_numpy
from quantir.frontend.torch.rules.random import attention_with_dropout
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import contractions
from quantir.graph.attention import Attention, attend
from quantir.shape_library import Window

aten = torch.ops.aten
rules = Rules("Matmul, convolution and attention")


@rules("aten.mm", "aten.bmm", "aten.matmul", "aten.mv", "aten.dot")
def matmul(t: Tracer, lhs: Tensor, rhs: Tensor, transposed: bool = False, wide: bool = False) -> Tensor:
    shape = t.infer(aten.matmul.default, lhs, t.infer(aten.t.default, rhs) if transposed else rhs).shape
    dtype = to_numpy(compute_dtype(lhs.dtype) if wide else lhs.dtype)
    return t.build(shape, contractions.matmul, lhs, rhs, transposed and rhs.ndim > 1, dtype)


@rules("aten.linear")
def linear(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    total = matmul(t, x, weight, transposed=True, wide=bias is not None)
    return total if bias is None else (total + bias.to(total.dtype)).to(x.dtype)


@rules("aten.addmm", "aten.baddbmm")
def addmm(t: Tracer, bias: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    def scaled(x: Tensor, factor: Any) -> Tensor:
        is_one = isinstance(factor, int | float) and factor == 1
        return x if is_one else x * torch.scalar_tensor(factor, dtype=x.dtype)

    total = scaled(matmul(t, lhs, rhs, wide=True), alpha)
    if isinstance(beta, int | float) and beta == 0:  # The bias is not read, so its NaNs do not spread.
        return total.to(lhs.dtype)
    return (total + scaled(bias.to(total.dtype), beta)).to(lhs.dtype)


@rules("aten.addbmm")
def addbmm(t: Tracer, bias: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    return torch.addmm(bias, lhs.transpose(0, 1).flatten(1), rhs.flatten(0, 1), beta=beta, alpha=alpha)


@rules("aten.bilinear")
def bilinear(t: Tracer, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(t, (x[..., None] * y[..., None, :]).flatten(-2), weight.flatten(1), bias)


@rules("aten.cdist")
def distances(t: Tracer, x: Tensor, y: Tensor, order: float, _compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, -1)


@rules("aten.pdist")
def distances_between_rows(t: Tracer, x: Tensor, order: float) -> Tensor:
    if not isinstance(count := x.shape[0], int):
        raise UnsupportedError("its number of rows is dynamic")
    first, second = torch.triu_indices(count, count, 1)
    return torch.linalg.vector_norm(x[first] - x[second], order, -1)


@rules("aten.convolution", "aten._convolution")
def convolution(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = settings[:6]
    if not all(isinstance(size, int) for size in weight.shape):
        raise UnsupportedError("its weight has a dynamic shape")
    stride, padding, dilation, output_padding = (
        [int(n) for n in (values * (x.ndim - 2) if len(values) == 1 else values)]
        for values in (stride, padding, dilation, output_padding)
    )
    if not transposed:
        for size, kernel, pad, step in zip(x.shape[2:], weight.shape[2:], padding, dilation, strict=True):
            t.symbols.require(size + 2 * pad > step * (kernel - 1))
    # PyTorch compares sizes only to choose a kernel of its own.
    with t.symbols.environment.suppress_guards():
        settings = stride, padding, dilation, transposed, output_padding, groups
        shape = t.infer(aten.convolution.default, x, weight, bias, *settings).shape
    extra = tuple(output_padding) if transposed else ()
    window = Window(tuple(stride), tuple(dilation), tuple(padding), tuple(padding), groups, transposed, extra)
    return t.build(shape, contractions.convolve_channels_first, x, weight, bias, window)


@rules("aten.scaled_dot_product_attention")
def attention(
    t: Tracer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> Tensor:
    """A row with no key to attend to gives zeros, which is read from the mask and not from the scores."""
    dropout, is_causal, scale, grouped = options
    if dropout:
        return attention_with_dropout(query, key, value, mask, *options)
    if mask is not None and t.fill(mask) == (mask.dtype == torch.bool):
        mask = None
    if not isinstance(scale, int | float | None):
        query, scale = query * scale, 1
    if grouped and not all(isinstance(x.shape[-3], int) for x in (query, key, value)):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    batches = [(*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in (key, value)]
    shape = (*torch.broadcast_shapes(query.shape[:-2], *batches), query.shape[-2], value.shape[-1])
    operands = [x.to(compute_dtype(x.dtype)) for x in (query, key, value)]
    added = mask if mask is None or mask.dtype == torch.bool else mask.to(operands[0].dtype)
    result = t.build(shape, attend, operands, [added], scale, 0, is_causal)
    if mask is not None:
        attends = (
            mask.any(-1, keepdim=True) if mask.dtype == torch.bool else mask.amax(-1, True) != -torch.inf
        )
        result = result if t.fill(attends) else torch.where(attends, result, 0.0)
    return result.to(query.dtype)


@rules("aten._scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    t: Tracer, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """Attention in a graph that was decomposed already. Its second result is rarely used."""
    dropout, is_causal, mask, scale = options
    op = Attention(1.0, causal=is_causal)
    scaled = query.float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    operands = [x.float() for x in (key, mask) if x is not None]
    scores = t.build((*query.shape[:-1], key.shape[-2]), op.scores, scaled, *operands)
    return attention(t, query, key, value, mask, dropout, is_causal, scale, True), scores.logsumexp(-1)
