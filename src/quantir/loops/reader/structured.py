"""Reading `linalg.generic`: one stage for each result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch_mlir import ir

from quantir.loops.combiners import COMBINERS
from quantir.loops.expr import Carried, Const, Expr, Fold, Op, Reduce, at_least, equal, value_of
from quantir.loops.graph import Origin, Stage, UnrolledStage
from quantir.loops.index import ONE, Index, Var, extent, index
from quantir.loops.node import find
from quantir.loops.reader.scalars import read_affine
from quantir.loops.reader.state import OpReader, Reader
from quantir.loops.tensors import Tensor


def reduction(
    over: Sequence[Var], carried: list[Carried], initial: list[Expr], updates: list[Expr]
) -> list[Expr]:
    """What a loop nest's carried values end as: reorderable reductions, where they are that simple."""
    loops = tuple(var for var in over if var.size is not ONE)
    results: list[Expr] = []
    for position, (own, update) in enumerate(zip(carried, updates, strict=True)):
        terms = [term for term in update.operands if term is not own] if isinstance(update, Op) else []
        simple = len(terms) == 1 and not any(value in carried for value in find(Carried, *terms))
        if isinstance(update, Op) and update.name in COMBINERS and simple:
            results.append(Reduce(update.name, loops, terms[0], initial[position]))
        else:
            states = list(zip(carried, initial, updates, strict=True))
            results.append(Fold(loops, *zip(states.pop(position), *states, strict=True)))
    return results


def _loops(reader: Reader, maps: Sequence[ir.AffineMap], operands: Sequence[Tensor | Expr]) -> list[Var]:
    """Linalg takes each loop's size from the operand dimensions that it indexes directly."""
    sizes: dict[int, list[Index]] = {}
    for affine_map, operand in zip(maps, operands, strict=True):
        for result, size in zip(affine_map.results, getattr(operand, "shape", ()), strict=True):
            if isinstance(result, ir.AffineDimExpr):
                sizes.setdefault(result.position, []).append(size)
    loops = []
    for _, candidates in sorted(sizes.items()):
        chosen = min(candidates, key=lambda size: (size.static is None, len(size.parts)))
        for size in candidates:
            reader.check(equal(size, chosen), "its operands differ in size for inputs of these shapes.")
        loops.append(Var(chosen))
    return loops


def _access(reader: Reader, operand: Tensor | Expr, affine_map: ir.AffineMap, loops: Sequence[Var]) -> Expr:
    if isinstance(operand, Expr):
        return operand
    indices = [read_affine(result, [index(var) for var in loops]) for result in affine_map.results]
    for result, position, size in zip(affine_map.results, indices, operand.shape, strict=True):
        if not isinstance(result, ir.AffineDimExpr) and size.static is None and position.bounds:
            fits = at_least(0, extent(loops)) | at_least(size - 1, position.bounds[1])
            reader.check(fits, "its window does not fit inputs of these shapes.")
    stage = reader.stages.get(operand)
    return stage.expr if stage and isinstance(stage.expr, Const) else operand[indices]


def _generic(reader: Reader, op: ir.OpView) -> list[Tensor]:
    maps, operands = [item.value for item in op.attributes["indexing_maps"]], reader.all(op.operands)
    loops = _loops(reader, maps, operands)
    elements = [_access(reader, *pair, loops) for pair in zip(operands, maps, strict=True)]
    count = len(op.inputs)
    axes = [[_output_axis(reader, result, loops) for result in written.results] for written in maps[count:]]
    over = [var for var in loops if var not in axes[0] and var.size is not ONE]
    carried = [Carried(initial.dtype) for initial in elements[count:]]
    with reader.inside([index(var) for var in loops]):
        values = reader.read_block(
            op.regions[0].blocks[0], [*elements[:count], *carried] if over else elements
        )
    if over:
        values = reduction(over, carried, elements[count:], values)
    stages = [Stage.of(variables, value, reader.node) for variables, value in zip(axes, values, strict=True)]
    if "quantir.contraction" in op.attributes:
        hint = op.attributes["quantir.contraction"]
        origin = Origin(hint["op"].value, hint["why"].value if "why" in hint else "")
        stages[0] = dataclasses.replace(stages[0], origin=origin)
    if "quantir.unrolled" in op.attributes:
        unrolled = tuple(loops[position] for position in op.attributes["quantir.unrolled"])
        stages[0] = UnrolledStage.of(axes[0], values[0], reader.node, stored=True, unrolled=unrolled)
    return [reader.add(stage) for stage in stages]


def _output_axis(reader: Reader, result: ir.AffineExpr, loops: Sequence[Var]) -> Var:
    if isinstance(result, ir.AffineDimExpr):
        position: int = result.position
        return loops[position]
    if isinstance(result, ir.AffineConstantExpr) and result.value == 0:
        return Var(1)
    raise reader.unsupported("a linalg op whose result map is not a permutation")


READERS: dict[str, OpReader] = {
    "linalg.generic": _generic,
    "linalg.index": lambda reader, op: value_of(reader.loop_indices[op.attributes["dim"].value]),
}
