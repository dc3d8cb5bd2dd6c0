"""Full-range weights on an instruction that saturates pairs of products, with no saturation.

`pmaddubsw` clips each sum of two products to 16 bits. Against unsigned bytes, that cannot happen if the two
weights add up to at most 128 in magnitude: 255 * 128 = 32640. Trained weights cluster round zero, so few
pairs add up to more. The second weight of each such pair is taken out of its strip and multiplied in a step
of its own, where its partner is zero. These are the *outlier weights*.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.loops.contractions import Contraction
from quantir.loops.evaluate import Array, evaluate
from quantir.loops.expr import I8, I16, I32, Expr
from quantir.loops.index import Var, extent, index, substitute, unflatten
from quantir.loops.tensors import Constant, VariableLengthConstant

_LARGEST_PAIR = 128

_SAMPLED_VECTORS = 8


@dataclass(frozen=True)
class Outliers:
    """The extra steps for outlier weights: entry `e` multiplies the vector `weights[e]` at step `steps[e]`.

    The vectors of sums are numbered by slice, batch, strip and place in the strip. Number `v` takes the
    entries from `starts[v]` up to `starts[v + 1]`. All three tables are flat.
    """

    starts: Constant
    steps: VariableLengthConstant
    weights: VariableLengthConstant


def could_saturate(weights: Array) -> Array:
    """Which of the pairs of signed bytes along the last axis could saturate."""
    pairs = np.ascontiguousarray(weights).view(I16)
    return np.abs(pairs.astype(I8) + (pairs >> 8)) > _LARGEST_PAIR


def extra_steps(contraction: Contraction, weights: Expr, kernel: MicroKernel) -> float:
    """About how many extra steps `weights` need for each ordinary one, from a sample of their columns."""
    columns = extent(contraction.columns).estimate()
    column = Var(min(columns, _SAMPLED_VECTORS * kernel.lanes))
    spread = unflatten(index(column) * (columns // column.size.estimate()), contraction.columns)
    sample = substitute(weights, {**spread, **dict.fromkeys(contraction.batch, 0)})
    data = evaluate([*contraction.stack.axes, column, *contraction.k], sample)
    padding = [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % kernel.group)]
    shape = contraction.stack.size, column.size.estimate(), -1, kernel.group
    pairs = could_saturate(np.pad(data, padding).reshape(shape))
    return float(np.logical_or.reduceat(pairs, range(0, shape[1], kernel.lanes), 1).any(-1).mean())


def split_pairs(strips: Array, kernel: MicroKernel) -> tuple[Array, Outliers | None]:
    """`strips`, as `[batch, strip, step, lane]`, less the weights that need extra steps; and the steps."""
    vectors = strips.copy().reshape(*strips.shape[:3], -1, kernel.lanes * kernel.group).swapaxes(2, 3)
    too_large = could_saturate(vectors)
    affected = too_large.any(-1)
    if not affected.any():
        return strips, None
    weights = vectors[affected]
    weights[:, ::2] = 0
    weights[:, 1::2] *= too_large[affected]
    vectors[affected] -= weights
    starts = np.concatenate([[0], affected.sum(-1).cumsum()])
    steps = np.nonzero(affected)[-1]
    outliers = Outliers(
        Constant(starts.astype(I32)),
        VariableLengthConstant(steps.astype(I32)),
        VariableLengthConstant(weights.reshape(-1)),
    )
    return vectors.swapaxes(2, 3).reshape(strips.shape), outliers
