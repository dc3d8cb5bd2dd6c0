"""Ops of the torch dialect as an FX graph: the inverse of torch-mlir's FX importer.

An op of the dialect is named after its PyTorch op, and has that op's arguments in order. So most need no
rule here. The tables hold those that exist only in TorchScript or in torch-mlir, and the ops of quantized
tensors, which torch.export cannot trace.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from quantir import extras
from quantir.arithmetic import numpy_dtype
from quantir.errors import Error, InvalidModelError, UnsupportedError
from quantir.frontend.torch.dtypes import name_of as dtype_name
from quantir.frontend.torch.schemas import decoded, split
from quantir.ir import bridge, constants
from quantir.ir.locations import describe, source_line
from quantir.ir.traversal import torch_name
from quantir.runtime.tensors import to_torch
from quantir.torch_internals import has_kernel, register_quantized_decomposed_ops, schema

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

_DTYPES = {text: dtype for dtype, text in fx_importer.TORCH_DTYPE_TO_MLIR_TYPE_ASM.items()}
_CODES = {12: torch.int8, 13: torch.uint8, 14: torch.int32}
"""The codes of qint8, quint8 and qint32, by their numbers in C++."""


def tensor_of(type_: ir.Type) -> tuple[tuple[int | None, ...], torch.dtype]:
    """The shape and dtype of a `!torch.vtensor`."""
    shape, element = bridge.unpack(type_) or ((), None)
    if str(element) not in _DTYPES or str(element).startswith("!torch.q"):
        raise UnsupportedError(f"{type_} is not a plain tensor of known rank and dtype")
    return shape, _DTYPES[str(element)]


def graph_module(
    inputs: Sequence[ir.Value], ops: Sequence[ir.OpView], outputs: Sequence[ir.Value]
) -> fx.GraphModule:
    """A module that computes `outputs` from `inputs` with `ops`. One error lists all that it cannot read."""
    reader = _Reader(inputs)
    unknown = {torch_name(op): describe(op.location) for op in reversed(ops) if reader.find(op) is None}
    if unknown:
        listed = "".join(f"\n  torch.{name}, at {place}" for name, place in reversed(unknown.items()))
        raise UnsupportedError(
            f"Quantir cannot compile these ops:{listed}\n"
            "It takes ops of PyTorch on value tensors, as `torch_mlir.fx.export_and_import` writes them."
        )
    for op in ops:
        try:
            reader.read(op)
        except Exception as error:
            kind = type(error) if isinstance(error, Error) else InvalidModelError
            raise kind(f"{describe(op.location)} ({torch_name(op)}): {error}.") from error
    results = [reader.values[value] for value in outputs]
    if not all(isinstance(result, fx.Proxy) for result in results):
        raise UnsupportedError("The function must return plain tensors. Dequantize those that are quantized.")
    reader.graph.output(tuple(result.node for result in results))
    return fx.GraphModule(reader.root, reader.graph)


class _Reader:
    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self.root, self.graph = torch.nn.Module(), fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._literals: dict[fx.Node, torch.Tensor] = {}
        self.values: dict[ir.Value, Any] = {
            value: self._tracer.proxy(self.graph.placeholder(f"input_{position}"))
            for position, value in enumerate(inputs)
        }

    def find(self, op: ir.OpView) -> Callable[..., Any] | None:
        """What gives the op's results from its operands."""
        name = torch_name(op)
        if name == "constant.none" or name in _DECLARATIONS:
            return lambda *_: None
        if name.startswith("constant."):
            value = op.attributes["value"].value
            return lambda: torch.device("cpu") if name == "constant.device" else value
        if name == "vtensor.literal":
            return lambda: self._literal(op)
        if name == "runtime.assert":
            return lambda holds: self.call(aten._assert_scalar.default, holds, op.attributes["message"].value)
        if name in _SPECIAL:
            return lambda *operands: _SPECIAL[name](self, *operands)
        stem = name.rpartition(".")[0]
        if stem in _ARITHMETIC and not any("tensor" in str(value.type) for value in op.operands):
            return lambda *operands: self._compute(_ARITHMETIC[stem], *operands)
        target = _overload(name.removesuffix("_hacked_twin").removesuffix(".hacked_twin"))
        return target and (lambda *operands: self._dispatch(target, operands))

    def read(self, op: ir.OpView) -> None:
        convert, last = self.find(op), next(reversed(self.graph.nodes), None)
        assert convert is not None
        results = convert(*(self.values[operand] for operand in op.operands))
        if len(op.results) == 1 and torch_name(op) != "prim.ListUnpack":
            self.values[op.results[0]] = results
        else:
            self.values.update({result: results[position] for position, result in enumerate(op.results)})
        file, _, line = source_line(op.location).rpartition(":")
        for node in reversed(self.graph.nodes):
            if node is last:
                break
            node.stack_trace = f'File "{file}", line {line}, in main'

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", target, args, kwargs)

    def number(self, tensor: Any) -> Any:
        """A constant's one element is known now. torch.export takes no other as a scale or a size."""
        literal = self._literals.get(tensor.node)
        return self.call(aten.item.default, tensor) if literal is None else literal.item()

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        is_known = not any(isinstance(operand, fx.Proxy) for operand in operands)
        return function(*operands) if is_known else self.call(function, *operands)

    def _dispatch(self, target: Any, operands: Sequence[Any]) -> Any:
        if any(isinstance(operand, _Quantized) for operand in operands):
            raise UnsupportedError("it takes a quantized tensor. Dequantize that first")
        parameters = schema(target).arguments
        if len(operands) != len(parameters):
            raise InvalidModelError(f"it has {len(operands)} operands, but takes {len(parameters)}")
        args, kwargs = split(target, list(map(decoded, parameters, operands)))
        return self.call(target, *args, **kwargs)

    def _literal(self, op: ir.OpView) -> Any:
        dtype, name = numpy_dtype(dtype_name(tensor_of(op.result.type)[1])), f"constant_{len(self._literals)}"
        tensor = to_torch(constants.array_of(op.attributes["value"], dtype).copy())
        self.root.register_buffer(name, tensor)
        self._literals[node := self.graph.get_attr(name)] = tensor
        return self._tracer.proxy(node)


def _overload(name: str) -> Any:
    """The op that PyTorch's dispatcher has under `name`, or None. It has none of TorchScript's own."""
    namespace, _, rest = name.partition(".")
    if namespace == "torchao":
        extras.require("torchao.quantization")
    elif namespace == "quantized_decomposed":
        register_quantized_decomposed_ops()
    if not rest or not has_kernel(f"{namespace}::{rest}"):
        return None
    return operator.attrgetter(name if "." in rest else f"{name}.default")(torch.ops)


@dataclass(frozen=True)
class _Quantized:
    """A tensor of `torch.qint8` or the like."""

    codes: Any
    scale: Any
    zero_point: Any
    axis: int | None = None

    def tensors(self, r: _Reader) -> tuple[Any, Any]:
        """The scale and zero point. Eager mode keeps a tensor's in float32, and its channels' in float64."""
        if self.axis is not None:
            return self.scale.double(), self.zero_point
        make = aten.scalar_tensor.default
        return r.call(make, self.scale, dtype=torch.float32), r.call(make, self.zero_point, dtype=torch.int64)


def _quantize(r: _Reader, x: Any, scale: Any, zero_point: Any, axis: int | None, dtype: int) -> _Quantized:
    if dtype not in _CODES:
        raise UnsupportedError("its dtype must be qint8, quint8 or qint32")
    result = _Quantized(None, scale, zero_point, axis)
    codes = r.call(torch.ops.quantir.int_repr.default, x, *result.tensors(r), axis, _CODES[dtype])
    return replace(result, codes=codes)


def _dequantize(r: _Reader, x: Any) -> Any:
    if not isinstance(x, _Quantized):
        return x.float()
    unread = 0, 0, x.codes.dtype  # The range and type of the codes.
    if x.axis is None:
        return r.call(decomposed.dequantize_per_tensor.tensor, x.codes, *x.tensors(r), *unread)
    return r.call(decomposed.dequantize_per_channel.default, x.codes, *x.tensors(r), x.axis, *unread)


def _same(r: _Reader, value: Any) -> Any:
    return value


def _as_tensor(r: _Reader, number: Any) -> Any:
    return r.call(aten.full.default, [], number)


_DECLARATIONS = ("symbolic_int", "bind_symbolic_shape")
"""These describe sizes, and `torch_function` reads them."""

_SPECIAL: dict[str, Callable[..., Any]] = {
    "prim.ListConstruct": lambda r, *items: list(items),
    "prim.ListUnpack": _same,
    "prim.NumToTensor.Scalar": _as_tensor,
    "tensor_static_info_cast": _same,
    "derefine": _same,
    "aten.__getitem__.t": lambda r, items, position: items[position],
    # A value tensor has no strides that could forbid a view.
    **dict.fromkeys(("aten.view", "aten._unsafe_view"), lambda r, x, shape: x.reshape(shape)),
    "aten.size.int": lambda r, x, axis: r.call(aten.sym_size.int, x, axis),
    "aten.numel": lambda r, x: r.call(aten.sym_numel.default, x),
    **dict.fromkeys(("aten.item", "aten.Int.Tensor", "aten.Float.Tensor"), _Reader.number),
    "aten.quantize_per_tensor": lambda r, x, scale, zero, dtype: _quantize(r, x, scale, zero, None, dtype),
    "aten.quantize_per_channel": _quantize,
    "aten._make_per_tensor_quantized_tensor": lambda r, *parts: _Quantized(*parts),
    "aten._make_per_channel_quantized_tensor": lambda r, *parts: _Quantized(*parts),
    "per_tensor_affine.create": lambda r, *parts: _Quantized(*parts),
    "aten.int_repr": lambda r, x: x.codes,
    **dict.fromkeys(("aten.dequantize.self", "aten.dequantize.tensor"), _dequantize),
}

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        f"aten.{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "aten.div": operator.truediv,
    "aten.fmod": operator.mod,  # The FX importer writes Python's `%` so.
    "aten.remainder": operator.mod,
    "aten.__and__": operator.and_,
    "aten.__or__": operator.or_,
    "aten.ceil": math.ceil,
    "aten.Float": torch.sym_float,
    "aten.Int": torch.sym_int,
    "prim.max": torch.sym_max,
    "prim.min": torch.sym_min,
}
"""Ops on sizes and other Python numbers, without their overloads."""
