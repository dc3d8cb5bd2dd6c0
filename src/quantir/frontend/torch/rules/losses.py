"""Losses whose decompositions are wrong: in eager mode, a margin that is NaN does not count."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules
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
