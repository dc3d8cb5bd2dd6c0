"""The statistics and losses that `respelling` replaces. Eager mode's read values only to check them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.rules.ctc import ctc_losses


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction!r} is not a reduction")
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _covariance(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    x = input if input.ndim == 2 else input.reshape(1, input.numel())
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    weights = math.prod((w for w in (fweights, aweights) if w is not None), start=x.new_ones(x.shape[1]))
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    spent = 1 if aweights is None else (weights * aweights).sum() / total
    return (centred @ (centred * weights).T / (total - correction * spent).clamp(min=0)).squeeze()


def _correlation(input: Tensor) -> Tensor:
    covariance = _covariance(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _gaussian_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """A negative variance, at which eager mode raises, gives NaN."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var[..., None] if var.ndim < input.ndim else var
    var = torch.where(var < 0, math.nan, var.clamp(min=eps))
    losses = (var.log() + (input - target).square() / var) / 2
    return _reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    frames, lengths = (torch.as_tensor(each).reshape(-1).long() for each in (input_lengths, target_lengths))
    is_batch = log_probs.ndim == 3
    losses = ctc_losses(log_probs if is_batch else log_probs[:, None], targets, frames, lengths, blank)
    losses = torch.where(losses == math.inf, 0, losses) if zero_infinity else losses
    losses = losses / lengths.clamp(min=1) if reduction == "mean" else losses
    return _reduced(losses if is_batch else losses[0], reduction)


SPELLINGS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.cov, Tensor.cov), _covariance),
    **dict.fromkeys((torch.corrcoef, Tensor.corrcoef), _correlation),
    torch.nn.functional.ctc_loss: _ctc_loss,
    torch.nn.functional.gaussian_nll_loss: _gaussian_loss,
}
