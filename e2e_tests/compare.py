"""Comparing a compiled model's results with the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .framework import Allowance, SuiteError

Array = NDArray[Any]


class Mismatch(Exception):
    """The compiled model does not do what the case says."""


def to_numpy(value: Any) -> Array:
    """A tensor as an array, bfloat16 and fp8 included. A complex one gets a last axis for its two parts."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).detach()
    if hasattr(np, name := str(value.dtype).removeprefix("torch.")):
        return value.numpy()
    import ml_dtypes  # Late, since a GPU machine may lack it.

    return (
        value.view(torch.int16 if value.itemsize == 2 else torch.int8).numpy().view(getattr(ml_dtypes, name))
    )


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic)


def leaves(value: Any, path: str = "result") -> Iterator[tuple[str, Any]]:
    """What a nest of tuples, lists and mappings holds, each with the way to it."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from leaves(child, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, child in enumerate(value):
            yield from leaves(child, f"{path}[{index}]")
    else:
        yield path, value


def reinterpret(arrays: list[Array], expected: Any) -> list[Array]:
    """Read signless integers as the unsigned, narrow or fp8 codes that `expected` has in their place."""
    result = list(arrays)
    dtypes = [to_numpy(value).dtype for _, value in leaves(expected) if is_tensor(value)]
    for index, (array, dtype) in enumerate(zip(arrays, dtypes, strict=False)):
        is_code = "int" in dtype.name or (dtype.itemsize == 1 and "float" in dtype.name)
        if is_code and array.dtype.kind == "i" and array.itemsize == dtype.itemsize:
            result[index] = array.astype(dtype) if "int" in dtype.name else array.view(dtype)
    return result


def compare(
    actual: Any,
    expected: Any,
    allowance: Allowance | None = None,
    *,
    bitwise: bool = False,
    unquantized: Any = None,
    flat: bool = False,
) -> None:
    """Raise `Mismatch` unless `actual` has the nesting, dtypes, shapes and values of `expected`.

    With `flat`, `actual` is a sequence of arrays that stand for the tensors of `expected`, in order.
    `unquantized` is the float model's result, which an allowance in decibels needs.
    """
    got, wanted = list(leaves(actual)), list(leaves(expected))
    if not any(is_tensor(value) for _, value in wanted):
        raise SuiteError("the reference returned no tensor, so there is nothing to compare")
    if flat:
        if len(got) == len(wanted):  # Numbers that depend on the inputs come back as 0-d arrays.
            pairs = zip(got, wanted, strict=True)
            got = [(path, ours if is_tensor(theirs) else ours.item()) for (path, ours), (_, theirs) in pairs]
        else:
            wanted = [leaf for leaf in wanted if is_tensor(leaf[1])]
        if len(got) != len(wanted):
            raise Mismatch(f"got {len(got)} results, expected {len(wanted)}")
    elif [path for path, _ in got] != [path for path, _ in wanted]:
        raise Mismatch(f"got {[path for path, _ in got]}, expected {[path for path, _ in wanted]}")

    for (_, ours), (path, theirs) in zip(got, wanted, strict=True):
        if not is_tensor(theirs):
            if is_tensor(ours) or ours != theirs:
                raise Mismatch(f"{path} is {ours!r}, expected {theirs!r}")
            continue
        if not flat and isinstance(ours, torch.Tensor) != isinstance(theirs, torch.Tensor):
            raise Mismatch(f"{path} is a {type(ours).__name__}, expected a {type(theirs).__name__}")
        ours, theirs = to_numpy(ours), to_numpy(theirs)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise Mismatch(
                f"{path} is {ours.dtype}{list(ours.shape)}, expected {theirs.dtype}{list(theirs.shape)}"
            )
        if allowance is None or allowance.decibels is None:
            _compare_elements(path, ours, theirs, allowance, bitwise)
        elif unquantized is None:
            raise SuiteError("an allowance in decibels needs Example.float_model")
        else:
            _compare_noise(path, ours, theirs, to_numpy(dict(leaves(unquantized))[path]), allowance.decibels)


def _compare_elements(
    path: str, ours: Array, theirs: Array, allowance: Allowance | None, bitwise: bool
) -> None:
    ours, theirs, shape = ours.ravel(), theirs.ravel(), ours.shape
    floating = "float" in ours.dtype.name
    with np.errstate(invalid="ignore"):
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        wrong = ((a != b) & ~(np.isnan(a) & np.isnan(b))) if floating else ours != theirs
        error = np.abs(a - b)
    if bitwise:
        wrong |= (b == 0) & (np.signbit(a) != np.signbit(b))

    if allowance is not None:
        magnitudes = np.abs(np.where(np.isfinite(b), b, 0.0))
        slack = allowance.absolute + allowance.relative * magnitudes.max(initial=0.0)
        slack += allowance.proportional * magnitudes
        if floating:
            wrong &= ~(error <= slack)
        one_step = allowance.step * (1 + 2.0**-10) + slack * floating  # a step, as float32 rounds it
        if allowance.step and wrong.sum() <= math.ceil(allowance.share * wrong.size):
            wrong &= ~(error <= one_step)

    if wrong.any():
        worst = int(np.argmax(np.where(wrong, np.nan_to_num(error, nan=np.inf), -1.0)))
        index = [int(i) for i in np.unravel_index(worst, shape)]
        raise Mismatch(
            f"{path} differs in {wrong.sum()} of {wrong.size} elements; "
            f"the worst, at {index}, is {ours[worst]}, expected {theirs[worst]}"
        )


def _compare_noise(path: str, ours: Array, theirs: Array, unquantized: Array, decibels: float) -> None:
    signal = unquantized.astype(np.float64)
    our_noise, their_noise = (np.square(x.astype(np.float64) - signal).sum() for x in (ours, theirs))
    if their_noise == 0:
        raise SuiteError(f"{path} of the reference equals the float model's, so decibels cannot judge it")
    with np.errstate(divide="ignore"):
        excess = 10 * np.log10(our_noise / their_noise)
    if not abs(excess) <= decibels:
        side = "nearer to" if excess < 0 else "further from"
        raise Mismatch(f"{path} is {abs(excess):.2f} dB {side} the float model than the reference is")
