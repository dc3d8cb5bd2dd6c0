"""Ops of the torch dialect as calls of PyTorch, for torch.export to trace.

An op of the dialect is named after its PyTorch op, and has that op's arguments in order. So most need no
rule here. The tables hold those that exist only in TorchScript or in torch-mlir, and the ops of quantized
tensors, which torch.export cannot trace.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from quantir import extras
from quantir.arithmetic import numpy_dtype
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.mlir.reading import refuse_ops
from quantir.frontend.torch.dtypes import name_of as dtype_name
from quantir.frontend.torch.rules.table import aten_op
from quantir.frontend.torch.schemas import decoded, split
from quantir.ir import bridge, constants
from quantir.ir.locations import describe, source_line
from quantir.ir.traversal import producer, torch_name
from quantir.runtime.tensors import to_torch
from quantir.torch_internals import has_kernel, schema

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


class Interpreter(torch.nn.Module):
    """Computes `outputs` from `inputs` with `ops`. One error lists all those that it cannot call."""

    def __init__(
        self, inputs: Sequence[ir.Value], ops: Sequence[ir.OpView], outputs: Sequence[ir.Value]
    ) -> None:
        super().__init__()
        literals = [op.result for op in ops if torch_name(op) == "vtensor.literal"]
        for position, literal in enumerate(literals):
            self.register_buffer(f"constant_{position}", _literal(literal))
        self.given, self.outputs = [*inputs, *literals], outputs
        self.steps = [(op, _function(op)) for op in ops if torch_name(op) != "vtensor.literal"]
        refuse_ops(
            [op for op, function in self.steps if function is None],
            "It takes ops of PyTorch on value tensors, as `torch_mlir.fx.export_and_import` writes them.",
        )

    def forward(self, *input: Tensor) -> tuple[Tensor, ...]:
        values: dict[ir.Value, Any] = dict(zip(self.given, (*input, *self.buffers()), strict=True))
        for op, function in self.steps:
            with _located(op):
                results = function(*(values[operand] for operand in op.operands))
                if len(op.results) == 1 and torch_name(op) != "prim.ListUnpack":
                    results = [results]
                values |= {result: results[position] for position, result in enumerate(op.results)}
        if not all(isinstance(values[output], Tensor) for output in self.outputs):
            raise UnsupportedError("The function must return plain tensors. Dequantize any that are not.")
        return tuple(values[output] for output in self.outputs)


@contextmanager
def _located(op: ir.OpView) -> Iterator[None]:
    """Give the op's line to the nodes that are traced inside, and to an error."""
    file, _, line = source_line(op.location).rpartition(":")
    with torch.fx.traceback.preserve_node_meta():
        torch.fx.traceback.set_stack_trace([f'File "{file}", line {line}, in main'])
        try:
            yield
        except Exception as error:  # Its type tells `export_model` how to explain it.
            error.args = (f"{describe(op.location)} ({torch_name(op)}): {error}.",)
            raise


def _function(op: ir.OpView) -> Any:
    """What gives the op's results from its operands, or None."""
    name = torch_name(op)
    if name == "constant.none" or name in _DECLARATIONS:
        return lambda *_: None
    if name.startswith("constant."):
        return lambda: torch.device("cpu") if name == "constant.device" else op.attributes["value"].value
    if name == "runtime.assert":
        return lambda holds: aten._assert_scalar.default(holds, op.attributes["message"].value)
    if name in ("aten.item", "aten.Int.Tensor", "aten.Float.Tensor"):
        # torch.export takes a number as a scale or a size only if it is known now.
        known = _literal(op.operands[0])
        number = known.item() if known is not None and known.numel() == 1 else None
        return aten.item.default if number is None else lambda _: number
    if name in _SPECIAL:
        return _SPECIAL[name]
    stem = name.rpartition(".")[0]
    if stem in _ARITHMETIC and not any("tensor" in str(value.type) for value in op.operands):
        return _ARITHMETIC[stem]
    target = _overload(name.removesuffix("_hacked_twin").removesuffix(".hacked_twin"))
    return target and partial(_call, target)


def _literal(value: ir.Value) -> Tensor | None:
    """The tensor behind a value that is a constant, or only another type for one."""
    if (cast := producer(value, "torch.tensor_static_info_cast", "torch.derefine")) is not None:
        return _literal(cast.operands[0])
    if (op := producer(value, "torch.vtensor.literal")) is None:
        return None
    with _located(op):
        dtype = numpy_dtype(dtype_name(tensor_of(value.type)[1]))
        return to_torch(constants.array_of(op.attributes["value"], dtype).copy())


def _call(target: Any, *operands: Any) -> Any:
    if any(isinstance(operand, _Quantized) for operand in operands):
        raise UnsupportedError("it takes a quantized tensor. Dequantize that first")
    parameters = schema(target).arguments
    if len(operands) != len(parameters):
        raise InvalidModelError(f"it has {len(operands)} operands, but takes {len(parameters)}")
    args, kwargs = split(target, list(map(decoded, parameters, operands)))
    return target(*args, **kwargs)


def _overload(name: str) -> Any:
    """The op that PyTorch's dispatcher has under `name`, or None. It has none of TorchScript's own."""
    namespace, _, rest = name.partition(".")
    if namespace == "torchao":
        extras.require("torchao.quantization")
    return aten_op(name) if rest and has_kernel(f"{namespace}::{rest}") else None


@dataclass(frozen=True)
class _Quantized:
    """A tensor of `torch.qint8` or the like."""

    codes: Any
    scale: Any
    zero_point: Any
    axis: int | None = None

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The scale and zero point. Eager mode keeps a tensor's in float32, and its channels' in float64."""
        if self.axis is not None:
            return self.scale.double(), self.zero_point
        make = aten.scalar_tensor.default
        return make(self.scale, dtype=torch.float32), make(self.zero_point, dtype=torch.int64)


def _quantize(x: Tensor, scale: Any, zero_point: Any, axis: int | None, dtype: int) -> _Quantized:
    if dtype not in _CODES:
        raise UnsupportedError("its dtype must be qint8, quint8 or qint32")
    result = _Quantized(None, scale, zero_point, axis)
    return replace(
        result, codes=torch.ops.quantir.int_repr.default(x, *result.tensors(), axis, _CODES[dtype])
    )


def _dequantize(x: Any) -> Tensor:
    if not isinstance(x, _Quantized):
        return x.float()
    unread = 0, 0, x.codes.dtype  # The range and type of the codes.
    if x.axis is None:
        return decomposed.dequantize_per_tensor.tensor(x.codes, *x.tensors(), *unread)
    return decomposed.dequantize_per_channel.default(x.codes, *x.tensors(), x.axis, *unread)


_DECLARATIONS = ("symbolic_int", "bind_symbolic_shape")
"""These describe sizes, and `torch_function` reads them."""

_SPECIAL: dict[str, Callable[..., Any]] = {
    "prim.ListConstruct": lambda *items: list(items),
    **dict.fromkeys(("prim.ListUnpack", "tensor_static_info_cast", "derefine"), lambda value: value),
    "prim.NumToTensor.Scalar": partial(aten.full.default, []),
    "aten.__getitem__.t": operator.getitem,
    # A value tensor has no strides that could forbid a view.
    **dict.fromkeys(("aten.view", "aten._unsafe_view"), Tensor.reshape),
    "aten.size.int": aten.sym_size.int,
    "aten.numel": aten.sym_numel.default,
    "aten.quantize_per_tensor": lambda x, scale, zero, dtype: _quantize(x, scale, zero, None, dtype),
    "aten.quantize_per_channel": _quantize,
    **{f"aten._make_per_{kind}_quantized_tensor": _Quantized for kind in ("tensor", "channel")},
    "per_tensor_affine.create": _Quantized,
    "aten.int_repr": lambda x: x.codes,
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
