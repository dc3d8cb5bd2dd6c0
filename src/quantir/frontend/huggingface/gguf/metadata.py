"""The metadata under one prefix, read with its types checked, and with account kept of what was read."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.ledger import Ledger
from quantir.tables import printable

Scalar = TypeVar("Scalar", int, float, bool, str)


class Metadata(Ledger[Any]):
    """Entries have their whole keys, and the methods take a key without the prefix.

    A key without a default is required.
    """

    def __init__(self, metadata: Mapping[str, Any], prefix: str, advice: str = "") -> None:
        self.prefix = f"{prefix}."
        entries = {printable(key): value for key, value in metadata.items() if key.startswith(self.prefix)}
        super().__init__(entries, "The file", advice)

    def has(self, key: str) -> bool:
        return self.prefix + key in self

    def ignore(self, *keys: str) -> None:
        self.skip(*(self.prefix + key for key in keys))

    def invalid(self, key: str, wanted: str) -> InvalidModelError:
        return InvalidModelError(f"`{self.prefix}{key}` is {self._shown(key)}, and should be {wanted}.")

    def value(self, key: str, default: Any = None) -> Any:
        if default is None and not self.has(key):
            raise InvalidModelError(f"The file has no `{self.prefix}{key}`.")
        return self.get(self.prefix + key, default)

    def scalar(self, key: str, kind: type[Scalar], default: Scalar | None = None) -> Scalar:
        """A number is finite and not negative. One that is given for each layer must be the same for all."""
        value = self.value(key, default)
        if isinstance(value, np.ndarray) and value.size and kind is int:
            if (value != value[0]).any():
                raise UnsupportedError(
                    f"`{self.prefix}{key}` differs between layers, which is not supported."
                )
            value = value[0].item()
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.invalid(key, f"of type {kind.__name__}")
        if not isinstance(value, str) and not 0 <= value < math.inf:
            raise self.invalid(key, "finite and not negative")
        return kind(value)

    def positive(self, key: str, kind: type[Scalar], default: Scalar | None = None) -> Scalar:
        if not (value := self.scalar(key, kind, default)):
            raise self.invalid(key, "above zero")
        return value

    def only(self, key: str, *supported: Any) -> Any:
        """The value of a key of which only some values can be applied. The first is the default."""
        if (value := self.scalar(key, type(supported[0]), supported[0])) not in supported:
            listed = ", ".join(map(repr, supported))
            raise UnsupportedError(f"`{self.prefix}{key}` is {self._shown(key)}. Quantir supports {listed}.")
        return value

    def texts(self, key: str) -> list[str]:
        if not isinstance(value := self.value(key), list):
            raise self.invalid(key, "an array of strings")
        return value

    def numbers(self, key: str, count: int = 0, default: float = 0) -> list[Any]:
        """Without a `count`, any number of them."""
        value = self.value(key, np.full(count, default))
        if not isinstance(value, np.ndarray) or (count and len(value) != count):
            raise self.invalid(key, f"an array of {count or 'some'} numbers")
        return list(value.tolist())

    def _shown(self, key: str) -> str:
        value = self.data.get(self.prefix + key)
        return f"an array of {len(value)}" if isinstance(value, list | np.ndarray) else f"{value!r:.80}"
