"""The product of two matrices of signed bytes, shaped for the instructions of each target.

Operands are padded with zeros to whole tiles. A dynamic size is split into a dynamic number of fixed tiles,
since IREE uses matrix instructions only along axes whose size it knows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, llvm

from quantir.backends.gpu.scalars import KEEP_SIGN_EXTENSION
from quantir.backends.gpu.targets import GpuTarget
from quantir.dialects.attributes import encode
from quantir.ir import builders
from quantir.ir.builders import Size
from quantir.ir.constants import constant, value_of
from quantir.ir.scalars import add, convert, multiply, shift_left
from quantir.ir.types import element_of, shape_of
from quantir.passes.analysis.movement import contents
from quantir.passes.analysis.parameters import runs
from quantir.passes.lowering import CONTRACTION

TILE = 32
"""A multiple of the rows, columns and K of every target's matrix instruction."""

_UNSATURATED_K = (1 << 17) - 1
"""Vulkan's packed dot product saturates, which a sum of this many products cannot reach."""

EXACT_K = 1024
"""A product of bytes is at most 2^14, so this many sum to at most 2^24, within which float32 is exact."""

MultiplyAccumulate = Callable[[ir.Value, ir.Value, ir.Value], ir.Value]


def _tiles(size: Size, tile: int) -> Size:
    return builders.affine_size(size, 1, tile - 1, tile)


def _whole_tiles(size: Size) -> list[Size]:
    return [tiles * TILE] if isinstance(tiles := _tiles(size, TILE), int) else [tiles, TILE]


def _padded(matrix: ir.Value, k: Size, rows: Size | None = None) -> ir.Value:
    *batch, _, _ = sizes = builders.sizes(matrix)
    if sizes[-1] == k and (rows is None or rows == sizes[-2]):
        return matrix
    if (weight := value_of(matrix)) is not None and isinstance(k, int) and isinstance(rows, int | None):
        spare = [(0, (rows or weight.shape[-2]) - weight.shape[-2]), (0, k - weight.shape[-1])]
        return constant(np.pad(weight, [(0, 0)] * len(batch) + spare))
    zeros = builders.filled(
        [*batch, sizes[-2] if rows is None else rows, k], builders.scalar(0, element_of(matrix))
    )
    return builders.insert_slice(matrix, zeros, [0] * len(sizes))


def _tiled(matrix: ir.Value, k: Sequence[Size]) -> tuple[ir.Value, int]:
    """[batch, rows, k] padded and split for matrix instructions, and how many axes its rows now take."""
    *batch, rows, _ = builders.sizes(matrix)
    split = _whole_tiles(rows)
    padded = _padded(matrix, builders.product(k), builders.product(split))
    return builders.expand(padded, [*([size] for size in batch), split, k]), len(split)


def _contract(
    operands: Sequence[tuple[ir.Value, int]],
    batch: int,
    chunks: int,
    accumulator: ir.Type,
    step: MultiplyAccumulate,
) -> ir.Value:
    """From operands of [batch, own axes, chunks, summed axes] to [batch, chunks, rows, columns]."""
    (lhs, rows), (rhs, columns) = operands
    left, right = builders.sizes(lhs), builders.sizes(rhs)
    kept = batch + rows
    shape = [*left[:batch], *left[kept : kept + chunks], *left[batch:kept], *right[batch : batch + columns]]
    loops = builders.loops(len(shape) + len(left) - kept - chunks)
    outer, chunk = loops[:batch], loops[batch : batch + chunks]
    own, summed = loops[batch + chunks : len(shape)], loops[len(shape) :]
    inputs = [(lhs, [*outer, *own[:rows], *chunk, *summed]), (rhs, [*outer, *own[rows:], *chunk, *summed])]
    total = builders.reduced(inputs, shape, builders.scalar(0, accumulator), step, len(summed))
    total.owner.attributes[CONTRACTION] = encode({"op": "matmul", "why": ""})
    return total


def _multiply_add(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return add(total, multiply(convert(a, total.type), convert(b, total.type)))


def integer_sums(terms: ir.Value, indices: Sequence[ir.AffineExpr], shape: Sequence[Size]) -> ir.Value:
    """Add up `terms[indices]` in `i32`. The first loops run over `shape`, and the others are summed."""
    zero, count = builders.scalar(0, ir.IntegerType.get_signless(32)), len(indices) - len(shape)
    return builders.reduced(
        [(terms, indices)], shape, zero, lambda x, total: add(total, convert(x, total.type)), count
    )


def _untiled(result: ir.Value, operands: Sequence[tuple[ir.Value, int]], shape: Sequence[Size]) -> ir.Value:
    batch, (_, rows), _ = len(shape) - 2, *operands
    groups = runs([*range(batch + 1), batch + rows], result.type.rank)
    return builders.extract_slice(builders.collapse(result, groups), [0] * len(shape), shape)


def _on_int8_units(lhs: ir.Value, rhs: ir.Value, shape: Sequence[Size]) -> ir.Value:
    k = _whole_tiles(builders.sizes(lhs)[-1])
    operands = [_tiled(lhs, k), _tiled(rhs, k)]
    result = _contract(operands, len(shape) - 2, 0, ir.IntegerType.get_signless(32), _multiply_add)
    return _untiled(result, operands, shape)


def _in_float16(codes: ir.Value) -> ir.Value:
    if (weight := value_of(codes)) is not None:
        return constant(weight.astype(np.float16))
    return builders.elementwise([codes], ir.F16Type.get(), lambda x: convert(x, ir.F16Type.get()))


def _on_float16_units(lhs: ir.Value, rhs: ir.Value, shape: Sequence[Size], k: int) -> ir.Value:
    """Bytes are exact in float16, and each chunk's sum in float32. The chunks are added as integers."""
    chunks, batch, i32 = _tiles(k, EXACT_K), len(shape) - 2, ir.IntegerType.get_signless(32)
    split = [_tiles(k, chunks * TILE) * TILE] if chunks == 1 else [chunks, _tiles(k, chunks * TILE) * TILE]
    operands = [(_in_float16(value), axes) for value, axes in (_tiled(lhs, split), _tiled(rhs, split))]
    sums = _contract(operands, batch, len(split) - 1, ir.F32Type.get(), _multiply_add)
    if chunks == 1:
        return _untiled(builders.elementwise([sums], i32, lambda x: convert(x, i32)), operands, shape)
    *outer, chunk = builders.loops(sums.type.rank)
    sizes = builders.sizes(sums)
    total = integer_sums(sums, [*outer[:batch], chunk, *outer[batch:]], [*sizes[:batch], *sizes[batch + 1 :]])
    return _untiled(total, operands, shape)


def _words(matrix: ir.Value) -> ir.Value:
    """Each four bytes along K as one `i32`, the first in its low bits."""
    *leading, k = builders.sizes(matrix)
    words, i32 = _tiles(k, 4), ir.IntegerType.get_signless(32)
    padded = _padded(matrix, builders.affine_size(words, 4))
    if (weight := value_of(padded)) is not None:
        return constant(np.ascontiguousarray(weight).view("<i4"))
    split = builders.expand(padded, [*([size] for size in leading), [words, 4]])
    loops = builders.loops(matrix.type.rank)

    def join(*lanes: ir.Value) -> ir.Value:
        word = convert(lanes[0], i32, signed=False)
        for lane in (1, 2, 3):
            word = arith.ori(word, shift_left(convert(lanes[lane], i32, signed=False), 8 * lane))
        return word

    return builders.mapped([(split, [*loops, lane]) for lane in range(4)], [*leading, words], i32, join)


def dp4a(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """IREE has no other way to this instruction."""
    return llvm.inline_asm(total.type, [a, b, total], "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r")


def multiply_matrices(lhs: ir.Value, rhs: ir.Value, target: GpuTarget) -> tuple[ir.Value, str]:
    """`lhs @ rhs.T` in `i32`, with or without a batch axis, and the name of the kernel."""
    lhs, rhs = (side if (weight := contents(side)) is None else constant(weight) for side in (lhs, rhs))
    shape, i32 = [*builders.sizes(lhs)[:-1], builders.sizes(rhs)[-2]], ir.IntegerType.get_signless(32)
    batch, (*_, rows, k) = len(shape) - 2, shape_of(lhs)
    if target.matrix_unit == "int8":
        return _on_int8_units(lhs, rhs, shape), "int8 matrix cores"
    # With few rows the time goes to reading the weights, which float16 would double.
    if target.matrix_unit == "float16" and k is not None and (rows is None or rows >= TILE // 2):
        return _on_float16_units(lhs, rhs, shape, k), "mma.sync, exact in float16"
    if target.dp4a:
        return _contract([(_words(lhs), 1), (_words(rhs), 1)], batch, 0, i32, dp4a), "dp4a"
    result = _contract([(lhs, 1), (rhs, 1)], batch, 0, i32, _multiply_add)
    if target.backend == "vulkan" and k is not None and k <= _UNSATURATED_K:
        result.owner.attributes[KEEP_SIGN_EXTENSION] = ir.UnitAttr.get()
    return result, "int8 matmul"
