"""A model of one operator, with the runtime that a user would otherwise run it in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

_OPSET = 21
CONTRIB = "com.microsoft"


@dataclass(frozen=True)
class Case:
    """The results must agree to a `tolerance` of their mean size, and `steps` in whole numbers.

    Where the two sides may rightly differ, as random numbers do, their `summary` is compared instead.
    """

    model: Any
    inputs: tuple[Any, ...]
    peer: Callable[[], Any]
    tolerance: float = 1e-4
    steps: int = 0
    summary: Callable[[Tensor], Tensor] = lambda result: result


def value_info(name: str, like: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(like.numpy().dtype), like.shape
    )


def onnx_op(
    op: str,
    *inputs: Tensor,
    weights: Sequence[Any] = (),
    outputs: int = 1,
    symbolic: Sequence[int] = (),
    **attributes: Any,
) -> Case:
    """One node. It takes `inputs` with each call, and after them the constant `weights`. None skips one.

    The `symbolic` axes of the first input have no fixed size in the model.
    """
    arrays = {f"x{i}": x.numpy() for i, x in enumerate(inputs)}
    names = ["" if weight is None else f"w{i}" for i, weight in enumerate(weights)]
    constants = [
        numpy_helper.from_array(torch.as_tensor(weight).numpy(), name)
        for weight, name in zip(weights, names, strict=True)
        if name
    ]
    node = helper.make_node(op, [*arrays, *names], [f"y{i}" for i in range(outputs)], **attributes)
    results = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], op, list(map(value_info, arrays, inputs)), results, constants)
    for axis in symbolic:
        graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Case(model, tuple(arrays.values()), lambda: session.run(None, arrays))


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        result = self.function(*inputs)
        return tuple(result) if isinstance(result, tuple) else result


def torch_op(function: Callable[..., Any], *inputs: Tensor) -> Case:
    module = _Function(function).eval()
    return Case(module, inputs, lambda: module.forward(*inputs))
