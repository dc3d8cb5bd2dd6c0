"""Other spellings of the functions that `torch.export` cannot trace, as they read a tensor's values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantir.frontend.torch import respelled_statistics


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes != -1:
        return torch.nn.functional.one_hot(tensor, num_classes)
    classes = torch.arange((tensor.max() + 1).item() if isinstance(num_classes, int) else num_classes)
    checked = classes.index_select(0, tensor.flatten()).view(tensor.shape)
    return (checked[..., None] == classes).long()


def _equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    if not isinstance(start, Tensor):
        return input.narrow(dim, start, length)
    start = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, start + torch.arange(length))


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if r == 0:
        return input.new_empty(0)
    grids = torch.meshgrid([torch.arange(input.shape[0])] * r, indexing="ij")
    ascends = torch.ones_like(grids[0], dtype=torch.bool)
    for before, after in itertools.pairwise(grids):
        ascends = ascends & (before <= after if with_replacement else before < after)
    return input[ascends.nonzero()]


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Export asserts that the result is no longer than `input`, which is false if that broadcasts."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    **respelled_statistics.SPELLINGS,
    torch.nn.functional.one_hot: _one_hot,
    torch.combinations: _combinations,
    **dict.fromkeys((torch.equal, Tensor.equal), _equal),
    **dict.fromkeys((torch.allclose, Tensor.allclose), _allclose),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.narrow, Tensor.narrow), _narrow),
}


class Respelling(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or "out" in kwargs:  # Dynamo traces the arms of `torch.cond`.
            return function(*args, **kwargs)
        if not all(issubclass(each, Tensor) for each in types):
            return NotImplemented  # A wrapper, such as Brevitas's, then runs with this mode still on.
        return _SPELLINGS.get(function, function)(*args, **kwargs)
