"""Making ONNX Runtime's integer operators exact, by giving them unsigned codes.

On x86 without VNNI it saturates sums of products with a signed operand. Its `session.x64quantprecision`
setting avoids that only as a graph optimization, and a simulator runs none. Adding 128 to codes and to their
zero point changes no value that they stand for.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Codes(NamedTuple):
    """The inputs that hold each operand's codes and zero point, and the result's zero point."""

    operands: tuple[tuple[int, int], ...]
    result: int | None = None


_OPERATORS = {
    "ConvInteger": _Codes(((0, 2), (1, 3))),
    "DynamicQuantizeMatMul": _Codes(((1, 3),)),
    "MatMulInteger": _Codes(((0, 2), (1, 3))),
    "MatMulIntegerToFloat": _Codes(((0, 4), (1, 5))),
    "QAttention": _Codes(((0, 6), (1, 7))),
    "QGemm": _Codes(((0, 2), (3, 5)), result=8),
    "QLinearConv": _Codes(((0, 2), (3, 5)), result=7),
    "QLinearMatMul": _Codes(((0, 2), (3, 5)), result=7),
}

_PREFIX = "quantir/unsigned/"
_OFFSET, _DEFAULT_ZERO_POINT = f"{_PREFIX}offset", f"{_PREFIX}zero_point"


def with_unsigned_codes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model that computes the same. Codes are signed if they or their zero point are int8 constants."""
    if not any(node.op_type in _OPERATORS for node in model.graph.node):
        return model
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    rewriter = _Rewriter(result.graph, _signed_constants(model.graph))
    for node in model.graph.node:
        rewriter.add(node)
    return result


def _signed_constants(graph: onnx.GraphProto) -> set[str]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return {name for name, tensor in tensors.items() if tensor.data_type == TensorProto.INT8}


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, signed: set[str]) -> None:
        self._nodes, self._signed = graph.node, signed
        self._names = (f"{_PREFIX}{number}" for number in itertools.count())
        for name, dtype in ((_OFFSET, np.int32), (_DEFAULT_ZERO_POINT, np.uint8)):
            value = numpy_helper.from_array(np.array(128, dtype))
            self._nodes.append(helper.make_node("Constant", [], [name], value=value))

    def add(self, node: onnx.NodeProto) -> None:
        codes = _OPERATORS.get(node.op_type, _Codes(()))
        inputs, outputs = dict(enumerate(node.input)), list(node.output)
        for value, zero_point in codes.operands:
            if {inputs[value], inputs.get(zero_point)} & self._signed:
                inputs[value] = self._unsigned(inputs[value])
                given = inputs.get(zero_point)
                inputs[zero_point] = self._unsigned(given) if given else _DEFAULT_ZERO_POINT
        if codes.result is not None and inputs.get(codes.result) in self._signed:
            inputs[codes.result], outputs[0] = self._unsigned(inputs[codes.result]), next(self._names)

        self._nodes.append(node)
        self._nodes[-1].input[:] = [
            inputs.get(position, "") for position in range(max(inputs, default=-1) + 1)
        ]
        self._nodes[-1].output[:] = outputs
        if outputs != list(node.output):
            self._shift("Sub", outputs[0], node.output[0], TensorProto.INT8)

    def _unsigned(self, name: str) -> str:
        self._shift("Add", name, result := next(self._names), TensorProto.UINT8)
        return result

    def _shift(self, operator: str, source: str, result: str, dtype: int) -> None:
        wide, shifted = next(self._names), next(self._names)
        self._nodes.append(helper.make_node("Cast", [source], [wide], to=TensorProto.INT32))
        self._nodes.append(helper.make_node(operator, [wide, _OFFSET], [shifted]))
        self._nodes.append(helper.make_node("Cast", [shifted], [result], to=dtype))
