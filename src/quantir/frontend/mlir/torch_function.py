"""Import ops of the torch dialect as the PyTorch program that they came from."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch_mlir import ir

from quantir.errors import InvalidModelError, UnsupportedError, naming
from quantir.frontend.imported import Imported
from quantir.frontend.mlir.torch_ops import Interpreter, tensor_of
from quantir.frontend.torch import export_model, import_program
from quantir.frontend.torch.dtypes import name_of
from quantir.ir.traversal import users
from quantir.runtime.signature import Signature, TensorSpec

_EXAMPLE_SIZE = 32
"""What torch.export is shown for a dynamic size. Whatever it then assumes is checked on each call."""

_AFFINE = {ir.AffineAddExpr: operator.add, ir.AffineMulExpr: operator.mul}


def input_signature(function: ir.OpView) -> Signature:
    specs = []
    for position, type_ in enumerate(function.type.inputs):
        with naming(f"The function's input {position}", "."):
            shape, dtype = tensor_of(type_)
        specs.append(TensorSpec(f"input_{position}", name_of(dtype), shape))
    return Signature(tuple(specs), ())


def import_ops(
    inputs: Sequence[ir.Value],
    ops: Sequence[ir.OpView],
    outputs: Sequence[ir.Value],
    shapes: Sequence[Sequence[Any]] | None = None,
) -> Imported:
    """A flat model that computes `outputs` from `inputs`, whose open sizes `shapes` may fix."""
    model, symbols = Interpreter(inputs, ops, outputs), _Symbols()
    examples, dynamic = [], []
    for value, shape in zip(inputs, shapes or [tensor_of(value.type)[0] for value in inputs], strict=True):
        axes = {axis: symbols.axis(value, axis) for axis, size in enumerate(shape) if size is None}
        sizes = [axes[axis][1] if axis in axes else size for axis, size in enumerate(shape)]
        examples.append(torch.empty(sizes, dtype=tensor_of(value.type)[1]))
        dynamic.append({axis: dim for axis, (dim, _) in axes.items()})
    try:
        program = export_model(model, examples, dynamic_shapes=(tuple(dynamic),) if any(dynamic) else None)
    except InvalidModelError as error:
        if not any(dynamic):
            raise
        raise UnsupportedError(
            "The IR does not say which sizes its dynamic dimensions can have. Give example inputs, or write "
            f"it with `import_symbolic_shape_expressions=True`. {error}"
        ) from error
    imported = import_program(program)
    return replace(imported, signature=replace(imported.signature, arguments=None, results=None))


class _Symbols:
    """Dynamic sizes as torch.export takes them: each a `Dim` and an example."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, tuple[Any, int]] = {}

    def axis(self, value: ir.Value, axis: int) -> tuple[Any, int]:
        """What `torch.bind_symbolic_shape` says of an axis, if the IR has one."""
        for user in users(value):
            if user.operation.name == "torch.bind_symbolic_shape":
                expression = user.attributes["shape_expressions"].value.results[axis]
                dims, examples = zip(*map(self._symbol, list(user.operands)[1:]), strict=True)
                return _evaluate(expression, dims), _evaluate(expression, examples)
        return torch.export.Dim.DYNAMIC, _EXAMPLE_SIZE

    def _symbol(self, value: ir.Value) -> tuple[Any, int]:
        if value not in self._known:
            low, high = (value.owner.attributes[name].value for name in ("min_val", "max_val"))
            unbounded = high >= torch.iinfo(torch.int64).max - 1
            dim = torch.export.Dim(f"size_{len(self._known)}", min=low, max=None if unbounded else high)
            self._known[value] = dim, min(max(_EXAMPLE_SIZE, low), high)
        return self._known[value]


def _evaluate(expression: ir.AffineExpr, symbols: Sequence[Any]) -> Any:
    if isinstance(expression, ir.AffineSymbolExpr):
        return symbols[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return expression.value
    if type(expression) not in _AFFINE:
        raise UnsupportedError(f"The size {expression} of an input is not linear. Give example inputs.")
    return _AFFINE[type(expression)](_evaluate(expression.lhs, symbols), _evaluate(expression.rhs, symbols))
