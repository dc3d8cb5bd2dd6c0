"""The random generator as one `linalg.generic`, in 32-bit arithmetic."""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.graph.random import Threefry, threefry
from quantir.ir import builders
from quantir.ir.scalars import Operand, convert, like, shift_left, shift_right

_OPS = {
    "add": arith.addi,
    "or": arith.ori,
    "shift_left": arith.shli,
    "shift_right": arith.shrui,
    "xor": arith.xori,
}


def _apply(function: str, word: ir.Value, other: Operand) -> ir.Value:
    return _OPS[function](word, like(other, word))


def _words(x: ir.Value) -> list[ir.Value]:
    return [convert(half, ir.IntegerType.get_signless(32)) for half in (x, shift_right(x, 32))]


def _encipher(counter: ir.Value, key: ir.Value) -> ir.Value:
    words = threefry(_words(key), _words(counter), _apply)
    low, high = (convert(word, counter.type, signed=False) for word in words)
    return arith.ori(shift_left(high, 32), low)


def lower_threefry(op: Threefry, result: ir.Value, key: ir.Value, counter: ir.Value) -> ir.Value:
    return builders.elementwise([counter, key], result.type.element_type, _encipher)


LOWERINGS = {Threefry: lower_threefry}
