"""What each tensor of the graph has become in TOSA.

TOSA's integers are signed. So an unsigned byte is held *flipped*, less 128, from the op that makes it to
those that read it. An int64 is held as an int32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch_mlir import ir

from quantir.dialects import made_by
from quantir.errors import UnsupportedError
from quantir.graph import DType, Op
from quantir.graph.contractions import IntConv, IntMatmul
from quantir.graph.elementwise import Cast, Elementwise
from quantir.graph.quantization import Dequantize
from quantir.ir.constants import value_of
from quantir.ir.types import dtype_of
from quantir.passes.analysis.bounds import Bounds
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.analysis.static import record_of
from quantir.passes.tosa import builders as tosa
from quantir.passes.tosa.builders import INT8, INT32, Tensor


class Held(NamedTuple):
    tensor: Tensor
    is_flipped: bool = False


Converter: TypeAlias = Callable[..., Tensor | Held]
"""It takes the `Tensors`, an op's record, its result and its operands."""


def narrowed(dtype: DType) -> DType:
    return INT32 if dtype == np.int64 else dtype


def _reads_unsigned(op: Op | None) -> Sequence[bool]:
    """Of the first operands."""
    match op:
        case IntConv():
            return not op.input_signed, not op.weight_signed
        case IntMatmul():
            return not op.lhs_signed, not op.rhs_signed
        case Dequantize():
            return [not op.scheme.storage.signed]
    return [getattr(op, "unsigned", False)] * 2


class Tensors:
    def __init__(self, ops: Sequence[ir.OpView]) -> None:
        self.bounds = Bounds()
        self._held: dict[ir.Value, dict[bool, Tensor]] = {}
        self._unsigned: set[ir.Value] = set()
        for op in reversed(ops):
            record, operands = record_of(op)
            is_passed_on = record is not None and record.moves_elements and op.results[0] in self._unsigned
            flags = [True] * len(operands) if is_passed_on else _reads_unsigned(record)
            self._unsigned.update(x for x, flag in zip(op.operands, flags, strict=False) if flag)

    def hold(self, value: ir.Value, converted: Tensor | Held) -> None:
        tensor, is_flipped = converted if isinstance(converted, Held) else (converted, False)
        self._held[value] = {is_flipped: tensor}

    def wants_flipped(self, value: ir.Value) -> bool:
        """Whether some op reads these bytes as unsigned."""
        return value in self._unsigned and dtype_of(value) == INT8

    def is_flipped(self, value: ir.Value) -> bool:
        """Whether it was made so."""
        return next(iter(self._held.get(value, [False])))

    def get(self, value: ir.Value, flipped: bool = False) -> Tensor:
        if value not in self._held:
            self.hold(value, _constant(value))
        if flipped not in (forms := self._held[value]):
            other = forms[not flipped]
            is_array = isinstance(other, np.ndarray)
            forms[flipped] = other ^ np.int8(-128) if is_array else tosa.apply("bitwise_xor", other, -128)
        return forms[flipped]

    def wide(self, value: ir.Value, unsigned: bool = False) -> Tensor:
        """Floats as they are, and integers as the int32 that TOSA computes in."""
        dtype = dtype_of(value)
        if dtype.kind not in "ib":
            return self.get(value)
        if not unsigned or dtype.kind == "b":
            return tosa.cast(self.get(value), INT32)
        if dtype.itemsize >= 4:
            if self.bounds.of(value)[0] < 0:
                raise UnsupportedError("TOSA has no unsigned integers of 32 bits or more")
            return self.get(value)
        if self.is_flipped(value):
            return tosa.apply("add", tosa.cast(self.get(value, True), INT32), 128)
        return tosa.apply("bitwise_and", tosa.cast(self.get(value), INT32), 256**dtype.itemsize - 1)

    def codes(self, value: ir.Value) -> tuple[Tensor, int] | None:
        """Signed bytes and their zero point, if `value` is bytes that were widened and perhaps centred."""
        op, operands = made_by(value, Elementwise)
        zero = (
            uniform_value(operands[1]) if op == Elementwise("subtract") or op == Elementwise("add") else None
        )
        zero_point = 0 if zero is None else int(zero) * (1 if op.function == "subtract" else -1)
        cast, sources = made_by(value if zero is None else operands[0], Cast)
        if cast is None or dtype_of(sources[0]) != INT8 or dtype_of(value) != INT32:
            return None
        zero_point -= 128 * cast.unsigned
        return (self.get(sources[0], cast.unsigned), zero_point) if -128 <= zero_point < 128 else None


def _constant(value: ir.Value) -> Any:
    array = value_of(value)
    if array is None:
        raise UnsupportedError("it reads a tensor that has no elements yet")
    if array.dtype == np.int64 and (array != array.astype(INT32)).any():
        raise UnsupportedError("it reads integers that need more than the 32 bits that TOSA has")
    return array.astype(narrowed(array.dtype), copy=False)
