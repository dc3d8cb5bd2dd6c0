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
    specs = {spec.name: spec for spec in signature.given}
    given = dict(zip(specs, values, strict=True))

    def array(name: str) -> NDArray[Any]:
        return tensors.to_numpy(tensors.check_input(given[name], specs[name]))

    for default in signature.defaults:
        if given[default.name] is not None:
            continue
        if default.positions and given[default.positions] is not None:
            _check_consecutive(default, array(default.positions))
        given[default.name] = default_value(default, array(default.source))
    return list(given.values())


def _check_consecutive(default: Default, positions: NDArray[Any]) -> None:
    if positions.ndim and (np.diff(positions) != 1).any():
        raise InputError(
            f"`{default.positions}` does not count up by one, which without `{default.name}` means several "
            f"texts in a row. Give each text a row of its own, or pass `{default.name}`."
        )
