"""Read an ONNX file and check its structure: versions, names, and an order in which its nodes can run."""

from __future__ import annotations

import heapq
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError, Message

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.onnx.tensors import DataFolder, external_location

ModelSource: TypeAlias = onnx.ModelProto | str | os.PathLike[str]

OLDEST_OPSET = 7
MAX_FILE_BYTES = 2**31  # Protobuf's own limit.


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    folder: DataFolder | None


def read_model(source: ModelSource, data_folder: str | os.PathLike[str] | None = None) -> Model:
    """Parse the model without its external data. A ModelProto is used as it is, and never changed."""
    folder = (
        None if data_folder is None else DataFolder(Path(data_folder).absolute(), Path(data_folder).resolve())
    )
    if isinstance(source, onnx.ModelProto):
        proto, name = source, "the ModelProto"
    else:
        path = Path(source).absolute()
        proto, name = _parse(path), str(path)
        folder = folder or DataFolder(path.parent, path.resolve().parent)
    if not proto.HasField("graph") or not proto.graph.output:
        raise InvalidModelError(f"{name} is not an ONNX model, or is cut off: it has no graph with outputs")
    if not proto.opset_import:
        raise InvalidModelError(f"{name} is cut off or corrupt: it names no operator set")
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= (opset := opsets_of(proto).get("", newest)) <= newest:
        remedy = "Upgrade the onnx package." if opset > newest else "Convert it with onnx.version_converter."
        raise UnsupportedError(
            f"{name} has opset {opset}; {OLDEST_OPSET} to {newest} are supported. {remedy}"
        )
    return Model(proto, folder)


def read_graph_file(path: Path, limit: int, why: str) -> bytes:
    """The bytes of a model's graph. `why` explains that a file of `limit` bytes or more is not one."""
    try:
        if not path.is_file():
            raise InvalidModelError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        if path.stat().st_size >= limit:
            raise InvalidModelError(f"{path} is not {why}")
        data = path.read_bytes()
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(b"version https://git-lfs"):
        raise InvalidModelError(f"{path} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    return data


def _parse(path: Path) -> onnx.ModelProto:
    data = read_graph_file(path, MAX_FILE_BYTES, "an ONNX model: those are under 2 GiB without external data")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InvalidModelError(
            f"{path} is cut off, corrupt or not an ONNX model: it does not parse"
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


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def data_locations(proto: onnx.ModelProto) -> dict[str, str]:
    """Each file of external data, relative to the model's folder, and the name of a tensor that it holds."""
    tensors = all_tensors(proto)
    return {external_location(each): each.name for each in tensors if each.data_location == each.EXTERNAL}


def all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Those of a model or of any part of one, however deeply they are nested."""
    for field, value in message.ListFields():
        for each in () if field.message_type is None else [value] if isinstance(value, Message) else value:
            yield from [each] if isinstance(each, onnx.TensorProto) else all_tensors(each)


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and the values that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(names_read, graph.node))
        inner -= {value.name for value in (*graph.input, *graph.initializer)}
        names |= inner.difference(*(child.output for child in graph.node))
    return names - {""}


def in_order(nodes: Sequence[onnx.NodeProto], defined: Container[str]) -> list[onnx.NodeProto]:
    """Sort the nodes so that each follows its inputs, keeping the file's order where that allows."""
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producer or name in defined:
                raise InvalidModelError(f"`{label(node)}` ({node.op_type}): {name!r} is defined twice")
            producer[name] = index

    waits_for: list[set[int]] = []
    consumers = defaultdict(list)
    for index, node in enumerate(nodes):
        needed = sorted((name for name in names_read(node) if name not in defined), key=as_text)
        for name in needed:
            if name not in producer:
                raise InvalidModelError(
                    f"`{label(node)}` ({node.op_type}): its input {name!r} is missing. "
                    "No node, initializer or graph input has that name."
                )
        waits_for.append({producer[name] for name in needed})
        for source in waits_for[-1]:
            consumers[source].append(index)

    ready = [index for index, sources in enumerate(waits_for) if not sources]
    ordered = []
    while ready:
        done = heapq.heappop(ready)
        ordered.append(nodes[done])
        for index in consumers[done]:
            waits_for[index].remove(done)
            if not waits_for[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        names = [f"`{label(nodes[index])}`" for index in _find_cycle(waits_for)]
        raise InvalidModelError(
            f"the graph has a cycle of {len(names)} nodes, through {', '.join(names[:8])}"
        )
    return ordered


def _find_cycle(waits_for: list[set[int]]) -> list[int]:
    visited: dict[int, int] = {}
    index = next(index for index, sources in enumerate(waits_for) if sources)
    while index not in visited:
        visited[index] = len(visited)
        index = min(waits_for[index])
    return list(visited)[visited[index] :]
