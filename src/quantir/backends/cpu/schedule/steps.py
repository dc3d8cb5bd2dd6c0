"""The scheduling steps, in order: from the stages that were read to the kernels that are emitted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from torch_mlir import ir

from quantir.backends.cpu.contractions.planning import plan_contractions
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.schedule.grouping import form_kernels
from quantir.backends.cpu.schedule.kernels import Action
from quantir.backends.cpu.schedule.merging import merge_contractions
from quantir.ir.context import entered
from quantir.loops.graph import Graph
from quantir.loops.printer import print_graph
from quantir.loops.reader import read_module
from quantir.loops.tensors import Tensor
from quantir.loops.transforms.epilogues import fuse_epilogues
from quantir.loops.transforms.inlining import inline_stages
from quantir.loops.transforms.layout import assign_layouts
from quantir.loops.transforms.reductions import split_whole_reductions
from quantir.loops.verifier import KERNELS, NESTS, STAGES, Form, verify
from quantir.runtime import program
from quantir.runtime.signature import Signature
from quantir.runtime.targets import Target, find_target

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


def run_steps(
    graph: Graph, options: CpuOptions, report: Callable[[program.Contraction], None] = lambda _: None
) -> Iterator[tuple[str, Graph]]:
    """The name of each step and the graph after it, which has been verified to have the step's form."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    target, machine, threads = find_target(options.target), options.machine, options.threads
    steps: list[tuple[str, Callable[[Graph], Graph], Form]] = [
        ("read", lambda graph: graph, STAGES),
        ("plan-contractions", lambda graph: plan_contractions(graph, target, options, report), STAGES),
        ("split-reductions", split_whole_reductions, STAGES),
        ("fuse-epilogues", fuse_epilogues, STAGES),
        ("inline-stages", inline_stages, STAGES),
        ("merge-contractions", lambda graph: merge_contractions(graph, target, threads), STAGES),
        ("assign-layouts", assign_layouts, NESTS),
        ("form-kernels", lambda graph: form_kernels(graph, machine, threads), KERNELS),
    ]
    for name, step, form in steps:
        graph = step(graph)
        verify(graph, form, after=name)
        yield name, graph


def schedule(graph: Graph, options: CpuOptions) -> Schedule:
    report: list[program.Contraction] = []
    *_, (_, kernels) = run_steps(graph, options, report.append)
    actions = cast(tuple[Action, ...], kernels.statements)
    return Schedule(kernels.inputs, actions, kernels.outputs, options.machine, tuple(report))


def emit_loops(module: ir.Module, signature: Signature, options: CpuOptions) -> str:
    """The kernels that `module` is scheduled as, in the loop IR's notation."""
    with entered(module):
        *_, (_, kernels) = run_steps(read_module(module, signature), options)
    return print_graph(kernels)
