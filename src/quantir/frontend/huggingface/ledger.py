"""A mapping that remembers what was read, since a key or a tensor that is ignored may change the result."""

from collections import UserDict
from collections.abc import Mapping
from typing import Self, TypeVar

from quantir.errors import UnsupportedError
from quantir.tables import format_names

Value = TypeVar("Value")


class Ledger(UserDict[str, Value]):
    """Within a `with` block each entry must be read or skipped. Testing for a key does not read it."""

    def __init__(self, entries: Mapping[str, Value], owner: str, advice: str) -> None:
        super().__init__(entries)
        self._owner, self._advice = owner, advice
        self._unread = set(entries)

    def __getitem__(self, key: str) -> Value:
        self._unread.discard(key)
        return self.data[key]

    def skip(self, *keys: str) -> None:
        """Account for entries that are known to have no bearing on the result."""
        self._unread.difference_update(keys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._unread:
            listed = format_names(sorted(self._unread))
            raise UnsupportedError(
                f"{self._owner} has {listed}, which Quantir does not apply. {self._advice}"
            )
