"""Join attention and normalization into one op each, where a model spells them in pieces.

    %scores  = quantir.matmul %q, %k
    %scaled  = quantir.elementwise "divide" %scores, 8.0
    %masked  = quantir.elementwise "add" %scaled, %mask    =>    %y = quantir.attention %q, %k, %v, %mask
    %weights = quantir.softmax %masked
    %y       = quantir.matmul %weights, %v

Likewise `x / sqrt(mean(x * x) + epsilon)` becomes `rms_norm`, and that of `x - mean(x)` becomes `layer_norm`.
No bit changes. Half floats are left in pieces, since each piece rounds. So is attention whose matmuls have a
quantized operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch_mlir import ir

from quantir.dialects import build, made_by
from quantir.graph.attention import NOT_QUANTIZED, Attention
from quantir.graph.composites import LayerNorm, Mean, RmsNorm, Softmax
from quantir.graph.contractions import Matmul
from quantir.graph.elementwise import Elementwise
from quantir.ir import builders
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import data_users, op_names
from quantir.ir.types import dtype_of, is_float
from quantir.passes.analysis.spellings import keeps_shape, number_in, operands_of, uncast
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions


def _with_number(value: ir.Value | None, function: str) -> tuple[ir.Value | None, float]:
    """`value` as `function(other, number)`, or as the commutative `function(number, other)`."""
    operands = operands_of(value, function)
    if operands and function != "divide" and number_in(operands[0]) is not None:
        operands.reverse()
    number = number_in(operands[1]) if operands and keeps_shape(operands[0], value) else None
    return (None, 0) if number is None else (operands[0], number)


def _radicand(factor: ir.Value, divides: bool) -> ir.Value | None:
    """The `v` of a factor that scales by `rsqrt(v)`."""
    if not divides and (quotient := operands_of(factor, "divide")) and number_in(quotient[0]) == 1:
        factor, divides = quotient[1], True
    return next(iter(operands_of(factor, "sqrt" if divides else "rsqrt")), None)


@replacement("quantir.elementwise")
def join_normalization(op: ir.OpView) -> list[ir.Value] | Declined:
    if op.function not in ("multiply", "divide"):
        return Declined("it is not a scaling")
    if not is_float(op.result) or dtype_of(op.result).itemsize < 4:
        return Declined("it is not computed in float32 or float64")
    operands, divides = operands_of(op.result, op.function), op.function == "divide"
    for x, factor in [operands] if divides else [operands, operands[::-1]]:
        variance, epsilon = _with_number(_radicand(factor, divides), "add")
        mean, squares = made_by(variance, Mean)
        if mean is None or operands_of(squares[0], "multiply") != [x, x]:
            continue
        parts = operands_of(x, "subtract")
        centre, averaged = made_by(parts[1] if parts else None, Mean)
        if centre == mean and uncast(*averaged) == parts[0]:
            return [build(LayerNorm(mean.axes, epsilon, divides), parts[0])]
        return [build(RmsNorm(mean.axes, epsilon, divides), x)]
    return Declined("it does not divide by a root mean square")


def _is_float_matmul(op: Matmul | None, operands: Sequence[ir.Value]) -> bool:
    """Whether it multiplies matrices of float32 or float64 that are not quantized."""
    is_plain = op is not None and op.why in ("", NOT_QUANTIZED)
    return is_plain and all(x.type.rank > 1 and dtype_of(x).itemsize >= 4 for x in operands)


def _uncapped(scores: ir.Value) -> tuple[ir.Value, float]:
    """The `x` and the `c` of `tanh(x / c) * c`. Other scores have a cap of 0."""
    bounded, cap = _with_number(scores, "multiply")
    shrunk = next(iter(operands_of(bounded, "tanh")), None)
    x, divisor = _with_number(shrunk, "divide")
    if (
        x is None
        or not cap
        or cap != divisor
        or any(len(data_users(y)) != 1 for y in (scores, bounded, shrunk))
    ):
        return scores, 0.0
    return x, cap


def _scaled_product(scores: ir.Value) -> tuple[Attention, list[ir.Value]] | None:
    """The scaling, the query and the key of scores before their mask."""
    scores, softcap = _uncapped(scores)
    scaling, product = Attention(), scores
    for function in ("multiply", "divide"):
        operand, number = _with_number(scores, function)
        if operand is not None:
            scaling, product = Attention(number, divides=function == "divide"), operand
    matmul, operands = made_by(product, Matmul)
    if not _is_float_matmul(matmul, operands) or any(len(data_users(x)) != 1 for x in (scores, product)):
        return None
    query, key = operands
    *batch, rows, columns = range(key.type.rank)
    return replace(scaling, softcap=softcap), [
        query,
        key if matmul.transpose_rhs else builders.transpose(key, [*batch, columns, rows]),
    ]


def _readings(scores: ir.Value) -> Iterator[tuple[ir.Value, Callable[[], list[ir.Value]], float]]:
    """Each way to read scores as masked: what they were before, a builder of the mask, and a hidden score."""
    yield scores, list, -math.inf
    if terms := operands_of(scores, "add"):
        yield terms[0], lambda: terms[1:], -math.inf
        yield terms[1], lambda: terms[:1], -math.inf
    if parts := operands_of(scores, "where"):
        condition, chosen, other = parts
        if (hidden := number_in(other)) is not None:
            yield chosen, lambda: [condition], hidden
        if (hidden := number_in(chosen)) is not None:
            yield other, lambda: [build(Elementwise("not", True), condition)], hidden


def _without_nan_guard(weights: ir.Value) -> ir.Value | None:
    """The `w` of `where(isnan(w), 0, w)`, which exporters add for a query that sees no key."""
    condition, *choices = operands_of(weights, "where") or [None]
    if not choices or number_in(choices[0]) != 0 or operands_of(condition, "not_equal") != [choices[1]] * 2:
        return None
    return choices[1] if len(data_users(choices[1])) == 3 else None


@replacement("quantir.matmul")
def join_attention(op: ir.OpView) -> list[ir.Value] | Declined:
    if op.transpose_rhs or not _is_float_matmul(*made_by(op.output, Matmul)):
        return Declined("its operands are transposed, quantized or half floats")
    weights = uncast(op.lhs)
    guarded = _without_nan_guard(weights)
    softmax, scores = made_by(guarded or weights, Softmax)
    if softmax is None or softmax.axes != (weights.type.rank - 1,) or len(data_users(weights)) != 1:
        return Declined("its left operand is not a softmax over keys that only this op reads")
    masked = uncast(*scores)
    for before, mask, hidden in _readings(masked) if len(data_users(masked)) == 1 else ():
        if keeps_shape(before, masked) and (found := _scaled_product(before)) is not None:
            attention = replace(found[0], zero_nan=guarded is not None, hidden=hidden)
            return [build(attention, *found[1], op.rhs, *mask())]
    return Declined("the scores are not a float matmul with at most a scale, a soft cap and a mask")


def join_composites(module: ir.Module, options: PipelineOptions) -> None:
    if not op_names(module).isdisjoint(("quantir.mean", "quantir.softmax")):
        apply_patterns(module, [join_normalization, join_attention])
        clean_up(module, options)
