"""Made-up inputs, for timing a model when the caller has none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.errors import UsageError
from quantir.runtime.defaults import with_defaults
from quantir.runtime.shapes import dimension_formula
from quantir.runtime.signature import Dim, Signature
from quantir.runtime.tensors import numpy_dtype


def input_symbols(signature: Signature) -> list[str]:
    """The names that the inputs' sizes depend on."""
    dims = [dim for spec in signature.inputs for dim in spec.shape if isinstance(dim, str)]
    return sorted({symbol for dim in dims for symbol in dimension_formula(signature, dim).symbols})


def example_inputs(signature: Signature, sizes: Mapping[str, int] | None = None) -> list[NDArray[Any]]:
    """Flat inputs in which each symbol has its value in `sizes`, or else its smallest positive one.

    Floats are normally distributed. Integers are zero, the one value that is in range as any index.
    An optional input has its default, unless that would change its shape.
    """
    symbols = input_symbols(signature)
    if unknown := sorted((sizes or {}).keys() - symbols):
        raise UsageError(
            f"The model has no size called {unknown[0]!r}. It has: {', '.join(symbols) or 'none'}."
        )
    values = {symbol: max(1, signature.ranges.get(symbol, (1,))[0]) for symbol in symbols} | dict(sizes or {})

    def size(dim: Dim) -> int:
        if isinstance(dim, str):
            return max(0, dimension_formula(signature, dim).evaluate(values))
        return 1 if dim is None else dim

    random = np.random.default_rng(0)
    inputs = []
    for spec in signature.given:
        shape = tuple(map(size, spec.shape))
        data = (
            random.standard_normal(shape) if "float" in spec.dtype else np.full(shape, spec.dtype == "bool")
        )
        inputs.append(np.asarray(data).astype(numpy_dtype(spec.dtype)))
    shaped = {default.name for default in signature.defaults if default.kind in ("fill", "count")}
    given = [
        None if spec.name in shaped else each for spec, each in zip(signature.given, inputs, strict=True)
    ]
    return with_defaults(signature, given) if shaped else inputs
