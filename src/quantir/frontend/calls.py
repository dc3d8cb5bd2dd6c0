"""One use of a source model's operator, which keeps account of what its converter has read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.graph import Value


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
        value: Value | list[Value] | None = self.operand(index)
        if isinstance(value, list):
            raise ShapeError(f"its input {index} is a sequence, but must be a tensor")
        return value

    def operand(self, index: int) -> Any:
        """An input that may be a tensor, a sequence or None."""
        self._read.add(index)
        return self.inputs[index] if index < len(self.inputs) else None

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
