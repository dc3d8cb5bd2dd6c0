"""Losses whose decompositions are wrong."""

from __future__ import annotations

import torch
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Losses")

_MEAN, _SUM = 1, 2


@rules("aten.multilabel_margin_loss_forward")
def multilabel_margin(t: Tracer, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The targets of a row end at its first -1."""
    scores, targets = torch.atleast_2d(x, target)
    listed = (targets == -1).cumsum(-1) == 0
    chosen = scores.gather(-1, torch.where(listed, targets, 0))
    is_target = ((targets[..., None] == torch.arange(scores.shape[-1])) & listed[..., None]).any(-2)
    margins = (1 - chosen[..., None] + scores[:, None]).clamp(min=0)
    losses = torch.where(listed[..., None] & ~is_target[:, None], margins, 0).sum((1, 2)) / scores.shape[-1]
    loss = (
        losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM or x.ndim < 2 else losses
    )
    return loss, is_target.to(x.dtype).reshape(target.shape)
