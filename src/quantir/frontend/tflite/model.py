"""A TFLite model as plain records, whose numbers are known to be in range."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError
from quantir.graph import DType


@dataclass(frozen=True)
class Affine:
    """How the codes of a tensor stand for `scale * (code - zero_point)`."""

    dtype: DType
    scale: np.floating[Any]
    zero_point: int

    @property
    def bounds(self) -> tuple[int, int]:
        return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` has the sizes that the converter saw, and `signature` has -1 for those that may change.

    A quantized tensor has one scale and zero point, or one for each index of `axis`. A constant has `read`.
    `refusal` says why the tensor cannot be used, which is an error only for an op that does.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    scales: Array
    zero_points: Array
    axis: int
    read: Callable[[], Array] | None
    is_variable: bool
    refusal: str

    @property
    def is_quantized(self) -> bool:
        return self.scales.size > 0 and self.dtype in (np.int8, np.uint8, np.int16)

    def parameters(self, axis: int | None = None) -> tuple[Array, Array]:
        """The scales and zero points: of rank 0, or vectors if they vary along `axis`, as only they may."""
        scales, zero_points, subject = self.scales, self.zero_points, f"the tensor {self.name!r}"
        if not scales.size or self.dtype.kind not in "iu":
            raise InvalidModelError(f"{subject} is {self.dtype.name} with no scale, but must be quantized")
        if scales.size > 1 and self.axis != axis:
            wanted = "one scale" if axis is None else f"one scale, or scales along axis {axis}"
            raise InvalidModelError(f"{subject} has scales along axis {self.axis}, but must have {wanted}")
        if scales.size > 1 and self.shape[self.axis :][:1] != scales.shape:
            raise InvalidModelError(f"{subject} has {scales.size} scales for the shape {list(self.shape)}")
        if not (np.isfinite(scales) & (scales >= 0)).all():
            raise InvalidModelError(f"{subject} has a scale that is negative or not finite")
        if (zero_points.astype(self.dtype) != zero_points).any():
            raise InvalidModelError(f"{subject} has a zero point that is not an {self.dtype.name}")
        shape = scales.shape if scales.size > 1 else ()
        return scales.reshape(shape), np.resize(zero_points, shape).astype(self.dtype)

    @property
    def affine(self) -> Affine:
        scale, zero_point = self.parameters()
        if scale == 0:
            raise InvalidModelError(f"the tensor {self.name!r} has a scale of 0")
        return Affine(self.dtype, np.float32(scale), int(zero_point))


@dataclass(frozen=True)
class Operator:
    """`type` is a builtin's name in the schema, or a custom op's own. An input that is left out is None.

    `defaults` names the `options` that have the schema's default value, and so need no converter's notice.
    """

    type: str
    name: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any]
    defaults: Sequence[str]
    custom_options: bytes


@dataclass(frozen=True)
class Subgraph:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]


@dataclass(frozen=True)
class Model:
    """The first subgraph is the one that a call runs. The names are those of its inputs and outputs."""

    subgraphs: Sequence[Subgraph]
    input_names: Sequence[str]
    output_names: Sequence[str]
