"""The scheduling steps, in order: from the stages that were read to the kernels that are emitted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator

from torch_mlir import ir

from quantir.backends.cpu.contractions.planning import Report, plan_contractions
from quantir.backends.cpu.options import CpuOptions
from quantir.backends.cpu.schedule.grouping import form_kernels
from quantir.backends.cpu.schedule.merging import merge_contractions
from quantir.backends.cpu.schedule.streaming import stream_results
from quantir.ir.context import entered
from quantir.loops.graph import Graph
from quantir.loops.printer import print_graph
from quantir.loops.reader import read_module
from quantir.loops.transforms.epilogues import fuse_epilogues
from quantir.loops.transforms.hoisting import hoist_invariants
from quantir.loops.transforms.inlining import inline_stages
from quantir.loops.transforms.layout import assign_layouts
from quantir.loops.transforms.reductions import split_whole_reductions
from quantir.loops.verifier import KERNELS, NESTS, STAGES, Form, verify
from quantir.runtime.signature import Signature
from quantir.runtime.targets import find_target

_STACK_FRAMES = 10_000
"""Expressions are walked recursively. Fusion bounds their depth, but not to Python's 1000 frames."""


def _in_each_region(step: Callable[..., Graph], *arguments: object) -> Callable[[Graph], Graph]:
    """For a step that needs to know nothing of what is outside a region."""
    return lambda graph: graph.everywhere(lambda region: step(region, *arguments))


def run_steps(
    graph: Graph, options: CpuOptions, report: Report = lambda _: None
) -> Iterator[tuple[str, Graph]]:
    """The name of each step and the graph after it, which has been verified to have the step's form."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    target, machine, threads = find_target(options.target), options.machine, options.threads
    steps: list[tuple[str, Callable[[Graph], Graph], Form]] = [
        ("read", lambda graph: graph, STAGES),
        ("plan-contractions", lambda graph: plan_contractions(graph, target, options, report), STAGES),
        ("split-reductions", _in_each_region(split_whole_reductions), STAGES),
        ("fuse-epilogues", _in_each_region(fuse_epilogues), STAGES),
        ("inline-stages", _in_each_region(inline_stages), STAGES),
        ("merge-contractions", _in_each_region(merge_contractions, target, threads), STAGES),
        ("hoist-invariants", _in_each_region(hoist_invariants), STAGES),
        ("assign-layouts", assign_layouts, NESTS),
        ("form-kernels", _in_each_region(form_kernels, machine, threads), KERNELS),
        ("stream-results", stream_results, KERNELS),
    ]
    for name, step, form in steps:
        graph = step(graph)
        verify(graph, form, after=name)
        yield name, graph


def schedule(graph: Graph, options: CpuOptions, report: Report = lambda _: None) -> Graph:
    """`graph` as kernels, with the checks and sizes that they need."""
    *_, (_, kernels) = run_steps(graph, options, report)
    return kernels


def emit_loops(module: ir.Module, signature: Signature, options: CpuOptions) -> str:
    """The kernels that `module` is scheduled as, in the loop IR's notation."""
    with entered(module):
        return print_graph(schedule(read_module(module, signature), options))
