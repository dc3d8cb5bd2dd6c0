"""Read a .tflite file, which is a FlatBuffer, with the classes that LiteRT generates from its schema.

Those follow any offset and believe any length. So every list is measured against the file before it is
walked, and whatever they raise becomes an error that names the entry. Weights stay views of the file's bytes.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InvalidModelError, UnsupportedError, naming
from quantir.frontend.onnx.model import open_graph_file
from quantir.frontend.tflite.model import Model, Operator, Subgraph, Tensor
from quantir.frontend.tflite.sparsity import densifier
from quantir.graph.builder import check_size

MAX_FILE_BYTES = 2**36
MAX_ENTRIES = 2**18
"""Of all lists of tensors, ops and buffers together."""

_MOST_SHARING = 8
"""Entries may point to the same bytes. Names and lists may add up to so many times the size of the file."""

_T = TypeVar("_T")


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_OPS, _TYPES = _names(schema.BuiltinOperator), _names(schema.TensorType)
_DTYPES = ["BOOL", "BFLOAT16", "FLOAT16", "FLOAT32", "FLOAT64"]
_DTYPES += [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_PACKED_BITS = {"INT4": 4, "INT2": 2}


def read_model(path: Path) -> Model:
    why = f"a TFLite model: those are under {MAX_FILE_BYTES >> 30} GiB"
    with open_graph_file(path, MAX_FILE_BYTES, why) as file:
        if file.peek()[4:8] != b"TFL3":
            raise InvalidModelError(f"{path} is not a TFLite model: its bytes 4 to 7 are not `TFL3`")
        data = _Bytes(file.read())
    with _reading(str(path)):
        return _Reader(data).model()


class _Bytes(bytes):
    """FlatBuffers reads a string as a slice, which would silently stop at the end of a cut file."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop > len(self):
            raise IndexError(key)
        return super().__getitem__(key)


@contextmanager
def _reading(place: str) -> Iterator[None]:
    with naming(place):
        try:
            yield
        except (struct.error, AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
            raise InvalidModelError("it points outside the file, which is damaged or cut short") from error


def _entry(items: Sequence[_T], number: int, what: str) -> _T:
    if not 0 <= number < len(items):
        raise InvalidModelError(f"it names {what} {number}, but there are {len(items)}")
    return items[number]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.root = data, schema.Model.GetRootAs(data)
        self.entries, self.bytes_read = 0, 0
        self.buffers: list[Array] = []
        self.types: list[str] = []

    def each(self, table: Any, field: str, what: str, read: Callable[[Any], _T]) -> list[_T]:
        """`read` of every table in a list."""
        count = getattr(table, f"{field}Length")()
        self.entries += count
        if 4 * count > len(self.data):
            raise InvalidModelError(f"it claims {count:,} of {what}, in a file of {len(self.data):,} bytes")
        if self.entries > MAX_ENTRIES:
            raise UnsupportedError(f"the model has more than {MAX_ENTRIES:,} tensors, ops and buffers")
        results = []
        for number in range(count):
            with _reading(f"{what} {number}"):
                results.append(read(getattr(table, field)(number)))
        return results

    def count(self, size: int) -> None:
        self.bytes_read += size
        if self.bytes_read > _MOST_SHARING * len(self.data):
            raise InvalidModelError("its names and lists add up to far more than the file holds")

    def vector(self, table: Any, field: str) -> Array:
        """It is empty if it or its table is absent."""
        if table is None or not getattr(table, f"{field}Length")():
            return np.zeros(0, np.int32)
        array: Array = getattr(table, f"{field}AsNumpy")()
        self.count(array.nbytes)
        return array

    def text(self, text: bytes | None) -> str:
        self.count(len(text or b""))
        return (text or b"").decode(errors="replace")

    def model(self) -> Model:
        if (version := self.root.Version()) != 3:
            raise InvalidModelError(f"its schema has the version {version}, but must have 3")
        self.buffers = self.each(self.root, "Buffers", "buffer", self.buffer)
        self.types = self.each(self.root, "OperatorCodes", "operator code", self.operator_type)
        if not (subgraphs := self.each(self.root, "Subgraphs", "subgraph", self.subgraph)):
            raise InvalidModelError("it has no subgraph")
        signatures = self.each(self.root, "SignatureDefs", "signature", self.signature)
        names: list[dict[int, str]] = next(filter(None, signatures), [{}, {}])
        ends = zip(("Inputs", "Outputs"), (subgraphs[0].inputs, subgraphs[0].outputs), names, strict=True)
        return Model(subgraphs, *(self.end_names(*end) for end in ends))

    def signature(self, table: Any) -> list[dict[int, str]]:
        """The names that it gives to the first subgraph's inputs and outputs, if it is about that."""
        if table.SubgraphIndex() != 0:
            return []
        return [
            dict(self.each(table, field, "name", lambda pair: (pair.TensorIndex(), self.text(pair.Name()))))
            for field in ("Inputs", "Outputs")
        ]

    def end_names(self, field: str, tensors: Sequence[Tensor], given: dict[int, str]) -> list[str]:
        """Unless the names differ, the inputs or outputs are numbered."""
        numbers = self.vector(self.root.Subgraphs(0), field).tolist()
        names = [given.get(number) or tensor.name for number, tensor in zip(numbers, tensors, strict=True)]
        is_usable = all(names) and len(set(names)) == len(names)
        return names if is_usable else [f"{field[:-1].lower()}{i}" for i in range(len(names))]

    def buffer(self, table: Any) -> Array:
        """A model of over 2 GiB has its weights behind the FlatBuffer."""
        if table.Offset() > 1:
            return np.frombuffer(self.data, np.uint8, table.Size(), table.Offset())
        return table.DataAsNumpy() if table.DataLength() else np.zeros(0, np.uint8)

    def operator_type(self, table: Any) -> str:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        name = _OPS.get(code, f"builtin {code}")
        return f"custom {self.text(table.CustomCode())}" if name == "CUSTOM" else name

    def subgraph(self, table: Any) -> Subgraph:
        tensors = self.each(table, "Tensors", "tensor", self.tensor)
        operators = self.each(table, "Operators", "op", partial(self.operator, tensors))
        inputs, outputs = (self.chosen(tensors, table, field) for field in ("Inputs", "Outputs"))
        return Subgraph(inputs, outputs, operators)

    def chosen(self, tensors: Sequence[Tensor], table: Any, field: str) -> list[Tensor]:
        return [_entry(tensors, number, "tensor") for number in self.vector(table, field).tolist()]

    def operator(self, tensors: Sequence[Tensor], table: Any) -> Operator:
        type_ = _entry(self.types, table.OpcodeIndex(), "operator code")
        numbers = self.vector(table, "Inputs").tolist()
        inputs = [None if number == -1 else _entry(tensors, number, "tensor") for number in numbers]
        outputs = self.chosen(tensors, table, "Outputs")
        options: dict[str, Any] = {}
        defaults = []
        older = schema.BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
        newer = schema.BuiltinOptions2Creator(table.BuiltinOptions2Type(), table.BuiltinOptions2())
        for record in filter(None, (older, newer)):
            self.count(sum(len(v) for v in vars(record).values() if isinstance(v, np.ndarray | bytes)))
            options |= {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in vars(record).items()}
            defaults += [key for key, value in vars(type(record)()).items() if options[key] == value]
        name = outputs[0].name if outputs and outputs[0].name else type_.lower()
        custom = self.vector(table, "CustomOptions").tobytes()
        return Operator(type_, name, inputs, outputs, options, defaults, custom)

    def tensor(self, table: Any) -> Tensor:
        name, type_ = self.text(table.Name()), _TYPES.get(table.Type(), str(table.Type()))
        shape = tuple(self.vector(table, "Shape").tolist())
        check_size(shape, repr(name))
        signature = tuple(self.vector(table, "ShapeSignature").tolist()) or shape
        if len(signature) != len(shape):
            raise InvalidModelError(f"its shape {list(shape)} and its signature differ in rank")
        signature = tuple(-1 if open_ < 0 else size for size, open_ in zip(shape, signature, strict=True))

        quantization = table.Quantization()
        scales, zero_points = (self.vector(quantization, field) for field in ("Scale", "ZeroPoint"))
        if scales.size and zero_points.size not in (1, scales.size):
            raise InvalidModelError(f"it has {scales.size} scales, but {zero_points.size} zero points")
        axis = quantization.QuantizedDimension() if quantization else 0

        refusal = ""
        if type_ not in (*_DTYPES, *_PACKED_BITS):
            refusal = f"has the type {type_}"
        elif quantization and quantization.DetailsType():
            refusal = "is quantized in blocks, or in a custom way"
        elif table.ExternalBuffer():
            refusal = "is kept in another file"
        dtype = numpy_dtype(type_.lower() if type_ in _DTYPES else "int8")
        data = _entry(self.buffers, table.Buffer(), "buffer") if table.Buffer() else np.zeros(0, np.uint8)
        read = None
        if not refusal and (data.size or (table.Buffer() and 0 in signature)):
            read = self.contents(table, data, dtype, shape, _PACKED_BITS.get(type_, 8 * dtype.itemsize))
        refusal = refusal and f"the tensor {name!r} {refusal}, which is not supported"
        return Tensor(
            name, dtype, shape, signature, scales, zero_points, axis, read, table.IsVariable(), refusal
        )

    def contents(
        self, table: Any, data: Array, dtype: np.dtype[Any], shape: tuple[int, ...], bits: int
    ) -> Callable[[], Array]:
        count, arrange = math.prod(shape), lambda elements: elements.reshape(shape)
        if (sparsity := table.Sparsity()) is not None:
            self.each(sparsity, "DimMetadata", "sparse axis", lambda axis: None)  # For its limits.
            count, arrange = densifier(schema.SparsityParametersT.InitFromObj(sparsity), shape, self.count)
        if data.size < (needed := -(-count * bits // 8)):
            raise InvalidModelError(
                f"its shape {list(shape)} needs {needed:,} bytes, but it has {data.size:,}"
            )
        return lambda: arrange(_elements(data[:needed], dtype, bits)[:count])


def _elements(data: Array, dtype: np.dtype[Any], bits: int) -> Array:
    """Codes narrower than a byte are signed, and the first is in the low bits."""
    if bits < 8:
        on_top = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return on_top.view(np.int8).reshape(-1) >> (8 - bits)
    return np.asarray(data != 0) if dtype.kind == "b" else np.require(data.view(dtype), requirements="A")
