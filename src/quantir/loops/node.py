"""Immutable, interned expression nodes, and the traversals that all of them share."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

N = TypeVar("N", bound="Node")

next_serial = itertools.count().__next__


class Node:
    """A vertex of an expression DAG. `vars` holds the loop variables that are free in it."""

    def __init__(self, *parts: Node) -> None:
        self.parts = parts
        self.serial = next_serial()
        self.vars: frozenset[Any] = frozenset().union(*[part.vars for part in parts])

    def rebuild(self, parts: Sequence[Any]) -> Node:
        """This node over other parts, simplified."""
        raise NotImplementedError


class Interned(type):
    """Makes equal arguments construct the same object, so that `is` compares expressions in constant time.

    The table holds no node alive: a class's `key` names nodes by their serial numbers.
    """

    _instances: ClassVar[weakref.WeakValueDictionary[Hashable, Any]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def key(cls, *arguments: Any) -> Hashable:
        return tuple([_identity(argument) for argument in arguments])

    def __call__(cls, *arguments: Hashable) -> Any:
        key = cls, cls.key(*arguments)
        with Interned._lock:
            instance = Interned._instances.get(key)
            if instance is None:
                instance = Interned._instances[key] = super().__call__(*arguments)
        return instance


def _identity(argument: Any) -> Hashable:
    if type(argument) is tuple:
        return tuple([node.serial for node in argument])
    return getattr(argument, "serial", argument)


def rewrite(root: N, rule: Callable[[Any], Node | None]) -> N:
    """Replace, from the top down, each node for which `rule` has an answer. Answers are not revisited."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            result = rule(node)
            if result is None:
                parts = [visit(part) for part in node.parts]
                result = node if tuple(parts) == node.parts else node.rebuild(parts)
            done[node] = result
        return done[node]

    return visit(root)  # type: ignore[return-value]


def walk(*roots: Node) -> Iterator[Node]:
    """Every node under `roots`, once, in a fixed order."""
    seen: set[Node] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(reversed(node.parts))


def find(kind: type[N], *roots: Node) -> list[N]:
    return [node for node in walk(*roots) if isinstance(node, kind)]
