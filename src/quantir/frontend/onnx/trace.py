"""A model as a list of primitive steps, with each value's dtype, symbolic shape and, where known, contents.

An operator is translated once, into steps. Shape inference stops there, and so needs neither MLIR nor the
weights. The importer goes on to emit the steps. Steps on constants and on sizes are folded as they are made,
which is how a Shape, Gather, Concat, Reshape chain becomes one reshape to `[batch, seq, 12, 32]`.
"""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.onnx import folding
from quantir.frontend.onnx.tensors import DType, StoredTensor, check_size
from quantir.shape_library.dims import meet, show
from quantir.shape_library.symbolic import Extent, Extents, Size, at_most, product, symbol, symbols_in

SMALL = 4096
"""The most elements on which arithmetic is folded."""

OPSET = 21
"""The version of the operators that `Trace.op` calls."""

MAX_STEPS = 1_000_000
_MOST_SIZES = 64  # In one tensor.
_LONGEST_SIZE = 120  # Characters. A longer expression gets a name, so that no graph can make them explode.
_DEEPEST_FOLD = 60  # Constants are read recursively.


@dataclass(eq=False)
class Value:
    """A tensor. A constant has `read`; an integer tensor known in terms of symbols has `sizes`."""

    dtype: DType
    shape: Extents
    read: Callable[[], Array] | None = None
    sizes: Array | None = None
    depth: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Extent:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype.name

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


@dataclass(frozen=True)
class Step:
    kind: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: Mapping[str, Any]
    node: str
    op: str


@dataclass(frozen=True)
class Origin:
    """Where a symbol gets its value at run time: an axis's size, or an element of an integer tensor."""

    value: Value
    kind: Literal["axis", "element"]
    position: int


@dataclass(frozen=True)
class Call:
    """One use of an operator. `attributes` hold Python values, and `outputs` marks the wanted results.

    The methods note each attribute and input that they hand out, and `check_read` refuses the rest.
    """

    domain: str
    op: str
    opset: int
    inputs: Sequence[Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[bool] = (True,)
    _read: set[str | int] = field(default_factory=set, repr=False, compare=False)

    def __getitem__(self, index: int) -> Value:
        """A required input."""
        if (value := self.optional(index)) is None:
            raise InvalidModelError(f"its input {index} is missing")
        return value

    def optional(self, index: int) -> Value | None:
        value: Value | list[Value] | None = self.operand(index)
        if isinstance(value, list):
            raise ShapeError(f"its input {index} is a sequence, but must be a tensor")
        return value

    def operand(self, index: int) -> Any:
        """An input that may be a tensor, a sequence or None."""
        self._read.add(index)
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.attributes.get(name, default)

    def need(self, name: str) -> Any:
        if name not in self.attributes:
            raise InvalidModelError(f"its attribute {name!r} is missing")
        return self.get(name)

    def choice(self, name: str, *values: Any) -> Any:
        """An attribute for which the operator defines just `values`. The first is the default."""
        if (value := self.get(name, values[0])) not in values:
            raise InvalidModelError(f"its {name} is {value!r}, but must be one of {list(values)}")
        return value

    def only(self, name: str, *values: Any) -> None:
        """Refuse an attribute unless it is absent or one of `values`."""
        if (value := self.get(name, values[0])) not in values:
            raise UnsupportedError(f"{name}={value!r} is not supported. Export it with {name}={values[0]!r}.")

    def ignore(self, *keys: str | int) -> None:
        """Acknowledge attributes, by name, and inputs, by position, that cannot alter the results."""
        self._read.update(keys)

    def check_read(self) -> None:
        inputs = [i for i, value in enumerate(self.inputs) if value is not None and i not in self._read]
        unread = [f"attribute {name!r}" for name in self.attributes if name not in self._read]
        if unread := [*unread, *(f"input {index}" for index in inputs)]:
            raise UnsupportedError(f"its {unread[0]} is not supported. Export the model without it.")

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and self.outputs[index]


Operator: TypeAlias = "Callable[[Trace, Call], Value | Sequence[Any]]"
"""Translates one call, and returns its result or a list of them. An ONNX sequence is a list."""


class Trace:
    def __init__(self, translate: Callable[[Trace, Call], Sequence[Any]]) -> None:
        self.steps: list[Step] = []
        self.origins: dict[str, Origin | Size] = {}
        self.node = ("", "")
        """The name and operator of the model's node that is being translated."""
        self._translate = translate
        self._abbreviations: dict[Size, Size] = {}
        self._required: set[tuple[str, Extent]] = set()

    def op(self, name: str, *inputs: Value | float | None, **attributes: Any) -> Value:
        """A standard operator's first result. A number takes the dtype of the last tensor input."""
        dtype = next(value.dtype for value in reversed(inputs) if isinstance(value, Value))
        values = [v if v is None or isinstance(v, Value) else self.constant(v, dtype) for v in inputs]
        result: Value = self._translate(self, Call("", name, OPSET, values, attributes))[0]
        return result

    # Values

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(contents) if dtype is None else np.asarray(contents).astype(numpy_dtype(dtype))
        return Value(array.dtype, array.shape, lambda: array)

    def stored(self, tensor: StoredTensor) -> Value:
        return Value(tensor.dtype, tensor.shape, functools.cache(tensor.read))

    def holding(self, sizes: Extent | Sequence[Extent] | Array, dtype: DTypeLike = np.int64) -> Value:
        """A tensor that holds the given sizes."""
        array = np.array(sizes, object)
        if not any(isinstance(size, Size) for size in array.flat):
            return self.constant(array, dtype)
        array.flat[:] = [self._abbreviated(size, signed=not at_most(0, size)) for size in array.flat]
        return Value(numpy_dtype(dtype), array.shape, sizes=array)

    def unknown(self, dtype: DTypeLike, shape: Sequence[Extent | str | None]) -> Value:
        """A value that is computed at run time. Each None or name in its shape becomes a new symbol."""
        value = Value(numpy_dtype(dtype), ())
        value.shape = tuple(
            self.new_symbol(size or "", Origin(value, "axis", axis))
            if size is None or isinstance(size, str)
            else size
            for axis, size in enumerate(shape)
        )
        check_size(tuple(size if isinstance(size, int) else 1 for size in value.shape), "a value")
        return value

    def step(
        self,
        kind: str,
        operands: Sequence[Value],
        dtype: DTypeLike,
        shape: Sequence[Extent],
        **attributes: Any,
    ) -> Value:
        """Record a step with one result, or fold it."""
        result = self.unknown(dtype, [self._abbreviated(size) for size in shape])
        folded = self._fold(kind, operands, result, attributes)
        if folded is None:
            self.record(kind, operands, [result], **attributes)
        return folded or result

    def record(
        self, kind: str, operands: Sequence[Value], results: Sequence[Value], **attributes: Any
    ) -> None:
        if len(self.steps) >= MAX_STEPS:
            raise UnsupportedError(f"the model expands to more than {MAX_STEPS:,} steps")
        self.steps.append(Step(kind, tuple(operands), tuple(results), attributes, *self.node))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Keep nothing of the block but the types of its values."""
        count, node, required = len(self.steps), self.node, set(self._required)
        yield
        del self.steps[count:]
        self.node, self._required = node, required

    def _fold(
        self, kind: str, operands: Sequence[Value], result: Value, attributes: Mapping[str, Any]
    ) -> Value | None:
        if not folding.can_fold(kind) or not all(value.is_known for value in operands):
            return None
        shape = tuple(size for size in result.shape if isinstance(size, int))
        depth = 1 + max((value.depth for value in operands), default=0)
        if shape != result.shape or depth > _DEEPEST_FOLD or isinstance(attributes.get("start"), Size):
            return None

        def arguments() -> tuple[Any, ...]:
            return kind, [value.contents() for value in operands], result.dtype, shape, attributes

        if all(value.read is not None for value in operands):
            if kind not in folding.VIEWS and not at_most(result.count, SMALL):
                return None
            return Value(
                result.dtype, shape, functools.cache(lambda: folding.fold(*arguments())), depth=depth
            )
        if not all(at_most(value.count, _MOST_SIZES) for value in (*operands, result)):
            return None
        try:
            return self.holding(folding.fold_sizes(*arguments()), result.dtype)
        except folding.UndecidedError:
            return None

    # Sizes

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

    def integers(self, value: Value, what: str) -> list[int]:
        """The elements of an integer tensor that has to be constant."""
        integers = [size for size in self.extents(value) if isinstance(size, int)]
        if len(integers) != value.count:
            raise UnsupportedError(f"its {what} must be constant, but depend on the model's inputs")
        return integers

    def new_symbol(self, name: str, origin: Origin | Size, *, signed: bool = False) -> Size:
        """A symbol with an unused name that is an identifier, and as close to `name` as that allows."""
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:60]
        name = stem = stem if stem.isidentifier() else f"size{stem}"
        number = len(self.origins)
        while name in self.origins or name in ("size", "min", "max") or keyword.iskeyword(name):
            name, number = f"{stem}{number}", number + 1
        self.origins[name] = origin
        return symbol(name, signed=signed)

    def _abbreviated(self, size: Extent, *, signed: bool = False) -> Extent:
        """`size`, or a new symbol for it if it is long or is a dimension made from a tensor's contents."""
        if not isinstance(size, Size):
            return size
        if len(str(size)) <= _LONGEST_SIZE and (signed or not any(s.signed for s in symbols_in(size))):
            return size
        if size not in self._abbreviations:
            self._abbreviations[size] = self.new_symbol("", size, signed=signed)
            if not signed:
                self.require_at_most(0, size, "a size is negative")
        return self._abbreviations[size]

    # What must hold: refused now if provably false, and otherwise checked at run time unless provably true.

    def same(self, a: Extent, b: Extent, problem: str) -> Extent:
        """Require two sizes to be equal, and return the better description of them."""
        self.require_zero(a - b, f"{problem}: {a} and {b}")
        better: Extent = meet(*sorted((a, b), key=lambda size: len(str(size))))
        return better

    def require_zero(self, size: Extent, problem: str) -> None:
        if at_most(1, size) or at_most(size, -1):
            raise ShapeError(problem)
        if size != 0:
            self._check("eq", size, problem)

    def require_at_most(self, a: Extent, b: Extent, problem: str) -> None:
        if at_most(b + 1, a):
            raise ShapeError(problem)
        if not at_most(a, b):
            self._check("sge", b - a, problem)

    def _check(self, relation: str, size: Extent, problem: str) -> None:
        if (relation, size) not in self._required:
            self._required.add((relation, size))
            self.record("Require", [], [], relation=relation, size=size, problem=problem)
