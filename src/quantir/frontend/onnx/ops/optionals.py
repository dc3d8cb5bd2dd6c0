"""Optional values. Whether one is present is known at compile time, so a present one is just its element."""

from __future__ import annotations

from typing import Any

from quantir.errors import InvalidModelError
from quantir.frontend.calls import Call, OnnxBuilder, Operator


class Absent:
    """An optional that holds nothing."""


def _element(call: Call) -> Any:
    value = call.operand(0)
    return None if isinstance(value, Absent) else value


def _optional(g: OnnxBuilder, call: Call) -> list[Any]:
    call.ignore("type")
    return [Absent() if (value := call.operand(0)) is None else value]


def _get_element(g: OnnxBuilder, call: Call) -> list[Any]:
    if (value := _element(call)) is None:
        raise InvalidModelError("its input holds no element")
    return [value]


OPERATORS: dict[str, Operator] = {
    "Optional": _optional,
    "OptionalGetElement": _get_element,
    "OptionalHasElement": lambda g, call: g.constant(_element(call) is not None),
}
