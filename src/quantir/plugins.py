"""The registries that hold what is built in, and what other packages add through entry points.

A registry reads its group of entry points when it is first asked for something that they could answer. So
running a CPU model imports no other back end, and importing an ONNX model no PyTorch rule.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

from quantir.errors import UnavailableError, UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Key = TypeVar("Key")
Entry = TypeVar("Entry")
_Kind = TypeVar("_Kind")

PREFIX = "quantir."
"""Of each group of entry points."""

SWITCH = "QUANTIR_PLUGINS"
"""If this environment variable is set, only the distributions that it lists, with commas, are read."""

_QUANTIR, _PROGRAM = "Quantir", "this program"

_lock = threading.RLock()
_changes: dict[str, str] = {}


def installed() -> list[EntryPoint]:
    """The entry points of all of Quantir's groups, in an order that does not depend on the file system."""
    from importlib.metadata import entry_points  # Loading a saved model would wait for it.

    points = entry_points()
    found = [
        each for group in points.groups if group.startswith(PREFIX) for each in points.select(group=group)
    ]
    if (listed := os.environ.get(SWITCH)) is not None:
        wanted = {_normalized(name) for name in listed.split(",")}
        found = [each for each in found if _normalized(distribution_of(each)) in wanted]
    return sorted(found, key=lambda each: (distribution_of(each), each.group, each.name))


def distribution_of(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _normalized(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def added_in_process() -> str:
    """A random token for each registry that this program has changed. Nothing can tell what its code does."""
    return "".join(_changes.values())


def expect(value: object, kind: type[_Kind]) -> _Kind:
    if not isinstance(value, kind):
        raise TypeError(f"it gives {value!r}, which is no {kind.__name__}")
    return value


class Registry(MutableMapping[Key, Entry]):
    """Entries by name. `entries_of` gives those of one contribution, which an entry point names.

    A list or tuple is several contributions. Two with one name are an error, but with `replaceable` an
    outside entry takes the place of a built-in one.
    """

    def __init__(
        self,
        group: str,
        entries_of: Callable[[Any], Iterable[tuple[Key, Entry]]],
        built_in: Iterable[object],
        *,
        replaceable: bool = False,
    ) -> None:
        self.group, self._entries_of, self._replaceable = PREFIX + group, entries_of, replaceable
        self.built_in = dict(pair for each in built_in for pair in entries_of(each))
        self._entries = dict(self.built_in)
        self._owners: dict[Key, str] = {}
        self._installed: dict[Key, Entry] = {}
        self._is_loaded = self._is_loading = False

    def add(self, *contributions: object) -> None:
        """Add to the registry for this process, as an entry point does for all."""
        with _lock:
            self.load()
            try:
                pairs = self._pairs(contributions)
            except TypeError as error:
                raise UsageError(f"Cannot add to {self.group}: {error}.") from error
            self._take([(key, entry, _PROGRAM) for key, entry in pairs])
            self._note_change()

    def owner(self, key: Key) -> str:
        """Who gave an entry: Quantir, a distribution, or the program itself."""
        return self._owners.get(key, _QUANTIR)

    def __getitem__(self, key: Key) -> Entry:
        if self._replaceable or key not in self._entries:
            self.load()
        return self._entries[key]

    def __setitem__(self, key: Key, entry: Entry) -> None:
        with _lock:
            self.load()
            self._entries[key] = entry
            self._note_change()

    def __delitem__(self, key: Key) -> None:
        with _lock:
            self.load()
            del self._entries[key]
            self._owners.pop(key, None)
            self._note_change()

    def __iter__(self) -> Iterator[Key]:
        self.load()
        return iter(list(self._entries))

    def __len__(self) -> int:
        self.load()
        return len(self._entries)

    def _pairs(self, contribution: object) -> list[tuple[Key, Entry]]:
        if isinstance(contribution, list | tuple):
            return [pair for each in contribution for pair in self._pairs(each)]
        return list(self._entries_of(contribution))

    def load(self) -> None:
        """Read the entry points, once. A plug-in that looks in here meanwhile sees what is built in."""
        if self._is_loaded:
            return
        with _lock:
            if self._is_loaded or self._is_loading:
                return
            self._is_loading = True
            try:
                points = [each for each in installed() if each.group == self.group]
                self._take([row for point in points for row in self._read(point)])
                self._installed, self._is_loaded = dict(self._entries), True
            finally:
                self._is_loading = False

    def _read(self, point: EntryPoint) -> list[tuple[Key, Entry, str]]:
        owner = distribution_of(point)
        try:
            return [(key, entry, owner) for key, entry in self._pairs(point.load())]
        except Exception as error:
            raise UnavailableError(
                f"The plug-in {owner} cannot be loaded: its entry point `{point.name} = {point.value}` in "
                f"{self.group} fails with {type(error).__name__}: {error}. Repair it, uninstall it, or set "
                f"{SWITCH} to the plug-ins to use."
            ) from error

    def _take(self, rows: Iterable[tuple[Key, Entry, str]]) -> None:
        """All of them, or none."""
        entries, owners = dict(self._entries), dict(self._owners)
        for key, entry, owner in rows:
            is_free = key not in entries or (self._replaceable and key not in owners)
            if not is_free and entries[key] is not entry:
                raise UsageError(
                    f"Both {owners.get(key, _QUANTIR)} and {owner} define {key!r} in {self.group}. "
                    f"Rename one, or set {SWITCH} to the plug-ins to use."
                )
            entries[key], owners[key] = entry, owner
        self._entries, self._owners = entries, owners

    def _note_change(self) -> None:
        if self._entries == self._installed:
            _changes.pop(self.group, None)
        else:
            _changes[self.group] = os.urandom(16).hex()
