"""Describe an ONNX model, and import it with other inputs than it declares."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx
from onnx import helper

from quantir.api.session.description import NO_VERSION, Description, ModelMetadata, Port
from quantir.errors import Error, ShapeError, UnsupportedError
from quantir.frontend.imported import Imported
from quantir.frontend.onnx.importer import import_model
from quantir.frontend.onnx.inputs import UNNAMED, declaration, tensor_type
from quantir.frontend.onnx.model import Model, as_text, graph_inputs
from quantir.frontend.onnx.model import read_model as read_model
from quantir.frontend.onnx.walker import translate_model
from quantir.graph.sizes import Emitter
from quantir.runtime.signature import Dim

Shapes: TypeAlias = Mapping[str, Sequence[Dim]]

_OVERRIDABLE_FROM = 4
"""The IR version before which every initializer is listed as an input, and none can be overridden."""

_NOT_TENSORS: dict[str | None, str] = {"sequence_type": "is a sequence", "map_type": "is a map"}

_TRIAL_SIZES = (1, 2, 64)
_TRIAL_RANKS = (2, 4, 3, 1)


def describe(model: onnx.ModelProto) -> Description:
    graph = model.graph
    required = {info.name for info in graph_inputs(graph)}
    listed = [info for info in graph.input if info.name in required or model.ir_version >= _OVERRIDABLE_FROM]
    metadata = ModelMetadata(
        producer_name=as_text(model.producer_name),
        graph_name=as_text(graph.name),
        domain=as_text(model.domain),
        description=as_text(model.doc_string),
        graph_description=as_text(graph.doc_string),
        version=model.model_version if model.HasField("model_version") else NO_VERSION,
        custom_metadata_map={as_text(entry.key): as_text(entry.value) for entry in model.metadata_props},
    )
    inputs = [_port("input", info, info.name not in required) for info in listed]
    return Description(inputs, [_port("output", info) for info in graph.output], metadata)


def _port(role: str, info: onnx.ValueInfoProto, is_initializer: bool = False) -> Port:
    name, kind = as_text(info.name), info.type.WhichOneof("value")
    if role == "output" and kind in (None, "tensor_type") and not info.type.tensor_type.elem_type:
        return Port(name, "undefined", None)  # Compiling infers its type.
    if (declared := declaration(info)) is None or declared[1].kind in "Oc":
        found = "holds strings or complex numbers" if declared else _NOT_TENSORS.get(kind, "is no tensor")
        raise UnsupportedError(
            f"The {role} `{name}` {found}. Quantir takes and returns tensors of real numbers."
        )
    _, dtype, dims = declared
    shape = None if dims is None else [None if dim == "" else dim for dim in dims]
    unrelated = [axis for axis, dim in enumerate(dims or ()) if dim in UNNAMED]
    return Port(name, dtype.name, shape, unrelated, kind == "optional_type", is_initializer)


def import_variant(model: Model, shapes: Shapes) -> Imported:
    """Change `model` to take just the inputs in `shapes`, and import it."""
    _redeclare(model.proto.graph, shapes)
    return import_model(model)


def check_translatable(model: Model, inputs: Sequence[Port]) -> None:
    """Raise now what would block the model whatever the shapes. Made-up ones stand in for a call's."""

    def trial(rank: int, size: int | None) -> Error | None:
        dims = {port.name: (None,) * rank if port.shape is None else port.dims for port in inputs}
        shapes = {name: [d if isinstance(d, int) else size for d in each] for name, each in dims.items()}
        _redeclare(model.proto.graph, shapes)
        try:
            translate_model(model, emitter=Emitter())
        except (ShapeError, UnsupportedError) as error:
            return error
        return None

    has_ranks = all(port.shape is not None for port in inputs)
    refusals: dict[str, Error] = {}
    repeated = None
    for size, rank in itertools.product(_TRIAL_SIZES, [0] if has_ranks else _TRIAL_RANKS):
        if (error := trial(rank, size)) is None:
            return
        if isinstance(error, UnsupportedError) and refusals.setdefault(str(error), error) is not error:
            repeated = repeated or error
    if repeated:
        raise repeated
    if has_ranks and isinstance(error := trial(0, None), ShapeError):
        raise error


def _redeclare(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """An initializer that is in `shapes` becomes an input, and an optional input that is not is empty."""
    for at in reversed(range(len(graph.initializer))):
        if as_text(graph.initializer[at].name) in shapes:
            del graph.initializer[at]
    for info in graph_inputs(graph):
        if (shape := shapes.get(as_text(info.name))) is None:
            element = info.type.optional_type.elem_type
            graph.node.append(helper.make_node("Optional", [], [info.name], type=element))
            graph.input.remove(info)
        else:
            tensor = tensor_type(info)
            tensor.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, shape).tensor_type)
