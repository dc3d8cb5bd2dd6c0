"""From the codes and scales of a compressed-tensors layer to ggml's blocks of 32 weights.

    Q4_0   scale, 16 bytes           weight = (code - 8) * scale
    Q4_1   scale, offset, 16 bytes   weight = code * scale + offset
    Q8_0   scale, 32 bytes           weight = code * scale

Scales and offsets are float16. Byte i of a 4-bit block has code i in its low half, and code i + 16 above it.
"""

from collections.abc import Mapping

import torch

from quantir.errors import UnsupportedError
from quantir.frontend.huggingface.methods.packing import unpack
from quantir.frontend.huggingface.tensors import LazyTensor, read

BLOCK = 32

Parts = Mapping[str, LazyTensor]
"""The tensors of one layer, by the last component of their names."""


def block_type(parts: Parts) -> tuple[str, tuple[int, ...]]:
    """The ggml type that holds a quantized layer's codes, and the shape of its weight."""
    if "weight_packed" in parts:
        rows, columns = read(parts["weight_shape"]).tolist()
        bits = parts["weight_packed"].shape[1] * 32 // columns
    else:
        (rows, columns), bits = parts["weight"].shape, 8
    if (group := columns // parts["weight_scale"].shape[1]) % BLOCK:
        raise UnsupportedError(f"{group} weights share a scale, which is not a multiple of {BLOCK}.")
    return "Q8_0" if bits == 8 else "Q4_1" if "weight_zero_point" in parts else "Q4_0", (rows, columns)


def to_blocks(parts: Parts) -> torch.Tensor:
    """The bytes of each row. A scale is repeated in every block of its group or row."""
    kind, (rows, columns) = block_type(parts)
    fields = [_narrowed(read(parts["weight_scale"]).float())]
    if kind == "Q4_1":  # Packed codes and zero points both have 8 added, as ggml's 4-bit codes do.
        zero_point = unpack(read(parts["weight_zero_point"]).T, 4, rows).T
        fields.append(_narrowed(-fields[0].float() * zero_point))
    if "weight" in parts:
        codes = read(parts["weight"]).view(torch.uint8)
    elif kind == "Q8_0":
        codes = read(parts["weight_packed"]).view(torch.uint8) ^ 128
    else:
        halves = unpack(read(parts["weight_packed"]), 4, columns).view(rows, -1, 2, BLOCK // 2)
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    count = columns // BLOCK
    header = torch.stack(fields, -1).repeat_interleave(count // fields[0].shape[1], 1)
    return torch.cat([header.view(torch.uint8), codes.view(rows, count, -1)], -1).flatten(1)


def _narrowed(values: torch.Tensor) -> torch.Tensor:
    """In float16, which must hold the largest of them to 5 bits at least."""
    narrowed, largest = values.half(), values.abs().max()
    if not (narrowed - values).abs().max() <= largest / 32:
        raise UnsupportedError(
            f"Its blocks need factors of up to {largest:.3g}, which is outside the range of float16. "
            "Exclude the layer, so that it stays in float."
        )
    return narrowed
