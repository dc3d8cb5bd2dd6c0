"""Numbers that a model reads from tensors, with `item` or `tolist`.

Such a number stays a tensor without axes, so that arithmetic on it needs no trip from a device to the host.
It becomes a symbol only where an op takes it as a size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.boundary import SCALAR_DTYPES
from quantir.frontend.torch.schemas import map_tensors, size_positions
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload

_DTYPES = {**SCALAR_DTYPES, int: torch.int64, float: torch.float64, bool: torch.bool}
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((math.trunc, torch.sym_int), torch.trunc),
    math.ceil: torch.ceil,
    math.floor: torch.floor,
    round: lambda x, digits=0: (x * 10.0**digits).round() / 10.0**digits if digits else x.round(),
    torch.sym_float: torch.clone,
    torch.sym_ite: torch.where,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_not: torch.logical_not,
    torch.sym_sum: sum,
}
_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min)


class Numbers:
    def __init__(self, tracer: Tracer) -> None:
        self.t = tracer
        self._sizes: dict[int, Size] = {}  # By identity. The tracer keeps every tensor alive.
        self._formulas: dict[int, Callable[[], Size]] = {}

    def compute(self, function: Callable[..., Any], operands: Sequence[Any], example: Any) -> Tensor:
        """A Python function of numbers, of which some are tensors. `example` has the result's type."""
        dtype, name = _DTYPES[type(example)], function.__name__
        tensors: Any = operands if function in (round, torch.sym_sum) else list(map(_as_tensor, operands))
        if function is operator.truediv or name.startswith("_sym_"):
            tensors = [tensor.double() for tensor in tensors]
        spelling = (
            getattr(torch, name[5:]) if name.startswith("_sym_") else _ON_TENSORS.get(function, function)
        )
        result = spelling(*tensors).to(dtype)
        if function in _ON_SIZES and dtype == torch.int64 and all(x.dtype == dtype for x in tensors):
            self._formulas[id(result)] = lambda: function(*map_tensors(self.size, list(operands)))
        return result

    def size(self, number: Tensor) -> Size:
        """The symbol for an integer. Sums and products keep their relation to the numbers in them."""
        size = self._sizes.get(id(number))
        if size is None or not self.t.symbols.is_known(size):  # It may have been made in a region.
            formula = self._formulas.get(id(number))
            size = self._sizes[id(number)] = formula() if formula else self.t.size(number)
        return size

    def with_sizes(self, op: OpOverload, arguments: Sequence[Any]) -> list[Any]:
        """All of an op's arguments, with a symbol for each tensor that it takes as a size."""
        positions = size_positions(op)
        return [map_tensors(self._whole, x) if at in positions else x for at, x in enumerate(arguments)]

    def _whole(self, number: Tensor) -> Any:
        return number if number.is_floating_point() else self.size(number)


def _as_tensor(number: Any) -> Tensor:
    return number if isinstance(number, Tensor) else torch.scalar_tensor(number, dtype=_DTYPES[type(number)])
