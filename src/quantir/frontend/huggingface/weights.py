"""A weight that is held as the tensors of its format, and is widened by ops that compile."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import nn

from quantir.arithmetic.formats import WeightFormat
from quantir.frontend.narrow_ops import dequantize


class NarrowWeight(nn.Module):
    """Codes with a scale for each block of them, or plain floats. A code fills a byte until it is compiled.

    Without a `format`, the codes are int8 or fp8, and each axis of `scale` and `zero_point` divides theirs.
    With one, `zero_point` may be its offset, and either parameter may be a `NarrowWeight`.
    """

    codes: torch.Tensor
    scale: torch.Tensor | NarrowWeight | None
    zero_point: torch.Tensor | NarrowWeight | None
    format: WeightFormat | None = None

    def __init__(
        self,
        codes: torch.Tensor,
        scale: torch.Tensor | NarrowWeight | None = None,
        zero_point: torch.Tensor | NarrowWeight | None = None,
        bits: int = 8,
        format: WeightFormat | None = None,
    ) -> None:
        super().__init__()
        for name, part in (("codes", codes), ("scale", scale), ("zero_point", zero_point)):
            if isinstance(part, NarrowWeight):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)
        self.bits, self.format = bits, format

    @classmethod
    def of(cls, format: WeightFormat, parts: Mapping[str, torch.Tensor], name: str = "codes") -> NarrowWeight:
        """`parts` has a matrix for each name in `format.parts()`. One of a single element may have rank 0."""
        prefix = "" if name == "codes" else f"{name}_"

        def parameter(role: str, stored: WeightFormat | str | None) -> torch.Tensor | NarrowWeight | None:
            if isinstance(stored, WeightFormat):
                return cls.of(stored, parts, prefix + role)
            return parts[prefix + role].contiguous() if stored else None

        zero_point = parameter("zero_point", format.storage) if format.zero_point else None
        shift = parameter("offset", format.offset) if zero_point is None else zero_point
        return cls(parts[name].contiguous(), parameter("scale", format.scale), shift, format.bits, format)

    def forward(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The weight in float32, or only the `rows` that an embedding looks up."""
        format_ = self.format
        if format_ and format_.flat and rows is not None:
            return F.embedding(rows, self())
        codes = self.codes if rows is None else F.embedding(rows, self.codes)
        scale, shift = (self._parameter(part, rows) for part in (self.scale, self.zero_point))
        if format_ is None:
            return codes.float() if scale is None else dequantize(codes, scale.float(), shift)

        block = [*format_.block] if rows is None else [*[1] * rows.dim(), format_.block[1]]
        if format_.flat:
            codes = codes.reshape(1, -1)
            scale, shift = (x if x is None else x.reshape(1, -1) for x in (scale, shift))
        scale = torch.ones(()) if scale is None else scale.float()
        table, has_offset = list(format_.table) or None, format_.offset is not None
        values: torch.Tensor = dequantize(
            codes, scale, shift, block, format_.storage, table, has_offset, format_.divides
        )
        return values.reshape(self.codes.shape) if format_.flat else values

    def _parameter(
        self, part: torch.Tensor | NarrowWeight | None, rows: torch.Tensor | None
    ) -> torch.Tensor | None:
        if isinstance(part, NarrowWeight):
            return part.forward(None if rows is None else self._rows_of(part.codes, rows))
        if part is None or rows is None or part.dim() == 0:
            return part
        return F.embedding(self._rows_of(part, rows), part)

    def _rows_of(self, parameter: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        sharing = (self.format and self.format.block[0]) or len(self.codes) // len(parameter)
        return rows if sharing == 1 else rows // sharing

    def extra_repr(self) -> str:
        storage = self.codes.dtype if self.codes.is_floating_point() else f"{self.bits}-bit codes"
        return f"{list(self.codes.shape)}, {storage}"
