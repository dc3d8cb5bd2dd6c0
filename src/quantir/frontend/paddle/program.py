"""A Paddle inference graph, in one form for both file formats: Paddle 3's op names and operand orders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import UnsupportedError
from quantir.graph import DType

_DTYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    32: "float8_e4m3fn",
    33: "float8_e5m2",
}

Operand: TypeAlias = "str | list[str] | Array | None"
"""A variable's name, a list of names, a literal, or nothing."""


@dataclass(frozen=True)
class Op:
    """`type` selects the translation. Messages use `name`, and `spelling`: the type as the file has it.

    `stray_slots` names the inputs in a `.pdmodel` that have no place among the operands.
    """

    type: str
    name: str
    spelling: str
    operands: Sequence[Operand] = ()
    results: Sequence[str | list[str] | None] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    stray_slots: Sequence[str] = ()


@dataclass(frozen=True)
class Input:
    """A size of -1 is dynamic."""

    name: str
    variable: str
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    variable: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    """Ops run in order, and a later one may assign a variable again. An output is a name and its variable.

    `version` is 2 or 3. The two differ in a reversed slice's end, negative indices and equal floats.
    """

    inputs: Sequence[Input]
    parameters: Sequence[Parameter]
    ops: Sequence[Op]
    outputs: Sequence[tuple[str, str]]
    version: int


def dtype_of(spelling: int | str) -> DType:
    """The dtype for a protobuf code, or for a name in Paddle 3's JSON."""
    name = _DTYPES.get(spelling, "") if isinstance(spelling, int) else spelling
    if name not in _DTYPES.values():
        raise UnsupportedError(f"the data type {spelling!r} is not one of {', '.join(_DTYPES.values())}")
    return numpy_dtype(name)
