"""Reading a module of linalg on tensors into a graph of stages."""

from __future__ import annotations

from torch_mlir import ir

from quantir.ir.context import run_upstream
from quantir.loops.contractions import Contraction, match_contraction
from quantir.loops.expr import Expr
from quantir.loops.graph import Graph
from quantir.loops.index import Symbol, Var, index
from quantir.loops.reader import control_flow, regions, routines, scalars, structured, views
from quantir.loops.reader.state import Reader, scalar_type
from quantir.loops.tensors import Tensor
from quantir.runtime.signature import Signature

_READERS = scalars.READERS | views.READERS | structured.READERS | control_flow.READERS | regions.READERS


def read_module(
    module: ir.Module, signature: Signature, function: str = "main", own: routines.Routines | None = None
) -> Graph:
    """The graph of `function`. Named linalg ops in `module` are first rewritten to generics."""
    calls = routines.call_readers(module, own or {})
    run_upstream(module, "func.func(linalg-generalize-named-ops)", verify=False)
    body = ir.SymbolTable(module.operation)[function].regions[0].blocks[0]
    reader = Reader(_READERS | calls)
    for argument, spec in zip(body.arguments, signature.inputs, strict=True):
        reader.add_input(argument, spec, signature.ranges)
    outputs = list(map(reader.stored, reader.read_block(body)))
    return Graph(tuple(reader.inputs), tuple(reader.statements), tuple(outputs), signature.updates)


def read_contraction(op: ir.OpView) -> tuple[Contraction | None, tuple[Var, ...], list[Expr]]:
    """A generic on its own: what it contracts, the loops over its result, and an element of each operand.

    Its body must use nothing from outside. Every size is taken to be unknown, so that unit loops are kept.
    """
    reader, size = Reader(_READERS), index(Symbol("size"))
    for operand, affine_map in zip(op.operands, op.attributes["indexing_maps"], strict=True):
        reader.values[operand] = Tensor((size,) * len(affine_map.value.results), scalar_type(operand.type))
    reader.read_op(op)
    stage = reader.stages[reader.values[op.result]]
    return match_contraction(stage, {}), stage.vars, reader.all(op.regions[0].blocks[0].arguments)
