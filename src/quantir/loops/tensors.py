"""Tensors, and the expression that reads one element of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.loops.expr import DType, Expr
from quantir.loops.index import Index, Indexable, index, product
from quantir.loops.node import Interned, Node, find, next_serial


@dataclass(eq=False, repr=False)
class Tensor:
    """An array, which one statement writes. `node` names the model's node that it comes from."""

    shape: tuple[Index, ...]
    dtype: DType
    node: str = ""
    serial: int = field(default_factory=next_serial)

    def __getitem__(self, indices: Sequence[Indexable]) -> Load:
        return Load(self, tuple(map(index, indices)))

    @cached_property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def bytes(self) -> Index:
        return self.size * self.dtype.itemsize


class Constant(Tensor):
    """An array whose contents are known at compile time."""

    def __init__(self, data: NDArray[Any]) -> None:
        super().__init__(tuple(map(index, data.shape)), data.dtype)
        self.data = np.asarray(data, order="C")

    @cached_property
    def extremes(self) -> tuple[int, int]:
        """The least and the greatest of its integers."""
        return int(self.data.min()), int(self.data.max())


class VariableLengthConstant(Constant):
    """A flat constant whose length only other constants tell. Kernels that differ in it share code."""


class Load(Expr, metaclass=Interned):
    """An element of a tensor. Once layouts are chosen, its one index is its position in memory."""

    def __init__(self, tensor: Tensor, indices: tuple[Index, ...]) -> None:
        super().__init__(*indices)
        self.tensor, self.indices, self.dtype = tensor, indices, tensor.dtype

    def rebuild(self, parts: Sequence[Index]) -> Expr:
        return Load(self.tensor, tuple(parts))


def tensors_read(*roots: Node) -> list[Tensor]:
    return list(dict.fromkeys(load.tensor for load in find(Load, *roots)))
