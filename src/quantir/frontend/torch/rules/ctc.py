"""The loss of connectionist temporal classification."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, Value
from quantir.graph.control_flow import repeat, row_of
from quantir.graph.movement import extend, narrow
from quantir.shape_library.symbolic import Extent

rules = Rules("Alignment")


def _forward(g: Builder, scores: Value, start: Value, may_skip: Value, lengths: Value) -> Value:
    """The log-probability of each [batch, state] after its last frame. `scores` has a row for each frame."""
    never, count = g.constant(-math.inf, scores.dtype), start.shape[1]

    def advance(frame: Extent, alpha: Value) -> list[Value]:
        moved = [narrow(g, extend(g, alpha, [0, by], [0, 0], never), 1, 0, count) for by in (1, 2)]
        ways = alpha, moved[0], g.where(may_skip, moved[1], never)
        best = g.map("maximum", ways[0], g.map("maximum", *ways[1:]))
        best = g.where(best.equals(never), 0, best)
        stay, step, skip = (g.map("exp", way - best) for way in ways)
        following = g.map("log", stay + step + skip) + best + row_of(g, scores, frame)
        return [g.where(lengths > frame, following, alpha)]

    return repeat(g, scores.shape[0], [start], advance)[0]


@torch.library.custom_op("quantir::ctc_loss", mutates_args=())
def ctc_losses(x: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The loss of each sequence. PyTorch's own op cannot be exported, as the size of a by-product varies."""
    return torch.nn.functional.ctc_loss(x, targets, frames, lengths, blank, reduction="none")


@ctc_losses.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[1])


@rules("quantir.ctc_loss")
def ctc_loss(t: Tracer, x: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The states are the labels with a blank around each. Targets are padded rows, or joined in one."""
    room = targets.shape[-1]
    starts = torch.arange(x.shape[1]) * room if targets.ndim == 2 else lengths.cumsum(0) - lengths
    fits = (lengths >= 0) & (lengths <= (room if targets.ndim == 2 else room - starts))
    t.require(fits & (frames >= 0) & (frames <= x.shape[0]), "a length is outside its axis")
    longest = torch.sym_min(room, x.shape[0])  # A longer target than there are frames has no alignment.
    states, ends = torch.arange(2 * longest + 1), 2 * lengths[:, None]
    listed = torch.cat([targets.reshape(-1).long(), torch.full((1,), blank)])
    labels = listed[torch.where((states % 2 == 1) & (states < ends), starts[:, None] + states // 2, -1)]
    scores = x.gather(-1, labels.expand(x.shape[0], -1, -1))
    start = torch.where(states == 0, 0, -math.inf).to(x.dtype).expand(labels.shape)
    alpha = t.build(labels.shape, _forward, scores, start, labels != labels.roll(2, -1), frames[:, None])
    return -torch.where((states == ends) | (states == ends - 1), alpha, -math.inf).logsumexp(-1)
