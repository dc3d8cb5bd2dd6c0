"""The builder that importers and decompositions call.

It knows each value's dtype, symbolic shape and, where it can, contents. Ops on constants and on sizes are
folded as they are made, which is how a Shape, Gather, Concat, Reshape chain becomes one reshape to
`[batch, seq, 12, 32]`. The rest go to an emitter. Shape inference has one that keeps nothing, and so needs
neither MLIR nor the weights.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.graph.elementwise import Cast, Elementwise, Select, common_dtype, function_on
from quantir.graph.indexing import INDEXED, Gather, Iota
from quantir.graph.op import SMALL, DType, Op, Operand, UndecidedError, Value, fold
from quantir.graph.sizes import Emitter, Origin, Sizes
from quantir.graph.views import Alias, Broadcast, Reshape
from quantir.shape_library import broadcast_shape, show
from quantir.shape_library.movement import broadcast_extent, may_stretch
from quantir.shape_library.symbolic import Extent, Extents, Size, at_most

MAX_OPS = 1_000_000
MAX_RANK = 32
MAX_ELEMENTS = 2**40
_MOST_SIZES = 64  # In one tensor.
_DEEPEST_FOLD = 60  # Constants are read recursively.


def check_size(shape: tuple[int, ...], what: str) -> None:
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"{what} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InvalidModelError(
            f"{what} has the impossible size {list(shape)}; a tensor holds from 0 to 2^40 elements"
        )


class Builder(Sizes):
    """With `checks`, a symbolic size may turn out to be 1 and broadcast, as in NumPy.

    Without, symbolic sizes that meet are equal, as they are in IR and after `torch.export`.
    """

    def __init__(
        self, emitter: Emitter | None = None, *, checks: bool = True, folds_all: bool = False
    ) -> None:
        super().__init__(emitter or Emitter(), checks)
        self._folds_all = folds_all
        self._count = 0
        self._proxy = weakref.proxy(self)

    # Values

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(contents)
            array = array if dtype is None else array.astype(numpy_dtype(dtype))
        return Value(array.dtype, array.shape, lambda: array, builder=self._proxy)

    def deferred(self, dtype: DType, shape: Extents, read: Callable[[], Array], depth: int = 0) -> Value:
        """A constant that is read once, and only if its contents are needed."""
        return Value(dtype, shape, functools.cache(read), depth=depth, builder=self._proxy)

    def holding(self, sizes: Extent | Sequence[Extent] | Array, dtype: DTypeLike = np.int64) -> Value:
        """A tensor that holds the given sizes."""
        array = np.array(sizes, object)
        if not any(isinstance(size, Size) for size in array.flat):
            return self.constant(array, dtype)
        array.flat[:] = [self.abbreviated(size, signed=not at_most(0, size)) for size in array.flat]
        return Value(numpy_dtype(dtype), array.shape, sizes=array, builder=self._proxy)

    def unknown(self, dtype: DTypeLike, shape: Sequence[Extent | str | None]) -> Value:
        """A value that is computed at run time. Each None or name in its shape becomes a new symbol."""
        value = Value(numpy_dtype(dtype), (), builder=self._proxy)
        value.shape = tuple(
            self.new_symbol(size or "", Origin(value, "axis", axis))
            if size is None or isinstance(size, str)
            else self.abbreviated(size)
            for axis, size in enumerate(shape)
        )
        check_size(tuple(size if isinstance(size, int) else 1 for size in value.shape), "a value")
        return value

    def extents(self, value: Value) -> list[Extent]:
        """The elements of a short integer tensor. Those that only a run can tell become symbols."""
        count = value.count
        if value.dtype.kind not in "iu" or value.rank > 1:
            raise ShapeError(f"expected a list of integers, but found {value.dtype.name}{show(value.shape)}")
        if not isinstance(count, int) or count > (SMALL if value.is_known else _MOST_SIZES):
            raise UnsupportedError(f"a list of sizes has {count} entries, but must have a small fixed number")
        if value.is_known:
            sizes: list[Extent] = value.contents().reshape(-1).tolist()
            return sizes
        return [self.new_symbol("", Origin(value, "element", i), signed=True) for i in range(count)]

    def size_in(self, value: Value) -> Extent:
        """The element of an integer tensor of rank 0, which is known not to be negative."""
        return self.new_symbol("", Origin(value, "element", 0))

    def integers(self, value: Value, what: str) -> list[int]:
        """The elements of an integer tensor that has to be constant."""
        integers = [size for size in self.extents(value) if isinstance(size, int)]
        if len(integers) != value.count:
            raise UnsupportedError(f"its {what} must be constant, but depend on the model's inputs")
        return integers

    # Ops

    def apply(self, op: Op, *operands: Value) -> Value:
        """The op's result, folded if it can be."""
        shape, dtype = op.infer(*operands)
        result = self.unknown(dtype, shape)
        if (folded := self._fold(op, operands, result)) is not None:
            return folded
        self._count += 1
        if self._count > MAX_OPS:
            raise UnsupportedError(f"the model expands to more than {MAX_OPS:,} ops")
        with self.emitting([result]):
            self.emitter.emit(op, operands, result)
        return result

    def emitting(self, results: Sequence[Value]) -> AbstractContextManager[None]:
        """The context in which `results` are emitted."""
        return nullcontext()

    def _fold(self, op: Op, operands: Sequence[Value], result: Value) -> Value | None:
        if op.evaluate is None or not all(value.is_known for value in operands):
            return None
        depth = 1 + max(value.depth for value in operands)
        fields = [each for field in vars(op).values() for each in (field if type(field) is tuple else ())]
        if depth > _DEEPEST_FOLD or any(isinstance(size, Size) for size in (*result.shape, *fields)):
            return None
        count = math.prod(size for size in result.shape if isinstance(size, int))
        if all(value.read is not None for value in operands):
            if (count > op.fold_limit and not self._folds_all) or op.fails(*operands):
                return None
            dtype = result.dtype
            return self.deferred(
                dtype, result.shape, lambda: fold(op, [x.contents() for x in operands], dtype), depth
            )
        if not all(at_most(value.count, _MOST_SIZES) for value in (*operands, result)):
            return None
        try:
            if op.moves_elements and op.fails(*operands):
                return None
            sizes = op.evaluate_sizes(*(value.contents().astype(object) for value in operands))
        except UndecidedError:
            return None
        return self.holding(sizes, result.dtype)

    # Elementwise functions, and the broadcasting that they need

    def map(self, function: str, *operands: Operand) -> Value:
        """One of `arithmetic.functions`, or "where". A number or a size takes the last tensor's dtype."""
        dtype = next(value.dtype for value in reversed(operands) if isinstance(value, Value))
        values = [x if isinstance(x, Value) else self._number(x, dtype) for x in operands]
        common_dtype(*values[function == "where" :])
        shape, values = self.align(values)
        function = function_on(dtype, function)
        op = Select() if function == "where" else Elementwise(function, values[-1].is_unsigned)
        return self.apply(op, *(self.at_rank(x, len(shape)) for x in values))

    def _number(self, number: float | Extent, dtype: DType) -> Value:
        if not isinstance(number, Size):
            return self.constant(number, dtype)
        size = self.holding(number)
        return size if size.dtype == dtype else self.apply(Cast(dtype, False, dtype.kind == "u"), size)

    def where(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        return self.map("where", condition, chosen, other)

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.map("minimum", self.map("maximum", x, low), high)

    def at_rank(self, x: Value, rank: int) -> Value:
        """`x` with unit axes in front, as broadcasting reads it. A value of rank 0 stays so."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape) if x.rank else x

    def reshape(self, x: Value, shape: Sequence[Extent]) -> Value:
        if tuple(shape) == x.shape:
            return x
        shape = tuple(map(self.abbreviated, shape))
        if (excess := x.count - math.prod(shape)) != 0:
            self.require_zero(excess, f"{show(x.shape)} cannot be reshaped to {show(shape)}")
        return self.apply(Reshape(shape), x)

    def iota(self, count: Extent) -> Value:
        """0, 1, ... as int64."""
        count = self.abbreviated(count)
        return self.apply(Iota((count,)), self.holding(count))

    def broadcast(self, x: Value, shape: Sequence[Extent]) -> Value:
        if tuple(shape) == x.shape:
            return x
        shape, first = tuple(map(self.abbreviated, shape)), len(shape) - x.rank
        self.require_broadcast(x.shape, shape)
        for axis, (size, target) in enumerate(zip(x.shape, shape[first:], strict=True)):
            if self.checks and may_stretch(size, target):
                follows = tuple(INDEXED if i == axis else i for i in range(x.rank))
                x = self.apply(Gather(follows, axis), x, self.map("minimum", self.iota(target), size - 1))
        padded = (1,) * first + x.shape
        added = tuple(axis for axis, size in enumerate(padded) if size == 1 and shape[axis] != 1)
        kept = [axis for axis in range(len(shape)) if axis not in added]
        x = self.reshape(x, [padded[axis] for axis in kept])
        if x.shape != (wanted := tuple(shape[axis] for axis in kept)):
            x = self.apply(Alias(wanted, x.dtype), x)
        return self.apply(Broadcast(shape, added), x) if added else x

    def require_broadcast(self, shape: Sequence[Extent], to: Extents) -> None:
        problem = f"{show(shape)} does not broadcast to {show(to)}"
        if len(shape) > len(to):
            raise ShapeError(problem)
        for size, target in zip(reversed(shape), reversed(to), strict=False):
            if size != 1:
                self.require_zero((size - target) * (size - 1 if may_stretch(size, target) else 1), problem)

    def common_shape(self, *shapes: Extents) -> Extents:
        shape = broadcast_shape(*shapes)
        if not self.checks:
            return shape
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(functools.reduce(broadcast_extent, sizes) for sizes in columns)[::-1]

    def align(self, values: Sequence[Value], skip: int = 0) -> tuple[Extents, list[Value]]:
        """Broadcast all but the last `skip` axes, so that afterwards only axes of the fixed size 1 stretch.

        An operand is expanded at run time only on an axis where the symbols leave open whether it has to be.
        """
        leading = [value.shape[: max(value.rank - skip, 0)] for value in values]
        shape = self.common_shape(*leading)
        if not self.checks:
            return shape, list(values)
        aligned = []
        for value, sizes in zip(values, leading, strict=True):
            targets = shape[len(shape) - len(sizes) :]
            stretched = [1 if size == 1 else target for size, target in zip(sizes, targets, strict=True)]
            aligned.append(self.broadcast(value, (*stretched, *value.shape[len(sizes) :])))
        return shape, aligned
