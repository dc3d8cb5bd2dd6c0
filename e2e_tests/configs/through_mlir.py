"""Write each PyTorch case as torch-mlir's IR, and compile that. The reference is eager mode."""

from __future__ import annotations

import torch
from torch import nn
from torch_mlir import fx, ir
from torch_mlir.dialects import func

from quantir.frontend.torch import export_model

from ..framework import Example


def export(example: Example) -> Example:
    model = example.model
    # Quantir's export makes a recurrent layer an op of its own, which torch-mlir does not know.
    if isinstance(model, nn.Module) and any(isinstance(each, nn.RNNBase) for each in model.modules()):
        program = torch.export.export(
            model, example.args, example.kwargs, dynamic_shapes=example.dynamic_shapes
        )
    else:
        program = export_model(model, example.args, example.kwargs, example.dynamic_shapes)
    module = fx.export_and_import(program)
    _keep_last_results(module.body.operations[0], len(program.graph_signature.user_outputs))
    return Example(module, specialize=False)


def _keep_last_results(function: func.FuncOp, count: int) -> None:
    """torch-mlir returns the buffers that a model writes, before the model's own results."""
    *_, terminator = function.entry_block.operations
    results = list(terminator.operands)[-count:]
    with function.context, terminator.location, ir.InsertionPoint(terminator):
        func.ReturnOp(results)
        kept = ir.FunctionType.get(function.type.inputs, [result.type for result in results])
        function.function_type = ir.TypeAttr.get(kept)
    terminator.erase()
