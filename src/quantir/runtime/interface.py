"""A signature as the tables of runtime/interface.h, against which native code checks each call's sizes.

The order in which symbols are solved depends on the signature alone, so it is chosen here, once.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantir.errors import InputError, UsageError
from quantir.runtime import _native
from quantir.runtime.shapes import Formula, dimension_formula
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import numpy_dtype

# These follow the enums of interface.h.
_RETURNED, _REPLACES, _APPENDS = range(3)
_TERMS = (int, str, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max)
_RANK, _NO_SYMBOL = -1, -1
_LIMIT = 2**62


@dataclass(frozen=True)
class _Rule:
    """The size of an input along `axis` equals `formula`, which is first solved for the `unknown`, if any."""

    input: int
    axis: int
    formula: Formula
    unknown: str | None = None


class Interface:
    """`tables` is what the native runtime takes."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._rules = [*_fixed_rules(signature), *_symbolic_rules(signature)]
        self._solvers = {rule.unknown: rule for rule in self._rules if rule.unknown is not None}
        numbers = {symbol: number for number, symbol in enumerate(self._solvers)}
        words = [len(signature.inputs), len(signature.outputs), len(self._rules), len(numbers)]
        words += [numpy_dtype(spec.dtype).itemsize for spec in signature.inputs]
        words += _output_types(signature)
        terms: list[int] = []
        for rule in self._rules:
            symbol = _NO_SYMBOL if rule.unknown is None else numbers[rule.unknown]
            low, high = signature.ranges.get(rule.unknown or "", (0, None))
            words += [rule.input, rule.axis, len(terms) // 2, symbol, low, _LIMIT if high is None else high]
            for term in rule.formula.terms:
                value = numbers[term] if isinstance(term, str) else term if isinstance(term, int) else 0
                terms += [_TERMS.index(term if callable(term) else type(term)), value]
        self.tables = np.array([max(-_LIMIT, min(x, _LIMIT)) for x in words + terms], np.int64).tobytes()

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        """Raise `InputError` unless some values of the symbols, within their ranges, give these shapes."""
        if broken := _native.find_broken_rule(self.tables, [(0, tuple(shape)) for shape in shapes]):
            rule, sizes = self._rules[broken[0]], dict(zip(self._solvers, broken[1], strict=True))
            raise InputError(self._explain(rule, shapes[rule.input], sizes))

    def _explain(self, rule: _Rule, shape: Sequence[int], sizes: Mapping[str, int]) -> str:
        spec = self._signature.inputs[rule.input]
        if rule.axis == _RANK or not rule.formula.symbols:
            return (
                f"Input `{spec.name}` has shape {list(shape)}, but the model was compiled for {spec}. "
                "To let a size vary, compile with `dynamic_shapes`, or from a file without example inputs."
            )
        found = f"The size of {self._axis(rule)} is {shape[rule.axis]}"
        if (symbol := rule.unknown) is not None:
            low, high = self._signature.ranges.get(symbol, (0, None))
            if sizes[symbol] < low or (high is not None and sizes[symbol] > high):
                allowed = f"at least {low}" if high is None else f"from {low} to {high}"
                return (
                    f"{found}, which makes {symbol} {sizes[symbol]}. "
                    f"The model was compiled for {symbol} {allowed}."
                )
        known = sorted(rule.formula.symbols - {symbol})
        facts = " and ".join(
            f"{name} is {sizes[name]} (from {self._axis(self._solvers[name])})" for name in known
        )
        where = facts or f"{symbol} is a whole number"
        return f"{found}, but it must be {spec.shape[rule.axis]}, where {where}."

    def _axis(self, rule: _Rule) -> str:
        return f"axis {rule.axis} of `{self._signature.inputs[rule.input].name}`"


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


def _output_types(signature: Signature) -> list[int]:
    if any(len(spec.shape) > _native.MAX_RANK for spec in (*signature.inputs, *signature.outputs)):
        raise UsageError(f"An input or output has more than {_native.MAX_RANK} axes.")
    uses = {}
    for update in signature.updates:
        state, output = signature.inputs[update.input], signature.outputs[update.output]
        alike = (state.dtype, len(state.shape)) == (output.dtype, len(output.shape))
        if not alike or (update.appends and not state.shape):
            raise UsageError(
                f"The output `{output.name}`, {output}, cannot update the state `{state.name}`, {state}."
            )
        uses[update.output] = _APPENDS if update.appends else _REPLACES, update.input
    return [
        word
        for number, spec in enumerate(signature.outputs)
        for word in (len(spec.shape), numpy_dtype(spec.dtype).itemsize, *uses.get(number, (_RETURNED, 0)))
    ]
