"""Import an ONNX model with other dimensions than it declares.

An exporter that sees a fixed size writes it into constants, such as a Reshape's target of [1, -1]. Once that
dimension is *opened*, such a node would still run, and mix the items of a batch. So each operator that takes
sizes or positions is checked first, by comparing its constants with the sizes that it used to see.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from quantir.errors import ShapeError, UnsupportedError, UsageError
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.frontend.dimensions import Dims, resolve, with_fixed_sizes
from quantir.frontend.imported import Imported
from quantir.frontend.onnx import ops
from quantir.frontend.onnx.importer import import_with
from quantir.frontend.onnx.inputs import UNKNOWN
from quantir.frontend.onnx.model import ModelSource, as_text, graph_inputs, read_model
from quantir.frontend.onnx.walker import translate_model
from quantir.graph.sizes import Emitter, Origin, Relation
from quantir.runtime.signature import Dim
from quantir.shape_library import show
from quantir.shape_library.movement import axes_in, reshape_shape
from quantir.shape_library.symbolic import Atom, Extent, Symbol, symbols_in

_ANY_SIZE = 5040
"""Stands for the other symbols. It has many divisors."""

_FUNCTIONS: dict[str, Callable[..., int]] = {"//": lambda a, b: a // (b or 1), "min": min, "max": max}


def import_with_dims(model: ModelSource, dims: Dims) -> Imported:
    source = read_model(copy.deepcopy(model))
    inputs = {
        as_text(info.name): info.type.tensor_type.shape.dim for info in graph_inputs(source.proto.graph)
    }
    shapes = {name: list(map(_declared, axes)) for name, axes in inputs.items()}
    exported: dict[str, int] = {}
    resized: dict[str, int] = {}
    for (name, axis), new in resolve(dims, shapes).items():
        if isinstance(old := shapes[name][axis], int):
            if isinstance(new, int):  # It is opened, and then fixed.
                resized[symbol := f"was_{old}_is_{new}"] = new
                new = symbol
            if exported.setdefault(new, old) != old:
                raise UsageError(f"`{new}` cannot name both a size of {exported[new]} and one of {old}.")
        setattr(inputs[name][axis], "dim_value" if isinstance(new, int) else "dim_param", new)

    opened = _Opened(exported)
    operators = {("", op): functools.partial(_checked, check, opened) for op, check in _CHECKS.items()}
    if exported:
        translate_model(source, None, operators, emitter=_Rehearsal(opened))
    imported = import_with(
        lambda emitter: translate_model(source, None, operators, emitter=emitter),
        as_text(source.proto.graph.name),
    )
    return replace(imported, signature=with_fixed_sizes(imported.signature, resized))


def _declared(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return None if dim.dim_param in ("", "?", "None", UNKNOWN) else as_text(dim.dim_param)


class _Opened:
    """The symbols that stand for opened dimensions, with the size that each had in the file."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes

    def evaluate(self, e: Emitter, size: Extent, factor: int = 1) -> int:
        """`size`, if every opened dimension is `factor` times what it was."""

        def atom_value(atom: Atom) -> int:
            if not isinstance(atom, Symbol):
                return _FUNCTIONS[atom.function](*(self.evaluate(e, each, factor) for each in atom.arguments))
            if atom.name in self.sizes:
                return factor * self.sizes[atom.name]
            origin = e.origins.get(atom.name)
            return _ANY_SIZE if isinstance(origin, Origin | None) else self.evaluate(e, origin, factor)

        if isinstance(size, int):
            return size
        return sum(times * math.prod(map(atom_value, monomial)) for monomial, times in size.terms)

    def varies(self, e: Emitter, size: Extent) -> bool:
        return self.evaluate(e, size) != self.evaluate(e, size, 64)

    def refusal(self, problem: str) -> UnsupportedError:
        sizes = " and ".join(f"{name} = {size}" for name, size in self.sizes.items())
        return UnsupportedError(
            f"it was exported for {sizes}: {problem}. Export the model with that dimension dynamic."
        )


class _Rehearsal(Emitter):
    """Finds the checks that would fail for other sizes, so that compiling fails and not every call."""

    def __init__(self, opened: _Opened) -> None:
        super().__init__()
        self._opened = opened

    def check(self, relation: Relation, size: Extent, problem: str) -> None:
        is_decided = all(symbol.name in self._opened.sizes for symbol in symbols_in(size))
        if relation == "eq" and is_decided and all(self._opened.evaluate(self, size, n) for n in (2, 3, 64)):
            raise self._opened.refusal(problem)


def _checked(check: Callable[..., Call], opened: _Opened, g: OnnxBuilder, call: Call) -> Any:
    if any(opened.varies(g.emitter, size) for size in call[0].shape):
        call = check(opened, g, call)
    return ops.OPERATORS["", call.op](g, call)


def _with_sizes(g: OnnxBuilder, call: Call, index: int, sizes: Sequence[Extent]) -> Call:
    call.ignore(index)
    return replace(call, inputs=[*call.inputs[:index], g.holding(sizes), *call.inputs[index + 1 :]])


def _spans(shape: Sequence[Any]) -> list[tuple[int, int]]:
    """For each axis, the product of the sizes before it, and that with its own. A reshape keeps these."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


def _reshape(opened: _Opened, g: OnnxBuilder, call: Call) -> Call:
    """An axis that varies must go to a size that is not a number, or be carried over whole as one that is."""
    shape, target, e = call[0].shape, g.extents(call[1]), g.emitter
    refusal = opened.refusal(f"its target {show(target)} does not say where the axes of {show(shape)} go")
    old, zero_copies = tuple(opened.evaluate(e, size) for size in shape), not call.get("allowzero", 0)
    try:
        before, after = (
            _spans(old),
            _spans(reshape_shape(old, [opened.evaluate(e, n) for n in target], zero_copies)),
        )
    except ShapeError:
        if call[1].read is None:  # Sizes that are read at run time decide.
            return call
        raise refusal from None
    free = [
        n == -1 or opened.varies(e, shape[j] if n == 0 and zero_copies else n) for j, n in enumerate(target)
    ]
    for axis, size in enumerate(shape):
        if not opened.varies(e, size):
            continue
        low, high = span = before[axis]
        ours, theirs = ([i for i, other in enumerate(spans) if other == span] for spans in (before, after))
        if any(free[j] for j in theirs):
            continue
        # An axis of 1 * 12 may be split again, into [1, 12].
        hides_a_one = low != high and any(opened.sizes.get(symbol.name) == 1 for symbol in symbols_in(size))
        if len(ours) == len(theirs) and not hides_a_one:
            target[theirs[ours.index(axis)]] = size
            continue
        touched = [j for j, (a, b) in enumerate(after) if a <= low <= high <= b]
        inside = [j for j, (a, b) in enumerate(after) if low <= a <= b <= high and free[j]]
        if not (touched and all(free[j] for j in touched)) and not (inside and low != high):
            raise refusal
    return _with_sizes(g, call, 1, target)


def _resize(opened: _Opened, g: OnnxBuilder, call: Call) -> Call:
    """Only an axis that it left alone can follow the input."""
    if (given := call.optional(3)) is None or given.count == 0:
        return call
    x, sizes, e = call[0], g.extents(given), g.emitter
    for i, axis in enumerate(axes_in(call.get("axes", range(x.rank)), x.rank)):
        if isinstance(sizes[i], int) and opened.varies(e, x.shape[axis]):
            if sizes[i] != opened.evaluate(e, x.shape[axis]):
                raise opened.refusal(f"its sizes {show(sizes)} do not follow those of {show(x.shape)}")
            sizes[i] = x.shape[axis]
    return _with_sizes(g, call, 3, sizes)


def _numbers(call: Call, name: str, index: int) -> list[int]:
    if name in call.attributes or (value := call.optional(index)) is None or value.read is None:
        return list(call.get(name, ()))
    return list(value.read().flat)


def _slice(opened: _Opened, g: OnnxBuilder, call: Call) -> Call:
    x, ends = call[0], _numbers(call, "ends", 2)
    for axis, end in zip(axes_in(_numbers(call, "axes", 3) or range(len(ends)), x.rank), ends, strict=False):
        if opened.varies(g.emitter, x.shape[axis]) and end == opened.evaluate(g.emitter, x.shape[axis]):
            raise opened.refusal(f"its end of {end} may mean the whole of axis {axis}")
    return call


def _gather(opened: _Opened, g: OnnxBuilder, call: Call) -> Call:
    size = call[0].shape[axes_in([call.get("axis", 0)], call[0].rank)[0]]
    last = opened.evaluate(g.emitter, size) - 1
    if opened.varies(g.emitter, size) and last > 0 and last in _numbers(call, "indices", 1):
        raise opened.refusal(f"its index of {last} may mean the last element")
    return call


_CHECKS = {"Gather": _gather, "Reshape": _reshape, "Resize": _resize, "Slice": _slice}
