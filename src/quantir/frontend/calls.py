"""What a converter of ONNX or Paddle is given: one use of an operator, and the builder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from quantir.errors import Error, InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.refusals import Blocker, LimitError, Refusal, refusals_in, typed
from quantir.graph import Builder, Value
from quantir.graph.sizes import Emitter

OPSET = 21
"""The version of the operators that `OnnxBuilder.op` calls."""

Operator: TypeAlias = "Callable[[OnnxBuilder, Call], Value | Sequence[Any]]"
"""Translates one call, and returns its result or a list of them. An ONNX sequence is a list."""

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Call:
    """One use of an operator. `attributes` hold Python values, and `outputs` marks the wanted results.

    The methods note each attribute and input that they hand out, and `check_read` refuses the rest.
    """

    domain: str
    op: str
    opset: int
    inputs: Sequence[Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[bool] = (True,)
    _read: set[str | int] = field(default_factory=set, repr=False, compare=False)

    def __getitem__(self, index: int) -> Value:
        """A required input."""
        if (value := self.optional(index)) is None:
            raise InvalidModelError(f"its input {index} is missing")
        return value

    def optional(self, index: int) -> Value | None:
        value = self.operand(index)
        if not isinstance(value, Value | None):
            raise ShapeError(f"its input {index} is a sequence, but must be a tensor")
        return value

    def operand(self, index: int) -> Any:
        """An input that may be a tensor, a sequence or None."""
        self._read.add(index)
        return typed(self.inputs[index]) if index < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.attributes.get(name, default)

    def need(self, name: str) -> Any:
        if name not in self.attributes:
            raise InvalidModelError(f"its attribute {name!r} is missing")
        return self.get(name)

    def choice(self, name: str, *values: Any) -> Any:
        """An attribute for which the operator defines just `values`. The first is the default."""
        if (value := self.get(name, values[0])) not in values:
            raise InvalidModelError(f"its {name} is {value!r}, but must be one of {list(values)}")
        return value

    def only(self, name: str, *values: Any) -> None:
        """Refuse an attribute unless it is absent or one of `values`."""
        if (value := self.get(name, values[0])) not in values:
            raise UnsupportedError(f"{name}={value!r} is not supported. Export it with {name}={values[0]!r}.")

    def ignore(self, *keys: str | int) -> None:
        """Acknowledge attributes, by name, and inputs, by position, that cannot alter the results."""
        self._read.update(keys)

    def check_read(self) -> None:
        inputs = [i for i, value in enumerate(self.inputs) if value is not None and i not in self._read]
        unread = [f"attribute {name!r}" for name in self.attributes if name not in self._read]
        if unread := [*unread, *(f"input {index}" for index in inputs)]:
            raise UnsupportedError(f"its {unread[0]} is not supported. Export the model without it.")

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and self.outputs[index]


class OnnxBuilder(Builder):
    """The graph's builder, which also knows ONNX's operators and the current node.

    What cannot be compiled is an error only if the model's outputs need it.
    """

    def __init__(self, translate: Callable[[Call], Sequence[Any]], emitter: Emitter | None) -> None:
        super().__init__(emitter)
        self.translate = translate
        self._node = self._op = ""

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
            self.refuse(results, error.args[0])

    def refuse(self, results: Sequence[Value], reason: str | Refusal) -> None:
        for result in results:
            result.refusal = self._refusal(reason)

    def attempt(
        self, translate: Callable[[], Sequence[Any]], needs: Callable[[], Sequence[Any]]
    ) -> Sequence[Any] | Refusal:
        """The results of the current node, or why it has none. `needs` gives the values that it has read.

        A refused result also gets their refusals. A refused input's type may be wrong or unknown,
        so the node is not blamed for failing on one.
        """
        try:
            results = translate()
        except LimitError:
            raise
        except UnsupportedError as error:
            return Refusal(causes=(*refusals_in(needs()), self._refusal(error.args[0])))
        except (InvalidModelError, *_MALFORMED):
            if not (causes := tuple(refusals_in(needs()))):
                raise
            return Refusal(causes=causes)
        for result in results:
            if isinstance(result, Value) and result.refusal is not None:
                result.refusal = Refusal(causes=tuple(refusals_in([*needs(), result])))
        return results

    def _refusal(self, reason: str | Refusal) -> Refusal:
        return reason if isinstance(reason, Refusal) else Refusal(Blocker(self._op, self._node, reason))

    def _blamed(self, message: str) -> str:
        """A node of a function or a branch may have been named already."""
        return message if message.startswith("`") else f"`{self._node}` ({self._op}): {message}"

    @contextmanager
    def at(self, name: str, op: str) -> Iterator[None]:
        """Give a node's name to the ops that are made, and the errors that are raised, within the block."""
        outer, (self._node, self._op) = (self._node, self._op), (name, op)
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
            self._node, self._op = outer
