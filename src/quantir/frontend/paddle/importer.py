"""Import a Paddle inference model: read its files, and translate its ops in order."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, UnsupportedError, naming
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.frontend.imported import Imported
from quantir.frontend.onnx.importer import example_shapes, import_with
from quantir.frontend.onnx.inputs import UNKNOWN, declare_inputs
from quantir.frontend.onnx.model import open_graph_file
from quantir.frontend.onnx.walker import Translated, new_builder
from quantir.frontend.paddle.inert import acknowledge_inert
from quantir.frontend.paddle.ops import operators
from quantir.frontend.paddle.parameters import read_parameters
from quantir.frontend.paddle.pdmodel import read_pdmodel
from quantir.frontend.paddle.pir import read_pir
from quantir.frontend.paddle.program import Op, Operand, Program
from quantir.frontend.refusals import Blocker, Refusal, refusals_in, require_supported
from quantir.graph import Value
from quantir.graph.sizes import Emitter

MAX_GRAPH_BYTES = 2**29
_UNKNOWN_OP = (
    "unknown op. docs/paddle.md lists the known ones, and Paddle2ONNX may convert the model instead."
)


def import_paddle(
    path: str | os.PathLike[str], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Imported:
    """`path` is a `.pdmodel` or a `.json`, next to the `.pdiparams` of the same name.

    Example inputs fix the shapes that they cover; other sizes of -1 stay dynamic.
    """
    path = Path(path)
    program = read_program(path)
    shapes = example_shapes([item.name for item in program.inputs], args, kwargs or {})
    arrays = read_parameters(path.with_suffix(".pdiparams"), program.parameters)
    return import_with(functools.partial(translate_program, program, arrays, shapes))


def read_program(path: Path) -> Program:
    why = f"a Paddle graph: those are under {MAX_GRAPH_BYTES >> 20} MiB"
    with open_graph_file(path, MAX_GRAPH_BYTES, why) as file:
        data = file.read()
    with naming(str(path)):
        program = read_pir(data) if path.suffix.lower() == ".json" else read_pdmodel(data)
    if not program.outputs:
        raise InvalidModelError(
            f"{path} has no fetch op, so it is not an inference model. Save it with paddle.jit.save."
        )
    return program


def translate_program(
    program: Program,
    arrays: Mapping[str, Array],
    shapes: Mapping[str, Sequence[int]],
    emitter: Emitter | None = None,
) -> Translated:
    known = operators()
    g = new_builder({("paddle", name): each for name, each in known.items()}, emitter)
    declared = [
        (item.name, item.dtype, [UNKNOWN if n == -1 else n for n in item.shape]) for item in program.inputs
    ]
    inputs, _ = declare_inputs(g, declared, shapes)
    scope = _Scope(g, program)
    scope.values |= {item.variable: g.constant(arrays[item.name]) for item in program.parameters}
    scope.values |= {item.variable: inputs[item.name] for item in program.inputs}

    refused = []
    for op in program.ops:
        with g.at(op.name, op.spelling):
            if op.type not in known:
                scope.unknown.append(Refusal(Blocker(op.spelling, op.name, _UNKNOWN_OP)))
                results: Sequence[Any] | Refusal = scope.unknown[-1]
            else:
                results = _translate_op(g, op, scope)
            scope.write(op, results)
            refused += [results] if isinstance(results, Refusal) else []

    require_supported([] if emitter else refused)
    outputs = [(name, scope.read(variable)) for name, variable in program.outputs]
    require_supported([*scope.unknown, *(value for _, value in outputs if emitter)])
    for name, value in outputs:
        if not isinstance(value, Value):
            raise UnsupportedError(f"the output {name!r} is a list; only tensors are supported")
    return Translated(inputs, outputs, values={}, sizes={})


def _translate_op(g: OnnxBuilder, op: Op, scope: _Scope) -> Sequence[Any] | Refusal:
    operands: list[Any] = []

    def translate() -> Sequence[Any]:
        operands.extend(map(scope.read, op.operands))
        call = Call("paddle", op.type, scope.program.version, operands, op.attributes)
        if op.stray_slots:
            raise UnsupportedError(
                f"its input {op.stray_slots[0]!r} is not supported. Export the model without it."
            )
        acknowledge_inert(call)
        return g.translate(call)

    return g.attempt(translate, lambda: [*operands, *scope.unknown[-1:]])


class _Scope:
    """What each variable holds: a value, a list of values, a refusal, or None for a result not computed.

    An `unknown` op may write to any variable, so it blocks the model whether or not its results are needed.
    """

    def __init__(self, g: OnnxBuilder, program: Program) -> None:
        self.g, self.program = g, program
        self.values: dict[str, Any] = {}
        self.unknown: list[Refusal] = []

    def read(self, operand: Operand) -> Any:
        if isinstance(operand, list):
            values = [self.read(name) for name in operand]
            is_typed = not any(isinstance(value, Refusal) for value in values)
            return values if is_typed else Refusal(causes=tuple(refusals_in(values)))
        if not isinstance(operand, str):
            return operand if operand is None else self.g.constant(operand)
        if operand not in self.values and self.unknown:
            return self.unknown[-1]
        if operand not in self.values:
            raise InvalidModelError(self._why_undefined(operand))
        if self.values[operand] is None:
            raise UnsupportedError(f"{operand!r} is a secondary result of its op, and is not computed")
        return self.values[operand]

    def write(self, op: Op, results: Sequence[Any] | Refusal) -> None:
        if isinstance(results, Refusal):
            results = [[results] * len(each) if isinstance(each, list) else results for each in op.results]
        for index, names in enumerate(op.results):
            result = results[index] if index < len(results) else None
            if isinstance(names, list):
                self.values.update(zip(names, result or [], strict=True))
            elif names is not None:
                self.values[names] = result

    def _why_undefined(self, variable: str) -> str:
        for op in self.program.ops:
            if any(variable in (names if isinstance(names, list) else [names]) for names in op.results):
                return f"{variable!r} is read before `{op.name}` computes it: a cycle, or ops out of order"
        return f"{variable!r} is missing: it is not an input, a parameter, or the main result of an op"
