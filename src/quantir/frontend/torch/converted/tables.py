"""Embedding tables whose rows are `code * scale + offset`, with codes of 8, 4 or 2 bits.

Only the rows that a call looks up are widened, so the table stays as narrow as it was.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _parameter_dtype(bits: int) -> torch.dtype:
    return torch.float32 if bits == 8 else torch.float16


@dataclass(frozen=True, eq=False)
class Table:
    """`codes` has the bytes of each row, with the first code in the low bits. The others are columns."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor
    bits: int

    @staticmethod
    def of(packed: Any) -> Table:
        """For the packed weight of a module."""
        weight = torch.ops.quantized.embedding_bag_unpack(packed)
        bits = 4 if weight.dtype == torch.quint4x2 else 8
        scales = weight.q_per_channel_scales()[:, None]
        offsets = -weight.q_per_channel_zero_points()[:, None] * scales
        parameters = (each.to(_parameter_dtype(bits)) for each in (scales, offsets))
        return Table(weight.int_repr().reshape(len(weight), -1), next(parameters), next(parameters), bits)

    @staticmethod
    def of_rows(rows: Tensor, bits: int) -> Table:
        """For a matrix of bytes, each of whose rows ends with its scale and its offset."""
        dtype = _parameter_dtype(bits)
        codes, parameters = rows.tensor_split([-2 * dtype.itemsize], 1)
        scales, offsets = parameters.contiguous().view(dtype).split(1, 1)
        return Table(codes, scales, offsets, bits)

    def rows(self, indices: Tensor) -> Tensor:
        codes, scales, offsets = (
            F.embedding(indices, each) for each in (self.codes, self.scales, self.offsets)
        )
        if self.bits < 8:
            shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8)
            codes = ((codes[..., None] >> shifts) & (2**self.bits - 1)).flatten(-2)
        return codes.float() * scales.float() + offsets.float()


def bags(table: Table, indices: Tensor, offsets: Tensor | None, *options: Any) -> Tensor:
    """Eager mode sums each bag whatever the mode. A pruned table maps the rows that it dropped to -1."""
    _, _mode, is_pruned, weights, mapping, has_end = options
    if indices.ndim == 2:
        offsets = torch.arange(indices.shape[0]) * indices.shape[1]
    indices, weights = indices.flatten(), None if weights is None else weights.flatten().float()
    if is_pruned and mapping is not None and mapping.numel() > 1:
        indices = mapping.index_select(0, indices)
        indices, weights = (
            indices.clamp(min=0),
            torch.where(indices < 0, 0.0, 1.0 if weights is None else weights),
        )
    positions = torch.arange(indices.shape[0])
    settings: dict[str, Any] = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": has_end}
    return F.embedding_bag(positions, table.rows(indices), offsets, **settings)
