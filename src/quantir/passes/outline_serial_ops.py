"""Keep the names of the ops whose best algorithm is not a formula, such as a sort, beyond the last lowering.

    %order = "quantir.argsort"(%x) {axis = 0, ...}

becomes

    %order = call @argsort(%x)

    func.func private @argsort(%x) attributes {quantir.op = {name = "argsort", axis = 0, ...}} {
      %order = "quantir.argsort"(%x) {axis = 0, ...}
      return %order
    }

`lower-quantir` then gives the function a body that any MLIR tool can run.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir import graph
from quantir.dialects.outlined import outline
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import entry_function, walk
from quantir.passes.options import PipelineOptions


def outline_serial_ops(module: ir.Module, options: PipelineOptions) -> None:
    """Move each sort, scan, attention and the like into a function that carries its name."""
    symbols = ir.SymbolTable(module.operation)
    names = [f"quantir.{name}" for name, op in graph.OPS.items() if op.outlined]
    for op in walk(entry_function(module), *names):
        replace_op(op, lambda op: outline(op, module, symbols))
