"""How one framework rounds and scales, written down so that no rewrite changes a result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import numpy as np

from quantir.arithmetic.storage import Storage, storage_of
from quantir.errors import InvalidModelError

Scaling = Literal["divide", "reciprocal", "multiply", "abs_max"]
Rounding = Literal["half_even", "half_away"]
NanRule = Literal["min", "zero"]
Precision = Literal["float32", "float16", "bfloat16", "float64"]

_TABLE_LENGTHS = [2**bits for bits in range(1, 9)]
_NAN = math.nan  # One object, so that tables which hold it are equal.


@dataclass(frozen=True, init=False)
class Scheme:
    """The arithmetic of a quantize, dequantize or fake-quantize op.

    Quantizing is `clamp(round(scaled(x)) + zero_point, quant_min, quant_max)`, and dequantizing is
    `unscaled(q - zero_point)`. With a scale `s`:

    | `scaling`    | scaled(x)               | unscaled(q)       | Used by                  |
    |--------------|-------------------------|-------------------|--------------------------|
    | `divide`     | `x / s`                 | `q * s`           | ONNX, float8 inference   |
    | `reciprocal` | `x * (1 / s)`           | `q * s`           | PyTorch                  |
    | `multiply`   | `x * s`                 | `q / s`           | float8 training          |
    | `abs_max`    | `(qmax * (1 / s)) * x`  | `(q * s) / qmax`  | Paddle                   |

    Each step is rounded to `precision`. The reciprocal of a float64 scale is taken in float64 first, as
    `quantized_decomposed` does. `abs_max` adds 1e-6 to a scale of at most 1e-30 before inverting it.

    `zero_point_first` adds the zero point before rounding, as PyTorch does with a float one. With `fused`
    too, that sum and the product before it are rounded only once, as in `torch.quantize_per_tensor`. `nan`
    names the code that NaN gets in a storage type that has no NaN: `quant_min` or 0.

    A float storage type always adds the zero point first and rounds ties to even. With `saturate` it clamps
    to [quant_min, quant_max]; without, it overflows to infinity, or to NaN if it has no infinity.

    Two fields are for `dequantize` alone. With a `table`, an unsigned code stands for that entry, in float32.
    The table's length is a power of two, and higher bits of the code are ignored. With `offset`, the
    third operand is no zero point, but a float that is added last: `unscaled(q) + offset`. Scales that are
    themselves quantized are the result of another `dequantize`.
    """

    storage: Storage
    quant_min: int
    quant_max: int
    scaling: Scaling
    rounding: Rounding
    zero_point_first: bool
    saturate: bool
    nan: NanRule
    qmax: int
    precision: Precision
    fused: bool
    table: tuple[float, ...] = ()
    offset: bool = False

    def __init__(
        self,
        storage: Storage | str,
        quant_min: int | None = None,
        quant_max: int | None = None,
        scaling: Scaling = "divide",
        rounding: Rounding = "half_even",
        zero_point_first: bool = False,
        saturate: bool = True,
        nan: NanRule = "min",
        qmax: int = 1,
        precision: Precision = "float32",
        fused: bool = False,
        table: Sequence[float] = (),
        offset: bool = False,
    ) -> None:
        storage = storage if isinstance(storage, Storage) else storage_of(storage)
        low = storage.min if quant_min is None else int(quant_min)
        high = storage.max if quant_max is None else int(quant_max)
        values = (storage, low, high, scaling, rounding, zero_point_first, saturate, nan, qmax, precision)
        entries = tuple(_NAN if math.isnan(x) else x for x in np.asarray(table, np.float32).tolist())
        for field, value in zip(fields(self), (*values, fused, entries, offset), strict=True):
            object.__setattr__(self, field.name, value)
        self._check()

    def _check(self) -> None:
        for name, kind in (
            ("scaling", Scaling),
            ("rounding", Rounding),
            ("nan", NanRule),
            ("precision", Precision),
        ):
            if getattr(self, name) not in get_args(kind):
                raise InvalidModelError(
                    f"{name} is {getattr(self, name)!r}, not one of {', '.join(get_args(kind))}"
                )
        if self.quant_min > self.quant_max:
            raise InvalidModelError(f"quant_min {self.quant_min} is above quant_max {self.quant_max}")
        if self.quant_min < self.storage.min or self.quant_max > self.storage.max:
            raise InvalidModelError(
                f"the range [{self.quant_min}, {self.quant_max}] does not fit in {self.storage.dtype}"
            )
        if self.qmax < 1 or (self.qmax != 1 and self.scaling != "abs_max"):
            raise InvalidModelError("qmax must be positive, and belongs to abs_max scaling only")
        if self.fused and (
            not self.zero_point_first or self.scaling == "divide" or self.precision != "float32"
        ):
            raise InvalidModelError("fused needs zero_point_first, and a multiplication in float32")
        if self.table and (self.storage.signed or len(self.table) not in _TABLE_LENGTHS):
            raise InvalidModelError("a table needs unsigned codes, and 2, 4, 8 and so on up to 256 entries")

    @property
    def is_affine(self) -> bool:
        """Whether a value is a scale times its code less a zero point, as integer arithmetic needs."""
        return not self.table and not self.offset

    @property
    def clamps(self) -> bool:
        """Whether values beyond the range land on its ends. Only a type with a NaN can do otherwise."""
        return self.saturate or self.storage.format is None or self.storage.format.nan is None

    def overrides(self) -> dict[str, Any]:
        """The fields that differ from the storage type's defaults: `Scheme(**overrides)` is this scheme."""
        default = Scheme(self.storage)
        changed = {f.name: getattr(self, f.name) for f in fields(self)}
        return {"storage": self.storage.name} | {k: v for k, v in changed.items() if v != getattr(default, k)}
