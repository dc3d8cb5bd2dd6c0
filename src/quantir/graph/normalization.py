"""What normalization layers add to the graph's norms: groups, scales and biases."""

from __future__ import annotations

from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.composites import normalize
from quantir.graph.contractions import add_bias
from quantir.graph.movement import along
from quantir.graph.op import Value


def affine(g: Builder, x: Value, scale: Value | None, bias: Value | None, axis: int | None = None) -> Value:
    """`x * scale + bias`, in the dtype of `x`. Given an `axis`, both are vectors along it."""
    if axis is not None:
        scale, bias = (vector and along(g, vector, axis, x.rank) for vector in (scale, bias))
    x = x * cast(g, scale, x.dtype) if scale else x
    return add_bias(g, x, bias and cast(g, bias, x.dtype))


def normalize_groups(g: Builder, x: Value, groups: int, axis: int, epsilon: float) -> Value:
    """Normalize each sample's `groups` runs of the channels, which lie along `axis`."""
    grouped = g.reshape(x, [*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])
    return g.reshape(
        normalize(g, grouped, [i for i in range(1, grouped.rank) if i != axis], epsilon), x.shape
    )
