"""A float weight that stays as the formula of its format, for the kernel to compute.

Each constant that the formula reads is put in strip order. Codes become bit fields along K, and what a block
of steps shares, such as a scale, is stored once for the block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantir.backends.cpu.contractions.code_functions import CodeFunction
from quantir.backends.cpu.contractions.codes import in_words
from quantir.loops.contractions import is_compressed, is_table_entry
from quantir.loops.evaluate import Array, evaluate
from quantir.loops.expr import BF16, F16, F32, I8, I32, Computed, Const, Expr, Op, apply, is_float
from quantir.loops.index import Quotient, Var, extent, index, substitute
from quantir.loops.node import Node, find, rewrite
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant, Load, tensors_read
from quantir.runtime.targets import Target

_NIBBLE = Range(0, 15)

_SHORTEST_BLOCK, _LONGEST_BLOCK = 8, 128

_SAMPLE = 1024
"""So many scales rule out most types, which saves converting all."""

_EXTENSIONS = dict.fromkeys(("arith.extsi", "arith.sitofp"), "arith.extsi")
_EXTENSIONS |= dict.fromkeys(("arith.extui", "arith.uitofp"), "arith.extui")


@dataclass(frozen=True)
class Scaled:
    """A weight as `(codes - zero_point) * scale + offset`, in floats.

    A zero point is taken out only if it is small, since the sums of the codes then cancel.
    """

    codes: Expr
    scale: Expr
    zero_point: Expr | None = None
    offset: Expr | None = None

    @staticmethod
    def of(weight: Expr) -> Scaled | None:
        match weight:
            case Op(name="arith.addf", operands=(Op(name="arith.mulf") as product, offset)):
                return (scaled := Scaled.of(product)) and replace(scaled, offset=offset)
            case Op(
                name="arith.mulf",
                operands=(Op(name="arith.sitofp", operands=(Op(name="arith.subi") as centred,)), scale),
            ) if _NIBBLE.covers(value_range(centred.operands[1])):
                codes, zero_point = (each.cast("sitofp", weight.dtype) for each in centred.operands)
                return Scaled(codes, scale, zero_point)
            case Op(
                name="arith.mulf", operands=(Op(name="arith.mulf", operands=(codes, Const() as unit)), scale)
            ):
                return Scaled(codes, scale * unit)
            case Op(name="arith.mulf", operands=(codes, scale)):
                return Scaled(codes, scale)
        return None

    @property
    def parameters(self) -> list[Expr]:
        return [each for each in (self.scale, self.zero_point, self.offset) if each]


def steps_per_block(weight: Expr, step: Var) -> int:
    """A power of two of steps that share the weight's parameters, or 1."""
    scaled = Scaled.of(weight)
    block = math.gcd(_LONGEST_BLOCK, *(shared_by(each, step) for each in scaled.parameters)) if scaled else 1
    return block if block >= _SHORTEST_BLOCK else 1


def keeps_formula(weight: Expr, grid: Sequence[Var]) -> bool:
    """Whether `weight` is better computed in the kernel than stored. A gather of a large tensor is not."""
    gathers = any(find(Computed, load) and not is_table_entry(load) for load in find(Load, weight))
    return is_float(weight.dtype) and is_compressed(weight, grid) and not gathers


def repack_formula(weight: Expr, batch: Var, strip: Var, step: Var, column: Var, target: Target) -> Expr:
    def stored(part: Expr, run: int, extension: str | None = None) -> Expr:
        """With an `extension`, the codes come as i32. LLVM would otherwise work on them in bytes, slowly."""
        runs, at = Var(step.size // run), (batch, strip, index(step) // run, column)
        fields = in_words(part, (batch, strip, column, step)) if run == 1 else None
        if fields and extension and (extension == "arith.extsi" or not fields.signed):
            return fields.as_word(at)
        if fields:
            value = fields[at]
        else:
            data = evaluate([batch, strip, runs, column], substitute(part, {step: index(runs) * run}))
            value = Constant(_narrowest(data))[at].to(part.dtype)
        return apply(extension, value, dtype=I32) if extension else value

    def repack(node: Node) -> Expr | None:
        if not isinstance(node, Load | Op) or not node.vars:
            return None
        run = shared_by(node, step)
        if isinstance(node, Load) and not is_table_entry(node):
            return stored(node, run)
        if isinstance(node, Op) and node.name in _EXTENSIONS and node.dtype in (I32, F32):
            (load,) = node.operands
            if isinstance(load, Load) and load.dtype == I8 and not is_table_entry(load):
                return stored(load, run, _EXTENSIONS[node.name]).cast("sitofp", node.dtype)
        if run == 1 and (function := CodeFunction.of(node)):
            codes = evaluate([batch, strip, step, column], function.code)
            if cheaper := function.cheaper(codes, (batch, strip, step, column), target):
                return cheaper
        if run == 1 or node.dtype != F32 or len(find(Load, node)) < 2:
            return None
        # Nested blocks that run through the rows fit no strip, and may be larger than the scales they make.
        nested = node.rewrite_parts(repack, {})
        assert isinstance(nested, Expr)
        size = sum(tensor.bytes.estimate() for tensor in tensors_read(nested) if len(tensor.shape) > 1)
        is_smaller = size < extent([batch, strip, step, column]).estimate() // run * F32.itemsize
        return nested if is_smaller else stored(node, run)

    return rewrite(weight, repack)


def shared_by(part: Expr, step: Var) -> int:
    """How many steps in a row give `part` one value, as in a scale's block."""
    count = step.size.estimate()
    divisors = {math.gcd(count, quotient.divisor.estimate()) for quotient in find(Quotient, part)}
    for run in sorted({count, *divisors} - {1}, reverse=True):
        within = Var(run)
        if within not in substitute(part, {step: index(Var(count // run)) * run + within}).vars:
            return run
    return 1


def _narrowest(data: Array) -> Array:
    """Scales often come from a 16-bit type."""
    sample = data.flat[:_SAMPLE]
    with np.errstate(over="ignore"):
        for dtype in (BF16, F16) if data.dtype == F32 else ():
            if _holds(sample.astype(dtype), sample) and _holds(half := data.astype(dtype), data):
                return half
    return data


def _holds(half: Array, data: Array) -> bool:
    return np.array_equal(half.astype(F32), data)
