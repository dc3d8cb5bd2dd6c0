"""torchao's blockwise ops, which its tensor subclasses and its PT2E observers turn into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantir.arithmetic import Scheme
from quantir.errors import ShapeError
from quantir.frontend.torch.dtypes import FLOAT8, name_of
from quantir.frontend.torch.rules import quantization
from quantir.frontend.torch.rules.quantization import Parameters, precision
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer

rules = Rules("torchao", folds=False)

_SUB_BYTE = {getattr(torch, f"uint{bits}"): (0, 2**bits - 1) for bits in range(1, 8)}


def quantize_promoted(
    t: Tracer, x: Tensor, parameters: Parameters, low: int, high: int, dtype: torch.dtype, first: bool = False
) -> Tensor:
    """`x * (1 / scale)` with type promotion. With `first`, the zero point is added before rounding."""
    wide = torch.promote_types(x.dtype, parameters.scale.dtype)
    scaling: Any = "reciprocal"
    if parameters.scale.dtype != wide:  # The reciprocal is rounded to the scale's own, narrower dtype.
        with t.folding():
            parameters, scaling = replace(parameters, scale=parameters.scale.reciprocal()), "multiply"
    storage = "int32" if dtype in FLOAT8 else name_of(dtype)  # Even float8 codes are whole numbers here.
    scheme = Scheme(
        storage, low, high, scaling, zero_point_first=first, nan="zero", precision=precision(wide)
    )
    return quantization.quantize(t, x, parameters, scheme).to(dtype)


def _block(x: Tensor, block_size: Sequence[Size]) -> list[int]:
    if len(block_size) != x.ndim:
        raise ShapeError(f"the block {list(block_size)} does not have the input's rank, {x.ndim}")
    return [0 if same(step, size) else int(step) for step, size in zip(block_size, x.shape, strict=True)]


@rules("torchao.quantize_affine")
def quantize_affine(t: Tracer, x: Tensor, block_size: list[Size], scale: Tensor, *rest: Any) -> Tensor:
    zero_point, dtype, low, high = rest
    if dtype in _SUB_BYTE:
        limits, dtype = _SUB_BYTE[dtype], torch.uint8
    else:
        info = torch.finfo(dtype) if dtype in FLOAT8 else torch.iinfo(dtype)
        limits = (int(info.min), int(info.max))
    low, high = limits[0] if low is None else low, limits[1] if high is None else high
    return quantize_promoted(t, x, Parameters(scale, zero_point, _block(x, block_size)), low, high, dtype)


@rules("torchao.dequantize_affine")
def dequantize_affine(t: Tracer, codes: Tensor, block_size: list[Size], scale: Tensor, *rest: Any) -> Tensor:
    zero_point, *_, dtype = rest
    parameters = Parameters(scale, zero_point, _block(codes, block_size))
    return quantization.dequantize(t, codes, parameters, dtype, torch.promote_types(dtype, scale.dtype))


def by_shape(x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Parameters:
    """Scales that broadcast to `x`, or that each cover an equal part of an axis."""
    counts = [*[1] * (x.ndim - scale.ndim), *scale.shape][max(scale.ndim - x.ndim, 0) :]
    block = [
        0 if same(count, 1) else 1 if same(count, size) else int(size // count)
        for size, count in zip(x.shape, counts, strict=True)
    ]
    return Parameters(scale, zero_point, block)


@rules("torchao.quantize_affine_float8_non_decomposed")
def quantize_float8(t: Tracer, x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return quantization.quantize(t, x, by_shape(x, scale), Scheme(name_of(dtype)))


@rules("torchao.dequantize_affine_float8_non_decomposed")
def dequantize_float8(t: Tracer, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return quantization.dequantize(t, codes, by_shape(codes, scale), dtype)
