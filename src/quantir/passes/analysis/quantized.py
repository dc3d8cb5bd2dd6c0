"""A float tensor as its codes and parameters, and what becomes of those when its elements are moved."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array, Scheme
from quantir.dialects import build
from quantir.dialects.base import as_value
from quantir.graph.quantization import Dequantize
from quantir.ir import builders
from quantir.ir.slices import mixed_sizes, slice_bounds
from quantir.ir.traversal import name_of, producer, terminator
from quantir.ir.types import dtype_of, element_of, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import applied_to, axes_of, filler_of, groups_of, unmoved
from quantir.passes.analysis.parameters import Parameter

Regrid = tuple[Sequence[int], Callable[[Parameter], Parameter]]
"""The block sizes after a movement, and the function that rearranges a parameter to match."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """The operands and attributes of a `dequantize`, which need not exist as an op.

    `block` is 0 just where neither parameter varies. A known zero point holds numbers, not bit patterns.
    """

    codes: ir.Value
    scale: Parameter
    zero_point: Parameter
    scheme: Scheme
    block: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(value: ir.Value) -> Quantized | None:
        """The parts of a value that a `dequantize` produces, unless that has a table or an offset."""
        op = producer(value, "quantir.dequantize")
        return (
            None if op is None or not op.scheme.is_affine else Quantized.under(op, op.input, dtype_of(value))
        )

    @staticmethod
    def under(op: ir.OpView, codes: ir.Value, dtype: np.dtype[Any]) -> Quantized:
        """`codes` with the parameters and scheme of any quantization op."""
        scheme = op.scheme
        scale, zero_point = parameters.parameter(op.scale), parameters.parameter(op.zero_point)
        if isinstance(zero_point, np.ndarray):
            zero_point = arithmetic.code_values(zero_point, scheme.storage)
        return Quantized(codes, scale, zero_point, scheme, op.block, dtype).updated()

    def updated(self, **changes: Any) -> Quantized:
        new = replace(self, **changes)
        shapes = [parameters.shape(new.scale), parameters.shape(new.zero_point)]
        varying = {axis for shape in shapes for axis, size in enumerate(shape) if size != 1}
        return replace(new, block=tuple(max(new.block[a], 1) if a in varying else 0 for a in range(new.rank)))

    def dequantize(self) -> ir.Value:
        return build(Dequantize(self.scheme, self.block, self.dtype), self.codes, self.scale, self.zero_point)

    @property
    def rank(self) -> int:
        return int(self.codes.type.rank)

    @property
    def is_per_tensor(self) -> bool:
        return not any(self.block)

    @property
    def known(self) -> tuple[Array, Array] | None:
        """The scale and zero point, if both are constants."""
        if isinstance(self.scale, np.ndarray) and isinstance(self.zero_point, np.ndarray):
            return self.scale, self.zero_point
        return None

    def code_range(self) -> tuple[int, int]:
        """The least and greatest integer code. Only a `quantize` is trusted to keep to a scheme's range."""
        storage = self.scheme.storage
        source = producer(unmoved(self.codes), "quantir.quantize")
        if source is not None and (scheme := source.scheme).storage == storage:
            return scheme.quant_min, scheme.quant_max
        return storage.min, storage.max

    def zero_code(self) -> Parameter | None:
        """The code, of rank 0, that stands for zero throughout the tensor, if there is one."""
        zero_point, storage, element = self.zero_point, self.scheme.storage, element_of(self.codes)
        if (
            isinstance(self.scale, np.ndarray)
            and not np.isfinite(arithmetic.step_size(self.scale, self.scheme)).all()
        ):
            return None
        if isinstance(zero_point, ir.Value):
            is_code = not shape_of(zero_point) and element_of(zero_point) == element and not storage.is_float
            return zero_point if is_code else None
        if zero_point.ndim or zero_point % 1 or (storage.is_float and zero_point):
            return None
        code = int(zero_point)
        return np.asarray(code).astype(dtype_of(element)) if storage.min <= code <= storage.max else None

    def moved(self, op: ir.OpView) -> Quantized | None:
        """Build the codes and parameters of a movement's result, or build nothing and return None."""
        if name_of(op) == "tensor.pad":
            return self._padded(op)
        if self.is_per_tensor:
            return self.per_tensor(applied_to(op, self.codes))
        regrid = self._regrid(op)
        return None if regrid is None else self.regridded(applied_to(op, self.codes), regrid)

    def per_tensor(self, codes: ir.Value) -> Quantized:
        """Other codes under the same per-tensor parameters."""
        regrid = (0,) * codes.type.rank, lambda p: parameters.arranged(p, (None,) * self.rank, 0)
        return self.regridded(codes, regrid)

    def regridded(self, codes: ir.Value, regrid: Regrid) -> Quantized:
        block, move = regrid
        return self.updated(
            codes=codes, scale=move(self.scale), zero_point=move(self.zero_point), block=block
        )

    def transposed(self, order: Sequence[int]) -> Quantized:
        axes = tuple(map(order.index, range(self.rank)))
        regrid = [self.block[axis] for axis in order], lambda p: parameters.arranged(p, axes, self.rank)
        return self.regridded(builders.transpose(self.codes, order), regrid)

    def _padded(self, pad: ir.OpView) -> Quantized | None:
        borders = zip(self.block, mixed_sizes(pad, "low"), mixed_sizes(pad, "high"), strict=True)
        if filler_of(pad) != 0 or any(block and (low, high) != (0, 0) for block, low, high in borders):
            return None
        if (zero := self.zero_code()) is None:
            return None
        filler, codes = builders.extract(as_value(zero)), applied_to(pad, self.codes)
        terminator(codes.owner).operands[0] = filler
        return replace(self, codes=codes)

    def _regrid(self, op: ir.OpView) -> Regrid | None:
        rank = op.results[0].type.rank
        match name_of(op):
            case "linalg.transpose" | "linalg.broadcast":
                axes = axes_of(op)
                block = [self.block[axes.index(axis)] if axis in axes else 0 for axis in range(rank)]
                return block, lambda p: parameters.arranged(p, axes, rank)
            case "tensor.extract_slice" if rank == self.rank:
                return self._sliced(op)
            case "tensor.cast":
                return self.block, lambda p: p
            case "tensor.collapse_shape":
                return self._collapsed(groups_of(op))
            case "tensor.expand_shape":
                sizes = mixed_sizes(op, "output_shape")
                return self.expansion([[sizes[axis] for axis in group] for group in groups_of(op)])
        return None

    def _sliced(self, cut: ir.OpView) -> Regrid | None:
        """A slice that starts on a block's edge takes a slice of the parameters."""
        windows = {}
        for axis, (block, offset, size, stride) in enumerate(
            zip(self.block, *slice_bounds(cut), strict=True)
        ):
            if not block:
                continue
            if not isinstance(offset, int) or not isinstance(size, int) or stride != 1 or offset % block:
                return None
            windows[axis] = offset // block, -(-size // block)

        def move(p: Parameter) -> Parameter:
            if not parameters.shape(p):
                return p
            box = [windows[axis] if parameters.varies(p, axis) else (0, 1) for axis in range(self.rank)]
            if isinstance(p, np.ndarray):
                return p[tuple(slice(start, start + count) for start, count in box)]
            return builders.extract_slice(p, *zip(*box, strict=True))

        return self.block, move

    def _collapsed(self, groups: Sequence[Sequence[int]]) -> Regrid | None:
        """Merged axes keep equal blocks if the parameters have an entry for each index of the outer ones.

        A known parameter is repeated until it has.
        """
        shape: Any = shape_of(self.codes)
        block, outer_axes, varying_groups = [], [], []
        for group in groups:
            last = max((axis for axis in group if self.block[axis]), default=None)
            if last is None:
                block.append(0)
                continue
            inner = [shape[axis] for axis in group if axis > last]
            outer = [axis for axis in group if axis < last and shape[axis] != 1]
            ragged = self.block[last] > 1 and (shape[last] is None or shape[last] % self.block[last])
            if None in inner or (outer and ragged):
                return None
            block.append(self.block[last] * math.prod(inner))
            outer_axes += outer
            varying_groups.append([*outer, last])

        def missing(p: Parameter) -> list[int]:
            used = [group for group in varying_groups if any(parameters.varies(p, axis) for axis in group)]
            coarse = [axis for axis in outer_axes if self.block[axis] > 1]
            return [
                axis for group in used for axis in group if axis in coarse or not parameters.varies(p, axis)
            ]

        for p in (self.scale, self.zero_point):
            if any(isinstance(p, ir.Value) or shape[axis] is None for axis in missing(p)):
                return None

        def move(p: Parameter) -> Parameter:
            for axis in missing(p):
                assert isinstance(p, np.ndarray)
                count = shape[axis] if axis in outer_axes else -(-shape[axis] // self.block[axis])
                step = self.block[axis] if p.shape[axis] > 1 else count
                p = p.take(np.arange(count) // step, axis)
            return parameters.collapsed(p, groups)

        return block, move

    def expansion(self, groups: Sequence[Sequence[builders.Size]]) -> Regrid | None:
        """Splitting each axis into the sizes of its group keeps blocks that cover whole inner axes."""
        block: list[int] = []
        counts: list[list[builders.Size]] = []
        for remaining, group in zip(self.block, groups, strict=True):
            blocks, entries = [], []
            for size in reversed(group):
                if remaining == 1:
                    blocks.append(1)
                    entries.append(size)
                elif not remaining or (isinstance(size, int) and size and remaining % size == 0):
                    blocks.append(0)
                    entries.append(1)
                    remaining = remaining and remaining // size
                elif isinstance(size, int) and (size % remaining == 0 or len(blocks) == len(group) - 1):
                    blocks.append(remaining)
                    entries.append(-(-size // remaining))
                    remaining = 1
                else:
                    return None
            block += reversed(blocks)
            counts.append(entries[::-1])

        def move(p: Parameter) -> Parameter:
            sizes = [
                count if parameters.varies(p, axis) else [1] * len(count) for axis, count in enumerate(counts)
            ]
            return parameters.expanded(p, sizes)

        return block, move
