"""The rules that a signature sets for the sizes of a call's inputs.

The order in which symbols are solved depends on the signature alone, so it is chosen here, once. CPU code
checks the same rules itself, from `native_tables`.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from quantir.errors import InputError, UsageError
from quantir.runtime.shapes import Formula, dimension_formula
from quantir.runtime.signature import Signature

_RANK = -1
_LARGEST_SIZE = 2**48


@dataclass(frozen=True)
class _Rule:
    """The size of an input along `axis` equals `formula`, which is first solved for the `unknown`, if any."""

    input: int
    axis: int
    formula: Formula
    unknown: str | None = None


class Interface:
    def __init__(self, signature: Signature) -> None:
        _check_updates(signature)
        self.signature = signature
        self.rules = [*_fixed_rules(signature), *_symbolic_rules(signature)]
        self.solvers = {rule.unknown: rule for rule in self.rules if rule.unknown is not None}
        self._last_accepted: Sequence[Sequence[int]] | None = None

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        """Raise `InputError` unless some values of the symbols, within their ranges, give these shapes."""
        if shapes == self._last_accepted:
            return
        sizes: dict[str, int] = {}
        for rule in self.rules:
            shape = shapes[rule.input]
            size, is_in_range = len(shape) if rule.axis == _RANK else shape[rule.axis], True
            if rule.unknown is not None:
                value = sizes[rule.unknown] = _solve(rule.formula, sizes, rule.unknown, size)
                low, high = self.signature.ranges.get(rule.unknown, (0, None))
                is_in_range = low <= value and (high is None or value <= high)
            if not is_in_range or _evaluate(rule.formula, sizes) != size:
                raise InputError(self._explain(rule, shape, sizes))
        self._last_accepted = shapes

    def _explain(self, rule: _Rule, shape: Sequence[int], sizes: Mapping[str, int]) -> str:
        spec = self.signature.inputs[rule.input]
        if rule.axis == _RANK or not rule.formula.symbols:
            return (
                f"Input `{spec.name}` has shape {list(shape)}, but the model was compiled for {spec}. "
                "To let a size vary, compile with `dynamic_shapes`, or from a file without example inputs."
            )
        found = f"The size of {self._axis(rule)} is {shape[rule.axis]}"
        if (symbol := rule.unknown) is not None:
            low, high = self.signature.ranges.get(symbol, (0, None))
            if sizes[symbol] < low or (high is not None and sizes[symbol] > high):
                return (
                    f"{found}, which makes {symbol} {sizes[symbol]}. "
                    f"The model was compiled for {symbol} {describe_range(low, high)}."
                )
        known = sorted(rule.formula.symbols - {symbol})
        facts = " and ".join(
            f"{name} is {sizes[name]} (from {self._axis(self.solvers[name])})" for name in known
        )
        where = facts or f"{symbol} is a whole number"
        return f"{found}, but it must be {spec.shape[rule.axis]}, where {where}."

    def _axis(self, rule: _Rule) -> str:
        return f"axis {rule.axis} of `{self.signature.inputs[rule.input].name}`"


def describe_range(low: int, high: int | None) -> str:
    return f"at least {low}" if high is None else f"from {low} to {high}"


def _fixed_rules(signature: Signature) -> Iterator[_Rule]:
    for number, spec in enumerate(signature.inputs):
        for axis, size in enumerate((len(spec.shape), *spec.shape), _RANK):
            if not isinstance(size, str | None):
                yield _Rule(number, axis, Formula((int(size),)))


def _symbolic_rules(signature: Signature) -> Iterator[_Rule]:
    pending = [
        _Rule(number, axis, dimension_formula(signature, dim))
        for number, spec in enumerate(signature.inputs)
        for axis, dim in enumerate(spec.shape)
        if isinstance(dim, str)
    ]
    known: set[str] = set()
    while pending:
        # A bare symbol comes before a formula, which may give one size for several of the symbol's values.
        rule = min(pending, key=lambda each: (len(each.formula.symbols - known), len(each.formula.terms) > 1))
        pending.remove(rule)
        if len(rule.formula.symbols - known) > 1:
            # Such as "past + new", with neither given anywhere else. It counts as one symbol.
            rule = replace(rule, formula=Formula((str(signature.inputs[rule.input].shape[rule.axis]),)))
        yield replace(rule, unknown=min(rule.formula.symbols - known, default=None))
        known |= rule.formula.symbols


def _check_updates(signature: Signature) -> None:
    for update in signature.updates:
        state, output = signature.inputs[update.input], signature.outputs[update.output]
        alike = (state.dtype, len(state.shape)) == (output.dtype, len(output.shape))
        if not alike or (update.appends and not state.shape):
            raise UsageError(
                f"The output `{output.name}`, {output}, cannot update the state `{state.name}`, {state}."
            )


def _evaluate(formula: Formula, sizes: Mapping[str, int]) -> int | None:
    try:
        return formula.evaluate(sizes)
    except ZeroDivisionError:
        return None


def _solve(formula: Formula, sizes: Mapping[str, int], symbol: str, size: int) -> int:
    """The value of `symbol` that comes nearest to giving `size`, for a monotonic formula."""
    if len(formula.terms) == 1:
        return size

    def size_with(value: int, undefined: float = -math.inf) -> float:
        found = _evaluate(formula, {**sizes, symbol: value})
        return undefined if found is None else found

    sign = 1 if size_with(_LARGEST_SIZE) >= size_with(1) else -1
    wanted: float = sign * size
    return bisect_left(range(_LARGEST_SIZE), wanted, key=lambda x: sign * size_with(x, -sign * math.inf))
