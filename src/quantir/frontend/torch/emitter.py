"""ATen ops as ops of the torch dialect, through torch-mlir's FX importer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from quantir.frontend.torch.dtypes import carrier, name_of
from quantir.frontend.torch.symbols import SYMBOLIC, Size, Symbols
from quantir.ir import bridge
from quantir.torch_internals import OpOverload

_SCALAR_CASTS = {
    torch.SymInt: ("torch_c.from_i64", "!torch.int"),
    torch.SymFloat: ("torch_c.from_f64", "!torch.float"),
    torch.SymBool: ("torch_c.from_i1", "!torch.bool"),
}


def torch_type(shape: Sequence[Size], dtype: torch.dtype) -> ir.Type:
    return bridge.torch_type(shape, name_of(carrier(dtype)))


class _Types(fx_importer.ContextCache):
    """Gives the FX importer our carrier dtypes and the current location."""

    def get_vtensor_type(self, shape: Sequence[Size], dtype: torch.dtype, **_: Any) -> ir.Type:
        return torch_type(shape, dtype)

    def get_node_location(self, node: torch.fx.Node) -> ir.Location:
        return ir.Location.current


class Emitter:
    """Appends ops to a block, one at a time."""

    def __init__(self, module: ir.Module, block: ir.Block, symbols: Symbols) -> None:
        self._symbols = symbols
        self._graph = torch.fx.Graph()
        self._importer = fx_importer.GraphNodeImporter(
            fx_importer.FxImporter(module=module), module.context, _Types(module.context), block
        )

    def emit(
        self, op: OpOverload, arguments: Sequence[Any], results: Sequence[torch.Tensor]
    ) -> list[ir.Value]:
        """`arguments` follow the op's schema, with a value for each tensor. `results` give the types."""
        node = self._graph.call_function(op, tuple(map(self._argument, arguments)))
        node.meta["val"] = results[0] if len(results) == 1 else tuple(results)
        self._importer.import_nodes([node])
        return [self._importer.resolve_node_value(node, index) for index in range(len(results))]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._argument(item) for item in argument]
        if isinstance(argument, SYMBOLIC):
            if argument.node.expr.is_Atom and not argument.node.expr.free_symbols:
                return argument.node.pytype(argument.node.expr)
            name, type_ = _SCALAR_CASTS[type(argument)]
            value = ir.Operation.create(name, [ir.Type.parse(type_)], [self._symbols.value(argument)]).result
            return self._node(value, argument)
        return self._node(argument, None) if isinstance(argument, ir.Value) else argument

    def _node(self, value: ir.Value, example: Any) -> torch.fx.Node:
        node = self._graph.placeholder("operand")
        node.meta["val"] = example
        self._importer.bind_node_value(node, value)
        return node
