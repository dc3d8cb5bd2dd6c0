"""What a model takes and returns, as plain data that survives a trip through JSON."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

MAIN = "main"
"""The entry point of a program that has only one."""

Dim = int | str | None
"""A fixed size; a symbol ("batch") or an expression of symbols ("2*batch + 1"); or an unknown size."""


@dataclass(frozen=True)
class TensorSpec:
    """One flat input or output. `dtype` is a NumPy or ml_dtypes name, such as "uint8" or "bfloat16"."""

    name: str
    dtype: str
    shape: tuple[Dim, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


SEED = TensorSpec("seed", "int64", (2,))
"""The last input of a model that draws random numbers: the seed, and the number of the call."""


@dataclass(frozen=True)
class Tree:
    """How tensors nest in a call's arguments or results.

    A "tensor" stands for the next flat tensor. A "scalar" does too, but is a Python number that travels as a
    0-d tensor. A "constant" is a `value` fixed at compile time. A "dict" or an "object" has one of `keys` for
    each child, and an object's `value` is its class, as "module:qualname". A "complex" is a tensor of the
    dtype `value`, which travels as a real one with a last axis of 2.
    """

    kind: Literal["tensor", "scalar", "complex", "constant", "tuple", "list", "dict", "object"]
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    value: Any = None


@dataclass(frozen=True)
class Default:
    """What stands for the input `name` when a call leaves it out: int64 [batch, length], made from `source`.

    The elements of `source` that differ from `padding` are kept. "fill" is `value` at those and 0 elsewhere.
    "count" is `value`, plus at each kept element its number in its row, from 1. "shift" moves each row to the
    right behind `value`, and "rotate" behind its last kept element.

    `positions` names an input that must count up by one along each row for the default to hold.
    """

    name: str
    kind: Literal["fill", "count", "shift", "rotate"]
    source: str
    value: int
    padding: int | None = None
    positions: str | None = None


@dataclass(frozen=True)
class Update:
    """Makes the input numbered `input` state: a call writes the output numbered `output` into it.

    The output replaces its elements, or else `appends` rows to it. It is not among the call's results.
    """

    input: int
    output: int
    appends: bool = False


@dataclass(frozen=True)
class Buffer:
    """The row-major bytes of state that a compiled model keeps itself.

    It had `initial` when it was compiled. `saved` is what it had when it was saved, if that was different.
    """

    initial: bytes
    saved: bytes = b""

    def __repr__(self) -> str:
        return f"Buffer(sha256={hashlib.sha256(self.initial + self.saved).hexdigest()})"


@dataclass(frozen=True)
class Signature:
    """The flat tensors of the entry point called `name`, and how a caller's values map to them.

    `arguments` is a "dict" from each parameter's name to its tree. Without it, inputs are given flat.
    `positional` names the parameters in the order that positions bind them; by default all, as they stand.
    Without `results`, outputs are returned as a tuple. `defaults` are applied in order.

    The inputs that a caller gives come first. Then come its `buffers`, and `SEED` if it `takes_seed`.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    arguments: Tree | None = None
    results: Tree | None = None
    positional: tuple[str, ...] | None = None
    defaults: tuple[Default, ...] = ()
    updates: tuple[Update, ...] = ()
    name: str = MAIN
    buffers: tuple[Buffer, ...] = ()
    takes_seed: bool = False

    def flat(self) -> Signature:
        """The same entry point, taking flat tensors and returning a tuple."""
        return replace(self, arguments=None, results=None, positional=None)

    @property
    def given(self) -> tuple[TensorSpec, ...]:
        """The inputs that a caller gives."""
        return self.inputs[: len(self.inputs) - len(self.buffers) - self.takes_seed]

    @property
    def kept(self) -> tuple[TensorSpec, ...]:
        """The inputs that hold the `buffers`."""
        return self.inputs[len(self.given) :][: len(self.buffers)]

    @property
    def returned(self) -> tuple[TensorSpec, ...]:
        """The outputs that update no state."""
        kept = {update.output for update in self.updates}
        return tuple(spec for number, spec in enumerate(self.outputs) if number not in kept)
