"""Where each of ggml's tensor types keeps the parts of its format. GGUF files and some ONNX ops hold them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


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

    @property
    def shifts(self) -> Sequence[int]:
        return range(0, 8, self.width) if self.shift is None else [self.shift]


@dataclass(frozen=True)
class Field:
    """The values of one part: those of `planes`, from the low bits up, and after them those of `then`.

    A value is stored plus `bias`, and a wider one as little-endian bytes.
    The bit pattern `zero` is another spelling of 0.
    """

    planes: tuple[Plane, ...]
    dtype: str = "uint8"
    bias: int = 0
    negated: bool = False
    zero: int | None = None
    then: tuple[Plane, ...] = ()


def half(start: int, negated: bool = False) -> Field:
    return Field((Plane(start, 2),), "float16", negated=negated)


def unsigned(*planes: Plane) -> Field:
    return Field(planes)


def signed(*planes: Plane, bias: int = 0) -> Field:
    return Field(planes, "int8", bias)


# The first four 6-bit scales have a byte each, whose spare bits complete the nibbles of the other four.
_K_PARAMETERS = {
    "scale_scale": half(0),
    "offset_scale": half(2, negated=True),
    "scale": Field((Plane(4, 4, 6, shift=0),), then=(Plane(12, 4, 4, shift=0), Plane(4, 4, 2, shift=6))),
    "offset": Field((Plane(8, 4, 6, shift=0),), then=(Plane(12, 4, 4, shift=4), Plane(8, 4, 2, shift=6))),
}

LAYOUTS: dict[str, Mapping[str, Field]] = {
    "Q4_0": {"scale": half(0), "codes": signed(Plane(2, 16, 4, 16), bias=8)},
    "Q4_1": {"scale": half(0), "offset": half(2), "codes": unsigned(Plane(4, 16, 4, 16))},
    "Q5_0": {"scale": half(0), "codes": signed(Plane(6, 16, 4, 16), Plane(2, 4, 1), bias=16)},
    "Q5_1": {"scale": half(0), "offset": half(2), "codes": unsigned(Plane(8, 16, 4, 16), Plane(4, 4, 1))},
    "Q8_0": {"scale": half(0), "codes": signed(Plane(2, 32))},
    "Q2_K": {
        "scale": unsigned(Plane(0, 16, 4, shift=0)),
        "offset": unsigned(Plane(0, 16, 4, shift=4)),
        "codes": unsigned(Plane(16, 64, 2, 32)),
        "scale_scale": half(80),
        "offset_scale": half(82, negated=True),
    },
    "Q3_K": {
        "codes": signed(Plane(32, 64, 2, 32), Plane(0, 32, 1, 32), bias=4),
        "scale": signed(Plane(96, 8, 4, 8), Plane(104, 4, 2, 4), bias=32),
        "scale_scale": half(108),
    },
    "Q4_K": {**_K_PARAMETERS, "codes": unsigned(Plane(16, 128, 4, 32))},
    "Q5_K": {**_K_PARAMETERS, "codes": unsigned(Plane(48, 128, 4, 32), Plane(16, 32, 1, 32))},
    "Q6_K": {
        "codes": signed(Plane(0, 128, 4, 64), Plane(128, 64, 2, 32), bias=32),
        "scale": signed(Plane(192, 16)),
        "scale_scale": half(208),
    },
    "IQ4_NL": {"scale": half(0), "codes": unsigned(Plane(2, 16, 4, 16))},
    "IQ4_XS": {
        "scale_scale": half(0),
        "scale": signed(Plane(4, 4, 4), Plane(2, 2, 2), bias=32),
        "codes": unsigned(Plane(8, 128, 4, 16)),
    },
    "MXFP4": {"scale": unsigned(Plane(0, 1)), "codes": unsigned(Plane(1, 16, 4, 16))},
    # The scale of the whole weight is a tensor of its own.
    "NVFP4": {
        "scale": Field((Plane(0, 4, 7, shift=0),), "float8_e4m3fn", zero=0x7F),
        "codes": unsigned(Plane(4, 32, 4, 8)),
    },
}
"""For each row of `FORMATS` that is a tensor type, its parts by name."""
