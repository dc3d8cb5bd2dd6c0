"""The keys of a quantization config, checked as they are read."""

from collections.abc import Collection, Mapping
from typing import Any

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.ledger import Ledger

ADVICE = "Quantize the float model with `quantir quantize`."
_LARGEST_SIZE = 2**31 - 1


class Settings(Ledger[Any]):
    """A ledger of the keys that are set to something."""

    def __init__(self, entries: Any, owner: str) -> None:
        if not isinstance(entries, Mapping):
            raise InvalidModelError(f"{owner} should be a JSON object, and is {entries!r:.80}.")
        given = {key: value for key, value in entries.items() if value not in (None, {}, [])}
        super().__init__(given, owner, ADVICE)

    def choice(self, key: str, options: Collection[Any], default: Any = None) -> Any:
        """One of the `options`, which are in lower case."""
        found = self.get(key, default)
        value = found.lower() if isinstance(found, str) else found
        for option in options:
            if value == option:
                return option
        if found is None:
            raise InvalidModelError(f"{self._owner} has no `{key}`.")
        supported = ", ".join(repr(option) for option in options if option is not None)
        raise UnsupportedError(
            f"{self._owner} sets `{key}` to {found!r:.80}, and Quantir reads only {supported}. {ADVICE}"
        )

    def size(self, key: str, default: int | None = None) -> int:
        """A positive number of elements."""
        if not is_size(value := self.get(key, default)):
            raise self.invalid(key, "a positive integer")
        return int(value)

    def invalid(self, key: str, wanted: str) -> InvalidModelError:
        return InvalidModelError(f"{self._owner} sets `{key}` to {self.get(key)!r:.80}, and not to {wanted}.")


def is_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_SIZE
