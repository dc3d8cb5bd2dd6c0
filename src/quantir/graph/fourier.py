"""Discrete Fourier transforms of any length, in n log n. None divides by the length.

The length decides the method:

| Length | Method |
|---|---|
| Short | A product with the transform's matrix |
| No prime factor above 13 | Stockham's algorithm: a pass of `butterflies` for each factor |
| Any other | Bluestein's algorithm: a convolution, by transforms of a longer length |
| Known only at run time | The same, with a loop over passes of radix 2 |

A real signal of even length is transformed as a complex one of half that length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.contractions import matmul
from quantir.graph.control_flow import repeat
from quantir.graph.elementwise import common_dtype
from quantir.graph.movement import along, concatenate, extend, move_axis, narrow, reverse, select, stack, take
from quantir.graph.op import SMALL, DType, Op, Type, Value
from quantir.graph.reductions import reduce
from quantir.shape_library import compatible, show
from quantir.shape_library.dims import affine
from quantir.shape_library.symbolic import Extent, maximum, minimum, product

_RADICES = (8, 4, 13, 11, 7, 5, 3, 2)
"""In the order of the passes. After a wide first pass, whole vectors share each twiddle factor."""

_SHORT, _SHORT_REAL, _SHORT_UNFACTORED = 16, 64, 128
"""The longest for which a matmul is quicker than passes, than those and untangling, and than Bluestein's."""

_LONGEST_TABULATED = 2**24
"""Longer transforms compute their twiddle factors in each call."""


class Complex(NamedTuple):
    """Two float tensors of one shape and dtype."""

    real: Value
    imag: Value

    @staticmethod
    def of(g: Builder, x: Value) -> Complex:
        return Complex(x, g.broadcast(g.constant(0, x.dtype), x.shape))

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def times(self, other: Complex) -> Complex:
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def swapped(self) -> Complex:
        """Swapping the parts before and after a transform makes it the inverse."""
        return Complex(self.imag, self.real)


@dataclass(frozen=True)
class Butterflies(Op):
    """One pass of a fast Fourier transform, whose radix r is at most 16.

    `real` and `imag` are the parts of x, which is [batch, r, groups, stride]. The result is
    [batch, 2, groups, r, stride]. At `[b, :, p, j, s]` it has the two parts of
    `twiddles[j, p] * sum(x[b, q, p, s] * exp(-2 pi i q j / r) for q)`. The twiddle factors are
    [2, r, groups], and count as 1 where j is 0 or if they are left out.
    """

    name = "butterflies"
    fold_limit = SMALL

    def infer(self, real: Value, imag: Value, twiddles: Value | None = None) -> Type:
        if real.rank != 4 or real.shape[1] not in range(2, 17) or not compatible(real.shape, imag.shape):
            raise ShapeError(
                f"{show(real.shape)} and {show(imag.shape)} are not [batch, radix, groups, stride]"
            )
        batch, radix, groups, stride = real.shape
        if twiddles is not None and not compatible(twiddles.shape, (2, radix, groups)):
            raise ShapeError(
                f"its twiddle factors are {show(twiddles.shape)}, not {show((2, radix, groups))}"
            )
        if not real.is_float or common_dtype(real, imag) != common_dtype(real, twiddles or real):
            raise ShapeError(f"it is not defined on {real.dtype.name}")
        return (batch, 2, groups, radix, stride), real.dtype

    def evaluate(self, real: Array, imag: Array, twiddles: Array | None = None) -> Array:
        sums = np.fft.fft(real + 1j * imag.astype(np.float64), axis=1)
        if twiddles is not None:
            sums[:, 1:] *= (twiddles[0] + 1j * twiddles[1])[1:, :, None]
        return np.stack([sums.real, sums.imag], 1).swapaxes(2, 3)


@dataclass(frozen=True)
class Frames(Op):
    """Windows of the input's last axis, `step` apart. That axis becomes two: [count, `length`]."""

    length: int
    step: int

    name = "frames"
    fold_limit = SMALL

    def infer(self, input: Value) -> Type:
        if not input.rank or min(self.length, self.step) < 1:
            raise ShapeError("its input needs an axis, and its length and step must be positive")
        *batch, size = input.shape
        return (*batch, affine(size, 1, self.step - self.length, self.step), self.length), input.dtype

    def evaluate(self, x: Array) -> Array:
        return np.lib.stride_tricks.sliding_window_view(x, self.length, -1)[..., :: self.step, :]


def roots_of_unity(powers: Any, n: int) -> Array:
    """`exp(-2 pi i powers / n)`, exact at each quarter turn."""
    powers = np.asarray(powers) % n
    roots = np.exp(powers * (-2j * np.pi / n))
    return np.where(4 * powers % n == 0, np.round(roots), roots)


# What importers call. Operands are float32 or float64.


def fft(g: Builder, z: Complex, axis: int, inverse: bool = False) -> Complex:
    if inverse:
        return fft(g, z.swapped(), axis).swapped()
    return _transform(g, z.map(lambda x: _as_columns(g, x, axis))).map(_restorer(g, z.real, axis))


def rfft(g: Builder, x: Value, axis: int) -> Complex:
    """The first `n // 2 + 1` bins of a real signal. The rest are their conjugates."""
    return _real_transform(g, _as_columns(g, x, axis)).map(_restorer(g, x, axis))


def irfft(g: Builder, z: Complex, axis: int, n: Extent) -> Value:
    """The real signal of length `n` with these first bins. It ignores imaginary parts that must be 0."""
    bins = z.map(lambda x: _as_columns(g, resized(g, x, axis, n // 2 + 1), axis))
    return _restorer(g, z.real, axis)(_inverse_real_transform(g, bins, n))


def resized(g: Builder, x: Value, axis: int, n: Extent) -> Value:
    """`x`, cut or extended with zeros to `n` elements along `axis`."""
    x = narrow(g, x, axis, 0, minimum(n, x.shape[axis]))
    missing = [n - size if i == axis else 0 for i, size in enumerate(x.shape)]
    return extend(g, x, [0] * x.rank, missing, g.constant(0, x.dtype))


def frames(g: Builder, x: Value, length: Extent, step: Extent) -> Value:
    """Windows of the last axis, which becomes two: [count, length]."""
    g.require_at_most(1, step, "the step between frames must be positive")
    g.require_at_most(length, x.shape[-1], f"a frame of {length} does not fit in a signal of {x.shape[-1]}")
    if isinstance(length, int) and isinstance(step, int):
        return g.apply(Frames(length, step), x)
    starts = g.iota((x.shape[-1] - length) // step + 1) * step
    return take(g, x, along(g, starts, 0, 2) + g.iota(length), x.rank - 1)


def _as_columns(g: Builder, x: Value, axis: int) -> Value:
    g.require_at_most(1, x.shape[axis], "the length of a Fourier transform must be positive")
    return g.reshape(x, [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])


def _restorer(g: Builder, original: Value, axis: int) -> Callable[[Value], Value]:
    return lambda x: g.reshape(x, [*original.shape[:axis], x.shape[1], *original.shape[axis + 1 :]])


# The rest take [batch, n, stride], and transform along n.


def _transform(g: Builder, z: Complex) -> Complex:
    n = z.real.shape[1]
    if not isinstance(n, int) or n > _LONGEST_TABULATED:
        return _bluestein_at_run_time(g, z)
    if n == 1:
        return z
    radices = _factorize(n)
    if n <= _SHORT or (radices is None and n <= _SHORT_UNFACTORED):
        return _by_matrix(g, z, n)
    return _bluestein(g, z, n) if radices is None else _stockham(g, z, n, radices)


def _factorize(n: int) -> list[int] | None:
    radices = []
    for radix in _RADICES:
        while n % radix == 0 and (radix, n % 32) != (8, 16):  # 4 x 4 is quicker than 8 x 2.
            radices.append(radix)
            n //= radix
    return radices if n == 1 else None


def _table(g: Builder, dtype: DType, shape: tuple[int, ...], compute: Callable[[], Array]) -> Value:
    """The real and the imaginary parts of a complex constant, as [2, *shape]."""

    def read() -> Array:
        table = compute().reshape(shape)
        return np.stack([table.real, table.imag]).astype(dtype)

    return g.deferred(dtype, (2, *shape), read)


def _parts(g: Builder, x: Value, axis: int) -> Complex:
    return Complex(select(g, x, axis, 0), select(g, x, axis, 1))


def _column(g: Builder, dtype: DType, n: int, compute: Callable[[], Array]) -> Complex:
    return _parts(g, _table(g, dtype, (n, 1), compute), 0)


def _by_matrix(g: Builder, parts: Sequence[Value], bins: int) -> Complex:
    """The first `bins` of a signal that has a real part, and perhaps an imaginary one."""
    batch, n, stride = parts[0].shape
    assert isinstance(n, int)
    roots = roots_of_unity(np.outer(range(n), range(bins)), n)
    rows = np.concatenate([roots, 1j * roots][: len(parts)])
    matrix = g.constant(np.hstack([rows.real, rows.imag]), parts[0].dtype)
    sums = matmul(g, move_axis(g, concatenate(g, parts, 1), 1, 2), matrix)
    return _parts(g, move_axis(g, g.reshape(sums, [batch, stride, 2, bins]), 1, 3), 1)


def _pass(g: Builder, z: Complex, radix: int, groups: Extent, stride: Extent, *twiddles: Value) -> Complex:
    shape = z.real.shape
    operands = z.map(lambda x: g.reshape(x, [shape[0], radix, groups, stride]))
    return _parts(g, g.apply(Butterflies(), *operands, *twiddles), 1).map(lambda x: g.reshape(x, shape))


def _stockham(g: Builder, z: Complex, n: int, radices: Sequence[int]) -> Complex:
    """Each pass turns a transform into `radix` shorter ones, which lie interleaved. No reordering is left."""

    def twiddles(radix: int, groups: int) -> Value:
        def compute() -> Array:
            return roots_of_unity(np.outer(range(radix), np.arange(groups)), radix * groups)

        return _table(g, z.real.dtype, (radix, groups), compute)

    stride = z.real.shape[2]
    for radix in radices:
        n //= radix
        z = _pass(g, z, radix, n, stride, *([twiddles(radix, n)] if n > 1 else []))
        stride *= radix
    return z


def _convolve(
    g: Builder, z: Complex, chirp: Complex, response: Complex, transform: Callable[..., Complex]
) -> Complex:
    """As 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution between two products with a chirp.

    `response` is the transform of the conjugate chirp, laid out on a circle, and divided by its length.
    """
    n, longer = z.real.shape[1], response.real.shape[-2]
    spectrum = transform(g, z.times(chirp).map(lambda x: resized(g, x, 1, longer)))
    circle = transform(g, spectrum.times(response).swapped()).swapped()
    return circle.map(lambda x: narrow(g, x, 1, 0, n)).times(chirp)


def _bluestein(g: Builder, z: Complex, n: int) -> Complex:
    least, dtype = 2 * n - 1, z.real.dtype
    longer = min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))

    @functools.cache
    def chirp() -> Array:
        return roots_of_unity(np.arange(n) ** 2, 2 * n)

    def response() -> Array:
        circle = np.concatenate([chirp(), np.zeros(longer - least), chirp()[:0:-1]])
        return np.fft.fft(circle.conj()) / longer

    return _convolve(g, z, _column(g, dtype, n, chirp), _column(g, dtype, longer, response), _transform)


def _bluestein_at_run_time(g: Builder, z: Complex) -> Complex:
    n, dtype = z.real.shape[1], z.real.dtype

    def roots(powers: Value, order: Extent) -> Complex:
        nearest = (powers + order // 2) % order - order // 2  # A small angle is rounded less.
        angles = cast(g, nearest, dtype) / order * (-2 * np.pi)
        return Complex(g.map("cos", angles), g.map("sin", angles))

    # The circle has `2 * half` points, where `half` is the least power of two that is at least n.
    powers_of_two = g.constant(2 ** np.arange(41))
    passes = g.reshape(reduce(g, "add", cast(g, powers_of_two < n, np.int64), [0]), []) + 1
    half = g.abbreviated(maximum(g.extents(g.map("shift_left", g.constant(1), passes - 1))[0], 1))
    twiddles = roots(g.iota(half), 2 * half)
    transform = functools.partial(_pease, half=half, passes=g.extents(passes)[0], twiddles=twiddles)

    at = g.reshape(g.iota(2 * half), [1, 2 * half, 1])
    distance, steps = g.map("minimum", at, g.holding(2 * half) - at), along(g, g.iota(n), 0, 2)
    circle = roots(-distance * distance, 2 * n).map(lambda x: g.where(distance < n, x / (2 * half), 0))
    return _convolve(g, z, roots(steps * steps, 2 * n), transform(g, circle), transform)


def _pease(g: Builder, z: Complex, half: Extent, passes: Extent, twiddles: Complex) -> Complex:
    """A transform of `2 * half` points, by passes that all have one shape. They reverse each bin's bits."""
    at, groups = g.iota(2 * half), g.iota(half)

    def step(number: Extent, real: Value, imag: Value, reversed_bits: Value) -> list[Value]:
        powers = g.map("shift_left", g.map("shift_right", groups, number), number)
        factors = g.broadcast(
            g.reshape(take(g, stack(g, twiddles, 0), powers, 1), [2, 1, half]), [2, 2, half]
        )
        result = _pass(g, Complex(real, imag), 2, half, real.shape[2], factors)
        return [*result, reversed_bits * 2 + (g.map("shift_right", at, number) & 1)]

    *parts, order = repeat(g, passes, [*z, at * 0], step)
    return Complex(*parts).map(lambda x: take(g, x, order, 1))


# Real signals.


def _is_halved(n: Extent) -> bool:
    return isinstance(n, int) and n % 2 == 0 and n <= _LONGEST_TABULATED


def _untangle(g: Builder, z: Complex, n: int, inverse: bool) -> Complex:
    """From the bins of a real signal's even samples plus i times its odd ones to its own, or the inverse.

    `z` has `n // 2 + 1` bins, and each result mixes one with the conjugate of its mirror image.
    """
    bins, sign, scale = n // 2 + 1, -1 if inverse else 1, 1 if inverse else 0.5

    def term(x: Value, side: int, unit: complex) -> Complex:
        def factors() -> Array:
            mix = scale * unit * (1 + side * sign * 1j * roots_of_unity(sign * np.arange(bins), n))
            if inverse and unit != 1:  # The first and the last bin count as real.
                mix[0] = 0
            return mix

        return _column(g, x.dtype, bins, factors).map(lambda factor: x * factor)

    mirrored = z.map(lambda x: reverse(g, x, [1]))
    # In this order, the imaginary terms cancel exactly in the first and the last bin.
    reals = term(z.real, -1, 1).plus(term(mirrored.real, 1, 1))
    return reals.plus(term(z.imag, -1, 1j).plus(term(mirrored.imag, 1, -1j)))


def _with_real_ends(g: Builder, z: Complex, n: Extent) -> Complex:
    at = along(g, g.iota(z.real.shape[1]), 0, 2)
    return Complex(z.real, g.where(at.equals(0) | (at * 2).equals(n), 0, z.imag))


def _real_transform(g: Builder, x: Value) -> Complex:
    batch, n, stride = x.shape
    if isinstance(n, int) and n <= _SHORT_REAL:
        return _by_matrix(g, [x], n // 2 + 1)
    if not isinstance(n, int) or not _is_halved(n):
        whole = _transform(g, Complex.of(g, x))
        return _with_real_ends(g, whole.map(lambda part: narrow(g, part, 1, 0, n // 2 + 1)), n)
    half = _transform(g, _parts(g, g.reshape(x, [batch, n // 2, 2, stride]), 2))
    circle = half.map(lambda part: concatenate(g, [part, narrow(g, part, 1, 0, 1)], 1))
    return _untangle(g, circle, n, inverse=False)


def _inverse_real_transform(g: Builder, z: Complex, n: Extent) -> Value:
    batch, bins, stride = z.real.shape
    if not isinstance(n, int) or not _is_halved(n):
        at = g.iota(n)
        real, imag = _with_real_ends(g, z, n).map(
            lambda x: take(g, x, g.map("minimum", at, g.holding(n) - at), 1)
        )
        return _transform(g, Complex(g.where(along(g, at, 0, 2) < bins, imag, -imag), real)).imag
    half = _untangle(g, z, n, inverse=True).map(lambda x: narrow(g, x, 1, 0, n // 2))
    return g.reshape(stack(g, _transform(g, half.swapped()).swapped(), 2), [batch, n, stride])
