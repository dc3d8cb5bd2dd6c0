"""Finding the float8 codes behind a side of a float contraction, so that the sum can be taken of them.

    sum(decode(a) * sa * decode(b) * sb)    ->    sum(decode(a) * decode(b)) * sa * sb

That holds for scales that do not vary along the sum. A formula counts as a decoding if it gives a format's
values for all 256 bytes, however it is spelled.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantir.arithmetic.storage import numpy_dtype
from quantir.loops.evaluate import evaluate, is_evaluable
from quantir.loops.expr import F32, I8, Const, Expr, Guard, Op, const, guard, is_const, select, value_of
from quantir.loops.graph import Stage, Stages
from quantir.loops.index import Var, substitute
from quantir.loops.node import find, rewrite
from quantir.loops.tensors import Load

_DEEPEST = 8
"""How many views and scalings may lie between the codes and the contraction."""

TRITON_TYPES = {
    "float8_e4m3fn": "float8e4nv",
    "float8_e5m2": "float8e5",
    "float8_e4m3fnuz": "float8e4b8",
    "float8_e5m2fnuz": "float8e5b16",
}


@dataclass(frozen=True)
class Float8:
    """`decoded * scale`. `decoded` is the float32 value of `codes`, which reads the new `stages`."""

    type: str
    codes: Expr
    decoded: Expr
    scale: Expr
    stages: tuple[Stage, ...] = ()

    def among(self, types: Sequence[str]) -> Float8 | None:
        """The same numbers in one of `types`.

        Read as e4m3fnuz, an e4m3fn code has half its value. Only NaN and -0 have to be changed.
        """
        if self.type in types:
            return self
        if self.type != "float8e4nv" or "float8e4b8" not in types:
            return None
        magnitude = self.codes & 0x7F
        codes = select(magnitude.compare("eq", 0), magnitude, self.codes)
        codes = select(magnitude.compare("eq", 0x7F), codes.like(-128), codes)
        return replace(self, type="float8e4b8", codes=codes, scale=self.scale * 2)


def find_float8(side: Expr, k: Sequence[Var], stages: Stages) -> Float8 | None:
    found = _trace(side, stages, _DEEPEST) if side.dtype == F32 else None
    return found if found and found.scale.vars.isdisjoint(k) else None


def _trace(expr: Expr, stages: Stages, depth: int) -> Float8 | None:
    if not depth:
        return None
    if decoding := _as_decoding(expr):
        return decoding
    match expr:
        case Load() if expr.tensor in stages:
            inner = _trace(stages[expr.tensor].expr, stages, depth - 1)
            return inner and _through(stages[expr.tensor], expr, inner)
        case Op(name="arith.extf", operands=(x,)):
            return _trace(x, stages, depth - 1)
        case Guard() if is_const(expr.otherwise, 0):  # Padding.
            inner = _trace(expr.then, stages, depth)
            if inner and inner.scale.vars.isdisjoint(expr.condition.vars):
                codes = guard(expr.condition, inner.codes, const(0, I8))
                return replace(
                    inner, codes=codes, decoded=guard(expr.condition, inner.decoded, const(0, F32))
                )
        case Op(name="arith.mulf" | "arith.divf", operands=(x, factor)) if expr.dtype == F32:
            if expr.name == "arith.mulf" and x.vars < factor.vars:
                x, factor = factor, x
            if inner := _trace(x, stages, depth - 1):
                scale = factor * inner.scale if expr.name == "arith.mulf" else inner.scale / factor
                return replace(inner, scale=scale)
    return None


def _through(stage: Stage, load: Load, inner: Float8) -> Float8:
    """A stage of its own for each form keeps padding out of the contraction's loop. One is never read."""
    codes, decoded = (Stage.of(stage.vars, each, stage.tensor.node) for each in (inner.codes, inner.decoded))
    scale = substitute(inner.scale, dict(zip(stage.vars, load.indices, strict=True)))
    return Float8(
        inner.type, codes[load.indices], decoded[load.indices], scale, (*inner.stages, codes, decoded)
    )


def _as_decoding(expr: Expr) -> Float8 | None:
    code = next((load for load in find(Load, expr) if load.dtype == I8), None)
    if code is None or isinstance(expr, Const | Load) or expr.dtype.kind in "ib":
        return None
    byte = Var(256)
    of_byte = rewrite(expr, lambda node: value_of(byte).to(I8) if node is code else None)
    if of_byte.vars != {byte} or find(Load, of_byte) or not is_evaluable(of_byte):
        return None
    values = evaluate([byte], of_byte).astype(F32)
    for name, type_ in TRITON_TYPES.items():
        if np.array_equal(values, np.arange(256, dtype=np.uint8).view(numpy_dtype(name)).astype(F32), True):
            return Float8(type_, code, expr.to(F32), const(1, F32))
    return None
