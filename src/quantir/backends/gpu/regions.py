"""Branches and loops run on the host, in IREE's virtual machine, and only buffers cross their edges.

IREE 3.14 can drop the offset of a tensor that a loop carries. So it is given no tensor that outlives a block.
Each region becomes a function that it may not inline, and compiles as it would a model of its own:

    %y = scf.while (%h = %x) ... do { yield tanh(%h @ %w) }

becomes

    %b = scf.while (%h = export(%x)) ... do { poll(); yield call @region(%h, export(%w)) }
    %y = import(%b)

    func @region(%h, %w) { return export(tanh(import(%h) @ import(%w))) }
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from torch_mlir import ir
from torch_mlir.dialects import cf, func

from quantir.backends.gpu.exact import fence
from quantir.backends.gpu.nests import view_chain
from quantir.backends.gpu.structured import blocks_of, host_ops, is_control_flow
from quantir.backends.gpu.words import from_words, to_words, word_types
from quantir.ir import builders
from quantir.ir.scalars import compare
from quantir.ir.traversal import name_of, producer, walk
from quantir.ir.types import element_of
from quantir.runtime.gpu.interrupts import POLL

OWNED = "quantir.owned"
"""Marks a branch whose results nothing else refers to, so that their users may write them in place."""

_REMADE = ("arith.constant", "tensor.empty", "linalg.fill")
"""A region makes these again, since IREE folds them into the kernels that use them."""


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _crossing_type(value: ir.Value) -> ir.Type:
    return ir.Type.parse("!hal.buffer_view") if _is_tensor(value) else value.type


def _exported(value: ir.Value, zero: ir.Value) -> ir.Value:
    """A slice is copied, since a kernel takes the start of a buffer to be aligned."""
    if not _is_tensor(value):
        return value
    if any(producer(view, "tensor.extract_slice") for view in view_chain(value)):
        value = builders.elementwise([value], element_of(value), partial(fence, zero=zero))
    sizes = [size for size in builders.sizes(value) if not isinstance(size, int)]
    encoding = {"source_encoding": ir.TypeAttr.get(value.type)}
    return ir.Operation.create("hal.tensor.export", [_crossing_type(value)], [value, *sizes], encoding).result


def _imported(buffer: ir.Value, type_: ir.Type, owned: bool = False) -> ir.Value:
    """A scalar is hidden from IREE's range analysis, which can size a buffer by its first value alone."""
    if not isinstance(type_, ir.RankedTensorType):
        return ir.Operation.create("util.optimization_barrier", [type_], [buffer]).result
    index = ir.IndexType.get()
    axes = [{"index": ir.IntegerAttr.get(index, i)} for i in range(type_.rank) if type_.is_dynamic_dim(i)]
    sizes = [ir.Operation.create("hal.buffer_view.dim", [index], [buffer], axis).result for axis in axes]
    attributes = {
        "target_encoding": ir.TypeAttr.get(type_),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, len(sizes), 0, 0]),
    } | ({"consume": ir.UnitAttr.get()} if owned else {})
    return ir.Operation.create("hal.tensor.import", [type_], [buffer, *sizes], attributes).result


def _inputs(ops: Sequence[ir.OpView]) -> list[ir.Value]:
    """What `ops` use and do not define."""
    inner = [each for op in ops for each in walk(op)]
    own = {x for op in inner for x in (*op.results, *(x for b in blocks_of(op) for x in b.arguments))}
    return [*dict.fromkeys(x for op in inner for x in op.operands if x not in own)]


def _substitute(ops: Sequence[ir.OpView], values: dict[ir.Value, ir.Value]) -> None:
    for op in (each for outer in ops for each in walk(outer)):
        for position, operand in enumerate(op.operands):
            if operand in values:
                op.operands[position] = values[operand]


def _remake_inputs(block: ir.Block) -> None:
    *ops, _ = block.operations
    if sources := [op for value in _inputs(ops) if (op := producer(value, *_REMADE))]:
        with ir.InsertionPoint.at_block_begin(block):
            _substitute(ops, {op.result: op.operation.clone().result for op in sources})
        _remake_inputs(block)


def _function(ops: Sequence[ir.OpView], outputs: Sequence[ir.Value], module: ir.Block) -> func.FuncOp:
    """Move `ops` into a function from their inputs to `outputs`, as buffers and words."""
    inputs = _inputs(ops)
    types = word_types(map(_crossing_type, inputs)), word_types(x.type for x in outputs)
    name = f"region_{len(module.operations)}"
    function = func.FuncOp(name, types, visibility="private", ip=ir.InsertionPoint(module))
    function.attributes["noinline"] = ir.UnitAttr.get()
    with ir.InsertionPoint(function.add_entry_block()):
        arguments = from_words(function.arguments, map(_crossing_type, inputs))
        inside = {x: _imported(argument, x.type) for x, argument in zip(inputs, arguments, strict=True)}
        for op in ops:
            function.entry_block.append(op)
        _substitute(ops, inside)
        func.ReturnOp(to_words(outputs))
    return function


def _outline(
    block: ir.Block, passed: Callable[[ir.Value], ir.Value], zero: ir.Value, module: ir.Block
) -> None:
    """Replace the ops of `block` by a call. `passed` gives what stands for a value from outside."""
    *ops, end = block.operations
    made = {result for op in ops for result in op.results}
    with ir.InsertionPoint(end):
        results = {x: _exported(x, zero) for x in dict.fromkeys(end.operands) if x in made}
        if any(_is_tensor(x) for op in ops for x in (*op.operands, *op.results)):
            _remake_inputs(block)
            *ops, _ = block.operations
            arguments, outputs = [*map(passed, _inputs(ops))], list(results.values())
            call = func.CallOp(_function(ops, outputs, module), to_words(arguments))
            results = dict(zip(results, from_words(call.results, (x.type for x in outputs)), strict=True))
    _substitute([end], {x: results[x] if x in results else passed(x) for x in end.operands})


def _pass_buffers(op: ir.OpView, zero: ir.Value, module: ir.Block) -> None:
    """Make every tensor that enters or leaves `op` a buffer."""
    arguments = [x for block in blocks_of(op) for x in block.arguments]

    @cache
    def passed(value: ir.Value) -> ir.Value:
        with ir.InsertionPoint(op):
            return value if value in arguments else _exported(value, zero)

    for position, operand in enumerate(op.operands):
        op.operands[position] = passed(operand)
    for block in blocks_of(op):
        _outline(block, passed, zero, module)
    for argument in arguments:
        argument.set_type(_crossing_type(argument))
    for result in op.results:
        uses, type_ = [(use.owner, use.operand_number) for use in result.uses], result.type
        result.set_type(_crossing_type(result))
        with ir.InsertionPoint.after(op):
            value = _imported(result, type_, OWNED in op.attributes)
        for user, position in uses:
            user.operands[position] = value


def _poll_in(loops: Sequence[ir.OpView], module: ir.Block) -> None:
    type_ = ir.FunctionType.get([], [ir.IntegerType.get_signless(32)])
    poll = func.FuncOp(POLL, type_, visibility="private", ip=ir.InsertionPoint(module))
    for loop in loops:
        with ir.InsertionPoint.at_block_begin(loop.regions[1].blocks[0]), loop.location:
            cf.AssertOp(compare("eq", func.CallOp(poll, []).result, 0), "interrupted")


def outline_regions(function: ir.OpView, zero: ir.Value) -> None:
    """`zero` is the argument that fences need. A choice between tensors counts as a branch."""
    module, ops = function.operation.block, host_ops(function)
    for op in ops:
        if is_control_flow(op) or (name_of(op) == "arith.select" and _is_choice(op)):
            with op.location:
                _pass_buffers(op, zero, module)
    if loops := [op for op in ops if name_of(op) == "scf.while"]:
        _poll_in(loops, module)


def _is_choice(select: ir.OpView) -> bool:
    return _is_tensor(select.result) and not _is_tensor(select.condition)
