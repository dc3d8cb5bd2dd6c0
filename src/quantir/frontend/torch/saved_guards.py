"""What a program that was loaded from a file assumes about its inputs' sizes.

A file keeps these conditions only as Python source, such as `L['x'].size()[0] % 3 == 0`. They are interpreted
here, since text from a file must never be executed.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from quantir.errors import UnsupportedError
from quantir.frontend.torch.boundary import Leaf, named_arguments
from quantir.torch_internals import guard_sources

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "float": torch.sym_float,
    "torch.sym_float": torch.sym_float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}


def saved_guards(program: ExportedProgram, inputs: Sequence[Leaf]) -> Iterator[Any]:
    """Each condition, on the traced inputs. Those about strides do not apply to values."""
    arguments = named_arguments(program, inputs)
    for source in guard_sources(program):
        if ".stride()" in source or ".storage_offset()" in source:
            continue
        try:
            yield _evaluate(ast.parse(source, mode="eval").body, arguments)
        except (SyntaxError, LookupError, AttributeError, TypeError, RecursionError) as error:
            raise UnsupportedError(
                f"The program has a condition on its inputs that Quantir cannot check: {source}. "
                "Give example inputs, which fix the sizes."
            ) from error


def _evaluate(node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def of(child: ast.expr) -> Any:
        return _evaluate(child, arguments)

    match node:
        case ast.Constant(value=int() | float() | None):
            return node.value
        case ast.Name(id="L"):
            return arguments
        case ast.Subscript(slice=ast.Constant(value=key)):
            return of(node.value)[key]
        case ast.Attribute(attr=name) if not name.startswith("_"):
            return getattr(of(node.value), name)
        case ast.Call(func=ast.Attribute(attr="size", value=tensor), args=[]):
            return of(tensor).shape
        case ast.Call():
            return _FUNCTIONS[ast.unparse(node.func)](*map(of, node.args))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](of(node.operand))
        case ast.BinOp():
            return _OPERATORS[type(node.op)](of(node.left), of(node.right))
        case ast.BoolOp():
            return functools.reduce(_OPERATORS[type(node.op)], map(of, node.values))
        case ast.Compare(ops=[relation], comparators=[right]):
            return _OPERATORS[type(relation)](of(node.left), of(right))
    raise TypeError(f"{ast.unparse(node)} is not arithmetic on sizes")
