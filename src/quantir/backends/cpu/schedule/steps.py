"""The scheduling steps, in order: from the stages that were read to the kernels that are emitted."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from quantir.backends.cpu.contractions.planning import plan_contractions
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.schedule.grouping import form_kernels
from quantir.backends.cpu.schedule.kernels import Action
from quantir.backends.cpu.schedule.merging import merge_contractions
from quantir.loops.graph import Graph
from quantir.loops.tensors import Tensor
from quantir.loops.transforms.epilogues import fuse_epilogues
from quantir.loops.transforms.inlining import inline_stages
from quantir.loops.transforms.layout import assign_layouts
from quantir.loops.transforms.reductions import split_whole_reductions
from quantir.runtime import program
from quantir.runtime.targets import Target, find_target, host_target

_STACK_FRAMES = 10_000
"""Expressions are walked recursively. Fusion bounds their depth, but not to Python's 1000 frames."""


@dataclass(frozen=True)
class Schedule:
    """A function as kernels for `machine`. `contractions` reports on the model's matmuls and convolutions."""

    inputs: tuple[Tensor, ...]
    actions: tuple[Action, ...]
    outputs: tuple[Tensor, ...]
    machine: Target
    contractions: tuple[program.Contraction, ...]


def schedule(graph: Graph, options: CpuOptions) -> Schedule:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    target = find_target(options.target)
    machine = host_target() if options.emulate else target

    contractions = plan_contractions(graph, target, options)
    split_whole_reductions(graph)
    fuse_epilogues(graph)
    inline_stages(graph)
    merge_contractions(graph, target, options.threads)
    assign_layouts(graph)
    actions = form_kernels(graph, machine, options.threads)
    return Schedule(tuple(graph.inputs), tuple(actions), tuple(graph.outputs), machine, tuple(contractions))
