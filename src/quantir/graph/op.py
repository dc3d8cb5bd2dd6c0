"""What a value and an op of the graph are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from quantir.arithmetic import Array
from quantir.arithmetic.functions import is_unsigned, kind_of
from quantir.shape_library import Shape
from quantir.shape_library.symbolic import Extent, Extents, product

DType: TypeAlias = np.dtype[Any]
Type: TypeAlias = tuple[Shape, DType]
Operand: TypeAlias = "Value | float | Extent"

SMALL = 4096
"""The most elements on which a builder folds arithmetic."""


def _mapped(function: str, *operands: Operand) -> Value:
    g = next(x.builder for x in operands if isinstance(x, Value) and x.builder is not None)
    result: Value = g.map(function, *operands)
    return result


def _operator(function: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda x, other: _mapped(function, other, x) if reflected else _mapped(function, x, other)


@dataclass(eq=False)
class Value:
    """A tensor. A constant has `read`; an integer tensor known in terms of symbols has `sizes`.

    Python's operators are short for `Builder.map`, so `/` truncates integers. A value is hashed by identity
    and is always true, so `equals` stands in for `==`.
    """

    dtype: DType
    shape: Extents
    read: Callable[[], Array] | None = None
    sizes: Array | None = None
    depth: int = 0
    """How many folds lie between a constant and stored data."""
    refusal: object = None
    """Why it cannot be computed. That is an error only if the model's results need it."""
    builder: Any = None
    """The builder that made it. The reference is weak, so that the IR is freed as soon as that builder is."""

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("and"), _operator("or")
    __mod__, equals = _operator("modulo"), _operator("equal")

    def __neg__(self) -> Value:
        return _mapped("negative", self)

    def __abs__(self) -> Value:
        return _mapped("abs", self)

    def __invert__(self) -> Value:
        return _mapped("not", self)

    @staticmethod
    def of(array: Array) -> Value:
        return Value(array.dtype, array.shape, lambda: array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Extent:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind in "fV" and kind_of(self.dtype) == "f"

    @property
    def is_unsigned(self) -> bool:
        return is_unsigned(self.dtype)

    @property
    def is_known(self) -> bool:
        return self.read is not None or self.sizes is not None

    def contents(self) -> Array:
        if self.read is not None:
            return self.read()
        assert self.sizes is not None
        return self.sizes

    def scalar(self) -> Any:
        """The one element of a constant, or None for any other value."""
        return self.read().item() if self.read is not None and self.count == 1 else None


class UndecidedError(Exception):
    """The result depends on the values of symbols in a way that a `Size` cannot express."""


@dataclass(frozen=True)
class Op:
    """An op without its operands. Its fields are its attributes; `dtype` and `shape` are its result's.

    `infer` is its shape and dtype rule, and that method's parameters name its operands. `evaluate` is its
    meaning in NumPy, for an op that may be folded.
    """

    name: ClassVar[str]
    fold_limit: ClassVar[float] = -1
    """The most elements that a builder folds it to. `fold-constants` decides about the rest."""
    moves_elements: ClassVar[bool] = False
    """Whether each element of the result is an element of an operand."""
    outlined: ClassVar[bool] = False
    """Whether it keeps its name in linalg, so that a back end can use an algorithm of its own."""
    axis_fields: ClassVar[tuple[str, ...] | None] = None
    """The fields that name axes, for an op that works alike in any layout."""

    infer: ClassVar[Callable[..., Type]]
    evaluate: ClassVar[Callable[..., Any] | None] = None

    def fails(self, *operands: Value) -> bool:
        """Whether it fails on these constants, which the compiled model then has to report."""
        return False

    def evaluate_sizes(self, *arrays: Array) -> Any:
        """`evaluate`, on arrays of objects that are `int` or `Size`."""
        if not self.moves_elements or self.evaluate is None:
            raise UndecidedError
        return self.evaluate(*arrays)

    def relaid(self, order: Sequence[int]) -> Self | None:
        """The op for operands and a result that have their axis `i` at `order[i]`, if there is one."""
        if self.axis_fields is None:
            return None
        moved: dict[str, Any] = {}
        for name in self.axis_fields:
            axes = getattr(self, name)
            moved[name] = order[axes] if isinstance(axes, int) else tuple(sorted(order[a] for a in axes))
        return replace(self, **moved)

    def attributes(self) -> dict[str, Any]:
        return {name: field for name, field in vars(self).items() if name not in ("dtype", "shape")}


@np.errstate(all="ignore")
def fold(op: Op, arrays: Sequence[Array], dtype: DType) -> Array:
    """The op's result on constants. It may be a view of one of them."""
    assert op.evaluate is not None
    return np.asarray(op.evaluate(*arrays)).astype(dtype, copy=False)


def integers_in(array: Array) -> Array:
    """An array of sizes that are all plain numbers, as int64."""
    if array.dtype == object and not all(isinstance(item, int) for item in array.flat):
        raise UndecidedError
    return array.astype(np.int64, copy=False)
