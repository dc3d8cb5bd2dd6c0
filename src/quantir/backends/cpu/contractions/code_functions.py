"""Cheaper ways to find the number that a weight's code stands for, when that takes a table or many ops.

Each is derived from the values at all codes, and gives the same ones for every code that the weight holds.

| Values                                       | Found by                                         |
| 16 multiples of one unit, as in IQ4 and e2m1 | a byte shuffle, for four codes of a word at once |
| any 16, as in NF4                            | a permutation of floats                          |
| those of float8, with no NaN among them      | a shift into a float16                           |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantir.backends.cpu.legalize.tables import LOOK_UP_BYTES, LOOK_UP_FLOAT
from quantir.loops.bit_fields import BitFields
from quantir.loops.contractions import is_table_entry
from quantir.loops.evaluate import Array, evaluate
from quantir.loops.expr import F16, F32, I8, I16, I32, Computed, Expr, Op, apply, value_of
from quantir.loops.index import Var, index
from quantir.loops.node import Node, find, rewrite
from quantir.loops.tensors import Constant, Load
from quantir.runtime.targets import Target

_FEWEST_OPS = 8
"""A function with fewer ops than this is left as it is."""

_MOST_NANS = 6
"""Those of e5m2. A float8 may differ from a float16 only at such codes."""


@dataclass(frozen=True)
class CodeFunction:
    """A float32 that one stored byte decides. `values` has it for each byte."""

    code: Load
    values: Array

    @staticmethod
    def of(value: Expr) -> CodeFunction | None:
        codes = [load for load in find(Load, value) if load.vars and not is_table_entry(load)]
        is_slow = find(Computed, value) or len(find(Op, value)) >= _FEWEST_OPS
        if value.dtype != F32 or len(codes) != 1 or codes[0].dtype != I8 or not is_slow:
            return None
        byte = Var(256)
        function = rewrite(value, lambda node: value_of(byte).to(I8) if node is codes[0] else None)
        return CodeFunction(codes[0], evaluate([byte], function)) if function.vars == {byte} else None

    def cheaper(self, codes: Array, at: Sequence[Var], target: Target) -> Expr | None:
        """The value at `codes[at]`, whose third axis is K."""
        if codes.view(np.uint8).max() >= 16:
            return self._as_half(Constant(codes), at)
        nibbles = BitFields.of(codes, 2, I32, widths=[4])
        if nibbles and target.vector_bytes == 32 and (shuffled := self._by_shuffle(nibbles, at)):
            return shuffled
        code = nibbles.as_word(at) if nibbles else Constant(codes)[at].cast("extui", I32)
        return apply(LOOK_UP_FLOAT, code, Constant(self.values[:16])[(0,)], dtype=F32)

    def _by_shuffle(self, nibbles: BitFields, at: Sequence[Var]) -> Expr | None:
        values, (batch, strip, step, column) = self.values[:16], at
        unit = next((x for x in (1, 0.5) if np.isin(values / x, np.arange(-128, 128)).all()), None)
        if unit is None:
            return None
        word = nibbles.words[batch, strip, index(step) // 8, column] >> value_of(index(step) % 2 * 4).to(I32)
        found = apply(LOOK_UP_BYTES, word & 0x0F0F0F0F, Constant((values / unit).astype(I8))[(0,)])
        top = found << value_of(index(24) - index(step) // 2 % 4 * 8).to(I32)
        return (top >> 24).cast("sitofp", F32) * unit

    def _as_half(self, codes: Constant, at: Sequence[Var]) -> Expr | None:
        """The exponent and mantissa of e5m2 fill the top of a float16, and those of e4m3 a bit less."""
        byte = Var(256)
        for form in ((8, 1), (7, 256)):
            differs = evaluate([byte], _through_half(value_of(byte).to(I8), *form)) != self.values
            if differs.sum() <= _MOST_NANS and not differs[codes.data.view(np.uint8)].any():
                return _through_half(codes[at], *form)
        return None


def as_codes(node: Node) -> Expr | None:
    """A rule that skips the shuffle of a word's codes, so that the shifts after it give a code itself."""
    return node.operands[0] if isinstance(node, Op) and node.name == LOOK_UP_BYTES else None


def _through_half(byte: Expr, shift: int, unit: int) -> Expr:
    sign_and_magnitude = -0x8000 | 0x7F << shift
    return (byte.to(I16) << shift & sign_and_magnitude).cast("bitcast", F16).to(F32) * unit
