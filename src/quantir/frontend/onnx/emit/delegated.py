"""Hand the long tail of operators to torch-mlir, which converts `torch.operator "onnx.Name"` to aten ops."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from quantir.errors import UnsupportedError
from quantir.frontend.onnx.emit.emitter import Emit, Emitter, torch_constant
from quantir.frontend.onnx.ops.delegated import REFUSAL
from quantir.frontend.onnx.trace import Step, Value
from quantir.ir.constants import elements
from quantir.ir.context import run_upstream
from quantir.ir.locations import node_name
from quantir.ir.traversal import walk


def _integer(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signed(64), value)


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, Value):
        return elements(value.contents())
    if isinstance(value, int):
        return _integer(value)
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F32Type.get(), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    return ir.ArrayAttr.get([_attribute(item) for item in value])


def _operator(e: Emitter, step: Step) -> list[ir.Value]:
    call = step.attributes["call"]
    attributes = {f"torch.onnx.{name}": _attribute(value) for name, value in call.attributes.items()}
    attributes["name"] = ir.StringAttr.get(f"onnx.{call.op}")
    inputs = list(call.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    operands = [torch_constant(None) if value is None else e.torch(value) for value in inputs]
    return list(
        ir.Operation.create(
            "torch.operator", list(map(e.torch_type, step.results)), operands, attributes
        ).results
    )


def _refuse(e: Emitter, step: Step) -> list[ir.Value]:
    raise UnsupportedError(step.attributes["reason"])


def convert_operators(module: ir.Module, function: ir.OpView, opset: int) -> None:
    function.attributes["torch.onnx_meta.opset_version"] = _integer(opset)
    try:
        run_upstream(module, "func.func(convert-torch-onnx-to-torch)")
    except ir.MLIRError as error:
        blamed = {node_name(diagnostic.location) for diagnostic in error.error_diagnostics}
        left = [op for op in walk(module.operation) if op.name == "torch.operator"]
        op = next((op for op in left if node_name(op.location) in blamed), None)
        kind = f" ({op.attributes['name'].value.removeprefix('onnx.')})" if op else ""
        raise UnsupportedError(
            f"`{node_name(op.location) if op else min(blamed, default='')}`{kind}: {REFUSAL}"
        ) from error
    del function.attributes["torch.onnx_meta.opset_version"]


EMITTERS: dict[str, Emit] = {"Delegated": _operator, "Unsupported": _refuse}
