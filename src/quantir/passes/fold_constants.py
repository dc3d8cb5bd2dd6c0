"""Compute at compile time what depends on no input, wherever storing the result is cheaper.

    %amax  = quantir.reduce "maximum" %weight
    %scale = quantir.elementwise "divide" %amax, 127.0     %scale = arith.constant
    %codes = quantir.quantize %weight, %scale       =>     %codes = arith.constant
    %real  = quantir.dequantize %codes, %scale             %real  = quantir.dequantize %codes, %scale

Only the last values of a constant subgraph are stored, so a weight may be widened on its way to being
quantized. A value stays an op if it is a weight in a wider type than the one it is kept in, which a back end
widens inside its kernel, or if it is large and larger than the constants it is made from, as a broadcast is.

A slice that an index picks from a constant at run time counts as a constant too. What is made from it is
computed for every slice, and becomes a slice of a new stack:

    %row  = tensor.extract_slice %weights[%layer]    =>    %gain = tensor.extract_slice %gains[%layer]
    %gain = quantir.elementwise "add" %row, 1.0

Without `precompute_scales`, reductions are not folded, so a weight's scale and codes are found on every call.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.graph import Op, Value, views
from quantir.graph.composites import Composite
from quantir.graph.op import fold
from quantir.graph.quantization import Quantization
from quantir.graph.reductions import Reduce
from quantir.ir import builders
from quantir.ir.constants import constant, value_of
from quantir.ir.traversal import name_of, producer, walk
from quantir.ir.types import dtype_of, element_of
from quantir.passes.analysis.movement import MOVEMENTS, RESHAPES, foldable, sole_element, unmoved
from quantir.passes.analysis.stacks import Pick, picked_from, picks_of, slice_at
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions

SMALL_BYTES = 1 << 18
"""Tables up to this size, such as position embeddings and masks, are stored however they were made."""

SMALL_BROADCAST_BYTES = 1 << 14
"""Broadcasts up to this size are stored, so that other passes see a repeated scale or bias as a constant."""

UNPACKING = 8
"""Codes may take this many times the room of the bits they are unpacked from. Back ends pack them again."""

MAX_EXTRA_ELEMENTS = 1 << 24
"""How many elements an op may work on beyond those of its operands. This bounds the memory of folding."""

MAX_SLICES = 1 << 15
"""The most slices of a stack that are computed, one by one."""

_WEIGHT_OPERANDS = {"quantir.gather": 1, "quantir.embedding_bag": 1} | {
    f"quantir.{name}": 2 for name in ("matmul", "conv", "int_matmul", "int_conv")
}
"""How many of an op's first operands a back end can widen as it reads them."""


@dataclass(frozen=True)
class _Cost:
    """The fewest bytes in which a constant value can be kept, and the element size at which it is kept.

    A value with `picks` is the slice that those pick, and the bytes are those of one slice.
    """

    bytes: int
    itemsize: int
    picks: tuple[Pick, ...] = ()

    @property
    def slices(self) -> int:
        return math.prod(pick.count for pick in self.picks)


def _count(value: ir.Value) -> int:
    return math.prod(value.type.shape)


def _bytes(value: ir.Value) -> int:
    return _count(value) * dtype_of(value).itemsize


def _tensors(operands: Iterable[Any]) -> list[ir.Value]:
    return [x for x in operands if isinstance(x, ir.Value) and isinstance(x.type, ir.RankedTensorType)]


def _bulk(definition: Op, operands: Sequence[Any]) -> list[ir.Value]:
    """The operands that the result is a form of, as opposed to their parameters."""
    values = _tensors(operands[:1] if isinstance(definition, Quantization) else operands)
    most = max(map(_count, values))
    return [value for value in values if _count(value) == most]


def _nested_parameters(op: ir.OpView) -> list[ir.Value]:
    """The scales and offsets of a weight's blocks, if they are quantized too."""
    in_blocks = name_of(op) == "quantir.dequantize" and max(op.block, default=0) > 1
    return [x for x in list(op.operands)[1:] if in_blocks and producer(unmoved(x), "quantir.dequantize")]


def _weights_behind(op: ir.OpView) -> list[ir.Value]:
    """For an op that cannot be folded, the operands that are weights if its result is one."""
    name, operands = name_of(op), list(op.operands)
    if name in ("quantir.elementwise", "quantir.select", "quantir.cast"):
        whole = [value for value in operands if value.type.shape == op.results[0].type.shape]
        return whole if len(whole) == 1 else []
    return operands if name == "tensor.concat" else operands[:1] if name in MOVEMENTS else []


def _is_slice_as_it_is(value: ir.Value, is_weight: bool) -> bool:
    """Whether a new stack would only be a copy. Back ends rearrange a weight anyway, as they pack it."""
    views_ = MOVEMENTS if is_weight else (*RESHAPES, "tensor.extract_slice")
    while (op := producer(value, *views_)) is not None:
        value = op.operands[0]
    return producer(value, "arith.constant") is not None


class _Folder:
    """Finds a module's constant values, chooses which to store, and computes only those."""

    def __init__(self, module: ir.Module, options: PipelineOptions) -> None:
        self.ops = walk(module)
        self.options = options
        self.costs: dict[ir.Value, _Cost] = {}
        self.plans: dict[ir.Value, tuple[Op, list[Any]]] = {}
        """The record and the operands of each value that can be evaluated, in program order."""

    def run(self) -> None:
        for op in self.ops:
            if len(op.results) == 1:
                self._measure(op, op.results[0])
        self._store(self._choose())

    def _measure(self, op: ir.OpView, result: ir.Value) -> None:
        """Give a cost to a result that can be computed now."""
        if name_of(op) == "arith.constant":
            if _tensors([result]) and not isinstance(element_of(result), ir.ComplexType | ir.IndexType):
                self.costs[result] = _Cost(_bytes(result), dtype_of(result).itemsize)
            return
        if not len(op.operands) or op.operands[0] not in self.costs:
            return
        if picks := picks_of(op):
            source = self.costs[op.source]
            cost = _Cost(0, source.itemsize, tuple(dict.fromkeys([*source.picks, *picks])))
            if cost.slices <= MAX_SLICES:
                self.plans[result] = views.Reshape(tuple(result.type.shape)), [op.source]
                self.costs[result] = replace(cost, bytes=source.bytes * source.slices // cost.slices)
            return
        if (plan := foldable(op)) is None:
            return
        definition, data = plan[0], _tensors(plan[1])
        if not all(value in self.costs for value in data):
            return
        if isinstance(definition, Reduce | Composite) and not self.options.precompute_scales:
            return
        widest = max((self.costs[value] for value in data), key=lambda cost: len(cost.picks))
        if not all(set(self.costs[value].picks) <= set(widest.picks) for value in data):
            return
        held = sum(_count(value) * self.costs[value].slices for value in data)
        if _count(result) * widest.slices > (0 if widest.picks else MAX_EXTRA_ELEMENTS) + UNPACKING * held:
            return
        self.plans[result] = plan
        size = min(_bytes(result), sum(self.costs[value].bytes for value in set(data)))
        kept_at = max(self.costs[value].itemsize for value in _bulk(definition, data))
        self.costs[result] = _Cost(size, min(dtype_of(result).itemsize, kept_at), widest.picks)

    def _choose(self) -> set[ir.Value]:
        """Walk back from the ops that need an input, and stop at the first values that are worth storing."""
        wanted: set[ir.Value] = set()
        weights: set[ir.Value] = set()
        stored: set[ir.Value] = set()
        for op in reversed(self.ops):
            name, is_weight = name_of(op), not weights.isdisjoint(op.results)
            if len(op.results) == 1 and (result := op.results[0]) in self.plans:
                if result not in wanted:
                    continue
                if self._worth_storing(result, is_weight):
                    stored.add(result)
                    continue
                weights.update([*_bulk(*self.plans[result]), *_nested_parameters(op)] if is_weight else ())
            elif name in _WEIGHT_OPERANDS:
                weights.update(op.operands[: _WEIGHT_OPERANDS[name]])
            elif is_weight:
                weights.update(_weights_behind(op))
            wanted.update(op.operands)
        return stored

    def _worth_storing(self, value: ir.Value, is_weight: bool) -> bool:
        cost, size, itemsize = self.costs[value], _bytes(value), dtype_of(value).itemsize
        if is_weight and itemsize > cost.itemsize:
            return False
        if cost.picks and _is_slice_as_it_is(value, is_weight):
            return False
        if isinstance(self.plans[value][0], views.Broadcast):
            return size <= SMALL_BROADCAST_BYTES
        small = max(SMALL_BYTES // cost.slices, min(SMALL_BYTES, 2 * cost.bytes))  # A stack may double.
        return size <= max(small, cost.bytes * (UNPACKING if itemsize == 1 else 1))

    def _store(self, stored: set[ir.Value]) -> None:
        """Evaluate in program order, dropping each array after its last use."""
        uses: Counter[ir.Value] = Counter()
        needed = []
        for result, (_, operands) in reversed(self.plans.items()):
            if result in stored or uses[result]:
                uses.update(_tensors(operands))
                needed.append(result)
        known: dict[ir.Value, Array] = {}

        def read(x: Array | ir.Value) -> Array | None:
            return x if not isinstance(x, ir.Value) else known[x] if x in known else value_of(x)

        for result in reversed(needed):
            if self.costs[result].picks:
                continue
            definition, operands = self.plans[result]
            arrays = [array for array in map(read, operands) if array is not None]
            if len(arrays) == len(operands) and not definition.fails(*map(Value.of, arrays)):
                array = fold(definition, arrays, dtype_of(result))
                if uses[result]:
                    known[result] = array
                if result in stored:
                    with ir.InsertionPoint(result.owner), result.owner.location:
                        result.replace_all_uses_with(_materialize(array))
            for value in _tensors(operands):
                uses[value] -= 1
                if not uses[value]:
                    known.pop(value, None)
        stacks = {x: self._stack_of(x, read) for x in reversed(needed) if x in stored and self.costs[x].picks}
        for result, stack in stacks.items():
            if stack is not None:
                with ir.InsertionPoint(result.owner), result.owner.location:
                    result.replace_all_uses_with(picked_from(stack, self.costs[result].picks))

    def _stack_of(self, result: ir.Value, read: Callable[[Array | ir.Value], Array | None]) -> Array | None:
        """The value of `result` for each position of its picks, unless one of them fails."""

        def compute(
            x: Array | ir.Value, at: dict[Pick, int], known: dict[ir.Value, Array | None]
        ) -> Array | None:
            if not isinstance(x, ir.Value) or not self.costs[x].picks:
                return read(x)
            if x not in known:
                definition, operands = self.plans[x]
                arrays = [array for each in operands if (array := compute(each, at, known)) is not None]
                if len(arrays) < len(operands) or definition.fails(*map(Value.of, arrays)):
                    known[x] = None
                elif (cut := producer(x)) is not None and picks_of(cut):
                    known[x] = slice_at(cut, arrays[0], at)
                else:
                    known[x] = fold(definition, arrays, dtype_of(x))
            return known[x]

        picks = self.costs[result].picks
        counts = [pick.count for pick in picks]
        stack = np.empty([*counts, *result.type.shape], dtype_of(result))
        for position in np.ndindex(*counts):
            if (array := compute(result, dict(zip(picks, position, strict=True)), {})) is None:
                return None
            stack[position] = array
        return stack


def _materialize(array: Array) -> ir.Value:
    if array.nbytes > SMALL_BROADCAST_BYTES and (element := sole_element(array)) is not None:
        return builders.repeat(constant(element), array.shape, range(array.ndim))
    return constant(array)


def fold_constants(module: ir.Module, options: PipelineOptions) -> None:
    _Folder(module, options).run()
    clean_up(module, options)
