"""Choose scales for a weight matrix and round it to codes. Rows are outputs and columns inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from quantir.frontend.huggingface.activations import FP8, FP8_MAX
from quantir.frontend.huggingface.tensors import LazyTensor, row_chunks

Storage = Literal["int4", "int8", "fp8"]

_RANGES = {"int4": (-8.0, 7.0), "int8": (-127.0, 127.0), "fp8": (-FP8_MAX, FP8_MAX)}


@dataclass(frozen=True)
class WeightFormat:
    """`group_size` consecutive inputs share a scale; with None, a whole row does."""

    storage: Storage
    group_size: int | None = None
    symmetric: bool = True

    @property
    def bits(self) -> int:
        return 4 if self.storage == "int4" else 8

    @property
    def code_dtype(self) -> torch.dtype:
        return FP8 if self.storage == "fp8" else torch.int8

    def groups(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.unflatten(1, (-1, self.group_size or weight.shape[1]))

    def round(self, values: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor) -> torch.Tensor:
        """The codes, still in float32."""
        scaled = values / scale
        if self.storage != "fp8":
            scaled.round_().add_(zero_point)
        scaled.clamp_(*_RANGES[self.storage])
        return scaled.to(FP8).float() if self.storage == "fp8" else scaled


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[n, k] is close to (codes[n, k] - zero_point[n, g]) * scale[n, g], where g is the group of k."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None

    @staticmethod
    def concatenate(parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        zero_points = [each.zero_point for each in parts if each.zero_point is not None]
        codes, scales = [each.codes for each in parts], [each.scale for each in parts]
        return QuantizedWeight(
            torch.cat(codes), torch.cat(scales), torch.cat(zero_points) if zero_points else None
        )

    def dequantize(self) -> torch.Tensor:
        groups = self.codes.float().unflatten(1, (self.scale.shape[1], -1))
        if self.zero_point is not None:
            groups -= self.zero_point[..., None]
        return groups.mul_(self.scale[..., None]).flatten(1)


def storable(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round scales to the type in which readers keep them, before any code depends on them. None is zero."""
    limits = torch.finfo(dtype)
    magnitude = scale.abs().clamp(max(limits.smallest_normal * limits.eps, 1e-30), limits.max)
    return torch.where(scale == 0, 1.0, magnitude.copysign(scale)).to(dtype).float()


def choose_parameters(
    groups: torch.Tensor, format: WeightFormat, dtype: torch.dtype, coverage: float | torch.Tensor = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and zero point that span `coverage` of each group's range. The last axis becomes 1."""
    lowest, highest = _RANGES[format.storage]
    low = groups.amin(-1, keepdim=True).clamp(max=0) * coverage
    high = groups.amax(-1, keepdim=True).clamp(min=0) * coverage
    if not format.symmetric:
        scale = storable((high - low) / (highest - lowest), dtype)
        return scale, (lowest - low / scale).round().clamp(lowest, highest)
    if format.storage == "int4":
        # Sending the extreme value to -8 whatever its sign uses all 16 codes. The scale takes the sign.
        scale = torch.where(high > -low, high, low) / lowest
    else:
        scale = torch.maximum(high, -low) / highest
    return storable(scale, dtype), torch.zeros_like(scale)


def round_to_nearest(weight: LazyTensor, format: WeightFormat, dtype: torch.dtype) -> QuantizedWeight:
    """Quantize a few rows at a time, so that the float weight is never in memory as a whole."""
    codes = torch.empty(weight.shape, dtype=format.code_dtype).flatten(1)
    scales, zero_points = [], []
    start = 0
    for rows in row_chunks(weight):
        groups = format.groups(rows.flatten(1).float())
        scale, zero_point = choose_parameters(groups, format, dtype)
        codes[start : start + len(rows)] = format.round(groups, scale, zero_point).flatten(1)
        scales.append(scale.squeeze(-1).to(dtype))
        zero_points.append(zero_point.squeeze(-1).to(torch.int8))
        start += len(rows)
    return QuantizedWeight(codes, torch.cat(scales), None if format.symmetric else torch.cat(zero_points))


def pack_nibbles(codes: torch.Tensor, multiple: int = 2) -> torch.Tensor:
    """Two int8 codes to a byte along the last axis, low nibble first, after padding to `multiple` codes."""
    if padding := -codes.shape[-1] % multiple:
        codes = torch.nn.functional.pad(codes, (0, padding))
    unsigned = codes.contiguous().view(torch.uint8)
    return (unsigned[..., 1::2] << 4).bitwise_or_(unsigned[..., 0::2] & 15)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4, signed], -1).flatten(-2).bitwise_right_shift_(4)
