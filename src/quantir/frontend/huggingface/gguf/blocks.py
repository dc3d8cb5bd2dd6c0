"""Cutting the blocks of a ggml tensor into the parts of its format."""

from __future__ import annotations

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from quantir.frontend.ggml_layouts import LAYOUTS, Field, Plane
from quantir.frontend.huggingface.tensors import LazyTensor, row_chunks

Bytes = NDArray[np.uint8]

_CHUNK_BYTES = 1 << 18  # So that the temporaries stay in the CPU's cache.


def _spread(plane: Plane, blocks: Bytes) -> Bytes:
    """NumPy is slow along a short axis, so runs move as single elements, and arithmetic is on flat arrays."""
    run = np.dtype(f"V{plane.run}")
    stored = blocks[:, plane.start : plane.start + plane.size].view(f"V{plane.size}").copy().view(np.uint8)
    if plane.width == 8:
        return stored
    values = np.empty((stored.size // plane.run, len(plane.shifts)), run)
    for place, shift in enumerate(plane.shifts):
        values[:, place] = (stored.ravel() >> np.uint8(shift) & np.uint8(2**plane.width - 1)).view(run)
    return values.view(np.uint8).reshape(len(blocks), -1)


def _joined(planes: tuple[Plane, ...], blocks: Bytes) -> Bytes:
    codes = _spread(planes[0], blocks)
    if planes[1:]:
        codes |= _joined(planes[1:], blocks) << np.uint8(planes[0].width)
    return codes


def _read(field: Field, blocks: Bytes) -> Bytes:
    codes = _joined(field.planes, blocks)
    if field.then:
        codes = np.hstack([codes, _joined(field.then, blocks)])
    if field.zero is not None:
        codes[codes == field.zero] = 0
    return codes


def cut(type_name: str, rows: LazyTensor) -> dict[str, torch.Tensor]:
    """From the bytes of each row of a weight to its parts, with one code to a byte."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    layout, start = LAYOUTS[type_name], 0
    parts: dict[str, Bytes] = {}
    for chunk in row_chunks(rows, _CHUNK_BYTES):
        for name, field in layout.items():
            codes = _read(field, chunk.numpy().reshape(-1, block_bytes)).reshape(len(chunk), -1)
            if name not in parts:  # Unlike PyTorch, NumPy asks for huge pages, which are quicker to fill.
                parts[name] = np.empty((rows.shape[0], codes.shape[1]), np.uint8)
            np.subtract(codes, np.uint8(field.bias), out=parts[name][start : start + len(chunk)])
        start += len(chunk)
    typed = {
        name: torch.from_numpy(part).view(getattr(torch, layout[name].dtype)) for name, part in parts.items()
    }
    return {name: part.neg_() if layout[name].negated else part for name, part in typed.items()}
