"""`torch.ops.quantir`: compressed-tensors' arithmetic, as ops that stay whole in an exported graph.

    code  = clamp(round(value / scale + zero_point))      a true division; ties go to even
    value = (code - zero_point) * scale

PyTorch's own quantization ops multiply by a reciprocal, which rounds differently near ties. These two are
composites, so every tool but Quantir's importer sees the ATen ops below.

A scale and its zero point have rank 0 or the data's rank. Each of their axes divides that of the data, unless
`block` gives the sizes of the blocks. `storage` is for a type that PyTorch lacks: the codes of `e2m1` are
bytes. The other options of `dequantize` are those of a `WeightFormat`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantir.arithmetic.formats import E2M1

_library = torch.library.Library("quantir", "DEF")


def _vector(numbers: Sequence[float]) -> Tensor:
    """`torch.tensor` would make a constant, which an exported program cannot gain when it is decomposed."""
    return torch.stack([torch.scalar_tensor(number, dtype=torch.float32) for number in numbers])


def _spread(parameter: Tensor, data: Tensor, block: Sequence[int] | None = None) -> Tensor:
    """The parameter in float32, repeated along the axes on which it does not broadcast."""
    parameter = parameter.float()
    for axis, (count, size) in enumerate(zip(parameter.shape, data.shape, strict=False)):
        if isinstance(count, int) and 1 < count < size:
            repeats = block[axis] if block else size // count
            parameter = parameter.repeat_interleave(repeats, axis).narrow(axis, 0, size)
    return parameter


def _to_e2m1(x: Tensor) -> Tensor:
    """A code counts the midpoints below the magnitude. A tie counts if that makes it even. NaN becomes 0."""
    size, codes = x.abs(), 8 * (x.signbit() & ~x.isnan())
    for code in range(7):
        midpoint = (E2M1[code] + E2M1[code + 1]) / 2
        codes = codes + (size >= midpoint if code % 2 else size > midpoint)
    return codes


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    low: int,
    high: int,
    dtype: torch.dtype,
    block: Sequence[int] | None = None,
    storage: str | None = None,
) -> Tensor:
    scaled = x / _spread(scale, x, block)
    if zero_point is not None:
        scaled = scaled + _spread(zero_point, x, block)
    if storage == "e2m1":
        return _to_e2m1(scaled.clamp(low, high)).to(dtype)
    return (scaled if dtype.is_floating_point else scaled.round()).clamp(low, high).to(dtype)


def _dequantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    block: Sequence[int] | None = None,
    storage: str | None = None,
    table: Sequence[float] | None = None,
    offset: bool = False,
    divides: bool = False,
) -> Tensor:
    table = E2M1 if storage == "e2m1" else table
    values = _vector(table)[codes.long()] if table else codes.float()
    if zero_point is not None and not offset:
        values = values - _spread(zero_point, codes, block)
    values = (torch.div if divides else torch.mul)(values, _spread(scale, codes, block))
    return values + _spread(zero_point, codes, block) if zero_point is not None and offset else values


for _name, _function in (("quantize", _quantize), ("dequantize", _dequantize)):
    _library.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
    _library.impl(_name, _function, "CompositeImplicitAutograd")

quantize, dequantize = torch.ops.quantir.quantize.default, torch.ops.quantir.dequantize.default
