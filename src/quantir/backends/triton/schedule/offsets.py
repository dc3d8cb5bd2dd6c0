"""Storing unsigned codes once, as the signed bytes that matrix instructions take.

    t = codes                                s = codes + 128
    s = t + 128          (wrapping)    ->
    y = f(t)                                 y = f(s - 128)

Where only a contraction reads the codes, inlining has done this already. A residual connection reads them
too.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from quantir.loops.expr import I8, Const, Expr, Op
from quantir.loops.graph import Graph, Statement
from quantir.loops.nests import Nest, TiledNest
from quantir.loops.node import Node, rewrite
from quantir.loops.tensors import Load, Tensor

_Shifted = dict[Tensor, tuple[Tensor, Const]]
"""For a tensor of codes, its copy and what is added to each code there."""


def store_shifted(graph: Graph) -> Graph:
    own = {tensor for each in graph.statements if _nest_of(each) for tensor in each.writes}
    pinned = {*graph.outputs, *(tensor for each in graph.statements for tensor in _read_as_stored(each))}
    shifted: _Shifted = {}
    kept = []
    for statement in graph.statements:
        match statement:
            case Nest(
                place=place, expr=Op(name="arith.addi", operands=(Load() as codes, Const() as shift))
            ) if (
                codes.dtype == I8
                and (codes.indices, codes.tensor.size) == (place.indices, place.tensor.size)
                and codes.tensor in own
                and codes.tensor not in pinned
                and place.tensor not in graph.outputs
            ):
                shifted[codes.tensor] = place.tensor, shift
                pinned |= {codes.tensor, place.tensor}
            case _:
                kept.append(statement)
    return graph.with_statements(_with_shifts(each, shifted) for each in kept) if shifted else graph


def _nest_of(statement: Statement) -> Nest | None:
    nest = statement.epilogue if isinstance(statement, TiledNest) else statement
    return nest if isinstance(nest, Nest) else None


def _read_as_stored(statement: Statement) -> list[Tensor]:
    """Only a nest's loads can be rewritten."""
    if isinstance(statement, TiledNest):
        return [tensor for each in statement.contractions for tensor in each.reads]
    return [] if isinstance(statement, Nest) else statement.reads


def _with_shifts(statement: Statement, shifted: _Shifted) -> Statement:
    if not (nest := _nest_of(statement)):
        return statement
    nest = replace(nest, expr=rewrite(nest.expr, partial(_unshifted, shifted)))
    if nest.place.tensor in shifted:
        copy, shift = shifted[nest.place.tensor]
        nest = replace(nest, place=copy[nest.place.indices], expr=nest.expr + shift)
    return replace(statement, epilogue=nest) if isinstance(statement, TiledNest) else nest


def _unshifted(shifted: _Shifted, node: Node) -> Expr | None:
    if not isinstance(node, Load) or node.tensor not in shifted:
        return None
    copy, shift = shifted[node.tensor]
    return copy[[rewrite(position, partial(_unshifted, shifted)) for position in node.indices]] - shift
