"""What a converter is given: one op with its tensors' quantization, and the helpers that most of them use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from quantir.arithmetic.fixed_point import Rounding
from quantir.arithmetic.functions import round_half_away
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.frontend.tflite.model import Affine, Operator, Tensor
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.fixed_point import requantize
from quantir.graph.fourier import Complex
from quantir.shape_library.symbolic import Extent

Converter: TypeAlias = "Callable[[OnnxBuilder, Node], Value | Sequence[Any]]"
Range: TypeAlias = tuple[float, float]

UNBOUNDED = -math.inf, math.inf
_FUSED = schema.ActivationFunctionType
_RANGES = {
    _FUSED.NONE: UNBOUNDED,
    _FUSED.RELU: (0, math.inf),
    _FUSED.RELU_N1_TO_1: (-1, 1),
    _FUSED.RELU6: (0, 6),
}


class Context(Protocol):
    """What converters need of the walker."""

    batches: dict[Extent, int]
    """Each size that `dims` has given to the first axis of an input, and the size that the file has there."""

    def run(self, subgraph: int, arguments: Sequence[Value]) -> list[Value]: ...

    def initialize(self, subgraph: int) -> None: ...

    def read_variable(self, key: object) -> Value: ...

    def assign(self, key: object, value: Value) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Node(Call):
    """Its attributes are the op's options, under the names that the schema's Python classes give them."""

    operator: Operator
    context: Context

    def optional(self, index: int) -> Value | None:
        if isinstance(self.operand(index), Complex):
            raise UnsupportedError(
                "it is not supported on complex tensors. Take their parts or magnitude first."
            )
        return super().optional(index)

    def tensor(self, index: int) -> Tensor:
        """How the file declares an input."""
        if index >= len(self.operator.inputs) or (tensor := self.operator.inputs[index]) is None:
            raise InvalidModelError(f"its input {index} is missing")
        return tensor

    @property
    def result(self) -> Tensor:
        return self.operator.outputs[0]

    @property
    def is_quantized(self) -> bool:
        return self.tensor(0).is_quantized

    def scale(self, index: int) -> float:
        return float(self.tensor(index).affine.scale)

    def ratio(self, *indices: int) -> float:
        """The product of these inputs' scales over the result's, in float64."""
        return math.prod(map(self.scale, indices)) / float(self.result.affine.scale)

    def activation(self) -> Range:
        """What the fused activation clamps to."""
        if (code := self.get("fusedActivationFunction", _FUSED.NONE)) not in _RANGES:
            raise UnsupportedError(f"its fused activation is number {code}, and only clamps are supported")
        return _RANGES[code]


def centred(g: Builder, node: Node, index: int) -> Value:
    """An input's codes less their zero point, as int32."""
    codes, zero_point = cast(g, node[index], np.int32), node.tensor(index).affine.zero_point
    return codes - zero_point if zero_point else codes


def code_bounds(codes: Affine, limits: Range) -> tuple[int, int]:
    with np.errstate(over="ignore"):
        steps = np.clip(np.array(limits, np.float32) / codes.scale, -(2.0**31), 2.0**31)
    low, high = np.clip(round_half_away(steps) + codes.zero_point, *codes.bounds)
    return int(low), int(high)


def to_result(
    g: Builder,
    node: Node,
    x: Value,
    real: ArrayLike | tuple[Value, Value],
    limits: Range = UNBOUNDED,
    rounding: Rounding | None = None,
) -> Value:
    """The codes of the op's result, of which one step of `x` is `real` steps."""
    codes = node.result.affine
    return requantize(g, x, real, codes.dtype, codes.zero_point, code_bounds(codes, limits), rounding)


def clamped(g: Builder, x: Value, limits: Range) -> Value:
    for function, limit in zip(("maximum", "minimum"), limits, strict=True):
        x = g.map(function, x, limit) if math.isfinite(limit) else x
    return x


def activated(g: Builder, node: Node, x: Value) -> Value:
    """`x` after the fused activation. It is floats, plain integers, or the result's codes."""
    limits = node.activation()
    if node.result.is_quantized and limits != UNBOUNDED:
        limits = code_bounds(node.result.affine, limits)
    return clamped(g, x, limits)


def by_type(plain: Converter, quantized: Converter | None = None) -> Converter:
    """A converter for an op that computes in another way if its first input is quantized."""

    def convert(g: OnnxBuilder, node: Node) -> Value | Sequence[Any]:
        if not node.is_quantized:
            return plain(g, node)
        if quantized is None:
            raise UnsupportedError("it is not supported on quantized tensors. Leave this op in float.")
        return quantized(g, node)

    return convert


def by_parts(view: Converter) -> Converter:
    """A converter for a view of its first input, which on a complex tensor applies to each part."""

    def convert(g: OnnxBuilder, node: Node) -> Value | Sequence[Any]:
        if not isinstance(z := node.operand(0), Complex):
            return view(g, node)
        parts: list[Any] = [view(g, replace(node, inputs=[part, *node.inputs[1:]])) for part in z]
        return [Complex(*parts)]

    return convert
