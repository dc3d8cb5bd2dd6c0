"""ATen's matmuls of narrow operands."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import FLOAT8
from quantir.frontend.torch.rules import affine, quantization
from quantir.frontend.torch.rules.quantization import Parameters
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder
from quantir.graph.contractions import IntMatmul

rules = Rules("Quantized matmuls", folds=False)


@rules("aten._int_mm")
def int_mm(t: Tracer, lhs: Tensor, rhs: Tensor) -> Tensor:
    op = IntMatmul(np.dtype(np.int32), lhs.dtype.is_signed, rhs.dtype.is_signed)
    return t.build(
        (lhs.shape[0], rhs.shape[1]), Builder.apply, op, lhs, rhs, lhs.new_zeros(()), rhs.new_zeros(())
    )


@rules("aten._scaled_mm")
def scaled_mm(
    t: Tracer, lhs: Tensor, rhs: Tensor, lhs_scale: Tensor, rhs_scale: Tensor, *rest: Any
) -> Tensor:
    bias, result_scale, dtype, _fast_accumulation = rest
    dtype = dtype or lhs.dtype
    total = affine.dequantize_float8(t, lhs, lhs_scale, torch.float32)
    total = total @ affine.dequantize_float8(t, rhs, rhs_scale, torch.float32)
    if bias is not None:
        total = total + bias.float()
    if result_scale is not None and dtype in FLOAT8:
        total = total / result_scale.reshape(())
    return total.to(dtype)


@rules("aten._weight_int8pack_mm")
def int8_weight_mm(t: Tracer, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    weight = quantization.dequantize(t, codes, Parameters(scales, None, [1, 0]), torch.float32)
    return F.linear(x.float(), weight).to(x.dtype)


@rules("aten._weight_int4pack_mm_for_cpu")
def int4_weight_mm(t: Tracer, x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    """The weight is `(code - 8) * scale + offset`. The offsets multiply the sums of the input's groups."""
    if (data := t.data(packed)) is None:
        raise UnsupportedError("its packed weight must be a constant")
    with t.eagerly():
        unpacked = unpack_int4(data).to(torch.int8) - 8
    with t.folding():
        scales, offsets = scales_and_offsets.float().permute(2, 1, 0)
    parameters = Parameters(scales, None, [1, group])
    weight = quantization.dequantize(t, t.state(unpacked), parameters, torch.float32)
    wide = x.float()
    return (F.linear(wide, weight) + F.linear(wide.unflatten(1, (-1, group)).sum(-1), offsets)).to(x.dtype)


def unpack_int4(packed: Tensor) -> Tensor:
    """The layout depends on this CPU, so learn it: pack each hexadecimal digit of the elements' positions."""

    def nibbles(data: Tensor) -> Tensor:
        return torch.stack([data & 15, data >> 4]).flatten()

    rows, columns = packed.shape[0], packed.shape[1] * 2
    positions = torch.arange(rows * columns, dtype=torch.int32).reshape(rows, columns)
    sources = torch.zeros(rows * columns, dtype=torch.int32)
    for shift in range(0, (rows * columns).bit_length(), 4):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu((positions >> shift) & 15, 1)
        sources |= nibbles(digits).int() << shift
    return (
        torch.empty_like(sources, dtype=torch.uint8)
        .index_put_([sources], nibbles(packed))
        .view(rows, columns)
    )
