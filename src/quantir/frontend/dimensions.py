"""The `dims` option: which dimensions of the inputs it names, and fixing symbolic ones in a signature."""

from __future__ import annotations

import keyword
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from quantir.errors import UsageError
from quantir.runtime.shapes import dimension_formula
from quantir.runtime.signature import Dim, Signature, TensorSpec

Dims: TypeAlias = Mapping[str, int | str]
"""From `input:axis` or the name of a dimension, to a size or a new name."""

TRY_FIXED_SIZES = "Compiling for fixed sizes may avoid this"
"""Ends the message of a check that a valid call can fail, because the sizes were not known at import."""

_LARGEST = 2**40


def check_dims(dims: Any) -> dict[str, int | str]:
    if not isinstance(dims, Mapping) or not all(isinstance(key, str) for key in dims):
        raise UsageError("`dims` must map `input:axis`, or the name of a dimension, to a size or a new name.")
    return {key: _checked(key, value) for key, value in dims.items()}


def _checked(key: str, value: Any) -> int | str:
    if isinstance(value, str):
        is_reserved = keyword.iskeyword(value) or value in ("size", "min", "max")
        if re.fullmatch(r"[A-Za-z](\w{0,58}[A-Za-z0-9])?", value, re.ASCII) and not is_reserved:
            return value
    elif hasattr(value, "__index__") and not isinstance(value, bool) and 0 <= value <= _LARGEST:
        return operator.index(value)
    raise UsageError(f"The dimension `{key}` cannot be {value!r}. Give a size, or a name such as `batch`.")


def resolve(dims: Dims, shapes: Mapping[str, Sequence[Dim]]) -> dict[tuple[str, int], int | str]:
    """What each input's axes are to be. A dimension with a name changes on every axis that has that name."""
    axes = {(name, axis): dim for name, shape in shapes.items() for axis, dim in enumerate(shape)}
    wanted: dict[tuple[str, int], int | str] = {}
    for key, value in dims.items():
        place = next((place for place, dim in axes.items() if dim == key), None) or _place(key, shapes)
        alike = [other for other in axes if axes[other] == axes[place]]
        for name, axis in alike if isinstance(axes[place], str) else [place]:
            if wanted.setdefault((name, axis), value) != value:
                raise UsageError(f"Axis {axis} of `{name}` cannot be both {wanted[name, axis]} and {value}.")
    return {place: value for place, value in wanted.items() if value != axes[place]}


def _place(key: str, shapes: Mapping[str, Sequence[Dim]]) -> tuple[str, int]:
    name, _, axis = key.rpartition(":")
    rank = len(shapes.get(name, ()))
    if re.fullmatch(r"-?[0-9]{1,2}", axis) and -rank <= int(axis) < rank:
        return name, int(axis) % rank
    inputs = ", ".join(str(TensorSpec(name, name, tuple(shape))) for name, shape in shapes.items())
    raise UsageError(f"`{key}` is neither `input:axis` nor the name of a dimension. The inputs are {inputs}.")


def with_fixed_sizes(signature: Signature, dims: Dims) -> Signature:
    """The signature with symbolic dimensions fixed. The back end then compiles for those sizes."""
    shapes = {spec.name: spec.shape for spec in signature.given}
    fixed: dict[tuple[str, int], int] = {}
    for (name, axis), size in resolve(dims, shapes).items():
        if isinstance(size, str) or isinstance(shapes[name][axis], int):
            raise UsageError(
                f"Axis {axis} of `{name}` cannot become {size}. Only in an ONNX or TFLite model can a "
                "dimension be named or a fixed one changed. "
                "Export the model again, with that dimension dynamic."
            )
        fixed[name, axis] = size
    known = {dim: size for (name, axis), size in fixed.items() if isinstance(dim := shapes[name][axis], str)}
    for symbol, size in known.items():
        low, high = signature.ranges.get(symbol, (0, _LARGEST))
        if len(dimension_formula(signature, symbol).terms) > 1:
            raise UsageError(f"The dimension `{symbol}` follows from others. Fix those.")
        if not low <= size <= (high or _LARGEST):
            allowed = f"at least {low}" if high is None else f"from {low} to {high}"
            raise UsageError(f"The dimension `{symbol}` cannot be {size}. The model takes {allowed}.")

    def substituted(dim: Dim) -> Dim:
        if not isinstance(dim, str):
            return dim
        if (formula := dimension_formula(signature, dim)).symbols <= known.keys():
            return formula.evaluate(known)
        return re.sub(r"\w+", lambda word: str(known.get(word[0], word[0])), dim)

    def changed(spec: TensorSpec, sizes: Mapping[tuple[str, int], int]) -> TensorSpec:
        shape = (sizes.get((spec.name, axis), substituted(dim)) for axis, dim in enumerate(spec.shape))
        return replace(spec, shape=tuple(shape))

    return replace(
        signature,
        inputs=tuple(changed(spec, fixed) for spec in signature.inputs),
        outputs=tuple(changed(spec, {}) for spec in signature.outputs),
        ranges={symbol: limits for symbol, limits in signature.ranges.items() if symbol not in known},
    )
