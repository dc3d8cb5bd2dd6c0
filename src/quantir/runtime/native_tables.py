"""A signature as the tables of runtime/interface.h, against which native code checks each call's sizes."""

from __future__ import annotations

import operator

import numpy as np

from quantir.errors import UsageError
from quantir.runtime import _native
from quantir.runtime.interface import Interface
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import numpy_dtype

# These follow the enums of interface.h.
_RETURNED, _REPLACES, _APPENDS = range(3)
_TERMS = (int, str, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max)
_NO_SYMBOL = -1
_LIMIT = 2**62


def native_tables(interface: Interface) -> bytes:
    signature = interface.signature
    numbers = {symbol: number for number, symbol in enumerate(interface.solvers)}
    words = [len(signature.inputs), len(signature.outputs), len(interface.rules), len(numbers)]
    words += [numpy_dtype(spec.dtype).itemsize for spec in signature.inputs]
    words += _output_types(signature)
    terms: list[int] = []
    for rule in interface.rules:
        symbol = _NO_SYMBOL if rule.unknown is None else numbers[rule.unknown]
        low, high = signature.ranges.get(rule.unknown or "", (0, None))
        words += [rule.input, rule.axis, len(terms) // 2, symbol, low, _LIMIT if high is None else high]
        for term in rule.formula.terms:
            value = numbers[term] if isinstance(term, str) else term if isinstance(term, int) else 0
            terms += [_TERMS.index(term if callable(term) else type(term)), value]
    return np.array([max(-_LIMIT, min(x, _LIMIT)) for x in words + terms], np.int64).tobytes()


def _output_types(signature: Signature) -> list[int]:
    if any(len(spec.shape) > _native.MAX_RANK for spec in (*signature.inputs, *signature.outputs)):
        raise UsageError(f"An input or output has more than {_native.MAX_RANK} axes.")
    uses = {each.output: (_APPENDS if each.appends else _REPLACES, each.input) for each in signature.updates}
    return [
        word
        for number, spec in enumerate(signature.outputs)
        for word in (len(spec.shape), numpy_dtype(spec.dtype).itemsize, *uses.get(number, (_RETURNED, 0)))
    ]
