"""Walk a model's graph, its functions and its branches, and translate each node."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper

from quantir.errors import Error, InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx import ops, schemas
from quantir.frontend.onnx.inputs import declaration, declare_inputs
from quantir.frontend.onnx.legacy import MODERN_OPSET, modernized
from quantir.frontend.onnx.model import (
    Model,
    as_text,
    domain_of,
    free_names,
    graph_inputs,
    in_order,
    label,
    names_read,
    opsets_of,
)
from quantir.frontend.onnx.ops.unsupported import node_proto, refuse, value_of_type
from quantir.frontend.onnx.subgraphs import Subgraph
from quantir.frontend.onnx.tensors import dtype_of, open_tensor
from quantir.frontend.refusals import Blocker, LimitError, Refusal, refusals_in, require_supported
from quantir.graph import Value
from quantir.graph.builder import MAX_OPS
from quantir.graph.sizes import Emitter
from quantir.shape_library.symbolic import Extent

MAX_NESTING = 32
"""Of function calls and branches."""

Operators: TypeAlias = Mapping[tuple[str, str], Operator]
Scope: TypeAlias = MutableMapping[str, Any]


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

    With an `emitter`, one error names all that blocks the outputs. Without, all that leaves a value's type
    unknown. Without `strict`, a node that cannot be translated gives no values, nor do its dependents.
    """
    graph, walker = model.proto.graph, _Walker(model, operators or {}, strict, emitter)
    declared = [(info.name, declaration(info)) for info in graph_inputs(graph)]
    others = {name: _not_a_tensor("input", name) for name, each in declared if each is None}
    shapes = {name: shape for name, shape in (input_shapes or {}).items() if name not in others}
    inputs, sizes = declare_inputs(walker.builder, [each for _, each in declared if each], shapes)
    scope: dict[str, Any] = {**inputs, **others}
    results = walker.run_graph(graph, scope, _Frame(opsets_of(model.proto)))
    outputs = [(info.name, result) for info, result in zip(graph.output, results, strict=True)]
    if strict:
        wrong = [_not_a_tensor("output", name) for name, x in outputs if not isinstance(x, Value | Refusal)]
        untyped = [value for value in scope.values() if isinstance(value, Refusal)]
        require_supported([*([*inputs.values(), *others.values(), *results] if emitter else untyped), *wrong])
    values = {name: value for name, value in scope.items() if isinstance(value, Value)}
    return Translated(inputs, outputs, values, sizes)


def _not_a_tensor(kind: str, name: str) -> Refusal:
    return Refusal(Blocker(kind, as_text(name), "it is not a tensor; a model takes and returns only tensors"))


def new_builder(operators: Operators, emitter: Emitter | None) -> OnnxBuilder:
    """A builder for another frontend, whose `operators` may call the standard ones."""
    return _Walker(Model(onnx.ModelProto(), None), operators, True, emitter).builder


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
        self.operators = {**ops.operators_for(opsets_of(model.proto)), **operators}
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.proto.functions}
        self.visited = 0

    def run_graph(self, graph: onnx.GraphProto, scope: Scope, frame: _Frame) -> list[Any]:
        for name in (sparse.values.name for sparse in graph.sparse_initializer):
            scope[name] = Refusal(Blocker("initializer", as_text(name), "it is sparse. Store it dense."))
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
            raise LimitError(f"functions and branches nest more than {MAX_NESTING} deep, or call themselves")
        if self.visited > MAX_OPS // 4:
            raise LimitError(f"the model has more than {MAX_OPS // 4:,} nodes once its functions are inlined")
        for node in in_order(nodes, scope):
            scope.update(dict.fromkeys(filter(None, node.output)))
            if forgiving and any(scope[name] is None for name in names_read(node)):
                continue
            blame = self.builder.at(label(node), as_text(node.op_type)) if frame.named else nullcontext()
            with suppress(Error) if forgiving else nullcontext(), blame:
                results = self.run_node(node, scope, frame)
                scope.update((name, value) for name, value in zip(node.output, results, strict=False) if name)

    def run_node(self, node: onnx.NodeProto, scope: Scope, frame: _Frame) -> Sequence[Any]:
        """The node's results. If it is refused, they have the types that the file declares, or none."""
        attributes = {
            a.name: frame.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
        }
        given = {name: attribute for name, attribute in attributes.items() if attribute is not None}
        inputs = [scope[name] if name else None for name in node.input]
        subgraphs = {name: self.subgraph(a.g, scope, frame) for name, a in given.items() if a.HasField("g")}
        key = ops.key_of(domain_of(node.domain), node.op_type, frame.opsets)
        function = None if key in self.operators else self.functions.get((*key, node.overload))

        def run() -> Sequence[Any]:
            if function:
                schemas.check_function_call(function, given, inputs)
                inner = _Frame({**frame.opsets, **opsets_of(function)}, given, depth=frame.depth + 1)
                results: Sequence[Any] = self.run_function(function, inputs, inner)
            else:
                decoded = {name: subgraphs.get(name) or self.decode(a) for name, a in given.items()}
                wanted = [bool(name) for name in node.output]
                call = Call(*key, frame.opsets.get(key[0], 1), inputs, decoded, wanted)
                results = self.run_call(call, given, frame)
            for index, name in enumerate(node.output):
                if name and (index >= len(results) or results[index] is None):
                    raise UnsupportedError(f"its output {index} is not supported")
            return results

        def needs() -> list[Any]:
            """A function's own nodes tell which of its inputs each result needs."""
            return [] if function else [*inputs, *(each.outputs for each in subgraphs.values())]

        if not isinstance(outcome := self.builder.attempt(run, needs), Refusal):
            return outcome
        is_decided = key == ("", "If") and any(isinstance(x, Value) and x.is_known for x in inputs)
        unseen = [] if is_decided else [each for each in subgraphs.values() if not each.outputs]
        refusal = Refusal(causes=(outcome, *refusals_in(each.survey(self.builder) for each in unseen)))
        return [self.stand_in(frame.declared.get(name), inputs, refusal) for name in node.output]

    def run_call(self, call: Call, given: Mapping[str, AttributeProto], frame: _Frame) -> Sequence[Any]:
        if call.domain == "" and "" not in frame.opsets:
            raise InvalidModelError("the model does not import the standard operator set")
        schema = schemas.find_schema(call.domain, call.op, call.opset)
        if schema is not None and frame.named:
            schemas.check_call(call, given, schema)
        if schema is not None and call.domain == "" and call.opset < MODERN_OPSET:
            call = modernized(self.builder, call)
        if (call.domain, call.op) == ("", "Constant"):
            return [self.constant(call)]
        if schema is None and (call.domain, call.op) not in self.operators:
            domain = call.domain or "ai.onnx"
            raise UnsupportedError(f"unknown operator {call.op!r} in version {call.opset} of {domain!r}")
        return self.translate(call)

    def stand_in(self, declared: onnx.TypeProto | None, inputs: Sequence[Any], refusal: Refusal) -> Any:
        """A result of a refused node. With a type, shapes are inferred and attributes checked beyond it."""
        if any(isinstance(value, Refusal) for value in inputs):
            return refusal
        if value := value_of_type(self.builder, declared, [x for x in inputs if isinstance(x, Value)]):
            value.refusal = refusal
        return value or refusal

    def subgraph(self, graph: onnx.GraphProto, scope: Scope, frame: _Frame) -> Subgraph:
        inner = dataclasses.replace(frame, depth=frame.depth + 1)
        outer = {name: scope[name] for name in free_names(graph) if name in scope}
        return Subgraph(graph, lambda inputs: self.run_graph(graph, outer | inputs, inner))

    def translate(self, call: Call) -> Sequence[Any]:
        """Our own translation, which must read all that it is given, or else the standard's function body."""
        if operator := self.operators.get((call.domain, call.op)):
            results = operator(self.builder, call)
            call.check_read()
            return [results] if isinstance(results, Value) else results
        schema = onnx.defs.get_schema(call.op, call.opset, call.domain)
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

    def stored(self, tensor: onnx.TensorProto) -> Value:
        read = open_tensor(tensor, self.folder)
        return self.builder.deferred(dtype_of(tensor.data_type), tuple(tensor.dims), read)

    def decode(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.stored(value)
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
