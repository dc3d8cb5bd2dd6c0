"""The loss of connectionist temporal classification, for lengths that are given as numbers."""

from __future__ import annotations

import itertools
import math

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


@rules("aten._ctc_loss")
def ctc_loss(
    t: Tracer, x: Tensor, targets: Tensor, frames: list[int], lengths: list[int], blank: int, _zeroes: bool
) -> tuple[Tensor, None]:
    """The states are the labels with a blank around each. The other result serves only training."""
    states, ends = torch.arange(2 * max(lengths) + 1), 2 * t.constant(lengths)[:, None]
    step = [targets.shape[1]] * len(lengths) if targets.ndim == 2 else lengths
    starts = t.constant([0, *itertools.accumulate(step)][:-1])[:, None]
    listed = torch.cat([targets.reshape(-1).long(), torch.full((1,), blank)])
    labels = listed[torch.where((states % 2 == 1) & (states < ends), starts + states // 2, -1)]
    scores = x.gather(-1, labels.expand(x.shape[0], -1, -1))
    start = torch.where(states == 0, 0, -math.inf).to(x.dtype).expand(labels.shape)
    may_skip = labels != labels.roll(2, -1)
    alpha = t.build(labels.shape, _forward, scores, start, may_skip, t.constant(frames)[:, None])
    return -torch.where((states == ends) | (states == ends - 1), alpha, -math.inf).logsumexp(-1), None
