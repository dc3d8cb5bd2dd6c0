"""Float matmuls and convolutions, which stay whole for the passes, and attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import same
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Matmul, convolution and attention")


rules.keep("mm bmm matmul mv dot")


@rules("aten.linear")
def linear(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_floating_point():
        return t.emit(aten.linear.default, x, weight, bias)
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rules.each("addmm baddbmm")
def addmm(op: OpOverload, t: Tracer, bias: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    if isinstance(beta, int | float) and beta == 0:  # The bias is not read, so its NaNs do not spread.
        return lhs @ rhs if alpha == 1 else (lhs @ rhs) * torch.scalar_tensor(alpha, dtype=lhs.dtype)
    if lhs.is_floating_point() and all(isinstance(factor, int | float) for factor in (alpha, beta)):
        return t.emit(op, bias, lhs, rhs, beta, alpha)
    return (lhs @ rhs) * torch.scalar_tensor(alpha, dtype=lhs.dtype) + bias * torch.scalar_tensor(
        beta, dtype=lhs.dtype
    )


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
    if not x.is_floating_point():
        raise UnsupportedError(
            "it convolves integer tensors; dequantize them, and Quantir forms the integer op"
        )
    if not all(isinstance(size, int) for size in weight.shape):
        raise UnsupportedError("its weight has a dynamic shape")
    stride, padding, dilation, output_padding = (
        [int(n) for n in (values * (x.ndim - 2) if len(values) == 1 else values)]
        for values in (stride, padding, dilation, output_padding)
    )
    if not transposed:
        for size, kernel, pad, step in zip(x.shape[2:], weight.shape[2:], padding, dilation, strict=True):
            t.symbols.require(size + 2 * pad > step * (kernel - 1))
    with (
        t.symbols.environment.suppress_guards()
    ):  # PyTorch compares sizes only to choose a kernel of its own.
        return t.emit(
            aten.convolution.default,
            x,
            weight,
            bias,
            stride,
            padding,
            dilation,
            transposed,
            output_padding,
            groups,
        )


@rules("aten.scaled_dot_product_attention")
def attention(
    t: Tracer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> Tensor:
    """Two matmuls around a softmax.

    Query heads that share a key head become more rows of one matmul, so keys and values are never repeated. A
    row with no key to attend to gives zeros, which is read from the mask and not from the scores.
    """
    dropout, is_causal, scale, grouped = options
    if dropout:
        raise UnsupportedError("it applies dropout; call `model.eval()`")
    dtype = query.dtype
    query, key, value = (tensor.to(compute_dtype(dtype)) for tensor in (query, key, value))
    scores = _by_groups(query, key.mT, grouped) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -torch.inf)
    attends = None
    if mask is not None and t.fill(mask) != (mask.dtype == torch.bool):
        if mask.dtype == torch.bool:
            scores, attends = torch.where(mask, scores, -torch.inf), mask.any(-1, keepdim=True)
        else:
            scores, attends = scores + mask, mask.amax(-1, keepdim=True) != -torch.inf
    result = _by_groups(scores.softmax(-1), value, grouped)
    if attends is not None and not t.fill(attends):
        result = torch.where(attends, result, 0.0)
    return result.to(dtype)


def _by_groups(lhs: Tensor, rhs: Tensor, grouped: bool) -> Tensor:
    if not grouped or same(lhs.shape[-3], rhs.shape[-3]):
        return lhs @ rhs
    *batch, heads, rows, depth = lhs.shape
    product = lhs.reshape(*batch, rhs.shape[-3], heads // rhs.shape[-3] * rows, depth) @ rhs
    return product.reshape(*product.shape[:-3], heads, rows, rhs.shape[-1])


@rules("aten._scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    t: Tracer, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """Attention in a graph that was decomposed already. Its second result is rarely used."""
    dropout, is_causal, mask, scale = options
    result = attention(t, query, key, value, mask, dropout, is_causal, scale, True)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _by_groups(query.float(), key.float().mT, True) * scale
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return result, (scores if mask is None else scores + mask).logsumexp(-1)
