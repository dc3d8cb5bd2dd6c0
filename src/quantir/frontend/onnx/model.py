"""Read an ONNX file and check its structure: versions, names, and an order in which its nodes can run."""

from __future__ import annotations

import graphlib
import heapq
import os
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError, Message

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.onnx.tensors import OWN_FILE, DataFolder, external_location, version_of
from quantir.frontend.onnx.wire import read_without_weights

ModelSource: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]

MAX_FILE_BYTES = 2**31  # Protobuf's own limit.


class Model(NamedTuple):
    proto: onnx.ModelProto
    folder: DataFolder | None


def read_model(
    source: ModelSource, data_folder: str | os.PathLike[str] | None = None, *, whole: bool = False
) -> Model:
    """Parse the model without its external data. A ModelProto is used as it is, and never changed.

    Large initializers stay in the file too, as external data, unless the model is read `whole`.
    """
    if isinstance(source, onnx.ModelProto):
        proto, file, name, folder = source, None, "the ModelProto", None
    elif isinstance(source, bytes):
        with _parsing(name := "the serialized model"):
            proto, file, folder = onnx.ModelProto.FromString(source), None, None
    else:
        path = Path(source).absolute()
        proto, version = _parse(path, whole)
        name, file = str(path), (path, version)
        folder = DataFolder(path.parent, path.resolve().parent, file)
    if data_folder is not None:
        folder = DataFolder(Path(data_folder).absolute(), Path(data_folder).resolve(), file)
    if not proto.HasField("graph") or not proto.graph.output:
        raise InvalidModelError(f"{name} is not an ONNX model, or is cut off: it has no graph with outputs")
    if not proto.opset_import:
        raise InvalidModelError(f"{name} is cut off or corrupt: it names no operator set")
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= (opset := opsets_of(proto).get("", newest)) <= newest:
        remedy = " Upgrade the onnx package." if opset > newest else ""
        raise UnsupportedError(f"{name} has opset {opset}; 1 to {newest} are supported.{remedy}")
    return Model(proto, folder)


@contextmanager
def open_graph_file(path: Path, limit: int, why: str) -> Iterator[BufferedReader]:
    """The file of a model's graph. `why` explains that a file of `limit` bytes or more is not one."""
    try:
        if not path.is_file():
            raise InvalidModelError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        if path.stat().st_size >= limit:
            raise InvalidModelError(f"{path} is not {why}")
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                raise InvalidModelError(f"{path} is a Git LFS pointer, not a model. Run `git lfs pull`.")
            yield file
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error


def _parse(path: Path, whole: bool) -> tuple[onnx.ModelProto, object]:
    why = "an ONNX model: those are under 2 GiB without external data"
    with _parsing(str(path)), open_graph_file(path, MAX_FILE_BYTES, why) as file:
        version = version_of(os.fstat(file.fileno()))
        return onnx.ModelProto.FromString(file.read()) if whole else read_without_weights(file), version


@contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise InvalidModelError(
            f"{name} is cut off, corrupt or not an ONNX model: it does not parse"
        ) from error


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def as_text(name: str | bytes) -> str:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def label(node: onnx.NodeProto) -> str:
    """The node's name, or for want of one its first output's."""
    return as_text(node.name or next(iter(node.output), "") or node.op_type)


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """What a caller must supply. Old exporters list the initializers as inputs too."""
    initialized = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in initialized]


def data_locations(proto: onnx.ModelProto) -> dict[str, str]:
    """Each file of external data, relative to the model's folder, and the name of a tensor that it holds."""
    external = (each for each in all_tensors(proto) if each.data_location == each.EXTERNAL)
    return {place: each.name for each in external if (place := external_location(each)) != OWN_FILE}


def all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Those of a model or of any part of one, however deeply they are nested."""
    for field, value in message.ListFields():
        for each in () if field.message_type is None else [value] if isinstance(value, Message) else value:
            yield from [each] if isinstance(each, onnx.TensorProto) else all_tensors(each)


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and the values that its subgraphs take from outside."""
    graphs = (graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs))
    return set(node.input).union(*map(free_names, graphs)) - {""}


def free_names(graph: onnx.GraphProto) -> set[str]:
    """The values that a subgraph takes from outside. Its own hide any of the same name there."""
    names = {value.name for value in graph.output}.union(*map(names_read, graph.node))
    names -= {value.name for value in (*graph.input, *graph.initializer)}
    return names.difference(*(node.output for node in graph.node))


def in_order(nodes: Sequence[onnx.NodeProto], defined: Container[str]) -> list[onnx.NodeProto]:
    """Sort the nodes so that each follows its inputs, keeping the file's order where that allows."""
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producer or name in defined:
                raise InvalidModelError(f"`{label(node)}` ({node.op_type}): {name!r} is defined twice")
            producer[name] = index

    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for index, node in enumerate(nodes):
        needed = [name for name in names_read(node) if name not in defined]
        if missing := [name for name in needed if name not in producer]:
            raise InvalidModelError(
                f"`{label(node)}` ({node.op_type}): its input {min(missing, key=as_text)!r} is missing. "
                "No node, initializer or graph input has that name."
            )
        sorter.add(index, *sorted(producer[name] for name in needed))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [f"`{label(nodes[index])}`" for index in error.args[1][:-1]]
        raise InvalidModelError(
            f"the graph has a cycle of {len(names)} nodes, through {', '.join(names[:8])}"
        ) from None

    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(first := heapq.heappop(ready))
        ordered.append(nodes[first])
    return ordered
