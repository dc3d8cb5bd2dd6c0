"""An op that keeps its name in linalg: a call of a private function, whose attribute holds the op's record.

    func.func private @argsort(%x: tensor<8xf32>) -> tensor<8xi64>
        attributes {quantir.op = {name = "argsort", axis = 0, descending = false, unsigned = false}}

Stock tools run the function's body. A back end may read the attribute instead, and use a better algorithm.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, cast

from torch_mlir import ir
from torch_mlir.dialects import func

from quantir import graph
from quantir.dialects.attributes import decode, encode
from quantir.dialects.base import definition_of
from quantir.errors import InvalidModelError, ShapeError
from quantir.graph import Op, Value
from quantir.ir import builders
from quantir.ir.locations import describe
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import name_of, walk
from quantir.ir.types import dtype_of, shape_of
from quantir.shape_library import compatible

ATTRIBUTE = "quantir.op"


def is_outlined(function: ir.OpView | ir.Operation) -> bool:
    return ATTRIBUTE in function.attributes


def outline(op: ir.OpView, module: ir.Module, symbols: ir.SymbolTable) -> list[ir.Value]:
    """Add a function that holds a copy of `op` to the module, and build a call of it."""
    definition = definition_of(op)
    assert definition is not None
    with ir.InsertionPoint(module.body):
        function = func.FuncOp(
            definition.name, ([x.type for x in op.operands], op.results.types), visibility="private"
        )
    function.attributes[ATTRIBUTE] = encode({"name": definition.name, **definition.attributes()})
    symbols.insert(function)  # This makes its name unique.
    with ir.InsertionPoint(function.add_entry_block()):
        copy = op.operation.clone()
        for position, argument in enumerate(function.arguments):
            copy.operands[position] = argument
        func.ReturnOp(list(copy.results))
    return list(func.CallOp(function, list(op.operands)).results)


def callee_of(call: ir.OpView) -> ir.OpView:
    module = call.operation
    while name_of(module) != "builtin.module":
        module = module.parent
    return ir.SymbolTable(module)[call.callee.value]


def outlined_definition(call: ir.OpView) -> Op:
    """The record of the op that `call` stands for, checked against the call's types."""
    try:
        fields = decode(callee_of(call).attributes[ATTRIBUTE])
        kind = graph.OPS[fields.pop("name")]
        if "shape" in kind.__match_args__:
            fields["shape"] = shape_of(call.result)
        definition = kind(**fields)
        shape, dtype = definition.infer(*(Value(dtype_of(x), cast(Any, shape_of(x))) for x in call.operands))
        if (
            not kind.outlined
            or dtype != dtype_of(call.result)
            or not compatible(shape, shape_of(call.result))
        ):
            raise ShapeError("its result has another type")
    except (ShapeError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidModelError(
            f"{describe(call.location)}: the `{ATTRIBUTE}` of {call.callee} does not describe it ({error})."
        ) from error
    return definition


def inline_calls(module: ir.Module, kept: Container[type[Op]] = ()) -> bool:
    """Replace each call but those of `kept` ops by its function's body, and say whether there was any.

    Ops keep their locations.
    """

    def body_of(call: ir.OpView) -> list[ir.Value]:
        block = callee_of(call).regions[0].blocks[0]
        values = dict(zip(block.arguments, call.operands, strict=True))
        *ops, end = block.operations
        for op in ops:
            builders.copy_op(op, values)
        return [values[result] for result in end.operands]

    calls = [
        call for call in walk(module, "func.call") if not kept or type(outlined_definition(call)) not in kept
    ]
    for call in calls:
        replace_op(call, body_of)
    called = {call.callee.value for call in walk(module, "func.call")}
    for function in filter(is_outlined, list(module.body.operations)):
        if function.sym_name.value not in called:
            function.operation.erase()
    return bool(calls)
