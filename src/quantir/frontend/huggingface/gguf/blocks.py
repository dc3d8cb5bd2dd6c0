"""Where each of ggml's tensor types keeps the parts of its format, and cutting blocks into those parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_CHUNK_BYTES = 1 << 18  # So that the temporaries stay in the CPU's cache.


@dataclass(frozen=True)
class Plane:
    """`width` bits of each of a field's values, from `size` bytes that begin at `start` in a block.

    Each `run` of bytes gives its lowest bits to as many values, its next bits to the values after those, and
    so on. A plane that shares its bytes with another has only the bits from `shift`.
    """

    start: int
    size: int
    width: int = 8
    run: int = 1
    shift: int | None = None

    def read(self, blocks: Bytes) -> Bytes:
        runs = blocks[:, self.start : self.start + self.size].reshape(len(blocks), -1, 1, self.run)
        shifts = np.array(range(0, 8, self.width) if self.shift is None else [self.shift], np.uint8)
        bits: Bytes = runs >> shifts[:, None] & np.uint8(2**self.width - 1)
        return bits.reshape(len(blocks), -1)


@dataclass(frozen=True)
class Field:
    """The values of one part: those of `planes`, from the low bits up, and after them those of `then`.

    A value is stored plus `bias`. The bit pattern `zero` is another spelling of 0.
    """

    planes: tuple[Plane, ...]
    dtype: torch.dtype = torch.uint8
    bias: int = 0
    negated: bool = False
    zero: int | None = None
    then: tuple[Plane, ...] = ()

    def read(self, blocks: Bytes) -> torch.Tensor:
        codes = np.hstack([_joined(planes, blocks) for planes in (self.planes, self.then) if planes])
        if self.zero is not None:
            codes[codes == self.zero] = 0
        values = torch.from_numpy(codes - np.uint8(self.bias)).view(self.dtype)
        return -values if self.negated else values


def _joined(planes: tuple[Plane, ...], blocks: Bytes) -> Bytes:
    codes, width = planes[0].read(blocks), planes[0].width
    for plane in planes[1:]:
        codes |= plane.read(blocks) << np.uint8(width)
        width += plane.width
    return codes


def _half(start: int, negated: bool = False) -> Field:
    return Field((Plane(start, 2),), torch.float16, negated=negated)


def _unsigned(*planes: Plane) -> Field:
    return Field(planes)


def _signed(*planes: Plane, bias: int = 0) -> Field:
    return Field(planes, torch.int8, bias)


# The first four 6-bit scales have a byte each, whose spare bits complete the nibbles of the other four.
_K_PARAMETERS = {
    "scale_scale": _half(0),
    "offset_scale": _half(2, negated=True),
    "scale": Field((Plane(4, 4, 6, shift=0),), then=(Plane(12, 4, 4, shift=0), Plane(4, 4, 2, shift=6))),
    "offset": Field((Plane(8, 4, 6, shift=0),), then=(Plane(12, 4, 4, shift=4), Plane(8, 4, 2, shift=6))),
}

LAYOUTS: dict[str, Mapping[str, Field]] = {
    "Q4_0": {"scale": _half(0), "codes": _signed(Plane(2, 16, 4, 16), bias=8)},
    "Q4_1": {"scale": _half(0), "offset": _half(2), "codes": _unsigned(Plane(4, 16, 4, 16))},
    "Q5_0": {"scale": _half(0), "codes": _signed(Plane(6, 16, 4, 16), Plane(2, 4, 1), bias=16)},
    "Q5_1": {"scale": _half(0), "offset": _half(2), "codes": _unsigned(Plane(8, 16, 4, 16), Plane(4, 4, 1))},
    "Q8_0": {"scale": _half(0), "codes": _signed(Plane(2, 32))},
    "Q2_K": {
        "scale": _unsigned(Plane(0, 16, 4, shift=0)),
        "offset": _unsigned(Plane(0, 16, 4, shift=4)),
        "codes": _unsigned(Plane(16, 64, 2, 32)),
        "scale_scale": _half(80),
        "offset_scale": _half(82, negated=True),
    },
    "Q3_K": {
        "codes": _signed(Plane(32, 64, 2, 32), Plane(0, 32, 1, 32), bias=4),
        "scale": _signed(Plane(96, 8, 4, 8), Plane(104, 4, 2, 4), bias=32),
        "scale_scale": _half(108),
    },
    "Q4_K": {**_K_PARAMETERS, "codes": _unsigned(Plane(16, 128, 4, 32))},
    "Q5_K": {**_K_PARAMETERS, "codes": _unsigned(Plane(48, 128, 4, 32), Plane(16, 32, 1, 32))},
    "Q6_K": {
        "codes": _signed(Plane(0, 128, 4, 64), Plane(128, 64, 2, 32), bias=32),
        "scale": _signed(Plane(192, 16)),
        "scale_scale": _half(208),
    },
    "IQ4_NL": {"scale": _half(0), "codes": _unsigned(Plane(2, 16, 4, 16))},
    "IQ4_XS": {
        "scale_scale": _half(0),
        "scale": _signed(Plane(4, 4, 4), Plane(2, 2, 2), bias=32),
        "codes": _unsigned(Plane(8, 128, 4, 16)),
    },
    "MXFP4": {"scale": _unsigned(Plane(0, 1)), "codes": _unsigned(Plane(1, 16, 4, 16))},
    # The scale of the whole weight is a tensor of its own.
    "NVFP4": {
        "scale": Field((Plane(0, 4, 7, shift=0),), torch.float8_e4m3fn, zero=0x7F),
        "codes": _unsigned(Plane(4, 32, 4, 8)),
    },
}
"""For each row of `FORMATS` that is a tensor type, its parts by name."""


def cut(type_name: str, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    """From the bytes of each row of a weight to its parts, with one code to a byte."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks, step = rows.numpy().reshape(-1, block_bytes), _CHUNK_BYTES // block_bytes
    parts = {}
    for name, field in LAYOUTS[type_name].items():
        part = torch.empty(len(blocks), field.read(blocks[:1]).shape[1], dtype=field.dtype)
        for start in range(0, len(blocks), step):
            part[start : start + step] = field.read(blocks[start : start + step])
        parts[name] = part.view(len(rows), -1)
    return parts
