"""Read a `.pdmodel`: the protobuf graph that Paddle 1 and 2 write."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from quantir.errors import InvalidModelError
from quantir.frontend.onnx.model import as_text
from quantir.frontend.paddle.inert import INERT_SLOTS
from quantir.frontend.paddle.messages import ATTRIBUTE_FIELDS, DENSE_TENSOR, ProgramMessage
from quantir.frontend.paddle.program import Input, Op, Operand, Parameter, Program, dtype_of
from quantir.frontend.paddle.spellings import SPELLINGS


@dataclass(frozen=True)
class _Variables:
    """An attribute that names variables in place of holding a value."""

    names: list[str]


@dataclass(frozen=True)
class _Opaque:
    """An attribute of a type that no op takes, such as a list of strings."""

    type_code: int


def read_pdmodel(data: bytes) -> Program:
    try:
        program = ProgramMessage.FromString(data)
    except DecodeError as error:
        raise InvalidModelError("it is cut off, corrupt or not a Paddle model: it does not parse") from error
    blocks = program.blocks
    if not blocks or not blocks[0].ops:
        raise InvalidModelError("it is not a Paddle model: it holds no ops")

    dense = [variable for variable in blocks[0].variables if variable.type.kind == DENSE_TENSOR]
    tensors = {as_text(variable.name): variable.type.dense.tensor for variable in dense}
    persistable = {as_text(variable.name) for variable in dense if variable.persistable}
    feeds: list[tuple[int, str]] = []
    fetches: list[tuple[int, str]] = []
    ops = []
    for message in blocks[0].ops:
        op = _OpReader(message)
        if op.type == "feed":
            feeds.append(op.column(op.outputs.get("Out")))
        elif op.type == "fetch":
            fetches.append(op.column(op.inputs.get("X")))
        else:
            ops.append(op.read())

    inputs = []
    for _, name in sorted(feeds):
        if name not in tensors:
            raise InvalidModelError(f"the input {name!r} is not declared as a tensor")
        inputs.append(Input(name, name, dtype_of(tensors[name].dtype), tuple(tensors[name].dims)))
    parameters = [Parameter(name, name, tuple(tensors[name].dims)) for name in persistable]
    version = 3 if program.version.number >= 3_000_000 else 2
    return Program(inputs, parameters, ops, [(name, name) for _, name in sorted(fetches)], version)


class _OpReader:
    def __init__(self, message: Any) -> None:
        self.type = as_text(message.type)
        self.inputs, self.outputs = _slots(message.inputs), _slots(message.outputs)
        self.attributes = {as_text(attribute.name): _attribute(attribute) for attribute in message.attributes}

    def column(self, names: list[str] | None) -> tuple[int, str]:
        """The position and the variable of a feed or a fetch."""
        position = self.attributes.get("col")
        if not names or not isinstance(position, int):
            raise InvalidModelError(f"a {self.type} op lacks its variable or its position")
        return position, names[0]

    def read(self) -> Op:
        spelling = SPELLINGS.get(self.type)
        main = self.outputs.get(spelling.results.rstrip("*"), []) if spelling else []
        name = next(itertools.chain(main, *self.outputs.values()), self.type)
        if spelling is None:
            return Op("", name, self.type)
        try:
            operands = [self._operand(choices) for choices in spelling.operands.split()]
        except ValueError as error:
            raise InvalidModelError(f"`{name}` ({self.type}): an attribute is not a number") from error
        results = [_in_slot(self.outputs, slot) for slot in spelling.results.split()]
        placed = set(re.findall(r"\w+", spelling.operands))
        attributes = {key: value for key, value in self.attributes.items() if key not in placed}
        attributes |= {new: attributes.pop(old) for new, old in spelling.renamed.items() if old in attributes}
        stray = [slot for slot, names in self.inputs.items() if names and slot not in placed | INERT_SLOTS]
        return Op(spelling.type, name, self.type, operands, results, attributes, stray)

    def _operand(self, choices: str) -> Operand:
        for choice in choices.split("|"):
            if variables := _in_slot(self.inputs, choice):
                return variables
            value = self.attributes.get(choice, "")
            if isinstance(value, _Variables):
                return value.names[0] if len(value.names) == 1 else value.names
            if isinstance(value, str) and value:  # fill_constant keeps the digits that a float would lose.
                return np.asarray(
                    int(value) if value.lstrip("-").isdigit() and len(value) < 19 else float(value)
                )
            if isinstance(value, _Opaque):
                raise ValueError(value)
            if value != "":
                return np.asarray(value, np.int64 if value == [] else None)
        return None


def _in_slot(slots: Mapping[str, list[str]], slot: str) -> str | list[str] | None:
    if names := slots.get(slot.removesuffix("*")):
        return names if slot.endswith("*") else names[0]
    return None


def _slots(messages: Any) -> dict[str, list[str]]:
    return {as_text(slot.name): [as_text(name) for name in slot.variables] for slot in messages}


def _attribute(message: Any) -> Any:
    if message.type not in ATTRIBUTE_FIELDS:
        return _Opaque(message.type)
    value = getattr(message, field := ATTRIBUTE_FIELDS[message.type][0])
    if field == "floats":
        return [*map(np.float32, value)]
    if field == "string":
        return as_text(value)
    if field in ("variable", "variables"):
        return _Variables([as_text(name) for name in ([value] if field == "variable" else value)])
    if field == "scalar":
        return _scalar(value)
    if field == "scalars":
        return [_scalar(item) for item in value]
    return list(value) if field.endswith("s") else value


def _scalar(message: Any) -> Any:
    return next((value for _, value in message.ListFields()), 0)
