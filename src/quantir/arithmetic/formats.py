"""Weight formats, each a record. `Scheme` and `dequantize` widen one level of a record.

    value = (number(code) - zero_point) * scale + offset

A scale or an offset may be in a format of its own, so Q4_K is codes with a 6-bit scale and offset for each
32, which in turn have a float16 scale for each 8. Each step is rounded to float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantir.arithmetic.scheme import Scaling, Scheme
from quantir.arithmetic.storage import numpy_dtype, storage_of

WHOLE = 0
"""In a block, all of an axis."""


@dataclass(frozen=True)
class WeightFormat:
    """Codes of `bits` bits, with parameters for each `block` of rows and columns. The last may be short.

    `storage` names the type that holds a code: `i8` or `u8` for integers, or a small float's. A code stands
    for itself, or for its entry in `table`. A `scale` or an `offset` is a float dtype or another format. With
    `divides`, the scale divides. With `flat`, blocks run through all rows as if they were one.
    """

    bits: int
    storage: str
    block: tuple[int, int] = (WHOLE, WHOLE)
    scale: WeightFormat | str | None = None
    offset: WeightFormat | str | None = None
    zero_point: bool = False
    table: tuple[float, ...] = ()
    divides: bool = False
    flat: bool = False

    @property
    def scheme(self) -> Scheme:
        scaling: Scaling = "multiply" if self.divides else "divide"
        return Scheme(self.storage, scaling=scaling, table=self.table, offset=self.offset is not None)

    def parts(self, name: str = "codes") -> Iterator[tuple[str, WeightFormat | str]]:
        """The name and the format of each tensor, such as `codes`, `scale` and the latter's `scale_scale`."""
        yield name, self
        prefix = "" if name == "codes" else f"{name}_"
        if self.zero_point:
            yield f"{prefix}zero_point", WeightFormat(self.bits, self.storage)
        for role, format_ in (("scale", self.scale), ("offset", self.offset)):
            if isinstance(format_, WeightFormat):
                yield from format_.parts(prefix + role)
            elif format_:
                yield prefix + role, format_

    @property
    def bits_per_weight(self) -> float:
        """It leaves out the parameters that a whole row or tensor shares."""
        shared = self.bits * self.zero_point + sum(
            each.bits_per_weight if isinstance(each, WeightFormat) else 8 * numpy_dtype(each).itemsize
            for each in (self.scale, self.offset)
            if each
        )
        rows, columns = self.block
        return self.bits + (shared / (rows * columns) if rows and columns else 0)

    @property
    def code_range(self) -> tuple[int, int]:
        """Of integer codes. Those of a small float are its bit patterns."""
        storage = storage_of(self.storage)
        low = -(2 ** (self.bits - 1)) if storage.signed and not storage.is_float else 0
        return low, low + 2**self.bits - 1


# Tables

E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
E8M0 = (*(2.0 ** (code - 127) for code in range(255)), float("nan"))
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
"""The 4-bit float of bitsandbytes, over its largest value."""
NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
"""Quantiles of a normal distribution."""


def _dynamic_table() -> tuple[float, ...]:
    """The levels of bitsandbytes' nested scales: 0, 1, and 2**n of each sign in the nth of seven decades."""
    sizes = [(0.1 + 0.9 * (i + 0.5) / 2**n) * 10.0 ** (n - 6) for n in range(7) for i in range(2**n)]
    return tuple(sorted([0.0, 1.0, *sizes, *(-size for size in sizes)]))


TABLES = {"IQ4": IQ4, "NF4": NF4, "FP4": FP4, "E8M0": E8M0, "DYNAMIC": _dynamic_table()}

# Formats


def _ggml(bits: int, storage: str, size: int, scale: WeightFormat | str = "float16") -> WeightFormat:
    return WeightFormat(bits, storage, (1, size), scale)


def _with_offset(format_: WeightFormat) -> WeightFormat:
    """An offset that is stored as the scale is. A K quant subtracts it, so its reader negates `dmin`."""
    return replace(format_, offset=format_.scale)


_FP8, _POWER_OF_TWO = WeightFormat(8, "e4m3fn"), WeightFormat(8, "u8", table=E8M0)
_NF4 = WeightFormat(4, "u8", (1, 64), "float32", table=NF4, flat=True)
_BNB_SCALE = WeightFormat(8, "u8", (1, 256), "float32", "float32", table=TABLES["DYNAMIC"], flat=True)
_GROUPS = WeightFormat(4, "u8", (1, 128), "float16", zero_point=True)

FORMATS: dict[str, WeightFormat] = {
    "Q4_0": _ggml(4, "i8", 32),
    "Q4_1": _with_offset(_ggml(4, "u8", 32)),
    "Q5_0": _ggml(5, "i8", 32),
    "Q5_1": _with_offset(_ggml(5, "u8", 32)),
    "Q8_0": _ggml(8, "i8", 32),
    "Q2_K": _with_offset(_ggml(2, "u8", 16, _ggml(4, "u8", 16))),
    "Q3_K": _ggml(3, "i8", 16, _ggml(6, "i8", 16)),
    "Q4_K": _with_offset(_ggml(4, "u8", 32, _ggml(6, "u8", 8))),
    "Q5_K": _with_offset(_ggml(5, "u8", 32, _ggml(6, "u8", 8))),
    "Q6_K": _ggml(6, "i8", 16, _ggml(8, "i8", 16)),
    "IQ4_NL": replace(_ggml(4, "u8", 32), table=IQ4),
    "IQ4_XS": replace(_ggml(4, "u8", 32, _ggml(6, "i8", 8)), table=IQ4),
    "GPTQ": _GROUPS,
    "AWQ": _GROUPS,
    "NF4": _NF4,
    "NF4, nested": replace(_NF4, scale=_BNB_SCALE),
    "FP4": replace(_NF4, table=FP4),
    "MXFP4": WeightFormat(4, "e2m1", (1, 32), _POWER_OF_TWO),
    "MXFP8": WeightFormat(8, "e4m3fn", (1, 32), _POWER_OF_TWO),
    "NVFP4": WeightFormat(4, "e2m1", (1, 16), replace(_FP8, scale="float32")),
    "NVFP4, compressed-tensors": WeightFormat(
        4, "e2m1", (1, 16), replace(_FP8, scale="float32", divides=True)
    ),
    "FP8": replace(_FP8, scale="float32"),
    "Block FP8": replace(_FP8, block=(128, 128), scale="float32"),
    "int4": WeightFormat(4, "i8", (1, 128), "bfloat16"),
    "int8": WeightFormat(8, "i8", (1, WHOLE), "bfloat16"),
}
"""The usual form of each. A reader replaces what a file may choose: bits, a group size, a scale's dtype."""
