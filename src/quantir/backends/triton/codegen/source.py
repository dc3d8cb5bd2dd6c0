"""The text of one function, as it is written a line at a time."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from quantir.loops.expr import BOOL, I8, I64, DType
from quantir.loops.index import ONE, Symbol
from quantir.loops.tensors import Tensor
from quantir.runtime.triton.code import ALIGNMENT, BLOCKS, KernelCode, Tile

Argument = Tensor | Symbol | str
"""What a kernel is passed: a tensor, a size, or the code that stands for a fault's message."""

TABLE = Tensor((ONE,), I64, "table")
"""The word that records a call's first fault."""


def storage_type(dtype: DType) -> str:
    """The name, in torch and in Triton, of the type in which memory holds `dtype`."""
    return (I8 if dtype == BOOL else dtype).name


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._counts: Counter[str] = Counter()

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, text: str, prefix: str = "v") -> str:
        self.line(f"{(name := self.fresh(prefix))} = {text}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth, count = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == count:
            self.line("pass")
        self._depth -= 1


class KernelSource(Source):
    """Whatever the code asks for becomes the next parameter, so kernels that differ only in those are equal.

    For an `indirect` tensor, the parameter points to a word that holds its address.
    """

    def __init__(self, indirect: Container[Tensor]) -> None:
        super().__init__()
        self.arguments: dict[Argument, str] = {}
        self.helpers: dict[str, str] = {}
        self._indirect = indirect
        self._parameters: dict[str, str] = {}
        self._prologue = Source()

    def argument(self, argument: Argument) -> str:
        if argument not in self.arguments:
            self.arguments[argument] = self._add_parameter(argument)
        return self.arguments[argument]

    def _add_parameter(self, argument: Argument) -> str:
        if isinstance(argument, str):
            self._parameters[name := self.fresh("fault")] = "i32"
        elif isinstance(argument, Symbol):
            self._parameters[size := self.fresh("size")] = "i32"
            self._prologue.line(f"{(name := self.fresh('n'))} = tl.cast({size}, tl.int64)")
        elif argument in self._indirect:
            self._parameters[word := self.fresh("word")] = "*i64"
            pointer = f"tl.load({word}).to(tl.pointer_type(tl.{storage_type(argument.dtype)}))"
            self._prologue.line(f"{(name := self.fresh('p'))} = tl.multiple_of({pointer}, {ALIGNMENT})")
        else:
            short = (
                storage_type(argument.dtype)
                .replace("bfloat", "bf")
                .replace("float", "fp")
                .replace("int", "i")
            )
            self._parameters[name := self.fresh("p")] = f"*{short}"
        return name

    def finish(self, kind: str, tiles: Sequence[Tile]) -> KernelCode:
        """`bucket` is unused: it only tells the tuner which sizes are alike."""
        parameters = ", ".join([*self._parameters, "bucket", *(f"{name}: tl.constexpr" for name in BLOCKS)])
        body = "\n".join([*self._prologue.lines, *self.lines])
        digest = hashlib.sha256(f"{self._parameters}{body}".encode()).hexdigest()
        name = f"{kind}_{digest[:12]}"
        text = "\n\n".join([*self.helpers.values(), f"@jit\ndef {name}({parameters}):\n{body}\n"])
        return KernelCode(name, text, (*self._parameters.values(), "i32"), tuple(tiles))
