"""Deciding which stages are stored, and substituting all others into their readers.

A stage is inlined if it is cheap, or if it is read in one place and no element of it would be computed twice.
Stages are visited from last to first, so that each decision knows where the stage's readers ended up. Stages
that nothing reads are dropped. A routine may be scalar code, so it takes only a few light stages.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from quantir.loops.expr import Computed, Expr, Fold, Op, Reduce
from quantir.loops.graph import Compound, Graph, Stage, Stages, Statement, TiledStage
from quantir.loops.index import Index, Var, extent, substitute
from quantir.loops.nests import Nest
from quantir.loops.node import Node, find, rewrite, walk
from quantir.loops.routines import Routine
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.accesses import accesses, is_cheap

_LONGEST_CHAIN = 48
"""How many stages deep a fused expression may get. This keeps compile time linear."""

_ROUTINE_CHAIN = 3
"""The same in a routine, for stages that are not cheap."""

_LIGHT_OPS = tuple(
    f"arith.{stem}" for stem in ("add", "sub", "mul", "cmp", "select", "and", "or", "xor", "ext")
)


class _Site(NamedTuple):
    """A place where a stage is read: in the stored stage or the routine `root`, inside `loops`."""

    root: Stage | Routine
    loops: tuple[Var, ...]
    indices: tuple[Index, ...]


def inline_stages(graph: Graph) -> Graph:
    sites: dict[Tensor, dict[_Site, int]] = defaultdict(dict)
    needed: set[Tensor] = set(graph.outputs)
    inlined: dict[Tensor, Stage] = {}
    kept: list[Statement] = []
    lookups = _lookups_in_scattered(graph)

    def read_from(stage: Stage, site: _Site, chain: int) -> None:
        values = dict(zip(stage.vars, site.indices, strict=True))
        for load, loops, _ in accesses(stage.expr):
            inner = _Site(site.root, site.loops + loops, substitute(load, values).indices)
            sites[load.tensor][inner] = max(chain, sites[load.tensor].get(inner, 0))

    for each in reversed(graph.statements):
        is_read = any(tensor in needed or sites[tensor] for tensor in each.writes)
        if each.writes and not is_read and not isinstance(each, Compound):  # Its sizes may be used.
            continue
        if isinstance(each, Routine):
            for load in find(Load, *each.expressions):
                sites[load.tensor][_Site(each, (), load.indices)] = 0
        elif not isinstance(each, Stage):
            needed.update(each.reads)
        elif each.tensor not in needed and each not in lookups and _should_inline(each, sites[each.tensor]):
            inlined[each.tensor] = each
            for site, chain in sites[each.tensor].items():
                read_from(each, site, chain + 1)
            continue
        else:
            read_from(each, _Site(each, each.vars, each[each.vars].indices), 0)
        if isinstance(each, TiledStage):
            needed.update(tensor for contraction in each.contractions for tensor in contraction.reads)
        kept.append(each)

    return graph.with_statements(_expanded(each, inlined) for each in reversed(kept))


def _lookups_in_scattered(graph: Graph) -> set[Stage]:
    """The gathers from a tensor that is scattered into. Inlined, they might keep its old value alive."""

    def viewed(tensor: Tensor) -> Tensor:
        while (stage := graph.stages.get(tensor)) and isinstance(stage.expr, Load) and is_cheap(stage):
            tensor = stage.expr.tensor
        return tensor

    firsts = (each.body[0] for each in graph.statements if isinstance(each, Routine))
    targets = {viewed(x.expr.tensor) for x in firsts if isinstance(x, Nest) and isinstance(x.expr, Load)}
    readers = (x for x in graph.stages.values() if targets and not targets.isdisjoint(map(viewed, x.reads)))
    return {stage for stage in readers if find(Computed, stage.expr)}


def _expanded(statement: Statement, inlined: Stages) -> Statement:
    if isinstance(statement, Routine):
        return statement.map(partial(expand, inlined=inlined))
    return (
        replace(statement, expr=expand(statement.expr, inlined))
        if isinstance(statement, Stage)
        else statement
    )


def _should_inline(stage: Stage, sites: dict[_Site, int]) -> bool:
    if stage.stored or isinstance(stage, TiledStage) or max(sites.values()) >= _LONGEST_CHAIN:
        return False
    if is_cheap(stage):
        return True
    site, *others = sites
    if isinstance(site.root, Routine):
        return not others and sites[site] < _ROUTINE_CHAIN and _is_light(stage)
    used = frozenset[Var]().union(*(position.vars for position in site.indices))
    broadcast = extent(var for var in site.loops if var not in used).estimate() > 1
    return (
        not others and not broadcast and extent(site.loops).estimate() <= 1.25 * stage.tensor.size.estimate()
    )


def _is_light(stage: Stage) -> bool:
    """Whether even scalar code computes an element of `stage` in about the time of storing and loading it."""
    ops = [op.name for op in find(Op, stage.expr)]
    is_indirect = any(isinstance(node, Reduce | Fold | Computed) for node in walk(stage.expr))
    return not is_indirect and len(ops) <= 2 and all(name.startswith(_LIGHT_OPS) for name in ops)


def expand(expr: Expr, inlined: Stages) -> Expr:
    """`expr` with each load from one of the `inlined` stages replaced by what that stage computes."""
    done: dict[Node, Node] = {}
    return rewrite(expr, partial(_expand_load, inlined, done), done)


def _expand_load(inlined: Stages, done: dict[Node, Node], node: Node) -> Expr | None:
    if isinstance(node, Load) and node.tensor in inlined:
        return rewrite(inlined[node.tensor].at(node.indices), partial(_expand_load, inlined, done), done)
    return None
