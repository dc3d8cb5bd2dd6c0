"""Functions of matrices that are found by iterating: the exponential, and those of the singular values.

Singular vectors and eigenvectors are refused. Their signs are LAPACK's choice, which no other method repeats.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.matrices import identity
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import same
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, Value
from quantir.graph.contractions import matmul
from quantir.graph.control_flow import loop, repeat
from quantir.graph.movement import concatenate, narrow, split, take
from quantir.graph.reductions import reduce
from quantir.shape_library.symbolic import Extent

rules = Rules("Matrix functions")

_TAYLOR_TERMS = 18
"""They are exact in float64 for a matrix whose norm is at most 1."""
_MOST_SWEEPS = 60
_NEARLY_ORTHOGONAL = 1e-10
"""Jacobi's method converges quadratically, so a sweep that meets no larger cosine is the last."""


def _exponential(g: Builder, scaled: Value, unit: Value, halvings: Value) -> Value:
    """Taylor's series of a matrix that was halved some times, squared as often."""

    def add_term(step: Extent, total: Value) -> list[Value]:
        return [unit + matmul(g, scaled, total) / (_TAYLOR_TERMS - step)]

    def square(step: Extent, power: Value) -> list[Value]:
        return [g.where(halvings > step, matmul(g, power, power), power)]

    most = g.extents(reduce(g, "maximum", halvings, range(halvings.rank), keep=False))[0]
    return repeat(g, most, repeat(g, _TAYLOR_TERMS, [unit], add_term), square)[0]


@rules("aten.linalg_matrix_exp")
def exponential(t: Tracer, a: Tensor) -> Tensor:
    if same(a.numel(), 0):
        return a
    norm = a.double().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = torch.where(norm.isfinite(), norm.log2().ceil().clamp(min=0), 0)
    operands = a / halvings.exp2(), identity(*a.shape[-2:]).expand(a.shape), halvings.long()
    return t.build(a.shape, _exponential, *operands).to(a.dtype)


def _orthogonalized(g: Builder, rows: Value, length: Extent) -> Value:
    """An even number of rows, rotated in pairs until their first `length` elements are orthogonal.

    This is Jacobi's one-sided method. Each step pairs row i of the upper half with row i of the lower half.
    The rows then move around as in a round-robin tournament, so that each pair meets once in a sweep.
    """
    count = rows.shape[-2]
    half, seats = count // 2, g.iota(count)
    upper = g.where(seats.equals(0), seats, g.where(seats.equals(1), half, seats - 1))
    moves = g.where(seats < half, upper, g.where(seats < count - 1, seats + 1, half - 1))
    moves = g.where(g.holding(half).equals(1), seats, moves)

    def dot(a: Value, b: Value) -> Value:
        return reduce(g, "add", narrow(g, a * b, -1, 0, length), [-1])

    def rotate(_: Extent, rows: Value, worst: Value) -> list[Value]:
        a, b = split(g, rows, -2, [half, half])
        aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
        is_skew = abs(ab) > np.finfo(np.float64).eps ** 4
        cotangent = (bb - aa) / (2 * ab)
        size = 1 / (abs(cotangent) + g.map("sqrt", 1 + cotangent * cotangent))
        tangent = g.where(is_skew, g.where(cotangent < 0, -size, size), 0)
        cosine = g.map("rsqrt", 1 + tangent * tangent)
        turned = concatenate(g, [(a - tangent * b) * cosine, (b + tangent * a) * cosine], -2)
        skew = g.where(is_skew, abs(ab) * g.map("rsqrt", aa * bb), 0)
        worst = g.map("maximum", worst, reduce(g, "maximum", skew, range(skew.rank), keep=False))
        return [take(g, turned, moves, rows.rank - 2), worst]

    def sweep(_: Extent, rows: Value, _worst: Value) -> list[Value]:
        return repeat(g, count - 1, [rows, g.constant(0.0)], rotate)

    initial = [rows, g.constant(1.0)]
    return loop(g, initial, sweep, count=_MOST_SWEEPS, condition=lambda _, worst: worst > _NEARLY_ORTHOGONAL)[
        0
    ]


def _rotated(t: Tracer, a: Tensor, gives_rotation: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The singular values s in any order, and matrices q and r of orthogonal rows with `r @ a == s * q`.

    There may be more of them than `a` has, and the others are 0.
    """
    t.require(a.isfinite(), "the matrix holds a value that is not finite")
    count, length = a.shape[-2:]
    scale = a.double().abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
    parts = [a / scale, *([identity(count, count).expand(*a.shape[:-1], -1)] if gives_rotation else [])]
    rows = torch.nn.functional.pad(torch.cat(parts, -1), (0, 0, 0, count % 2))
    rows = t.build(rows.shape, _orthogonalized, rows, length)
    norms = torch.linalg.vector_norm(rows[..., :length], dim=-1, keepdim=True)
    return norms * scale, rows[..., :length] / norms, rows[..., length:]


def _is_tall(a: Tensor) -> bool:
    """Rotating the fewer and longer vectors is quicker."""
    rows, columns = a.shape[-2:]
    return isinstance(rows, int) and isinstance(columns, int) and rows > columns


@rules("aten.linalg_svdvals")
def singular_values(t: Tracer, a: Tensor, _driver: Any = None) -> Tensor:
    count = torch.sym_min(*a.shape[-2:])
    if same(a.numel(), 0):
        return a.new_zeros(*a.shape[:-2], count)
    values = _rotated(t, a.mT if _is_tall(a) else a, False)[0].squeeze(-1)
    return values.sort(descending=True).values.narrow(-1, 0, count).to(a.dtype)


@rules("aten._linalg_svd")
def svd(t: Tracer, a: Tensor, _is_full: bool, gives_vectors: bool, _driver: Any) -> tuple[Tensor, ...]:
    if gives_vectors:
        raise UnsupportedError("the signs of its singular vectors would not be eager mode's")
    return a.new_zeros(0), singular_values(t, a), a.new_zeros(0)


def _symmetric(a: Tensor) -> Tensor:
    """From the lower triangle."""
    return a.tril() + a.tril(-1).mT


@rules("aten.linalg_eigvalsh")
def eigenvalues(t: Tracer, a: Tensor, triangle: str) -> Tensor:
    """Shifted so that none is negative, they are the singular values."""
    whole = _symmetric(a.mT if triangle.upper() == "U" else a).double()
    shift = torch.linalg.vector_norm(whole, dim=(-2, -1))[..., None]
    values = singular_values(t, whole + shift[..., None] * identity(*a.shape[-2:])) - shift
    return values.flip(-1).to(a.dtype)


@rules("aten._linalg_eigh")
def eigh(t: Tracer, a: Tensor, triangle: str, gives_vectors: bool) -> tuple[Tensor, Tensor]:
    if gives_vectors:
        raise UnsupportedError("the signs of its eigenvectors would not be eager mode's")
    return eigenvalues(t, a, triangle), a.new_zeros(0)


@rules("aten.linalg_pinv.atol_rtol_tensor")
def pseudoinverse(
    t: Tracer, a: Tensor, atol: Tensor | None, rtol: Tensor | None, is_symmetric: bool
) -> Tensor:
    if same(a.numel(), 0):
        return a.mT
    if _is_tall(a):
        return pseudoinverse(t, a.mT, atol, rtol, is_symmetric).mT
    values, q, r = _rotated(t, _symmetric(a) if is_symmetric else a, True)
    atol = torch.zeros(()) if atol is None else atol
    if rtol is None:
        size = torch.scalar_tensor(torch.sym_max(*a.shape[-2:]), dtype=torch.float64)
        rtol = torch.where(atol > 0, 0, torch.finfo(a.dtype).eps * size)
    least = torch.maximum(atol[..., None, None], rtol[..., None, None] * values.amax(-2, keepdim=True))
    return (torch.where(values > least, q / values, 0).mT @ r).to(a.dtype)
