"""Random numbers from a counter-based generator, so that they are a pure function of a seed.

An element's bits are its position, enciphered by a key. The key is made from the seed, the number of the
call, the number of the op in the model, and the iteration of each loop around it. No element depends on
another, so the numbers are the same for any vector width and thread count.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from quantir.arithmetic import Array, numpy_dtype
from quantir.arithmetic.functions import FUNCTIONS
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.movement import narrow, select
from quantir.graph.op import DType, Op, Operand, Type, Value
from quantir.graph.ordering import search_sorted
from quantir.graph.reductions import scan
from quantir.shape_library.symbolic import Extent, product

_INT64 = np.dtype(np.int64)
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: Sequence[Any], counter: Sequence[Any], apply: Callable[..., Any]) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds, on pairs of 32-bit words.

    `apply(function, word, other)` computes an elementwise function, where `other` may be a Python number.
    """
    keys = (*key, apply("xor", apply("xor", *key), _PARITY))
    a, b = (apply("add", word, part) for word, part in zip(counter, key, strict=True))
    for group in range(1, 6):
        for count in _ROTATIONS[(group - 1) % 2]:
            a = apply("add", a, b)
            rotated = apply("or", apply("shift_left", b, count), apply("shift_right", b, 32 - count))
            b = apply("xor", rotated, a)
        a = apply("add", a, keys[group % 3])
        b = apply("add", b, apply("add", keys[(group + 1) % 3], group))
    return a, b


class Threefry(Op):
    """Encipher each int64 of `counter` by the int64 `key`, of rank 0: Threefry-2x32 with 20 rounds.

    The low half of an int64 is its first word.
    """

    name = "threefry"
    fold_limit = 1

    def infer(self, key: Value, counter: Value) -> Type:
        if key.rank or (key.dtype, counter.dtype) != (_INT64, _INT64):
            raise ShapeError("it takes one int64 as its key, and int64 counters")
        return counter.shape, _INT64

    def evaluate(self, key: Array, counter: Array) -> Any:
        words = [(x.astype(np.uint32), (x >> 32).astype(np.uint32)) for x in (key, counter)]
        low, high = threefry(
            words[0], words[1], lambda function, a, b: FUNCTIONS[function].evaluate(a, np.uint32(b))
        )
        return high.astype(np.int64) << 32 | low


class Seed(Op):
    """The seed and the number of the call. An importer's emitter makes them an input of the model."""

    def infer(self) -> Type:
        return (2,), _INT64


class StreamNumber(Op):
    """An int64 that no other op of the model has. An importer's emitter counts them."""

    def infer(self) -> Type:
        return (), _INT64


class Stream:
    """The random numbers of one op. Each draw is independent of the others.

    An op with a `seed` of its own depends neither on the caller's seed nor on its place in the model.
    """

    def __init__(self, g: Builder, seed: int | None = None) -> None:
        self.g, self._draws = g, 0
        given = g.apply(Seed())
        first = select(g, given, 0, 0) if seed is None else g.constant(seed, _INT64)
        number = g.apply(StreamNumber()) if seed is None else g.constant(-1, _INT64)
        self._key = functools.reduce(self._mix, [select(g, given, 0, 1), number, *g.iterations], first)

    def _mix(self, key: Value, counter: Value) -> Value:
        return self.g.apply(Threefry(), key, counter)

    def bits(self, shape: Sequence[Extent]) -> Value:
        """Uniform uint64."""
        g, self._draws = self.g, self._draws + 1
        key = self._mix(self._key, g.constant(self._draws, _INT64))
        return cast(g, g.reshape(self._mix(key, g.iota(product(list(shape)))), shape), np.uint64)

    def integers(self, shape: Sequence[Extent], low: Value, high: Value) -> Value:
        """int64 from `low` up to and including `high`, each within 2^-64 of its probability."""
        g, bits = self.g, self.bits(shape)
        span = cast(g, high - low + 1, np.uint64)  # It wraps to 0 for the whole range.
        return cast(g, g.where(span.equals(0), bits, bits % g.map("maximum", span, 1)), _INT64) + low

    def unit(self, shape: Sequence[Extent], dtype: DTypeLike) -> Value:
        """Uniform in [0, 1), on the finest even grid that `dtype` holds."""
        dtype = numpy_dtype(dtype)
        digits = ml_dtypes.finfo(dtype).nmant + 1
        whole = self._field(self.bits(shape), 64 - digits, digits, _computed_in(dtype))
        return cast(self.g, whole * 2.0**-digits, dtype)

    def open_unit(self, shape: Sequence[Extent], dtype: DTypeLike) -> Value:
        """Uniform in (0, 1), in at least single precision. Its logarithm is finite and not zero."""
        dtype = _computed_in(dtype)
        digits = np.finfo(dtype).nmant
        return (self._field(self.bits(shape), 64 - digits, digits, dtype) + 0.5) * 2.0**-digits

    def uniform(self, shape: Sequence[Extent], dtype: DTypeLike, low: float, high: float) -> Value:
        """In [low, high). A number that rounds to `high` becomes `low`."""
        g, unit = self.g, self.unit(shape, dtype)
        if (low, high) == (0, 1):
            return unit
        numbers = cast(g, widened(g, unit) * (high - low) + low, dtype)
        return g.where(numbers.equals(high), low, numbers)

    def normal(self, shape: Sequence[Extent], dtype: DTypeLike) -> Value:
        """Standard normal, in at least single precision, by the Box-Muller transform."""
        g, dtype = self.g, _computed_in(dtype)
        if dtype == np.float64:
            height, turn = self.open_unit(shape, dtype), self.unit(shape, dtype)
        else:  # 31 bits reach 6.6 standard deviations.
            bits = self.bits(shape)
            height = (self._field(bits, 33, 31, dtype) + 0.5) * 2.0**-31
            turn = self._field(bits, 0, 24, dtype) * 2.0**-24
        return g.map("sqrt", g.map("log", height) * -2) * g.map("sin", (turn - 0.5) * math.tau)

    def bernoulli(self, shape: Sequence[Extent], probability: Operand) -> Value:
        """Booleans. The probability is a number, or floats that broadcast to `shape`."""
        if not isinstance(probability, Value):
            return self.unit(shape, np.float32) < probability
        probability = widened(self.g, probability)
        return self.unit(shape, probability.dtype) < probability

    def categorical(self, weights: Value, count: Extent) -> Value:
        """For each row of a matrix, `count` column numbers, each as likely as its share of the row's sum."""
        g, (rows, columns) = self.g, weights.shape
        g.require_at_most(1, columns, "it has no classes to draw from")
        sums = scan(g, "add", widened(g, weights), 1)
        targets = self.unit((rows, count), sums.dtype) * narrow(g, sums, 1, columns - 1, 1)
        return g.map("minimum", search_sorted(g, sums, targets, right=True), columns - 1)

    def _field(self, bits: Value, start: int, width: int, dtype: DType) -> Value:
        """`width` of the bits, as a float. CPUs convert signed 32-bit integers fastest."""
        field = self.g.map("shift_right", bits, start) & (2**width - 1)
        return cast(self.g, cast(self.g, field, np.int32 if width < 32 else _INT64), dtype)


def _computed_in(dtype: DTypeLike) -> DType:
    return np.dtype(np.float64 if numpy_dtype(dtype) == np.float64 else np.float32)
