"""Choosing the order of each stored stage's axes in memory, and turning indices into positions.

A product writes its columns innermost. Any other stage follows the largest tensor that it reads, so a layout
carries on through elementwise ops and pooling. A stage that would only copy a run of memory becomes that
memory.
"""

from __future__ import annotations

from quantir.loops.graph import Graph, Scatter, Stage
from quantir.loops.index import ONE, ZERO, Index, Var, substitute
from quantir.loops.node import N, Node, find, rewrite
from quantir.loops.tensors import Constant, Load, Tensor


def assign_layouts(graph: Graph) -> None:
    """Afterwards every load has one index, except those that read a product's sums."""
    aliases: dict[Tensor, tuple[Tensor, Index]] = {}
    sums: set[Tensor] = set()

    def locate(root: N) -> N:
        def rule(node: Node) -> Load | None:
            if not isinstance(node, Load) or node.tensor in sums:
                return None
            memory, offset = aliases.get(node.tensor, (node.tensor, ZERO))
            return memory[(node.tensor.position([locate(at) for at in node.indices]) + offset,)]

        return rewrite(root, rule)

    outputs = set(graph.outputs)
    for step in graph.statements:
        if isinstance(step, Stage):
            sums.update(product.sums for product in step.contractions)
            step.expr = locate(step.expr)
            if step.order is None:
                step.order = _choose_order(step)
            if step.contractions:
                step.contractions = tuple(
                    each.with_sides(locate(each.lhs), locate(each.rhs.expr)) for each in step.contractions
                )
            elif isinstance(step.expr, Load) and step not in outputs:
                offset = step.expr.indices[0] - step.position(step.vars)
                if not offset.vars and not find(Load, offset):
                    aliases[step] = step.expr.tensor, offset
        elif isinstance(step, Scatter):
            step.expr, step.indices = locate(step.expr), (locate(step.position(step.indices)),)
            step.initial = locate(step.initial)
        elif not isinstance(step, Tensor):
            step.expr = locate(step.expr)
    graph.statements = [step for step in graph.statements if step not in aliases]


def _choose_order(stage: Stage) -> tuple[int, ...]:
    axes = range(len(stage.vars))
    if stage.contractions:
        column = stage.contractions[0].column
        return tuple(sorted(axes, key=lambda axis: column in stage.placement[stage.vars[axis]].vars))
    loops = {var for var in stage.vars if var.size is not ONE}
    loads = [
        load
        for load in find(Load, stage.expr)
        if loops <= load.vars and not isinstance(load.tensor, Constant)
    ]
    if not loads:
        return tuple(axes)
    position = max(loads, key=lambda load: load.tensor.bytes.estimate()).indices[0]
    return tuple(sorted(axes, key=lambda axis: -_typical_stride(position, stage.vars[axis])))


def _typical_stride(position: Index, var: Var) -> float:
    if var.size is ONE:
        return float("inf")
    origin = dict.fromkeys(position.vars, ZERO)
    return abs((substitute(position, {**origin, var: ONE}) - substitute(position, origin)).estimate())
