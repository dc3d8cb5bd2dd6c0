"""Keep a bad index from reading or writing outside a buffer, and report it.

A kernel cannot stop on a GPU. So every index that depends on data is clamped, and a small extra kernel works
out whether any was out of range, or any `cf.assert` in the kernel failed. The function returns that flag.
In a branch or a loop the host reads the flag at the end of the block instead, so a fault ends the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from torch_mlir import ir
from torch_mlir.dialects import arith, cf

from quantir.backends.gpu.nests import Nest
from quantir.backends.gpu.structured import host_ops, is_control_flow
from quantir.ir import builders
from quantir.ir.locations import describe
from quantir.ir.scalars import compare, like, select
from quantir.ir.traversal import name_of, producer, walk
from quantir.runtime.gpu.executable import CHECK_PREFIX

_ACCESSES = ("tensor.extract", "tensor.insert")
_LARGEST_INDEX = (1 << 31) - 1
_OUT_OF_RANGE = "an index or a value is out of range."


def _origins(values: Sequence[ir.Value], nest: Nest) -> set[ir.Value]:
    """`values`, and all that they are computed from inside the nest."""
    found: set[ir.Value] = set()
    pending, inside = list(values), {result for op in walk(nest.op)[:-1] for result in op.results}
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            if value in inside:
                pending += [operand for inner in walk(value.owner) for operand in inner.operands]
    return found


def _depends_on_data(index: ir.Value, nest: Nest) -> bool:
    return any(
        value in nest.elements or producer(value, "tensor.extract") for value in _origins([index], nest)
    )


def _clamp_indices(op: ir.OpView, nest: Nest) -> list[ir.Value]:
    """Clamp the indices of an extract or insert that depend on data, and return whether each was in range."""
    first = 1 + (name_of(op) == "tensor.insert")
    tensor, valid = op.operands[first - 1], []
    for position, index in enumerate(op.operands):
        if position >= first and _depends_on_data(index, nest):
            with ir.InsertionPoint(nest.op):
                size = builders.index(builders.size(nest.initial.get(tensor, tensor), position - first))
            with ir.InsertionPoint(op):
                valid.append(arith.andi(compare("sge", index, 0), compare("slt", index, size)))
                op.operands[position] = select(valid[-1], index, 0)
    return valid


def _saturate_index_casts(nest: Nest) -> None:
    """An `index` has 32 bits in a shader, so a huge `i64` could wrap to one that is in range."""
    for cast in walk(nest.op, "arith.index_cast"):
        source = cast.operands[0]
        if source.type == ir.IntegerType.get_signless(64) and _depends_on_data(source, nest):
            with ir.InsertionPoint(cast):
                cast.operands[0] = arith.maxsi(
                    arith.minsi(source, like(_LARGEST_INDEX, source)), like(-_LARGEST_INDEX, source)
                )


def _flag(nest: Nest, conditions: Sequence[ir.Value]) -> ir.Value:
    """A 0-d tensor that is 1 if a condition is ever false. It runs only the loops that matter to them."""
    needed, i32 = _origins(conditions, nest), ir.IntegerType.get_signless(32)
    elements = {value: operand for value, operand in nest.elements.items() if value in needed}
    counters = {value: loop for value, loop in nest.counters.items() if value in needed}
    read = (kernel.loops_of(position) for kernel, position in elements.values())
    used = sorted(set(counters.values()).union(*read))

    def body(*arguments: ir.Value) -> ir.Value:
        values = dict(zip(elements, arguments, strict=False))
        values |= {value: builders.loop_index(used.index(loop)) for value, loop in counters.items()}
        for op in [op for block in nest.blocks for op in block.operations]:
            if any(result in needed and result not in values for result in op.results):
                builders.copy_op(op, values)
        holds = reduce(arith.andi, [values.get(condition, condition) for condition in conditions])
        return select(holds, builders.scalar(0, i32), 1)

    inputs = [kernel.renumbered(position, used) for kernel, position in elements.values()]
    failed = builders.mapped(inputs, [nest.sizes[loop] for loop in used], i32, body)
    if not used:
        return failed
    flat = builders.collapse(failed, [range(len(used))])
    return builders.reduced([(flat, builders.loops(1))], [], builders.scalar(0, i32), arith.maxsi, 1)


def _guard(op: ir.OpView) -> ir.Value | None:
    inner = walk(op, *_ACCESSES, "cf.assert")
    if not inner or (nest := Nest.of(op)) is None:
        return None
    _saturate_index_casts(nest)
    conditions = []
    for each in inner:
        holds = [each.operands[0]] if name_of(each) == "cf.assert" else _clamp_indices(each, nest)
        conditions += holds if each.operation.block in nest.blocks else []
        if name_of(each) == "cf.assert":
            each.operation.erase()
    return _flag(nest, conditions) if conditions else None


def _assert_indices(op: ir.OpView) -> None:
    """Outside any kernel, an extract or insert runs on the host, which can stop."""
    tensor, *indices = list(op.operands)[name_of(op) == "tensor.insert" :]
    for index, size in zip(indices, builders.sizes(tensor), strict=True):
        cf.AssertOp(compare("ult", index, builders.index(size)), "an index is out of range.")


def _for_runtime(where: str, problem: str) -> str:
    return f"{CHECK_PREFIX}{where}: {problem}".replace(";", ",")


def guard_indices(function: ir.OpView) -> tuple[list[ir.Value], list[str]]:
    """Returns the flags, and the complaint for each. Checks of sizes stay as they are: the host runs them."""
    flags, faults = [], []
    for op in host_ops(function):
        if name_of(op) in _ACCESSES:
            with ir.InsertionPoint(op), op.location:
                _assert_indices(op)
    for op in host_ops(function):
        where = describe(op.location)
        if name_of(op) == "cf.assert":
            op.attributes["msg"] = ir.StringAttr.get(_for_runtime(where, op.attributes["msg"].value))
        elif len(op.regions) and not is_control_flow(op):
            with ir.InsertionPoint(op), op.location:
                flag = _guard(op)
            if flag is not None and op.operation.parent == function.operation:
                flags.append(flag)
                faults.append(f"{where}: {_OUT_OF_RANGE}")
            elif flag is not None:
                with ir.InsertionPoint.at_block_terminator(op.operation.block), op.location:
                    cf.AssertOp(compare("eq", builders.extract(flag), 0), _for_runtime(where, _OUT_OF_RANGE))
    return flags, faults
