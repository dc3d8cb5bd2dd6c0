"""The values of the optional inputs that a call leaves out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.errors import InputError
from quantir.runtime import tensors
from quantir.runtime.signature import Default, Signature


def default_value(default: Default, source: NDArray[Any]) -> NDArray[np.int64]:
    if source.ndim != 2:
        raise InputError(f"Input `{default.source}` has rank {source.ndim}, but the model takes rank 2.")
    kept = np.ones(source.shape, bool) if default.padding is None else source != default.padding
    if default.kind == "fill":
        return np.where(kept, np.int64(default.value), 0)
    if default.kind == "count":
        return np.where(kept, kept.cumsum(1, np.int64), 0) + default.value
    shifted = np.roll(source, 1, 1).astype(np.int64)
    if default.kind == "shift":
        shifted[:, :1] = default.value
    elif source.size:
        shifted[:, :1] = np.take_along_axis(source, kept.sum(1, keepdims=True) - 1, 1)
    return shifted


def with_defaults(signature: Signature, values: Sequence[Any]) -> list[Any]:
    """The flat inputs, with each None that has a default replaced by it."""
    specs = {spec.name: spec for spec in signature.inputs}
    given = dict(zip(specs, values, strict=True))
    for default in signature.defaults:
        if given[default.name] is None:
            source = tensors.check_input(given[default.source], specs[default.source])
            given[default.name] = default_value(default, tensors.to_numpy(source))
    return list(given.values())
