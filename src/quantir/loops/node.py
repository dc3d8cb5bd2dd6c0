"""Immutable, interned expression nodes, and the traversals that all of them share."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

N = TypeVar("N", bound="Node")
Rule = Callable[[Any], "Node | None"]

next_serial = itertools.count().__next__

_NO_VARS: frozenset[Any] = frozenset()
_TABLE: dict[Hashable, _Entry] = {}
_LOCK = threading.RLock()


class Node:
    """A vertex of an expression DAG. `vars` holds the loop variables that are free in it."""

    def __init__(self, *parts: Node) -> None:
        self.parts = parts
        self.serial = next_serial()
        self.vars: frozenset[Any] = _NO_VARS
        for part in parts:
            if not part.vars <= self.vars:  # Most nodes can share the set of one of their parts.
                self.vars = part.vars if self.vars <= part.vars else self.vars | part.vars

    def rebuild(self, parts: Sequence[Any]) -> Node:
        """This node over other parts, simplified."""
        raise NotImplementedError

    def rewrite_parts(self, rule: Rule, done: dict[Node, Any]) -> Node:
        parts = tuple([done.get(part) or rewrite(part, rule, done) for part in self.parts])
        return self if parts == self.parts else self.rebuild(parts)


class _Entry(weakref.ref[Node]):
    """A node in the table of `Interned`, which leaves the table when the node dies."""

    __slots__ = ("key",)
    key: Hashable

    def remove(self) -> None:
        with _LOCK:
            if _TABLE.get(self.key) is self:
                del _TABLE[self.key]


class Interned(type):
    """Makes equal arguments construct the same object, so that `is` compares expressions in constant time."""

    def __call__(cls, *arguments: Hashable) -> Any:
        key = cls, arguments
        if (entry := _TABLE.get(key)) and (node := entry()):
            return node
        with _LOCK:
            if not (entry := _TABLE.get(key)) or not (node := entry()):
                node = super().__call__(*arguments)
                entry = _TABLE[key] = _Entry(node, _Entry.remove)
                entry.key = key
        return node


def rewrite(root: N, rule: Rule, done: dict[Node, Any] | None = None) -> N:
    """Replace, from the top down, each node for which `rule` has an answer. Answers are not revisited.

    `done` holds the answers so far, and may be shared between calls with the same rule.
    """
    done = {} if done is None else done
    result = done[root] = done.get(root) or rule(root) or root.rewrite_parts(rule, done)
    return result  # type: ignore[return-value]


def walk(*roots: Node) -> Iterable[Node]:
    """Every node under `roots`, once, in a fixed order."""
    seen: dict[Node, None] = {}
    pending = list(roots[::-1])
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            pending += node.parts[::-1]
    return seen


def find(kind: type[N], *roots: Node) -> list[N]:
    return [node for node in walk(*roots) if isinstance(node, kind)]
