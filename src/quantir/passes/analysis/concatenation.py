"""The codes and parameters of a concatenation of quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Scheme
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import applied_to
from quantir.passes.analysis.quantized import Quantized


def concatenated(op: ir.OpView, pieces: Sequence[Quantized], *, merge_parameters: bool) -> Quantized | None:
    """Build the result of the `tensor.concat` on codes, or build nothing and return None.

    With `merge_parameters`, pieces whose known parameters differ get one entry for each index of the axis.
    """
    first, axis = pieces[0], op.attributes["dim"].value
    if len({(_decoding(piece.scheme), piece.dtype) for piece in pieces}) > 1:
        return None
    shared = not first.block[axis] and all(
        piece.block == first.block
        and parameters.same(piece.scale, first.scale)
        and parameters.same(piece.zero_point, first.zero_point)
        for piece in pieces
    )
    joined = first if shared else _merged(pieces, axis) if merge_parameters else None
    if joined is None:
        return None
    return joined.updated(codes=applied_to(op, *(piece.codes for piece in pieces)))


def _decoding(scheme: Scheme) -> tuple[object, ...]:
    """The part of a scheme that dequantizing depends on."""
    return scheme.storage, scheme.scaling == "multiply", scheme.qmax, scheme.precision


def _merged(pieces: Sequence[Quantized], axis: int) -> Quantized | None:
    blocks = {(*piece.block[:axis], 1, *piece.block[axis + 1 :]) for piece in pieces}
    if len(blocks) != 1 or any(piece.block[axis] > 1 for piece in pieces):
        return None
    (block,) = blocks
    scales, zero_points = [], []
    for piece in pieces:
        counts = [-(-size // b) if b else 1 for size, b in zip(piece.codes.type.shape, block, strict=True)]
        if piece.known is None or min(counts) < 0:
            return None
        scales.append(np.broadcast_to(piece.known[0], counts))
        zero_points.append(np.broadcast_to(piece.known[1], counts))
    scale, zero_point = np.concatenate(scales, axis), np.concatenate(zero_points, axis)
    if zero_point.dtype.kind in "iu":
        zero_point = zero_point.astype(np.int64)  # One as wide as the codes would be read with their sign.
    return replace(pieces[0], scale=scale, zero_point=zero_point, block=block)
