"""Cutting the blocks of a ggml tensor into the parts of its format."""

from __future__ import annotations

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from quantir.frontend.ggml_layouts import LAYOUTS, Field, Plane

Bytes = NDArray[np.uint8]

_CHUNK_BYTES = 1 << 18  # So that the temporaries stay in the CPU's cache.


def _joined(planes: tuple[Plane, ...], blocks: Bytes) -> Bytes:
    plane, *higher = planes
    runs = blocks[:, plane.start : plane.start + plane.size].reshape(len(blocks), -1, 1, plane.run)
    bits = runs >> np.array(plane.shifts, np.uint8)[:, None] & np.uint8(2**plane.width - 1)
    codes: Bytes = bits.reshape(len(blocks), -1)
    return codes | _joined(tuple(higher), blocks) << np.uint8(plane.width) if higher else codes


def _read(field: Field, blocks: Bytes) -> torch.Tensor:
    codes = np.hstack([_joined(planes, blocks) for planes in (field.planes, field.then) if planes])
    if field.zero is not None:
        codes[codes == field.zero] = 0
    values = torch.from_numpy(codes - np.uint8(field.bias)).view(getattr(torch, field.dtype))
    return -values if field.negated else values


def cut(type_name: str, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    """From the bytes of each row of a weight to its parts, with one code to a byte."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks, step = rows.numpy().reshape(-1, block_bytes), _CHUNK_BYTES // block_bytes
    parts = {}
    for name, field in LAYOUTS[type_name].items():
        first = _read(field, blocks[:1])
        part = first.new_empty(len(blocks), first.shape[1])
        for start in range(0, len(blocks), step):
            part[start : start + step] = _read(field, blocks[start : start + step])
        parts[name] = part.view(len(rows), -1)
    return parts
