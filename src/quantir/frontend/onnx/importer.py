"""Import an ONNX model: trace it, and emit the steps that its outputs need as `@main`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from quantir.errors import Error, InputError, UnsupportedError
from quantir.frontend.imported import Imported
from quantir.frontend.onnx.emit import EMITTERS
from quantir.frontend.onnx.emit.emitter import Emitter, check_dtype
from quantir.frontend.onnx.model import ModelSource, as_text, graph_inputs, read_model
from quantir.frontend.onnx.trace import Step, Value
from quantir.frontend.onnx.tracing import Operators, Traced, trace_model
from quantir.ir.context import new_context
from quantir.ir.locations import node_location
from quantir.runtime.signature import Signature, TensorSpec
from quantir.shape_library.symbolic import Size, Symbol, symbols_in


def import_onnx(
    model: ModelSource,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    data_folder: str | os.PathLike[str] | None = None,
    operators: Operators | None = None,
) -> Imported:
    """Example inputs fix the shapes that they cover; other symbolic dimensions stay dynamic.

    `operators` adds translations by domain and name, written as those in `quantir.frontend.onnx.ops` are.
    """
    source = read_model(model, data_folder)
    names = [info.name for info in graph_inputs(source.proto.graph)]
    traced = trace_model(source, example_shapes(names, args, kwargs or {}), operators)
    return import_trace(traced, as_text(source.proto.graph.name) or "main")


def import_trace(traced: Traced, name: str = "main") -> Imported:
    for key, value in (*traced.inputs.items(), *traced.outputs):
        check_dtype(value.dtype, f"the model's value {key!r}")
    steps = _needed_steps(traced)
    with new_context(), node_location(name):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            _emit_main(traced, steps)
    return Imported(module, _signature(traced))


def example_shapes(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    if len(args) > len(names):
        raise InputError(
            f"{len(args)} example inputs were given, but the model takes {len(names)}: {list(names)}"
        )
    examples = dict(zip(names, args, strict=False))
    if twice := examples.keys() & kwargs.keys():
        raise InputError(f"the input {min(twice)!r} was given both by position and by name")
    return {name: tuple(np.shape(example)) for name, example in {**examples, **kwargs}.items()}


def _sizes_in(*items: Any) -> Iterator[Size]:
    for item in items:
        if isinstance(item, Size):
            yield item
        elif isinstance(item, tuple):
            yield from _sizes_in(*item)
        elif isinstance(item, Value):
            yield from _sizes_in(*item.shape, *(() if item.sizes is None else item.sizes.flat))


def _needed_steps(traced: Traced) -> list[Step]:
    """The run-time checks, and the steps that they and the outputs depend on, through values or symbols."""
    values: set[Value] = set()
    symbols: set[Symbol] = set()

    def need(*items: Any) -> None:
        values.update(item for item in items if isinstance(item, Value))
        pending = list(_sizes_in(*items))
        while pending:
            for symbol in set(symbols_in(pending.pop())) - symbols:
                symbols.add(symbol)
                origin = traced.trace.origins[symbol.name]
                if isinstance(origin, Size):
                    pending.append(origin)
                else:
                    values.add(origin.value)

    need(*(value for _, value in traced.outputs))
    steps = []
    for step in reversed(traced.trace.steps):
        if step.kind == "Require" or values.intersection(step.results):
            need(*step.operands, *step.results, *step.attributes.values())
            steps.append(step)
    return steps[::-1]


def _emit_main(traced: Traced, steps: Sequence[Step]) -> None:
    emitter = Emitter(traced.trace)
    inputs, outputs = list(traced.inputs.values()), [value for _, value in traced.outputs]
    function = func.FuncOp("main", ([*map(emitter.torch_type, inputs)], [*map(emitter.torch_type, outputs)]))
    block = function.add_entry_block([node_location(as_text(name)) for name in traced.inputs])
    with ir.InsertionPoint(block):
        for value, argument in zip(inputs, block.arguments, strict=True):
            emitter.bind(value, argument)
        for step in steps:
            with node_location(step.node):
                _emit_step(emitter, step)
        func.ReturnOp([emitter.torch(value) for value in outputs])


def _emit_step(emitter: Emitter, step: Step) -> None:
    try:
        if step.kind == "Unsupported":
            raise UnsupportedError(step.attributes["reason"])
        for value in step.results:
            check_dtype(value.dtype, "its result")
        is_empty = step.results and all(value.count == 0 for value in step.results)
        emitted = [*map(emitter.empty, step.results)] if is_empty else EMITTERS[step.kind](emitter, step)
    except Error as error:
        raise type(error)(f"`{step.node}` ({step.op}): {error}") from error
    for value, result in zip(
        step.results, [emitted] if isinstance(emitted, ir.Value) else emitted, strict=True
    ):
        emitter.bind(value, result)


def _signature(traced: Traced) -> Signature:
    symbols = {size for value in traced.inputs.values() for size in value.shape}

    def spec(name: str, value: Value) -> TensorSpec:
        shape = [
            size if isinstance(size, int) else str(size) if size in symbols else None for size in value.shape
        ]
        return TensorSpec(as_text(name), value.dtype.name, tuple(shape))

    inputs = tuple(spec(name, value) for name, value in traced.inputs.items())
    return Signature(inputs, tuple(spec(name, value) for name, value in traced.outputs))
