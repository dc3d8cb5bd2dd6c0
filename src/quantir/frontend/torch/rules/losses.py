"""Losses with no decomposition, or a wrong one: in eager mode, a margin that is NaN does not count."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.modules.linear_cross_entropy  # It registers its ops.
from torch import Tensor

from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.schemas import map_tensors
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Losses")

_MEAN, _SUM = 1, 2


def _reduced(losses: Tensor, reduction: int, is_batch: bool) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses if reduction != _SUM and is_batch else losses.sum()


@rules("aten.multilabel_margin_loss_forward")
def multilabel_margin(t: Tracer, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The targets of a row end at its first -1."""
    scores, targets = torch.atleast_2d(x, target)
    listed = (targets == -1).cumsum(-1) == 0
    chosen = scores.gather(-1, torch.where(listed, targets, 0))
    is_target = ((targets[..., None] == torch.arange(scores.shape[-1])) & listed[..., None]).any(-2)
    margins = 1 - chosen[..., None] + scores[:, None]
    counted = listed[..., None] & ~is_target[:, None] & (margins > 0)
    losses = torch.where(counted, margins, 0).sum((1, 2)) / scores.shape[-1]
    return _reduced(losses, reduction, x.ndim == 2), is_target.to(x.dtype).reshape(target.shape)


@rules("aten.multi_margin_loss")
def multi_margin(t: Tracer, x: Tensor, target: Tensor, power: float, margin: float, *options: Any) -> Tensor:
    weight, reduction = options
    scores, targets = torch.atleast_2d(x), target.reshape(-1, 1)
    margins = margin - scores.gather(-1, targets) + scores
    counted = (targets != torch.arange(scores.shape[-1])) & (margins > 0)
    terms = margins**power * (1 if weight is None else weight.reshape(-1)[targets])
    return _reduced(torch.where(counted, terms, 0).mean(-1), reduction, target.ndim > 0)


@rules("torch_nn._linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    t: Tracer, x: Tensor, weight: Tensor, target: Tensor, bias: Any, *rest: Any
) -> tuple[Any, ...]:
    """The chunks only save memory, and the other results are gradients."""
    classes, reduction, ignored, smoothing = rest[:4]
    dtype = x.dtype
    x, weight, bias, classes = map_tensors(
        lambda each: each.to(compute_dtype(dtype)), [x, weight, bias, classes]
    )
    logits = F.linear(x, weight, bias)
    loss = F.cross_entropy(
        logits, target, classes, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )
    return loss.to(dtype), None, None, None


@rules("torch_nn._linear_cross_entropy_batch_chunked_no_reduction")
def linear_cross_entropy_of_each(t: Tracer, *arguments: Any) -> Any:
    *tensors, ignored = arguments[:6]
    return linear_cross_entropy(t, *tensors, "none", ignored, 0.0)[0]
