"""The builder that converters get: the graph's, which also knows ONNX's operators and the current node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from quantir.errors import Error, InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call
from quantir.graph import Builder, Value
from quantir.graph.sizes import Emitter

OPSET = 21
"""The version of the operators that `OnnxBuilder.op` calls."""

Operator: TypeAlias = "Callable[[OnnxBuilder, Call], Value | Sequence[Any]]"
"""Translates one call, and returns its result or a list of them. An ONNX sequence is a list."""

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class OnnxBuilder(Builder):
    """What cannot be compiled is an error only if the model's outputs or its checks need it."""

    def __init__(self, translate: Callable[[Call], Sequence[Any]], emitter: Emitter | None) -> None:
        super().__init__(emitter)
        self.translate = translate
        self._node = ""

    def op(self, name: str, *inputs: Value | float | None, **attributes: Any) -> Value:
        """A standard operator's first result. A number takes the dtype of the last tensor input."""
        dtype = next(value.dtype for value in reversed(inputs) if isinstance(value, Value))
        values = [v if v is None or isinstance(v, Value) else self.constant(v, dtype) for v in inputs]
        result: Value = self.translate(Call("", name, OPSET, values, attributes))[0]
        return result

    @contextmanager
    def emitting(self, results: Sequence[Value]) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.refuse(results, str(error))

    def refuse(self, results: Sequence[Value], reason: str) -> None:
        for result in results:
            result.refusal = self._blamed(reason)

    def _blamed(self, message: str) -> str:
        """A node of a function or a branch, or an earlier node, may have been named already."""
        return message if message.startswith("`") else f"{self._node}: {message}"

    @contextmanager
    def at(self, name: str, op: str) -> Iterator[None]:
        """Give a node's name to the ops that are made, and the errors that are raised, within the block."""
        outer, self._node = self._node, f"`{name}` ({op})"
        try:
            with self.emitter.at(name):
                yield
        except Error as error:
            raise type(error)(self._blamed(str(error))) from error
        except _MALFORMED as error:
            raise InvalidModelError(
                self._blamed(f"its inputs or attributes are malformed ({error})")
            ) from error
        finally:
            self._node = outer
