"""Telling which kernels would have the same code, so that a model's repeated layers are emitted once."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

from quantir.backends.cpu.codegen.frame import Argument
from quantir.backends.cpu.schedule.kernels import Kernel
from quantir.loops.expr import Const, Fault, Op
from quantir.loops.index import Index, Symbol
from quantir.loops.node import Node
from quantir.loops.tensors import Constant, Tensor, VariableLengthConstant

_INCIDENTAL = frozenset({"node", "serial", "vars", "parts", "bounds", "reads", "problem"})
"""Attributes that name a thing, or follow from its other ones. All the rest are part of its fingerprint."""


class Fingerprint:
    """`key` describes a kernel's structure, with its `arguments` replaced by their places in that list."""

    def __init__(self, kernel: Kernel) -> None:
        self.arguments: list[Argument] = []
        self._numbers: dict[Node | Tensor, Hashable] = {}
        self._entries: list[Hashable] = []
        self.key: Hashable = self._describe(kernel), tuple(self._entries)

    def _describe(self, thing: Any) -> Hashable:
        if isinstance(thing, (Node, Tensor)):
            if thing not in self._numbers:
                self._entries.append(self._entry(thing))
                self._numbers[thing] = "entry", len(self._entries)
            return self._numbers[thing]
        if isinstance(thing, (tuple, list)):
            return tuple(map(self._describe, thing))
        return self._attributes(thing) if dataclasses.is_dataclass(thing) else thing

    def _entry(self, thing: Node | Tensor) -> Hashable:
        if isinstance(thing, Index):
            return tuple([(factor, *map(self._describe, monomial)) for monomial, factor in thing.terms])
        if isinstance(thing, Op):
            return thing.name, thing.dtype, thing.predicate, *map(self._describe, thing.operands)
        if isinstance(thing, Const):
            return thing.dtype, thing.value.tobytes()
        if not isinstance(thing, Tensor | Symbol | Fault):
            return self._attributes(thing)
        self.arguments.append(thing if not isinstance(thing, Fault) else thing.message)
        if isinstance(thing, Tensor):
            size = None if isinstance(thing, VariableLengthConstant) else self._describe(thing.size)
            return isinstance(thing, Constant), thing.dtype, size
        return type(thing).__name__, getattr(thing, "dtype", None)

    def _attributes(self, thing: object) -> Hashable:
        return type(thing), *[
            self._describe(value) for name, value in vars(thing).items() if name not in _INCIDENTAL
        ]
