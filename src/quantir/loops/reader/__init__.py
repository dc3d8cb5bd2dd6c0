"""Reading a module of linalg on tensors into a graph of stages."""

from __future__ import annotations

from torch_mlir import ir

from quantir.ir.context import run_upstream
from quantir.loops.graph import Graph, Stage
from quantir.loops.index import Var
from quantir.loops.reader import control_flow, scalars, structured, views
from quantir.loops.reader.state import Reader
from quantir.runtime.signature import Signature

_READERS = scalars.READERS | views.READERS | structured.READERS | control_flow.READERS


def read_module(module: ir.Module, signature: Signature, function: str = "main") -> Graph:
    """The graph of `function`. Named linalg ops in `module` are first rewritten to generics."""
    run_upstream(module, "func.func(linalg-generalize-named-ops)", verify=False)
    body = ir.SymbolTable(module.operation)[function].regions[0].blocks[0]
    reader = Reader(_READERS)
    for argument, spec in zip(body.arguments, signature.inputs, strict=True):
        reader.add_input(argument, spec)
    outputs = []
    for result in reader.read_block(body):
        variables = [Var(size) for size in result.shape]
        outputs.append(reader.add(Stage.of(variables, result[variables], result.node, stored=True)))
    return Graph(tuple(reader.inputs), tuple(reader.statements), tuple(outputs))
