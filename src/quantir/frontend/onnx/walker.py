"""Walk a model's graph, its functions and its branches, and translate each node."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper

from quantir.errors import Error, InputError, InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx import ops, schemas
from quantir.frontend.onnx.model import (
    Model,
    as_text,
    domain_of,
    graph_inputs,
    in_order,
    label,
    names_read,
    opsets_of,
)
from quantir.frontend.onnx.ops.unsupported import node_proto, record_refusal, refuse, value_of_type
from quantir.frontend.onnx.subgraphs import Subgraph
from quantir.frontend.onnx.tensors import dtype_of, open_tensor
from quantir.graph import DType, Value
from quantir.graph.builder import MAX_OPS
from quantir.graph.sizes import Emitter
from quantir.shape_library import compatible, show
from quantir.shape_library.symbolic import Extent

MAX_NESTING = 32
"""Of function calls and branches."""

Operators: TypeAlias = Mapping[tuple[str, str], Operator]
Scope: TypeAlias = MutableMapping[str, Any]

Declared: TypeAlias = tuple[str, DType, Sequence[int | str] | None]
"""An input's name, its dtype, and if it has a rank, the size or the name of each axis."""

UNKNOWN = "-1"
_UNNAMED = ("", "?", "None", UNKNOWN)  # What exporters write for a size that is related to no other.


@dataclasses.dataclass(frozen=True)
class Translated:
    """`values` has every tensor of the main graph, in the order in which they are defined."""

    inputs: dict[str, Value]
    outputs: list[tuple[str, Value]]
    values: dict[str, Value]
    sizes: dict[str, Extent]
    """What each name of an input's dimension stands for."""


def translate_model(
    model: Model,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    operators: Operators | None = None,
    strict: bool = True,
    emitter: Emitter | None = None,
) -> Translated:
    """Translate the model. `input_shapes` fixes sizes, and `operators` adds translations by domain and name.

    Without `strict`, a node that cannot be translated gives no values, nor do those that depend on it.
    """
    graph, walker = model.proto.graph, _Walker(model, operators or {}, strict, emitter)
    declared = [_declared(info) for info in graph_inputs(graph)]
    inputs, sizes = declare_inputs(walker.builder, declared, input_shapes or {})
    scope: dict[str, Any] = dict(inputs)
    results = walker.run_graph(graph, scope, _Frame(opsets_of(model.proto)))
    outputs = [(info.name, result) for info, result in zip(graph.output, results, strict=True)]
    for name, value in outputs:
        if strict and not isinstance(value, Value):
            raise UnsupportedError(f"the output {name!r} is a sequence; only tensors are supported")
    values = {name: value for name, value in scope.items() if isinstance(value, Value)}
    return Translated(inputs, outputs, values, sizes)


def new_builder(operators: Operators, emitter: Emitter | None) -> OnnxBuilder:
    """A builder for another frontend, whose `operators` may call the standard ones."""
    return _Walker(Model(onnx.ModelProto(), None), operators, True, emitter).builder


def _declared(info: onnx.ValueInfoProto) -> Declared:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {info.name!r} is not a tensor")
    tensor = info.type.tensor_type
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else as_text(d.dim_param)
        for d in tensor.shape.dim
    ]
    return info.name, dtype_of(tensor.elem_type), dims if tensor.HasField("shape") else None


def declare_inputs(
    g: OnnxBuilder, declared: Sequence[Declared], given: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Value], dict[str, Extent]]:
    """A dimension's name is one symbol wherever it appears, so fixing one input's shape may fix another's."""
    names = [name for name, *_ in declared]
    if unknown := [name for name in given if name not in names]:
        raise InputError(
            f"the model has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, names))}"
        )
    if len(set(names)) < len(names):
        raise InvalidModelError("the model has two inputs of one name")
    sizes: dict[str, Extent] = {}
    inputs = {}
    for name, dtype, dims in sorted(declared, key=lambda each: each[0] not in given):
        shape: list[Any] = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims or ()]
        if name in given:
            fixed = [int(size) for size in given[name]]
            if dims is not None and not compatible(shape, fixed):
                raise InputError(f"the input {name!r} has shape {show(shape)}, but {show(fixed)} was given")
            shape = fixed
        elif dims is None:
            raise UnsupportedError(f"the input {name!r} declares no rank. Give an example input or a shape.")
        hints = [f"{as_text(name)}_{axis}" if size in _UNNAMED else size for axis, size in enumerate(shape)]
        with g.at(as_text(name), "input"):
            value = inputs[name] = g.unknown(dtype, hints)
        named = zip(dims or shape, value.shape, strict=True)
        value.shape = tuple(
            sizes.setdefault(d, n) if isinstance(d, str) and d not in _UNNAMED else n for d, n in named
        )
        if name in given and list(value.shape) != shape:
            raise InputError(f"the input {name!r} has shape {show(dims or ())}, but {show(shape)} was given")
    for name in names:
        g.emitter.declare(inputs[name], as_text(name))
    return {name: inputs[name] for name in names}, sizes


@dataclasses.dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph or function body are read with."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = dataclasses.field(default_factory=dict)
    declared: Mapping[str, onnx.TypeProto] = dataclasses.field(default_factory=dict)
    depth: int = 0
    named: bool = True
    """Whether the user knows these nodes, as opposed to those that define a standard operator."""


class _Walker:
    def __init__(self, model: Model, operators: Operators, strict: bool, emitter: Emitter | None) -> None:
        self.strict = strict
        self.builder = OnnxBuilder(self.translate, emitter)
        self.folder = model.folder
        self.operators = {**ops.OPERATORS, **operators}
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.proto.functions}
        self.visited = 0

    def run_graph(self, graph: onnx.GraphProto, scope: Scope, frame: _Frame) -> list[Any]:
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse initializers")
        for tensor in graph.initializer:
            scope[tensor.name] = self.stored(tensor)
        declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        self.run_nodes(graph.node, scope, dataclasses.replace(frame, declared=declared))
        for info in graph.output:
            if info.name not in scope or (self.strict and scope[info.name] is None):
                raise InvalidModelError(
                    f"the output {info.name!r} is missing: nothing in the graph has that name"
                )
        return [scope[info.name] for info in graph.output]

    def run_nodes(self, nodes: Sequence[onnx.NodeProto], scope: Scope, frame: _Frame) -> None:
        self.visited += len(nodes)
        forgiving = not self.strict and frame.depth == 0
        if frame.depth > MAX_NESTING:
            raise UnsupportedError(
                f"functions and branches nest more than {MAX_NESTING} deep, or call themselves"
            )
        if self.visited > MAX_OPS // 4:
            raise UnsupportedError(
                f"the model has more than {MAX_OPS // 4:,} nodes once its functions are inlined"
            )
        for node in in_order(nodes, scope):
            scope.update(dict.fromkeys(filter(None, node.output)))
            if forgiving and any(scope[name] is None for name in names_read(node)):
                continue
            blame = self.builder.at(label(node), as_text(node.op_type)) if frame.named else nullcontext()
            with suppress(Error) if forgiving else nullcontext(), blame:
                results = self.run_node(node, scope, frame)
                for index, name in enumerate(node.output):
                    if name and (index >= len(results) or results[index] is None):
                        raise UnsupportedError(f"its output {index} is not supported")
                scope.update((name, value) for name, value in zip(node.output, results, strict=False) if name)

    def run_node(self, node: onnx.NodeProto, scope: Scope, frame: _Frame) -> Sequence[Any]:
        attributes = {
            a.name: frame.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
        }
        given = {name: attribute for name, attribute in attributes.items() if attribute is not None}
        domain, inputs = domain_of(node.domain), [scope[name] if name else None for name in node.input]
        function = self.functions.get((domain, node.op_type, node.overload))
        if function and (domain, node.op_type) not in self.operators:
            schemas.check_function_call(function, given, inputs)
            inner = _Frame({**frame.opsets, **opsets_of(function)}, given, depth=frame.depth + 1)
            return self.run_function(function, inputs, inner)
        if domain == "" and domain not in frame.opsets:
            raise InvalidModelError("the model does not import the standard operator set")
        decoded = {name: self.decode(attribute, scope, frame) for name, attribute in given.items()}
        wanted = [bool(name) for name in node.output]
        call = Call(domain, node.op_type, frame.opsets.get(domain, 1), inputs, decoded, wanted)
        schema = schemas.find_schema(domain, call.op, call.opset)
        if schema is not None and frame.named:
            schemas.check_call(call, given, schema)
        if (domain, call.op) == ("", "Constant"):
            return [self.constant(call)]
        if (domain, call.op) in self.operators or schema is not None:
            return self.translate(call)
        return self.opaque(node, call, frame)

    def subgraph(self, graph: onnx.GraphProto, scope: Scope, frame: _Frame) -> Subgraph:
        inner = dataclasses.replace(frame, depth=frame.depth + 1)
        return Subgraph(graph, lambda inputs: self.run_graph(graph, ChainMap(inputs, scope), inner))

    def translate(self, call: Call) -> Sequence[Any]:
        """Our own translation, which must read all that it is given, or else the standard's function body."""
        if operator := self.operators.get((call.domain, call.op)):
            results = operator(self.builder, call)
            call.check_read()
            return [results] if isinstance(results, Value) else results
        schema = onnx.defs.get_schema(call.op, call.opset)
        if body := schemas.function_body(call, schema):
            attributes = {attribute.name: attribute for attribute in node_proto(call, schema).attribute}
            return self.run_function(
                body, call.inputs, _Frame(opsets_of(body), attributes, depth=1, named=False)
            )
        return refuse(
            self.builder, call, "this operator is not supported. Rewrite it with others, or cut it off."
        )

    def run_function(self, function: onnx.FunctionProto, inputs: Sequence[Any], frame: _Frame) -> list[Any]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        self.run_nodes(
            function.node, scope, dataclasses.replace(frame, attributes={**defaults, **frame.attributes})
        )
        return [scope.get(name) for name in function.output]

    def opaque(self, node: onnx.NodeProto, call: Call, frame: _Frame) -> list[Value | None]:
        """A node that cannot be compiled. Shape inference goes on if the file declares what it gives."""
        reason = f"unknown operator {call.op!r} in version {call.opset} of {call.domain or 'ai.onnx'!r}"
        known = [value for value in call.inputs if isinstance(value, Value)]
        results = [value_of_type(self.builder, frame.declared.get(name), known) for name in node.output]
        if any(name and result is None for name, result in zip(node.output, results, strict=True)):
            raise UnsupportedError(reason)
        record_refusal(self.builder, call, [result for result in results if result], reason)
        return results

    def stored(self, tensor: onnx.TensorProto) -> Value:
        read = open_tensor(tensor, self.folder)
        return self.builder.deferred(dtype_of(tensor.data_type), tuple(tensor.dims), read)

    def decode(self, attribute: AttributeProto, scope: Scope, frame: _Frame) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.stored(value)
        if isinstance(value, onnx.GraphProto):
            return self.subgraph(value, scope, frame)
        if attribute.type == AttributeProto.STRINGS:
            return [as_text(item) for item in value]
        return as_text(value) if isinstance(value, bytes) else value

    def constant(self, call: Call) -> Value:
        ((name, value),) = call.attributes.items()
        if isinstance(value, Value):
            return value
        if name not in ("value_float", "value_floats", "value_int", "value_ints"):
            raise UnsupportedError(f"a constant with {name} is not supported")
        return self.builder.constant(value, np.float32 if "float" in name else np.int64)
