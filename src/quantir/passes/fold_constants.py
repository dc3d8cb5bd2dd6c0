"""Compute at compile time what depends on no input, wherever storing the result is cheaper.

    %amax  = linalg.generic ins(%weight)      // a reduction
    %scale = linalg.generic ins(%amax)                     %scale = arith.constant
    %codes = quantir.quantize %weight, %scale       =>     %codes = arith.constant
    %real  = quantir.dequantize %codes, %scale             %real  = quantir.dequantize %codes, %scale

Only the last values of a constant subgraph are stored, so a weight may be widened on its way to being
quantized. A value stays an op if it is a weight in a wider type than the one it is kept in, which a back end
widens inside its kernel, or if it is large and larger than the constants it is made from, as a broadcast is.

Without `precompute_scales`, reductions are not folded, so a weight's scale and codes are found on every call.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.dialects import QuantizationOp
from quantir.ir import builders
from quantir.ir.constants import constant, value_of
from quantir.ir.traversal import has_uses, name_of, producer, walk
from quantir.ir.types import dtype_of, element_of, shape_of
from quantir.passes.analysis.evaluation import FailsAtRunTime, can_evaluate, evaluate
from quantir.passes.analysis.movement import as_movement
from quantir.passes.analysis.structured import Structured, captured_values, sole_element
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

_CONTRACTIONS = ("quantir.matmul", "quantir.conv", "quantir.int_matmul", "quantir.int_conv")


@dataclass(frozen=True)
class _Cost:
    """The fewest bytes in which a constant value can be kept, and the element size at which it is kept."""

    bytes: int
    itemsize: int


def _count(value: ir.Value) -> int:
    return math.prod(value.type.shape) if isinstance(value.type, ir.ShapedType) else 1


def _bytes(value: ir.Value) -> int:
    return _count(value) * dtype_of(value).itemsize


def _needs(op: ir.OpView) -> list[ir.Value]:
    return [*op.operands, *(captured_values(op) if op.regions else ())]


def _data(op: ir.OpView) -> list[ir.Value]:
    """What an op reads, without the tensors that it only overwrites."""
    return [value for value in _needs(op) if producer(value, "tensor.empty") is None]


def _bulk(op: ir.OpView) -> list[ir.Value]:
    """The operands that the result is a form of, as opposed to their parameters."""
    values = [op.input] if isinstance(op, QuantizationOp) else _data(op)
    most = max(map(_count, values), default=0)
    return [value for value in values if _count(value) == most]


def _is_broadcast(op: ir.OpView) -> bool:
    """Whether the op has a loop along which its result cannot change."""
    structured = Structured.of(op)
    if structured is None or any(name_of(each) == "linalg.index" for each in structured.statements):
        return name_of(op) == "tensor.splat"
    read = {
        loop
        for i in range(len(structured.inputs))
        for loop in structured.axes(i) or range(structured.loop_count)
    }
    return any(extent != 1 and loop not in read for loop, extent in enumerate(structured.extents))


class _Folder:
    """Folds one block: finds its constant values, chooses which to store, and computes only those."""

    def __init__(self, block: ir.Block, options: PipelineOptions) -> None:
        self.ops = list(block.operations)
        self.options = options
        self.costs: dict[ir.Value, _Cost] = {}
        self.needs: dict[ir.OpView, list[ir.Value]] = {}
        """The operands of each op that can be evaluated, in program order."""

    def run(self) -> None:
        for op in self.ops:
            self._measure(op)
        self._store(self._choose())

    def _measure(self, op: ir.OpView) -> None:
        """Give a cost to each result that can be computed now."""
        if name_of(op) == "arith.constant":
            if "complex" not in str(op.result.type):
                self.costs[op.result] = _Cost(_bytes(op.result), dtype_of(op.result).itemsize)
            return
        has_constant_operands = all(operand in self.costs for operand in op.operands)
        if not op.results or not has_constant_operands or not can_evaluate(op):
            return
        needs = _needs(op)
        if not all(value in self.costs for value in needs):
            return
        data, structured = _data(op), Structured.of(op)
        if structured is not None and structured.reductions and not self.options.precompute_scales:
            return
        work = _count(op.results[0]) if structured is None else math.prod(e or 0 for e in structured.extents)
        is_free = name_of(op) in ("tensor.empty", "linalg.fill")
        if not is_free and work > MAX_EXTRA_ELEMENTS + UNPACKING * sum(map(_count, data)):
            return
        self.needs[op] = needs
        from_operands = sum(self.costs[value].bytes for value in set(data))
        kept_at = max((self.costs[value].itemsize for value in _bulk(op)), default=8)
        for result in op.results:
            itemsize = dtype_of(result).itemsize
            self.costs[result] = _Cost(min(_bytes(result), from_operands), min(itemsize, kept_at))

    def _choose(self) -> set[ir.Value]:
        """Walk back from the ops that need an input, and stop at the first values that are worth storing."""
        wanted: set[ir.Value] = set()
        weights: set[ir.Value] = set()
        stored: set[ir.Value] = set()
        for op in reversed(self.ops):
            results = list(op.results)
            if op in self.needs:
                used = [result for result in results if result in wanted]
                if all(self._worth_storing(op, result, result in weights) for result in used):
                    stored.update(used)
                    continue
                if weights.intersection(results):
                    weights.update(_bulk(op))
            elif name_of(op) in _CONTRACTIONS:
                weights.update(op.operands[:2])
            elif weights.intersection(results):
                weights.update(self._weights_behind(op))
            structured = Structured.of(op)
            if structured is not None:
                captured = captured_values(op)
                weights.update(value for value in captured if isinstance(value.type, ir.ShapedType))
                fresh = [init for init in structured.inits if producer(init, "tensor.empty", "linalg.fill")]
                wanted.update(structured.inputs, captured, set(structured.inits) - set(fresh))
            elif op.regions:
                wanted.update(operand for inner in walk(op) for operand in inner.operands)
            else:
                wanted.update(op.operands)
        return stored

    @staticmethod
    def _weights_behind(op: ir.OpView) -> list[ir.Value]:
        """For an op that cannot be folded, the operands that are weights if its result is one."""
        movement = as_movement(op)
        if movement is not None:
            return [movement.source]
        if name_of(op) == "tensor.concat":
            return list(op.operands)
        structured = Structured.of(op)
        if structured is None or not structured.is_elementwise:
            return []
        tensors = [value for value in structured.inputs if isinstance(value.type, ir.ShapedType)]
        whole = [value for value in tensors if shape_of(value) == shape_of(op.results[0])]
        return whole if len(whole) == 1 else []

    def _worth_storing(self, op: ir.OpView, value: ir.Value, is_weight: bool) -> bool:
        cost, size, itemsize = self.costs[value], _bytes(value), dtype_of(value).itemsize
        if name_of(op) == "tensor.empty" or (is_weight and itemsize > cost.itemsize):
            return False
        if _is_broadcast(op):
            return size <= SMALL_BROADCAST_BYTES
        return size <= max(SMALL_BYTES, cost.bytes * (UNPACKING if itemsize == 1 else 1))

    def _store(self, stored: set[ir.Value]) -> None:
        """Evaluate in program order, dropping each array after its last use."""
        uses: Counter[ir.Value] = Counter()
        plan = []
        for op, needs in reversed(self.needs.items()):
            if any(result in stored or uses[result] for result in op.results):
                uses.update(needs)
                plan.append(op)
        known: dict[ir.Value, Array] = {}
        evaluated, replacements = [], []
        for op in reversed(plan):
            for value in self.needs[op]:
                if value not in known and (source := producer(value, "arith.constant")) is not None:
                    array = value_of(value)
                    known[value] = evaluate(source, {})[0] if array is None else array
            try:
                arrays = evaluate(op, known) if all(value in known for value in self.needs[op]) else []
            except FailsAtRunTime:
                arrays = []
            if arrays:
                evaluated.append(op)
            for result, array in zip(op.results, arrays, strict=False):
                if uses[result]:
                    known[result] = array
                if result in stored:
                    with ir.InsertionPoint(op), op.location:
                        replacements.append((result, _materialize(array, result)))
            for value in self.needs[op]:
                uses[value] -= 1
                if not uses[value]:
                    known.pop(value, None)
        for old, new in replacements:
            old.replace_all_uses_with(new)
        # Dead code elimination would keep an op for the checks in its body, which are now known to hold.
        for op in reversed(evaluated):
            if not any(map(has_uses, op.results)):
                op.operation.erase()


def _materialize(array: Array, like: ir.Value) -> ir.Value:
    if not isinstance(like.type, ir.ShapedType):
        return builders.scalar(array.item(), like.type)
    if isinstance(element_of(like), ir.IndexType):
        attribute = ir.DenseElementsAttr.get(
            [ir.IntegerAttr.get(element_of(like), n) for n in array.flat], like.type
        )
        return ir.Operation.create("arith.constant", [like.type], attributes={"value": attribute}).result
    if array.nbytes > SMALL_BROADCAST_BYTES and (element := sole_element(array)) is not None:
        return builders.filled(array.shape, builders.scalar(element.item(), element_of(like)))
    return constant(array)


def fold_constants(module: ir.Module, options: PipelineOptions) -> None:
    for function in module.body.operations:
        if name_of(function) == "func.func" and len(function.regions[0].blocks) == 1:
            _Folder(function.regions[0].blocks[0], options).run()
    clean_up(module, options)
