"""Read a `.json`: the graph in Paddle 3's IR, PIR.

An op has its type under "#", its attributes under "A", and its operands and results under "I" and "O". Each
of those is a value's number under "%", where 0 stands for an operand that is left out.
"""

from __future__ import annotations

import json
import operator
from typing import Any

import numpy as np

from quantir.errors import InvalidModelError
from quantir.frontend.paddle.program import Input, Op, Parameter, Program, dtype_of


def read_pir(data: bytes) -> Program:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"it is cut off, corrupt or not JSON: {error}") from error
    if not isinstance(document, dict) or "base_code" not in document or "program" not in document:
        raise InvalidModelError("it is JSON, but not a Paddle model: it has no 'base_code' and 'program'")

    inputs, parameters, ops, fetches = [], [], [], []
    place = "its list of ops"
    try:
        for index, entry in enumerate(document["program"]["regions"][0]["blocks"][0]["ops"]):
            place = f"op {index}"
            if entry["#"] == "p":
                shape = _shape(entry["O"]["TT"]["D"][1])
                parameters.append(Parameter(_string(entry["A"][3]), _variable(entry["O"]), shape))
                continue
            op = _op(entry)
            if op.type in ("data", "feed"):
                element, shape = entry["O"][0]["TT"]["D"][:2]
                dtype = dtype_of(op.attributes.get("dtype") or _dtype_name(element["#"]))
                inputs.append(
                    Input(_string(op.attributes["name"]), _variable(entry["O"][0]), dtype, _shape(shape))
                )
            elif op.type == "fetch":
                column = operator.index(op.attributes["col"])
                fetches.append((column, _string(op.attributes["name"]), _variable(entry["I"][0])))
            elif op.type.removeprefix("builtin.") != "shadow_output":  # That only gives a value a name.
                ops.append(op)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidModelError(f"it is corrupt: {place} is malformed ({error!r})") from error
    return Program(inputs, parameters, ops, [(name, variable) for _, name, variable in sorted(fetches)], 3)


def _op(entry: Any) -> Op:
    dialect, _, spelling = entry["#"].partition(".")
    attributes = {_string(item["N"]): _attribute(item["AT"]) for item in entry.get("A", [])}
    operands = [_variable(item) if item["%"] else None for item in entry.get("I", [])]
    results = [_variable(item) for item in entry.get("O", [])]
    # A trailing underscore means in place. Later ops read the result, so nothing changes.
    kind = {"0": "builtin.", "1": ""}.get(dialect, f"{dialect}.") + spelling.removesuffix("_")
    scope = _string(attributes.get("struct_name", "")).lstrip("/")
    name = f"{scope}{spelling}{results[0] if results else ''}"
    return Op(kind, name, spelling, operands, results, attributes)


def _attribute(item: Any) -> Any:
    kind = item["#"].partition(".")[2]
    if "VD" in item:  # "NaN", "INF" or "-INF", for which JSON has no numbers.
        return float(item["VD"])
    if kind == "a_array":
        return [
            np.float32(_attribute(each)) if each["#"] == "0.a_f32" else _attribute(each) for each in item["D"]
        ]
    return item["D"][-1] if kind == "a_scalar" else item.get("D")


def _variable(item: Any) -> str:
    return f"%{operator.index(item['%'])}"


def _shape(sizes: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, sizes))


def _string(value: Any) -> str:
    """Valid Unicode, which JSON's escapes need not be."""
    return str.encode(value, errors="backslashreplace").decode()


def _dtype_name(kind: str) -> str:
    """ "0.t_f32" is float32."""
    short = kind.removeprefix("0.t_")
    stem = short.rstrip("0123456789")
    return {"bf": "bfloat", "f": "float", "i": "int", "ui": "uint"}.get(stem, stem) + short[len(stem) :]
