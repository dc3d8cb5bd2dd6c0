"""Translate a model's ops in order, and keep track of the state that they read and write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import OnnxBuilder
from quantir.frontend.refusals import Blocker, LimitError, Refusal, typed
from quantir.frontend.tflite.model import Model, Operator, Subgraph, Tensor
from quantir.frontend.tflite.node import Node
from quantir.frontend.tflite.ops import CONVERTERS
from quantir.graph import Value
from quantir.graph.builder import MAX_OPS
from quantir.graph.fourier import Complex
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent

MAX_NESTING = 32
MAX_STATE_BYTES = 2**28
_UNKNOWN_OP = "this op is not supported. docs/tflite.md lists those that are."


@dataclass
class Variable:
    """State that lasts from call to call: a hidden input, what it holds at first, and its latest value."""

    name: str
    initial: Array
    input: Value
    value: Value


class Walker:
    """A tensor holds a value, a `Complex`, the key of a resource variable, or the refusal of its op.

    An op that fails may have been meant to write state, so all `refusals` block the model.
    """

    def __init__(self, g: OnnxBuilder, model: Model) -> None:
        self.g, self.model = g, model
        self.variables: dict[object, Variable] = {}
        self.refusals: list[Refusal] = []
        self.values: dict[Tensor, Any] = {}
        self.batches: dict[Extent, int] = {}
        self._depth = self._visited = 0
        self._is_initializing = False

    def run(self, subgraph: int, arguments: Sequence[Value]) -> list[Any]:
        if not 0 <= subgraph < len(self.model.subgraphs):
            raise InvalidModelError(
                f"it names subgraph {subgraph}, but there are {len(self.model.subgraphs)}"
            )
        if self._depth > MAX_NESTING:
            raise LimitError(f"subgraphs call each other more than {MAX_NESTING} deep")
        graph = self.model.subgraphs[subgraph]
        if [x.dtype for x in arguments] != [tensor.dtype for tensor in graph.inputs]:
            raise InvalidModelError(f"its inputs are not those that subgraph {subgraph} takes")
        values = self.values if not self._depth else {}
        values.update(zip(graph.inputs, arguments, strict=True))
        self._depth += 1
        try:
            results = self._walk(graph, values)
        finally:
            self._depth -= 1
        return list(map(typed, results)) if self._depth else results

    def _walk(self, graph: Subgraph, values: dict[Tensor, Any]) -> list[Any]:
        for op in graph.operators:
            self._visited += 1
            if self._visited > MAX_OPS:
                raise LimitError(f"the model expands to more than {MAX_OPS:,} ops")
            with self.g.at(op.name, op.type):
                results = self._attempt(op, values)
            if isinstance(results, Refusal):
                self.refusals.append(results)
                results = [results] * len(op.outputs)
            values.update(zip(op.outputs, results, strict=True))
        for tensor in graph.outputs:
            if isinstance(values.get(tensor), Complex):
                raise UnsupportedError(
                    f"the output {tensor.name!r} is complex. Return its parts or magnitude."
                )
        return [self._read(tensor, values) for tensor in graph.outputs]

    def _attempt(self, op: Operator, values: dict[Tensor, Any]) -> Sequence[Any] | Refusal:
        if op.type not in CONVERTERS:
            return Refusal(Blocker(op.type, op.name, _UNKNOWN_OP))
        operands: list[Any] = []

        def translate() -> Sequence[Any]:
            operands.extend(tensor and self._read(tensor, values) for tensor in op.inputs)
            node = Node("tflite", op.type, 0, operands, op.options, operator=op, context=self)
            node.ignore(*op.defaults)
            with np.errstate(all="ignore"):
                converted = CONVERTERS[op.type](self.g, node)
            node.check_read()
            results = [converted] if isinstance(converted, Value) else converted
            _check_results(op, results)
            return results

        return self.g.attempt(translate, lambda: operands)

    def _read(self, tensor: Tensor, values: dict[Tensor, Any]) -> Any:
        if tensor in values:
            return values[tensor]
        if tensor.refusal:
            raise UnsupportedError(tensor.refusal)
        if tensor.is_variable:
            if tensor not in self.variables:
                self._check_state(tensor.shape, tensor.dtype.itemsize)
                zero = tensor.affine.zero_point if tensor.is_quantized and tensor.dtype == np.int8 else 0
                self._declare(tensor, tensor.name, np.full(tensor.shape, zero, tensor.dtype))
            return self.read_variable(tensor)
        if tensor.read is not None:
            return values.setdefault(tensor, self.g.deferred(tensor.dtype, tensor.shape, tensor.read))
        if 0 in tensor.shape:
            return self.g.constant(np.zeros(tensor.shape, tensor.dtype))
        raise InvalidModelError(f"the tensor {tensor.name!r} has no data, and no earlier op computes it")

    # State

    def initialize(self, subgraph: int) -> None:
        """Run a subgraph now. What it assigns is what the variables hold before the first call."""
        self._check_state()
        self._is_initializing = True
        try:
            self.run(subgraph, [])
        finally:
            self._is_initializing = False

    def read_variable(self, key: object) -> Value:
        if key not in self.variables:
            raise UnsupportedError("its variable is not one that a CALL_ONCE op has set to a constant")
        return self.variables[key].value

    def assign(self, key: object, value: Value) -> None:
        if self._is_initializing and value.read is not None and key not in self.variables:
            self._check_state(value.shape, value.dtype.itemsize)
            self._declare(key, str(key), value.read())
            return
        self._check_state()
        old = self.read_variable(key)
        if (old.dtype, old.rank) != (value.dtype, value.rank):
            raise ShapeError(f"its variable is {old.dtype.name}{show(old.shape)}, and cannot change its type")
        self.variables[key].value = self.g.reshape(value, old.shape)

    def _check_state(self, shape: Sequence[Any] = (), itemsize: int = 0) -> None:
        """Refuse to write state here, or to add so much."""
        if self._depth > 1 + (self._is_initializing and itemsize > 0):
            raise UnsupportedError("only the main subgraph may change a variable")
        held = sum(variable.initial.nbytes for variable in self.variables.values())
        if held + math.prod(shape) * itemsize > MAX_STATE_BYTES:
            raise UnsupportedError(f"the model's variables take more than {MAX_STATE_BYTES >> 20} MiB")

    def _declare(self, key: object, name: str, initial: Array) -> None:
        value = self.g.unknown(initial.dtype, initial.shape)
        self.g.emitter.declare(value, name)
        self.variables[key] = Variable(name, initial, value, value)


def _check_results(op: Operator, results: Sequence[Any]) -> None:
    """The sizes that a file declares are only those that its converter saw, so they are not compared."""
    if len(results) != len(op.outputs):
        raise InvalidModelError(f"it has {len(op.outputs)} outputs, but must have {len(results)}")
    for tensor, value in zip(op.outputs, results, strict=True):
        if not isinstance(value, Value):
            continue
        if tensor.refusal:
            raise UnsupportedError(tensor.refusal)
        if value.dtype != tensor.dtype:
            raise ShapeError(
                f"it gives {value.dtype.name}, but its output is declared as {tensor.dtype.name}"
            )
