"""Matrix factorizations and solvers. They work in float64, and fail the call where eager mode raises."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same_shape
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Value, matrices

aten = torch.ops.aten
rules = Rules("Matrix factorizations")


def _stacks(t: Tracer, batch: Sequence[Size], *operands: Tensor) -> list[Value]:
    """Matrices that broadcast to the axes `batch`, as `graph.matrices` takes them."""
    wide = (x.double() if x.is_floating_point() else x.long() for x in operands)
    return [t.value(x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:])) for x in wide]


def _unstacked(t: Tracer, value: Value, batch: Sequence[Size], *sizes: Size) -> Tensor:
    return t.traced(t.g.reshape(value, t.for_builder([*batch, *sizes])), (*batch, *sizes))


def _updated(
    t: Tracer, function: Callable[..., Value], *operands: Tensor, like: int, **options: bool
) -> Tensor:
    """What `function` gives, which has the rows and columns of the operand `like`."""
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in operands))
    result = function(t.g, *_stacks(t, batch, *operands), **options)
    return _unstacked(t, result, batch, *operands[like].shape[-2:])


def _factored(t: Tracer, function: Callable[..., list[Value]], a: Tensor) -> tuple[Tensor, Tensor]:
    """The packed factors that `function` gives, and its number for each step."""
    *batch, rows, columns = a.shape
    packed, steps = function(t.g, *_stacks(t, batch, a))
    return _unstacked(t, packed, batch, rows, columns), _unstacked(
        t, steps, batch, torch.sym_min(rows, columns)
    )


def identity(rows: Size, columns: Size) -> Tensor:
    return (torch.arange(rows)[:, None] == torch.arange(columns)).double()


def _diagonal(a: Tensor) -> Tensor:
    steps = torch.arange(torch.sym_min(*a.shape[-2:]))
    return a[..., steps, steps]


def _first(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first step that failed, counted from 1, or else 0."""
    return ((failed.cumsum(-1) == 0).sum(-1) + 1).remainder(failed.shape[-1] + 1).int()


@rules("aten._linalg_check_errors", folds=False)
def check_errors(t: Tracer, info: Tensor, name: str, _is_matrix: bool = False) -> None:
    t.require(
        info == 0, f"{name}: the matrix is {'not positive definite' if 'cholesky' in name else 'singular'}"
    )


def _info(t: Tracer, failed: Tensor, name: str, checks: bool) -> Tensor:
    if checks:
        check_errors(t, failed.int(), name)
    return _first(failed)


# Triangular systems


def _substitute(t: Tracer, a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    return _updated(t, matrices.solve_triangular, a, b, like=1, upper=upper, unit=unit)


@rules("aten.linalg_solve_triangular")
def solve_triangular(t: Tracer, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    x = _substitute(t, a, b, upper, unit) if left else _substitute(t, a.mT, b.mT, not upper, unit).mT
    return x.to(b.dtype)


@rules("aten.triangular_solve")
def triangular_solve(
    t: Tracer, b: Tensor, a: Tensor, upper: bool, transposed: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    x = _substitute(t, a.mT if transposed else a, b, upper != transposed, unit)
    return x.to(b.dtype), a.expand(*x.shape[:-2], -1, -1)


# Cholesky


@rules("aten.linalg_cholesky_ex")
def cholesky_with_info(t: Tracer, a: Tensor, upper: bool, checks: bool) -> tuple[Tensor, Tensor]:
    lower = _updated(t, matrices.cholesky, a.mT if upper else a, like=0)
    return (lower.mT if upper else lower).to(a.dtype), _info(t, _diagonal(lower).isnan(), "cholesky", checks)


@rules("aten.cholesky")
def cholesky(t: Tracer, a: Tensor, upper: bool) -> Tensor:
    return cholesky_with_info(t, a, upper, True)[0]


@rules("aten.cholesky_solve")
def cholesky_solve(t: Tracer, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return _substitute(t, lower.mT, _substitute(t, lower, b, False), True).to(factor.dtype)


@rules("aten.cholesky_inverse")
def cholesky_inverse(t: Tracer, factor: Tensor, upper: bool) -> Tensor:
    t.require(_diagonal(factor) != 0, "cholesky_inverse: the matrix is singular")
    return cholesky_solve(t, identity(*factor.shape[-2:]), factor, upper)


# LU. PyTorch counts pivots from 1.


def _lu(t: Tracer, a: Tensor, name: str = "", checks: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """With the factors still in float64."""
    packed, pivots = _factored(t, matrices.lu, a)
    return packed, pivots.int() + 1, _info(t, _diagonal(packed) == 0, name, checks)


def _permuted(t: Tracer, b: Tensor, pivots: Tensor, inverse: bool = False) -> Tensor:
    return _updated(t, matrices.permuted, b, pivots[..., None] - 1, like=0, inverse=inverse)


@rules("aten.linalg_lu_factor_ex")
def lu_factor(t: Tracer, a: Tensor, pivots: bool, checks: bool) -> tuple[Tensor, ...]:
    if not pivots:
        raise UnsupportedError("it does not pivot")
    packed, *rest = _lu(t, a, "lu_factor", checks)
    return packed.to(a.dtype), *rest


@rules("aten.lu_unpack")
def lu_unpack(
    t: Tracer, packed: Tensor, pivots: Tensor, gives_factors: bool, gives_order: bool
) -> tuple[Tensor, ...]:
    rows, count, nothing = packed.shape[-2], torch.sym_min(*packed.shape[-2:]), packed.new_zeros(0)
    order = (
        _permuted(t, identity(rows, rows), pivots, inverse=True).to(packed.dtype) if gives_order else nothing
    )
    if not gives_factors:
        return order, nothing, nothing.clone()
    lower = packed.narrow(-1, 0, count).tril(-1) + identity(rows, count).to(packed.dtype)
    return order, lower, packed.narrow(-2, 0, count).triu()


@rules("aten.linalg_lu")
def lu_unpacked(t: Tracer, a: Tensor, pivots: bool) -> tuple[Tensor, ...]:
    packed, swaps, _ = lu_factor(t, a, pivots, False)
    return lu_unpack(t, packed, swaps, True, True)


@rules("aten.linalg_lu_solve")
def lu_solve(t: Tracer, packed: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    if not left:
        return lu_solve(t, packed, pivots, b.mT, True, not adjoint).mT
    if adjoint:
        x = _substitute(t, packed.mT, _substitute(t, packed.mT, b, False), True, unit=True)
        return _permuted(t, x, pivots, inverse=True).to(b.dtype)
    return _substitute(t, packed, _substitute(t, packed, _permuted(t, b, pivots), False, unit=True), True).to(
        b.dtype
    )


@rules("aten._linalg_solve_ex")
def solve(t: Tracer, a: Tensor, b: Tensor, left: bool, checks: bool) -> tuple[Tensor, ...]:
    packed, pivots, info = _lu(t, a, "solve", checks)
    is_vector = b.ndim == 1 or same_shape(b.shape, a.shape[:-1])
    x = lu_solve(t, packed, pivots, b[..., None] if is_vector else b, left, False)
    return x[..., 0] if is_vector else x, packed.to(a.dtype), pivots, info


@rules("aten.linalg_inv_ex")
def inverse(t: Tracer, a: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    packed, pivots, info = _lu(t, a, "inv", checks)
    return lu_solve(t, packed, pivots, identity(*a.shape[-2:]), True, False).to(a.dtype), info


@rules("aten._linalg_det")
def determinant(t: Tracer, a: Tensor) -> tuple[Tensor, None, None]:
    """The other results serve only training."""
    return t.build(a.shape[:-2], matrices.determinant, a), None, None


@rules("aten._linalg_slogdet")
def log_determinant(t: Tracer, a: Tensor) -> tuple[Tensor, ...]:
    packed, pivots, _ = _lu(t, a)
    factors = torch.where(pivots == torch.arange(a.shape[-1]) + 1, 1, -1) * _diagonal(packed)
    return (
        factors.sign().prod(-1).to(a.dtype),
        factors.abs().log().sum(-1).to(a.dtype),
        packed.to(a.dtype),
        pivots,
    )


# QR


@rules("aten.geqrf")
def reflections(t: Tracer, a: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.to(a.dtype) for each in _factored(t, matrices.householder, a))


@rules("aten.ormqr")
def apply_reflections(
    t: Tracer, vectors: Tensor, taus: Tensor, a: Tensor, left: bool, transposed: bool
) -> Tensor:
    if not left:
        return apply_reflections(t, vectors, taus, a.mT, True, not transposed).mT
    return _updated(
        t, matrices.apply_reflections, vectors, taus[..., None], a, like=2, transposed=transposed
    ).to(a.dtype)


@rules("aten.linalg_householder_product")
def product_of_reflections(t: Tracer, vectors: Tensor, taus: Tensor) -> Tensor:
    return apply_reflections(t, vectors, taus, identity(*vectors.shape[-2:]), True, False).to(vectors.dtype)


@rules("aten.linalg_qr")
def qr(t: Tracer, a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, taus = _factored(t, matrices.householder, a)
    count = a.shape[-2] if mode == "complete" else taus.shape[-1]
    q = (
        a.new_zeros(0)
        if mode == "r"
        else apply_reflections(t, packed, taus, identity(a.shape[-2], count), True, False)
    )
    return q.to(a.dtype), packed.narrow(-2, 0, count).triu().to(a.dtype)
