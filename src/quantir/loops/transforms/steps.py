"""The scheduling steps that every back end takes, so that all of them fuse the same stages."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from quantir.loops.graph import Graph
from quantir.loops.transforms.epilogues import fuse_epilogues
from quantir.loops.transforms.hoisting import hoist_invariants
from quantir.loops.transforms.inlining import inline_stages
from quantir.loops.transforms.layout import assign_layouts
from quantir.loops.transforms.merging import merge_contractions
from quantir.loops.transforms.reductions import split_whole_reductions
from quantir.loops.transforms.tables import pack_tables
from quantir.loops.verifier import NESTS, STAGES, Form, verify

_STACK_FRAMES = 10_000
"""Expressions are walked recursively. Fusion bounds their depth, but not to Python's 1000 frames."""


class Transform(NamedTuple):
    """A scheduling step, and the form of the graph that it gives."""

    name: str
    apply: Callable[[Graph], Graph]
    form: Form


def in_each_region(step: Callable[..., Graph], *arguments: object) -> Callable[[Graph], Graph]:
    """For a step that needs to know nothing of what is outside a region."""
    return lambda graph: graph.everywhere(lambda region: step(region, *arguments))


def to_nests(plan: Callable[[Graph], Graph], for_all_batches: Callable[[Any], Any]) -> list[Transform]:
    """From the stages that were read to nests. The arguments say how a back end tiles its contractions."""
    return [
        Transform("read", lambda graph: graph, STAGES),
        Transform("plan-contractions", plan, STAGES),
        Transform("split-reductions", in_each_region(split_whole_reductions), STAGES),
        Transform("fuse-epilogues", in_each_region(fuse_epilogues), STAGES),
        Transform("inline-stages", in_each_region(inline_stages), STAGES),
        Transform("pack-tables", pack_tables, STAGES),
        Transform("merge-contractions", in_each_region(merge_contractions, for_all_batches), STAGES),
        Transform("hoist-invariants", in_each_region(hoist_invariants), STAGES),
        Transform("assign-layouts", assign_layouts, NESTS),
    ]


def apply_each(graph: Graph, steps: Iterable[Transform]) -> Iterator[tuple[str, Graph]]:
    """The name of each step and the graph after it, which has been verified to have the step's form."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    for name, step, form in steps:
        graph = step(graph)
        verify(graph, form, after=name)
        yield name, graph
