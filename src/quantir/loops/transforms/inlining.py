"""Deciding which stages are stored, and substituting all others into their readers.

A stage is inlined if it is cheap, or if it is read in one place and no element of it would be computed twice.
Stages are visited from last to first, so that each decision knows where the stage's readers ended up. Stages
that nothing reads are dropped.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from quantir.loops.expr import Expr
from quantir.loops.graph import Graph, Stage, Statement
from quantir.loops.index import Index, Var, extent, substitute
from quantir.loops.node import Node, rewrite
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.accesses import accesses, is_cheap, operands

_LONGEST_CHAIN = 48
"""How many stages deep a fused expression may get. This keeps compile time linear."""


class _Site(NamedTuple):
    """A place where a stage is read: in the stored stage `root`, inside `loops`."""

    root: Stage
    loops: tuple[Var, ...]
    indices: tuple[Index, ...]


def inline_stages(graph: Graph) -> None:
    sites: dict[Tensor, dict[_Site, int]] = defaultdict(dict)
    needed: set[Tensor] = set(graph.outputs)
    inlined: set[Tensor] = set()
    kept: list[Statement] = []

    def read_from(stage: Stage, site: _Site, chain: int) -> None:
        values = dict(zip(stage.vars, site.indices, strict=True))
        for load, loops, _ in accesses(stage.expr):
            inner = _Site(site.root, site.loops + loops, substitute(load, values).indices)
            sites[load.tensor][inner] = max(chain, sites[load.tensor].get(inner, 0))

    for step in reversed(graph.statements):
        if isinstance(step, Tensor) and step not in needed and not sites[step]:
            continue
        if isinstance(step, Stage) and step not in needed and _should_inline(step, sites[step]):
            inlined.add(step)
            for site, chain in sites[step].items():
                read_from(step, site, chain + 1)
            continue
        kept.append(step)
        needed.update(operands(step))
        if isinstance(step, Stage):
            read_from(step, _Site(step, step.vars, step[step.vars].indices), 0)

    graph.statements = kept[::-1]
    for step in graph.statements:
        if isinstance(step, Stage):
            step.expr = expand(step.expr, inlined)


def _should_inline(stage: Stage, sites: dict[_Site, int]) -> bool:
    if stage.stored or max(sites.values()) >= _LONGEST_CHAIN:
        return False
    if is_cheap(stage):
        return True
    site, *others = sites
    used = frozenset[Var]().union(*(position.vars for position in site.indices))
    broadcast = extent(var for var in site.loops if var not in used).estimate() > 1
    return not others and not broadcast and extent(site.loops).estimate() <= 1.25 * stage.size.estimate()


def expand(expr: Expr, inlined: Container[Tensor]) -> Expr:
    """`expr` with each load from one of the `inlined` stages replaced by what that stage computes."""
    done: dict[Node, Expr] = {}

    def rule(node: Node) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.tensor, Stage) and node.tensor in inlined:
            if node not in done:
                done[node] = rewrite(node.tensor.at(node.indices), rule)
            return done[node]
        return None

    return rewrite(expr, rule)
